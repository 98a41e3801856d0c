"""Cells whose state follows h' = a h + b, with a and b from the input alone. They run parallel in time."""

import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.nn import log_sigmoid, sigmoid
from jax.typing import DTypeLike

from seqjax.cells.base import STATIC, DenseCell, init_dense, like, refuse_options, with_gate_bias


class LinearCell:
    """The base of linear cells: define `coefficients`, and the step and the parallel form both follow.

        a, b = coefficients(x)
        h' = multiply(a, h) + b
        y = read_out(h', x)

    A `context` given to `scan` is a further argument of `coefficients` and `read_out`.

    Example:
        >>> import seqjax
        >>> class MovingAverage(LinearCell):
        ...     def coefficients(self, x):
        ...         return 0.5, 0.5 * x
        >>> seqjax.scan(MovingAverage(), None, jnp.full(3, 8.0), implementation="parallel")[1].tolist()
        [4.0, 6.0, 7.0]
    """

    def coefficients(self, x: Any, *context: Any) -> tuple[Any, Any]:
        """a and b for one step's input. b is shaped like the state, which may be a pytree."""
        raise NotImplementedError(f"{type(self).__name__} must define `coefficients(x) -> (a, b)`.")

    @staticmethod
    def multiply(a: Any, h: Any) -> Any:
        """The product a h, leaf by leaf unless overridden. It must be associative: h may be another a."""
        return jax.tree.map(jnp.multiply, a, h)

    def read_out(self, h: Any, x: Any, *context: Any) -> Any:
        """The output, from the new state and the input. Unless overridden, it is the state."""
        return h

    def initial_carry(self, x: Any) -> Any:
        """Zeros shaped like b. A cell that takes a `context` must override this, or be given a carry."""
        return jax.tree.map(jnp.zeros_like, self.coefficients(x)[1])

    def __call__(self, h: Any, x: Any, *context: Any) -> tuple[Any, Any]:
        a, b = self.coefficients(x, *context)
        got, wanted = ([jnp.shape(leaf)[-1:] for leaf in jax.tree.leaves(tree)] for tree in (h, b))
        if got != wanted:
            raise ValueError(
                f"This {type(self).__name__} has a state of widths {wanted}, but got one of widths {got}. "
                "Start from `cell.initial_carry(x)`."
            )
        h = jax.tree.map(jnp.add, self.multiply(a, h), b)
        return h, self.read_out(h, x, *context)


@dataclasses.dataclass(frozen=True, eq=False)
class _Dense(LinearCell):
    """A linear cell that multiplies and checks its input as a `DenseCell` does."""

    input_weights: Array
    precision: Any = dataclasses.field(default=None, kw_only=True, metadata=STATIC)
    num_feature_axes: ClassVar[int] = 1
    input_size: ClassVar[Any] = DenseCell.input_size
    affine: ClassVar[Any] = DenseCell.affine
    check_widths: ClassVar[Any] = DenseCell.check_widths


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5), static_argnames=("kernel_init", "bias_init"))
def _init_affine(
    key: Array, *settings: Any, kernel_init: Any = None, bias_init: Any = None
) -> tuple[Any, Any]:
    """`init_dense` without U, which under `jit` is never drawn."""
    weights, _, bias = init_dense(key, *settings, kernel_init=kernel_init, bias_init=bias_init)
    return weights, bias


@dataclasses.dataclass(frozen=True, eq=False)
class _Gated(_Dense):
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
        refuse_options(initializers.keys() - {"kernel_init", "bias_init"})
        w, b = _init_affine(key, input_size, hidden_size, cls.gates, dtype, use_bias, **initializers)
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

    @jax.jit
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

    @jax.jit
    def coefficients(self, x: Array) -> tuple[Array, Array]:
        i, f, g = self.split_gates(x)
        return _blend(sigmoid(log_sigmoid(i) - log_sigmoid(f)), g)  # i / (f + i), also where both underflow


def _blend(share: Array, candidate: Array) -> tuple[Array, Array]:
    return 1 - share, share * candidate


class LRUState(NamedTuple):
    """A complex vector as two real ones."""

    real: Array
    imag: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LRUCell(_Dense):
    """The linear recurrent unit (Orvieto et al. 2023). Its carry is an `LRUState` of `state_size` units.

        h' = exp(-exp(log_decay) + i exp(log_phase)) h + exp(log_gain) (x B)
        y = Re(h' C) + x D

    Attributes:
        input_weights: [Re B, Im B], `[input_size, 2 * state_size]`.
        output_weights: Re C above -Im C, `[2 * state_size, hidden_size]`.
        skip_weights: D, `[input_size, hidden_size]`.

    Example:
        >>> cell, x = LRUCell.init(jax.random.key(0), 3, 5, state_size=8), jnp.ones((2, 3))
        >>> h, y = cell(cell.initial_carry(x), x)
        >>> h.real.shape, y.shape
        ((2, 8), (2, 5))
    """

    output_weights: Array
    skip_weights: Array
    log_decay: Array
    log_phase: Array
    log_gain: Array

    @property
    def hidden_size(self) -> int:
        return self.skip_weights.shape[-1]

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        state_size: int | None = None,
        radii: tuple[float, float] = (0.9, 0.999),
        max_phase: float = 2 * math.pi,
        dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
    ) -> Self:
        """A new cell, with eigenvalues uniform on the ring between `radii`, at angles up to `max_phase`."""
        if not (0 <= radii[0] <= radii[1] <= 1 and max_phase > 0):
            raise ValueError(
                f"An LRU needs 0 <= radii <= 1 in order and max_phase > 0, got {radii}, {max_phase}."
            )
        states = hidden_size if state_size is None else state_size
        arrays = _init_lru(key, input_size, hidden_size, states, dtype, radii, max_phase)
        return cls(*arrays, precision=precision)

    @jax.jit
    def coefficients(self, x: Array) -> tuple[LRUState, LRUState]:
        self.check_widths(x)
        real, imag = jnp.split(self.affine(x, self.input_weights), 2, axis=-1)
        decay, phase, gain = (jnp.exp(like(real, a)) for a in (self.log_decay, self.log_phase, self.log_gain))
        radius = jnp.exp(-decay)
        return LRUState(radius * jnp.cos(phase), radius * jnp.sin(phase)), LRUState(gain * real, gain * imag)

    @staticmethod
    def multiply(a: LRUState, h: LRUState) -> LRUState:
        return LRUState(a[0] * h[0] - a[1] * h[1], a[0] * h[1] + a[1] * h[0])

    @jax.jit
    def read_out(self, h: LRUState, x: Array) -> Array:
        recalled = self.affine(jnp.concatenate(h, -1), self.output_weights)
        return recalled + self.affine(x, self.skip_weights)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _init_lru(
    key: Array, inputs: int, outputs: int, states: int, dtype: DTypeLike, radii: Any, max_phase: float
) -> list[Array]:
    key, *keys = jax.random.split(key, 4)
    sizes = (inputs, states, 2), (2 * states, outputs, 1), (inputs, outputs, 1)
    weights = [init_dense(each, *size, dtype)[0] for each, size in zip(keys, sizes, strict=True)]
    ring, angle = jax.random.uniform(key, (2, states), minval=1e-6)
    squared = jnp.clip(radii[0] ** 2 + ring * (radii[1] ** 2 - radii[0] ** 2), 1e-6, 1 - 1e-6)
    positives = -jnp.log(squared) / 2, max_phase * angle, jnp.sqrt(1 - squared)
    return [*weights, *(jnp.log(a).astype(dtype) for a in positives)]
