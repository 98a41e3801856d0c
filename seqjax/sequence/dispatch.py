"""Takes a call along the route, as one compiled program: trace, wrap, decide, run."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax import engine
from seqjax.cells.compiling import is_built_in
from seqjax.engine import Closure, reference
from seqjax.sequence import chunks, decisions, listening, parallel, sharding, tracing, wrappers
from seqjax.sequence.decisions import Decision
from seqjax.sequence.layout import Marks
from seqjax.sequence.records import Batch, Direction, Options, Outputs, Results
from seqjax.sequence.tracing import Traced
from seqjax.sequence.types import PyTree
from seqjax.sequence.wrappers import Context, Inputs


class Operands(NamedTuple):
    """What one loop runs on, as `[rows, ...]` or `[rows, time, ...]`. The lists are by pass."""

    carries: list[PyTree]
    xs: PyTree
    marks: list[Marks]
    real: Array | None
    context: Context


def run(directions: Sequence[Direction], batch: Batch, options: Options) -> Results:
    """Runs the directions of one layer. The results have the axes that the user gave `batch`."""
    if (listener := listening.current()) is not None:
        decided = _decide(_trace(directions, batch, options), batch, options)
        listener(directions, decided)
        return _carry_out(decided, batch, options)
    if all(is_built_in(direction.step) for direction in directions):
        return _run_built_in(directions, batch, options)
    # Any other step may read values that have changed, so each call traces it. Only new code compiles.
    return _run_traced(_trace(directions, batch, options), batch, options)


@functools.partial(jax.jit, static_argnames="options")
def _run_built_in(directions: Sequence[Direction], batch: Batch, options: Options) -> Results:
    return _carry_out(_decide(_trace(directions, batch, options), batch, options), batch, options)


@functools.partial(jax.jit, static_argnames="options")
def _run_traced(traced: Sequence[Traced], batch: Batch, options: Options) -> Results:
    return _carry_out(_decide(traced, batch, options), batch, options)


def _trace(directions: Sequence[Direction], batch: Batch, options: Options) -> list[Traced]:
    return [tracing.trace(direction, batch, options) for direction in directions]


def _decide(traced: Sequence[Traced], batch: Batch, options: Options) -> list[Decision]:
    return decisions.decide([wrappers.wrap(each, batch, options) for each in traced], batch, options)


def _carry_out(decided: Sequence[Decision], batch: Batch, options: Options) -> Results:
    results = Results([], [], [])
    for decision in decided:
        decisions.refuse_a_fallback(decision)
        carries, outputs = _run_in_chunks(decision, batch, options)
        results.carries.extend(batch.layout.from_rows(carries))
        results.ys.extend(outputs.y)
        results.states.extend(outputs.state)
    if not options.concatenate:
        return results
    join = functools.partial(_concatenated, leading_axes=batch.layout.batch_ndim + 1)
    return results._replace(ys=[jax.tree.map(join, *results.ys)])


def _run_in_chunks(decision: Decision, batch: Batch, options: Options) -> tuple[list[PyTree], Outputs]:
    """Gives carries as `[rows, ...]`, and outputs with the user's axes.

    Chunks are cut from `batch.xs` and written out on those axes, so that neither is transposed as a whole.
    """
    layout, passes = batch.layout, decision.passes
    first_carries = [each.carry for each in passes]
    flags = [each.marks for each in passes], layout.real_steps()

    def run_steps(carries: list[PyTree], xs: PyTree, flags: PyTree) -> tuple[list[PyTree], Outputs]:
        marks, real = flags
        operands = Operands(carries, layout.to_steps(xs), marks, real, passes[0].context)
        carries, outputs = _run_on_devices(decision, operands, options)
        return carries, layout.from_steps(outputs)

    def run_chunk(carries: list[PyTree], first: Array | int, size: int) -> tuple[list[PyTree], Outputs]:
        xs = chunks.sliced(batch.xs, first, size, layout.time_axis)
        return run_steps(carries, xs, chunks.sliced(flags, first, size, axis=1))

    if decision.chunk is None:
        return run_steps(first_carries, batch.xs, flags)
    return chunks.scan(run_chunk, first_carries, layout, decision.chunk, passes[0].reverse)


def _run_on_devices(decision: Decision, operands: Operands, options: Options) -> tuple[list[PyTree], Outputs]:
    steps = [each.step for each in decision.passes]
    operands = sharding.sharded_like(operands.xs, operands._replace(xs=None))._replace(xs=operands.xs)
    run_loop = functools.partial(_run_loop, decision, options)
    if decision.split is None:
        return run_loop(steps, operands)
    rows, length = jax.tree.leaves(operands.xs)[0].shape[:2]
    if operands.real is None and decision.split.spare_rows(rows):
        operands = operands._replace(real=jnp.ones((rows, length), bool))
    return decision.split.run(run_loop, steps, operands)


def _run_loop(
    decision: Decision, options: Options, steps: Sequence[Closure], operands: Operands
) -> tuple[list[PyTree], Outputs]:
    """The final carries, and `Outputs` of lists: by pass, or of one if the tracks' ys are concatenated."""
    carries, xs, marks, real, context = sharding.varying_like(steps[0], operands)
    inputs = [Inputs(xs, each) for each in marks]  # the very same xs, which the engine then keeps once
    reverse = tuple(each.reverse for each in decision.passes)
    if (form := decision.passes[0].parallel) is not None:
        carry, ys, states = parallel.scan(form, carries[0], inputs[0], real, context, reverse[0])
        return [carry], Outputs([ys], [states if options.return_states else None])
    if decision.choice.implementation == "scan":
        carry, outputs = reference.scan(steps[0], carries[0], inputs[0], real, context, reverse[0])
        return [carry], Outputs([outputs.y], [outputs.state])
    carry, outputs = engine.scan(
        steps, carries, inputs, real, context, reverse, decision.kernel, decision.time_major
    )
    if options.concatenate:
        ys = [jax.tree.map(_concatenated_tracks, outputs.y)]
    else:
        ys = _by_track(outputs.y, len(steps), axis=2)
    return _by_track(carry, len(steps), axis=1), Outputs(ys, _by_track(outputs.state, len(steps), axis=2))


def _by_track(tree: PyTree, tracks: int, axis: int) -> list[PyTree]:
    take = functools.partial(jax.lax.index_in_dim, axis=axis, keepdims=False)
    return [jax.tree.map(functools.partial(take, index=index), tree) for index in range(tracks)]


def _concatenated(*ys: Array, leading_axes: int) -> Array:
    """Joins outputs along their last feature axis. Scalars get one."""
    return jnp.concatenate([y if y.ndim > leading_axes else y[..., None] for y in ys], -1)


def _concatenated_tracks(ys: Array) -> Array:
    """`_concatenated` for `[rows, time, tracks, *features]`. With one feature axis it moves no data."""
    return ys if ys.ndim == 3 else jax.lax.collapse(jnp.moveaxis(ys, 2, -2), ys.ndim - 2)
