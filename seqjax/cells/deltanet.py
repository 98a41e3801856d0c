"""The gated delta rule."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import sigmoid, silu, softplus
from jax.typing import DTypeLike

from seqjax.cells.base import like, shifted
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_optional_sizes, check_sizes, count_heads
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mixing import ConvMixer, Convolved, ProjectedMixer, join_heads, rms_norm, split_heads, unit

NORM_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GatedDeltaNetCell(ConvMixer, ProjectedMixer, MatrixCell):
    """Gated DeltaNet (Yang et al. 2025). Its state S is `[heads, key_size, hidden_size / heads]`.

        q, k, v = silu(conv(x W))                      q and k are then scaled to unit length
        beta, r = x W_u                                one of each for each head
        alpha = exp(-softplus(r + b_t) exp(log_rate))
        S' = alpha S + sigmoid(beta) k (v - alpha S^T k)^T
        y = (rms_norm(q^T S' / sqrt(key_size)) silu(x W_g)) W_o

    Attributes:
        update_weights: W_u, `[input_size, 2 * heads]`.
        time_step_bias: b_t, `[heads]`.
        gate_weights: W_g, `[input_size, hidden_size]`.
        norm_gain: `[hidden_size / heads]`. Each head is normalised alone.

    Example:
        >>> cell, x = GatedDeltaNetCell.init(jax.random.key(0), 3, 8, num_heads=2), jnp.ones((5, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.shape, y.shape
        ((5, 2, 4, 4), (5, 8))
    """

    update_weights: Array
    time_step_bias: Array
    log_rate: Array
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
        key_size: int | None = None,
        conv_size: int = 4,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, which decays as Mamba-2 does. By default a head's keys are as wide as its values."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, conv_size=conv_size)
        check_optional_sizes(key_size=key_size)
        draw, heads = Draws(key, dtype), count_heads(hidden_size, num_heads)
        convolved = 2 * heads * (key_size or hidden_size // heads) + hidden_size
        return cls(
            input_weights=draw.weights(input_size, convolved),
            conv_weights=draw.weights(conv_size, convolved),
            conv_bias=None,
            update_weights=draw.weights(input_size, 2 * heads),
            time_step_bias=draw.time_step_bias(heads),
            log_rate=draw.fixed(jnp.log(draw.between(1, 16, heads))),
            gate_weights=draw.weights(input_size, hidden_size),
            norm_gain=draw.fixed(1, hidden_size // heads),
            output_weights=draw.weights(hidden_size, hidden_size),
            precision=precision,
        )

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Convolved:
        return Convolved(x, silu(self.convolve(window)))

    @jit_if_built_in
    def coefficients(self, now: Convolved) -> Coefficients:
        heads, keys = len(self.log_rate), (now.u.shape[-1] - self.hidden_size) // 2
        q, k, v = (split_heads(part, heads) for part in jnp.split(now.u, [keys, 2 * keys], axis=-1))
        q, k = unit(q, NORM_EPSILON), unit(k, NORM_EPSILON)
        beta, r = jnp.split(self.affine(now.x, self.update_weights), 2, axis=-1)
        strength = sigmoid(beta)[..., None]
        log_decay = (-softplus(shifted(r, self.time_step_bias)) * jnp.exp(like(r, self.log_rate)))[..., None]
        erased = -strength * jnp.exp(log_decay) * k
        return Coefficients(q * q.shape[-1] ** -0.5, k, strength * v, log_decay, b=erased)

    @jit_if_built_in
    def read_out(self, recalled: Array, now: Convolved) -> Array:
        normalized = join_heads(rms_norm(recalled, self.norm_gain, NORM_EPSILON))
        return self.affine(normalized * silu(self.affine(now.x, self.gate_weights)), self.output_weights)
