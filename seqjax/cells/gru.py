"""The gated recurrent unit, in both of its forms."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from seqjax.cells.base import STATIC, init_dense, scaled, shifted, with_gate_bias
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.options import Activation, GatedCell, LayerNorm, normalized, register_with_activations


@register_with_activations
@dataclasses.dataclass(frozen=True, eq=False)
class GRUCell(GatedCell):
    """The gated recurrent unit (Cho et al. 2014), with gates r, z, n. Its carry and its output are both h.

        r = sigmoid(x W_r + h U_r + b_r)
        z = sigmoid(x W_z + h U_z + b_z)
        n = tanh(x W_n + b_n + r (h U_n + b_u))    reset after the product, as in cuDNN and PyTorch
        n = tanh(x W_n + b_n + (r h) U_n)          reset before it, as in Chung et al. 2014
        h' = z h + (1 - z) n

    Attributes:
        candidate_bias: b_u, `[hidden_size]`, or None. The reset-before form has no such bias.
        layer_norm: if not None, each product is normalised before its bias is added (Ba et al. 2016):
            those of r and z together, and that of n alone.
        reset_after: selects the form. By default, it is whether there is a `candidate_bias`.

    Example:
        >>> import jax
        >>> cell = GRUCell.init(jax.random.key(0), 3, 5, reset_after=False)
        >>> x = jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> y.shape
        (2, 5)
    """

    candidate_bias: Array | None
    layer_norm: LayerNorm | None = None
    reset_after: bool | None = dataclasses.field(default=None, kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reset_after is None:
            object.__setattr__(self, "reset_after", self.candidate_bias is not None)
        elif not self.reset_after and self.candidate_bias is not None:
            raise ValueError(
                "Only a reset-after GRU has a candidate_bias, got reset_after=False. Pass None for it."
            )

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        reset_after: bool = True,
        layer_norm: bool = False,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        use_bias: bool = True,
        forget_bias: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        **initializers: Any,
    ) -> Self:
        """A new cell, which applies the reset gate after the recurrent product or before it.

        Args:
            forget_bias: added to b_z, so that a larger one keeps h for longer.
            **initializers: `kernel_init`, `recurrent_kernel_init` and `bias_init`, for each gate's block.
        """
        w, u, b = init_dense(key, input_size, hidden_size, 3, dtype, use_bias, **initializers)
        return cls(
            w,
            u,
            with_gate_bias(b, 1, hidden_size, forget_bias),
            jnp.zeros(hidden_size, dtype) if reset_after and use_bias else None,
            LayerNorm(jnp.ones(3 * hidden_size, dtype), jnp.ones(3 * hidden_size, dtype))
            if layer_norm
            else None,
            reset_after=bool(reset_after),
            activation=activation,
            gate_activation=gate_activation,
            precision=precision,
        )

    @jit_if_built_in
    def __call__(self, h: Array, x: Array, *, recurrent_mask: Array | None = None) -> tuple[Array, Array]:
        """One step: `x` is `[*batch, input_size]`. `recurrent_mask` scales h in the products with U."""
        self.check_widths(x, h)
        (sigmoid, tanh), (g_x, g_h, *_) = self.functions(), self.layer_norm or (None,) * 2
        seen = scaled(h, recurrent_mask)
        from_x = shifted(self._normalized(self.affine(x, self.input_weights), g_x), self.bias)
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        if self.reset_after:
            h_r, h_z, h_n = jnp.split(
                self._normalized(self.affine(seen, self.recurrent_weights), g_h), 3, axis=-1
            )
            recalled = sigmoid(x_r + h_r) * shifted(h_n, self.candidate_bias)
        else:
            u_gates, u_n = self._gates_and_candidate(self.recurrent_weights)
            g_gates, g_n = (None, None) if g_h is None else self._gates_and_candidate(g_h)
            h_r, h_z = jnp.split(normalized(self.affine(seen, u_gates), g_gates), 2, axis=-1)
            recalled = normalized(self.affine(sigmoid(x_r + h_r) * seen, u_n), g_n)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * tanh(x_n + recalled)
        return h, h

    def _gates_and_candidate(self, a: Array) -> list[Array]:
        return jnp.split(a, [2 * self.hidden_size], axis=-1)

    def _normalized(self, product: Array, gain: Array | None) -> Array:
        if gain is None:
            return product
        parts = map(normalized, self._gates_and_candidate(product), self._gates_and_candidate(gain))
        return jnp.concatenate(list(parts), -1)
