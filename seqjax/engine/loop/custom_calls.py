"""Takes a call with a derivative of its own apart into steps, and puts one together from such steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Aval, Equation
from seqjax.engine.loop.finalize import LINEAR_SOLVE
from seqjax.engine.loop.normalise import normalise
from seqjax.engine.loop.step import Inputs, Outputs, Step, trace
from seqjax.engine.tracing import custom_rules, jaxprs
from seqjax.engine.tracing.custom_rules import CUSTOM_JVP, Function, is_floating
from seqjax.engine.tracing.jaxprs import avals


class Part(NamedTuple):
    """One of a call's functions, as a step from xs to ys.

    Attributes:
        inputs, outputs: for each of the xs and the ys, the call's operand or result of which it is the value
            or the derivative.
        is_transposed: whether the ys are cotangents.
    """

    step: Step
    inputs: Sequence[Atom]
    outputs: Sequence[Atom]
    is_transposed: bool = False


def parts_of(eqn: Equation, with_derivatives: bool) -> list[Part]:
    """Raises whatever the call's rules raise."""
    if eqn.primitive.name == LINEAR_SOLVE:
        return _parts_of_solve(eqn)
    body = _part(eqn, internals.called_jaxpr(eqn), eqn.invars, eqn.outvars)
    if not with_derivatives:
        return [body]
    perturbed = [eqn.invars[index] for index in custom_rules.perturbable(eqn)]
    floating = [var for var in eqn.outvars if is_floating(var.aval)]
    with eqn.ctx.manager:
        if eqn.primitive.name == CUSTOM_JVP:
            jvp = custom_rules.traced_jvp(eqn)
            return [body, _part(eqn, jvp, [*eqn.invars, *perturbed], [*eqn.outvars, *floating])]
        forward = _part(eqn, custom_rules.traced_forward(eqn), eqn.invars, eqn.outvars)
        backward = _part(eqn, custom_rules.traced_vjp(eqn), [*eqn.invars, *floating], perturbed)
    return [body, forward, backward._replace(is_transposed=True)]


def _part(eqn: Equation, closed: Any, inputs: Sequence[Atom], outputs: Sequence[Atom]) -> Part:
    with eqn.ctx.manager:
        step = trace(
            lambda given: Outputs([], jaxprs.call_closed(closed, given.xs), []),
            Inputs([], [], [], avals(inputs)),
        )
    return Part(normalise(step), inputs, outputs)


def _parts_of_solve(eqn: Equation) -> list[Part]:
    operands = iter(eqn.invars)
    constants = [[next(operands) for _ in range(count)] for count in eqn.params["const_lengths"]]
    sides = list(operands)
    return [
        _part(eqn, closed, [*own, *sides], eqn.outvars[: len(closed.out_avals)])
        for closed, own in zip(eqn.params["jaxprs"], constants, strict=True)
        if closed is not None
    ]


def parameters_from(
    eqn: Equation, steps: Sequence[Callable[[], Step]], types: Sequence[Aval]
) -> dict[str, Any]:
    """Those of a call like `eqn` on operands of these `types`, with other steps for its parts.

    Each step is asked for only when it is needed, since a rule may call its own function again.
    """
    with eqn.ctx.manager:
        if eqn.primitive.name == LINEAR_SOLVE:
            traced = (jax.make_jaxpr(_function(step))(*avals(step().inputs.xs)) for step in steps)
            old = eqn.params["jaxprs"]
            return eqn.params | {"jaxprs": type(old)(*(each and next(traced) for each in old))}
        join = _with_jvp if eqn.primitive.name == CUSTOM_JVP else custom_rules.with_vjp
        (call,) = jax.make_jaxpr(join(eqn, *map(_function, steps)))(*types).jaxpr.eqns
    return dict(call.params)


def _function(step: Callable[[], Step]) -> Function:
    return lambda *args: list(step()(Inputs([], [], [], args)).ys)


def _with_jvp(eqn: Equation, body: Function, jvp: Function) -> Function:
    def rule(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Any]]:
        found = jvp(*primals, *(tangents[index] for index in custom_rules.perturbable(eqn)))
        results, pushed = found[: len(eqn.outvars)], iter(found[len(eqn.outvars) :])
        return results, [
            next(pushed) if is_floating(a) else np.zeros(jnp.shape(a), jax.dtypes.float0) for a in results
        ]

    function: Any = jax.custom_jvp(body)
    function.defjvp(rule)
    return function
