"""The loop as a `lax.scan` that holds only the recurrence.

Products that do not need the carry run before it, for all steps at once. Whatever does not feed the carry,
such as the gradients of inputs and weights, runs after it. All tracks share the one loop.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals, jaxprs
from seqjax.engine.internals import Atom, Equation, Var
from seqjax.engine.loop import Loop, finalize
from seqjax.engine.step import Inputs, OuterProduct, Outputs, as_outer_products, flat

Values = Mapping[Var, Array]


def run(loop: Loop, mask: Array, inputs: Inputs) -> Outputs:
    """Inside, values by step are `[T, G, B, ...]`, and values by row `[G, B, ...]`."""
    step, prepare = finalize(loop.step)
    names, (rows, _, _) = step.inputs, mask.shape
    shared = dict(zip(names.shared, prepare(inputs.shared, loop.tracks), strict=True))
    context = {var: a.swapaxes(0, 1) for var, a in zip(names.context, inputs.context, strict=True)}
    tokens = {var: _to_loop_order(loop, x) for var, x in zip(names.xs, inputs.xs, strict=True)}
    real = _to_loop_order(loop, mask)

    def at_one_step(eqns: Sequence[Equation], outputs: Sequence[Atom], values: Values) -> list[Array]:
        def on_row(shared: Values, values: Values) -> list[Array]:
            return jaxprs.evaluate(eqns, {**shared, **values}, outputs)

        on_track = jax.vmap(_by_position(on_row, shared, context | dict(values)), (None, 0), axis_size=rows)
        by_row = [*(context | dict(values)).values()]
        results = jax.vmap(on_track, axis_size=loop.tracks)([*shared.values()], by_row)
        return [internals.vary(a, internals.varying_axes([jax.typeof(mask)])) for a in results]

    def at_all_steps(outputs: Sequence[Atom]) -> list[Array]:
        eqns, read = jaxprs.needed(step.eqns, outputs, tokens)
        read = [var for var in read if var in tokens]
        at_step = lambda xs: at_one_step(eqns, outputs, dict(zip(read, xs, strict=True)))  # noqa: E731
        return jax.vmap(at_step, axis_size=len(real))([tokens[var] for var in read])

    def where_real(is_real: Array, value: Array, otherwise: Array | None = None) -> Array:
        if not loop.ragged:
            return value
        is_real = jnp.expand_dims(is_real, range(is_real.ndim, value.ndim))
        return jnp.where(is_real, value, jnp.zeros_like(value) if otherwise is None else otherwise)

    recurrent = jaxprs.dependents(step.eqns, names.carry)
    products = [eqn.outvars[0] for eqn in step.eqns if eqn.primitive.name == "dot_general"]
    terms = [as_outer_products(step, total) for total in step.outputs.totals]
    summed = [
        flat(term[:2] for term in outer) or [total]
        for outer, total in zip(terms, step.outputs.totals, strict=True)
    ]
    wanted = [*step.outputs.ys, *flat(summed)]

    independent = set(products) - recurrent
    body, read = jaxprs.needed(step.eqns, step.outputs.carry, independent)
    hoisted = [var for var in read if var in independent]
    tokens.update(zip(hoisted, at_all_steps(hoisted), strict=True))

    in_loop = recurrent & {*names.carry, *(var for eqn in body for var in eqn.outvars)}
    emitted = [var for var in jaxprs.needed(step.eqns, wanted, in_loop)[1] if var in in_loop]
    fed = [var for var in read if var in tokens]

    def one_step(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[list[Array], list[Array]]:
        is_real, xs = now
        values = dict(zip([*names.carry, *fed], carry + xs, strict=True))
        out = at_one_step(body, [*step.outputs.carry, *emitted], values)
        return [where_real(is_real, *pair) for pair in zip(out, carry, strict=False)], out[len(carry) :]

    start = [a.swapaxes(0, 1) for a in inputs.carry]
    carry, stacked = jax.lax.scan(
        one_step, start, (real, [tokens[v] for v in fed]), reverse=all(loop.reverse)
    )
    tokens.update(zip(emitted, stacked, strict=True))

    found = (where_real(real, value) for value in at_all_steps(wanted))
    ys = [_from_loop_order(loop, next(found)) for _ in step.outputs.ys]
    totals = [
        _total(outer, [next(found) for _ in factors], total.aval.dtype)
        for outer, factors, total in zip(terms, summed, step.outputs.totals, strict=True)
    ]
    return Outputs([a.swapaxes(0, 1) for a in carry], ys, totals)


def _by_position(fun: Any, *keys: Any) -> Any:
    """`fun` of dicts as a function of their values: `vmap` cannot sort variables as keys."""
    return lambda *lists: fun(*(dict(zip(k, v, strict=True)) for k, v in zip(keys, lists, strict=True)))


def _total(terms: Sequence[OuterProduct], factors: Sequence[Array], dtype: Any) -> Array:
    """Sums over steps and rows: the outer products of pairs of `factors`, or else the only factor."""
    if not terms:
        return factors[0].sum((0, 2))
    vectors = [jax.lax.collapse(a[..., None], 3) for a in factors]
    wide = jnp.float32 if jnp.dtype(dtype).itemsize < 4 else dtype
    products = (
        jnp.einsum("tgbk,tgbn->gkn", left, right, precision=term.precision, preferred_element_type=wide)
        for term, left, right in zip(terms, vectors[::2], vectors[1::2], strict=True)
    )
    return functools.reduce(jnp.add, products).astype(dtype)


def _align(loop: Loop, a: Array) -> Array:
    """Where tracks run in opposite directions, flips the reversed ones of `[T, G, ...]` in time."""
    if len(set(loop.reverse)) == 1:
        return a
    return jnp.where(jnp.array(loop.reverse).reshape(1, -1, *[1] * (a.ndim - 2)), a[::-1], a)


def _to_loop_order(loop: Loop, a: Array) -> Array:
    a = jnp.moveaxis(a, 0, 2)
    return _align(loop, jnp.broadcast_to(a, (len(a), loop.tracks, *a.shape[2:])))


def _from_loop_order(loop: Loop, a: Array) -> Array:
    return jnp.moveaxis(_align(loop, a), 2, 0)
