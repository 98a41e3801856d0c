"""Carries a plan out, on the operands of its scan."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax import engine
from seqjax.engine import internals, jaxprs, outside
from seqjax.engine.internals import Var
from seqjax.engine.loop import division
from seqjax.engine.loop.batching import Mapped
from seqjax.engine.loop.step import Inputs, Outputs, flat, regroup, types_of
from seqjax.fusion.plan import Plan
from seqjax.fusion.records import Scan
from seqjax.fusion.rows import Level


@functools.partial(jax.jit, static_argnames=("plan", "time_major"))
def fused_scan(constants: Sequence[Array], *args: Array, plan: Plan, time_major: bool) -> list[Array]:
    """The results of the scan. `constants` are those that were lifted out of its body."""
    scan, whole, core = plan.scan, plan.whole, plan.core
    values = dict(zip(flat(scan.inputs), [*constants, *args], strict=True))
    shared = plan.invariant([values[var] for var in plan.invariant.inputs])
    values.update(zip(whole.inputs.shared, shared, strict=True))
    finals = _run_clocks(plan, values)
    carry, ys, totals = _run_core(plan, values, time_major)
    finals.update(zip(core.inputs.carry, carry, strict=True))

    weights, _, firsts = ([values[var] for var in group] for group in plan.sums.inputs[:3])
    finals.update(
        zip(plan.sums.inputs.carry, plan.sums(Inputs(weights, [], firsts, totals)).carry, strict=True)
    )
    ys, handed = ys[: len(whole.outputs.ys)], ys[len(whole.outputs.ys) :]
    finals.update(_run_deferred(plan, values, handed))
    return _results(scan, values | finals, iter(ys))


def _results(scan: Scan, finals: dict[Var, Array], ys: Iterator[Array]) -> list[Array]:
    """With the types that the scan gave them, and with the empty ones."""
    carry_types, y_types, _ = types_of(scan.outputs)
    carry = [finals[var] for var in scan.inputs.carry]
    stacked = [
        next(ys) if aval.size else jnp.zeros((scan.length, *aval.shape), aval.dtype) for aval in y_types
    ]
    return [
        *map(
            internals.with_weak_type,
            [*carry, *stacked],
            (aval.weak_type for aval in [*carry_types, *y_types]),
        )
    ]


def _run_clocks(plan: Plan, values: dict[Var, Array]) -> dict[Var, Array]:
    """Their final values. In `values` it puts those before each step in place of the first."""
    finals, length = {}, plan.scan.length
    for var, gain in plan.clocks.items():
        eqns, _ = jaxprs.needed(plan.whole.eqns, [gain])
        first, (stride,) = values[var], jaxprs.evaluate(eqns, values, [gain])
        taken = jnp.expand_dims(jnp.arange(length + 1).astype(first.dtype), range(1, first.ndim + 1))
        times = first + taken * stride
        values[var], finals[var] = (times[-2::-1] if plan.scan.reverse else times[:-1]), times[-1]
    return finals


def _run_core(plan: Plan, values: dict[Var, Array], time_major: bool) -> Outputs[Array]:
    """To `engine.outside`, the whole batch is one row of one track."""
    shared, _, carry, xs = Inputs(*([values[var] for var in group] for group in plan.core.inputs))
    operands = Inputs(shared, [], [a[None] for a in carry], [x[None] for x in xs])
    real = jnp.ones((1, plan.scan.length), bool)
    track = outside.Track(plan.core, plan.parts, operands, None, real, plan.scan.reverse)
    shared, _, carry, xs = track.operands_of_loop()
    operands = Inputs(shared, [], [a[0] for a in carry], [x[0] for x in xs])
    carry, ys, totals = _run_levels(plan, plan.levels, operands, time_major)
    results = Outputs([a[None, None] for a in carry], [y[None, :, None] for y in ys], totals)
    carry, ys, totals = outside.finish([track], results)
    return Outputs([a[0, 0] for a in carry], [y[0, :, 0] for y in ys], totals)


def _run_levels(
    plan: Plan, levels: Sequence[Level], operands: Inputs[Array], time_major: bool
) -> Outputs[Array]:
    """The outer levels are mapped by `vmap`, which the engine turns into more rows or more tracks."""
    (step, axis_class), parts = levels[0], levels[0].axis_class.divisor
    given = zip(flat(operands), flat(step.inputs), strict=True)
    mapped = regroup((division.cut(a, var, axis_class, parts) for a, var in given), operands)

    def joined(results: Sequence[Array], atoms: Sequence[object], axis: int) -> list[Array]:
        return [
            division.join(Mapped(a, axis), atom, axis_class) for a, atom in zip(results, atoms, strict=True)
        ]

    if len(levels) == 1:
        carry, ys, totals = _run_rows(plan, mapped, parts, time_major)
    else:
        arrays, axes = zip(*flat(mapped), strict=True)
        inner = functools.partial(_run_levels, plan, levels[1:], time_major=time_major)
        on_all = jax.vmap(inner, [regroup(axes, operands)], Outputs(0, 1, 0))  # type: ignore[arg-type]
        carry, ys, totals = on_all(regroup(arrays, operands))
        totals = joined(totals, step.outputs.totals, 0)
    return Outputs(joined(carry, step.outputs.carry, 0), joined(ys, step.outputs.ys, 1), totals)


def _run_rows(plan: Plan, operands: Inputs[Mapped], rows: int, time_major: bool) -> Outputs[Array]:
    """Gives the carry as `[rows, ...]`, the ys as `[time, rows, ...]`, and the totals."""

    def rows_first(operand: Mapped) -> Array:
        a, axis = operand
        a = jnp.broadcast_to(a, (rows, *jnp.shape(a))) if axis is None else jnp.moveaxis(a, axis, 0)
        return internals.vary(a, plan.row.varying)

    def swapped(a: Array) -> Array:
        """Under `vmap` a reshape moves the mapped axis, which would only add to the swaps."""
        return a.swapaxes(0, 1) if len(plan.levels) > 1 else _swapped(a, time_major)

    def by_row_and_step(x: Mapped) -> Array:
        return rows_first(Mapped(swapped(x.array), 0) if x.axis == 1 else x)

    closure = plan.row.close([each.array for each in operands.shared if each.axis is None])
    context = [rows_first(each) for each in operands.shared if each.axis is not None]
    flags = rows_first(Mapped(jnp.ones(plan.scan.length, bool), None))
    carry, ys, totals = engine.scan(
        [closure],
        carries=[[*map(rows_first, operands.carry)]],
        xs=[(flags, [*map(by_row_and_step, operands.xs)])],
        mask=None,
        context=context,
        reverse=(plan.scan.reverse,),
        kernel=plan.kernel,
        time_major=time_major,
        totals=len(plan.row.step.outputs.totals),
    )
    ys = [swapped(y[:, :, 0]) for y in ys]
    return Outputs([a[:, 0] for a in carry], ys, [a[0] for a in totals])


def _swapped(a: Array, time_major: bool) -> Array:
    """Swaps time and rows. XLA cancels that only against a swap of one shape: the kernel's or the user's."""
    first, second, *rest = a.shape
    features = [math.prod(rest)] if time_major else [size for size in rest if size > 1]
    return a.reshape(first, second, *features).swapaxes(0, 1).reshape(second, first, *rest)


def _run_deferred(plan: Plan, values: dict[Var, Array], handed: Sequence[Array]) -> dict[Var, Array]:
    step, scan = plan.deferred, plan.scan
    if not step.inputs.carry:
        return {}

    def update(carry: list[Array], xs: list[Array]) -> tuple[list[Array], None]:
        return list(step(Inputs([], [], carry, xs)).carry), None

    first = [values[var] for var in step.inputs.carry]
    finals, _ = jax.lax.scan(update, first, list(handed), scan.length, scan.reverse)
    return dict(zip(step.inputs.carry, finals, strict=True))
