"""Consecutive windows of long sequences, for truncated backpropagation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seqjax.data.batching import checked_lengths


class Window(NamedTuple):
    """One batch, each array `[rows, 1 + width]`. Steps are numbered as in `np.concatenate(sequences)`."""

    steps: np.ndarray  # the step in each slot, 0 where it is masked
    mask: np.ndarray  # for the model
    segment_ids: np.ndarray
    scored: np.ndarray  # the mask for the loss

    @property
    def resets(self) -> np.ndarray:
        """True where the id changes, as a model's `stream` takes it."""
        slot_before = np.maximum(np.arange(self.segment_ids.shape[1]) - 1, 0)
        return self.segment_ids != self.segment_ids[:, slot_before]


def windows(lengths: ArrayLike, *, rows: int, width: int, seed: int | None = None) -> list[Window]:
    """Lay sequences end to end, cut them into `rows` equal streams, and those into windows of `width` steps.

    Every step is scored in exactly one window. A row continues the same row of the window before, so give the
    model its last carry, with the window's `mask` and `resets`. The first slot is never scored: where a
    sequence starts with a window, it repeats the step before, so that the model meets the change of id. One
    row cuts no sequence. A `seed` shuffles the sequences and moves the cuts.

    >>> text = np.array(list("abcXYZ"))
    >>> for window in windows([3, 3], rows=1, width=4):
    ...     print(text[window.steps][window.scored], window.segment_ids)
    ['a' 'b' 'c' 'X'] [[1 1 1 1 2]]
    ['Y' 'Z'] [[2 2 2 2 2]]
    """
    if rows < 1 or width < 1:
        raise ValueError(f"Windows need rows >= 1 and width >= 1, got {rows=} and {width=}.")
    sizes = checked_lengths(lengths)
    starts, total = sizes.cumsum() - sizes, int(sizes.sum())
    if not total:
        return []
    stream = np.arange(total)
    if seed is not None:
        rng = np.random.default_rng(seed)
        pieces = np.split(stream, starts[1:])
        stream = np.roll(
            np.concatenate([pieces[i] for i in rng.permutation(len(pieces))]), rng.integers(total)
        )
    ids = np.isin(stream, starts).cumsum(dtype=np.int32)

    share, columns = -(-total // rows), np.arange(-1, width)
    result = []
    for first in range(0, share, width):
        slots = share * np.arange(rows)[:, None] + np.clip(first + columns, 0, share - 1)
        scored = (columns >= 0) & (first + columns < share) & (slots < total)
        slots = np.minimum(slots, total - 1)
        mask = scored | ((columns < 0) & (ids[slots] != ids[slots[:, 1:2]]))
        result.append(Window(np.where(mask, stream[slots], 0), mask, ids[slots], scored))
    return result
