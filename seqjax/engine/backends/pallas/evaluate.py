"""One step of a plan, in operations that every Pallas back end has."""

import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.backends.pallas.plan import Plan
from seqjax.engine.vectors.graph import Node, Vector, ancestors


def _flag(condition: Array) -> Array:
    """Every value is a float32, so a truth value is 0 or 1."""
    return jnp.where(condition, jnp.float32(1), jnp.float32(0))


def _test(condition: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: _flag(condition(*args))


def _floor(x: Array) -> Array:
    nearest = jax.lax.round(x, jax.lax.RoundingMethod.TO_NEAREST_EVEN)
    return nearest - _flag(nearest > x)


def _expm1(x: Array) -> Array:
    """Near zero, tanh keeps the digits that exp(x) - 1 loses."""
    return jnp.where(jnp.abs(x) < 1, jnp.tanh(0.5 * x) * (jnp.exp(x) + 1), jnp.exp(x) - 1)


def _log1p(x: Array) -> Array:
    """Near zero, the series of 2 atanh(s), with s = x / (2 + x), keeps the digits that 1 + x loses."""
    s = x / (2 + x)
    q = s * s
    series = s * (2 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9)))))
    return jnp.where(jnp.abs(x) < 0.35, series, jnp.log(1 + x))


def _power(x: Array, y: Array) -> Array:
    size = jnp.exp(y * jnp.log(jnp.abs(x)))
    of_negative = jnp.where(_floor(0.5 * y) == 0.5 * y, size, jnp.where(_floor(y) == y, -size, jnp.nan))
    return jnp.where((y == 0) | (x == 1), 1.0, jnp.where(x < 0, of_negative, size))


POINTWISE: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "abs": jnp.abs,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "sqrt": jnp.sqrt,
    "rsqrt": jax.lax.rsqrt,
    "sign": lambda x: jnp.where(jnp.abs(x) > 0, 2 * _flag(x > 0) - 1, x),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "exp": jnp.exp,
    "expm1": _expm1,
    "log": jnp.log,
    "log1p": _log1p,
    "pow": _power,
    "tanh": jnp.tanh,
    "logistic": jax.lax.logistic,
    "round_to_bfloat16": lambda x: x.astype(jnp.bfloat16).astype(jnp.float32),
    "lt": _test(operator.lt),
    "le": _test(operator.le),
    "gt": _test(operator.gt),
    "ge": _test(operator.ge),
    "eq": _test(operator.eq),
    "ne": _test(operator.ne),
    "is_finite": _test(lambda x: jnp.abs(x) < jnp.inf),
    "and": operator.mul,
    "or": jnp.maximum,
    "xor": _test(operator.ne),
    "not": lambda a: 1 - a,
    "select_n": lambda which, first, second: jnp.where(which > 0, second, first),
    "broadcast": lambda scalar: scalar,  # it is repeated over the units already
}


def evaluate(
    plan: Plan,
    known: Mapping[Node, Array],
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
    values = dict(known)

    def compute(*vectors: Vector) -> list[Array]:
        pieces = [piece for vector in vectors for piece in vector]
        for node in ancestors(pieces, values):
            if node.op == "constant":
                values[node] = full(node.detail)
            elif node not in values:
                values[node] = pointwise[node.op](*(values[arg] for arg in node.args))
        return [values[piece] for piece in pieces]

    for index, stage in enumerate(plan.stages):
        row = [  # the padding of a piece may hold NaN, which a weight of zero would not remove
            value if piece.width == units else jnp.where(unit < piece.width, value, 0.0)
            for piece, value in zip(stage.row, compute(stage.row), strict=True)
        ]
        values.update(zip(stage.reads, multiply(index, row), strict=True))
    carry, ys = compute(*plan.carry), compute(*plan.ys)
    if real is None:
        return carry, ys
    kept = [jnp.where(real > 0, new, old) for new, old in zip(carry, compute(*plan.reads.carry), strict=True)]
    return kept, [jnp.where(real > 0, y, 0.0) for y in ys]
