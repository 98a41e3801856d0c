"""xLSTM's layer with a matrix memory."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import log_sigmoid, sigmoid
from jax.typing import DTypeLike

from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_optional_sizes, check_sizes, count_centred_heads
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mixing import ProjectedMixer, join_heads, layer_norm, split_heads

GATE_CAP = 15
NORM_EPSILON = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MLSTMCell(ProjectedMixer, MatrixCell):
    """The mLSTM (Beck et al. 2024), as the layer of xLSTM 7B (Beck et al. 2025).

        q, k, v = x W                                  q is then divided by sqrt(key_size)
        i, f = 15 tanh((x W_u + b_u) / 15)             one of each for each head
        C' = sigmoid(f) C + exp(i) k v^T
        n' = sigmoid(f) n + exp(i) k
        y = (layer_norm(q^T C' / max(|q^T n'|, 1)) sigmoid(x W_g)) W_o

    Its carry is C with n as a last column, `[heads, key_size, hidden_size / heads + 1]`. The cap keeps exp(i)
    well within float32, so there is no stabiliser.

    Attributes:
        update_weights, update_bias: W_u, `[input_size, 2 * heads]`, and b_u.
        gate_weights: W_g, `[input_size, hidden_size]`.
        norm_gain: `[heads, hidden_size / heads]`. Each head is normalised alone.

    Example:
        >>> cell, x = MLSTMCell.init(jax.random.key(0), 3, 8, num_heads=2), jnp.ones((5, 3))
        >>> state, y = cell(cell.initial_carry(x), x)
        >>> state.shape, y.shape
        ((5, 2, 2, 5), (5, 8))
    """

    update_weights: Array
    update_bias: Array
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
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, with forget biases from 3 to 6. By default keys are half as wide as values."""
        check_sizes(input_size=input_size, hidden_size=hidden_size)
        check_optional_sizes(key_size=key_size)
        draw, heads = Draws(key, dtype), count_centred_heads(hidden_size, num_heads)
        keys = heads * (key_size or max(hidden_size // heads // 2, 1))
        return cls(
            input_weights=draw.weights(input_size, 2 * keys + hidden_size),
            update_weights=draw.fixed(0, input_size, 2 * heads),
            update_bias=draw.fixed(jnp.concatenate([jnp.zeros(heads), jnp.linspace(3, 6, heads)])),
            gate_weights=draw.weights(input_size, hidden_size),
            norm_gain=draw.fixed(1, heads, hidden_size // heads),
            output_weights=draw.weights(hidden_size, hidden_size),
            precision=precision,
        )

    @jit_if_built_in
    def coefficients(self, x: Array) -> Coefficients:
        self.check_widths(x)
        heads, keys = len(self.norm_gain), (self.input_weights.shape[-1] - self.hidden_size) // 2
        projected = jnp.split(self.affine(x, self.input_weights), [keys, 2 * keys], axis=-1)
        q, k, v = (split_heads(part, heads) for part in projected)
        gates = GATE_CAP * jnp.tanh(self.affine(x, self.update_weights, self.update_bias) / GATE_CAP)
        i, f = jnp.split(gates, 2, axis=-1)
        v_and_one = jnp.concatenate([v, jnp.ones_like(v[..., :1])], axis=-1)
        key = jnp.exp(i)[..., None] * k
        return Coefficients(q * q.shape[-1] ** -0.5, key, v_and_one, log_sigmoid(f)[..., None])

    @jit_if_built_in
    def read_out(self, recalled: Array, x: Array) -> Array:
        h = recalled[..., :-1] / jnp.maximum(jnp.abs(recalled[..., -1:]), 1)
        normalized = join_heads(layer_norm(h, self.norm_gain, NORM_EPSILON))
        return self.affine(normalized * sigmoid(self.affine(x, self.gate_weights)), self.output_weights)
