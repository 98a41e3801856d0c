"""Cuts a recurrence into pieces.

A kernel pads every piece to one number of *units*, and repeats a scalar over them. Unit u of a piece then
depends on other units through products alone, so a kernel can divide the units as it likes.
"""

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from seqjax.engine import internals
from seqjax.engine.backends.pallas.pointwise import POINTWISE
from seqjax.engine.internals import Equation
from seqjax.engine.ir import equations, ops, tensors
from seqjax.engine.ir.builder import Builder, Policy
from seqjax.engine.ir.from_jaxpr import external, translate
from seqjax.engine.ir.nodes import (
    BOOL,
    FLOAT32,
    Access,
    Apply,
    Buffer,
    Carry,
    Constant,
    External,
    Load,
    Node,
    Product,
    Store,
    ancestors,
)
from seqjax.engine.loop.refusals import Unsupported, describe, refusal
from seqjax.engine.loop.step import Inputs, Step, flat
from seqjax.engine.tracing.jaxprs import avals

Span = tuple[int, int]  # the offset and the width of a piece within its vector
MAX_PIECES = 32  # that a kernel reads at each step
MISSING = (ops.PRIMITIVES - POINTWISE.keys()) | {"round", "iota", "gather", "dynamic_slice", "scatter-add"}
NOT_A_VECTOR = "the kernel holds only vectors, which it reads in order, and their products with matrices"


class Accuracy(enum.IntEnum):
    """What a step asks of its products."""

    BFLOAT16 = 1
    DEFAULT = 2
    HIGH = 3  # TF32, or three products of bfloat16
    FLOAT32 = 4


ACCURACIES = {
    "BF16_BF16_F32": Accuracy.BFLOAT16,
    None: Accuracy.DEFAULT,
    "DEFAULT": Accuracy.DEFAULT,
    "HIGH": Accuracy.HIGH,
    "TF32_TF32_F32": Accuracy.HIGH,
}


class Piece(NamedTuple):
    """An expression over the units. A load whose stride is zero reads a scalar."""

    node: Node
    width: int


Vector = tuple[Piece, ...]  # pieces that lie end to end


