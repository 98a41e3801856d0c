"""Cuts a finalized loop along an independent axis, such as its heads, and runs the parts as tracks."""

import dataclasses
from collections.abc import Container, Mapping

from jax import Array

from seqjax.engine import internals
from seqjax.engine.loop import batching, division
from seqjax.engine.loop.axes import AxisClass, Classes
from seqjax.engine.loop.batching import Mapped
from seqjax.engine.loop.contract import Loop, Replay, Run
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, regroup
from seqjax.engine.loop.work import operations
from seqjax.engine.tracing import jaxprs


@dataclasses.dataclass(frozen=True, eq=False)
class Heads:
    """The independent axis of a loop's step and of its replay.

    Attributes:
        repeated: the share of the work that has no such axis, which every part would do again.
    """

    steps: tuple[Step, ...]
    axis_class: AxisClass
    repeated: float


def state_size(step: Step) -> int:
    """The elements of the largest carry."""
    return max((aval.size for aval in jaxprs.avals(step.inputs.carry)), default=0)


def class_of_state(step: Step, replay: Step | None, pointwise: Container[str]) -> AxisClass | None:
    """The class of the first axis of the largest carry, unless a carry is a sum over it."""
    steps = (step,) if replay is None else (step, replay)
    largest = max(step.inputs.carry, key=lambda var: jaxprs.avals([var])[0].size, default=None)
    long_axes = [i for i, size in enumerate(jaxprs.avals([largest])[0].shape) if size > 1] if largest else []
    if not long_axes:
        return None
    same = [pair for each in steps for pair in zip(each.inputs.carry, each.outputs.carry, strict=True)]
    same += zip(step.inputs.xs, replay.outputs.ys if replay else [], strict=False)
    found = Classes(flat(each.eqns for each in steps), same, pointwise).of((largest, long_axes[0]))
    return found if found and found.sums.isdisjoint(jaxprs.variables(atom for _, atom in same)) else None


@internals.cache
def find_heads(step: Step, replay: Step | None, pointwise: frozenset[str]) -> Heads | None:
    """The class of the state, if that is independent."""
    found = class_of_state(step, replay, pointwise)
    if found is None or found.mixers:
        return None
    steps = (step,) if replay is None else (step, replay)
    eqns = flat(each.eqns for each in steps)
    repeated = [
        eqn for eqn in eqns if found.axes.keys().isdisjoint(jaxprs.variables([*eqn.invars, *eqn.outvars]))
    ]
    return Heads(steps, found, sum(map(operations, repeated)) / max(sum(map(operations, eqns)), 1))


def run_as_tracks(
    run: Run,
    heads: Heads,
    parts: int,
    loop: Loop,
    mask: Array,
    operands: Inputs[Array],
    track_axes: Mapping[str, int] = batching.TRACK_AXES,
) -> Outputs[Array]:
    """Implements `loop` by one with `parts` times the tracks, each on its share of the axis."""
    step, replay = one_part(heads, parts)
    smaller = dataclasses.replace(
        loop, step=step, replay=None if replay is None else Replay(replay, opposite=True)
    )
    given = zip(flat(operands), flat(loop.inputs), strict=True)
    mapped = regroup((division.cut(a, var, heads.axis_class, parts) for a, var in given), operands)
    results = batching.as_more_tracks(run, smaller, Mapped(mask, None), mapped, parts, track_axes)
    found = zip(flat(results), flat(loop.step.outputs), strict=True)
    return regroup((division.join(result, atom, heads.axis_class) for result, atom in found), results)


@internals.cache
def one_part(heads: Heads, parts: int) -> tuple[Step, Step | None]:
    """The step and its replay, with the axis divided by `parts`."""
    step, *replay = map(division.Division(heads.axis_class.axes, parts, pointwise=()), heads.steps)
    return step, replay[0] if replay else None
