"""A fixed amount of context, in place of a memory or of a second direction (Schuster and Paliwal 1997)."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.heads.masking import zero_padding
from seqjax.sequence import bidirectional
from seqjax.sequence.layout import find_layout
from seqjax.sequence.types import Integers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WindowCell:
    """A delay line. Its output is the last `size` inputs side by side, oldest first, with zeros for none.

    >>> import seqjax
    >>> seqjax.scan(WindowCell(2), None, jnp.array([[1.0], [2.0], [3.0]]))[1].tolist()
    [[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]]
    """

    size: int = dataclasses.field(metadata={"static": True})
    num_feature_axes: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ValueError(f"A window holds at least the present step, got a size of {self.size}.")

    def initial_carry(self, x: Array) -> tuple[Array, ...]:
        return (jnp.zeros_like(x, jnp.promote_types(x.dtype, jnp.float32)),) * (self.size - 1)

    def __call__(self, earlier: tuple[Array, ...], x: Array) -> tuple[tuple[Array, ...], Array]:
        window = (*earlier, x.astype(jnp.promote_types(x.dtype, jnp.float32)))
        return window[1:], jnp.concatenate(window, axis=-1)


def time_window(xs: Array, *, past: int, future: int = 0, **options: Any) -> Array:
    """Each step between its neighbours: `[*batch, time, (past + 1 + future) * features]`, in time order.

    `options` are those of `seqjax.scan`. A window skips masked steps, and has zeros beyond its sequence or
    segment.

    >>> time_window(jnp.array([[1.0], [2.0], [9.0]]), past=1, future=1, lengths=2).tolist()
    [[0.0, 1.0, 2.0], [1.0, 2.0, 0.0], [0.0, 0.0, 0.0]]
    """

    def merge(behind: Array, ahead: Array) -> Array:
        *later, _ = jnp.split(ahead, future + 1, axis=-1)
        return jnp.concatenate([behind, *reversed(later)], axis=-1)

    return bidirectional(WindowCell(past + 1), WindowCell(future + 1), None, xs, merge=merge, **options)[1]


def delayed(model: Callable[..., Array], xs: Array, *, delay: int, lengths: Integers = None) -> Array:
    """A target delay: the output for step t is what the forward `model` gives `delay` steps later.

    `model(xs, lengths=)` maps `[*batch, time, features]` to `[*batch, time, ...]`. It reads each row and then
    `delay` steps of zeros, so that the last steps get outputs too.

    >>> running_sum = lambda xs, lengths: xs.cumsum(0)
    >>> delayed(running_sum, jnp.array([[1.0], [2.0], [3.0], [9.0]]), delay=1, lengths=3).tolist()
    [[3.0], [6.0], [6.0], [0.0]]
    """
    if delay < 0:
        raise ValueError(f"delay must be at least 0, got {delay}.")
    layout = find_layout(xs, lengths=lengths)
    feature_ndim = 1 if jnp.issubdtype(xs.dtype, jnp.inexact) else 0  # tokens have none
    if layout.batch_ndim == 0 and xs.ndim > 1 + feature_ndim:
        raise ValueError(
            f"lengths must hold one integer for each sequence of xs {xs.shape}, got a single one. "
            "Broadcast it to the batch axes. If xs is one sequence, give it a batch axis."
        )
    real, time = layout.from_steps(layout.real_steps()), layout.batch_ndim
    real = jnp.ones((*layout.batch_shape, layout.steps), bool) if real is None else real
    extended = jnp.pad(zero_padding(xs, real), [(0, delay if axis == time else 0) for axis in range(xs.ndim)])
    ys = model(extended, lengths=real.sum(-1) + delay)
    return zero_padding(jax.lax.slice_in_dim(ys, delay, None, axis=time), real)
