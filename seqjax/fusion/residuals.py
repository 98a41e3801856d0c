"""Lets a forward scan hand fewer values to its backward scan, which then redoes the cheap ones.

JAX saves every factor of every derivative: for an LSTM, twice as many as they all follow from. Writing and
reading those takes much of a kernel's time. The engine's own gradients choose theirs by the same cut.
"""

from collections.abc import Collection, Sequence

import jax
from jax import Array

from seqjax.engine import internals, jaxprs
from seqjax.engine.internals import Atom, Equation, Var
from seqjax.engine.loop import work
from seqjax.engine.loop.normalise import normalise
from seqjax.engine.loop.residuals import choose_residuals
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, regroup
from seqjax.engine.tracing.custom_rules import CUSTOM_VJP
from seqjax.fusion.calls import ScanCall

MOST_KEPT = 0.8  # of the bytes, or else the scans are left as they are


def with_fewer_residuals(
    forward: ScanCall, backward: ScanCall, private: Collection[Var]
) -> tuple[ScanCall, ScanCall] | None:
    """`private` are the ys of `forward` that only `backward` reads, as xs."""
    step = _step_of(forward)
    by_y = dict(zip(forward.ys, step.outputs.ys, strict=True))
    public = {y: atom for y, atom in by_y.items() if y not in private}
    handed = [by_y[y] for y in private]
    stacked = {atom: y for y, atom in public.items() if isinstance(atom, Var)}
    saved = choose_residuals(step, jaxprs.variables(handed), _is_costly, stacked)
    new = [var for var in saved if var not in stacked]
    if work.byte_count(new) > MOST_KEPT * work.byte_count(handed):
        return None

    stacked |= {var: Var(internals.with_axes(var.aval, (forward.eqn.params["length"],))) for var in new}
    saving = step.restricted(step.inputs, step.outputs._replace(ys=[*public.values(), *new]))
    first = forward._replace(body=_closed(saving, step.inputs), ys=[*public, *(stacked[var] for var in new)])
    known = step.inputs._replace(carry=[], xs=[*step.inputs.xs, *saved])
    redo = step.restricted(known, Outputs([], handed, []))
    operands = dict(zip(flat(step.inputs), [*forward.consts, *forward.carry, *forward.xs], strict=True))
    xs = [stacked[var] if var in saved else operands[var] for var in redo.inputs.xs]
    return first, _after(redo, [operands[var] for var in redo.inputs.shared], xs, backward, [*private])


def _is_costly(eqn: Equation) -> bool:
    """A `custom_vjp` that ran twice would see its cotangent in two parts."""
    return work.is_heavy(eqn) or eqn.primitive.name == CUSTOM_VJP


def _step_of(call: ScanCall) -> Step:
    jaxpr = call.body.jaxpr
    inputs = regroup(jaxpr.invars, Inputs(call.consts, [], call.carry, call.xs))
    outputs = regroup(jaxpr.outvars, Outputs(call.finals, call.ys, []))
    return normalise(
        Step(jaxpr.eqns, inputs, outputs, dict(zip(jaxpr.constvars, call.body.consts, strict=True)))
    )


def _closed(step: Step, inputs: Inputs[Var]) -> object:
    def body(*args: Array) -> list[Array]:
        values = step.constants | dict(zip(flat(inputs), args, strict=True))
        return jaxprs.evaluate(step.eqns, values, flat(step.outputs))

    return jax.make_jaxpr(body)(*jaxprs.avals(flat(inputs)))


def _after(
    redo: Step, consts: Sequence[Atom], xs: Sequence[Atom], call: ScanCall, redone: Sequence[Var]
) -> ScanCall:
    """The scan whose body first runs `redo` on these operands, for the values of its `redone` xs."""
    all_consts = [*consts, *call.consts]
    all_xs = jaxprs.variables(x for x in [*xs, *call.xs] if not any(x is y for y in redone))

    def body(shared: list[Array], carry: list[Array], now: list[Array]) -> list[Array]:
        values = dict(zip(all_xs, now, strict=True))
        results = redo(Inputs(shared[: len(consts)], [], [], [values[x] for x in xs])).ys
        values.update(zip(redone, results, strict=True))
        return jaxprs.call_closed(call.body, [*shared[len(consts) :], *carry, *(values[x] for x in call.xs)])

    carry_types = call.body.in_avals[len(call.consts) :][: len(call.carry)]
    x_types = [internals.without_axes(aval, 1) for aval in jaxprs.avals(all_xs)]
    closed = jax.make_jaxpr(body)(jaxprs.avals(all_consts), list(carry_types), x_types)
    return call._replace(body=closed, consts=all_consts, xs=all_xs)
