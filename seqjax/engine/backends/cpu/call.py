"""The kernel as a JAX function: divides the work, and puts operands and results in the kernel's form."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends.cpu import compiler, division, kernel
from seqjax.engine.backends.cpu.host import Target, host_target
from seqjax.engine.backends.cpu.memory import Memory, padded
from seqjax.engine.backends.cpu.plan import Plan, plan
from seqjax.engine.loop.contract import Loop, finalize
from seqjax.engine.loop.step import Inputs, Outputs, Step, avals, flat, regroup
from seqjax.engine.vectors.graph import width_of
from seqjax.engine.vectors.translate import Program, translate


@functools.lru_cache(1024)
def planned(step: Step) -> tuple[Program, Plan]:
    program = translate(finalize(step)[0])
    return program, plan(program)


def check(step: Step) -> None:
    """Raises `Unsupported` unless this host can run `step` as a kernel."""
    planned(step)
    host_target()


def is_faster(step: Step, rows: int, steps: int) -> bool:
    return division.repays_packing(planned(step)[1], rows, steps)


@functools.lru_cache(1024)
def _compiled(step: Step, residuals: int, target: Target) -> str:
    return compiler.register(*kernel.emit(*planned(step), residuals, target), target)


def run(loop: Loop, mask: Array, inputs: Inputs) -> Outputs:
    step, prepare = finalize(loop.step)
    program, schedule = planned(loop.step)
    memory, (rows, steps, _), tracks = Memory(program, schedule), mask.shape, loop.tracks
    settings = division.divide_work(schedule, memory, rows, steps, tracks)

    inputs = inputs._replace(shared=prepare(inputs.shared, tracks))
    operands = [
        jnp.asarray(a, jnp.float32).reshape(*a.shape[: a.ndim - var.aval.ndim], var.aval.size)
        for a, var in zip(flat(inputs), flat(step.inputs), strict=True)
    ]
    shapes = [
        *((rows, tracks, width_of(vector)) for vector in program.carry),
        *((rows, steps, tracks, width_of(vector)) for vector in program.ys),
        *((settings.parts, tracks, total.height, padded(total.width)) for total in program.totals),
        (tracks, memory.packed_size),
        (settings.parts, tracks, memory.scratch(settings)[1]),
    ]
    # `jax_debug_nans` would trip over whatever the memory of unwritten residuals holds.
    name = _compiled(loop.step, 0 if jax.debug_nans.value else loop.residuals, host_target())
    call = jax.ffi.ffi_call(name, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    numbers = np.array([*settings, *(-1 if reverse else 1 for reverse in loop.reverse)], np.int32)
    varying = internals.varying_axes([jax.typeof(mask)])
    args = [internals.vary(a, varying) for a in (numbers, mask, *_order_rows(mask, loop.ragged), *operands)]
    carry, ys, totals = regroup(call(*args), step.outputs)

    totals = [
        _sum_parts(parts)[..., : total.width] for parts, total in zip(totals, program.totals, strict=True)
    ]
    leading = [(rows, tracks), (rows, steps, tracks), (tracks,)]
    return Outputs(*map(_restore_types, (carry, ys, totals), leading, step.outputs))


def _order_rows(mask: Array, ragged: bool) -> tuple[Array | np.ndarray, Array | np.ndarray]:
    """For each track of the mask: the rows from the most real steps to the fewest, and each row's count."""
    rows, steps, tracks = mask.shape
    if not ragged:
        return jax.lax.broadcasted_iota(jnp.int32, (tracks, rows), 1), jnp.full(
            (tracks, rows), steps, jnp.int32
        )
    counts = mask.sum(1, dtype=jnp.int32).T
    return jnp.argsort(-counts).astype(jnp.int32), counts


def _sum_parts(parts: Array) -> Array:
    return functools.reduce(jnp.add, list(parts))


def _restore_types(
    arrays: Sequence[Array], leading: tuple[int, ...], atoms: Sequence[internals.Atom]
) -> list[Array]:
    return [
        a.reshape(*leading, *aval.shape).astype(aval.dtype)
        for a, aval in zip(arrays, avals(atoms), strict=True)
    ]
