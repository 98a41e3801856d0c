"""From ragged sequences to rectangular batches in few shapes, since `jit` compiles once for each shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

OPEN_ROWS = 6  # how far back `pack` looks for a gap: enough to fill rows, while nearly keeping the order


def pad(
    sequences: Sequence[ArrayLike], *, length: int | None = None, rows: int | None = None, value: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Stack `[time, *features]` sequences into `[rows, length, *features]`, and give their int32 lengths.

    `length` defaults to the longest and `rows` to the number of sequences. Spare rows have length 0.

    >>> batch, lengths = pad([[1, 2, 3], [4]], rows=3)
    >>> batch.tolist(), lengths.tolist()
    ([[1, 2, 3], [4, 0, 0], [0, 0, 0]], [3, 1, 0])
    """
    arrays = [np.asarray(sequence) for sequence in sequences]
    if not arrays or any(array.ndim == 0 for array in arrays):
        raise ValueError(
            f"pad needs one or more sequences, got {len(arrays)} scalars. Pass a list of lists or of arrays."
        )
    filled = [array for array in arrays if len(array)] or arrays[:1]  # `[]` has no telling type or shape
    features = {array.shape[1:] for array in filled}
    if len(features) > 1:
        raise ValueError(
            f"Sequences may differ only along their first axis, got features {sorted(features)}."
        )
    needed = len(arrays), max(map(len, arrays))
    shape = needed[0] if rows is None else rows, needed[1] if length is None else length
    if shape[0] < needed[0] or shape[1] < needed[1]:
        raise ValueError(
            f"pad never cuts: these sequences need (rows, length) of {needed}, got {shape}. "
            "Ask for more, or cut them first."
        )
    dtype = np.result_type(*{array.dtype for array in filled}, value or False)
    batch = np.full(shape + features.pop(), value, dtype)
    lengths = np.zeros(shape[0], np.int32)
    for row, array in enumerate(arrays):
        lengths[row] = len(array)
        if len(array):
            batch[row, : len(array)] = array
    return batch, lengths


def bucket_length(length: int, *, shortest: int = 8, growth: float = 2.0) -> int:
    """The first of `shortest`, `shortest * growth`, `shortest * growth**2`, ... that holds `length` steps.

    >>> [bucket_length(length) for length in (0, 8, 9, 100)]
    [8, 8, 16, 128]
    """
    if shortest < 1 or not growth > 1:
        raise ValueError(f"Buckets need shortest >= 1 and growth > 1, got {shortest=} and {growth=}.")
    size = shortest
    while size < length:
        size = math.ceil(size * growth)
    return size


class Bucket(NamedTuple):
    """The sequences of one batch, and the shape to pad them to."""

    indices: np.ndarray
    rows: int
    length: int

    def pad(self, sequences: Any, value: float = 0) -> tuple[Any, np.ndarray]:
        """Pick this batch out of all the `sequences`, and `pad` it. Gives `(batch, lengths)`.

        Scalars, such as one label for each sequence, become `[rows]`. A dict of such lists, or a list of
        dicts, becomes a dict; the sequences of one example must then be equally long.

        >>> bucket = Bucket(np.array([1, 0]), rows=3, length=2)
        >>> batch, lengths = bucket.pad({"ids": [[1, 2], [3]], "label": [8, 9]})
        >>> batch["ids"].tolist(), batch["label"].tolist(), lengths.tolist()
        ([[3, 0], [1, 2], [0, 0]], [9, 8, 0], [1, 2, 0])
        """
        picked = self._pick(sequences)
        if not isinstance(picked, dict):
            return self._padded(picked, value)
        padded = {name: self._padded(items, value) for name, items in picked.items()}
        return {name: batch for name, (batch, _) in padded.items()}, _common_lengths(padded)

    def take(self, labels: Any, value: float = 0) -> np.ndarray:
        """Pick this batch out of `labels` of one shape, one for each sequence, as `[rows, *shape]`."""
        return self._stacked([labels[i] for i in self.indices.tolist()], value)

    def _pick(self, sequences: Any) -> list[Any] | dict[Any, list[Any]]:
        indices = self.indices.tolist()
        if (
            isinstance(sequences, Mapping) and indices[0] not in sequences
        ):  # else it is by index, as a list is
            return {name: [column[i] for i in indices] for name, column in sequences.items()}
        items = [sequences[i] for i in indices]
        if isinstance(items[0], Mapping):
            return {name: [item[name] for item in items] for name in items[0]}
        return items

    def _padded(self, items: list[Any], value: float) -> tuple[np.ndarray, np.ndarray]:
        """A scalar counts as a length of one."""
        if np.ndim(items[0]):
            return pad(items, length=self.length, rows=self.rows, value=value)
        return self._stacked(items, value), (np.arange(self.rows) < len(items)).astype(np.int32)

    def _stacked(self, items: list[Any], value: float) -> np.ndarray:
        stacked = np.asarray(items)
        if stacked.dtype.kind in "OSU":
            raise ValueError(f"A batch holds numbers, got {items[0]!r:.60}. Encode it with a Vocabulary.")
        return pad([stacked], length=self.rows, value=value)[0][0]


