"""The loop primitive and its transform rules. Its JVP, transpose and `vmap` are the same primitive again."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import choice
from seqjax.engine.backends.cpu.runtime.compiler import BoundToProcess
from seqjax.engine.internals import Aval, Equation, Zero, instantiate_zeros, is_undefined_primal
from seqjax.engine.loop import batching, derivatives
from seqjax.engine.loop.contract import Loop, Replay, run_replay_first
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat, joined, only, regroup
from seqjax.engine.tracing import jaxprs

loop_p = internals.Primitive("seqjax_loop")
loop_p.multiple_results = True
Tangent = Any  # an array, or a symbolic `Zero`


def run(loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    return regroup(loop_p.bind(mask, *flat(operands), loop=loop), loop.step.outputs)


def _abstract_eval(mask: Aval, *_: Aval, loop: Loop) -> list[Aval]:
    rows, steps, _tracks = mask.shape
    leading = (rows, loop.tracks), (rows, steps, loop.tracks), (loop.tracks,)
    varying = internals.varying_axes([mask])
    return [
        internals.varying_over(internals.with_axes(atom.aval, sizes), varying)
        for group, sizes in zip(loop.step.outputs, leading, strict=True)
        for atom in group
    ]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], *, loop: Loop
) -> tuple[list[Array], list[Tangent]]:
    """Runs the forward loop, and then a linear loop over the tangents, which reads its residuals."""
    mask, *operands = primals
    if loop.replay is not None:
        return _jvp_with_replay(loop, mask, operands, tangents[1:])
    step = loop.step
    perturbed = derivatives.with_perturbed_carry(
        step, tuple(type(tangent) is not Zero for tangent in tangents[1:])
    )
    linearized = derivatives.linearize(step, perturbed, loop.may_replay)
    forward = linearized.forward
    saved = len(forward.outputs.ys) - len(step.outputs.ys)
    forward_loop = dataclasses.replace(loop, step=forward, residuals=loop.residuals + saved)
    outputs = run(forward_loop, mask, regroup(operands, step.inputs))
    results = flat(outputs._replace(ys=outputs.ys[: len(step.outputs.ys)]))

    values = dict(zip(flat(forward.inputs), operands, strict=True))
    live = map(instantiate_zeros, itertools.compress(tangents[1:], perturbed))
    values.update(zip(linearized.tangent_inputs, live, strict=True))
    if linearized.replay is None:
        # Where a carry's variable is saved, the linear step reads it by step and not as the first carry.
        by_step = {*forward.inputs.carry, *forward.makers} & forward.row_values
        pairs = zip(forward.outputs.ys, outputs.ys, strict=True)
        values.update((atom, y) for atom, y in pairs if not by_step.isdisjoint(jaxprs.variables([atom])))
    replay = None if linearized.replay is None else Replay(linearized.replay, opposite=False)
    linear = dataclasses.replace(loop, step=linearized.tangent, residuals=0, replay=replay)
    found = iter(
        flat(run(linear, mask, regroup([values[var] for var in flat(linear.inputs)], linear.inputs)))
    )
    return results, [
        next(found) if has_tangent else Zero(jax.typeof(result).to_tangent_aval())
        for result, has_tangent in zip(results, linearized.has_tangent, strict=True)
    ]


def _jvp_with_replay(
    loop: Loop, mask: Array, operands: Sequence[Array], tangents: Sequence[Tangent]
) -> tuple[list[Array], list[Tangent]]:
    """A derivative of a derivative stores the replayed values, and so is that of two plain loops."""
    perturbed = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not Zero}

    def two_loops(changed: dict[int, Array]) -> list[Array]:
        values = dict(enumerate(operands)) | changed
        return flat(run_replay_first(run, loop, mask, regroup(values.values(), loop.inputs)))

    results, found = jax.jvp(two_loops, [{i: operands[i] for i in perturbed}], [perturbed])
    return results, [Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in found]


def _transpose(cotangents: Sequence[Tangent], mask: Array, *operands: Any, loop: Loop) -> list[Array | None]:
    """Runs the transposed step the other way through time."""
    own, replayed = loop.own_and_replayed(regroup(operands, loop.inputs))
    given = regroup(cotangents, loop.step.outputs)
    given = given._replace(carry=[instantiate_zeros(cotangent) for cotangent in given.carry])
    linear = Inputs(*([is_undefined_primal(operand) for operand in group] for group in own))
    linear = linear._replace(carry=[True] * len(own.carry))
    step = derivatives.transpose(
        loop.step,
        linear=tuple(flat(linear._replace(xs=[*[False] * loop.replayed, *linear.xs]))),
        has_cotangent=tuple(type(cotangent) is not Zero for cotangent in flat(given)),
    )

    def arrays(*groups: Sequence[Any]) -> list[Array]:
        return [a for a in flat(groups) if type(a) is not Zero and not is_undefined_primal(a)]

    context_sums = [instantiate_zeros(Zero(a.aval)) for a in own.context if is_undefined_primal(a)]
    back = Inputs(
        shared=arrays(own.shared, given.totals),
        context=arrays(own.context),
        carry=[*given.carry, *context_sums],
        xs=arrays(own.xs, given.ys),
    )
    reverse = tuple(not flag for flag in loop.reverse)
    replay = loop.replay and loop.replay._replace(opposite=not loop.replay.opposite)
    transposed = dataclasses.replace(loop, step=step, reverse=reverse, residuals=0, replay=replay)
    out = run(transposed, mask, joined(back, replayed))

    linear_xs = filter(is_undefined_primal, own.xs)
    xs = [
        y if x.aval.shape == y.shape else batching.sum_over(y, axis=2)[:, :, None]
        for x, y in zip(linear_xs, out.ys, strict=True)
    ]
    found = iter([*out.totals, *out.carry[len(own.carry) :], *out.carry[: len(own.carry)], *xs])
    results = [next(found) if flag else None for flag in flat(linear)]
    wanted = [r if is_undefined_primal(a) else None for a, r in zip(flat(own), results, strict=True)]
    return [None, *flat(joined(regroup(wanted, own), regroup(itertools.repeat(None), replayed)))]


def _batch(
    args: Sequence[Array], axes: Sequence[int | None], *, loop: Loop
) -> tuple[list[Array], list[int | None]]:
    """Maps over data by adding rows. Where the weights or their gradients differ too, it adds tracks."""
    size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
    mask, *operands = map(batching.Mapped, args, axes)
    mapped = regroup(operands, loop.inputs)
    if loop.step.outputs.totals or any(operand.axis is not None for operand in mapped.shared):
        results = batching.as_more_tracks(run, loop, mask, mapped, size)
    else:
        results = batching.as_more_rows(run, loop, mask, mapped, size)
    return [result.array for result in flat(results)], [result.axis for result in flat(results)]


def _drop_dead_code(used: list[bool], eqn: Equation) -> tuple[list[bool], Equation | None]:
    """Drops unused ys and totals, such as the residuals of a forward pass that `checkpoint` will redo."""
    if not any(used):
        return [False] * len(eqn.invars), None
    loop: Loop = eqn.params["loop"]
    kept = regroup(used, loop.step.outputs)._replace(carry=[True] * len(loop.step.outputs.carry))
    step = _prune(loop.step, tuple(flat(kept)), loop.replayed)
    residuals = sum(kept.ys[len(kept.ys) - loop.residuals :])
    read = regroup([var in flat(step.inputs) for var in flat(loop.own_inputs)], loop.own_inputs)
    if loop.replay is not None:
        read = joined(read, regroup(itertools.repeat(True), loop.replay.step.inputs))
    is_read = [True, *flat(read)]
    return is_read, eqn.replace(
        invars=list(itertools.compress(eqn.invars, is_read)),
        outvars=list(itertools.compress(eqn.outvars, flat(kept))),
        params={"loop": dataclasses.replace(loop, step=step, residuals=residuals)},
    )


@internals.cache
def _prune(step: Step, kept: tuple[bool, ...], replayed: int) -> Step:
    pruned = step.restricted(step.inputs, only(step.outputs, kept))
    xs = jaxprs.variables([*step.inputs.xs[:replayed], *pruned.inputs.xs])
    pruned = dataclasses.replace(pruned, inputs=pruned.inputs._replace(xs=xs))
    return step if all(kept) and pruned.inputs == step.inputs else pruned


def _lowered(platform: str | None, ctx: Any, *, loop: Loop) -> Callable[..., list[Array]]:
    back_end = choice.for_lowering(ctx, platform, loop)
    if platform == "cpu" and back_end is choice.KERNELS["cpu"].run:
        ctx.module_context.add_keepalive(BoundToProcess())
    return lambda mask, *operands: flat(back_end(loop, mask, regroup(operands, loop.inputs)))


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
