"""A step as pointwise expressions over *sources*: its operands, products and reductions.

Every array is a flat vector, held as a tuple of pieces that lie end to end. Joining vectors joins the tuples,
and slicing is pushed down to the sources. So no split or concatenation is left to compute, and an LSTM's four
gates become one expression that reads its product at four offsets.
"""

import dataclasses
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A vector in memory, with one copy for each row and step unless it is a shared operand."""

    width: int


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A "constant", a "read" of part of a source, a "broadcast" scalar, or a pointwise operation."""

    op: str
    width: int
    args: tuple["Node", ...]
    detail: Any  # a constant's value, or a read's (source, offset)
    serial: int  # larger than that of its args


Vector = tuple[Node, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Operand(Source):
    group: str  # a field of `Inputs`
    index: int


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer(Source):
    """Pieces written out side by side, for a product to read."""

    pieces: Vector


@dataclasses.dataclass(frozen=True, eq=False)
class Reduction(Source):
    op: str
    piece: Node


class Matrix(NamedTuple):
    """The shared operand at `index`, used as `[depth, width]`; if transposed, it is stored the other way."""

    index: int  # type: ignore[assignment]
    depth: int
    width: int
    transposed: bool
    bfloat16: bool  # whether the operands of its product may be rounded to that type


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Source):
    row: Source
    matrix: Matrix


class Total(NamedTuple):
    """The sum over all rows and steps of the outer products of some pairs, as `[height, width]`."""

    pairs: Sequence[tuple[Source, Source]]
    height: int
    width: int
    bfloat16: bool


def width_of(vector: Vector) -> int:
    return sum(piece.width for piece in vector)


def with_offsets(vector: Vector) -> Iterable[tuple[Node, int]]:
    return zip(vector, itertools.accumulate((piece.width for piece in vector), initial=0), strict=False)


def ancestors(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The `roots` and what they are computed from, arguments first, looking no further back than `stop`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(() if node in stop else node.args)
    return sorted(found, key=lambda node: node.serial)


class Graph:
    """Builds nodes and sources. Asking twice for the same one gives the same object."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._sources: dict[Any, Source] = {}

    @property
    def sources(self) -> list[Source]:
        """Each after those that it is computed from."""
        return list(self._sources.values())

    def source(self, kind: type[Source], *fields: Any) -> Any:
        return self._sources.setdefault((kind, *fields), kind(*fields))

    def _node(self, op: str, width: int, args: Sequence[Node] = (), detail: Any = None) -> Node:
        key = op, width, tuple(args), repr(detail) if op == "constant" else detail  # -0.0 is not 0.0
        return self._nodes.setdefault(key, Node(op, width, tuple(args), detail, len(self._nodes)))

    def constant(self, value: float, width: int) -> Vector:
        return (self._node("constant", width, detail=float(value)),) if width else ()

    def read(self, source: Source) -> Vector:
        return (self._node("read", source.width, detail=(source, 0)),)

    def broadcast(self, vector: Vector, width: int) -> Vector:
        """Repeats a scalar. A vector that has the width already stays as it is."""
        if width_of(vector) == width or not width:
            return vector[:width]
        (scalar,) = vector
        return (
            self.constant(scalar.detail, width)
            if scalar.op == "constant"
            else (self._node("broadcast", width, vector),)
        )

    def slice(self, vector: Vector, start: int, stop: int) -> Vector:
        spans = (
            (piece, max(start - at, 0), min(stop - at, piece.width)) for piece, at in with_offsets(vector)
        )
        return tuple(self._slice(piece, low, high - low) for piece, low, high in spans if low < high)

    def _slice(self, piece: Node, offset: int, width: int) -> Node:
        if width == piece.width:
            return piece
        sliced: dict[Node, Node] = {}
        for node in ancestors([piece]):
            if node.width != piece.width:  # part of a scalar that is broadcast
                continue
            if node.op == "broadcast":
                (sliced[node],) = self.broadcast(node.args, width)
            elif node.op == "read":
                sliced[node] = self._node("read", width, detail=(node.detail[0], node.detail[1] + offset))
            else:
                sliced[node] = self._node(node.op, width, [sliced[arg] for arg in node.args], node.detail)
        return sliced[piece]

    def pointwise(self, op: str, *vectors: Vector) -> Vector:
        """Cuts the operands wherever any of them has a seam, and applies `op` piece by piece."""
        width = max(map(width_of, vectors))
        vectors = tuple(self.broadcast(vector, width) for vector in vectors)
        seams = sorted({width, *(at for vector in vectors for _, at in with_offsets(vector))})
        pieces = ([self.slice(vector, *span)[0] for vector in vectors] for span in itertools.pairwise(seams))
        return tuple(self._apply(op, args) for args in pieces)

    def _apply(self, op: str, args: Sequence[Node]) -> Node:
        if op == "add":  # the gradient of several slices is a sum of vectors padded with zeros
            for arg, other in (args, args[::-1]):
                if other.op == "constant" and other.detail == 0:
                    return arg
        return self._node(op, args[0].width, args)

    def reduce(self, op: str, vector: Vector) -> Vector:
        first, *rest = (self.read(self.source(Reduction, 1, op, piece)) for piece in vector)
        for scalar in rest:
            first = self.pointwise(op, first, scalar)
        return first

    def in_scratch(self, vector: Vector) -> Source:
        """A source that holds `vector` where a product can read it: anywhere but in the loop's operands."""
        if len(vector) == 1 and vector[0].op == "read":
            source, _ = vector[0].detail
            if source.width == vector[0].width and getattr(source, "group", "carry") == "carry":
                return source
        return self.source(Buffer, width_of(vector), vector)

    def product(self, vector: Vector, matrix: Matrix) -> Vector:
        return self.read(self.source(Product, matrix.width, self.in_scratch(vector), matrix))
