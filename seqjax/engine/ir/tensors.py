"""An array as boxes that each hold one expression, and the moves that only change their indices.

Joining arrays collects their pieces, and slicing is pushed down to the loads. So no split or concatenation is
left to compute, and an LSTM's four gates become one expression that reads its product at four offsets.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from seqjax.engine.ir.graph import Graph
from seqjax.engine.ir.nodes import Access, Buffer, Node, Shape, contiguous


class Piece(NamedTuple):
    """A box of an array. The indices of `node` are those of the box's axes that are longer than one."""

    start: Shape
    shape: Shape
    node: Node


class Tensor(NamedTuple):
    shape: Shape
    pieces: tuple[Piece, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.pieces[0].node.dtype


def long_axes(values: Sequence[int], shape: Sequence[int]) -> Shape:
    """Of one value for each axis, those of the axes that are longer than one."""
    return tuple(value for value, size in zip(values, shape, strict=True) if size > 1)


def all_axes(strides: Sequence[int], shape: Sequence[int]) -> Shape:
    """Undoes `long_axes`, with zeros."""
    source = iter(strides)
    return tuple(next(source) if size > 1 else 0 for size in shape)


def dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def whole(node: Node, shape: Sequence[int]) -> Tensor:
    return Tensor(tuple(shape), (Piece((0,) * len(shape), tuple(shape), node),))


def read(graph: Graph, buffer: Buffer, shape: Sequence[int], strides: Sequence[int] | None = None) -> Tensor:
    access = Access(0, long_axes(contiguous(shape) if strides is None else strides, shape))
    return whole(graph.load(buffer, access), shape)


def rearrange(graph: Graph, tensor: Tensor, sources: Sequence[int | None], shape: Sequence[int]) -> Tensor:
    """Transposes and broadcasts. Each new axis is one of the old `sources`, or None to repeat along it."""

    def of_piece(piece: Piece) -> Piece:
        def change(access: Access) -> Access:
            old = all_axes(access.strides, piece.shape)
            return Access(
                access.offset, long_axes([0 if axis is None else old[axis] for axis in sources], box)
            )

        start = tuple(0 if axis is None else piece.start[axis] for axis in sources)
        box = tuple(
            size if axis is None else piece.shape[axis] for axis, size in zip(sources, shape, strict=True)
        )
        is_same = long_axes(sources, box) == long_axes(range(len(piece.shape)), piece.shape)  # type: ignore[arg-type]
        return Piece(start, box, piece.node if is_same else graph.view(piece.node, change))

    return Tensor(tuple(shape), tuple(map(of_piece, tensor.pieces)))


def transpose(graph: Graph, tensor: Tensor, permutation: Sequence[int]) -> Tensor:
    return rearrange(graph, tensor, permutation, [tensor.shape[axis] for axis in permutation])


def cut(graph: Graph, tensor: Tensor, ranges: Sequence[range]) -> Tensor:
    """The elements at one range of indices for each axis, which may skip or run backward."""
    parts = (_cut_piece(graph, piece, ranges) for piece in tensor.pieces)
    return Tensor(tuple(map(len, ranges)), tuple(part for part in parts if part is not None))


def box_of(piece: Piece) -> list[range]:
    return [range(start, start + size) for start, size in zip(piece.start, piece.shape, strict=True)]


def _cut_piece(graph: Graph, piece: Piece, ranges: Sequence[range]) -> Piece | None:
    spans = [_span_within(wanted, held) for wanted, held in zip(ranges, box_of(piece), strict=True)]
    if not all(spans):
        return None
    start, shape = tuple(span.start for span in spans), tuple(map(len, spans))
    shift = [wanted[first] - corner for wanted, first, corner in zip(ranges, start, piece.start, strict=True)]

    def change(access: Access) -> Access:
        old = all_axes(access.strides, piece.shape)
        strides = [stride * wanted.step for stride, wanted in zip(old, ranges, strict=True)]
        return Access(access.offset + dot(shift, old), long_axes(strides, shape))

    is_same = shape == piece.shape and not any(shift)
    return Piece(start, shape, piece.node if is_same else graph.view(piece.node, change))


def _span_within(wanted: range, held: range) -> range:
    """The places in `wanted` whose values lie in `held`."""
    first, last = (held[0], held[-1]) if wanted.step > 0 else (held[-1], held[0])
    low, high = -((wanted.start - first) // wanted.step), (last - wanted.start) // wanted.step
    return range(max(low, 0), min(high + 1, len(wanted)))


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    pieces, end = [], 0
    for tensor in tensors:
        for piece in tensor.pieces:
            start = tuple(at + end if each == axis else at for each, at in enumerate(piece.start))
            pieces.append(piece._replace(start=start))
        end += tensor.shape[axis]
    return Tensor(with_size(tensors[0].shape, axis, end), tuple(pieces))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def aligned(graph: Graph, tensors: Sequence[Tensor]) -> Iterator[tuple[Piece, list[Node]]]:
    """Cuts tensors of one shape wherever any has a seam. Yields each box, and every tensor's node there."""
    first, *rest = tensors
    if not rest:
        yield from ((piece, [piece.node]) for piece in first.pieces)
        return
    for box, nodes in aligned(graph, rest):
        for part in cut(graph, first, box_of(box)).pieces:
            others = (cut(graph, whole(node, box.shape), box_of(part)).pieces[0].node for node in nodes)
            start = tuple(a + b for a, b in zip(box.start, part.start, strict=True))
            yield part._replace(start=start), [part.node, *others]


def reshape(graph: Graph, tensor: Tensor, shape: Sequence[int]) -> Tensor | None:
    """None if axes would merge that do not lie end to end in something that the tensor reads."""
    pieces = [_reshape_piece(graph, piece, tensor.shape, tuple(shape)) for piece in tensor.pieces]
    return None if None in pieces else Tensor(tuple(shape), tuple(filter(None, pieces)))


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold as many elements in both shapes."""
    old_starts, new_starts = ({math.prod(s[:axis]): axis for axis in range(len(s) + 1)} for s in (old, new))
    begin = 0, 0
    for size in sorted(old_starts.keys() & new_starts.keys()):
        end = old_starts[size], new_starts[size]
        yield slice(begin[0], end[0]), slice(begin[1], end[1])
        begin = end


def _reshape_piece(graph: Graph, piece: Piece, old: Shape, new: Shape) -> Piece | None:
    start: list[int] = []
    shape: list[int] = []
    for before, after in _groups(old, new):
        strides, size = contiguous(old[before]), math.prod(piece.shape[before])
        first = dot(piece.start[before], strides)
        last = first + dot([n - 1 for n in piece.shape[before]], strides)
        corner, far_corner = (_unravel(place, new[after]) for place in (first, last))
        extent = [b - a + 1 for a, b in zip(corner, far_corner, strict=True)]
        if last + 1 - first != size or math.prod(extent) != size or min(extent, default=1) < 1:
            return None
        start += corner
        shape += extent
    old_box, new_box = long_axes(piece.shape, piece.shape), long_axes(shape, shape)
    if old_box == new_box:
        return Piece(tuple(start), tuple(shape), piece.node)
    node = graph.substitute(piece.node, lambda access: reshape_access(access, old_box, new_box))
    return None if node is None else Piece(tuple(start), tuple(shape), node)


def _unravel(place: int, shape: Shape) -> list[int]:
    return [place // stride % size for stride, size in zip(contiguous(shape), shape, strict=True)]


def reshape_access(access: Access, old: Shape, new: Shape) -> Access | None:
    """The same elements over other indices. Neither shape has an axis of size one."""
    strides: list[int] = []
    for before, after in _groups(old, new):
        if old[before]:
            innermost = access.strides[before][-1]
            if access.strides[before] != tuple(innermost * stride for stride in contiguous(old[before])):
                return None
            strides += [innermost * stride for stride in contiguous(new[after])]
    return Access(access.offset, tuple(strides))
