"""Cuts a recurrence into pieces.

A kernel pads every piece to one number of *units*, and repeats a scalar over them. Unit u of a piece then
depends on other units through products alone, so a kernel can divide the units as it likes.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.engine.cpu.graph import (
    Buffer,
    Node,
    Product,
    Reduction,
    Source,
    Vector,
    ancestors,
    with_offsets,
)
from seqjax.engine.cpu.translate import translate
from seqjax.engine.loop import finalize
from seqjax.engine.step import Inputs, Step, Unsupported, flat
from seqjax.engine.xla.split import split

Span = tuple[int, int]  # the offset and the width of a piece within its vector
MAX_PIECES = 32  # that a kernel reads at each step


class Accuracy(enum.IntEnum):
    """What a step asks of its products."""

    BFLOAT16 = 1
    DEFAULT = 2
    FLOAT32 = 3


class Stage(NamedTuple):
    """All products of one vector, `row`, as a single product. `reads` are the pieces of its result."""

    row: Vector
    reads: Vector


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A recurrence in pieces.

    Attributes:
        reads: for each operand, the pieces that are read from it. A matrix has none.
        carry, ys: the pieces of each output.
        stages: the products, each after those that it needs.
        width: of the widest piece.
    """

    reads: Inputs
    carry: Sequence[Vector]
    ys: Sequence[Vector]
    stages: Sequence[Stage]
    width: int
    accuracy: Accuracy


def plan_recurrence(step: Step) -> Plan:
    """The plan for the recurrence within a loop's step."""
    return plan(split(finalize(step)[0]).recurrence)


@functools.lru_cache(1024)
def plan(step: Step) -> Plan:
    """Plans a recurrence, or raises `Unsupported`."""
    program = translate(step)
    graph, roots = program.graph, flat([*program.carry, *program.ys])
    rows: dict[Source, Vector] = {}
    for source in reversed(graph.sources):  # a source comes after those that it needs
        if isinstance(source, Reduction | Product) and _reads(roots, source):
            if isinstance(source, Reduction):
                raise Unsupported("the kernel has no sum, maximum or minimum over the carry's features")
            row = source.row
            rows[row] = row.pieces if isinstance(row, Buffer) else graph.read(row)
            roots.extend(rows[row])

    products = [source for source in graph.sources if isinstance(source, Product)]
    stages = [
        Stage(rows[row], sum((_reads(roots, product) for product in products if product.row is row), ()))
        for row in graph.sources
        if row in rows
    ]
    reads = Inputs(*([_reads(roots, operand) for operand in group] for group in program.operands))
    carry = []
    for operand, old, new in zip(program.operands.carry, reads.carry, program.carry, strict=True):
        carry.append(tuple(graph.slice(graph.read(operand), at, at + n)[0] for at, n in spans_of(new)))
        if not set(old) <= set(carry[-1]):
            raise Unsupported("the step reads its carry in other parts than it writes it")
    if len(flat([*reads.xs, *carry])) > MAX_PIECES:
        raise Unsupported(f"the step reads its inputs and its carry in more than {MAX_PIECES} parts")
    width = max((node.width for node in ancestors(roots)), default=1)
    accuracy = max(map(_accuracy, step.eqns), default=Accuracy.BFLOAT16)
    return Plan(reads._replace(carry=carry), program.carry, program.ys, stages, width, accuracy)


def _reads(roots: Sequence[Node], source: Source) -> Vector:
    found = (node for node in ancestors(roots) if node.op == "read" and node.detail[0] is source)
    return tuple(sorted(found, key=span_of))


def span_of(read: Node) -> Span:
    return read.detail[1], read.width


def spans_of(vector: Vector) -> list[Span]:
    return [(offset, piece.width) for piece, offset in with_offsets(vector)]


def _accuracy(eqn: Any) -> Accuracy:
    if eqn.primitive.name != "dot_general" or all(atom.aval.dtype == jnp.bfloat16 for atom in eqn.invars):
        return Accuracy.BFLOAT16
    precision, presets = eqn.params["precision"], jax.lax.DotAlgorithmPreset
    if precision == presets.BF16_BF16_F32:
        return Accuracy.BFLOAT16
    each = set(precision) if isinstance(precision, tuple) and len(precision) == 2 else {precision}
    is_default = each <= {None, jax.lax.Precision.DEFAULT, presets.DEFAULT}
    return Accuracy.DEFAULT if is_default else Accuracy.FLOAT32
