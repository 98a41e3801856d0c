"""A `Loop` as large operations on all steps at once, around a loop that holds only the recurrence.

Products that do not need the carry run before that loop. Whatever does not feed the carry, such as the
gradients of inputs and weights, runs after it.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends.xla import scan
from seqjax.engine.backends.xla.split import Total, split
from seqjax.engine.internals import Atom, Var
from seqjax.engine.loop.contract import Loop, finalize
from seqjax.engine.loop.step import Inputs, Outputs, Step, flat
from seqjax.engine.tracing import jaxprs

# Runs a loop without totals as `Loop` says, but with the axes in the order that large products want: the mask
# and xs are `[G or 1, T, B, ...]`, the ys `[G, T, B, ...]`, and the context and carry `[G, B, ...]`.
Recur = Callable[[Loop, Array, Inputs], Outputs]


def run(loop: Loop, mask: Array, inputs: Inputs, recur: Recur = scan.recur) -> Outputs:
    """Implements `Loop`, with `recur` for the part that is sequential."""
    step, prepare = finalize(loop.step)
    recurrence, totals = split(step)
    real = mask.swapaxes(0, 2)
    shared = dict(zip(step.inputs.shared, prepare(inputs.shared, loop.tracks), strict=True))
    context = {var: a.swapaxes(0, 1) for var, a in zip(step.inputs.context, inputs.context, strict=True)}
    by_step = {var: x.swapaxes(0, 2) for var, x in zip(step.inputs.xs, inputs.xs, strict=True)}
    at_all_steps = functools.partial(_at_all_steps, step, loop.tracks, real, shared, context)

    names, emitted = recurrence.inputs, recurrence.outputs.ys
    hoisted = [var for var in names.xs if var not in by_step]
    by_step.update(zip(hoisted, at_all_steps(by_step, hoisted), strict=True))
    operands = Inputs(
        shared=[shared[var] for var in names.shared],
        context=[context[var] for var in names.context],
        carry=[a.swapaxes(0, 1) for a in inputs.carry],
        xs=[by_step[var] for var in names.xs],
    )
    carry: Sequence[Array] = []
    if names.carry:
        carry, values, _ = recur(dataclasses.replace(loop, step=recurrence, residuals=0), real, operands)
        by_step.update(zip(emitted, values, strict=True))

    def after_loop(atoms: Sequence[Atom], zeros_at_padding: bool = True) -> list[Array]:
        pairs = zip(atoms, at_all_steps(by_step, atoms), strict=True)
        masks = loop.ragged and zeros_at_padding
        return [scan.where_real(real, a) if masks and atom not in emitted else a for atom, a in pairs]

    shown = len(step.outputs.ys) - loop.residuals
    ys = after_loop(step.outputs.ys[:shown]) + after_loop(step.outputs.ys[shown:], zeros_at_padding=False)
    return Outputs(
        [a.swapaxes(0, 1) for a in carry],
        [y.swapaxes(0, 2) for y in ys],
        [_summed(total, after_loop(total.factors)) for total in totals],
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


def _summed(total: Total, factors: Sequence[Array]) -> Array:
    """A total as `[G, ...]`, given its factors as `[G, T, B, ...]`."""
    if not total.terms:
        return factors[0].sum((1, 2))
    dtype = total.whole.aval.dtype
    wide = jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype
    vectors = [jax.lax.collapse(a[..., None], 3) for a in factors]
    products = (
        jnp.einsum("gtbk,gtbn->gkn", left, right, precision=term.precision, preferred_element_type=wide)
        for term, left, right in zip(total.terms, vectors[::2], vectors[1::2], strict=True)
    )
    return functools.reduce(jnp.add, products).astype(dtype)
