"""What the options of the built-in cells share: activations and layer normalisation."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.base import STATIC, DenseCell, scaled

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


@dataclasses.dataclass(frozen=True, eq=False)
class GatedCell(DenseCell):
    """A dense cell with gates.

    Attributes:
        activation: takes the place of tanh. A function, or a name in `ACTIVATIONS`.
        gate_activation: takes the place of the sigmoid.
    """

    activation: Activation = dataclasses.field(default="tanh", kw_only=True, metadata=STATIC)
    gate_activation: Activation = dataclasses.field(default="sigmoid", kw_only=True, metadata=STATIC)

    def __post_init__(self) -> None:
        self.functions()

    def functions(self) -> tuple[Callable[[Array], Array], Callable[[Array], Array]]:
        """What stands for the sigmoid, and for tanh."""
        return function_of(self.gate_activation), function_of(self.activation)
