"""Moves a layer's projections out of a loop whose state is large.

Beside such a state a block holds few steps, too few for a matrix product, and a replay would redo it.
Projections also mix the heads, which would keep a whole row on one core.
"""

from collections.abc import Callable, Container

from seqjax.engine.internals import Aval, Equation, Var
from seqjax.engine.loop.heads import class_of_state, state_size
from seqjax.engine.loop.partition import Partition, Phase, by_phase, partition
from seqjax.engine.loop.step import Step
from seqjax.engine.loop.work import is_heavy
from seqjax.engine.tracing import jaxprs

import os

LARGE_STATE = int(os.environ.get("LS", 8192))  # elements


def without_projections(
    step: Step, serves: Callable[[Equation], bool], holds: Callable[[Aval], bool], pointwise: Container[str]
) -> Partition | None:
    """As `partition`, with delays, products with weights and what mixes the heads all outside the loop.

    None if the state is small, if there is nothing to move, or if more than the state would be handed over.
    """

    def without(moved: set[Var]) -> Partition:
        return partition(step, lambda eqn: serves(eqn) and moved.isdisjoint(eqn.outvars), holds, delays=True)

    if state_size(step) < LARGE_STATE:
        return None
    moved = _projections(without(set()).loop)
    moved |= _mixers(without(moved).loop, pointwise)
    parts = without(moved)
    streamed = sum(aval.size for aval in jaxprs.avals([*parts.loop.inputs.xs, *parts.loop.outputs.ys]))
    return parts if moved and streamed < state_size(parts.loop) else None


def _projections(step: Step) -> set[Var]:
    products = (eqn for eqn in step.eqns if eqn.primitive.name == "dot_general" and is_heavy(eqn))
    with_weights = (eqn for eqn in products if any(map(step.is_shared, eqn.invars)))
    return jaxprs.made_by(with_weights) - _recurrent(step)


def _mixers(step: Step, pointwise: Container[str]) -> set[Var]:
    """None, if the recurrence itself mixes the heads."""
    found = class_of_state(step, None, pointwise)
    mixed = jaxprs.made_by(found.mixers if found else [])
    return mixed if mixed.isdisjoint(_recurrent(step)) else set()


def _recurrent(step: Step) -> set[Var]:
    return jaxprs.made_by(by_phase(step)[Phase.RECURRENT])
