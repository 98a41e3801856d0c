"""Splits a loop with a large state in three, so that the middle one has only the work on that state.

Beside such a state a block holds few steps, too few for a matrix product, and a replay would redo it.
A layer's projections also mix its heads, which would keep a whole row on one core.
"""

from collections.abc import Container, Sequence

from jax import Array

from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop.contract import Loop, Run
from seqjax.engine.loop.heads import class_of_state, state_size
from seqjax.engine.loop.partition import Partition, Phase, by_phase, partition, split_carry, unaffected_carry
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.loop.work import is_heavy
from seqjax.engine.tracing import jaxprs

LARGE_STATE = 8192  # elements
MANY_WEIGHTS = 200_000  # fewer stay in the cache, and cost less than arrays between the loops would


def split(step: Step, pointwise: Container[str]) -> list[Step]:
    """Steps to run one loop after another. They share the variables of `step`, and a later one's xs are ys.

    The step stays whole if its state or weights are small, or if more than the state would be handed on.
    """
    size = state_size(step)
    weights = sum(aval.size for aval in jaxprs.avals(step.inputs.shared))
    if size < LARGE_STATE or weights < MANY_WEIGHTS or step.outputs.totals:
        return [step]
    largest = [var for var in step.inputs.carry if jaxprs.avals([var])[0].size == size]
    leading, rest = split_carry(step, unaffected_carry(step, largest))
    moved = _projections(rest)
    moved |= _mixers(_without(rest, moved).loop, pointwise)
    counters, _, core, after = _without(rest, moved)
    if not moved or counters.inputs.carry or not repays_splitting(core):
        return [step]

    read_later = [var for var in after.inputs.xs if var not in jaxprs.variables(core.outputs.ys)]
    ys = [var for var in jaxprs.variables([*core.inputs.xs, *read_later]) if var not in step.inputs.xs]
    inputs = step.inputs._replace(carry=leading.inputs.carry)
    first = step.restricted(inputs, Outputs(leading.outputs.carry, ys, []))
    return [each for each in (first, core, after) if flat(each.outputs)]


def repays_splitting(core: Step) -> bool:
    return sum(aval.size for aval in jaxprs.avals([*core.inputs.xs, *core.outputs.ys])) < state_size(core)


def _without(step: Step, moved: set[Var]) -> Partition:
    return partition(step, lambda eqn: moved.isdisjoint(eqn.outvars), lambda aval: True)


def _projections(step: Step) -> set[Var]:
    products = (eqn for eqn in step.eqns if eqn.primitive.name == "dot_general" and is_heavy(eqn))
    with_weights = (eqn for eqn in products if any(map(step.is_shared, eqn.invars)))
    return jaxprs.made_by(with_weights) - _recurrent(step)


def _mixers(step: Step, pointwise: Container[str]) -> set[Var]:
    """The results of what mixes the heads, unless the recurrence itself does."""
    found = class_of_state(step, None, pointwise)
    mixed = jaxprs.made_by(found.mixers if found else [])
    return mixed if mixed.isdisjoint(_recurrent(step)) else set()


def _recurrent(step: Step) -> set[Var]:
    return jaxprs.made_by(by_phase(step)[Phase.RECURRENT])


def run_in_turn(
    run: Run, whole: Step, loops: Sequence[Loop], mask: Array, operands: Inputs[Array]
) -> Outputs[Array]:
    """The results of a loop over `whole`, from `loops` over the steps that it was split into."""
    if loops[0].step is whole:
        return run(loops[0], mask, operands) if flat(whole.outputs) else Outputs([], [], [])
    given = dict(zip(flat(whole.inputs), flat(operands), strict=True))
    ys: dict[int, Array] = {id(var): given[var] for var in whole.inputs.xs}  # literals have no hash
    finals: dict[Atom, Array] = {}
    for loop in loops:
        shared, context, carry = ([given[var] for var in group] for group in loop.inputs[:3])
        results = run(loop, mask, Inputs(shared, context, carry, [ys[id(var)] for var in loop.inputs.xs]))
        ys.update(zip(map(id, loop.step.outputs.ys), results.ys, strict=True))
        finals.update(zip(loop.inputs.carry, results.carry, strict=True))
    return Outputs([finals[var] for var in whole.inputs.carry], [ys[id(y)] for y in whole.outputs.ys], [])
