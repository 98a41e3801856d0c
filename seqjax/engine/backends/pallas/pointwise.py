"""The IR's primitive operations in those that every Pallas back end has. Every value is a float32."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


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
    of_negative = jnp.where((x == -jnp.inf) & (_floor(y) != y), size, of_negative)
    is_one = (y == 0) | (x == 1) | ((x == -1) & (jnp.abs(y) == jnp.inf))
    return jnp.where(is_one, 1.0, jnp.where(x < 0, of_negative, size))


POINTWISE: dict[str, Callable[..., Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "fma": lambda a, b, c: a * b + c,
    "div": operator.truediv,
    "neg": operator.neg,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "abs": jnp.abs,
    "floor": _floor,
    "sqrt": jnp.sqrt,
    "rsqrt": jax.lax.rsqrt,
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
    "eq": _test(operator.eq),
    "ne": _test(operator.ne),
    "and": operator.mul,
    "or": jnp.maximum,
    "xor": _test(operator.ne),
    "not": lambda a: 1 - a,
    "select": lambda condition, chosen, other: jnp.where(condition > 0, chosen, other),
    "convert": lambda x: x,
}