class Stage(NamedTuple):
    """Products that a kernel does as one: all those of one vector, or several that are added up.

    Attributes:
        rows: the vectors that are multiplied.
        reads: the pieces of the result.
        terms: for each of those and each of the vectors, a product and the part of it that is added in.
    """

    rows: Sequence[Vector]
    reads: Vector
    terms: Sequence[Sequence[tuple[Product, Piece]]]

    @property
    def row(self) -> Vector:
        return tuple(flat(self.rows))


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A recurrence in pieces.

    Attributes:
        reads: for each operand, the pieces that are read from it. A matrix has none.
        carry, ys: the pieces of each output.
        stages: the products, each after those that it needs.
        width: of the widest piece.
    """

    reads: Inputs[Vector]
    carry: Sequence[Vector]
    ys: Sequence[Vector]
    stages: Sequence[Stage]
    width: int
    accuracy: Accuracy


def serves(eqn: Equation) -> bool:
    is_floating = all(equations.HELD.get(aval.dtype) in (FLOAT32, BOOL) for aval in avals(eqn.outvars))
    inner = (each for body in internals.jaxprs_in_params(eqn.params) for each in body.eqns)
    is_known = eqn.primitive.name not in MISSING and equations.obstacle(eqn) is None
    return is_floating and is_known and all(map(serves, inner))


@internals.cache
def plan(step: Step) -> Plan:
    """Plans a recurrence, or raises `Unsupported`."""
    for eqn in step.eqns:
        if eqn.primitive.name in MISSING:
            raise refusal(eqn, f"the kernel has no {describe(eqn)}")
    groups = step.inputs._asdict().items()
    operands = Inputs(*([external(var, name, i) for i, var in enumerate(group)] for name, group in groups))
    state = [Carry(operand.size, operand.dtype) for operand in operands.carry]
    held: Inputs[Buffer] = Inputs(operands.shared, operands.context, state, operands.xs)
    builder = Builder(Policy(smallest_matrix=0, stores_to_save_work=False))
    results, cutter = translate(builder, step, held), _Cutter(builder)
    carry, ys = ([cutter.vector(tensor) for tensor in group] for group in (results.carry, results.ys))
    if any(tensor.dtype not in (FLOAT32, BOOL) for tensor in [*results.carry, *results.ys]):
        raise Unsupported("the kernel's carry and outputs must be float32, bfloat16 or bool")
    cutter.visit(flat([*carry, *ys]))

    reads = Inputs(*([cutter.reads(buffer) for buffer in group] for group in held))
    old = [cutter.parts(buffer, spans_of(new)) for buffer, new in zip(held.carry, carry, strict=True)]
    if not all(set(read) <= set(parts) for read, parts in zip(reads.carry, old, strict=True)):
        raise Unsupported("the step reads its carry in other parts than it writes it")
    if len(flat([*reads.xs, *old])) > MAX_PIECES:
        raise Unsupported(f"the step reads its inputs and its carry in more than {MAX_PIECES} parts")
    accuracy = max(map(_accuracy, step.eqns), default=Accuracy.BFLOAT16)
    return Plan(reads._replace(carry=old), carry, ys, [*cutter.stages.values()], cutter.width, accuracy)


class _Cutter:
    """Collects what a kernel reads, and its products by their rows."""

    def __init__(self, builder: Builder) -> None:
        self._builder, self.width = builder, 1
        self._products = {job.target: job for job in builder.jobs if isinstance(job, Product)}
        self._reduced = {job.target for job in builder.jobs if isinstance(job, Store) and job.combine}
        self._widths: dict[Node, int] = {}  # one load may be read at several, and the widest serves all
        self.stages: dict[tuple[Buffer, ...], Stage] = {}

    def vector(self, tensor: tensors.Tensor) -> Vector:
        graph = self._builder.graph
        if (flattened := tensors.reshape(graph, tensor, [tensor.size])) is None:
            raise Unsupported(NOT_A_VECTOR)
        return tuple(
            Piece(
                graph.view(piece.node, lambda access: Access(access.offset, access.strides or (0,))),
                *piece.shape,
            )
            for piece in sorted(flattened.pieces, key=lambda piece: piece.start)
        )

    def parts(self, buffer: Buffer, spans: Sequence[Span]) -> Vector:
        load = self._builder.graph.load
        return tuple(
            Piece(load(buffer, Access(offset, (min(width - 1, 1),))), width) for offset, width in spans
        )

    def reads(self, buffer: Buffer) -> Vector:
        pieces = (Piece(node, width) for node, width in self._widths.items() if isinstance(node, Load))
        return tuple(sorted((each for each in pieces if each.node.buffer is buffer), key=span_of))  # type: ignore[attr-defined]

    def visit(self, pieces: Sequence[Piece]) -> None:
        for root, width in pieces:
            self.width = max(self.width, width)
            sums = {node for node in ancestors([root]) if self._addends(node)}
            for node in ancestors([root], stop=sums):
                if node in sums:
                    self._add_to_stage(node, width)
                elif isinstance(node, Load):
                    self._note_read(node, width)
                elif not isinstance(node, Constant | Apply) or not _is_exact_in_float32(node):
                    raise Unsupported("the kernel computes in float32, and the recurrence needs another type")

    def _note_read(self, load: Load, width: int) -> None:
        if load.buffer in self._reduced:
            raise Unsupported("the kernel has no sum, maximum or minimum over the carry's features")
        is_operand = isinstance(load.buffer, External | Carry) or load.buffer in self._products
        if not is_operand or load.access.strides not in ((0,), (1,)):
            raise Unsupported(NOT_A_VECTOR)
        self._widths[load] = max(self._widths.get(load, 1), width if load.access.strides[0] else 1)

    def _addends(self, node: Node) -> list[Load]:
        """The reads of products that `node` is the sum of. Empty if it is anything else."""
        if isinstance(node, Load):
            return [node] if node.buffer in self._products else []
        if not isinstance(node, Apply) or node.op != "add":
            return []
        left, right = map(self._addends, node.args)
        return left + right if left and right else []

    def _add_to_stage(self, node: Node, width: int) -> None:
        addends = self._addends(node)
        products = [self._products[load.buffer] for load in addends]  # type: ignore[index]
        if any(product.batches for product in products):
            raise Unsupported(NOT_A_VECTOR)
        for load in addends:
            self._note_read(load, width)
        key = tuple(product.left for product in products)
        if key not in self.stages:
            contents = (
                self._builder.contents.get(left) or self._builder.read(left, [left.size]) for left in key
            )
            rows = [self.vector(tensor) for tensor in contents]
            self.visit(flat(rows))
            self.stages[key] = Stage(rows, (), [])
        stage = self.stages[key]
        entries = {read.node: (read, terms) for read, terms in zip(stage.reads, stage.terms, strict=True)}
        terms = [
            (product, Piece(load, self._widths[load]))
            for product, load in zip(products, addends, strict=True)
        ]
        entries[node] = Piece(node, width), terms
        reads, all_terms = zip(*sorted(entries.values(), key=_position), strict=True)
        self.stages[key] = stage._replace(reads=reads, terms=all_terms)


def _position(entry: tuple[Piece, Sequence[tuple[Product, Piece]]]) -> tuple[int, int, int]:
    """Orders the pieces of a stage's result as they lie in its matrices."""
    result, ((product, first), *_) = entry
    return product.matrix.buffer.index, span_of(first)[0], result.node.serial


def _is_exact_in_float32(node: Node) -> bool:
    """Operands arrive as float32. So other types can be chosen and cast to that, and flags counted."""
    if node.dtype in (FLOAT32, BOOL):
        is_conversion = isinstance(node, Apply) and node.op in ("convert", "select")
        return is_conversion or all(
            arg.dtype in (FLOAT32, BOOL) or _is_small_integer(arg) for arg in node.args
        )
    return _is_small_integer(node)


def _is_small_integer(node: Node) -> bool:
    if isinstance(node, Constant):
        return node.dtype.kind == "i" and abs(node.value) < 100
    if (
        not isinstance(node, Apply)
        or node.op not in ("convert", "select", "add", "sub")
        or node.dtype.kind != "i"
    ):
        return False
    return all(arg.dtype == BOOL or _is_small_integer(arg) for arg in node.args)


def span_of(read: Piece) -> Span:
    assert isinstance(read.node, Load)
    return read.node.access.offset, read.width


def spans_of(vector: Vector) -> list[Span]:
    widths = [piece.width for piece in vector]
    return list(zip(itertools.accumulate(widths, initial=0), widths, strict=False))


def _accuracy(eqn: Equation) -> Accuracy:
    if eqn.primitive.name != "dot_general" or all(aval.dtype == jnp.bfloat16 for aval in avals(eqn.invars)):
        return Accuracy.BFLOAT16
    precision = eqn.params["precision"]
    each = precision if isinstance(precision, tuple) else [precision]
    return max(ACCURACIES.get(getattr(one, "name", one), Accuracy.FLOAT32) for one in each)
