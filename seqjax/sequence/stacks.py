"""Layers on top of each other: over whole sequences, or one step at a time."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.cells.dropout import Noise
from seqjax.sequence.layout import Layout
from seqjax.sequence.noise import with_noise
from seqjax.sequence.reference import where, zeros_like
from seqjax.sequence.scans import Merge, StepFunction, bidirectional, layout_for, scan

Layer = StepFunction | tuple[StepFunction, StepFunction]


def stack(
    layers: Sequence[Layer],
    carry: Sequence[Any] | None,
    xs: Any,
    *,
    merge: Merge = "concat",
    between: Callable[[Any], Any] | None = None,
    residual: bool = False,
    noise: Noise | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Scans each layer over the outputs of the one before.

    Args:
        layers: each a step, or a pair (forward, backward) for a bidirectional layer.
        carry: one carry for each layer, or None to ask the cells.
        merge: how bidirectional layers join their directions.
        between: applied to the outputs of every layer but the last; dropout, for example.
        residual: whether to add a layer's input to its output, wherever they have one shape. What is added
            has not passed through `between` or `noise`.
        noise: variational dropout, zoneout and DropConnect, drawn afresh for each layer.
        **options: `lengths`, `mask` and the other options of `scan`.

    Returns:
        A tuple of the layers' final carries, and the last layer's outputs.
        With `return_states`, also a tuple of the layers' carries at every step.

    Example:
        >>> import jax, jax.numpy as jnp, seqjax
        >>> first = seqjax.GRUCell.init(jax.random.key(0), 3, 4)
        >>> second = seqjax.RNNCell.init(jax.random.key(1), 8, 2)
        >>> carry, ys = stack([(first, first), second], None, jnp.ones((7, 5, 3)))
        >>> len(carry), ys.shape
        (2, (7, 5, 2))
    """
    if not isinstance(noise, Noise | None):
        raise TypeError(f"noise must be a `seqjax.Noise(key, zoneout=..., ...)` or None, got {noise!r}.")
    if len(layers) > 1 or residual or noise is not None:
        layout = layout_for(_directions(layers[0])[0], xs, **options)
        options["batch_ndim"] = layout.batch_ndim  # later layers' inputs may have other feature axes
    context, finals, states, shapes = options.pop("context", None), [], [], [_shapes(xs)]
    for index, (layer, start) in enumerate(zip(layers, _by_layer(layers, carry), strict=True)):
        steps, inputs, given = (
            _directions(layer),
            xs if between is None or not index else between(xs),
            context,
        )
        if noise is not None:
            key, starts = jax.random.fold_in(noise.key, index), _by_direction(layer, start)
            steps, inputs, given = with_noise(noise, key, steps, starts, inputs, context, layout)
        run: Any = functools.partial(bidirectional, merge=merge) if _is_pair(layer) else scan
        final, ys, *every_state = run(*steps, start, inputs, context=given, **options)
        shapes.append(_shapes(ys))
        if residual and shapes[-1] == shapes[-2]:
            ys = jax.tree.map(jnp.add, ys, xs if index else _without_padding(xs, layout))
        xs = ys
        finals.append(final)
        states += every_state
    if residual and not any(map(operator.eq, shapes, shapes[1:])):
        raise ValueError(
            "residual=True needs a layer whose output has the shape of its input, but the shapes from the "
            f"input on are {shapes}. Give two layers one width, or project the input to that of the first."
        )
    return (tuple(finals), xs, tuple(states)) if states else (tuple(finals), xs)


def stack_step(
    layers: Sequence[Layer], carry: Sequence[Any] | None, x: Any, **options: Any
) -> tuple[tuple[Any, ...], Any]:
    """Feeds one step `x`, `[*batch, *features]`, through every layer. Step by step, it equals `stack`.

    It takes the options `residual`, `context`, `batch_ndim` and `implementation`.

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


def _directions(layer: Any) -> Sequence[Any]:
    return layer if _is_pair(layer) else [layer]


def _by_direction(layer: Layer, carry: Any) -> Sequence[Any]:
    """A bidirectional carry that is no pair counts as None here, and is refused when the layer runs."""
    return [carry] if not _is_pair(layer) else carry if _is_pair(carry) else [None, None]


def _shapes(tree: Any) -> Any:
    return jax.tree.map(jnp.shape, tree)


def _without_padding(xs: Any, layout: Layout) -> Any:
    real = layout.real_steps()
    return xs if real is None else where(layout.from_steps(real), xs, zeros_like(xs))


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
