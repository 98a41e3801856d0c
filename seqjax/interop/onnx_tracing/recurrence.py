"""What runs in place of each scan while a model is exported: a native node, or else `lax.scan`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.reference import where
from seqjax.interop.exports import unwrap
from seqjax.interop.onnx_layers import NativeLayer, native_layer
from seqjax.interop.onnx_tracing.nodes import node
from seqjax.sequence import dispatch, tracing, wrappers
from seqjax.sequence.layout import Layout
from seqjax.sequence.records import Batch, Direction, Options, Results
from seqjax.sequence.types import PyTree


def run(directions: Sequence[Direction], batch: Batch, options: Options) -> Results:
    """Gives what `dispatch.run` does."""
    layer = _native_form(directions, batch, options)
    if layer is None:
        options = Options("scan", options.return_states, concatenate=options.concatenate)
        return dispatch.run(directions, batch, options)

    layout, traced = batch.layout, [tracing.trace(direction, batch) for direction in directions]
    first = [wrappers.first_carry(each, batch) for each in traced]
    starts_at_zero = all(
        d.carry is None and d.start is None and unwrap(d.step)[1] is None for d in directions
    )
    finals, ys = _on_real_steps(layer, None if starts_at_zero else first, layout.to_steps(batch.xs), layout)

    carries = [
        jax.tree.unflatten(jax.tree.structure(carry), [state[index] for state in finals])
        for index, carry in enumerate(first)
    ]
    if (real := layout.real_steps()) is not None:  # a runtime need not keep the state of an empty row
        carries = where(real.any(1), carries, first)
    ys = ys.astype(traced[0].step.out_avals[1].y.dtype)
    outputs = [jax.lax.collapse(ys, 2)] if options.concatenate else jnp.unstack(ys, axis=2)
    return Results(layout.from_rows(carries), layout.from_steps([*outputs]), [None] * len(directions))


def _native_form(directions: Sequence[Direction], batch: Batch, options: Options) -> NativeLayer | None:
    if batch.layout.has_boundaries or options.return_states:
        return None
    cells = [unwrap(direction.step)[0] for direction in directions]
    try:
        layer = native_layer(cells, directions[0].reverse, jnp.float32)
    except ValueError:  # another cell, or an option that the operator lacks
        return None
    types = jax.tree.map(jnp.result_type, (cells, batch.xs, [direction.carry for direction in directions]))
    is_vector = jnp.ndim(batch.xs) == batch.layout.batch_ndim + 2
    is_float32 = jnp.result_type(jnp.float32, *jax.tree.leaves(types)) == jnp.float32
    return layer if is_vector and is_float32 else None


def _on_real_steps(
    layer: NativeLayer, carries: Sequence[PyTree] | None, xs: Array, layout: Layout
) -> tuple[list[Array], Array]:
    """The operator knows only lengths. So with a mask, each row's real steps move to its front and back."""
    if layout.mask is None:
        if layout.lengths is None:
            return _run_node(layer, carries, xs, None)
        lengths = layout.to_rows(layout.lengths).astype(jnp.int32)
        return _run_node(layer, carries, xs, jnp.clip(lengths, 0, jnp.asarray(layout.steps)))
    real = layout.real_steps()
    assert real is not None
    take_steps = jax.vmap(lambda row, steps: jnp.take(row, steps, axis=0, mode="clip"))
    packed = take_steps(xs, jnp.argsort(~real, axis=1))
    finals, ys = _run_node(layer, carries, packed, real.sum(1, dtype=jnp.int32))
    ys = take_steps(ys, real.cumsum(1) - 1)
    return finals, where(real, ys, jnp.zeros_like(ys))


def _run_node(
    layer: NativeLayer, carries: Sequence[PyTree] | None, xs: Array, lengths: Array | None
) -> tuple[list[Array], Array]:
    """Gives the final carry's leaves `[directions, rows, hidden]`, and `[rows, time, directions, hidden]`."""
    rows, steps, _ = xs.shape
    directions, _, hidden = layer.weights["R"].shape
    operands = {"X": xs.astype(jnp.float32).swapaxes(0, 1)}
    if lengths is not None:
        operands["sequence_lens"] = lengths
    if carries is not None:
        leaves = jax.tree.leaves(jax.tree.map(lambda *by_direction: jnp.stack(by_direction), *carries))
        operands |= {f"initial_{state}": a for state, a in zip(layer.states[::-1], leaves, strict=True)}
    state = jax.ShapeDtypeStruct((directions, rows, hidden), jnp.float32)
    results = [jax.ShapeDtypeStruct((steps, *state.shape), jnp.float32), *[state] * len(layer.states)]
    ys, *finals = node(layer.operator, layer.operands(**operands), results, **layer.attributes)
    return finals[::-1], ys.transpose(2, 0, 1, 3)
