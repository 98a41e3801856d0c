"""The route from a traced step to the primitive: normalise, partition, choose a back end, and bind."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals, outside, primitive
from seqjax.engine.backends import choice
from seqjax.engine.backends.choice import Choice
from seqjax.engine.internals import Equation
from seqjax.engine.ir import equations
from seqjax.engine.loop import complex_pairs, fission
from seqjax.engine.loop.batching import TRACK_AXES
from seqjax.engine.loop.contract import KernelUse, Loop
from seqjax.engine.loop.finalize import CUSTOM_CALLS
from seqjax.engine.loop.normalise import normalise
from seqjax.engine.loop.partition import Invariant, Partition, hoist, is_large_lookup, partition, spelled_out
from seqjax.engine.loop.refusals import Unsupported, describe, refusal
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, types_of
from seqjax.engine.tracing import custom_rules, jaxprs
from seqjax.engine.tracing.closure import Closure, Code, PyTree

MOST_WEIGHTS_TO_COPY = 1_000_000  # on a CPU, one direction with more than this keeps the cores busy alone


class Staged(NamedTuple):
    """A step at each stage of the route.

    Attributes:
        traced: the closure's equations, with their variables in groups.
        invariant: from its shared operands to those of `normalised`.
        normalised: the rest, as a straight line.
        real: that with its complex values split.
        loops: the steps that the loop of the `parts` runs as, one loop after another. Mostly there is one.
    """

    traced: Step
    invariant: Invariant
    normalised: Step
    real: Step
    parts: Partition
    loops: Sequence[Step]


class Leaves(NamedTuple):
    """How many arrays the carry and the context have, among the arguments `(carry, x, context)`.

    `totals` is the number of last results that are summed over all rows and steps.
    """

    carry: int
    context: int
    totals: int


def count_leaves(carry: PyTree, context: PyTree, totals: int = 0) -> Leaves:
    return Leaves(len(jax.tree.leaves(carry)), len(jax.tree.leaves(context)), totals)


def stage(code: Code, leaves: Leaves, platform: str | None) -> Staged:
    """Takes a step as far as the primitive. `platform` is that of the kernel, if one may run."""
    jaxpr, first_context = code.jaxpr, len(code.jaxpr.invars) - leaves.context
    arguments, results = jaxpr.invars, jaxpr.outvars
    inputs = Inputs(
        jaxpr.constvars,
        arguments[first_context:],
        arguments[: leaves.carry],
        arguments[leaves.carry : first_context],
    )
    first_total = len(results) - leaves.totals
    outputs = Outputs(results[: leaves.carry], results[leaves.carry : first_total], results[first_total:])
    traced = Step(jaxpr.eqns, inputs, outputs, {})
    straight = normalise(traced)
    kept = spelled_out(straight, of_literals_only=True)
    invariant, normalised = hoist(
        straight, lambda eqn: eqn.outvars[0] in kept or custom_rules.has_nonlinear_vjp(eqn)
    )
    real = complex_pairs.in_pairs(normalised)
    kernel = choice.KERNELS.get(platform or "")

    def serves(eqn: Equation) -> bool:
        is_served = kernel is None or kernel.serves(eqn)
        return is_served and not _is_control_flow(eqn) and not is_large_lookup(real, eqn)

    holds = equations.holds if kernel else lambda aval: True
    parts = partition(real, serves, holds)
    loops = fission.split(parts.loop, equations.POINTWISE) if platform == "cpu" else [parts.loop]
    return Staged(traced, invariant, normalised, real, parts, loops)


_cached_stage = internals.cache(stage)


def _is_control_flow(eqn: Equation) -> bool:
    return (
        eqn.primitive.name not in CUSTOM_CALLS
        and any(internals.jaxprs_in_params(eqn.params))
        and not eqn.primitive.name.startswith("scatter")
    )


def kernel_use(implementation: str | None) -> KernelUse:
    return "if faster" if implementation is None else "always" if implementation == "fused" else "never"


def kernel_for(chosen: Choice, implementation: str | None) -> KernelUse:
    """What `scan` is given, after `choose` was given this `implementation`."""
    return kernel_use(implementation) if chosen.implementation == "fused" else "never"


def _platform(kernel: KernelUse) -> str | None:
    return None if kernel == "never" else choice.default_platform()


def loops_of(
    staged: Staged, kernel: KernelUse, reverse: tuple[bool, ...] = (False,), ragged: bool = False
) -> list[Loop]:
    return [
        Loop(step, reverse, ragged, kernel, may_replay=_platform(kernel) == "cpu") for step in staged.loops
    ]


def has_ordinary_arrays(tree: PyTree) -> bool:
    """Whether no array is empty or of symbolic shape. Those are left to `lax.scan`."""
    return all(isinstance(n, int) and n for a in jax.tree.leaves(tree) for n in jax.typeof(a).shape)


def _check(staged: Staged) -> None:
    """Raises `Unsupported` for what no back end may be given."""
    step = staged.real
    if not all(aval.size for aval in jaxprs.avals(flat(step.outputs))):
        raise Unsupported("the carry or an output is empty")
    if len({internals.varying_axes([aval]) for aval in jaxprs.avals(flat(step.inputs))}) > 1:
        raise Unsupported("a value that the step closes over varies over other mesh axes than its inputs")
    for eqn in step.eqns:
        if step.is_shared(eqn.outvars[0]) and eqn.primitive.name == custom_rules.CUSTOM_VJP:
            raise refusal(eqn, "a `custom_vjp` of the weights alone must see the summed gradient of all rows")
        if custom_rules.has_effects_in_vjp(eqn):
            raise Unsupported("the backward rule of a `custom_vjp` has side effects")
        if jaxprs.reads_an_rbg_key(eqn):
            raise Unsupported("what an `rbg` key draws depends on how its rows are batched")
    for eqn in filter(_is_control_flow, staged.parts.loop.eqns):
        raise refusal(eqn, f"the recurrence holds {describe(eqn)}")


def decide(staged: Staged, shape: tuple[int, int], kernel: KernelUse) -> Choice:
    try:
        _check(staged)
    except Unsupported as why:
        return Choice("scan", str(why))
    choices = [choice.choose(loop, *shape, choice.default_platform()) for loop in loops_of(staged, kernel)]
    return next((each for each in choices if each.implementation != "fused"), choices[0])


def choose(
    step: Closure,
    carry: PyTree,
    xs: PyTree,
    context: PyTree,
    shape: tuple[int, int],
    name: str | None,
    totals: int = 0,
) -> Choice:
    """How to run a step on `shape`, (rows, steps), given the `name` of the implementation asked for."""
    if name == "scan":
        return Choice("scan", "as requested")
    if not has_ordinary_arrays((step, xs, context)):
        return Choice("scan", "an operand is empty or has a symbolic shape")
    if step.code.jaxpr.effects:
        return Choice("scan", "the step has side effects or collectives")
    kernel = kernel_use(name)
    question = step.code, count_leaves(carry, context, totals), _platform(kernel)
    staged = _cached_stage(*question)
    found = decide(staged, shape, kernel)
    if found.implementation != "fused" and staged.traced.eqns is not step.code.jaxpr.eqns:
        return decide(
            stage(*question), shape, kernel
        )  # the cached step is equal, but from other lines of source
    return found


def can_share_a_loop(steps: Sequence[Closure]) -> bool:
    """Whether closures should run as tracks of one loop, which takes one code and a copy of their weights."""
    weights = sum(jax.typeof(a).size for a in steps[0].consts)
    copy_pays = weights <= MOST_WEIGHTS_TO_COPY or choice.default_platform() != "cpu"
    return copy_pays and len({closure.code for closure in steps}) == 1


def scan(
    steps: Sequence[Closure],
    carries: Sequence[PyTree],
    xs: Sequence[PyTree],
    mask: Array | None,
    context: PyTree,
    reverse: tuple[bool, ...],
    kernel: KernelUse,
    time_major: bool = False,
    totals: int = 0,
) -> tuple[PyTree, ...]:
    """Runs closures of one code side by side, each as a track with its own carry, inputs and direction.

    Operands are pytrees of `[rows, time, ...]` or `[rows, ...]`. Returns the final carries as
    `[rows, tracks, ...]` and the outputs as `[rows, time, tracks, ...]`. The last `totals` results are summed
    over all rows and steps, to `[tracks, ...]`. `time_major` is as in `Loop`.
    """
    staged = _cached_stage(steps[0].code, count_leaves(carries[0], context, totals), _platform(kernel))
    first = jax.tree.leaves(xs[0])[0]
    real = jnp.ones(first.shape[:2], bool) if mask is None else mask
    real = internals.vary(real, internals.varying_axes([jax.typeof(first)]))
    tracks = []
    for closure, carry, inputs, backward in zip(steps, carries, xs, reverse, strict=True):
        operands = Inputs(staged.invariant(closure.consts), *map(jax.tree.leaves, (context, carry, inputs)))
        split = Inputs(*map(complex_pairs.split, operands))
        tracks.append(outside.Track(staged.real, staged.parts, split, mask, real, backward))

    loops = loops_of(staged, kernel, reverse, mask is not None)
    loops = [dataclasses.replace(loop, time_major=time_major) for loop in loops]
    by_track = zip(*(track.operands_of_loop() for track in tracks), strict=True)
    operands = Inputs(*map(_side_by_side, Inputs._fields, by_track))
    results = fission.run_in_turn(primitive.run, staged.parts.loop, loops, real[..., None], operands)
    outputs = outside.finish(tracks, results)
    joined = map(complex_pairs.join, outputs, types_of(staged.normalised.outputs))
    return steps[0].code.out_tree.unflatten(flat(joined))


def _side_by_side(group: str, by_track: Sequence[Sequence[Array]]) -> list[Array]:
    """Stacks each of a group's operands along the axis of tracks. Inputs that all share are kept once."""

    def stacked(arrays: Sequence[Array]) -> Array:
        is_common = group == "xs" and all(a is arrays[0] for a in arrays)
        return jnp.stack(arrays[:1] if is_common else arrays, TRACK_AXES[group])

    return [stacked(arrays) for arrays in zip(*by_track, strict=True)]
