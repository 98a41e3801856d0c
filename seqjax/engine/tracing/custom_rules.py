"""What the engine needs to know about the hand-written derivative of a `custom_vjp` in a user's step."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from seqjax.engine import internals
from seqjax.engine.internals import Equation
from seqjax.engine.tracing.jaxprs import avals

CUSTOM_JVP, CUSTOM_VJP = "custom_jvp_call", "custom_vjp_call"


def _pull_back(eqn: Equation, args: Sequence[Any]) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The floating results of the equation, and their VJP by its floating arguments."""
    first = eqn.params["num_consts"]
    chosen = [i for i in range(first, len(args)) if jnp.issubdtype(args[i].dtype, jnp.inexact)]

    def of_chosen(*values: Any) -> list[Any]:
        replaced = dict(enumerate(args)) | dict(zip(chosen, values, strict=True))
        results = internals.bind(eqn, [*replaced.values()])
        return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

    return jax.vjp(of_chosen, *(args[i] for i in chosen))


def traced_vjp(eqn: Equation) -> Any:
    """Both rules of a `custom_vjp_call` as one closed jaxpr, in which the results stand in as cotangents."""

    def forward_and_backward(*args: Any) -> Any:
        results, pull_back = _pull_back(eqn, args)
        return pull_back(results)

    return jax.make_jaxpr(forward_and_backward)(*avals(eqn.invars))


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
