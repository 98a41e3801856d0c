"""`implementation="parallel"`: all steps of a linear cell at once, by an associative scan of pairs (a, b)."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax import engine
from seqjax.cells.base import STATIC
from seqjax.cells.linear import LinearCell
from seqjax.engine import Choice, Closure, close, internals, reference
from seqjax.engine.reference import where, zeros_like
from seqjax.sequence.carries import restructured
from seqjax.sequence.layout import Layout, Marks
from seqjax.sequence.types import PyTree, Step, Tree, Types


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Linear:
    """A linear cell traced on one row. b and h have the structure and the types of the carry.

    Attributes:
        coefficients: `(x, context) -> (a, b)`.
        apply: `(a, h) -> a h`.
        chain: `(later a, earlier a) -> a`.
        read_out: `(h, x, context) -> y`.
    """

    coefficients: Closure
    apply: Closure
    chain: Closure
    read_out: Closure
    choice: Choice = dataclasses.field(metadata=STATIC)


class Span(NamedTuple):
    """What a run of steps does to the state: h' = a h + b."""

    a: PyTree
    b: PyTree
    real: Array  # if not, it leaves the state alone, and a and b are zeros
    forgets: Array  # if so, h' = b


def is_linear(cell: Step) -> bool:
    return isinstance(cell, LinearCell) and type(cell).__call__ is LinearCell.__call__


def choose(cell: Step, layout: Layout, implementation: str | None) -> Choice | None:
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


def trace(cell: Step, carry_types: Types, x_types: Types, context_types: Types, choice: Choice) -> Linear:
    assert isinstance(cell, LinearCell)
    axes = internals.varying_axes(jax.tree.leaves(x_types))
    like_b = []  # the cell's own structure of a state, which its methods get back

    def typed(tree: PyTree, types: Types) -> PyTree:
        def one(a: ArrayLike, aval: Types) -> Array:
            return internals.vary(jnp.broadcast_to(jnp.asarray(a, aval.dtype), aval.shape), axes)

        return jax.tree.map(one, restructured(tree, types), types)

    def coefficients(x: PyTree, context: PyTree) -> tuple[PyTree, PyTree]:
        a, b = cell.coefficients(x, *_optional(context))
        like_b.append(jax.tree.map(lambda _: 0, b))
        return jax.tree.map(lambda a: internals.vary(_at_least_float32(a), axes), a), typed(b, carry_types)

    def apply(a: PyTree, h: PyTree) -> PyTree:
        return typed(cell.multiply(a, restructured(h, like_b[0])), carry_types)

    def chain(later: PyTree, earlier: PyTree) -> PyTree:
        return typed(cell.multiply(later, earlier), a_types)

    def read_out(h: PyTree, x: PyTree, context: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, cell.read_out(restructured(h, like_b[0]), x, *_optional(context)))

    traced = close(coefficients, x_types, context_types)
    a_types = traced.out_avals[0]
    return Linear(
        coefficients=traced,
        apply=close(apply, a_types, carry_types),
        chain=close(chain, a_types, a_types),
        read_out=close(read_out, carry_types, x_types, context_types),
        choice=choice,
    )


def scan(
    linear: Linear,
    carry: PyTree,
    inputs: tuple[PyTree, Marks],
    real: Array | None,
    context: tuple[PyTree, PyTree],
    reverse: bool,
) -> tuple[PyTree, PyTree, PyTree]:
    """The final carry, the outputs and every state. The operands are those of a wrapped step."""
    xs, marks = inputs
    steps = jax.tree.leaves(xs)[0].shape[1]
    context = jax.tree.map(lambda a: jnp.repeat(a[:, None], steps, 1), context)

    def travel(tree: Tree) -> Tree:
        return jax.tree.map(lambda a: jnp.flip(a, 1), tree) if reverse else tree

    a, b = reference.at_real_steps(linear.coefficients, real, inputs, context)
    states = _states(linear, carry, *travel((a, b, real, marks)))
    final = jax.tree.map(lambda h: h[:, -1], states)
    states = travel(jax.tree.map(lambda h: h[:, 1:], states))
    ys = reference.at_real_steps(linear.read_out, real, states, xs, context[0])
    return final, ys, states if real is None else where(real, states, zeros_like(states))


def compose(linear: Linear, first: Span, then: Span) -> Span:
    """One row's span for two in succession. What `then` forgets is selected away, since 0 * NaN is NaN."""
    a, b = where(then.forgets, zeros_like((first.a, first.b)), (first.a, first.b))
    a = where(first.real, linear.chain(then.a, a), then.a)
    b = jax.tree.map(jnp.add, linear.apply(then.a, b), then.b)
    return where(then.real, Span(a, b, then.real, first.forgets | then.forgets), first)


def _states(linear: Linear, start: PyTree, a: PyTree, b: PyTree, real: Array | None, marks: Marks) -> PyTree:
    """`[rows, 1 + time, ...]`: `start`, and then the state after each step. Padding holds the state."""
    leaf = jax.tree.leaves(b)[0]
    never = jnp.zeros_like(leaf, bool).any(range(2, leaf.ndim))  # sharded as the rows are
    steps = Span(a, b, ~never if real is None else real, never if marks.restart is None else marks.restart)
    if marks.cut is not None:  # a window starts afresh from a constant, which a first pass finds
        states = jax.lax.stop_gradient(_prefixes(linear, *jax.lax.stop_gradient((start, steps))))
        before = where(marks.cut, jax.tree.map(lambda h: h[:, :-1], states), zeros_like(b))
        b = jax.tree.map(jnp.add, jax.vmap(jax.vmap(linear.apply))(a, before), b)
        steps = Span(a, b, steps.real, steps.forgets | marks.cut)
    return _prefixes(linear, start, steps)


def _prefixes(linear: Linear, start: PyTree, steps: Span) -> PyTree:
    blank = jax.tree.map(lambda a: jnp.zeros_like(a).sum(1, a.dtype), steps)
    first = Span(blank.a, jax.tree.map(jnp.add, blank.b, start), ~blank.real, ~blank.forgets)
    spans = jax.tree.map(lambda a, rest: jnp.concatenate([a[:, None], rest], 1), first, steps)
    combine = jax.jit(jax.vmap(jax.vmap(functools.partial(compose, linear))))
    return jax.lax.associative_scan(combine, spans, axis=1).b


def _optional(context: PyTree) -> tuple[PyTree, ...]:
    return () if context is None else (context,)


def _at_least_float32(a: ArrayLike) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(a, jnp.result_type(a, jnp.float32))
