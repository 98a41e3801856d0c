"""Divides the body of a scan into the loop that the engine runs on rows, and the work around that loop.

invariant, clocks    once
counters, before     on the whole batch, as `engine.outside` runs them: keys, noise, `xs[i]`
loop                 the engine
after                on the whole batch: whatever mixes the rows of the outputs
sinks                a small `lax.scan`, for the writes to output arrays
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax import engine
from seqjax.engine import Choice, Code, internals, jaxprs
from seqjax.engine.internals import Atom, Aval, Equation, Var
from seqjax.engine.ir import equations
from seqjax.engine.loop import work
from seqjax.engine.loop.axes import AxisClass
from seqjax.engine.loop.complex_pairs import is_complex
from seqjax.engine.loop.normalise import normalise
from seqjax.engine.loop.partition import (
    Invariant,
    Partition,
    Phase,
    by_phase,
    hoist,
    is_large_lookup,
    partition,
    spelled_out,
)
from seqjax.engine.loop.refusals import Unsupported, refusal
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.tracing.custom_rules import has_nonlinear_vjp
from seqjax.fusion import carries
from seqjax.fusion.carries import Sink
from seqjax.fusion.row_step import RowStep
from seqjax.fusion.rows import Level, find_rows, levels_of

FEWEST_STEPS = 4  # fewer do not repay the call of a kernel
LARGEST_SUM_BY_ROW = 64  # elements of a sum over the rows whose terms may leave the loop row by row
MOST_STACKED = 16  # times the bytes of a step's own state, xs and ys, in what is held for all steps at once
SMALL_BYTES = 2**24  # in all steps, which are never too many to hold


class Target(NamedTuple):
    platform: str
    implementation: str | None


class Scan(NamedTuple):
    """The arguments of `code` are so many constants, then so many arrays of the carry, then the xs."""

    code: Code
    consts: int
    carry: int
    length: int
    reverse: bool

    @property
    def inputs(self) -> Inputs[Var]:
        jaxpr = self.code.jaxpr
        consts, rest = jaxpr.invars[: self.consts], jaxpr.invars[self.consts :]
        return Inputs([*jaxpr.constvars, *consts], [], rest[: self.carry], rest[self.carry :])

    @property
    def outputs(self) -> Outputs[Atom]:
        results = self.code.jaxpr.outvars
        return Outputs(results[: self.carry], results[self.carry :], [])


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Attributes:

    whole: the body as a straight line. Its shared operands are the results of `invariant`.
    clocks: what each gains in a step.
    sums: finishes the sinks that the engine sums. Its xs are the totals of `core`.
    deferred: the step of the sinks that run last. Its xs are the last ys of `core`.
    core: what is left of the body, and `parts` the same in parts.
    levels: how `parts.loop` divides into copies of `row`.
    """

    scan: Scan
    invariant: Invariant
    whole: Step
    clocks: dict[Var, Atom]
    sums: Step
    deferred: Step
    core: Step
    parts: Partition
    levels: Sequence[Level]
    row: RowStep
    choice: Choice
    kernel: engine.KernelUse

    @property
    def rows(self) -> int:
        return _row_count(self.levels)


@internals.cache
def plan(scan: Scan, target: Target, _axes: object) -> Plan | str:
    """The plan, or why the scan is to stay as it is."""
    try:
        return _plan(scan, target)
    except Unsupported as why:
        return str(why)


def _plan(scan: Scan, target: Target) -> Plan:
    _check_operands(scan, target)
    straight = carries.without_promotions(normalise(_step_of(scan)))
    _check_equations(straight)
    kept = spelled_out(straight, of_literals_only=False)
    invariant, whole = hoist(straight, stays=lambda eqn: eqn.outvars[0] in kept)
    clocks = carries.find_clocks(whole)
    step = carries.without(whole, clocks)
    sinks = carries.find_sinks(step)

    state = carries.without(step, [sink.var for sink in sinks], flat(sink.operands for sink in sinks))
    if not any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in jaxprs.avals(state.inputs.carry)):
        raise Unsupported("it carries no floating state from step to step")
    found = find_rows(state, lambda axis_class: _is_independent(state, axis_class))
    classes = [rows.axis_class for rows in found]
    summed, deferred = _sort_sinks(state, sinks, classes)
    last = carries.step_of_sinks(step, deferred)
    sums = carries.step_of_sums(step, summed, lambda var: not classes or var in classes[-1].sums)
    core = carries.without(step, [sink.var for sink in [*summed, *deferred]], last.inputs.xs, sums.inputs.xs)
    parts = partition(core, _server(core, classes), _holds)
    _check_stacked(scan, state, core, parts)

    levels, step_of_row = levels_of(parts.loop, found)
    _check_shared_rules(levels)
    row = RowStep(step_of_row, [var in levels[-1].axis_class.axes for var in levels[-1].step.inputs.shared])
    choice = row.choose((_row_count(levels), scan.length), target.implementation)
    if choice.implementation == "scan":
        raise Unsupported(choice.reason)
    kernel = engine.kernel_for(choice, target.implementation)
    return Plan(scan, invariant, whole, clocks, sums, last, core, parts, levels, row, choice, kernel)


def _row_count(levels: Sequence[Level]) -> int:
    return math.prod(level.axis_class.divisor for level in levels)


def _step_of(scan: Scan) -> Step:
    """Less its empty results, which need no computing. A carry of those is as good as shared."""
    inputs, outputs = scan.inputs, scan.outputs
    empty = [var for var in inputs.carry if not _size(var)]
    inputs = inputs._replace(shared=[*inputs.shared, *empty], carry=[*filter(_size, inputs.carry)])
    return Step(scan.code.jaxpr.eqns, inputs, Outputs(*([*filter(_size, group)] for group in outputs)), {})


