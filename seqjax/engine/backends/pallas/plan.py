"""Cuts a recurrence into pieces.

A kernel pads every piece to one number of *units*, and repeats a scalar over them. Unit u of a piece then
depends on other units through products alone, so a kernel can divide the units as it likes.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from seqjax.engine.backends.xla.split import split
from seqjax.engine.loop.contract import finalize
from seqjax.engine.loop.step import Inputs, Step, Unsupported, flat
from seqjax.engine.vectors.graph import (
    Buffer,
    Graph,
    Node,
    Product,
    Reduction,
    Source,
    Vector,
    ancestors,
    with_offsets,
)
from seqjax.engine.vectors.translate import translate

Span = tuple[int, int]  # the offset and the width of a piece within its vector
MAX_PIECES = 32  # that a kernel reads at each step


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


class Stage(NamedTuple):
    """Products that a kernel does as one: all those of one vector, or several that are added up.

    Attributes:
        rows: the vectors that are multiplied.
        reads: the pieces of the result. The `addends` of each have one read for each of the vectors.
    """

    rows: Sequence[Vector]
    reads: Vector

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
    graph, results = program.graph, flat([*program.carry, *program.ys])
    stages: dict[tuple[Source, ...], Stage] = {}
    nodes = _find_stages(graph, results, stages)
    reads = Inputs(*([_reads(nodes, operand) for operand in group] for group in program.operands))
    carry = []
    for operand, old, new in zip(program.operands.carry, reads.carry, program.carry, strict=True):
        carry.append(tuple(graph.slice(graph.read(operand), at, at + n)[0] for at, n in spans_of(new)))
        if not set(old) <= set(carry[-1]):
            raise Unsupported("the step reads its carry in other parts than it writes it")
    if len(flat([*reads.xs, *carry])) > MAX_PIECES:
        raise Unsupported(f"the step reads its inputs and its carry in more than {MAX_PIECES} parts")
    width = max((node.width for node in nodes), default=1)
    accuracy = max(map(_accuracy, step.eqns), default=Accuracy.BFLOAT16)
    return Plan(reads._replace(carry=carry), program.carry, program.ys, [*stages.values()], width, accuracy)


def _find_stages(graph: Graph, pieces: Sequence[Node], stages: dict[Any, Stage]) -> set[Node]:
    """Adds the products that `pieces` need to `stages`, by their rows. Returns the nodes on the way."""
    sums = {node for node in ancestors(pieces) if len(addends(node)) > 1}
    nodes = set()
    for node in ancestors(pieces, stop=sums):
        nodes.add(node)
        if node.op == "read" and isinstance(node.detail[0], Reduction):
            raise Unsupported("the kernel has no sum, maximum or minimum over the carry's features")
        if rows := tuple(read.detail[0].row for read in addends(node)):
            if rows not in stages:
                vectors = [row.pieces if isinstance(row, Buffer) else graph.read(row) for row in rows]
                nodes |= _find_stages(graph, flat(vectors), stages)
                stages[rows] = Stage(vectors, ())
            reads = sorted({*stages[rows].reads, node}, key=_position)
            stages[rows] = stages[rows]._replace(reads=tuple(reads))
    return nodes


def addends(node: Node) -> list[Node]:
    """The reads of products that `node` is the sum of. Empty if it is anything else."""
    if node.op == "read":
        return [node] * isinstance(node.detail[0], Product)
    if node.op != "add":
        return []
    left, right = map(addends, node.args)
    return left + right if left and right else []


def _position(node: Node) -> tuple[int, int, int]:
    """Orders the pieces of a stage's result as they lie in its matrices."""
    product, offset = addends(node)[0].detail
    return product.matrix.index, offset, node.serial


def _reads(nodes: Iterable[Node], source: Source) -> Vector:
    return tuple(
        sorted((node for node in nodes if node.op == "read" and node.detail[0] is source), key=span_of)
    )


def span_of(read: Node) -> Span:
    return read.detail[1], read.width


def spans_of(vector: Vector) -> list[Span]:
    return [(offset, piece.width) for piece, offset in with_offsets(vector)]


def _accuracy(eqn: Any) -> Accuracy:
    if eqn.primitive.name != "dot_general" or all(atom.aval.dtype == jnp.bfloat16 for atom in eqn.invars):
        return Accuracy.BFLOAT16
    precision = eqn.params["precision"]
    each = precision if isinstance(precision, tuple) else [precision]
    return max(ACCURACIES.get(getattr(one, "name", one), Accuracy.FLOAT32) for one in each)
