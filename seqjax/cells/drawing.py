"""The sizes and the first parameters of the sequence-mixing layers."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqjax.cells.base import is_size

HEAD_SIZE, FEWEST_HEADS = 64, 4
SMALLEST_HEAD = 8  # a norm over fewer features leaves little of them
TIME_STEPS = 1e-3, 1e-1  # Mamba's range


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not is_size(size):
            raise ValueError(f"{name} must be a positive integer, got {size!r}.")


def check_optional_sizes(**sizes: int | None) -> None:
    """None stands for an option's default."""
    check_sizes(**{name: size for name, size in sizes.items() if size is not None})


def count_heads(width: int, num_heads: int | None) -> int:
    """By default, heads of 64 features where four or more fit exactly; else 4 or 2 of at least 8; else 1."""
    check_optional_sizes(num_heads=num_heads)
    if num_heads is None:
        heads, spare = divmod(width, HEAD_SIZE)
        if heads >= FEWEST_HEADS and not spare:
            return heads
        return next((count for count in (4, 2) if not width % count and width >= count * SMALLEST_HEAD), 1)
    if width % num_heads:
        raise ValueError(
            f"num_heads must divide the {width} features that the heads share, got {num_heads}. "
            "Change either, or leave `num_heads` out."
        )
    return num_heads


def count_centred_heads(width: int, num_heads: int | None) -> int:
    """`count_heads`, for a layer that subtracts each head's mean from its output."""
    heads = count_heads(width, num_heads)
    if heads == width:
        raise ValueError(
            "This layer subtracts each head's mean, so a head of one feature gives only zeros; got "
            f"hidden_size={width} and num_heads={heads}. Use fewer heads, or a wider layer and then a Linear."
        )
    return heads


class Draws:
    """Makes parameters of one type, each from a new key."""

    def __init__(self, key: Array, dtype: DTypeLike) -> None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"A cell's parameters must have a floating type such as float32, got {dtype!r}.")
        self._key, self._dtype = key, dtype

    def between(self, low: float, high: float, *shape: int) -> Array:
        """Uniform draws in float32, from which to compute a parameter."""
        self._key, key = jax.random.split(self._key)
        return jax.random.uniform(key, shape, jnp.float32, low, high)

    def fixed(self, values: ArrayLike, *shape: int) -> Array:
        """`values` as a parameter, broadcast to `shape` if that is given."""
        return jnp.full(shape or jnp.shape(values), values, self._dtype)

    def weights(self, *shape: int, gain: float = 1.0) -> Array:
        """`[..., inputs, outputs]`, uniform within `gain / sqrt(inputs)` of zero."""
        limit = gain / math.sqrt(shape[-2])
        return self.fixed(self.between(-limit, limit, *shape))

    def time_step_bias(self, size: int) -> Array:
        """A bias whose softplus is log-uniform from 0.001 to 0.1."""
        low, high = map(math.log, TIME_STEPS)
        return self.fixed(inverse_softplus(jnp.exp(self.between(low, high, size))))


def inverse_softplus(y: Array) -> Array:
    return jnp.log(jnp.expm1(y))
