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
from seqjax.sequence import reference
from seqjax.sequence.layout import Layout
from seqjax.sequence.tracing import Direction, cast, trace_direction

IMPLEMENTATIONS = ("scan", "xla", "fused")


class Options(NamedTuple):
    reverse: tuple[bool, ...]  # for each direction
    implementation: str | None
    concatenate: bool = False  # whether to join the directions' outputs


def requested(implementation: str | None) -> str | None:
    """The implementation that the caller names, or else the environment."""
    source = "implementation"
    if implementation is None:
        source = "SEQJAX_IMPLEMENTATION"
        implementation = os.environ.get(source) or None
    if implementation is not None and implementation not in IMPLEMENTATIONS:
        raise ValueError(
            f"{source} must be one of {list(IMPLEMENTATIONS)}, or unset; got {implementation!r}."
        )
    return implementation


def choose(
    direction: Direction, xs: Any, context: Any, layout: Layout, implementation: str | None
) -> engine.Choice:
    shape = layout.rows, layout.steps
    return engine.choose(direction.step, direction.carry_types, xs, context, shape, implementation)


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


def _run(
    directions: Sequence[Direction], xs: Any, context: Any, layout: Layout, options: Options
) -> tuple[list[Any], Any]:
    names = [
        _implementation(direction, xs, context, layout, options.implementation) for direction in directions
    ]
    steps, reverse, indices = (
        [direction.step for direction in directions],
        options.reverse,
        range(len(directions)),
    )
    xs, context, real = layout.to_steps(xs), layout.to_rows(context), layout.real_steps()
    carries = [_first_carry(directions[i], xs, real, layout, reverse[i]) for i in indices]
    restarts = [None if layout.segment_ids is None else layout.restarts(flag) for flag in reverse]

    def operands(group: slice) -> tuple[Any, Any, Any, Any]:
        """For some directions that have one code: carries, inputs, the real steps and the context."""
        starts, x, flags, *rest = _varying_like(
            steps[group][0], (carries[group], xs, restarts[group], real, context)
        )
        return starts, [(x, restart) for restart in flags], *rest

    def through_engine(group: slice) -> tuple[Any, Any]:
        use_kernel, insists = names[group][0] == "fused", options.implementation == "fused"
        return engine.scan(steps[group], *operands(group), reverse[group], use_kernel, insists)

    def alone(i: int) -> tuple[Any, Any]:
        if names[i] == "scan":
            (carry,), (inputs,), is_real, row_context = operands(slice(i, i + 1))
            return reference.scan(steps[i], carry, inputs, is_real, row_context, reverse[i])
        carry, ys = through_engine(slice(i, i + 1))
        return _track(carry, 0, axis=1), _track(ys, 0, axis=2)

    if names[0] != "scan" and engine.can_share_a_loop(steps):
        carry, ys = through_engine(slice(None))
        finals = [_track(carry, i, axis=1) for i in indices]
        ys = (
            jax.tree.map(_join_tracks, ys)
            if options.concatenate
            else [_track(ys, i, axis=2) for i in indices]
        )
    else:
        finals, ys = map(list, zip(*map(alone, indices), strict=True))
        ys = jax.tree.map(_join, *ys) if options.concatenate else ys
    return layout.from_rows(finals), layout.from_steps(ys)


_run_compiled = jax.jit(_run, static_argnames="options")


def _implementation(direction: Direction, xs: Any, context: Any, layout: Layout, name: str | None) -> str:
    choice = choose(direction, xs, context, layout, name)
    if (
        name == "fused"
        and choice.implementation != name
        and engine.has_ordinary_arrays((direction.step, xs, context))
    ):
        raise ValueError(
            f"implementation='fused' cannot run this step: {choice.reason}. "
            "Leave `implementation` unset to run the fastest one that can."
        )
    return choice.implementation


def _first_carry(direction: Direction, xs: Any, real: Array | None, layout: Layout, reverse: bool) -> Any:
    if direction.start is None:
        carry = layout.to_rows(direction.carry)
    else:
        flags = jnp.ones((layout.rows, layout.steps), bool) if real is None else real
        carry = jax.vmap(direction.start)(
            _varying_like(direction.start, reference.first_flagged(flags, xs, reverse))
        )
    return jax.tree.map(lambda a, aval: cast(a, aval.dtype), carry, direction.carry_types)


def _varying_like(closure: engine.Closure, tree: Any) -> Any:
    """Under `shard_map`, marks arrays as varying over the mesh axes that `closure` was traced with."""
    axes = internals.varying_axes(var.aval for var in closure.code.jaxpr.invars)
    return jax.tree.map(lambda a: internals.vary(a, axes), tree)


def _track(tree: Any, index: int, axis: int) -> Any:
    return jax.tree.map(lambda a: jax.lax.index_in_dim(a, index, axis, keepdims=False), tree)


def _join(*ys: Array) -> Array:
    """Concatenates `[rows, time, *features]` along the last feature axis. Scalars get one."""
    return jnp.concatenate([y if y.ndim > 2 else y[..., None] for y in ys], -1)


def _join_tracks(ys: Array) -> Array:
    """`_join` for `[rows, time, tracks, *features]`. With one feature axis it moves no data."""
    return ys if ys.ndim == 3 else jax.lax.collapse(jnp.moveaxis(ys, 2, -2), ys.ndim - 2)
