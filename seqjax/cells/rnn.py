"""The plain recurrent cell."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from seqjax.cells.base import DenseCell, init_dense

ACTIVATIONS = {"tanh": jnp.tanh, "relu": jax.nn.relu, "sigmoid": jax.nn.sigmoid}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class RNNCell(DenseCell):
    """The plain recurrent cell (Elman 1990). Its carry and its output are both h.

        h' = activation(x W + h U + b)

    Example:
        >>> cell = RNNCell.init(jax.random.key(0), 3, 5, activation="relu")
        >>> x = jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> y.shape
        (2, 5)
    """

    activation: str = dataclasses.field(default="tanh", metadata={"static": True})

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {list(ACTIVATIONS)}, got {self.activation!r}.")

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: str = "tanh",
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell. `activation` is "tanh", "relu" or "sigmoid"."""
        return cls(*init_dense(key, input_size, hidden_size, 1, dtype), activation, precision=precision)

    @jax.jit
    def __call__(self, h: Array, x: Array) -> tuple[Array, Array]:
        """One step: `h` is `[*batch, hidden_size]` and `x` is `[*batch, input_size]`."""
        self.check_widths(x, h)
        z = self.affine(x, self.input_weights, self.bias) + self.affine(h, self.recurrent_weights)
        h = ACTIVATIONS[self.activation](z)
        return h, h