def _size(atom: Atom) -> int:
    return atom.aval.size


def _check_operands(scan: Scan, target: Target) -> None:
    jaxpr = scan.code.jaxpr
    types = jaxprs.avals([*jaxpr.invars, *jaxpr.outvars])
    if target.implementation == "scan":
        raise Unsupported("as requested")
    if not all(isinstance(aval, jax.core.ShapedArray) for aval in types):
        raise Unsupported("an operand is not an array")
    if not all(isinstance(n, int) for n in [scan.length, *flat(aval.shape for aval in types)]):
        raise Unsupported("an operand has a symbolic shape")
    if scan.length < FEWEST_STEPS:
        raise Unsupported("so few steps do not repay the call of a kernel")
    for mesh in [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in types)]:
        left_to_xla = [*mesh.explicit_axes, *(mesh.auto_axes if target.platform == "cpu" else ())]
        if any(mesh.shape[axis] > 1 for axis in left_to_xla):
            raise Unsupported("XLA cannot divide a kernel among devices. Put the scan in a `shard_map`")


def _check_equations(step: Step) -> None:
    for eqn in step.eqns:
        if eqn.primitive.name == "rng_bit_generator" or any(
            "rbg" in str(a.dtype) for a in jaxprs.avals(eqn.invars)
        ):
            raise Unsupported("what an `rbg` key draws depends on how its steps are batched")
        if eqn.primitive.name in ("scan", "while"):
            raise refusal(eqn, "its body holds a long loop")
        if step.is_shared(eqn.outvars[0]) and has_nonlinear_vjp(eqn):
            raise refusal(eqn, "a `custom_vjp` of the weights alone must see each step's gradient")


def _check_shared_rules(levels: Sequence[Level]) -> None:
    for step, axis_class in levels:
        for eqn in step.eqns:
            is_repeated = axis_class.divisor > 1 and axis_class.axes.keys().isdisjoint(eqn.outvars)
            if is_repeated and has_nonlinear_vjp(eqn):
                raise refusal(eqn, "a `custom_vjp` must see the summed gradient of all rows")


def _holds(aval: Aval) -> bool:
    return equations.holds(aval) or is_complex(aval)


def _server(step: Step, classes: Sequence[AxisClass]) -> Callable[[Equation], bool]:
    """Tells which equations may stay in the loop. The others leave it, unless they are in the recurrence."""
    mixed = jaxprs.made_by(flat(each.mixers for each in classes))
    leaving = jaxprs.made_by(jaxprs.needed(step.eqns, step.outputs.ys)[0])
    sums = set().union(*(each.sums for each in classes))
    by_row = sums.union(*(each.axes for each in classes))

    def serves(eqn: Equation) -> bool:
        out, types = eqn.outvars[0], jaxprs.avals([*eqn.invars, *eqn.outvars])
        is_large_sum = out in sums and out in leaving and jaxprs.avals([out])[0].size > LARGEST_SUM_BY_ROW
        is_repeated = bool(classes) and out not in by_row and work.is_heavy(eqn)
        if out in mixed or is_large_sum or is_repeated or is_large_lookup(step, eqn):
            return False
        return any(map(is_complex, types)) or equations.obstacle(eqn) is None

    return serves


def _is_independent(step: Step, axis_class: AxisClass) -> bool:
    """Whether all that mixes the class can leave the loop."""
    loop = partition(step, _server(step, [axis_class]), _holds).loop
    is_mixed = not jaxprs.made_by(loop.eqns).isdisjoint(jaxprs.made_by(axis_class.mixers))
    has_state = not axis_class.axes.keys().isdisjoint(loop.inputs.carry)
    return has_state and not is_mixed and axis_class.sums.isdisjoint(jaxprs.variables(loop.outputs.carry))


def _sort_sinks(
    state: Step, sinks: Sequence[Sink], classes: Sequence[AxisClass]
) -> tuple[list[Sink], list[Sink]]:
    """Those that the engine sums, and those that run last. The others stay in the carry."""
    own_ys = state.outputs.ys[: len(state.outputs.ys) - sum(len(sink.operands) for sink in sinks)]
    serves = _server(dataclasses.replace(state, outputs=state.outputs._replace(ys=own_ys)), classes)
    late = jaxprs.dependents(
        state.eqns, jaxprs.made_by(e for e in by_phase(state)[Phase.AFTER] if not serves(e))
    )
    summed, deferred = [], []
    for sink in sinks:
        operands = jaxprs.variables(sink.operands)
        is_total = (
            sink.is_sum and len(operands) == len(sink.operands) and not any(map(state.is_shared, operands))
        )
        if sink.is_written or not late.isdisjoint(operands):
            deferred.append(sink)
        elif is_total and (not classes or classes[-1].sums.issuperset(operands)):
            summed.append(sink)
        elif any(not each.sums.isdisjoint(operands) for each in classes):
            deferred.append(sink)
    return summed, deferred


def _check_stacked(scan: Scan, state: Step, core: Step, parts: Partition) -> None:
    """What leaves the loop is computed for all steps at once, where the scan held one step's."""
    own = [*state.inputs.carry, *state.inputs.xs, *jaxprs.variables(scan.outputs.ys)]
    outside = [
        var for var in jaxprs.made_by([*parts.before.eqns, *parts.after.eqns]) if not core.is_shared(var)
    ]
    largest = max(
        (work.byte_count([var]) for var in [*outside, *jaxprs.variables(core.outputs.ys)]), default=0
    )
    if largest > MOST_STACKED * work.byte_count(own) and largest * scan.length > SMALL_BYTES:
        raise Unsupported(
            f"work that the engine cannot do in the loop would hold {largest:,} bytes for each step"
        )
