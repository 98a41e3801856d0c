"""What the engine needs to know about the hand-written derivative of a `custom_vjp` in a user's step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.engine import internals
from seqjax.engine.internals import Equation
from seqjax.engine.tracing.jaxprs import avals, call_closed

CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"


def _pull_back(eqn: Equation, args: Sequence[Any]) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The floating results of the equation, and their VJP by its floating arguments."""
    first = eqn.params["num_consts"]
    chosen = [i for i in range(first, len(args)) if _is_floating(args[i])]

    def of_chosen(*values: Any) -> list[Any]:
        replaced = dict(enumerate(args)) | dict(zip(chosen, values, strict=True))
        results = internals.bind(eqn, [*replaced.values()])
        return [result for result in results if _is_floating(result)]

    return jax.vjp(of_chosen, *(args[i] for i in chosen))


def traced_vjp(eqn: Equation) -> Any:
    """Both rules of a `custom_vjp_call` as one closed jaxpr.

    It takes the arguments and the floating results' cotangents, and gives the floating arguments' cotangents.
    """

    def forward_and_backward(args: Sequence[Any], cotangents: list[Any]) -> Any:
        return _pull_back(eqn, args)[1](cotangents)

    results = [aval for aval in avals(eqn.outvars) if _is_floating(aval)]
    return jax.make_jaxpr(forward_and_backward)(avals(eqn.invars), results)


def with_frozen_rule(eqn: Equation) -> Equation:
    """A `custom_vjp_call` whose backward rule is traced now.

    JAX keeps the Python function, and calls it when a gradient is taken. By then it may read other values,
    while the code that holds it is still filed under the old ones.
    """
    if eqn.params["num_consts"]:  # what the function closes over has no place in a rule
        return eqn
    try:
        rule = traced_vjp(eqn)
        results = jax.make_jaxpr(lambda *args: jax.vjp(lambda *a: internals.bind(eqn, a), *args)[0])(
            *avals(eqn.invars)
        )
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return eqn
    body, is_floating = eqn.params["call_jaxpr"], [_is_floating(aval) for aval in avals(eqn.invars)]

    def forward(*args: Any) -> tuple[list[Any], Sequence[Any]]:
        """Its results are those of the forward rule, which may differ from the function's."""
        return call_closed(results, args), args

    def backward(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        found = iter(call_closed(rule, [*args, *filter(_is_floating, cotangents)]))
        return tuple(next(found) if flag else None for flag in is_floating)

    frozen: Any = jax.custom_vjp(lambda *args: call_closed(body, args))
    frozen.defvjp(forward, backward)
    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(frozen)(*avals(eqn.invars)).jaxpr.eqns
    return eqn.replace(params=call.params) if not call.params["num_consts"] else eqn


def _is_floating(a: Any) -> bool:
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
    return False


def has_effects_in_vjp(eqn: Equation) -> bool:
    try:
        return eqn.primitive.name == CUSTOM_VJP and bool(traced_vjp(eqn).effects)
    except Exception:  # a rule may raise to forbid differentiation, which must not stop the forward pass
        return False
