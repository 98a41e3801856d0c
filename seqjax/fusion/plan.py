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
from typing import Literal

import jax.numpy as jnp

from seqjax import engine
from seqjax.engine import Choice, internals, jaxprs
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
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Outputs, Step, flat
from seqjax.fusion import carries, checks
from seqjax.fusion.carries import Sink
from seqjax.fusion.records import Scan, Target
from seqjax.fusion.row_step import RowStep
from seqjax.fusion.rows import Level, Rows, find_rows, levels_of

LARGEST_SUM_BY_ROW = 64  # elements of a sum over the rows whose terms may leave the loop row by row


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
    except Exception as error:  # a scan that stays is always right
        return f"taking its body apart raised {error!r}"


def _plan(scan: Scan, target: Target) -> Plan:
    checks.operands(scan, target)
    checks.body(scan.code.jaxpr, target)
    straight = carries.without_promotions(normalise(_step_of(scan)))
    checks.straight_line(straight)
    kept = spelled_out(straight, of_literals_only=False)
    invariant, whole = hoist(straight, stays=lambda eqn: eqn.outvars[0] in kept)
    clocks = carries.find_clocks(whole)
    found, sums, deferred, core = _rows_and_sinks(carries.without(whole, clocks))
    checks.collectives(core)

    parts = partition(core, _server(core, [rows.axis_class for rows in found]), _holds)
    levels, step_of_row = levels_of(parts.loop, found)
    checks.repeated_rules(levels)
    checks.memory(scan, core, parts, levels, _row_count(levels))
    checks.work_outside(core, parts, target)

    row = RowStep(step_of_row, [var in levels[-1].axis_class.axes for var in levels[-1].step.inputs.shared])
    choice = row.choose((_row_count(levels), scan.length), target.implementation)
    if choice.implementation == "scan":
        raise Unsupported(choice.reason)
    kernel = engine.kernel_for(choice, target.implementation)
    return Plan(scan, invariant, whole, clocks, sums, deferred, core, parts, levels, row, choice, kernel)


def _rows_and_sinks(step: Step) -> tuple[list[Rows], Step, Step, Step]:
    """The rows, and the `sums`, the `deferred` and the `core` of a `Plan`. Sinks have no say in the rows."""
    sinks = carries.find_sinks(step)
    state = carries.without(step, [sink.var for sink in sinks], flat(sink.operands for sink in sinks))
    if not any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in jaxprs.avals(state.inputs.carry)):
        raise Unsupported("it carries no floating state from step to step")
    found = find_rows(state, lambda axis_class: _is_independent(state, axis_class))
    classes = [rows.axis_class for rows in found]

    serves = _server(step, classes)
    unserved = [eqn for eqn in by_phase(state)[Phase.AFTER] if not serves(eqn) and not eqn.effects]
    late = jaxprs.dependents(state.eqns, jaxprs.made_by(unserved))
    fates = [(sink, _fate(sink, step, classes, late)) for sink in sinks]
    sums = carries.step_of_sums(
        step,
        [sink for sink, fate in fates if fate == "total"],
        lambda var: not classes or var in classes[-1].sums,
    )
    deferred = carries.step_of_sinks(step, [sink for sink, fate in fates if fate == "deferred"])
    core = carries.without(
        step, [*sums.inputs.carry, *deferred.inputs.carry], deferred.inputs.xs, sums.inputs.xs
    )
    return found, sums, deferred, core


def _fate(
    sink: Sink, step: Step, classes: Sequence[AxisClass], late: set[Var]
) -> Literal["total", "deferred", "carried"]:
    """`late` are the values that are made after the loop."""
    operands = jaxprs.variables(sink.operands)
    if sink.is_written or not late.isdisjoint(operands):
        return "deferred"
    are_terms = sink.is_sum and len(operands) == len(sink.operands) and not any(map(step.is_shared, operands))
    if are_terms and (not classes or classes[-1].sums.issuperset(operands)):
        return "total"
    return "carried" if all(each.sums.isdisjoint(operands) for each in classes) else "deferred"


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
