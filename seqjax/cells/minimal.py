"""minGRU and minLSTM: gated cells whose gates read the input alone, which makes them linear."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import log_sigmoid, sigmoid
from jax.typing import DTypeLike

from seqjax.cells.base import init_affine, with_gate_bias
from seqjax.cells.compiling import jit_if_built_in
from seqjax.cells.linear import DenseLinearCell


@dataclasses.dataclass(frozen=True, eq=False)
class _Gated(DenseLinearCell):
    """A linear cell whose `gates` vectors lie side by side in `x @ input_weights + bias`."""

    bias: Array | None
    gates: ClassVar[int]
    keeping_gate: ClassVar[tuple[int, int]]  # its index, and the sign with which it keeps the state

    @property
    def hidden_size(self) -> int:
        return self.input_weights.shape[-1] // self.gates

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        use_bias: bool = True,
        forget_bias: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        **initializers: Any,
    ) -> Self:
        """A new cell. A larger `forget_bias` keeps h for longer. It takes `kernel_init` and `bias_init`."""
        w, b = init_affine(key, input_size, hidden_size, cls.gates, dtype, use_bias, **initializers)
        gate, sign = cls.keeping_gate
        return cls(w, with_gate_bias(b, gate, hidden_size, sign * forget_bias), precision=precision)

    def split_gates(self, x: Array) -> list[Array]:
        self.check_widths(x)
        return jnp.split(self.affine(x, self.input_weights, self.bias), self.gates, axis=-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinGRUCell(_Gated):
    """minGRU (Feng et al. 2024), with gates z, n. Its carry and its output are both h.

        z = sigmoid(x W_z + b_z)
        h' = (1 - z) h + z (x W_n + b_n)

    Example:
        >>> cell, x = MinGRUCell.init(jax.random.key(0), 3, 5), jnp.ones((2, 3))
        >>> cell(cell.initial_carry(x), x)[1].shape
        (2, 5)
    """

    gates, keeping_gate = 2, (0, -1)

    @jit_if_built_in
    def coefficients(self, x: Array) -> tuple[Array, Array]:
        z, n = self.split_gates(x)
        return _blend(sigmoid(z), n)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MinLSTMCell(_Gated):
    """minLSTM (Feng et al. 2024), with gates i, f, g. Its carry and its output are both h.

        i, f = sigmoid(x W_i + b_i), sigmoid(x W_f + b_f)
        h' = (f h + i (x W_g + b_g)) / (f + i)

    Example:
        >>> cell, x = MinLSTMCell.init(jax.random.key(0), 3, 5), jnp.ones((2, 3))
        >>> cell(cell.initial_carry(x), x)[1].shape
        (2, 5)
    """

    gates, keeping_gate = 3, (1, 1)

    @jit_if_built_in
    def coefficients(self, x: Array) -> tuple[Array, Array]:
        i, f, g = self.split_gates(x)
        return _blend(sigmoid(log_sigmoid(i) - log_sigmoid(f)), g)  # i / (f + i), also where both underflow


def _blend(share: Array, candidate: Array) -> tuple[Array, Array]:
    return 1 - share, share * candidate
