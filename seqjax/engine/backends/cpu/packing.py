"""Puts the operands of a product in the form that its tiles read.

Weights become *panels*: strips of columns as wide as a tile, each contiguous. For bfloat16 dot products, the
two halves of the contracted axis are folded together, so that each 32-bit word holds a pair.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.ir import Value
from seqjax.engine.backends.cpu.maths import bfloat16_pair
from seqjax.engine.backends.cpu.passes import columns, fill, lanes_for
from seqjax.engine.vectors.graph import Matrix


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
    yield Panels(wide_ones * (narrow + 1) * target.lanes, rest, narrow, rest - (width % target.lanes > 0))


class Weights(NamedTuple):
    """A matrix as it is stored and as it is packed."""

    matrix: Matrix
    stored: Value
    packed: Value
    in_place: Value  # whether whole panels are read as stored, in a call too short to repay packing them

    def panels_in_place(self, panels: Panels, target: Target) -> Any:
        """How many of these panels are not packed."""
        if self.matrix.transposed or is_paired(self.matrix, target):
            return 0
        return self.in_place.select(panels.whole, 0)


def is_paired(matrix: Matrix, target: Target) -> bool:
    return matrix.bfloat16 and target.bfloat16 and matrix.depth % 2 == 0


def packed_depth(matrix: Matrix, target: Target) -> int:
    return matrix.depth // 2 if is_paired(matrix, target) else matrix.depth


def reader(start: Value, partner: int | None) -> Callable[[Any, int], Value]:
    """Loads vectors at offsets from `start`, each paired with the one `partner` floats on, if given."""

    def read(offset: Any, lanes: int) -> Value:
        first = (start + offset).load(lanes)
        return first if partner is None else bfloat16_pair(first, (start + offset + partner).load(lanes))

    return read


def pack(weights: Weights, target: Target, share: Value, shares: Value) -> None:
    """Writes every `shares`-th panel of a matrix, each as `[depth, panel width]`."""
    matrix, source, packed, _ = weights
    code, depth = source.code, packed_depth(matrix, target)
    along_depth, along_width = (1, matrix.depth) if matrix.transposed else (matrix.width, 1)
    partner = depth * along_depth if is_paired(matrix, target) else None
    for panels in split_columns(matrix.width, target):
        first, number, vectors, whole = panels
        stride = vectors * target.lanes
        spans = [(weights.panels_in_place(panels, target), whole, stride)] * (whole > 0)
        spans += [(whole, number, matrix.width - first - whole * stride)] * (whole < number)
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
    read: Callable[[Any, int], Value],
    read_stride: int,
    into: Value,
    stride: int,
    shape: tuple[int, int],
    target: Target,
) -> None:
    """Transposes an array of `shape` in square blocks, each by rounds of interleaving its rows."""
    code, size = into.code, lanes_for(min(shape), min(target.lanes, 8))
    interleavings = [[i // 2 + half + size * (i % 2) for i in range(size)] for half in (0, size // 2)]
    with columns(code, shape[1], size) as (left, _), columns(code, shape[0], size) as (top, _):
        rows = [read((top + i) * read_stride + left, size) for i in range(size)]
        for _ in range(size.bit_length() - 1):
            halves = zip(rows, rows[size // 2 :], strict=False)
            rows = [a.shuffle(b, picks) for a, b in halves for picks in interleavings]
        for i, row in enumerate(rows):
            (into + (left + i) * stride + top).store(row)
