"""Long short-term memory."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import sigmoid
from jax.typing import DTypeLike

from seqjax.cells.base import DenseCell, init_dense, like


class LSTMState(NamedTuple):
    """The memory `c` and the output `h`, each `[*batch, hidden_size]`, in Flax's order."""

    c: Array
    h: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LSTMCell(DenseCell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997), with Graves's (2013) optional peepholes p.

        i, f, g, o = split(x W + h U + b)
        c' = sigmoid(f + p_f c) c + sigmoid(i + p_i c) tanh(g)
        h' = sigmoid(o + p_o c') tanh(c')

    Attributes:
        peepholes: `(p_i, p_f, p_o)`, each `[hidden_size]`, or None for none.

    Example:
        >>> cell = LSTMCell.init(jax.random.key(0), 3, 5)
        >>> x = jnp.ones((2, 3))
        >>> state, y = cell(cell.initial_carry(x), x)
        >>> state.c.shape, y.shape
        ((2, 5), (2, 5))
    """

    peepholes: tuple[Array, ...] | None = None

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        peepholes: bool = False,
        forget_bias: float = 1.0,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell. The forget gate's part of b starts at `forget_bias`, and the peepholes at zero."""
        input_weights, recurrent_weights, bias = init_dense(key, input_size, hidden_size, 4, dtype)
        bias = bias.at[hidden_size : 2 * hidden_size].set(forget_bias)
        vectors = tuple(jnp.zeros(hidden_size, dtype) for _ in "ifo") if peepholes else None
        return cls(input_weights, recurrent_weights, bias, vectors, precision=precision)

    def initial_carry(self, x: Array) -> LSTMState:
        """A zero state for one step's input `x`, `[*batch, input_size]`."""
        return LSTMState(super().initial_carry(x), super().initial_carry(x))

    @jax.jit
    def __call__(self, state: LSTMState, x: Array) -> tuple[LSTMState, Array]:
        """One step: `x` is `[*batch, input_size]`, and the output is h'."""
        if not isinstance(state, tuple | list) or len(state) != 2:
            raise ValueError(
                f"An LSTM's carry is a pair (c, h), got {jax.tree.map(jnp.shape, state)} as its shape. "
                "Start from `cell.initial_carry(x)`."
            )
        c, h = state
        self.check_widths(x, c, h)
        z = self.affine(x, self.input_weights, self.bias) + self.affine(h, self.recurrent_weights)
        i, f, g, o = jnp.split(z, 4, axis=-1)
        c = sigmoid(self._peep(f, 1, c)) * c + sigmoid(self._peep(i, 0, c)) * jnp.tanh(g)
        h = sigmoid(self._peep(o, 2, c)) * jnp.tanh(c)
        return LSTMState(c, h), h

    def _peep(self, gate: Array, index: int, c: Array) -> Array:
        return gate if self.peepholes is None else gate + like(gate, self.peepholes[index]) * c
