"""Layers on top of each other: over whole sequences, or one step at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells.adapters import as_cell
from seqjax.cells.dropout import Noise
from seqjax.engine.reference import where, zeros_like
from seqjax.sequence.api import bidirectional, both_directions, scan
from seqjax.sequence.axes import Axes, batch_for, layout_for
from seqjax.sequence.carries import at_least_float32
from seqjax.sequence.layout import Layout, as_array
from seqjax.sequence.merging import Merge
from seqjax.sequence.noise import with_noise
from seqjax.sequence.records import Batch, Direction
from seqjax.sequence.types import Integers, PyTree, Step

Layer = Step | tuple[Step, Step]


def stack(
    layers: Sequence[Layer],
    carry: Sequence[PyTree] | None,
    xs: PyTree,
    *,
    start: PyTree = None,
    context: PyTree = None,
    merge: Merge = "concat",
    between: Callable[[PyTree], PyTree] | None = None,
    residual: bool = False,
    noise: Noise | None = None,
    **options: Any,
) -> tuple[PyTree, ...]:
    """Scans each layer over the outputs of the one before.

    Args:
        layers: each a step, or a pair (forward, backward) for a bidirectional layer.
        carry: one carry for each layer, or None to ask the cells.
        start: what a new sequence begins from: a plain tuple by layer, or one state for all.
        context: passed to every layer.
        merge: how bidirectional layers join their directions.
        between: applied to the outputs of every layer but the last; dropout, for example.
        residual: whether to add a layer's input to its output, wherever they have one shape. What is added
            has not passed through `between` or `noise`.
        noise: variational dropout, zoneout and DropConnect, drawn afresh for each layer.
        **options: `lengths`, `mask`, `resets` and the other options of `scan`.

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
    by_layer = _directions_by_layer(layers, carry, start)
    if len(layers) > 1 or residual or noise is not None:
        axes: Axes = {name: options[name] for name in Axes.__annotations__ if name in options}  # type: ignore[assignment]
        layout = batch_for(by_layer[0][0], xs, context, axes).layout
        options["batch_ndim"] = layout.batch_ndim  # later layers' inputs may have other feature axes

    finals, states = [], []
    shapes = [_shapes(xs)] if residual else []
    for index, directions in enumerate(by_layer):
        inputs = between(xs) if between is not None and index else xs
        given = context
        if noise is not None:
            key = jax.random.fold_in(noise.key, index)
            directions, (inputs, given, _) = with_noise(
                noise, key, directions, Batch(inputs, context, layout)
            )
        final, ys, *every_state = _run_layer(directions, inputs, merge, context=given, **options)
        if residual:
            shapes.append(_shapes(ys))
            if shapes[-1] == shapes[-2]:
                ys = jax.tree.map(jnp.add, ys, xs if index else _without_padding(xs, layout))
        xs = ys
        finals.append(final)
        states += every_state
    if residual and all(before != after for before, after in itertools.pairwise(shapes)):
        raise ValueError(
            "residual=True needs a layer whose output has the shape of its input, but the shapes from the "
            f"input on are {shapes}. Give two layers one width, or project the input to that of the first."
        )
    return (tuple(finals), xs, tuple(states)) if states else (tuple(finals), xs)


def stack_step(
    layers: Sequence[Layer],
    carry: Sequence[PyTree] | None,
    x: PyTree,
    *,
    reset: Integers = None,
    **options: Any,
) -> tuple[tuple[PyTree, ...], PyTree]:
    """Feeds one step `x`, `[*batch, *features]`, through every layer. Step by step, it equals `stack`.

    Args:
        reset: `[*batch]`, or one flag for all rows. True where `x` is the first input of a new sequence.
        **options: `start`, `between`, `residual`, `context`, `batch_ndim` and `implementation`.

    Example:
        >>> import jax, jax.numpy as jnp, seqjax
        >>> layers, carry = [seqjax.GRUCell.init(jax.random.key(0), 3, 4)], None
        >>> for x in jnp.ones((5, 3)):
        ...     carry, y = stack_step(layers, carry, x)
        >>> y.shape
        (4,)
    """
    check_streamable(layers)
    xs = _as_a_sequence(x)
    if (flags := as_array(reset)) is not None:
        if not flags.ndim:
            layout = _layout_of_a_step(layers, xs, options.get("batch_ndim"))
            flags = jnp.broadcast_to(flags, layout.batch_shape)
            options["batch_ndim"] = layout.batch_ndim
        options["resets"] = flags[None]
    finals, ys = stack(layers, carry, xs, time_major=True, **options)
    return finals, jax.tree.map(lambda a: a[0], ys)


