"""Chooses an implementation for each direction, and runs them as one compiled program."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax import engine
from seqjax.engine import internals
from seqjax.sequence import reference, sharding
from seqjax.sequence.layout import Layout
from seqjax.sequence.tracing import Direction, cast, trace_direction

IMPLEMENTATIONS = ("scan", "xla", "fused")
NO_SPLIT = engine.Choice(
    "scan",
    "on an explicit mesh, nothing but the batch axes of xs may be sharded, and neither the step nor its "
    "initial carry may hold control flow, a solver or a `custom_vjp`",
)


class Options(NamedTuple):
    reverse: tuple[bool, ...]  # for each direction
    implementation: str | None
    concatenate: bool = False  # whether to join the directions' outputs


def requested(implementation: str | None) -> str | None:
    """The implementation that the caller names, or else the environment."""
    source, known = "implementation", [*IMPLEMENTATIONS, "parallel"]
    if implementation is None:
        source, known = "SEQJAX_IMPLEMENTATION", [*IMPLEMENTATIONS]
        implementation = os.environ.get(source) or None
    if implementation is not None and implementation not in known:
        raise ValueError(f"{source} must be one of {known}, or unset; got {implementation!r}.")
    return implementation


def choose(
    direction: Direction, xs: Any, context: Any, layout: Layout, implementation: str | None
) -> engine.Choice:
    return _plan([direction], xs, context, layout, implementation)[1][0]


def _plan(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, asked: str | None
) -> tuple[sharding.Split | None, list[engine.Choice]]:
    """How to divide the rows among devices, unless that is left to XLA, and how each direction runs."""
    mesh = sharding.mesh_of((xs, layout))
    split = None if mesh is None else sharding.find_split(mesh, directions, xs, layout)
    is_explicit = sharding.is_explicit(mesh or sharding.mesh_of(directions))
    if is_explicit and not split and asked != "scan":
        return None, [NO_SPLIT] * len(directions)
    shape = split.rows_each(layout.rows) if split else layout.rows, layout.steps
    choices = [engine.choose(d.step, d.carry_types, (xs, layout), context, shape, asked) for d in directions]
    names = [choice.implementation for choice in choices]
    if "scan" not in names:
        return split if is_explicit or "fused" in names else None, choices
    return None, [NO_SPLIT if is_explicit and c.implementation != "scan" else c for c in choices]


def is_plain_data(cell: Any) -> bool:
    """Whether a cell is a dataclass of arrays, which `jit` can take as an argument."""
    return dataclasses.is_dataclass(cell) and all(
        isinstance(a, Array | np.ndarray) for a in jax.tree.leaves(cell)
    )


def run(
    cells: Sequence[Any], carries: Sequence[Any], xs: Any, context: Any, layout: Layout, options: Options
) -> tuple[list[Any], Any]:
    """Returns each direction's final carry, and a list of their outputs or else those concatenated."""
    if all(map(is_plain_data, cells)):
        return _trace_once_and_run(cells, carries, xs, context, layout, options)
    # Anything else may close over values that have changed, so every call traces it.
    return _run_compiled(_traced(cells, carries, xs, context, layout), xs, context, layout, options)


def _traced(cells: Sequence[Any], carries: Sequence[Any], *batch: Any) -> list[Direction]:
    return [trace_direction(cell, carry, *batch) for cell, carry in zip(cells, carries, strict=True)]


@functools.partial(jax.jit, static_argnames="options")
def _trace_once_and_run(
    cells: Sequence[Any], carries: Sequence[Any], xs: Any, context: Any, layout: Layout, options: Options
) -> tuple[list[Any], Any]:
    return _run(_traced(cells, carries, xs, context, layout), xs, context, layout, options)


class _Pass(NamedTuple):
    """One direction with its operands, as `[rows, time, ...]` or `[rows, ...]`."""

    step: engine.Closure
    carry: Any
    xs: Any  # the inputs and the restart flags
    real: Array | None
    context: Any
    reverse: bool


def _run(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, options: Options
) -> tuple[list[Any], Any]:
    split, _ = _plan(directions, xs, context, layout, options.implementation)
    if split is None:
        return _run_here(directions, xs, context, layout, options)
    return split.run(functools.partial(_run_here, options=options), directions, xs, context, layout)


