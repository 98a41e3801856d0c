"""Moves traced code from a mesh into a `shard_map` over it, where its values have other types.

Tracing the user's function again would not do: `shard_map` refuses one that closes over explicitly sharded
arrays. So the equations are bound anew, and three kinds of call are rebuilt.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from seqjax.engine import internals
from seqjax.engine.internals import Equation
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.closure import Closure, close
from seqjax.engine.tracing.jaxprs import avals

REBUILT = "jit", internals.CHECKPOINT, "custom_jvp_call"


def can_move(jaxpr: Any) -> bool:
    """Whether it holds no other call, such as a loop or a `custom_vjp`. Those keep their own mesh's types."""
    return all(
        eqn.primitive.name in REBUILT and can_move(inner)
        for eqn in jaxpr.eqns
        for inner in internals.jaxprs_in_params(eqn.params)
    )


def moved(closure: Closure, axes: frozenset[Any]) -> Closure:
    """The closure on the current mesh, with arguments and results that vary over `axes`."""
    code = closure.code

    def fun(*args: Any) -> Any:
        results = jaxprs.call(code.jaxpr, [*closure.consts, *args], bind=_bind)
        return code.out_tree.unflatten(internals.vary(result, axes) for result in results)

    types = (aval.update(sharding=_whole(aval.sharding)) for aval in avals(code.jaxpr.invars))
    return close(fun, *(internals.varying_over(aval, axes) for aval in types))


def _whole(sharding: jax.NamedSharding) -> jax.NamedSharding:
    return jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P(*[None] * len(sharding.spec)))


def _call(closed: Any, *args: Any) -> list[Any]:
    return jaxprs.call_closed(closed, args, bind=_bind)


def _bind(eqn: Equation, args: Sequence[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if name in ("jit", internals.CHECKPOINT):
        body = functools.partial(_call, internals.called_jaxpr(eqn))
        return (body if name == "jit" else jax.checkpoint(body))(*args)
    axes = internals.varying_axes(map(jax.typeof, args))
    args = [internals.vary(a, axes) for a in args]
    if name == "custom_jvp_call":
        return _with_its_rule(eqn, axes)(*args)
    params = {key: _whole(v) if isinstance(v, jax.NamedSharding) else v for key, v in eqn.params.items()}
    return internals.bind(eqn.replace(params=params), args, jax.sharding.get_abstract_mesh())


def _with_its_rule(eqn: Equation, axes: frozenset[Any]) -> Any:
    def call(closed: Any, *args: Any) -> list[Any]:
        return [internals.vary(result, axes) for result in _call(closed, *args)]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        types = avals(eqn.invars)
        with eqn.ctx.manager:
            jvp = jax.make_jaxpr(functools.partial(jax.jvp, lambda *args: internals.bind(eqn, args)))
            closed = jvp(types, [aval.to_tangent_aval() for aval in types])
        results = call(closed, *primals, *tangents)
        return results[: len(eqn.outvars)], results[len(eqn.outvars) :]

    fun: Any = jax.custom_jvp(lambda *args: call(internals.called_jaxpr(eqn), *args))
    fun.defjvp(rule)
    return fun
