"""Restarts, truncation and states, as functions from step to step. So no back end knows of them.

Every step here is `(carry, Inputs, Context) -> (carry, Outputs)` on one row.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.engine import Closure, close, internals, reference
from seqjax.engine.internals import Aval
from seqjax.sequence import sharding
from seqjax.sequence.carries import cast, restructured
from seqjax.sequence.layout import Layout, Marks
from seqjax.sequence.parallel import Parallel
from seqjax.sequence.records import Batch, Options, Outputs
from seqjax.sequence.tracing import Arguments, Traced
from seqjax.sequence.types import PyTree, Types

Leaves = list[Array | None]  # one for each leaf of the carry, or None where there is none


class Inputs(NamedTuple):
    x: PyTree
    marks: Marks


class Context(NamedTuple):
    given: PyTree  # the user's
    start: Leaves  # the parts of `start` that differ by row


RowStep = Callable[[PyTree, Inputs, Context], tuple[PyTree, Outputs]]
Fresh = Callable[[PyTree, Context], Leaves]  # from a sequence's first input to the state that it begins from


@dataclasses.dataclass(frozen=True)
class Pass:
    """One direction, ready to run. Its arrays are `[rows, ...]` or `[rows, time]`.

    Attributes:
        step: the wrapped step.
        parallel: its parallel form, if that is to run.
        carry: the first one.
    """

    step: Closure
    parallel: Parallel | None
    carry: PyTree
    marks: Marks
    context: Context
    reverse: bool


def plain(step: Closure) -> RowStep:
    return lambda carry, inputs, context: step(carry, inputs.x, context.given)


def with_restarts(step: RowStep, fresh: Fresh) -> RowStep:
    """Where `marks.restart` is set, the step begins from a fresh carry."""

    def wrapped(carry: PyTree, inputs: Inputs, context: Context) -> tuple[PyTree, Outputs]:
        leaves = [
            old if new is None else jnp.where(inputs.marks.restart, cast(new, old.dtype), old)  # type: ignore[arg-type]
            for new, old in zip(fresh(inputs.x, context), jax.tree.leaves(carry), strict=True)
        ]
        return step(restructured(leaves, carry), inputs, context)

    return wrapped


def with_truncation(step: RowStep) -> RowStep:
    """Where `marks.cut` is set, no gradient goes back through the carry."""

    def wrapped(carry: PyTree, inputs: Inputs, context: Context) -> tuple[PyTree, Outputs]:
        assert inputs.marks.cut is not None
        return step(reference.where(inputs.marks.cut, jax.lax.stop_gradient(carry), carry), inputs, context)

    return wrapped


def with_states(step: RowStep) -> RowStep:
    """The new carry is an output too."""

    def wrapped(carry: PyTree, inputs: Inputs, context: Context) -> tuple[PyTree, Outputs]:
        carry, outputs = step(carry, inputs, context)
        return carry, outputs._replace(state=carry)

    return wrapped


def wrap(traced: Traced, batch: Batch, options: Options) -> Pass:
    """Applies the wrappers that a call needs. The carry and the marks come from whole rows, not chunks."""
    layout, types = batch.layout, traced.arguments
    marks = layout.marks(traced.reverse, options.truncate)
    fresh, start_by_row = _fresh(traced), _start_by_row(traced, layout)

    step = unwrapped = plain(traced.step)
    if marks.restart is not None:
        step = with_restarts(step, fresh)
    if marks.cut is not None:
        step = with_truncation(step)
    if options.return_states:
        step = with_states(step)

    flag = _flag_type(jax.tree.leaves(types.x)[0])
    input_types = Inputs(types.x, jax.tree.map(lambda _: flag, marks))
    pairs = zip(start_by_row, jax.tree.leaves(types.carry), strict=True)
    context_types = Context(types.context, [None if leaf is None else aval for leaf, aval in pairs])
    form = traced.parallel
    if form is not None and marks.restart is not None:
        form = _with_start(form, fresh, types, context_types)
    return Pass(
        step=traced.step if step is unwrapped else close(step, types.carry, input_types, context_types),
        parallel=form,
        carry=first_carry(traced, batch),
        marks=marks,
        context=Context(layout.to_rows(batch.context), start_by_row),
        reverse=traced.reverse,
    )


def first_carry(traced: Traced, batch: Batch) -> PyTree:
    """`[rows, ...]`: the user's carry, or else the state that a new sequence begins from."""
    layout, types = batch.layout, traced.arguments.carry
    if traced.carry is not None:
        leaves = jax.tree.leaves(layout.to_rows(traced.carry))
    else:
        assert traced.initial_carry is not None
        leaves = jax.tree.leaves(_initial_carry(traced.initial_carry, batch, traced.reverse))
        for index, start in enumerate(traced.start or []):
            if start is not None:
                leaves[index] = _for_every_row(start, jax.tree.leaves(types)[index], layout)
    return jax.tree.map(lambda a, aval: cast(a, aval.dtype), restructured(leaves, types), types)


def _initial_carry(initial_carry: Closure, batch: Batch, reverse: bool) -> PyTree:
    """The cell's own, for each row's first real input."""
    layout = batch.layout
    xs = layout.to_steps(batch.xs)
    real = sharding.sharded_like(xs, layout.real_steps())
    flags = jnp.ones((layout.rows, layout.steps), bool) if real is None else real
    first, flags = sharding.varying_like(initial_carry, (reference.first_flagged(flags, xs, reverse), flags))
    return reference.initial_carry(initial_carry, first, None if real is None else flags.any(1))


def _fresh(traced: Traced) -> Fresh:
    def fresh(x: PyTree, context: Context) -> Leaves:
        if traced.start is None:
            assert traced.initial_carry is not None
            return jax.tree.leaves(traced.initial_carry(x))
        pairs = zip(context.start, traced.start, strict=True)
        return [shared if own is None else own for own, shared in pairs]

    return fresh


def _start_by_row(traced: Traced, layout: Layout) -> Leaves:
    """The leaves of `start` that have batch axes, as `[rows, ...]`. The step closes over the others."""
    types = jax.tree.leaves(traced.arguments.carry)
    if traced.start is None or not layout.has_boundaries:
        return [None] * len(types)
    return [
        _for_every_row(leaf, aval, layout) if leaf is not None and np.ndim(leaf) > aval.ndim else None
        for leaf, aval in zip(traced.start, types, strict=True)
    ]


def _for_every_row(start: Array, aval: Aval, layout: Layout) -> Array:
    return layout.to_rows(jnp.broadcast_to(cast(start, aval.dtype), (*layout.batch_shape, *aval.shape)))


def _with_start(form: Parallel, fresh: Fresh, types: Arguments, context_types: Types) -> Parallel:
    """The parallel form, with the carry that a restart begins from."""

    def start(x: PyTree, context: Context) -> PyTree:
        axes = internals.varying_axes(map(jax.typeof, jax.tree.leaves(x)))

        def typed(leaf: Array, aval: Aval) -> Array:
            return internals.vary(jnp.broadcast_to(cast(leaf, aval.dtype), aval.shape), axes)

        return jax.tree.map(typed, restructured(fresh(x, context), types.carry), types.carry)

    return dataclasses.replace(form, start=close(start, types.x, context_types))


def _flag_type(like: Aval) -> Aval:
    """A boolean on the mesh of `like`."""
    whole = like.sharding.update(spec=jax.P())
    return like.update(shape=(), dtype=jnp.dtype(bool), weak_type=False, sharding=whole)
