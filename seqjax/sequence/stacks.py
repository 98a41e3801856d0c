"""Layers on top of each other: over whole sequences, or one step at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from seqjax.sequence.scans import Merge, StepFunction, bidirectional, layout_for, scan

Layer = StepFunction | tuple[StepFunction, StepFunction]


def stack(
    layers: Sequence[Layer],
    carry: Sequence[Any] | None,
    xs: Any,
    *,
    merge: Merge = "concat",
    between: Callable[[Any], Any] | None = None,
    **options: Any,
) -> tuple[tuple[Any, ...], Any]:
    """Scans each layer over the outputs of the one before.

    Args:
        layers: each a step, or a pair (forward, backward) for a bidirectional layer.
        carry: one carry for each layer, or None to ask the cells.
        merge: how bidirectional layers join their directions.
        between: applied to the outputs of every layer but the last; dropout, for example.
        **options: `lengths`, `mask` and the other options of `scan`.

    Returns:
        A tuple of the layers' final carries, and the last layer's outputs.

    Example:
        >>> import jax, jax.numpy as jnp, seqjax
        >>> first = seqjax.GRUCell.init(jax.random.key(0), 3, 4)
        >>> second = seqjax.RNNCell.init(jax.random.key(1), 8, 2)
        >>> carry, ys = stack([(first, first), second], None, jnp.ones((7, 5, 3)))
        >>> len(carry), ys.shape
        (2, (7, 5, 2))
    """
    finals: list[Any] = []
    if len(layers) > 1:  # later layers' inputs may have other feature axes, but the batch axes stay
        options["batch_ndim"] = layout_for(_first_step(layers), xs, **options).batch_ndim
    for layer, start in zip(layers, _by_layer(layers, carry), strict=True):
        if finals and between is not None:
            xs = between(xs)
        if _is_pair(layer):
            final, xs = bidirectional(*layer, start, xs, merge=merge, **options)  # type: ignore[misc]
        else:
            final, xs = scan(layer, start, xs, **options)  # type: ignore[arg-type]
        finals.append(final)
    return tuple(finals), xs


def stack_step(
    layers: Sequence[Layer], carry: Sequence[Any] | None, x: Any, **options: Any
) -> tuple[tuple[Any, ...], Any]:
    """Feeds one step `x`, `[*batch, *features]`, through every layer. Step by step, it equals `stack`.

    It takes the options `context`, `batch_ndim` and `implementation` of `scan`.

    Example:
        >>> import jax, jax.numpy as jnp, seqjax
        >>> layers, carry = [seqjax.GRUCell.init(jax.random.key(0), 3, 4)], None
        >>> for x in jnp.ones((5, 3)):
        ...     carry, y = stack_step(layers, carry, x)
        >>> y.shape
        (4,)
    """
    check_streamable(layers)
    finals, ys = stack(layers, carry, jax.tree.map(lambda a: a[None], x), time_major=True, **options)
    return finals, jax.tree.map(lambda a: a[0], ys)


def check_streamable(layers: Sequence[Layer]) -> None:
    if any(map(_is_pair, layers)):
        raise ValueError(
            "A bidirectional layer cannot be streamed: its backward direction needs the end of the sequence. "
            "Pass whole sequences, or use a one-way model."
        )


def _first_step(layers: Sequence[Layer]) -> Any:
    return layers[0][0] if _is_pair(layers[0]) else layers[0]  # type: ignore[index]


def _is_pair(layer: Layer) -> bool:
    return not callable(layer) and isinstance(layer, tuple | list) and len(layer) == 2


def _by_layer(layers: Sequence[Layer], carry: Sequence[Any] | None) -> Sequence[Any]:
    if carry is None:
        return [None] * len(layers)
    if type(carry) not in (tuple, list) or len(carry) != len(layers):
        found = f"{len(carry)} of them" if type(carry) in (tuple, list) else f"a bare {type(carry).__name__}"
        raise ValueError(
            f"The carry must be a tuple with one for each of the {len(layers)} layers, got {found}. "
            "Pass the tuple that an earlier call returned, or None."
        )
    return carry
