"""The gated recurrent unit, in both of its forms."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import sigmoid
from jax.typing import DTypeLike

from seqjax.cells.base import DenseCell, init_dense, like


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GRUCell(DenseCell):
    """The gated recurrent unit (Cho et al. 2014), with gates r, z, n. Its carry and its output are both h.

        r = sigmoid(x W_r + h U_r + b_r)
        z = sigmoid(x W_z + h U_z + b_z)
        n = tanh(x W_n + b_n + r (h U_n + b_u))    reset after the product, as in cuDNN and PyTorch
        n = tanh(x W_n + b_n + (r h) U_n)          reset before it, as in Chung et al. 2014
        h' = z h + (1 - z) n

    Attributes:
        candidate_bias: b_u, `[hidden_size]`. None selects the reset-before form, which has no such bias.

    Example:
        >>> cell = GRUCell.init(jax.random.key(0), 3, 5, reset_after=False)
        >>> x = jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> y.shape
        (2, 5)
    """

    candidate_bias: Array | None

    @property
    def reset_after(self) -> bool:
        return self.candidate_bias is not None

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        reset_after: bool = True,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, which applies the reset gate after the recurrent product or before it."""
        weights = init_dense(key, input_size, hidden_size, 3, dtype)
        return cls(*weights, jnp.zeros(hidden_size, dtype) if reset_after else None, precision=precision)

    @jax.jit
    def __call__(self, h: Array, x: Array) -> tuple[Array, Array]:
        """One step: `h` is `[*batch, hidden_size]` and `x` is `[*batch, input_size]`."""
        self.check_widths(x, h)
        x_r, x_z, x_n = jnp.split(self.affine(x, self.input_weights, self.bias), 3, axis=-1)
        if self.candidate_bias is not None:
            h_r, h_z, h_n = jnp.split(self.affine(h, self.recurrent_weights), 3, axis=-1)
            recalled = sigmoid(x_r + h_r) * (h_n + like(h_n, self.candidate_bias))
        else:
            u_gates, u_n = jnp.split(self.recurrent_weights, [2 * self.hidden_size], axis=-1)
            h_r, h_z = jnp.split(self.affine(h, u_gates), 2, axis=-1)
            recalled = self.affine(sigmoid(x_r + h_r) * h, u_n)
        z = sigmoid(x_z + h_z)
        h = z * h + (1 - z) * jnp.tanh(x_n + recalled)
        return h, h
