"""Finds the recurrence within a step: the equations that have to wait for the step before."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from seqjax.engine.internals import Atom
from seqjax.engine.loop.step import OuterProduct, Outputs, Step, as_outer_products, flat
from seqjax.engine.tracing import jaxprs

HOISTED = ("dot_general", "reduce_")  # pointwise work costs less to do in the loop than to read from memory


class Total(NamedTuple):
    """What is summed over all rows and steps: some outer products, or else the `whole` value."""

    whole: Atom
    terms: Sequence[OuterProduct]

    @property
    def factors(self) -> list[Atom]:
        return flat(term[:2] for term in self.terms) or [self.whole]


class Split(NamedTuple):
    """The xs of `recurrence` are computed before the loop. The step's ys and totals follow from its ys."""

    recurrence: Step
    totals: Sequence[Total]


@functools.lru_cache(1024)
def split(step: Step) -> Split:
    """Splits a finalized step."""
    waits = jaxprs.dependents(step.eqns, step.inputs.carry)
    costly = (var for eqn in step.eqns if eqn.primitive.name.startswith(HOISTED) for var in eqn.outvars)
    early = [*step.inputs.xs, *(var for var in costly if var not in waits)]
    body, _ = jaxprs.needed(step.eqns, step.outputs.carry, set(early))

    totals = [Total(total, as_outer_products(step, total)) for total in step.outputs.totals]
    wanted = [*step.outputs.ys, *flat(total.factors for total in totals)]
    in_loop = waits & {*step.inputs.carry, *(var for eqn in body for var in eqn.outvars)}
    emitted = [var for var in jaxprs.needed(step.eqns, wanted, in_loop)[1] if var in in_loop]
    outputs = Outputs(step.outputs.carry, emitted, [])
    return Split(step.restricted(step.inputs._replace(xs=early), outputs), totals)