def initial_carries(
    layers: Sequence[Layer],
    x: PyTree,
    *,
    merge: Merge = "concat",
    residual: bool = False,
    context: PyTree = None,
    batch_ndim: int | None = None,
) -> tuple[PyTree, ...]:
    """The carry that None stands for in `stack`, if the first step's input is `x`, `[*batch, *features]`.

    A layer's initial carry may depend on its input, so the layers below it take that step.
    """
    xs = _as_a_sequence(x)
    layout = _layout_of_a_step(layers, xs, batch_ndim)
    options = {"context": context, "batch_ndim": layout.batch_ndim, "time_major": True}
    carries = []
    for index, directions in enumerate(_directions_by_layer(layers, None, None)):
        both = tuple(_initial_carry(direction.step, xs, layout) for direction in directions)
        carries.append(both if len(both) == 2 else both[0])
        if index + 1 < len(layers):
            _, ys = _run_layer(directions, xs, merge, implementation="scan", **options)
            xs = jax.tree.map(jnp.add, ys, xs) if residual and _shapes(ys) == _shapes(xs) else ys
    return tuple(carries)


def check_streamable(layers: Sequence[Layer]) -> None:
    if any(map(_is_pair, layers)):
        raise ValueError(
            "A bidirectional layer cannot be streamed: its backward direction needs the end of the sequence. "
            "Pass whole sequences, or use a one-way model."
        )


def refuse_segment_ids(segment_ids: Integers) -> None:
    """For a stream, whose carry cannot tell whether a chunk's first id is new."""
    if segment_ids is not None:
        raise ValueError(
            "A stream cannot take segment_ids: its carry holds no id, so it would miss a sequence that "
            "starts with a chunk. Pass `resets=`, True at the first step of each sequence."
        )


def _run_layer(
    directions: Sequence[Direction], xs: PyTree, merge: Merge, **options: Any
) -> tuple[PyTree, ...]:
    if len(directions) == 1:
        (only,) = directions
        return scan(only.step, only.carry, xs, start=only.start, **options)
    forward, backward = directions
    carry, start = (forward.carry, backward.carry), (forward.start, backward.start)
    return bidirectional(forward.step, backward.step, carry, xs, start=start, merge=merge, **options)


def _directions_by_layer(
    layers: Sequence[Layer], carry: Sequence[PyTree] | None, start: PyTree
) -> list[list[Direction]]:
    carries = [None] * len(layers) if carry is None else carry
    starts = start if type(start) in (tuple, list) else [start] * len(layers)
    for name, by_layer in (("carry", carries), ("start", starts)):
        is_sequence = type(by_layer) in (tuple, list)
        if not is_sequence or len(by_layer) != len(layers):
            found = f"{len(by_layer)} of them" if is_sequence else f"a bare {type(by_layer).__name__}"
            raise ValueError(
                f"The {name} must be a tuple with one for each of the {len(layers)} layers, got {found}. "
                "Pass the tuple that an earlier call returned, or None."
            )
    return list(map(_directions, layers, carries, starts))


def _directions(layer: Any, carry: PyTree, start: PyTree) -> list[Direction]:
    if _is_pair(layer):
        return both_directions(layer[0], layer[1], carry, start)
    return [Direction(layer, carry, start)]


def _initial_carry(step: Step, xs: PyTree, layout: Layout) -> PyTree:
    """`[*batch, ...]`, with the types that a scan begins with."""
    initial_carry = getattr(as_cell(step), "initial_carry", None)
    if initial_carry is None:
        raise ValueError(
            f"This {type(step).__name__} has no `initial_carry(x)` method. Give it one, or build the carry "
            "yourself: a tuple by layer, of shape [*batch, ...]."
        )
    for_every_row = functools.reduce(lambda f, _: jax.vmap(f), layout.batch_shape, initial_carry)
    carry = jax.tree.map(jnp.asarray, for_every_row(jax.tree.map(lambda a: a[0], xs)))
    return jax.tree.map(_at_least_float32, carry)


def _at_least_float32(a: jax.Array) -> jax.Array:
    dtype = at_least_float32(jax.typeof(a)).dtype
    return a if dtype == a.dtype else a.astype(dtype)


def _as_a_sequence(x: PyTree) -> PyTree:
    """One step, with a time axis in front."""
    return jax.tree.map(lambda a: jnp.asarray(a)[None], x)


def _layout_of_a_step(layers: Sequence[Layer], xs: PyTree, batch_ndim: int | None) -> Layout:
    first = _directions(layers[0], None, None)[0].step
    return layout_for(first, xs, Axes(batch_ndim=batch_ndim, time_major=True))


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(np.shape, tree)


def _without_padding(xs: PyTree, layout: Layout) -> PyTree:
    real = layout.real_steps()
    return xs if real is None else where(layout.from_steps(real), xs, zeros_like(xs))


def _is_pair(layer: Layer) -> bool:
    return not callable(layer) and isinstance(layer, tuple | list) and len(layer) == 2
