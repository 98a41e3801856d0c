"""A `Loop` as large operations on all steps at once, around a loop that holds only the recurrence.

Products that do not need the carry run before that loop. Whatever does not feed the carry, such as the
gradients of inputs and weights, runs after it.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends.xla import scan
from seqjax.engine.backends.xla.split import factors, split
from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop.contract import Loop, Run, run_replay_first
from seqjax.engine.loop.finalize import finalize
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.loop.totals import Term
from seqjax.engine.tracing import jaxprs

# Runs a loop without totals as `Loop` says, but with the axes in the order that large products want: the mask
# and xs are `[G or 1, T, B, ...]`, the ys `[G, T, B, ...]`, and the context and carry `[G, B, ...]`.
Recur = Run


def run(loop: Loop, mask: Array, operands: Inputs[Array], recur: Recur = scan.recur) -> Outputs[Array]:
    """Implements `Loop`, with `recur` for the part that is sequential."""
    if loop.replay is not None:
        return run_replay_first(functools.partial(run, recur=recur), loop, mask, operands)
    final = finalize(loop.step)
    step, inputs = final.step, final.operands(operands, loop.tracks)
    recurrence, totals = split(step)
    real = mask.swapaxes(0, 2)
    shared = dict(zip(step.inputs.shared, inputs.shared, strict=True))
    context = {var: a.swapaxes(0, 1) for var, a in zip(step.inputs.context, inputs.context, strict=True)}
    by_step = {var: x.swapaxes(0, 2) for var, x in zip(step.inputs.xs, inputs.xs, strict=True)}
    at_all_steps = functools.partial(_at_all_steps, step, loop.tracks, real, shared, context)

    names, emitted = recurrence.inputs, recurrence.outputs.ys
    hoisted = [var for var in names.xs if var not in by_step]
    by_step.update(zip(hoisted, at_all_steps(by_step, hoisted), strict=True))
    sequential = Inputs(
        shared=[shared[var] for var in names.shared],
        context=[context[var] for var in names.context],
        carry=[a.swapaxes(0, 1) for a in inputs.carry],
        xs=[by_step[var] for var in names.xs],
    )
    carry: Sequence[Array] = []
    if names.carry:
        carry, values, _ = recur(dataclasses.replace(loop, step=recurrence, residuals=0), real, sequential)
        by_step.update(zip(emitted, values, strict=True))

    def after_loop(atoms: Sequence[Atom], zeros_at_padding: bool = True) -> list[Array]:
        pairs = zip(atoms, at_all_steps(by_step, atoms), strict=True)
        masks = loop.ragged and zeros_at_padding
        return [scan.where_real(real, a) if masks and atom not in emitted else a for atom, a in pairs]

    def summed(total: Atom, terms: Sequence[Term]) -> Array:
        sums = (_summed(term, after_loop(factors(term))) for term in terms)
        return functools.reduce(jnp.add, sums).astype(total.aval.dtype)

    shown = len(step.outputs.ys) - loop.residuals
    ys = after_loop(step.outputs.ys[:shown]) + after_loop(step.outputs.ys[shown:], zeros_at_padding=False)
    return Outputs(
        [a.swapaxes(0, 1) for a in carry],
        [y.swapaxes(0, 2) for y in ys],
        [*map(summed, step.outputs.totals, totals)],
    )


def _at_all_steps(
    step: Step,
    tracks: int,
    real: Array,
    shared: Mapping[Var, Array],
    context: Mapping[Var, Array],
    by_step: Mapping[Var, Array],
    outputs: Sequence[Atom],
) -> list[Array]:
    """The `outputs` of `step` as `[G, T, B, ...]`."""
    eqns, _ = jaxprs.needed(step.eqns, outputs, by_step)
    _, steps, rows = real.shape

    def on_row(*groups: Sequence[Array]) -> list[Array]:
        known = dict(zip([*shared, *context, *by_step], flat(groups), strict=True))
        return jaxprs.evaluate(eqns, known, outputs)

    on_step = jax.vmap(on_row, (None, 0, 0), axis_size=rows)
    on_track = jax.vmap(on_step, (None, None, 0), axis_size=steps)
    xs = [jnp.broadcast_to(a, (tracks, *a.shape[1:])) for a in by_step.values()]
    results = jax.vmap(on_track, axis_size=tracks)([*shared.values()], [*context.values()], xs)
    return [internals.vary(a, internals.varying_axes([jax.typeof(real)])) for a in results]


def _summed(term: Term, factors: Sequence[Array]) -> Array:
    """A term of a total as `[G, ...]`, given its factors as `[G, T, B, ...]`."""
    dtype = term.value.aval.dtype
    wide = jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype
    if term.maker is None or not term.is_product:
        total = factors[0].sum((1, 2), wide)
    else:
        contracted, batch = term.maker.params["dimension_numbers"]
        numbers = (
            tuple((1, 2, *(axis + 3 for axis in axes)) for axes in contracted),
            tuple((0, *(axis + 3 for axis in axes)) for axes in batch),
        )
        left, right = factors
        total = jax.lax.dot_general(left, right, numbers, term.maker.params["precision"], wide)  # type: ignore[arg-type]
    return total.transpose(0, *(axis + 1 for axis in term.permutation))
