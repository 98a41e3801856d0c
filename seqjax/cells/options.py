"""What the options of the built-in cells share: activations and layer normalisation."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.base import STATIC, DenseCell, scaled
from seqjax.cells.compiling import ACTIVATION_FIELDS

Activation = str | Callable[[Array], Array]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_tanh": jax.nn.hard_tanh,
    "softsign": jax.nn.soft_sign,
    "identity": jax.nn.identity,
}
NORM_EPSILON = 1e-5
Cell = TypeVar("Cell", bound=DenseCell)


class LayerNorm(NamedTuple):
    """The parameters of layer normalisation (Ba et al. 2016) in a cell.

    Attributes:
        input_gain, recurrent_gain: for x W and h U, each `[gates * hidden_size]`.
        memory_gain, memory_bias: for an LSTM's c, each `[hidden_size]`.
    """

    input_gain: Array
    recurrent_gain: Array
    memory_gain: Array | None = None
    memory_bias: Array | None = None


def normalized(y: Array, gain: Array | None) -> Array:
    """`gain (y - mean) / sqrt(variance + 1e-5)` over the last axis, or `y` itself if there is no gain."""
    if gain is None:
        return y
    centred = y - y.mean(-1, keepdims=True)
    return scaled(centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + NORM_EPSILON), gain)


def function_of(activation: Activation) -> Callable[[Array], Array]:
    if callable(activation):
        return activation
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {list(ACTIVATIONS)} or a function, got {activation!r}.")
    return ACTIVATIONS[activation]


def register_with_activations(cls: type[Cell]) -> type[Cell]:
    """`jax.tree_util.register_dataclass`, except that an activation that is a pytree is not static.

    So the parameters of one such as `nnx.PReLU` are among the cell's leaves, and learn.
    """
    fields = dataclasses.fields(cls)
    arrays = tuple(field.name for field in fields if not field.metadata.get("static"))
    settings = tuple(field.name for field in fields if field.metadata.get("static"))
    activations = tuple(name for name in settings if name in ACTIVATION_FIELDS)
    get_arrays, get_settings = operator.attrgetter(*arrays), operator.attrgetter(*settings)

    def flatten(cell: Cell) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The children, and as static data their names, the names of the other fields and their values."""
        values = get_settings(cell)
        if not any(map(callable, values)):  # a shortcut, as this runs at every call
            return get_arrays(cell), (arrays, settings, values)
        learned = [name for name in activations if _is_pytree(getattr(cell, name))]
        names, others = (*arrays, *learned), tuple(name for name in settings if name not in learned)
        return operator.attrgetter(*names)(cell), (names, others, tuple(getattr(cell, n) for n in others))

    def flatten_with_keys(cell: Cell) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, static = flatten(cell)
        return list(zip(map(jax.tree_util.GetAttrKey, static[0]), children, strict=True)), static

    def unflatten(static: tuple[Any, ...], children: Iterable[Any]) -> Cell:
        names, others, values = static
        cell = object.__new__(cls)  # its settings were checked when it was first made
        vars(cell).update(zip((*names, *others), (*children, *values), strict=True))
        return cell

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    return cls


def _is_pytree(activation: Activation) -> bool:
    return not isinstance(activation, str) and not jax.tree_util.all_leaves([activation])


@dataclasses.dataclass(frozen=True, eq=False)
class GatedCell(DenseCell):
    """A dense cell with gates.

    Attributes:
        activation: takes the place of tanh. A function, a module, or a name in `ACTIVATIONS`.
        gate_activation: takes the place of the sigmoid.
    """

    activation: Activation = dataclasses.field(default="tanh", kw_only=True, metadata=STATIC)
    gate_activation: Activation = dataclasses.field(default="sigmoid", kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        self.functions()

    def functions(self) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """What stands for the sigmoid, and for tanh."""
        return function_of(self.gate_activation), function_of(self.activation)
