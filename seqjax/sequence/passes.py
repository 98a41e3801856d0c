"""One direction with more than a plain loop: every state, truncation, chunks, or all steps in parallel."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from seqjax.cells.base import is_size
from seqjax.engine import Choice, Closure
from seqjax.sequence import dispatch, parallel, sharding
from seqjax.sequence.layout import Layout, Marks
from seqjax.sequence.reference import where
from seqjax.sequence.tracing import Direction, trace_direction


class Extras(NamedTuple):
    """The options of `scan` that have these names."""

    return_states: bool = False
    truncate: int | None = None
    remat: bool | int = False

    def checked(self) -> "Extras":
        if self.truncate is not None and not is_size(self.truncate):
            raise ValueError(f"truncate must be a positive number of steps, or None; got {self.truncate!r}.")
        if not isinstance(self.remat, bool | None) and not is_size(self.remat):
            raise ValueError(f"remat must be True, False or a positive number of steps; got {self.remat!r}.")
        return Extras(bool(self.return_states), self.truncate, self.remat or False)

    def chunk(self, steps: int) -> int | None:
        """The number of steps in a chunk, or None without `remat`."""
        if not self.remat or steps == 0:
            return None
        if jax.export.is_symbolic_dim(steps):
            raise ValueError(
                f"remat needs a fixed number of steps, got the symbolic {steps}. Leave it unset."
            )
        return math.isqrt(steps - 1) + 1 if self.remat is True else min(int(self.remat), steps)


class _Plan(NamedTuple):
    reverse: bool
    implementation: str | None
    return_states: bool
    truncate: int | None
    chunk: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Marked:
    """A traced step that finds its marks among its inputs, and so needs nothing new of any back end."""

    step: Closure
    return_states: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, carry: Any, now: tuple[Any, Marks], context: Any = None) -> tuple[Any, Any]:
        x, marks = now
        if marks.cuts is not None:
            carry = where(marks.cuts, jax.lax.stop_gradient(carry), carry)
        carry, y = self.step(carry, (x, marks.restarts), context)
        return carry, (y, carry if self.return_states else None)


def run(
    cell: Any, carry: Any, xs: Any, context: Any, layout: Layout, options: dispatch.Options, extras: Extras
) -> tuple[Any, Any, Any]:
    """Returns the final carry, the outputs, and the states or None."""
    direction = trace_direction(cell, carry, xs, context, layout)
    is_parallel = parallel.choose(cell, layout, options.implementation)
    linear = parallel.Parallel.trace(cell, direction) if is_parallel else None
    return _run(direction, linear, xs, context, layout, _plan(layout, options, extras))


def choose(
    cell: Any, carry: Any, xs: Any, context: Any, layout: Layout, options: dispatch.Options, extras: Extras
) -> Choice:
    """How `run` runs, or with no extras `dispatch.run`."""
    direction = trace_direction(cell, carry, xs, context, layout)
    if choice := parallel.choose(cell, layout, options.implementation):
        return choice
    if any(extras):
        plan = _plan(layout, options, extras)
        carry, marks = _start(direction, xs, layout, plan)
        if plan.chunk is not None:
            xs, marks = _slice((xs, marks), 0, plan.chunk, layout.time_axis)
        xs, layout = _as_inputs(xs, marks, layout)
        direction = trace_direction(_Marked(direction.step, plan.return_states), carry, xs, context, layout)
    return dispatch.choose(direction, xs, context, layout, options.implementation)


def _plan(layout: Layout, options: dispatch.Options, extras: Extras) -> _Plan:
    (reverse,), chunk = options.reverse, extras.chunk(layout.steps)
    return _Plan(reverse, options.implementation, extras.return_states, extras.truncate, chunk)


@functools.partial(jax.jit, static_argnames="plan")
def _run(
    direction: Direction, linear: parallel.Parallel | None, xs: Any, context: Any, layout: Layout, plan: _Plan
) -> tuple[Any, Any, Any]:
    def over(carry: Any, part: tuple[Any, Marks]) -> tuple[Any, Any]:
        inputs, here = _as_inputs(*part, layout)
        if linear is not None:
            carry, ys, states = linear(carry, *part, context, here, plan.reverse)
            return carry, (ys, states if plan.return_states else None)
        step = _Marked(direction.step, plan.return_states)
        options = dispatch.Options((plan.reverse,), plan.implementation)
        (carry,), (outputs,) = dispatch.run([step], [carry], inputs, context, here, options)
        return carry, outputs

    carry, marks = _start(direction, xs, layout, plan)
    if plan.chunk is None:
        carry, outputs = over(carry, (xs, marks))
    else:
        carry, outputs = _in_chunks(over, carry, (xs, marks), layout, plan.chunk, plan.reverse)
    return carry, *outputs


def _start(direction: Direction, xs: Any, layout: Layout, plan: _Plan) -> tuple[Any, Marks]:
    """The first carry and the marks, in the user's layout. Both come from whole rows, never from a chunk."""
    xs = layout.to_steps(xs)
    marks = sharding.sharded_like(xs, layout.marks(plan.reverse, plan.truncate))
    carry = dispatch.first_carry(direction, xs, marks.real, layout, plan.reverse)
    return layout.from_rows(carry), layout.from_steps(marks)


