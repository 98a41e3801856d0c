"""Griffin's recurrent block, around the real-gated linear recurrent unit."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import gelu, sigmoid, softplus
from jax.typing import DTypeLike

from seqjax.cells.base import like
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_optional_sizes, check_sizes, count_heads, inverse_softplus
from seqjax.cells.linear import LinearCell
from seqjax.cells.mixing import ConvMixer, Convolved, ProjectedMixer, join_heads, split_heads

SHARPNESS = 8
LEAST_VARIANCE = 1e-12  # a root has no derivative at zero


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RGLRUCell(ConvMixer, ProjectedMixer, LinearCell):
    """The recurrent block of Griffin and Hawk (De et al. 2024). Its state h is `[state_size]`.

        u = conv(x W)
        r, i = sigmoid(u V + b)                        V is block-diagonal, with a block for each head
        a = exp(-8 r softplus(rate))
        h' = a h + sqrt(1 - a^2) i u
        y = (h' gelu(x W_g)) W_o

    Attributes:
        update_weights, update_bias: V, `[heads, size, 2 * size]`, and b, `[heads, 2 * size]`.
        gate_weights: W_g, `[input_size, state_size]`.

    Example:
        >>> cell, x = RGLRUCell.init(jax.random.key(0), 3, 4, state_size=8), jnp.ones((2, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.shape, y.shape
        ((2, 8), (2, 4))
    """

    update_weights: Array
    update_bias: Array
    rate: Array
    gate_weights: Array

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        state_size: int | None = None,
        conv_size: int = 4,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, in which a is uniform from 0.9 to 0.999 at r = 1. By default h is as wide as y."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, conv_size=conv_size)
        check_optional_sizes(state_size=state_size)
        draw, states = Draws(key, dtype), state_size or hidden_size
        heads = count_heads(states, num_heads)
        size, lecun = states // heads, 3**0.5
        return cls(
            input_weights=draw.weights(input_size, states, gain=lecun),
            conv_weights=draw.weights(conv_size, states),
            conv_bias=draw.fixed(0, states),
            update_weights=draw.weights(heads, size, 2 * size, gain=lecun),
            update_bias=draw.fixed(0, heads, 2 * size),
            rate=draw.fixed(inverse_softplus(-jnp.log(draw.between(0.9, 0.999, states)) / SHARPNESS)),
            gate_weights=draw.weights(input_size, states, gain=lecun),
            output_weights=draw.weights(states, hidden_size, gain=lecun),
            precision=precision,
        )

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Convolved:
        return Convolved(x, self.convolve(window))

    @jit_if_built_in
    def coefficients(self, now: Convolved) -> tuple[Array, Array]:
        by_head = split_heads(now.u, len(self.update_bias))
        gates = sigmoid(self.affine_by_head(by_head, self.update_weights, self.update_bias))
        r, i = map(join_heads, jnp.split(gates, 2, axis=-1))
        log_a = -SHARPNESS * r * softplus(like(r, self.rate))
        variance = jnp.maximum(-jnp.expm1(2 * log_a), LEAST_VARIANCE)
        return jnp.exp(log_a), jnp.sqrt(variance) * i * now.u

    @jit_if_built_in
    def read_out(self, h: Array, now: Convolved) -> Array:
        return self.affine(h * gelu(self.affine(now.x, self.gate_weights)), self.output_weights)
