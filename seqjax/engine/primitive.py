"""The loop primitive and its transform rules. Its JVP, transpose and `vmap` are the same primitive again."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import choice
from seqjax.engine.internals import Aval, Equation, Zero, instantiate_zeros, is_undefined_primal
from seqjax.engine.loop import derivatives
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, only, regroup

loop_p = internals.Primitive("seqjax_loop")
loop_p.multiple_results = True
TRACK_AXIS = Inputs(shared=0, context=1, carry=1, xs=2)  # type: ignore[arg-type]
OUTPUT_TRACK_AXIS = Outputs(carry=1, ys=2, totals=0)  # type: ignore[arg-type]
Batched = tuple[list[Array], list[int]]  # results, and the mapped axis of each


def run(loop: Loop, mask: Array, inputs: Inputs) -> Outputs:
    return regroup(loop_p.bind(mask, *flat(inputs), loop=loop), loop.step.outputs)


def _each(groups: Any, values: Any) -> list[Any]:
    """Repeats each group's value for every item in the group."""
    return [value for group, value in zip(groups, values, strict=True) for _ in group]


def _abstract_eval(mask: Aval, *_: Aval, loop: Loop) -> list[Aval]:
    rows, steps, _tracks = mask.shape
    leading = _each(loop.step.outputs, [(rows, loop.tracks), (rows, steps, loop.tracks), (loop.tracks,)])
    varying = internals.varying_axes([mask])
    return [
        internals.varying_over(internals.with_axes(atom.aval, sizes), varying)
        for atom, sizes in zip(flat(loop.step.outputs), leading, strict=True)
    ]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, loop: Loop) -> tuple[list[Any], list[Any]]:
    """Runs the forward loop, which saves residuals, and then a linear loop over the tangents."""
    (mask, *operands), step = primals, loop.step
    perturbed = tuple(
        type(tangent) is not Zero or (var in step.inputs.carry and derivatives.is_differentiable(var))
        for var, tangent in zip(flat(step.inputs), tangents[1:], strict=True)
    )
    forward, tangent, tangent_inputs, has_tangent = derivatives.linearize(step, perturbed)
    saved = len(forward.outputs.ys) - len(step.outputs.ys)
    forward_loop = dataclasses.replace(loop, step=forward, residuals=loop.residuals + saved)
    outputs = run(forward_loop, mask, regroup(operands, step.inputs))
    results = flat(outputs._replace(ys=outputs.ys[: len(step.outputs.ys)]))

    # A carry's variable names its saved values here, so the ys come last; but an x that is a y stays an x.
    values = dict(zip(flat(forward.inputs), operands, strict=True))
    for atom, y in zip(forward.outputs.ys, outputs.ys, strict=True):
        if not forward.is_shared(atom) and atom not in [*forward.inputs.context, *forward.inputs.xs]:
            values[atom] = y
    live = map(instantiate_zeros, itertools.compress(tangents[1:], perturbed))
    values.update(zip(tangent_inputs, live, strict=True))
    tangent_operands = regroup([values[var] for var in flat(tangent.inputs)], tangent.inputs)
    found = iter(flat(run(dataclasses.replace(loop, step=tangent, residuals=0), mask, tangent_operands)))
    return results, [
        next(found) if moves else Zero(jax.typeof(result).to_tangent_aval())
        for result, moves in zip(results, has_tangent, strict=True)
    ]


def _transpose(cotangents: Sequence[Any], mask: Array, *operands: Any, loop: Loop) -> list[Any]:
    """Runs the transposed step the other way through time."""
    inputs, given = regroup(operands, loop.step.inputs), regroup(cotangents, loop.step.outputs)
    given = given._replace(carry=[instantiate_zeros(cotangent) for cotangent in given.carry])
    linear = Inputs(*([is_undefined_primal(operand) for operand in group] for group in inputs))
    linear = linear._replace(carry=[True] * len(inputs.carry))
    has_cotangent = tuple(type(cotangent) is not Zero for cotangent in flat(given))
    step = derivatives.transpose(loop.step, tuple(flat(linear)), has_cotangent)

    def arrays(*groups: Sequence[Any]) -> list[Array]:
        return [a for a in flat(groups) if type(a) is not Zero and not is_undefined_primal(a)]

    context_sums = [instantiate_zeros(Zero(a.aval)) for a in inputs.context if is_undefined_primal(a)]
    back = Inputs(
        shared=arrays(inputs.shared, given.totals),
        context=arrays(inputs.context),
        carry=[*given.carry, *context_sums],
        xs=arrays(inputs.xs, given.ys),
    )
    reverse = tuple(not flag for flag in loop.reverse)
    out = run(dataclasses.replace(loop, step=step, reverse=reverse, residuals=0), mask, back)

    linear_xs = filter(is_undefined_primal, inputs.xs)
    xs = [_sum_tracks(y) if x.aval.shape != y.shape else y for x, y in zip(linear_xs, out.ys, strict=True)]
    found = iter([*out.totals, *out.carry[len(inputs.carry) :], *out.carry[: len(inputs.carry)], *xs])
    results = [next(found) if flag else None for flag in flat(linear)]
    return [None, *(r if is_undefined_primal(a) else None for a, r in zip(operands, results, strict=True))]


