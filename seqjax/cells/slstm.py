"""xLSTM's layer with a scalar memory."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import log_sigmoid, sigmoid, silu
from jax.typing import DTypeLike

from seqjax.cells.base import scaled
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.drawing import Draws, check_sizes, count_centred_heads
from seqjax.cells.mixing import ConvMixer, join_heads, layer_norm, split_heads
from seqjax.cells.window import WindowedState

NORM_EPSILON = 1e-5


class SLSTMState(NamedTuple):
    """The memory, its normaliser, the stabiliser and the output, each `[heads, hidden_size / heads]`."""

    c: Array
    n: Array
    m: Array
    h: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SLSTMCell(ConvMixer):
    """The sLSTM (Beck et al. 2024). Its state is an `SLSTMState`. Only W mixes the heads.

        u = x W
        i, f = silu(conv(u)) V_if + h U_if + b_if
        z, o = u V_zo + h U_zo + b_zo
        c' = sigmoid(f) c + exp(i) tanh(z)
        n' = sigmoid(f) n + exp(i)
        h' = sigmoid(o) c' / n'
        y = layer_norm(h')

    The carry holds c and n divided by exp(m), where m' = max(log(sigmoid(f)) + m, i), so that none overflows.

    Attributes:
        update_weights, content_weights: V_if and V_zo, each `[heads, size, 2 * size]`.
        recurrent_weights, bias: U, `[heads, size, 4 * size]`, and b, with the gates i, f, z, o side by side.
        norm_gain: `[heads, size]`. Each head is normalised alone.

    Example:
        >>> cell, x = SLSTMCell.init(jax.random.key(0), 3, 8, num_heads=2), jnp.ones((5, 3))
        >>> carry, y = cell(cell.initial_carry(x), x)
        >>> carry.state.c.shape, y.shape
        ((5, 2, 4), (5, 8))
    """

    update_weights: Array
    content_weights: Array
    recurrent_weights: Array
    bias: Array
    norm_gain: Array

    @property
    def hidden_size(self) -> int:
        return self.input_weights.shape[-1]

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        num_heads: int | None = None,
        conv_size: int = 4,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell. U is zero, and each head's forget biases fall from 5 to -7, by a power law."""
        check_sizes(input_size=input_size, hidden_size=hidden_size, conv_size=conv_size)
        draw, heads = Draws(key, dtype), count_centred_heads(hidden_size, num_heads)
        size = hidden_size // heads
        forget_bias = 5 - 12 * jnp.linspace(0, 1, size) ** 0.3
        return cls(
            input_weights=draw.weights(input_size, hidden_size, gain=3**0.5),  # u has the variance of x
            conv_weights=draw.weights(conv_size, hidden_size),
            conv_bias=draw.fixed(0, hidden_size),
            update_weights=draw.weights(heads, size, 2 * size),
            content_weights=draw.weights(heads, size, 2 * size),
            recurrent_weights=draw.fixed(0, heads, size, 4 * size),
            bias=draw.fixed(jnp.pad(forget_bias, (size, 2 * size)), heads, 4 * size),
            norm_gain=draw.fixed(1, heads, size),
            precision=precision,
        )

    @jit_if_built_in
    def features(self, window: tuple[Array, ...], x: Array) -> Array:
        """The input's share of the four gates."""
        heads = len(self.bias)
        update = self.affine_by_head(split_heads(silu(self.convolve(window)), heads), self.update_weights)
        content = self.affine_by_head(split_heads(window[-1], heads), self.content_weights)
        return jnp.concatenate([update, content], axis=-1)

    def initial_carry(self, x: Array) -> WindowedState:
        by_head = split_heads(self.project(x), len(self.bias))
        return WindowedState(self.empty_window(x), SLSTMState(*(jnp.zeros_like(by_head) for _ in "cnmh")))

    @jit_if_built_in
    def __call__(  # type: ignore[override]
        self, carry: WindowedState, x: Array, *, recurrent_mask: Array | None = None
    ) -> tuple[WindowedState, Array]:
        """One step: `x` is `[*batch, input_size]`. `recurrent_mask` scales h in the product with U."""
        recent, state = self.split_carry(carry)
        recent, from_x = self.slide(recent, x)
        self._check_state(state)
        c, n, m, h = state
        from_h = self.affine_by_head(scaled(h, recurrent_mask), self.recurrent_weights, self.bias)
        i, f, z, o = jnp.split(from_x + from_h, 4, axis=-1)
        log_kept = jnp.where(n == 0, i, log_sigmoid(f) + m)  # an empty memory sets no scale
        m = jnp.maximum(log_kept, i)
        kept, written = jnp.exp(log_kept - m), jnp.exp(i - m)
        c = kept * c + written * jnp.tanh(z)
        n = kept * n + written
        h = sigmoid(o) * c / jnp.maximum(n, 1)  # only zoneout or a learned carry makes n less than 1
        y = join_heads(layer_norm(h, self.norm_gain, NORM_EPSILON))
        return WindowedState(recent, SLSTMState(c, n, m, h)), y

    def _check_state(self, state: SLSTMState) -> None:
        shapes = [jnp.shape(part)[-2:] for part in jax.tree.leaves(state)]
        if shapes != [self.norm_gain.shape] * len(SLSTMState._fields):
            raise ValueError(
                f"This SLSTMCell has a state of c, n, m and h, each of shape {self.norm_gain.shape}, but got "
                f"shapes {shapes}. Start from `cell.initial_carry(x)`."
            )
