"""Readies a loop for a back end, once no more derivatives will be taken."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Equation
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.normalise import normalise, traced_rule
from seqjax.engine.loop.partition import Invariant, hoist, spelled_out
from seqjax.engine.loop.step import Inputs, Step, joined
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.custom_rules import CUSTOM_JVP, CUSTOM_VJP

LINEAR_SOLVE = "custom_linear_solve"
CUSTOM_CALLS = (CUSTOM_JVP, CUSTOM_VJP, LINEAR_SOLVE)


class Final(NamedTuple):
    invariant: Invariant
    step: Step

    def operands(self, given: Inputs[Array], tracks: int) -> Inputs[Array]:
        """Those of `step`, from those of the step that it was made from."""
        return given._replace(shared=jax.vmap(self.invariant, axis_size=tracks)(given.shared))


def body_of_custom_call(eqn: Equation, _: Sequence[Equation] = ()) -> Any:
    """What a function with a derivative of its own computes."""
    if eqn.primitive.name == LINEAR_SOLVE:
        return traced_rule(_solve, eqn)
    return internals.called_jaxpr(eqn) if eqn.primitive.name in (CUSTOM_JVP, CUSTOM_VJP, "jit") else None


def _solve(eqn: Equation, *args: Array) -> list[Array]:
    counts = eqn.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    own, right_hand_sides = args[first : first + counts.solve], args[sum(counts) :]
    return jaxprs.call_closed(eqn.params["jaxprs"].solve, [*own, *right_hand_sides])


@internals.cache
def finalize(step: Step) -> Final:
    """The step with no calls or invariant work left in it."""
    step = normalise(step)
    while any(eqn.primitive.name in CUSTOM_CALLS for eqn in step.eqns):
        step = normalise(step.inlined(body_of_custom_call))
    kept = spelled_out(step, of_literals_only=False)
    return Final(*hoist(step, stays=lambda eqn: eqn.outvars[0] in kept))


def finalized(loop: Loop) -> Loop:
    replay = loop.replay and loop.replay._replace(step=finalize(loop.replay.step).step)
    return dataclasses.replace(loop, step=finalize(loop.step).step, replay=replay)


def final_operands(loop: Loop, operands: Inputs[Array]) -> Inputs[Array]:
    """The operands of `finalized(loop)`."""
    own, replayed = loop.own_and_replayed(operands)
    own = finalize(loop.step).operands(own, loop.tracks)
    return (
        own
        if loop.replay is None
        else joined(own, finalize(loop.replay.step).operands(replayed, loop.tracks))
    )
