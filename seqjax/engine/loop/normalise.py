"""Makes a step a straight line: calls are inlined, short loops unrolled and branches turned into selects.

A `custom_jvp` or `custom_vjp` stays whole, since its rule is needed for as long as derivatives may be taken.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Equation, Literal
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.tracing import jaxprs

CALLS = ("jit", "closed_call", "core_call", internals.CHECKPOINT)
MOST_UNROLLED_EQUATIONS = 2000  # of one inner loop
MOST_UNROLLED_STEPS = 64
MOVES = ("transpose", "reshape", "squeeze", "slice", "split", "convert_element_type", "broadcast_in_dim")
COMBINERS: dict[str, Callable[[Array, Array], Array]] = {
    "cumsum": jnp.add,
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


def normalise(step: Step) -> Step:
    checkpoints = []

    def body_of(eqn: Equation, earlier: Sequence[Equation]) -> Any:
        name = eqn.primitive.name
        if name == internals.CHECKPOINT:
            checkpoints.append(eqn)
        if name in CALLS:
            return internals.called_jaxpr(eqn)
        if name == "scan" and _is_short(eqn):
            return traced_rule(_unrolled, eqn)
        if name in WITHOUT_EMPTY_OPERANDS and not all(aval.size for aval in jaxprs.avals(eqn.invars)):
            return (
                traced_rule(WITHOUT_EMPTY_OPERANDS[name], eqn) if jaxprs.avals(eqn.outvars)[0].size else None
            )
        if name in COMBINERS and name != "cumsum":  # JAX's own derivative of these is many times as long
            return traced_rule(cumulative, eqn)
        if name == "cond" and eqn.params.get("branches_platforms"):
            return _portable_branch(eqn)
        if name == "cond":
            by_row = jaxprs.dependents(earlier, flat(step.inputs[1:]))
            shared = [isinstance(atom, Literal) or atom not in by_row for atom in eqn.invars]
            return traced_rule(functools.partial(_selected, shared=shared), eqn)
        return None

    straight = step.inlined(body_of)
    return dataclasses.replace(straight, recompute=step.recompute or bool(checkpoints))


def traced_rule(rule: Callable[..., Sequence[Array]], eqn: Equation) -> Any:
    """The closed jaxpr of `rule(eqn, *arguments)`, to stand in for `eqn`."""
    with eqn.ctx.manager, internals.at_source_of(eqn), jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(lambda *args: rule(eqn, *args))(*jaxprs.avals(eqn.invars))


def _size(jaxpr: Any) -> int:
    """How many equations a jaxpr has once it is a straight line."""
    return sum(
        eqn.params.get("length", 1) * sum(map(_size, internals.jaxprs_in_params(eqn.params))) or 1
        for eqn in jaxpr.eqns
    )


def _is_short(scan: Equation) -> bool:
    length = scan.params["length"]
    if not isinstance(length, int) or not 0 < length <= MOST_UNROLLED_STEPS:
        return False
    return length * _size(scan.params["jaxpr"]) <= MOST_UNROLLED_EQUATIONS


def _unrolled(scan: Equation, *args: Array) -> list[Array]:
    const_count, carry_count = internals.scan_operand_counts(scan)
    consts, rest = args[:const_count], args[const_count:]
    carry, xs = rest[:carry_count], rest[carry_count:]
    times = range(scan.params["length"])
    body = jax.jit(lambda *args: jaxprs.call_closed(scan.params["jaxpr"], args))  # traced once
    ys = {}
    for time in reversed(times) if scan.params["reverse"] else times:
        results = body(*consts, *carry, *(jax.lax.index_in_dim(x, time, keepdims=False) for x in xs))
        carry, ys[time] = results[:carry_count], results[carry_count:]
    return [*carry, *map(jnp.stack, zip(*(ys[time] for time in times), strict=True))]


def _without_empty_parts(concatenate: Equation, *parts: Array) -> list[Array]:
    return [jax.lax.concatenate([part for part in parts if part.size], concatenate.params["dimension"])]


def _empty_sum(eqn: Equation, *_: Array) -> list[Array]:
    (aval,) = jaxprs.avals(eqn.outvars)
    return [internals.vary(jnp.zeros(aval.shape, aval.dtype), internals.varying_axes([aval]))]


WITHOUT_EMPTY_OPERANDS: dict[str, Callable[..., list[Array]]] = {
    "concatenate": _without_empty_parts,
    "dot_general": _empty_sum,
    "reduce_sum": _empty_sum,
}


def cumulative(eqn: Equation, x: Array) -> list[Array]:
    """Combines each item with the one 1, 2, 4, ... places before it."""
    axis, combine = eqn.params["axis"], COMBINERS[eqn.primitive.name]
    x = jnp.moveaxis(x, axis, 0)
    for distance in (2**level for level in range((len(x) - 1).bit_length())):
        combined = combine(x[:-distance], x[distance:])
        x = jnp.concatenate([combined, x[-distance:]] if eqn.params["reverse"] else [x[:distance], combined])
    return [jnp.moveaxis(x, 0, axis)]


def _portable_branch(cond: Equation) -> Any:
    """Of JAX's own `platform_dependent` branches, which all compute the same, the one for any platform."""
    platforms = cond.params["branches_platforms"]
    if None not in platforms:
        return None
    branch = cond.params["branches"][platforms.index(None)]
    return traced_rule(lambda _, index, *args: jaxprs.call_closed(branch, args), cond)


