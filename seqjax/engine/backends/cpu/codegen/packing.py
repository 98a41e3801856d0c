"""Puts the operands of a product in the form that its tiles read.

Weights become *panels*: strips of columns as wide as a tile, each contiguous. For bfloat16 dot products, the
two halves of the contracted axis are folded together, so that each 32-bit word holds a pair.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from seqjax.engine.backends.cpu.codegen.maths import bfloat16_pair
from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.llvm import Function, Value, lanes_for
from seqjax.engine.ir.nodes import Matrix, contiguous, padded

Read = Callable[[int | Value, int], Value]  # from an offset and a number of lanes to a vector


@contextlib.contextmanager
def columns(code: Function, width: int, lanes: int) -> Iterator[Value]:
    """Covers `width` columns with whole vectors: the last one moves back to overlap the one before."""
    with code.range(0, width, lanes) as column:
        yield column.at_most(width - lanes) if width % lanes else column


def fill(destination: Value, width: int, most_lanes: int, read: Read) -> None:
    """Writes `width` floats. `read` must not depend on them, as some are written twice."""
    lanes = lanes_for(width, most_lanes)
    with columns(destination.code, width, lanes) as column:
        (destination + column).store(read(column, lanes))


def packed_size(matrix: Matrix) -> int:
    """Of one of its blocks, in floats."""
    return matrix.depth * padded(matrix.width)


class Panels(NamedTuple):
    """`number` panels of `vectors` vectors each, from column `first` on."""

    first: int
    number: int
    vectors: int
    whole: int  # how many of them end within the matrix


def split_columns(width: int, target: Target) -> Iterator[Panels]:
    """Covers `width` columns with as few panels as possible, of nearly equal widths."""
    vectors = -(-width // target.lanes)
    number = -(-vectors // target.tile_vectors)
    narrow, wide_ones = divmod(vectors, number)
    if wide_ones:
        yield Panels(0, wide_ones, narrow + 1, wide_ones)
    rest = number - wide_ones
    whole = rest - 1 if width % target.lanes else rest
    yield Panels(wide_ones * (narrow + 1) * target.lanes, rest, narrow, whole)


class Weights(NamedTuple):
    """A matrix as it is stored and as it is packed."""

    matrix: Matrix
    stored: Value
    packed: Value
    in_place: Value  # whether whole panels are read as stored, in a call too short to repay packing them

    def panels_in_place(self, panels: Panels, target: Target) -> int | Value:
        """How many of these panels are not packed."""
        if self.matrix.transposed or self.matrix.blocks or is_paired(self.matrix, target):
            return 0
        return self.in_place.select(panels.whole, 0)


def is_paired(matrix: Matrix, target: Target) -> bool:
    return matrix.bfloat16 and target.bfloat16 and matrix.depth % 2 == 0


def packed_depth(matrix: Matrix, target: Target) -> int:
    return matrix.depth // 2 if is_paired(matrix, target) else matrix.depth


def reader(start: Value, partner: int | None) -> Read:
    """Loads vectors at offsets from `start`, each paired with the one `partner` floats on, if given."""

    def read(offset: int | Value, lanes: int) -> Value:
        first = (start + offset).load(lanes)
        return first if partner is None else bfloat16_pair(first, (start + offset + partner).load(lanes))

    return read


def pack(weights: Weights, target: Target, share: Value, shares: Value) -> None:
    """Writes every `shares`-th panel of each block of a matrix, as `[depth, panel width]`."""
    matrix, stored, packed, _ = weights
    with contextlib.ExitStack() as loops:
        numbers = contiguous([size for size, _ in matrix.blocks])
        for (size, stride), number in zip(matrix.blocks, numbers, strict=True):
            index = loops.enter_context(stored.code.repeat(size))
            stored, packed = stored + index * stride, packed + index * (number * packed_size(matrix))
        _pack_block(weights._replace(stored=stored, packed=packed), target, share, shares)


def _pack_block(weights: Weights, target: Target, share: Value, shares: Value) -> None:
    matrix, source, packed, _ = weights
    code, depth = source.code, packed_depth(matrix, target)
    along_depth, along_width = (1, matrix.stride) if matrix.transposed else (matrix.stride, 1)
    partner = depth * along_depth if is_paired(matrix, target) else None
    for panels in split_columns(matrix.width, target):
        first, number, vectors, whole = panels
        stride = vectors * target.lanes
        spans: list[tuple[int | Value, int, int]] = []
        if whole > 0:
            spans.append((weights.panels_in_place(panels, target), whole, stride))
        if whole < number:
            spans.append((whole, number, matrix.width - first - whole * stride))
        for start, stop, width in spans:
            with code.range(share + start, stop, shares) as panel:
                column = panel * stride + first
                corner, into = source + column * along_width, packed + column * depth
                if matrix.transposed:
                    _transpose(reader(corner, partner), along_width, into, stride, (width, depth), target)
                else:
                    with code.range(0, depth) as k:
                        fill(
                            into + k * stride, width, target.lanes, reader(corner + k * along_depth, partner)
                        )


def _transpose(
    read: Read,
    read_stride: int,
    into: Value,
    stride: int,
    shape: tuple[int, int],
    target: Target,
) -> None:
    """Transposes an array of `shape` in square blocks."""
    code, size = into.code, lanes_for(min(shape), min(target.lanes, 8))
    with columns(code, shape[1], size) as left, columns(code, shape[0], size) as top:
        rows = [read((top + i) * read_stride + left, size) for i in range(size)]
        for i, row in enumerate(transposed(rows)):
            (into + (left + i) * stride + top).store(row)


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """As many vectors as each has lanes, transposed by rounds of interleaving them."""
    size = len(rows)
    interleavings = [[i // 2 + half + size * (i % 2) for i in range(size)] for half in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        halves = zip(rows, rows[size // 2 :], strict=False)
        rows = [a.shuffle(b, picks) for a, b in halves for picks in interleavings]
    return rows
