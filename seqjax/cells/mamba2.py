"""Mamba-2: a state-space layer with one decay a head, which makes it linear attention."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import silu, softplus
from jax.typing import DTypeLike

from seqjax.cells.base import like, scaled
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_sizes, count_heads
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mixing import ConvMixer, Convolved, ProjectedMixer, join_heads, rms_norm, split_heads

NORM_EPSILON = 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mamba2Cell(ConvMixer, ProjectedMixer, MatrixCell):
    """Mamba-2 (Dao and Gu 2024). Its state S is `[heads, state_size, channels / heads]`.

        u, B, C = silu(conv(x W))                      the heads share B and C
        dt = softplus(x W_t + b_t)                     one for each head, as are log_rate and skip
        S' = exp(-dt exp(log_rate)) S + B (dt u)^T
        y = rms_norm((C^T S' + skip u) silu(x W_g)) W_o

    Attributes:
        time_step_weights, time_step_bias: W_t, `[input_size, heads]`, and b_t.
        gate_weights: W_g, `[input_size, channels]`, with `expand * hidden_size` channels.
        norm_gain: `[channels]`.

    Example:
        >>> cell, x = Mamba2Cell.init(jax.random.key(0), 3, 4, state_size=5), jnp.ones((2, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.shape, y.shape
        ((2, 1, 5, 8), (2, 4))
    """

    time_step_weights: Array
    time_step_bias: Array
    log_rate: Array
    skip: Array
    gate_weights: Array
    norm_gain: Array

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        state_size: int = 64,
        expand: int = 2,
        conv_size: int = 4,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, with rates uniform from 1 to 16."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, state_size=state_size)
        check_sizes(expand=expand, conv_size=conv_size)
        draw, channels = Draws(key, dtype), expand * hidden_size
        heads, convolved = count_heads(channels, num_heads), channels + 2 * state_size
        return cls(
            input_weights=draw.weights(input_size, convolved),
            conv_weights=draw.weights(conv_size, convolved),
            conv_bias=draw.fixed(0, convolved),
            time_step_weights=draw.weights(input_size, heads),
            time_step_bias=draw.time_step_bias(heads),
            log_rate=draw.fixed(jnp.log(draw.between(1, 16, heads))),
            skip=draw.fixed(1, heads),
            gate_weights=draw.weights(input_size, channels),
            norm_gain=draw.fixed(1, channels),
            output_weights=draw.weights(channels, hidden_size),
            precision=precision,
        )

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Convolved:
        return Convolved(x, silu(self.convolve(window)))

    @jit_if_built_in
    def coefficients(self, now: Convolved) -> Coefficients:
        u, b, c = self._split(now.u)
        time_step = softplus(self.affine(now.x, self.time_step_weights, self.time_step_bias))
        log_decay = -time_step * jnp.exp(like(time_step, self.log_rate))
        return Coefficients(c, b, time_step[..., None] * u, log_decay[..., None])

    @jit_if_built_in
    def read_out(self, recalled: Array, now: Convolved) -> Array:
        u, _, _ = self._split(now.u)
        gate = silu(self.affine(now.x, self.gate_weights))
        gated = join_heads(recalled + scaled(u, self.skip[:, None])) * gate
        return self.affine(rms_norm(gated, self.norm_gain, NORM_EPSILON), self.output_weights)

    def _split(self, convolved: Array) -> tuple[Array, Array, Array]:
        """u by head, and B and C as those of one head."""
        u, shared = jnp.split(convolved, [len(self.norm_gain)], axis=-1)
        b, c = jnp.split(shared, 2, axis=-1)
        return split_heads(u, len(self.skip)), b[..., None, :], c[..., None, :]
