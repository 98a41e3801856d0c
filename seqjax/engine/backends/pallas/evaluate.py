"""Evaluates one step of a plan."""

from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from seqjax.engine.backends.pallas.plan import Piece, Plan, Vector
from seqjax.engine.backends.pallas.pointwise import POINTWISE
from seqjax.engine.ir.nodes import Apply, Constant, Node, ancestors


def evaluate(
    plan: Plan,
    known: Mapping[Piece, Array],
    real: Array | None,
    unit: Array,
    units: int,
    multiply: Callable[[int, list[Array]], Sequence[Array]],
    full: Callable[[float], Array],
    pointwise: Mapping[str, Callable[..., Array]] = POINTWISE,
) -> tuple[list[Array], list[Array]]:
    """The pieces of the new carry and of the ys. All arrays are tiles of one shape, over rows and units.

    Args:
        known: the value of everything in `plan.reads`.
        real: positive in the rows that take this step, or None if all do.
        unit: each element's index among the `units` that pieces are padded to.
        multiply: from a stage's index and the pieces of its row to the pieces of its result.
        full: a tile of one value.
    """
    values: dict[Node, Array] = {piece.node: value for piece, value in known.items()}

    def compute(*vectors: Vector) -> list[Array]:
        roots = [piece.node for vector in vectors for piece in vector]
        for node in ancestors(roots, values):
            if isinstance(node, Constant):
                values[node] = full(node.value)
            elif isinstance(node, Apply) and node not in values:
                values[node] = pointwise[node.op](*(values[arg] for arg in node.args))
        return [values[root] for root in roots]

    for index, stage in enumerate(plan.stages):
        row = [  # the padding of a piece may hold NaN, which a weight of zero would not remove
            value if piece.width == units else jnp.where(unit < piece.width, value, 0.0)
            for piece, value in zip(stage.row, compute(stage.row), strict=True)
        ]
        values.update(zip((piece.node for piece in stage.reads), multiply(index, row), strict=True))
    carry, ys = compute(*plan.carry), compute(*plan.ys)
    if real is None:
        return carry, ys
    kept = [jnp.where(real > 0, new, old) for new, old in zip(carry, compute(*plan.reads.carry), strict=True)]
    return kept, [jnp.where(real > 0, y, 0.0) for y in ys]