def _run_here(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, options: Options
) -> tuple[list[Any], Any]:
    asked = options.implementation
    names = _implementations(directions, xs, context, layout, asked)
    passes = _passes(directions, layout.to_steps(xs), layout.to_rows(context), layout, options.reverse)
    if names[0] != "scan" and engine.can_share_a_loop([each.step for each in passes]):
        carry, ys = _as_tracks(passes, names[0], asked)
        finals = _each_track(carry, len(passes), axis=1)
        ys = jax.tree.map(_join_tracks, ys) if options.concatenate else _each_track(ys, len(passes), axis=2)
    else:
        results = [_alone(each, name, asked) for each, name in zip(passes, names, strict=True)]
        finals, ys = map(list, zip(*results, strict=True))
        ys = jax.tree.map(join, *ys) if options.concatenate else ys
    return layout.from_rows(finals), layout.from_steps(ys)


_run_compiled = jax.jit(_run, static_argnames="options")


def _implementations(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, asked: str | None
) -> list[str]:
    _, choices = _plan(directions, xs, context, layout, asked)
    for direction, choice in zip(directions, choices, strict=True):
        is_refused = asked == "fused" and choice.implementation != asked and choice != NO_SPLIT
        if is_refused and engine.has_ordinary_arrays((direction.step, xs, context, layout)):
            raise ValueError(
                f"implementation='fused' cannot run this step: {choice.reason}. "
                "Leave `implementation` unset to run the fastest one that can."
            )
    return [choice.implementation for choice in choices]


def _passes(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, reverse: Sequence[bool]
) -> list[_Pass]:
    real, context = sharding.sharded_like(xs, (layout.real_steps(), context))
    # Directions of one code get the very same inputs, which the engine then keeps once.
    inputs = {each.step.code: _varying_like(each.step, (xs, real, context)) for each in directions}
    passes = []
    for direction, backwards in zip(directions, reverse, strict=True):
        carry = first_carry(direction, xs, real, layout, backwards)
        restarts = None if layout.segment_ids is None else layout.restarts(backwards)
        carry, restarts = _varying_like(direction.step, sharding.sharded_like(xs, (carry, restarts)))
        its_xs, its_real, its_context = inputs[direction.step.code]
        passes.append(_Pass(direction.step, carry, (its_xs, restarts), its_real, its_context, backwards))
    return passes


def _as_tracks(passes: Sequence[_Pass], name: str, asked: str | None) -> tuple[Any, Any]:
    steps, carries, xs, (real, *_), (context, *_), reverse = zip(*passes, strict=True)
    kernel: engine.KernelUse = "never" if name != "fused" else "always" if asked == "fused" else "if faster"
    return engine.scan(steps, carries, xs, real, context, reverse, kernel)


def _alone(only: _Pass, name: str, asked: str | None) -> tuple[Any, Any]:
    if name == "scan":
        return reference.scan(*only)
    carry, ys = _as_tracks([only], name, asked)
    return _each_track(carry, 1, axis=1)[0], _each_track(ys, 1, axis=2)[0]


def first_carry(direction: Direction, xs: Any, real: Array | None, layout: Layout, reverse: bool) -> Any:
    """`[rows, ...]`: the user's carry, or else the cell's own for each row's first real input."""
    if direction.start is None:
        carry = layout.to_rows(direction.carry)
    else:
        flags = jnp.ones((layout.rows, layout.steps), bool) if real is None else real
        first, flags = _varying_like(direction.start, (reference.first_flagged(flags, xs, reverse), flags))
        carry = reference.initial_carry(direction.start, first, None if real is None else flags.any(1))
    return jax.tree.map(lambda a, aval: cast(a, aval.dtype), carry, direction.carry_types)


def _varying_like(closure: engine.Closure, tree: Any) -> Any:
    """Under `shard_map`, marks arrays as varying over the mesh axes that `closure` was traced with."""
    axes = internals.varying_axes(var.aval for var in closure.code.jaxpr.invars)
    return jax.tree.map(lambda a: internals.vary(a, axes), tree)


def _each_track(tree: Any, tracks: int, axis: int) -> list[Any]:
    take = functools.partial(jax.lax.index_in_dim, axis=axis, keepdims=False)
    return [jax.tree.map(functools.partial(take, index=index), tree) for index in range(tracks)]


def join(*ys: Array) -> Array:
    """Concatenates `[rows, time, *features]` along the last feature axis. Scalars get one."""
    return jnp.concatenate([y if y.ndim > 2 else y[..., None] for y in ys], -1)


def _join_tracks(ys: Array) -> Array:
    """`join` for `[rows, time, tracks, *features]`. With one feature axis it moves no data."""
    return ys if ys.ndim == 3 else jax.lax.collapse(jnp.moveaxis(ys, 2, -2), ys.ndim - 2)
