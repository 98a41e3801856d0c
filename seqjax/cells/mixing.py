"""What the sequence-mixing layers share: projections in and out, heads, norms and a short convolution."""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from seqjax.cells.base import STATIC, DenseCell, scaled, shifted
from seqjax.cells.window import Windowed


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Mixer:
    """A layer that multiplies and checks its input as a `DenseCell` does.

    Attributes:
        input_weights: W, `[input_size, ...]`.
        precision: of the matrix products, as in `jax.numpy.matmul`.
    """

    input_weights: Array
    precision: PrecisionLike = dataclasses.field(default=None, metadata=STATIC)
    num_feature_axes: ClassVar[int] = 1
    input_size: ClassVar[Any] = DenseCell.input_size
    affine: ClassVar[Any] = DenseCell.affine
    check_widths: ClassVar[Any] = DenseCell.check_widths

    def affine_by_head(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        """`[..., heads, m]` times `[heads, m, n]`: a block-diagonal product."""
        product = jnp.einsum("...hm,hmn->...hn", x, weights.astype(x.dtype), precision=self.precision)
        return shifted(product, bias)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ProjectedMixer(Mixer):
    """A layer that ends in a product with `output_weights`, W_o, `[..., hidden_size]`."""

    output_weights: Array

    @property
    def hidden_size(self) -> int:
        return self.output_weights.shape[-1]


class Convolved(NamedTuple):
    """A step's input x, and u = conv(x W)."""

    x: Array
    u: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ConvMixer(Windowed, Mixer):
    """A layer that begins with a causal convolution of each channel of x W.

    Attributes:
        conv_weights: `[conv_size, channels]`, from the oldest step to the present one.
        conv_bias: `[channels]`, or None.
    """

    conv_weights: Array
    conv_bias: Array | None

    @property
    def window_size(self) -> int:
        return self.conv_weights.shape[-2]

    def project(self, x: Array) -> Array:
        self.check_widths(x)
        return self.affine(x, self.input_weights)

    def convolve(self, window: tuple[Array, ...]) -> Array:
        first, *others = map(scaled, window, jnp.unstack(self.conv_weights))
        return shifted(sum(others, first), self.conv_bias)


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def join_heads(x: Array) -> Array:
    return jax.lax.collapse(x, x.ndim - 2)


def unit(x: Array, epsilon: float) -> Array:
    """`x / sqrt(sum(x^2) + epsilon)` over the last axis."""
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + epsilon)


def rms_norm(x: Array, gain: Array, epsilon: float) -> Array:
    """`gain x / sqrt(mean(x^2) + epsilon)` over the last axis."""
    width = x.shape[-1]
    return scaled(unit(x, width * epsilon), math.sqrt(width) * gain.astype(x.dtype))


def layer_norm(x: Array, gain: Array, epsilon: float) -> Array:
    return rms_norm(x - x.mean(-1, keepdims=True), gain, epsilon)
