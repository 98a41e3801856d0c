"""RWKV-7's time mixing."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import sigmoid
from jax.typing import DTypeLike

from seqjax.cells.base import scaled, shifted, working_dtype
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_sizes, count_heads
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mixing import ProjectedMixer, join_heads, layer_norm, split_heads, unit
from seqjax.cells.window import Windowed

FASTEST_DECAY = math.exp(-0.5)
NORM_EPSILON = 1e-5  # for each feature of a head
LENGTH_EPSILON = 1e-12
SHIFT_POWERS = 0.2, 0.9, 0.7, 0.7, 0.9, 0.2  # for r, w, k, v, a and g


class LowRank(NamedTuple):
    """The parameters of `activation(x down) up + bias`."""

    down: Array
    up: Array
    bias: Array | None


class Mixed(NamedTuple):
    """What a step makes of its input and the last one."""

    coefficients: Coefficients
    gate: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RWKV7Cell(Windowed, ProjectedMixer, MatrixCell):
    """The time mixing of RWKV-7 (Peng et al. 2025). Its state S is `[heads, size, size]`, keys by values.

        x_j = x + shift_j (last x - x)                 for j in r, w, k, v, a, g
        r, k, v = x_r W, x_k W_k, x_v W_v
        w = exp(-exp(-1/2) sigmoid(decay(x_w)))        low-rank, around a tanh
        a, g = sigmoid(rate(x_a)), gate(x_g)           low-rank; the gate's is around a sigmoid
        e = k removal_gain, scaled to unit length
        k = k (1 + (a - 1) replacement_gain)
        S' = (diag(w) - (a e) e^T) S + k v^T
        y = ((layer_norm(r^T S') + sum(r k bonus) v) g) W_o

    It is the paper's first layer: later ones there also blend the first layer's v into their own.

    Attributes:
        shift: `[6, input_size]`.
        removal_gain, replacement_gain, bonus, norm_gain, norm_bias: each `[heads, size]`.

    Example:
        >>> cell, x = RWKV7Cell.init(jax.random.key(0), 3, 8, num_heads=2), jnp.ones((5, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.shape, y.shape
        ((5, 2, 4, 4), (5, 8))
    """

    shift: Array
    key_weights: Array
    value_weights: Array
    decay: LowRank
    rate: LowRank
    gate: LowRank
    removal_gain: Array
    replacement_gain: Array
    bonus: Array
    norm_gain: Array
    norm_bias: Array

    @property
    def window_size(self) -> int:
        return 2

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        rank: int = 32,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, whose shifts and decays vary by feature. `rank` is that of the three low-rank maps."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, rank=rank)
        draw, heads = Draws(key, dtype), count_heads(hidden_size, num_heads)
        size = hidden_size // heads
        across_input = jnp.arange(input_size, dtype=jnp.float32) / input_size
        across_layer = jnp.linspace(-0.5, 0.5, hidden_size)
        across_head = jnp.tile(jnp.linspace(-1, 1, size), heads)
        zigzag = across_head * jnp.abs(across_head)

        def low_rank(bias: Array | None, gain: float) -> LowRank:
            down, up = draw.weights(input_size, rank), draw.weights(rank, hidden_size, gain=gain)
            return LowRank(down, up, None if bias is None else draw.fixed(bias))

        return cls(
            shift=draw.fixed(jnp.stack([1 - across_input**power for power in SHIFT_POWERS])),
            input_weights=draw.weights(input_size, hidden_size, gain=0.5),
            key_weights=draw.weights(input_size, hidden_size, gain=0.05),
            value_weights=draw.weights(input_size, hidden_size, gain=0.5),
            decay=low_rank(-2.5 + 6 * across_layer + 2.5 * zigzag, gain=0.1),
            rate=low_rank(-0.19 + 0.4 * across_layer + 0.3 * zigzag, gain=0.1),
            gate=low_rank(None, gain=1.0),
            removal_gain=draw.fixed(split_heads(0.71 - 0.1 * across_layer, heads)),
            replacement_gain=draw.fixed(1.02, heads, size),
            bonus=draw.fixed(-0.04, heads, size),
            norm_gain=draw.fixed(1, heads, size),
            norm_bias=draw.fixed(0, heads, size),
            output_weights=draw.weights(hidden_size, hidden_size),
            precision=precision,
        )

    def project(self, x: Array) -> Array:
        self.check_widths(x)
        return jnp.asarray(x, working_dtype(x, self.input_weights))

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Mixed:
        last, x = window
        x_r, x_w, x_k, x_v, x_a, x_g = (x + scaled(last - x, share) for share in jnp.unstack(self.shift))
        flat = (
            self.affine(x_r, self.input_weights),
            self.affine(x_k, self.key_weights),
            self.affine(x_v, self.value_weights),
            -FASTEST_DECAY * sigmoid(self._low_rank(x_w, self.decay, jnp.tanh)),
            sigmoid(self._low_rank(x_a, self.rate, jax.nn.identity)),
        )
        r, k, v, log_decay, rate = (split_heads(each, len(self.bonus)) for each in flat)
        removed = unit(scaled(k, self.removal_gain), LENGTH_EPSILON)
        k = k * (1 + scaled(rate - 1, self.replacement_gain))
        coefficients = Coefficients(r, k, v, log_decay, b=-removed, a=rate * removed)
        return Mixed(coefficients, self._low_rank(x_g, self.gate, sigmoid))

    def coefficients(self, now: Mixed) -> Coefficients:
        return now.coefficients

    @jit_if_built_in
    def read_out(self, recalled: Array, now: Mixed) -> Array:
        r, k, v, *_ = now.coefficients
        normalized = layer_norm(recalled, self.norm_gain, v.shape[-1] * NORM_EPSILON)
        present = scaled(r * k, self.bonus).sum(-1, keepdims=True) * v
        gated = join_heads(shifted(normalized, self.norm_bias) + present) * now.gate
        return self.affine(gated, self.output_weights)

    def _low_rank(self, x: Array, weights: LowRank, activation: Callable[[Array], Array]) -> Array:
        return self.affine(activation(self.affine(x, weights.down)), weights.up, weights.bias)
