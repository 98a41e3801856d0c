"""The parts of a scan's carry that are no state of its recurrence.

clock   `i + 1`, such as a `fori_loop`'s index. Its values are known before the loop, and become xs.
sink    what the steps only add or write to: a loss, the gradient of a weight, `out.at[i].set(y)`.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from seqjax.engine import jaxprs
from seqjax.engine.internals import Atom, Equation, Var
from seqjax.engine.loop.axes import keeps_sums
from seqjax.engine.loop.links import SCATTERS
from seqjax.engine.loop.normalise import traced_rule
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat

ADDS = ("add", "add_any")
WRITES = ("dynamic_update_slice", *SCATTERS)
UPDATES = (*ADDS, *WRITES, "max", "min")


def updates_of(step: Step) -> dict[Var, Atom]:
    return dict(zip(step.inputs.carry, step.outputs.carry, strict=True))


def without_promotions(step: Step) -> Step:
    """A carry that began as a Python number is made a strong type at every step, which hides its kind."""

    def body_of(eqn: Equation, _: Sequence[Equation]) -> object:
        if eqn.primitive.name != "convert_element_type" or not any(
            eqn.invars[0] is c for c in step.inputs.carry
        ):
            return None
        (old,), (new,) = jaxprs.avals(eqn.invars), jaxprs.avals(eqn.outvars)
        return traced_rule(lambda _, a: [a], eqn) if old.dtype == new.dtype else None

    return step.inlined(body_of)


def find_clocks(step: Step) -> dict[Var, Atom]:
    """Each integer that every step adds the same to, and what that is."""
    clocks = {}
    for var, new in updates_of(step).items():
        maker, (aval,) = step.maker(new), jaxprs.avals([var])
        if maker is None or maker.primitive.name != "add" or not jnp.issubdtype(aval.dtype, jnp.integer):
            continue
        first, second = maker.invars
        if first is var and step.is_shared(second):
            clocks[var] = second
    return clocks


class Sink(NamedTuple):
    """`eqns` lead from `var` to its `new` value, and nothing else reads either."""

    var: Var
    new: Var
    eqns: Sequence[Equation]

    @property
    def operands(self) -> list[Atom]:
        """What the step hands it."""
        own = {self.var, *jaxprs.made_by(self.eqns)}
        return [atom for eqn in self.eqns for atom in eqn.invars if own.isdisjoint(jaxprs.variables([atom]))]

    @property
    def is_sum(self) -> bool:
        """Whether it ends as its first value plus all its operands at all steps."""
        (aval,), operands = jaxprs.avals([self.var]), self.operands
        is_chain = len(operands) == len(self.eqns) and all(eqn.primitive.name in ADDS for eqn in self.eqns)
        is_whole = all(each.shape == aval.shape for each in jaxprs.avals(operands))
        return is_chain and is_whole and jnp.issubdtype(aval.dtype, jnp.floating)

    @property
    def is_written(self) -> bool:
        return any(eqn.primitive.name in WRITES for eqn in self.eqns)


def find_sinks(step: Step) -> list[Sink]:
    sinks = []
    for var, new in updates_of(step).items():
        reached = jaxprs.dependents(step.eqns, [var])
        eqns = [eqn for eqn in step.eqns if not reached.isdisjoint(eqn.outvars)]
        outputs = [atom for atom in flat(step.outputs) if isinstance(atom, Var) and atom in reached]
        if eqns and outputs == [new] and all(_updates(eqn, reached) for eqn in eqns):
            sinks.append(Sink(var, new, eqns))
    return sinks


def _updates(eqn: Equation, sink: set[Var]) -> bool:
    """Whether it reads the sink once, and as the array that it writes to."""
    places = [index for index, atom in enumerate(eqn.invars) if isinstance(atom, Var) and atom in sink]
    return eqn.primitive.name in UPDATES and (places == [0] or (places == [1] and len(eqn.invars) == 2))


def without(
    step: Step, dropped: Collection[Var], ys: Sequence[Atom] = (), totals: Sequence[Atom] = ()
) -> Step:
    """The step less these parts of its carry, with further outputs. It reads them as xs, if at all."""
    kept = {var: new for var, new in updates_of(step).items() if var not in dropped}
    inputs = step.inputs._replace(carry=[*kept], xs=[*step.inputs.xs, *dropped])
    return step.restricted(inputs, Outputs([*kept.values()], [*step.outputs.ys, *ys], [*totals]))


def step_of_sums(step: Step, sinks: Sequence[Sink], is_total: Callable[[Var], bool]) -> Step:
    """From the first values of sinks that are sums, and xs that are totals over all steps, to their last.

    The last linear work on a term is done once, on its total. Splitting the gradient of concatenated weights
    at every step would hide that their total is one matrix product.
    """
    eqns = flat(sink.eqns for sink in sinks)
    totals = dict.fromkeys(jaxprs.variables(flat(sink.operands for sink in sinks)))
    for eqn in reversed(step.eqns):
        is_term = [not step.is_shared(atom) for atom in eqn.invars]
        terms = jaxprs.variables(itertools.compress(eqn.invars, is_term))
        if (
            totals.keys().isdisjoint(eqn.outvars)
            or not keeps_sums(eqn, is_term)
            or not all(map(is_total, terms))
        ):
            continue
        eqns.insert(0, eqn)
        totals = dict.fromkeys([*(var for var in totals if var not in eqn.outvars), *terms])
    shared = [eqn for eqn in step.eqns if step.is_shared(eqn.outvars[0])]
    inputs = Inputs(step.inputs.shared, [], [sink.var for sink in sinks], [*totals])
    outputs = Outputs([sink.new for sink in sinks], [], [])
    return dataclasses.replace(step, eqns=[*shared, *eqns]).restricted(inputs, outputs)


def step_of_sinks(step: Step, sinks: Sequence[Sink]) -> Step:
    """Their updates alone. Its xs are what `step` hands them."""
    eqns = flat(sink.eqns for sink in sinks)
    operands = jaxprs.variables(flat(sink.operands for sink in sinks))
    inputs = Inputs([], [], [sink.var for sink in sinks], operands)
    return dataclasses.replace(
        step, eqns=eqns, inputs=inputs, outputs=Outputs([s.new for s in sinks], [], [])
    )
