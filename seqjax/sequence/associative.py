"""All steps of a linear cell at once, by an associative scan of pairs (a, b)."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.cells.linear import LinearCell
from seqjax.engine import Closure, close, internals, reference
from seqjax.engine.reference import where, zeros_like
from seqjax.sequence.carries import restructured
from seqjax.sequence.layout import Marks
from seqjax.sequence.types import PyTree, Types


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


class Span(NamedTuple):
    """What a run of steps does to the state: h' = a h + b."""

    a: PyTree
    b: PyTree
    real: Array  # if not, it leaves the state alone, and a and b are zeros
    forgets: Array  # if so, h' = b


def trace(cell: LinearCell, carry_types: Types, x_types: Types, context_types: Types) -> Linear:
    axes = internals.varying_axes(jax.tree.leaves(x_types))
    like_b = []  # the cell's own structure of a state, which its methods get back

    def typed(tree: PyTree, types: Types) -> PyTree:
        def one(a: ArrayLike, aval: Types) -> Array:
            return internals.vary(jnp.broadcast_to(jnp.asarray(a, aval.dtype), aval.shape), axes)

        return jax.tree.map(one, restructured(tree, types), types)

    def coefficients(x: PyTree, context: PyTree) -> tuple[PyTree, PyTree]:
        a, b = cell.coefficients(x, *optional(context))
        like_b.append(jax.tree.map(lambda _: 0, b))
        return jax.tree.map(lambda a: internals.vary(_at_least_float32(a), axes), a), typed(b, carry_types)

    def apply(a: PyTree, h: PyTree) -> PyTree:
        return typed(cell.multiply(a, restructured(h, like_b[0])), carry_types)

    def chain(later: PyTree, earlier: PyTree) -> PyTree:
        return typed(cell.multiply(later, earlier), a_types)

    def read_out(h: PyTree, x: PyTree, context: PyTree) -> PyTree:
        return jax.tree.map(jnp.asarray, cell.read_out(restructured(h, like_b[0]), x, *optional(context)))

    traced = close(coefficients, x_types, context_types)
    a_types = traced.out_avals[0]
    return Linear(
        coefficients=traced,
        apply=close(apply, a_types, carry_types),
        chain=close(chain, a_types, a_types),
        read_out=close(read_out, carry_types, x_types, context_types),
    )


def scan(
    linear: Linear,
    carry: PyTree,
    coefficients: tuple[PyTree, PyTree],
    starts: PyTree,
    real: Array | None,
    marks: Marks,
) -> tuple[PyTree, PyTree]:
    """The final state, and the state after each step. `starts` are those before the steps that restart."""
    a, b = coefficients
    if marks.restart is not None:  # there, b is the whole new state
        whole = jax.tree.map(jnp.add, reference.at_real_steps(linear.apply, real, a, starts), b)
        b = where(marks.restart, whole, b)
    states = _states(linear, carry, a, b, real, marks)
    return jax.tree.map(lambda h: h[:, -1], states), jax.tree.map(lambda h: h[:, 1:], states)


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


def optional(context: PyTree) -> tuple[PyTree, ...]:
    """The arguments that a cell's methods take after x."""
    return () if context is None else (context,)


def _at_least_float32(a: ArrayLike) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(a, jnp.result_type(a, jnp.float32))