def _as_inputs(xs: Any, marks: Marks, whole: Layout) -> tuple[Any, Layout]:
    """The inputs and the layout of a `_Marked` step, for some or all of the steps of `whole`."""
    steps = jax.tree.leaves(xs)[0].shape[whole.time_axis]
    layout = dataclasses.replace(whole, lengths=None, mask=marks.real, segment_ids=None, steps=steps)
    return (xs, marks._replace(real=None)), layout


def _in_chunks(
    over: Callable[[Any, Any], tuple[Any, Any]], carry: Any, xs: Any, layout: Layout, size: int, reverse: bool
) -> tuple[Any, Any]:
    """`over(carry, xs)`, `size` steps at a time. A gradient keeps one carry a chunk, and redoes the rest.

    Chunks are sliced from `xs` and written into the outputs in place, so neither is copied as a whole.
    """
    axis, (chunks, rest) = layout.time_axis, divmod(layout.steps - 1, size)

    def run_chunk(carry: Any, start: Any, size: int) -> tuple[Any, Any]:
        return jax.checkpoint(lambda carry, start: over(carry, _slice(xs, start, size, axis)))(carry, start)

    def write(outputs: Any, ys: Any, start: Any) -> Any:
        return jax.tree.map(lambda a, y: _fill(a, y, start, axis), outputs, ys)

    def blank(y: jax.Array) -> jax.Array:
        return jnp.repeat(jnp.zeros_like(jax.lax.slice_in_dim(y, 0, 1, axis=axis)), layout.steps, axis)

    def advance(so_far: tuple[Any, Any], start: jax.Array) -> tuple[Any, None]:
        carry, ys = run_chunk(so_far[0], start, size)
        return (carry, write(so_far[1], ys, start)), None

    # The first chunk takes the odd steps, and gives the outputs their types.
    first = chunks * size if reverse else 0
    carry, ys = run_chunk(carry, first, rest + 1)
    starts = size * jnp.arange(chunks) + (0 if reverse else rest + 1)
    so_far = carry, write(jax.tree.map(blank, ys), ys, first)
    return jax.lax.scan(advance, so_far, starts, reverse=reverse)[0]


def _fill(zeros: jax.Array, part: jax.Array, start: Any, axis: int) -> jax.Array:
    """Puts `part` where `zeros` is still blank. XLA adds in place, but copies all to transpose a write."""
    if not jnp.issubdtype(part.dtype, jnp.inexact):
        return jax.lax.dynamic_update_slice_in_dim(zeros, part, start, axis)
    return zeros + jax.lax.dynamic_update_slice_in_dim(jnp.zeros_like(zeros), part, start, axis)


def _slice(tree: Any, start: Any, size: int, axis: int) -> Any:
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, size, axis), tree)
