"""Cuts a finalized loop along an independent axis, such as its heads, and runs the parts as tracks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Equation, Literal, Var
from seqjax.engine.loop import batching
from seqjax.engine.loop.axes import AxisClass, independent_class
from seqjax.engine.loop.batching import Mapped
from seqjax.engine.loop.contract import Loop, Replay, Run
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, regroup
from seqjax.engine.loop.work import operations
from seqjax.engine.tracing import jaxprs

SHAPE_PARAMETERS = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Heads:
    """The independent axis of a loop's step and of its replay.

    Attributes:
        repeated: the share of the work that has no such axis, which every part would do again.
    """

    steps: tuple[Step, ...]
    axis_class: AxisClass
    repeated: float


@internals.cache
def find_heads(step: Step, replay: Step | None, pointwise: frozenset[str]) -> Heads | None:
    """The class of the first axis of the largest carry, if that is independent."""
    steps = (step,) if replay is None else (step, replay)
    largest = max(step.inputs.carry, key=lambda var: jaxprs.avals([var])[0].size, default=None)
    long_axes = [i for i, size in enumerate(jaxprs.avals([largest])[0].shape) if size > 1] if largest else []
    if not long_axes:
        return None
    same = [pair for each in steps for pair in zip(each.inputs.carry, each.outputs.carry, strict=True)]
    same += zip(step.inputs.xs, replay.outputs.ys if replay else [], strict=False)
    found = independent_class(flat(each.eqns for each in steps), (largest, long_axes[0]), same, pointwise)
    if found is None or not found.sums.isdisjoint(jaxprs.variables(atom for _, atom in same)):
        return None
    eqns = flat(each.eqns for each in steps)
    repeated = [
        eqn for eqn in eqns if found.axes.keys().isdisjoint(jaxprs.variables([*eqn.invars, *eqn.outvars]))
    ]
    return Heads(steps, found, sum(map(operations, repeated)) / max(sum(map(operations, eqns)), 1))


def run_as_tracks(
    run: Run, heads: Heads, parts: int, loop: Loop, mask: Array, operands: Inputs[Array]
) -> Outputs[Array]:
    """Implements `loop` by one with `parts` times the tracks, each on its share of the axis."""
    axes, sums, _ = heads.axis_class

    def cut(a: Array, var: Any) -> Mapped:
        if var not in axes:
            return Mapped(a, None)
        axis = a.ndim - var.aval.ndim + axes[var]
        return Mapped(a.reshape(*a.shape[:axis], parts, -1, *a.shape[axis + 1 :]), axis)

    def whole(result: Mapped, atom: Atom) -> Array:
        a, by_part = result
        assert by_part is not None
        if not isinstance(atom, Literal) and atom in axes:
            axis = a.ndim - 1 - atom.aval.ndim + axes[atom]
            return jax.lax.collapse(jnp.moveaxis(a, by_part, axis), axis, axis + 2)
        if not isinstance(atom, Literal) and atom in sums:
            return batching.sum_over(a, by_part)
        return jax.lax.index_in_dim(a, 0, by_part, keepdims=False)

    step, replay = one_part(heads, parts)
    smaller = dataclasses.replace(
        loop, step=step, replay=None if replay is None else Replay(replay, opposite=True)
    )
    mapped = regroup(map(cut, flat(operands), flat(loop.inputs)), operands)
    results = batching.as_more_tracks(run, smaller, Mapped(mask, None), mapped, parts)
    return regroup(map(whole, flat(results), flat(loop.step.outputs)), results)


@internals.cache
def one_part(heads: Heads, parts: int) -> tuple[Step, Step | None]:
    """The step and its replay, with the axis divided by `parts`."""
    axis_of: dict[Any, int] = heads.axis_class.axes

    def divided(shape: Sequence[int], var: Var) -> tuple[int, ...]:
        return tuple(size // parts if axis == axis_of[var] else size for axis, size in enumerate(shape))

    smaller = {var: Var(var.aval.update(shape=divided(var.aval.shape, var))) for var in axis_of}

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else smaller.get(atom, atom) for atom in atoms]

    def shrunk(eqn: Equation) -> Equation:
        params, name, out = eqn.params, SHAPE_PARAMETERS.get(eqn.primitive.name), eqn.outvars[0]
        if name and out in axis_of:
            params = params | {name: divided(params[name], out)}
        return eqn.replace(invars=renamed(eqn.invars), outvars=renamed(eqn.outvars), params=params)

    step, *replay = (
        Step(
            [*map(shrunk, each.eqns)],
            Inputs(*map(renamed, each.inputs)),
            Outputs(*map(renamed, each.outputs)),
            {},
        )
        for each in heads.steps
    )
    return step, replay[0] if replay else None
