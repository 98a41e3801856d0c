"""What the built-in cells share: two matrices and a bias, with the gates side by side."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, glorot_uniform, orthogonal
from jax.typing import DTypeLike

STATIC = {"static": True}  # marks a field that is no array: under `jit`, it is part of the cell's type
PYTORCH_OPTIONS = {
    "batch_first": "The batch comes first by default; for batch_first=False, pass `time_major=True`.",
    "bias": "PyTorch's bias is `use_bias` here.",
    "nonlinearity": "PyTorch's nonlinearity is `activation` here.",
    "proj_size": "PyTorch's proj_size is an LSTM's `projection_size` here, with None for 0.",
}


@dataclasses.dataclass(frozen=True, eq=False)
class DenseCell:
    """The parameters of a cell whose gates are affine in its input and its state.

    Attributes:
        input_weights: W, `[input_size, gates * hidden_size]`.
        recurrent_weights: U, `[output_size, gates * hidden_size]`.
        bias: b, `[gates * hidden_size]`, or None for none.
        precision: of the matrix products, as in `jax.numpy.matmul`. "BF16_BF16_F32" allows bfloat16 operands.
    """

    input_weights: Array
    recurrent_weights: Array
    bias: Array | None
    precision: Any = dataclasses.field(default=None, kw_only=True, metadata=STATIC)
    num_feature_axes: ClassVar[int] = 1

    @property
    def input_size(self) -> int:
        return self.input_weights.shape[-2]

    @property
    def hidden_size(self) -> int:
        return self.recurrent_weights.shape[-2]

    @property
    def output_size(self) -> int:
        """The width of h, which is `hidden_size` unless the cell projects it."""
        return self.recurrent_weights.shape[-2]

    def initial_carry(self, x: Array) -> Any:
        """Zeros `[*batch, hidden_size]`, at least float32, sharded like one step's input `x`."""
        return self.zeros(x, self.hidden_size)

    def zeros(self, x: Array, width: int) -> Array:
        column = jnp.zeros_like(x, working_dtype(x, self.recurrent_weights)).sum(-1, keepdims=True)
        return jnp.broadcast_to(column, (*column.shape[:-1], width))

    def affine(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        """`x @ weights + bias`, in at least float32."""
        dtype = working_dtype(x, weights)
        y = jnp.matmul(jnp.asarray(x, dtype), weights.astype(dtype), precision=self.precision)
        return shifted(y, bias)

    def check_widths(self, x: Array, h: Array | None = None, c: Array | None = None) -> None:
        name = type(self).__name__
        if jnp.shape(x)[-1:] != (self.input_size,):
            raise ValueError(
                f"This {name} takes inputs of {self.input_size} features, but one step's input has shape "
                f"{jnp.shape(x)}. Put the features last, or build the cell with the matching input size."
            )
        for state, size in (c, "hidden_size"), (h, "output_size"):
            if state is not None and jnp.shape(state)[-1:] != (width := getattr(self, size),):
                raise ValueError(
                    f"This {name} has a state of {width} features, but got one of shape "
                    f"{jnp.shape(state)}. Start from `cell.initial_carry(x)`."
                )


def working_dtype(*arrays: Array) -> DTypeLike:
    """The widest floating type of `arrays`, and at least float32."""
    return jnp.float64 if any(jnp.result_type(a) == jnp.float64 for a in arrays) else jnp.float32


def like(y: Array, vector: Array) -> Array:
    """A parameter vector with the batch axes and the type of `y`."""
    return jnp.broadcast_to(vector.astype(y.dtype), y.shape)


def shifted(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + like(y, bias)


def scaled(y: Array, gain: Array | None) -> Array:
    return y if gain is None else y * like(y, gain)


def init_dense(
    key: Array,
    input_size: int,
    hidden_size: int,
    gates: int,
    dtype: DTypeLike,
    use_bias: bool = True,
    output_size: int | None = None,
    /,
    window: tuple[int, ...] = (),
    *,
    recurrent_kernel_init: Initializer | None = None,
    **initializers: Any,
) -> tuple[Array, Array, Array | None]:
    """W, U and b, gate by gate. By default they are Glorot-uniform, orthogonal and zero.

    Args:
        output_size: the width of what U multiplies, if it is not `hidden_size`.
        window: the leading axes of W and U, if they are convolutions.
    """
    w, b = init_affine(key, input_size, hidden_size, gates, dtype, use_bias, window, **initializers)
    if recurrent_kernel_init is None and not window and not output_size:
        return w, _orthogonal_gates(key, int(hidden_size), gates, dtype), b
    init = orthogonal() if recurrent_kernel_init is None else recurrent_kernel_init
    shape = (*window, output_size or hidden_size, hidden_size)
    return w, by_gate(init, _Keys.split(key).recurrent_kernel, shape, gates, dtype), b


def init_affine(
    key: Array,
    input_size: int,
    hidden_size: int,
    gates: int,
    dtype: DTypeLike,
    use_bias: bool = True,
    window: tuple[int, ...] = (),
    /,
    *,
    kernel_init: Initializer | None = None,
    bias_init: Initializer | None = None,
    **unknown: Any,
) -> tuple[Array, Array | None]:
    """W and b of `init_dense`."""
    refuse_options(unknown)
    if not all(map(is_size, (input_size, hidden_size))):
        raise ValueError(
            f"Input and hidden sizes must be positive integers, got {input_size!r} and {hidden_size!r}."
        )
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"A cell's parameters must have a floating type such as float32, got {dtype!r}.")
    if kernel_init is None and not window:
        w = _glorot_gates(key, int(input_size), int(hidden_size), gates, dtype)
    else:
        init = glorot_uniform() if kernel_init is None else kernel_init
        w = by_gate(init, _Keys.split(key).kernel, (*window, input_size, hidden_size), gates, dtype)
    if not use_bias:
        return w, None
    if bias_init is None:
        return w, jnp.zeros(gates * hidden_size, dtype)
    return w, by_gate(bias_init, _Keys.split(key).bias, (hidden_size,), gates, dtype)


def by_gate(init: Initializer, key: Array, shape: tuple[int, ...], gates: int, dtype: DTypeLike) -> Array:
    """One draw of `shape` for each gate, side by side."""
    if not callable(init):
        raise TypeError(
            f"An initialiser is a function (key, shape, dtype), got {init!r}. See `jax.nn.initializers`."
        )
    blocks = [init(each, shape, _wide(dtype)) for each in jax.random.split(key, gates)]
    return jnp.concatenate(blocks, -1).astype(dtype)


def with_gate_bias(bias: Array | None, gate: int, hidden_size: int, amount: float) -> Array | None:
    """Adds `amount` to one gate's part of a bias."""
    return None if bias is None else bias.at[gate * hidden_size : (gate + 1) * hidden_size].add(amount)


def refuse_options(names: Iterable[str]) -> None:
    """For the keywords that are left when a cell's `init` has taken its own."""
    if unknown := sorted(names):
        hints = [PYTORCH_OPTIONS[name] for name in unknown if name in PYTORCH_OPTIONS]
        listed = "`help` lists those of its `init`, and those that `seqjax.nn.Recurrent` adds for a module."
        raise TypeError(
            f"This cell has no option {', '.join(map(repr, unknown))}. {' '.join(hints) or listed}"
        )


def is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def _wide(dtype: DTypeLike) -> DTypeLike:
    return jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32  # QR has no 16-bit form


class _Keys(NamedTuple):
    """The keys of a cell's initialisers, and of the defaults that draw all gates at once."""

    default_kernel: Array
    default_recurrent_kernel: Array
    kernel: Array
    recurrent_kernel: Array
    bias: Array

    @classmethod
    def split(cls, key: Array) -> "_Keys":
        return cls(*jax.random.split(key), *jax.random.split(key, 5)[2:])


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _glorot_gates(key: Array, input_size: int, hidden_size: int, gates: int, dtype: DTypeLike) -> Array:
    limit = (6 / (input_size + hidden_size)) ** 0.5
    shape = input_size, gates * hidden_size
    return jax.random.uniform(_Keys.split(key).default_kernel, shape, _wide(dtype), -limit, limit).astype(
        dtype
    )


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _orthogonal_gates(key: Array, hidden_size: int, gates: int, dtype: DTypeLike) -> Array:
    key = _Keys.split(key).default_recurrent_kernel
    return jnp.hstack(list(jax.random.orthogonal(key, hidden_size, (gates,), _wide(dtype)))).astype(dtype)
