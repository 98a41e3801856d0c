"""The plain recurrent cell."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from seqjax.cells.base import STATIC, DenseCell, init_dense, scaled
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.options import Activation, function_of, register_with_activations


@register_with_activations
@dataclasses.dataclass(frozen=True, eq=False)
class RNNCell(DenseCell):
    """The plain recurrent cell (Elman 1990). Its carry and its output are both h.

        h' = activation(x W + h U + b)

    Example:
        >>> import jax
        >>> cell = RNNCell.init(jax.random.key(0), 3, 5, activation="relu")
        >>> x = jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> y.shape
        (2, 5)
    """

    activation: Activation = dataclasses.field(default="tanh", metadata=STATIC)

    def __post_init__(self) -> None:
        function_of(self.activation)

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: Activation = "tanh",
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        **initializers: Any,
    ) -> Self:
        """A new cell.

        Args:
            activation: a function, or a name such as "tanh", "relu" or "sigmoid".
            **initializers: `kernel_init`, `recurrent_kernel_init` and `bias_init`.
        """
        weights = init_dense(key, input_size, hidden_size, 1, dtype, use_bias, **initializers)
        return cls(*weights, activation, precision=precision)

    @jit_if_built_in
    def __call__(self, h: Array, x: Array, *, recurrent_mask: Array | None = None) -> tuple[Array, Array]:
        """One step: `x` is `[*batch, input_size]`. `recurrent_mask` scales h in h U."""
        self.check_widths(x, h)
        z = self.affine(x, self.input_weights, self.bias)
        h = function_of(self.activation)(z + self.affine(scaled(h, recurrent_mask), self.recurrent_weights))
        return h, h
