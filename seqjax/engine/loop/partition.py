"""Divides a step by when its work can be done, and moves out of the loop what a back end cannot serve.

    invariant    reads only shared operands, so it runs once
    before       does not wait for the carry
    recurrent    waits for the carry, and the next carry waits for it
    after        waits for the carry, but only the outputs wait for it

`phases` draws these lines, for equations here and for a kernel's jobs alike.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from seqjax.engine.internals import Atom, Aval, Equation, Var
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.tracing import jaxprs

Work = TypeVar("Work")


class Phase(enum.IntEnum):
    BEFORE, RECURRENT, AFTER = range(3)


def phases(
    work: Sequence[Work],
    reads: Callable[[Work], Iterable[Hashable]],
    writes: Callable[[Work], Iterable[Hashable]],
    carried_in: Iterable[Hashable],
    carried_out: Iterable[Hashable],
) -> list[Phase]:
    """The phase of each piece of work. Each reads only what those before it write."""
    waiting, awaited = set(carried_in), set(carried_out)
    for item in work:
        if not waiting.isdisjoint(reads(item)):
            waiting.update(writes(item))
    for item in reversed(work):
        if not awaited.isdisjoint(writes(item)):
            awaited.update(reads(item))

    def phase_of(item: Work) -> Phase:
        if waiting.isdisjoint(writes(item)):
            return Phase.BEFORE
        return Phase.AFTER if awaited.isdisjoint(writes(item)) else Phase.RECURRENT

    return [phase_of(item) for item in work]


def by_phase(step: Step) -> dict[Phase, list[Equation]]:
    found = phases(
        step.eqns,
        reads=lambda eqn: jaxprs.variables(eqn.invars),
        writes=lambda eqn: eqn.outvars,
        carried_in=step.inputs.carry,
        carried_out=jaxprs.variables(step.outputs.carry),
    )
    return {
        phase: [eqn for eqn, its in zip(step.eqns, found, strict=True) if its == phase] for phase in Phase
    }


@dataclasses.dataclass(frozen=True, eq=False)
class Invariant:
    """The work on shared operands alone: a function from those of a step to those of its remainder."""

    eqns: Sequence[Equation]
    inputs: Sequence[Var]
    outputs: Sequence[Var]
    constants: dict[Var, Any]

    def __call__(self, shared: Sequence[Array]) -> list[Array]:
        known = self.constants | dict(zip(self.inputs, shared, strict=True))
        return jaxprs.evaluate(self.eqns, known, self.outputs)


def hoist(step: Step, stays: Callable[[Equation], bool] = lambda eqn: False) -> tuple[Invariant, Step]:
    """Takes out what is the same for all rows and steps, except the equations for which `stays` holds."""
    live, _ = jaxprs.needed(step.eqns, flat(step.outputs))
    prelude, shared, eqns = jaxprs.split_invariant(live, flat(step.inputs[1:]), flat(step.outputs), stays)
    rest = dataclasses.replace(step, eqns=eqns, inputs=step.inputs._replace(shared=shared), constants={})
    return Invariant(prelude, step.inputs.shared, shared, step.constants), rest


def spelled_out(step: Step, of_literals_only: bool) -> set[Var]:
    """Shared broadcasts and conversions of literals that no invariant work reads.

    They cost nothing in the step, whereas as operands they would take loads and hide their values.
    """
    free: set[Var] = set()
    literal: set[Var] = set()
    for eqn in step.eqns:
        name = eqn.primitive.name
        is_literal = literal.issuperset(jaxprs.variables(eqn.invars))
        is_broadcast = name == "broadcast_in_dim" and (is_literal or not of_literals_only)
        if is_broadcast or (name == "convert_element_type" and is_literal):
            free.update(eqn.outvars)
            literal.update(eqn.outvars if is_literal else [])
    for eqn in reversed(step.eqns):
        if step.is_shared(eqn.outvars[0]) and eqn.outvars[0] not in free:
            free.difference_update(jaxprs.variables(eqn.invars))
    return free


def is_large_lookup(step: Step, eqn: Equation) -> bool:
    """Whether it reads a small part of a shared array, whose gradient is whole for every row and step."""
    by_row = [atom for atom in [*eqn.invars, *eqn.outvars] if not step.is_shared(atom)]
    largest = max((aval.size for aval in jaxprs.avals(by_row)), default=math.inf)
    return eqn.primitive.name != "dot_general" and any(
        aval.size > largest for aval in jaxprs.avals(eqn.invars)
    )


class Partition(NamedTuple):
    """A step in four parts, which share its variables. All but `loop` run as ordinary JAX.

    Attributes:
        counters: the part of the carry that no floating state affects, such as a chain of keys. Its ys are
            that carry before each step.
        before: its ys are further xs of the later parts.
        loop: what the primitive runs.
        after: its ys are the step's other ys.
    """

    counters: Step
    before: Step
    loop: Step
    after: Step


def partition(step: Step, serves: Callable[[Equation], bool], holds: Callable[[Aval], bool]) -> Partition:
    """Leaves in the loop only equations that a back end `serves`, but for those of the recurrence itself.

    `holds` says which types its operands and results may have.
    """
    counters, step = _split_counters(step, serves, holds)
    groups = by_phase(step)
    unserved = jaxprs.made_by(eqn for eqn in step.eqns if not serves(eqn))

    early = jaxprs.made_by(jaxprs.needed(step.eqns, unserved & jaxprs.made_by(groups[Phase.BEFORE]))[0])
    late = jaxprs.dependents(step.eqns, unserved & jaxprs.made_by(groups[Phase.AFTER]))
    outside = early | late | {var for var in flat(step.inputs) if not holds(var.aval)}
    outer_ys = [y for y in jaxprs.variables(step.outputs.ys) if y in outside]
    inner_ys = [y for y in step.outputs.ys if outside.isdisjoint(jaxprs.variables([y]))]

    inside = jaxprs.made_by(step.eqns) - late | set(step.inputs.carry)
    after_eqns, read_after = jaxprs.needed(step.eqns, outer_ys, inside)
    handed_on = [var for var in read_after if var in inside and var not in early and var not in inner_ys]
    loop_outputs = step.outputs._replace(ys=[*inner_ys, *handed_on])
    loop_eqns, read_in_loop = jaxprs.needed(step.eqns, flat(loop_outputs), early)
    precomputed = [var for var in jaxprs.variables([*read_in_loop, *read_after]) if var in early]

    def part(eqns: Sequence[Equation], carry: Sequence[Var], xs: Sequence[Var], outputs: Outputs) -> Step:
        whole = dataclasses.replace(step, eqns=eqns)
        return whole.restricted(step.inputs._replace(carry=carry, xs=[*step.inputs.xs, *xs]), outputs)

    from_loop = [var for var in read_after if var in inside]
    return Partition(
        counters,
        part(step.eqns, [], [], Outputs([], precomputed, [])),
        part(loop_eqns, step.inputs.carry, precomputed, loop_outputs),
        part(after_eqns, [], from_loop, Outputs([], outer_ys, [])),
    )


def _split_counters(
    step: Step, serves: Callable[[Equation], bool], holds: Callable[[Aval], bool]
) -> tuple[Step, Step]:
    """The counters, and the rest, which reads them as xs. If all that they alone decide is served, none."""
    state = [var for var in step.inputs.carry if jnp.issubdtype(var.aval.dtype, jnp.inexact)]  # type: ignore[attr-defined]
    counting = unaffected_carry(step, state)
    affected = jaxprs.dependents(step.eqns, set(step.inputs.carry) - set(counting))
    waits = jaxprs.dependents(step.eqns, counting) - affected
    is_served = all(serves(eqn) for eqn in step.eqns if not waits.isdisjoint(eqn.outvars))
    return split_carry(step, [] if is_served and all(holds(var.aval) for var in counting) else counting)


def unaffected_carry(step: Step, seeds: Iterable[Var]) -> list[Var]:
    """The part of the carry that the `seeds` among it never reach."""
    updates, state = list(zip(step.inputs.carry, step.outputs.carry, strict=True)), set(seeds)
    while True:
        affected = jaxprs.dependents(step.eqns, state)
        reached = {var for var, new in updates if not affected.isdisjoint(jaxprs.variables([new]))}
        if reached <= state:
            return [var for var in step.inputs.carry if var not in state]
        state |= reached


def split_carry(step: Step, leading: Sequence[Var]) -> tuple[Step, Step]:
    """A step for an unaffected part of the carry, whose ys are that part, and the rest, which reads it."""
    updates: dict[Var, Atom] = dict(zip(step.inputs.carry, step.outputs.carry, strict=True))
    kept = [var for var in updates if var not in leading]
    first = step.restricted(
        step.inputs._replace(carry=leading), Outputs([updates[var] for var in leading], leading, [])
    )
    inputs = Inputs(step.inputs.shared, step.inputs.context, kept, [*step.inputs.xs, *leading])
    return first, step.restricted(inputs, step.outputs._replace(carry=[updates[var] for var in kept]))
