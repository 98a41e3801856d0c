"""Chooses an implementation for each direction, and runs them as one compiled program."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from seqjax import engine
from seqjax.engine import internals
from seqjax.sequence import reference
from seqjax.sequence.layout import Layout
from seqjax.sequence.tracing import Direction, cast

IMPLEMENTATIONS = ("scan", "xla", "fused")


def requested(implementation: str | None) -> str | None:
    """The implementation that the caller names, or else the environment."""
    source = "implementation"
    if implementation is None:
        source = "SEQJAX_IMPLEMENTATION"
        implementation = os.environ.get(source) or None
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"{source} must be one of {list(IMPLEMENTATIONS)}, or unset for the fastest; got {implementation!r}."
        )
    return implementation


def choose(
    direction: Direction, xs: Any, context: Any, layout: Layout, implementation: str | None
) -> engine.Choice:
    shape = layout.rows, layout.steps
    return engine.choose(direction.step, direction.carry_types, xs, context, shape, implementation)


@functools.partial(jax.jit, static_argnames=("implementation", "concatenate"))
def run(
    directions: Sequence[Direction],
    xs: Any,
    context: Any,
    layout: Layout,
    *,
    implementation: str | None,
    concatenate: bool,
) -> tuple[list[Any], Any]:
    """Returns each direction's final carry, and a list of their outputs or else those concatenated."""
    choices = [choose(direction, xs, context, layout, implementation) for direction in directions]
    for choice in choices:
        if implementation == "fused" and choice.implementation != "fused" and not _always_falls_back(xs):
            raise ValueError(
                f"implementation='fused' cannot run this step: {choice.reason}. "
                "Leave `implementation` unset to run the fastest one that can."
            )
    axes = internals.varying_axes(jax.tree.leaves([direction.step.out_avals for direction in directions]))

    def varying(tree: Any) -> Any:
        return jax.tree.map(lambda a: internals.vary(a, axes), tree)

    xs, context, real = layout.to_steps(xs), layout.to_rows(context), layout.real_steps()
    carries = varying([_first_carry(direction, xs, real, layout) for direction in directions])
    xs, context, real = varying((xs, context, real))
    has_segments = layout.segment_ids is not None
    inputs = [(xs, varying(layout.restarts(d.reverse)) if has_segments else None) for d in directions]

    def through_engine(group: slice) -> tuple[Any, Any]:
        steps, reverse = zip(*((d.step, d.reverse) for d in directions[group]), strict=True)
        use_kernel = choices[group][0].implementation == "fused"
        return engine.scan(steps, carries[group], inputs[group], real, context, reverse, use_kernel)

    def track(tree: Any, index: int, axis: int) -> Any:
        return jax.tree.map(lambda a: jax.lax.index_in_dim(a, index, axis, keepdims=False), tree)

    def alone(i: int) -> tuple[Any, Any]:
        if choices[i].implementation == "scan":
            return reference.scan(
                directions[i].step, carries[i], inputs[i], real, context, directions[i].reverse
            )
        carry, ys = through_engine(slice(i, i + 1))
        return track(carry, 0, 1), track(ys, 0, 2)

    indices = range(len(directions))
    if choices[0].implementation != "scan" and len({direction.step.code for direction in directions}) == 1:
        carry, tracks = through_engine(slice(None))
        finals = [track(carry, i, 1) for i in indices]
        ys = jax.tree.map(_concatenated, tracks) if concatenate else [track(tracks, i, 2) for i in indices]
    else:
        finals, ys = map(list, zip(*map(alone, indices), strict=True))
        if concatenate:
            ys = jax.tree.map(
                lambda *each: jnp.concatenate([a if a.ndim > 2 else a[..., None] for a in each], -1), *ys
            )
    return layout.from_rows(finals), layout.from_steps(ys)


def _always_falls_back(xs: Any) -> bool:
    """Empty, exported and explicitly sharded batches are no fault of the step, so "fused" accepts them."""
    types = map(jax.typeof, jax.tree.leaves(xs))
    return any(any(t.sharding.spec) or not all(isinstance(n, int) and n for n in t.shape) for t in types)


def _concatenated(tracks: jax.Array) -> jax.Array:
    """Joins the tracks of `[rows, time, tracks, *features]` along the last feature axis."""
    return tracks if tracks.ndim == 3 else jax.lax.collapse(jnp.moveaxis(tracks, 2, -2), tracks.ndim - 2)


def _first_carry(direction: Direction, xs: Any, real: jax.Array | None, layout: Layout) -> Any:
    if direction.start is None:
        carry = layout.to_rows(direction.carry)
    else:
        flags = jnp.ones(jax.tree.leaves(xs)[0].shape[:2], bool) if real is None else real
        axes = internals.varying_axes(var.aval for var in direction.start.code.jaxpr.invars)
        first = jax.tree.map(
            lambda a: internals.vary(a, axes), reference.first_flagged(flags, xs, direction.reverse)
        )
        carry = jax.vmap(direction.start)(first)
    return jax.tree.map(lambda a, aval: cast(a, aval.dtype), carry, direction.carry_types)
