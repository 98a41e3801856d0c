"""What the engine needs to know about the hand-written derivative of a `custom_vjp` in a user's step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.engine import internals
from seqjax.engine.internals import Atom, Equation, Literal
from seqjax.engine.tracing.jaxprs import avals, call_closed, trace_flat

CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"
PRODUCTS = ("mul", "div", "dot_general", "conv_general_dilated")
Function = Callable[..., list[Any]]  # of flat arguments


def perturbable(eqn: Equation) -> list[int]:
    """The places of the floating arguments, which follow those that the function closes over."""
    types = avals(eqn.invars)
    return [index for index in range(eqn.params["num_consts"], len(types)) if is_floating(types[index])]


def _of_perturbable(eqn: Equation, args: Sequence[Any]) -> Function:
    def of_chosen(*values: Any) -> list[Any]:
        replaced = dict(enumerate(args)) | dict(zip(perturbable(eqn), values, strict=True))
        return list(internals.bind(eqn, [*replaced.values()]))

    return of_chosen


def _pull_back(eqn: Equation, args: Sequence[Any]) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The floating results of the equation, and their VJP by its floating arguments."""
    function = _of_perturbable(eqn, args)
    return jax.vjp(
        lambda *values: [*filter(is_floating, function(*values))], *(args[i] for i in perturbable(eqn))
    )


def traced_jvp(eqn: Equation) -> Any:
    """The rule of a `custom_jvp_call`, from its arguments and their tangents to its results and theirs."""

    def jvp(args: Sequence[Any], tangents: list[Any]) -> list[Any]:
        results, pushed = jax.jvp(_of_perturbable(eqn, args), [args[i] for i in perturbable(eqn)], tangents)
        return [*results, *filter(is_floating, pushed)]

    types = avals(eqn.invars)
    return jax.make_jaxpr(jvp)(types, [types[index] for index in perturbable(eqn)])


def traced_forward(eqn: Equation) -> Any:
    """The results of the forward rule of a `custom_vjp_call`, which may differ from its function's."""

    def forward(*args: Any) -> Any:
        return jax.vjp(_of_perturbable(eqn, args), *(args[index] for index in perturbable(eqn)))[0]

    return jax.make_jaxpr(forward)(*avals(eqn.invars))


def traced_vjp(eqn: Equation) -> Any:
    """Both rules of a `custom_vjp_call` as one closed jaxpr.

    It takes the arguments and the floating results' cotangents, and gives the floating arguments' cotangents.
    """

    def forward_and_backward(args: Sequence[Any], cotangents: list[Any]) -> Any:
        return _pull_back(eqn, args)[1](cotangents)

    results = [aval for aval in avals(eqn.outvars) if is_floating(aval)]
    return jax.make_jaxpr(forward_and_backward)(avals(eqn.invars), results)


def with_frozen_rule(eqn: Equation) -> Equation:
    """A `custom_vjp_call` whose backward rule is traced now.

    JAX keeps the Python function, and calls it when a gradient is taken. By then it may read other values,
    while the code that holds it is still filed under the old ones.
    """
    if eqn.params["num_consts"]:  # what the function closes over has no place in a rule
        return eqn
    try:
        parts = eqn.params["call_jaxpr"], traced_forward(eqn), traced_vjp(eqn)
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return eqn
    frozen = with_vjp(eqn, *map(_as_function, parts))
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(frozen)(*avals(eqn.invars)).jaxpr.eqns
    return eqn.replace(params=call.params) if not call.params["num_consts"] else eqn


def _as_function(closed: Any) -> Function:
    return lambda *args: call_closed(closed, args)


def with_vjp(eqn: Equation, body: Function, forward: Function, vjp: Function) -> Function:
    """A `custom_vjp` with the arguments of `eqn`, from functions like `traced_forward` and `traced_vjp`."""

    def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        found = dict(zip(perturbable(eqn), vjp(*args, *filter(is_floating, cotangents)), strict=True))
        return tuple(map(found.get, range(len(args))))

    function: Any = jax.custom_vjp(body)
    function.defvjp(lambda *args: (forward(*args), args), backward)
    return function


def is_floating(a: Any) -> bool:
    return jnp.issubdtype(a.dtype, jnp.inexact)


def has_nonlinear_vjp(eqn: Equation) -> bool:
    """Whether it matters how often the equation's gradient is taken, as it does for one that is clipped.

    Such an equation must run at every step even if its arguments never change.
    """
    if eqn.primitive.name != CUSTOM_VJP:
        return False

    def transpose_backward(*args: Any) -> Any:
        results, pull_back = _pull_back(eqn, args)
        return jax.linear_transpose(pull_back, results)(pull_back(results))

    try:
        jax.eval_shape(transpose_backward, *avals(eqn.invars))
    except Exception:  # JAX can transpose only what is linear, and says so by errors of many types
        return True
    return _adds_a_constant(eqn)


def _adds_a_constant(eqn: Equation) -> bool:
    """Whether the backward rule may give more than zeros for zeros, as the affine `g + 0.1 * w` does."""
    rule = traced_vjp(eqn)
    jaxpr = trace_flat(_as_function(rule), rule.in_avals, inline=["jit"]).jaxpr
    vanishing = set(jaxpr.invars[len(eqn.invars) :])

    def vanishes(atom: Atom) -> bool:
        return not np.any(atom.val) if isinstance(atom, Literal) else atom in vanishing

    for each in jaxpr.eqns:
        operands = [vanishes(atom) for atom in each.invars if is_floating(atom.aval)]
        if any(operands) and (all(operands) or each.primitive.name in PRODUCTS):
            vanishing.update(each.outvars)
    return not all(map(vanishes, jaxpr.outvars))


def has_effects_in_vjp(eqn: Equation) -> bool:
    try:
        return eqn.primitive.name == CUSTOM_VJP and bool(traced_vjp(eqn).effects)
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return False
