"""Finds the recurrence within a step: the equations that have to wait for the step before."""

from collections.abc import Sequence
from typing import NamedTuple

from seqjax.engine import internals
from seqjax.engine.internals import Atom
from seqjax.engine.loop.partition import Phase, by_phase, is_large_lookup
from seqjax.engine.loop.refusals import describe, refusal
from seqjax.engine.loop.step import Outputs, Step, flat
from seqjax.engine.loop.totals import Term, terms_of
from seqjax.engine.tracing import jaxprs

HOISTED = ("dot_general", "reduce_")  # pointwise work costs less to do in the loop than to read from memory


class Split(NamedTuple):
    """The xs of `recurrence` are computed before the loop. The step's ys and totals follow from its ys."""

    recurrence: Step
    totals: Sequence[Sequence[Term]]


def check(step: Step) -> None:
    """Raises `Unsupported` for a step whose gradient would take far more memory than under `lax.scan`."""
    for eqn in step.eqns:
        if is_large_lookup(step, eqn):
            raise refusal(eqn, f"{describe(eqn)} reads a large shared array, and is no matrix product")


def factors(term: Term) -> Sequence[Atom]:
    """What must be known of every step to sum a term."""
    return term.maker.invars if term.maker is not None and term.is_product else [term.value]


@internals.cache
def split(step: Step) -> Split:
    """Splits a finalized step."""
    groups = by_phase(step)
    costly = (eqn for eqn in groups[Phase.BEFORE] if eqn.primitive.name.startswith(HOISTED))
    early = [*step.inputs.xs, *(var for eqn in costly for var in eqn.outvars)]

    totals = [terms_of(step, total) for total in step.outputs.totals]
    wanted = [*step.outputs.ys, *flat(map(factors, flat(totals)))]
    in_loop = {*step.inputs.carry, *jaxprs.made_by(groups[Phase.RECURRENT])}
    emitted = [var for var in jaxprs.needed(step.eqns, wanted, in_loop)[1] if var in in_loop]
    outputs = Outputs(step.outputs.carry, emitted, [])
    return Split(step.restricted(step.inputs._replace(xs=early), outputs), totals)