def _sum_tracks(y: Array) -> Array:
    """On a CPU, XLA adds two slices several times as fast as it reduces an inner axis."""
    return y[:, :, :1] + y[:, :, 1:] if y.shape[2] == 2 else y.sum(2, keepdims=True)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, loop: Loop) -> Batched:
    """Maps over data by adding rows. Where the weights or their gradients differ too, it adds tracks."""
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    shared_axes = axes[1 : 1 + len(loop.step.inputs.shared)]
    differs_in_weights = loop.step.outputs.totals or any(axis is not None for axis in shared_axes)
    return (_as_more_tracks if differs_in_weights else _as_more_rows)(args, axes, size, loop)


def _as_more_rows(args: Sequence[Array], axes: Sequence[int | None], size: int, loop: Loop) -> Batched:
    is_shared = [False, *_each(loop.step.inputs, [True, False, False, False])]
    rows = args[0].shape[1 if axes[0] == 0 else 0]
    operands = (
        a if shared else _merge_axis(a, axis, 0, (size, rows))
        for a, axis, shared in zip(args, axes, is_shared, strict=True)
    )
    results = loop_p.bind(*operands, loop=loop)
    return [a.reshape(size, rows, *a.shape[1:]) for a in results], [0] * len(results)


def _as_more_tracks(args: Sequence[Array], axes: Sequence[int | None], size: int, loop: Loop) -> Batched:
    sizes = size, loop.tracks

    def merged(a: Array, axis: int | None, track_axis: int) -> Array:
        serves_all_tracks = axis is None and track_axis == TRACK_AXIS.xs and a.shape[track_axis] == 1
        return a if serves_all_tracks else _merge_axis(a, axis, track_axis, sizes)

    operands = map(merged, args, axes, [2, *_each(loop.step.inputs, TRACK_AXIS)])
    results = loop_p.bind(*operands, loop=dataclasses.replace(loop, reverse=loop.reverse * size))
    out_axes = _each(loop.step.outputs, OUTPUT_TRACK_AXIS)
    pairs = zip(results, out_axes, strict=True)
    return [a.reshape(*a.shape[:axis], *sizes, *a.shape[axis + 1 :]) for a, axis in pairs], out_axes


def _merge_axis(a: Array, mapped: int | None, into: int, sizes: tuple[int, int]) -> Array:
    """Merges the mapped axis into another, after broadcasting the two to `sizes`."""
    a = jnp.expand_dims(a, into) if mapped is None else jnp.moveaxis(a, mapped, into)
    return jax.lax.collapse(
        jnp.broadcast_to(a, (*a.shape[:into], *sizes, *a.shape[into + 2 :])), into, into + 2
    )


def _drop_dead_code(used: list[bool], eqn: Equation) -> tuple[list[bool], Equation | None]:
    """Drops unused ys and totals, such as the residuals of a forward pass that `checkpoint` will redo."""
    if not any(used):
        return [False] * len(eqn.invars), None
    loop: Loop = eqn.params["loop"]
    step = loop.step
    kept = regroup(used, step.outputs)._replace(carry=[True] * len(step.outputs.carry))
    pruned = _prune(step, tuple(flat(kept)))
    residuals = sum(kept.ys[len(kept.ys) - loop.residuals :])
    read = [True, *(var in flat(pruned.inputs) for var in flat(step.inputs))]
    return read, eqn.replace(
        invars=list(itertools.compress(eqn.invars, read)),
        outvars=list(itertools.compress(eqn.outvars, flat(kept))),
        params={"loop": dataclasses.replace(loop, step=pruned, residuals=residuals)},
    )


@functools.lru_cache(1024)
def _prune(step: Step, kept: tuple[bool, ...]) -> Step:
    pruned = step.restricted(step.inputs, only(step.outputs, kept))
    return step if all(kept) and pruned.inputs == step.inputs else pruned


def _lowered(platform: str | None, ctx: Any, *, loop: Loop) -> Callable[..., list[Array]]:
    back_end = choice.for_lowering(ctx, platform, loop)
    return lambda mask, *operands: flat(back_end(loop, mask, regroup(operands, loop.step.inputs)))


@functools.partial(jax.jit, static_argnames="loop")
def _compiled(*args: Array, loop: Loop) -> list[Array]:
    return loop_p.bind(*args, loop=loop)


def _eager(*args: Array, loop: Loop) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*args, loop=loop)


loop_p.def_impl(_eager)
loop_p.def_abstract_eval(_abstract_eval)
internals.register_rules(loop_p, jvp=_jvp, transpose=_transpose, batch=_batch, dead_code=_drop_dead_code)
for _platform in [None, *choice.KERNELS]:
    internals.register_lowering(loop_p, functools.partial(_lowered, _platform), _platform)
