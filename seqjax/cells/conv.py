"""The convolutional LSTM."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.cells.base import is_size, shifted, working_dtype
from seqjax.cells.lstm import LSTMCell


@jax.tree_util.register_dataclass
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
        """The convolution of `x` with `weights`, plus `bias`. A projection has no window."""
        axes, dtype = weights.ndim - 2, working_dtype(x, weights)
        if not axes:
            return super().affine(x, weights, bias)
        if x.ndim <= axes:
            raise ValueError(
                f"This ConvLSTMCell takes {axes} spatial axes and then channels, but one step's input has "
                f"shape {x.shape}. Give `kernel_size` one length for each spatial axis."
            )
        space = "".join(map(str, range(axes)))
        y = jax.lax.conv_general_dilated(
            jnp.asarray(x, dtype).reshape(math.prod(x.shape[: -axes - 1]), *x.shape[-axes - 1 :]),
            weights.astype(dtype),
            window_strides=(1,) * axes,
            padding="SAME",
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            precision=self.precision,
        )
        return shifted(y.reshape(*x.shape[:-1], y.shape[-1]), bias)
