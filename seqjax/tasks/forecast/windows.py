"""Windows of the past and the future, cut from series when they are needed."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CHUNK = 2048  # windows


class Sizes(NamedTuple):
    lookback: int
    horizon: int


class Batch(NamedTuple):
    history: np.ndarray  # [batch, lookback], NaN where missing
    future: np.ndarray  # [batch, horizon], likewise
    columns: np.ndarray  # [batch]


@dataclasses.dataclass(frozen=True)
class Windows:
    """A window belongs to one target of one series. Its origin is the first step of its future."""

    values: np.ndarray  # each target of each series in turn, with enough NaN between them for any window
    origins: np.ndarray  # places in `values`
    columns: np.ndarray
    sizes: Sizes

    @classmethod
    def between(
        cls,
        series: Sequence[np.ndarray],
        starts: np.ndarray,
        ends: np.ndarray,
        sizes: Sizes,
        *,
        whole: bool = True,
    ) -> Self:
        """Every window whose future lies in a series' `start:end`, and that has values on both sides.

        Nothing from `end` on is in any of them. A future is cut short there only if not `whole`, or if there
        is no room for a whole one.
        """
        lookback, horizon = sizes
        padding = np.full(max(lookback, horizon), np.nan, np.float32)
        pieces, origins, columns, offset = [padding], [], [], len(padding)
        for values, start, end in zip(series, starts, ends, strict=True):
            stop = min(end, max(start, end - horizon) + 1) if whole else end
            for column in range(values.shape[1]):
                origins.append(offset + np.arange(start, stop))
                columns.append(np.full(len(origins[-1]), column, np.int32))
                pieces += [values[:end, column].astype(np.float32), padding]
                offset += end + len(padding)
        every = cls(np.concatenate(pieces), np.concatenate(origins), np.concatenate(columns), sizes)
        known = np.concatenate([[0], np.cumsum(~np.isnan(every.values))])
        before, at, after = (known[every.origins + shift] for shift in (-lookback, 0, horizon))
        return every.subset((before < at) & (at < after))

    def __len__(self) -> int:
        return len(self.origins)

    def subset(self, which: np.ndarray) -> Self:
        return dataclasses.replace(self, origins=self.origins[which], columns=self.columns[which])

    def at_most(self, count: int) -> Self:
        """A fixed random choice, since an even stride could keep to one phase of a season."""
        if len(self) <= count:
            return self
        return self.subset(np.random.default_rng(0).choice(len(self), count, replace=False))

    def take(self, which: np.ndarray | slice) -> Batch:
        lookback, horizon = self.sizes
        spans = sliding_window_view(self.values, lookback + horizon)[self.origins[which] - lookback]
        return Batch(spans[:, :lookback], spans[:, lookback:], self.columns[which])

    def chunks(self) -> Iterator[Batch]:
        return (self.take(slice(first, first + CHUNK)) for first in range(0, len(self), CHUNK))
