"""Chooses one token from logits."""

import numbers

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.cells.base import working_dtype
from seqjax.engine.internals import is_tracer


def likeliest_token(logits: ArrayLike) -> Array:
    """The largest of `[..., classes]` logits, or -1 if they hold a NaN or forbid every class.

    >>> likeliest_token(jnp.array([[0.0, 2.0], [0.0, jnp.nan]])).tolist()
    [1, -1]
    """
    logits = jnp.asarray(logits)
    return jnp.where((logits > -jnp.inf).any(-1) & ~jnp.isnan(logits).any(-1), logits.argmax(-1), -1)


def sample_token(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> Array:
    """Draws from `softmax(logits / temperature)` for logits `[..., classes]`; -1 as in `likeliest_token`.

    Args:
        temperature: at 0, the likeliest token is taken.
        top_k: only so many of the likeliest tokens are drawn from. It must be static under `jit`.
        top_p: of those, only the fewest that hold this share of their probability (Holtzman et al. 2020).

    >>> int(sample_token(jax.random.key(0), jnp.log(jnp.array([0.3, 0.4, 0.3])), top_p=0.35))
    1
    """
    check_temperature(temperature)
    if top_k is not None:
        check_count("top_k", top_k)
    if not (top_p is None or is_tracer(top_p) or 0 < top_p <= 1):  # type: ignore[operator]
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}. Pass None to keep every token.")
    logits = jnp.asarray(logits)
    logits = logits.astype(working_dtype(logits))
    logits = logits - logits.max(-1, keepdims=True)  # so that a tiny temperature cannot overflow the best
    greedy = temperature < jnp.finfo(logits.dtype).tiny
    tempered = logits / jnp.where(greedy, 1, temperature)
    if top_k is not None or top_p is not None:
        tempered = jnp.vectorize(lambda row: _truncate(row, top_k, top_p), signature="(c)->(c)")(tempered)
    noise = jax.random.gumbel(key, logits.shape, logits.dtype)
    return likeliest_token(jnp.where(greedy, logits, tempered + noise))


def check_temperature(temperature: ArrayLike) -> None:
    if not (is_tracer(temperature) or 0 <= temperature < jnp.inf):  # type: ignore[operator]
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}. 1 changes nothing.")


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, static under `jit`, got {value!r}.")


def _truncate(logits: Array, top_k: int | None, top_p: ArrayLike | None) -> Array:
    """Sets all but the likeliest logits to -inf. Of equal ones, the first are kept."""
    classes = len(logits)
    best, tokens = jax.lax.top_k(logits, min(top_k or classes, classes))
    if top_p is not None:
        p = jax.nn.softmax(best)
        best = jnp.where(p.cumsum() - p >= top_p, -jnp.inf, best)
    return jnp.full_like(logits, -jnp.inf).at[tokens].set(best)
