"""The convolutional LSTM."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.base import is_size
from seqjax.cells.lstm import LSTMCell
from seqjax.cells.options import register_with_activations


@register_with_activations
@dataclasses.dataclass(frozen=True, eq=False)
class ConvLSTMCell(LSTMCell):
    """An LSTM over images (Shi et al. 2015): x W and h U are convolutions, zero-padded to keep the size.

    One step's input is `[*batch, *space, input_size]`, and c and h are `[*batch, *space, channels]`. W and U
    have the axes of the window first. Every option of `LSTMCell` acts on the channels, place by place.

    Example:
        >>> cell = ConvLSTMCell.init(jax.random.key(0), 3, 5, kernel_size=(3, 3))
        >>> x = jnp.ones((2, 8, 6, 3))
        >>> cell(cell.initial_carry(x), x)[1].shape
        (2, 8, 6, 5)
    """

    @property
    def num_feature_axes(self) -> int:  # type: ignore[override]
        return self.input_weights.ndim - 1

    @classmethod
    def init(
        cls,
        key: Array,
        input_size: int,
        hidden_size: int,
        *,
        kernel_size: Sequence[int] = (3, 3),
        **options: Any,
    ) -> Self:
        """A new cell. `kernel_size` has a length for each spatial axis; for the rest see `LSTMCell.init`."""
        if not isinstance(kernel_size, Sequence) or not kernel_size or not all(map(is_size, kernel_size)):
            raise ValueError(
                f"kernel_size must hold a positive length for each spatial axis, got {kernel_size!r}. "
                "Pass (3, 3) for images, or (3,) for lines."
            )
        return super().init(key, input_size, hidden_size, window=tuple(kernel_size), **options)

    def affine(self, x: Array, weights: Array, bias: Array | None = None) -> Array:
        """The convolution of `x` with `weights`, plus `bias`. A projection has no window.

        It is written as a matrix product: inside a loop on a CPU, XLA's own convolution has a gradient that
        is many times slower. The checkpoint saves `x` for the gradient, instead of its larger patches.
        """
        *window, _, width = weights.shape
        if x.ndim <= len(window):
            raise ValueError(
                f"This ConvLSTMCell takes {len(window)} spatial axes and then channels, but one step's input "
                f"has shape {x.shape}. Give `kernel_size` one length for each spatial axis."
            )
        product, matrix = super().affine, weights.reshape(-1, width)
        return jax.checkpoint(lambda x: product(_patches(x, window), matrix, bias), prevent_cse=False)(x)


def _patches(x: Array, window: Sequence[int]) -> Array:
    """The channels of all the places in each place's window, end to end."""
    for axis, size in enumerate(reversed(window)):
        axis, widths = -2 - axis, [(0, 0)] * x.ndim
        widths[axis] = (size - 1) // 2, size // 2
        padded, length = jnp.pad(x, widths), x.shape[axis]
        x = jnp.concatenate([jax.lax.slice_in_dim(padded, i, i + length, axis=axis) for i in range(size)], -1)
    return x
