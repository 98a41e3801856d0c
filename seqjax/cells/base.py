"""What the built-in cells share: two matrices and a bias, with the gates side by side."""

import dataclasses
import functools
import numbers
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True, eq=False)
class DenseCell:
    """The parameters of a cell whose gates are affine in its input and its state.

    Attributes:
        input_weights: W, `[input_size, gates * hidden_size]`.
        recurrent_weights: U, `[hidden_size, gates * hidden_size]`.
        bias: b, `[gates * hidden_size]`.
        precision: of the matrix products, as in `jax.numpy.matmul`. "BF16_BF16_F32" allows bfloat16 operands.
    """

    input_weights: Array
    recurrent_weights: Array
    bias: Array
    precision: Any = dataclasses.field(default=None, kw_only=True, metadata={"static": True})
    num_feature_axes: ClassVar[int] = 1

    @property
    def input_size(self) -> int:
        return self.input_weights.shape[-2]

    @property
    def hidden_size(self) -> int:
        return self.recurrent_weights.shape[-2]

    def initial_carry(self, x: Array) -> Any:
        """Zeros `[*batch, hidden_size]`, at least float32, sharded like one step's input `x`."""
        column = jnp.zeros_like(x, working_dtype(x, self.recurrent_weights)).sum(-1, keepdims=True)
        return jnp.broadcast_to(column, (*column.shape[:-1], self.hidden_size))

    def affine(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        """`x @ weights + bias`, in at least float32."""
        dtype = working_dtype(x, weights)
        y = jnp.matmul(jnp.asarray(x, dtype), weights.astype(dtype), precision=self.precision)
        return y if bias is None else y + like(y, bias)

    def check_widths(self, x: Array, *states: Array) -> None:
        name = type(self).__name__
        if jnp.shape(x)[-1:] != (self.input_size,):
            raise ValueError(
                f"This {name} takes inputs of {self.input_size} features, but one step's input has shape "
                f"{jnp.shape(x)}. Put the features last, or build the cell with the matching input size."
            )
        for state in states:
            if jnp.shape(state)[-1:] != (self.hidden_size,):
                raise ValueError(
                    f"This {name} has a state of {self.hidden_size} features, but got one of shape "
                    f"{jnp.shape(state)}. Start from `cell.initial_carry(x)`."
                )


def working_dtype(*arrays: Array) -> DTypeLike:
    """The widest floating type of `arrays`, and at least float32."""
    return jnp.float64 if any(jnp.result_type(a) == jnp.float64 for a in arrays) else jnp.float32


def like(y: Array, vector: Array) -> Array:
    """A parameter vector with the batch axes and the type of `y`."""
    return jnp.broadcast_to(vector.astype(y.dtype), y.shape)


def init_dense(
    key: Array, input_size: int, hidden_size: int, gates: int, dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    """Gate by gate: Glorot-uniform input weights, orthogonal recurrent weights and a zero bias."""
    if not all(isinstance(n, numbers.Integral) and n > 0 for n in (input_size, hidden_size)):
        raise ValueError(
            f"Input and hidden sizes must be positive integers, got {input_size!r} and {hidden_size!r}."
        )
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"A cell's parameters must have a floating type such as float32, got {dtype!r}.")
    return _draw(key, int(input_size), int(hidden_size), gates, dtype)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _draw(
    key: Array, input_size: int, hidden_size: int, gates: int, dtype: DTypeLike
) -> tuple[Array, Array, Array]:
    wide = jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32  # QR has no 16-bit form
    input_key, recurrent_key = jax.random.split(key)
    limit = (6 / (input_size + hidden_size)) ** 0.5
    input_weights = jax.random.uniform(input_key, (input_size, gates * hidden_size), wide, -limit, limit)
    recurrent_weights = jnp.hstack(list(jax.random.orthogonal(recurrent_key, hidden_size, (gates,), wide)))
    return input_weights.astype(dtype), recurrent_weights.astype(dtype), jnp.zeros(gates * hidden_size, dtype)