def _common_lengths(padded: dict[Any, tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    sequences = {name: pair for name, pair in padded.items() if pair[0].ndim > 1} or padded
    (first, (_, lengths)), *others = sequences.items()
    for name, (_, other) in others:
        if (differ := other != lengths).any():
            raise ValueError(
                f"The sequences of one example must be equally long, got {lengths[differ][0]} steps in "
                f"{first!r} and {other[differ][0]} in {name!r}. "
                "Pad them apart, or use `take` for a vector a row."
            )
    return lengths


def bucket_batches(
    lengths: ArrayLike,
    steps_per_batch: int,
    *,
    seed: int | None = None,
    shortest: int = 8,
    growth: float = 2.0,
) -> list[Bucket]:
    """Group sequences of similar length into batches of about `steps_per_batch` steps, padding included.

    Every sequence is in exactly one batch, whole. Each `bucket_length` has one shape, so there are at most
    `1 + ceil(log(longest / shortest) / log(growth))` shapes. A `seed` shuffles sequences and batches.

    >>> sentences = [[1] * 3, [2] * 12, [3] * 5, [4] * 2]
    >>> for bucket in bucket_batches([len(s) for s in sentences], steps_per_batch=16):
    ...     batch, lengths = bucket.pad(sentences)
    ...     print(batch.shape, lengths)
    (2, 8) [3 5]
    (2, 8) [2 0]
    (1, 16) [12]
    """
    if steps_per_batch < 1:
        raise ValueError(f"steps_per_batch must be at least 1, got {steps_per_batch}.")
    sizes = np.array([bucket_length(n, shortest=shortest, growth=growth) for n in checked_lengths(lengths)])
    rng = np.random.default_rng(seed)
    order = np.arange(len(sizes)) if seed is None else rng.permutation(len(sizes))
    batches = []
    for size in np.unique(sizes).tolist():
        members, rows = order[sizes[order] == size], max(1, steps_per_batch // size)
        batches += [Bucket(members[i : i + rows], rows, size) for i in range(0, len(members), rows)]
    return batches if seed is None else [batches[i] for i in rng.permutation(len(batches))]


class Packing(NamedTuple):
    """Where sequences lie, several to a row. Their steps are numbered as in `np.concatenate(sequences)`."""

    steps: np.ndarray  # [rows, width]: the step in each slot, 0 in padding
    segment_ids: np.ndarray  # [rows, width]: the sequence in each slot, -1 in padding
    lengths: np.ndarray  # [rows]: how many slots are filled
    starts: np.ndarray  # [sequences]: the first slot of each, counting row after row


def pack(lengths: ArrayLike, width: int) -> Packing:
    """Lay whole sequences end to end in rows of `width` steps: one shape, and almost no padding.

    Give the result's `lengths` and `segment_ids` to the model, which then keeps the sequences apart.

    >>> packing = pack([3, 2, 1], width=4)
    >>> np.array(list("aaabbc"))[packing.steps][0].tolist(), packing.lengths.tolist()
    (['a', 'a', 'a', 'c'], [4, 2])
    >>> packing.segment_ids.tolist()
    [[0, 0, 0, 2], [1, 1, -1, -1]]
    """
    sizes = checked_lengths(lengths)
    if sizes.max(initial=1) > width:
        raise ValueError(
            f"pack never cuts: width must be at least {sizes.max(initial=1)}, got {width}. "
            "Ask for more, or cut the sequences first."
        )
    filled: list[int] = []
    starts = np.zeros(len(sizes), np.int32)
    for index, size in enumerate(sizes.tolist()):
        for row in range(max(0, len(filled) - OPEN_ROWS), len(filled)):
            if filled[row] + size <= width:
                break
        else:
            row = len(filled)
            filled.append(0)
        starts[index] = row * width + filled[row]
        filled[row] += size

    owners = np.repeat(np.arange(len(sizes)), sizes)
    slots = np.arange(len(owners)) + (starts - (sizes.cumsum() - sizes))[owners]
    steps, segment_ids = (np.full((len(filled), width), blank, np.int32) for blank in (0, -1))
    steps.flat[slots], segment_ids.flat[slots] = np.arange(len(owners)), owners
    return Packing(steps, segment_ids, np.array(filled, np.int32), starts)


def checked_lengths(lengths: ArrayLike) -> np.ndarray:
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or array.min() < 0)):
        raise ValueError(
            f"lengths must be a list of non-negative integers, got {np.array2string(array, threshold=8)}. "
            "Pass the len() of each sequence."
        )
    return array.astype(np.int64)
