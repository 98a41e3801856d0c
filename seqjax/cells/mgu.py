"""The minimal gated unit."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from seqjax.cells.base import init_dense, scaled, with_gate_bias
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.options import Activation, GatedCell, register_with_activations


@register_with_activations
@dataclasses.dataclass(frozen=True, eq=False)
class MGUCell(GatedCell):
    """The minimal gated unit (Zhou et al. 2016), with gates f, n. Its carry and its output are both h.

        f = sigmoid(x W_f + h U_f + b_f)
        n = tanh(x W_n + (f h) U_n + b_n)
        h' = (1 - f) h + f n

    Example:
        >>> import jax
        >>> cell = MGUCell.init(jax.random.key(0), 3, 5)
        >>> x = jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> y.shape
        (2, 5)
    """

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: Activation = "tanh",
        gate_activation: Activation = "sigmoid",
        use_bias: bool = True,
        forget_bias: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        **initializers: Any,
    ) -> Self:
        """A new cell.

        Args:
            forget_bias: taken from b_f, so that a larger one keeps h for longer.
            **initializers: `kernel_init`, `recurrent_kernel_init` and `bias_init`, for each gate's block.
        """
        w, u, b = init_dense(key, input_size, hidden_size, 2, dtype, use_bias, **initializers)
        b = with_gate_bias(b, 0, hidden_size, -forget_bias)
        return cls(w, u, b, activation=activation, gate_activation=gate_activation, precision=precision)

    @jit_if_built_in
    def __call__(self, h: Array, x: Array, *, recurrent_mask: Array | None = None) -> tuple[Array, Array]:
        """One step: `x` is `[*batch, input_size]`. `recurrent_mask` scales h in the products with U."""
        self.check_widths(x, h)
        (sigmoid, tanh), seen = self.functions(), scaled(h, recurrent_mask)
        x_f, x_n = jnp.split(self.affine(x, self.input_weights, self.bias), 2, axis=-1)
        u_f, u_n = jnp.split(self.recurrent_weights, 2, axis=-1)
        f = sigmoid(x_f + self.affine(seen, u_f))
        h = (1 - f) * h + f * tanh(x_n + self.affine(f * seen, u_n))
        return h, h
