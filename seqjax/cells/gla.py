"""Gated linear attention."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import log_sigmoid, silu
from jax.typing import DTypeLike

from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_optional_sizes, check_sizes, count_heads
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mixing import ProjectedMixer, join_heads, rms_norm, split_heads

TEMPERATURE = 16
NORM_EPSILON = 1e-5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GLACell(ProjectedMixer, MatrixCell):
    """Gated linear attention (Yang et al. 2023). Its carry S is `[heads, key_size, hidden_size / heads]`.

        q, k, v = x W
        S' = diag(sigmoid(x W_1 W_2 + b)^(1/16)) S + k v^T
        y = (rms_norm(q^T S' / sqrt(key_size)) silu(x W_g)) W_o

    Attributes:
        decay_down, decay_up, decay_bias: W_1, `[input_size, rank]`; W_2, `[rank, heads * key_size]`; and b.
        gate_weights: W_g, `[input_size, hidden_size]`.
        norm_gain: `[hidden_size / heads]`. Each head is normalised alone.

    Example:
        >>> cell, x = GLACell.init(jax.random.key(0), 3, 8, num_heads=2), jnp.ones((5, 3))
        >>> state, y = cell(cell.initial_carry(x), x)
        >>> state.shape, y.shape
        ((5, 2, 2, 4), (5, 8))
    """

    decay_down: Array
    decay_up: Array
    decay_bias: Array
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
        rank: int = 16,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell. By default a head's keys are half as wide as its values."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, rank=rank)
        check_optional_sizes(key_size=key_size)
        draw, heads = Draws(key, dtype), count_heads(hidden_size, num_heads)
        keys = heads * (key_size or max(hidden_size // heads // 2, 1))
        return cls(
            input_weights=draw.weights(input_size, 2 * keys + hidden_size),
            decay_down=draw.weights(input_size, rank),
            decay_up=draw.weights(rank, keys),
            decay_bias=draw.fixed(0, keys),
            gate_weights=draw.weights(input_size, hidden_size),
            norm_gain=draw.fixed(1, hidden_size // heads),
            output_weights=draw.weights(hidden_size, hidden_size),
            precision=precision,
        )

    @jit_if_built_in
    def coefficients(self, x: Array) -> Coefficients:
        self.check_widths(x)
        heads, keys = self.hidden_size // len(self.norm_gain), len(self.decay_bias)
        projected = jnp.split(self.affine(x, self.input_weights), [keys, 2 * keys], axis=-1)
        q, k, v = (split_heads(part, heads) for part in projected)
        decay = self.affine(self.affine(x, self.decay_down), self.decay_up, self.decay_bias)
        log_decay = split_heads(log_sigmoid(decay) / TEMPERATURE, heads)
        return Coefficients(q * q.shape[-1] ** -0.5, k, v, log_decay)

    @jit_if_built_in
    def read_out(self, recalled: Array, x: Array) -> Array:
        normalized = join_heads(rms_norm(recalled, self.norm_gain, NORM_EPSILON))
        return self.affine(normalized * silu(self.affine(x, self.gate_weights)), self.output_weights)
