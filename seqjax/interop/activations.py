"""Activations that other libraries have and seqjax's cells have no name for."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

# Functions of x, alpha and beta, under the names of ONNX's operators.
FORMULAS: dict[str, Callable[[Array, float, float], Array]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "Elu": lambda x, alpha, _: jax.nn.elu(x, alpha),
    "Gelu": lambda x, *_: jax.nn.gelu(x, approximate=False),
    "HardSigmoid": lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
    "LeakyRelu": lambda x, alpha, _: jax.nn.leaky_relu(x, alpha),
    "ScaledTanh": lambda x, alpha, beta: alpha * jnp.tanh(beta * x),
    "Selu": lambda x, *_: jax.nn.selu(x),
    "Softplus": lambda x, *_: jax.nn.softplus(x),
    "Swish": lambda x, *_: jax.nn.silu(x),
    "ThresholdedRelu": lambda x, alpha, _: jnp.where(x > alpha, x, 0),
}


@dataclasses.dataclass(frozen=True)
class Formula:
    """One of `FORMULAS` with its constants. Unlike a plain function, it can be saved and exported.

    Example:
        >>> Formula("HardSigmoid", 0.25, 0.5)(jnp.array([-9.0, 1.0, 9.0])).tolist()
        [0.0, 0.75, 1.0]
    """

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, x: Array) -> Array:
        return FORMULAS[self.name](x, self.alpha, self.beta)
