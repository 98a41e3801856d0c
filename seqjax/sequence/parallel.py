"""Runs a linear cell over all steps at once, by an associative scan of its pairs (a, b)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax import engine
from seqjax.cells.linear import LinearCell
from seqjax.engine import Choice, Closure, close
from seqjax.sequence import reference
from seqjax.sequence.layout import Layout, Marks
from seqjax.sequence.reference import where, zeros_like
from seqjax.sequence.tracing import Direction


def is_linear(cell: Any) -> bool:
    return isinstance(cell, LinearCell) and type(cell).__call__ is LinearCell.__call__


def choose(cell: Any, layout: Layout, implementation: str | None) -> Choice | None:
    """Why `cell` runs in parallel, or None if it runs step by step."""
    if implementation == "parallel":
        if not is_linear(cell):
            raise ValueError(
                "implementation='parallel' needs a `seqjax.LinearCell` that keeps the inherited `__call__`, "
                f"got a {type(cell).__name__}. Zoneout, a learned carry or a checkpoint around one rules it "
                "out too. Leave `implementation` unset to run the fastest one that can."
            )
        return Choice("parallel", "as requested")
    is_long = isinstance(layout.steps, int) and layout.steps > 1
    if implementation is None and is_linear(cell) and is_long and engine.default_platform() != "cpu":
        return Choice("parallel", "the cell is linear, and the device is an accelerator")
    return None


class Span(NamedTuple):
    """What a run of steps does to the state: h' = a h + b."""

    a: Any
    b: Any
    real: Array  # if not, it leaves the state alone, and a and b are zeros
    forgets: Array  # if so, h' = b


def compose(multiply: Callable[[Any, Any], Any], first: Span, then: Span) -> Span:
    """One row's span for two in succession. What `then` forgets is selected away, since 0 * NaN is NaN."""
    a, b = where(then.forgets, zeros_like((first.a, first.b)), (first.a, first.b))
    a = where(first.real, multiply(then.a, a), then.a)
    b = jax.tree.map(jnp.add, multiply(then.a, b), then.b)
    return where(then.real, Span(a, b, then.real, first.forgets | then.forgets), first)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parallel:
    """A linear cell traced on one row.

    Attributes:
        coefficients: `((x, restart), context) -> (a, b)`. At a restart, b is the whole new state.
        read_out: `(h, x, context) -> y`.
    """

    coefficients: Closure
    read_out: Closure
    multiply: Callable[[Any, Any], Any] = dataclasses.field(metadata={"static": True})

    @classmethod
    def trace(cls, cell: LinearCell, direction: Direction) -> "Parallel":
        carry_types, now_types, context_types = direction.argument_types
        leaf_types = jax.tree.leaves(carry_types)

        def coefficients(now: tuple[Any, Array | None], context: Any) -> tuple[Any, Any]:
            x, restart = now
            a, b = cell.coefficients(x, *_optional(context))
            if restart is not None:
                fresh = _restructured(cell.initial_carry(x), b)
                b = where(restart, jax.tree.map(jnp.add, cell.multiply(a, fresh), b), b)
            dtypes = _restructured([aval.dtype for aval in leaf_types], b)
            return jax.tree.map(_at_least_float32, a), jax.tree.map(jnp.asarray, b, dtypes)

        traced = close(coefficients, now_types, context_types)
        state_types = _restructured(leaf_types, traced.out_avals[1])
        read_out = close(
            lambda h, x, context: jax.tree.map(jnp.asarray, cell.read_out(h, x, *_optional(context))),
            *(state_types, now_types[0], context_types),
        )
        return cls(traced, read_out, cell.multiply)

    def __call__(
        self, carry: Any, xs: Any, marks: Marks, context: Any, layout: Layout, reverse: bool
    ) -> tuple[Any, Any, Any]:
        """The final carry, the outputs, and the state at every step. Arrays are in the user's layout."""
        xs, marks = layout.to_steps((xs, marks))
        real, start = marks.real, layout.to_rows(carry)
        context = jax.tree.map(lambda a: jnp.repeat(a[:, None], layout.steps, 1), layout.to_rows(context))
        a, b = reference.at_real_steps(self.coefficients, real, (xs, marks.restarts), context)
        travel = functools.partial(jax.tree.map, lambda a: jnp.flip(a, 1) if reverse else a)
        states = self._states(_restructured(start, b), *travel((a, b, marks)))
        final = jax.tree.map(lambda h: h[:, -1], states)
        states = travel(jax.tree.map(lambda h: h[:, 1:], states))
        ys = reference.at_real_steps(self.read_out, real, states, xs, context)
        states = _restructured(states if real is None else where(real, states, zeros_like(states)), carry)
        return layout.from_rows(_restructured(final, carry)), *layout.from_steps((ys, states))

    def _states(self, start: Any, a: Any, b: Any, marks: Marks) -> Any:
        """`[rows, 1 + time, ...]`: `start`, and then the state after each step. Padding holds the state."""
        leaf = jax.tree.leaves(b)[0]
        never = jnp.zeros_like(leaf, bool).any(range(2, leaf.ndim))  # sharded as the rows are
        real = ~never if marks.real is None else marks.real
        steps = Span(a, b, real, never if marks.restarts is None else marks.restarts)
        if marks.cuts is not None:  # a window starts afresh from a constant, which a first pass finds
            states = self._prefixes(*jax.lax.stop_gradient((start, steps)))
            before = where(marks.cuts, jax.tree.map(lambda h: h[:, :-1], states), zeros_like(b))
            b = jax.tree.map(jnp.add, jax.vmap(jax.vmap(self.multiply))(a, before), b)
            steps = Span(a, b, real, steps.forgets | marks.cuts)
        return self._prefixes(start, steps)

    def _prefixes(self, start: Any, steps: Span) -> Any:
        blank = jax.tree.map(lambda a: jnp.zeros_like(a).sum(1, a.dtype), steps)
        first = Span(blank.a, jax.tree.map(jnp.add, blank.b, start), ~blank.real, ~blank.forgets)
        spans = jax.tree.map(lambda a, rest: jnp.concatenate([a[:, None], rest], 1), first, steps)
        combine = jax.jit(jax.vmap(jax.vmap(functools.partial(compose, self.multiply))))
        return jax.lax.associative_scan(combine, spans, axis=1).b


def _optional(context: Any) -> tuple[Any, ...]:
    return () if context is None else (context,)


def _restructured(tree: Any, like: Any) -> Any:
    """The leaves of `tree` in the structure of `like`, since a plain tuple may stand for a named one."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def _at_least_float32(a: Any) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(a, jnp.result_type(a, jnp.float32))