def _selected(cond: Equation, index: Array, *args: Array, shared: Sequence[bool]) -> list[Array]:
    """Runs every branch and selects one's results. No gradient leaves the others, which may hold NaN."""
    results = []
    for number, branch in enumerate(cond.params["branches"]):
        # A shared operand that is guarded by a row's own flag is no longer shared, so that is put off.
        late = [False] * len(args) if shared[0] else shared[1:]
        results.append(_run_if(index == number, branch, args, late))
    return [jax.lax.select_n(index, *choices) for choices in zip(*results, strict=True)]


def _run_if(taken: Array, branch: Any, args: Sequence[Array], shared: Sequence[bool]) -> Sequence[Array]:
    jaxpr = branch.jaxpr
    inputs = Inputs(
        shared=[var for var, is_shared in zip(jaxpr.invars, shared, strict=True) if is_shared],
        context=[],
        carry=[],
        xs=[var for var, is_shared in zip(jaxpr.invars, shared, strict=True) if not is_shared],
    )
    constants = dict(zip(jaxpr.constvars, branch.consts, strict=True))
    step = normalise(Step(jaxpr.eqns, inputs, Outputs([], jaxpr.outvars, []), constants))
    unguarded = set(inputs.shared)

    def bind(eqn: Equation, values: Sequence[Array]) -> Sequence[Array]:
        is_unguarded = [not isinstance(atom, Literal) and atom in unguarded for atom in eqn.invars]
        if not any(is_unguarded):
            return internals.bind(eqn, values)
        if eqn.primitive.name in MOVES and all(is_unguarded):
            unguarded.update(eqn.outvars)
            return internals.bind(eqn, values)
        pairs = zip(values, is_unguarded, strict=True)
        if eqn.primitive.name in ("dot_general", "gather") and not all(is_unguarded):
            # The weights' gradient is the row times the result's cotangent, so both are zeroed instead.
            masked = [a if flag else jnp.where(taken, a, jnp.zeros_like(a)) for a, flag in pairs]
            return [_gradient_if(taken, result) for result in internals.bind(eqn, masked)]
        return internals.bind(eqn, [_gradient_if(taken, a) if flag else a for a, flag in pairs])

    given = dict(zip(jaxpr.invars, args, strict=True))
    by_row = [_gradient_if(taken, given[var]) for var in inputs.xs]
    return step(Inputs([given[var] for var in inputs.shared], [], [], by_row), bind).ys


def _gradient_if(flag: Array, a: Array) -> Array:
    return jnp.where(flag, a, jax.lax.stop_gradient(a)) if jnp.issubdtype(a.dtype, jnp.inexact) else a
