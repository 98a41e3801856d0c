"""The kernel: a sequential grid over chunks of time, which Pallas fetches while the chunk before runs."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from seqjax.engine.backends import pallas
from seqjax.engine.backends.pallas import Operands, Plan
from seqjax.engine.loop.step import Inputs, flat


def call(
    plan: Plan, steps: int, block_rows: int, block_steps: int, weight_type: Any, operands: Operands
) -> tuple[list[Array], list[Array]]:
    """The final carry and the ys, from operands that fill whole blocks of rows."""
    reverse, real, inputs, matrices = operands
    tracks, rows, features = inputs.carry[0].shape
    width, chunks = features // len(plan.carry[0]), pl.cdiv(steps, block_steps)

    def chunk_of(track: Array, count: Array, reverse: Any) -> Array:
        return jnp.where(reverse[track] > 0, chunks - 1 - count, count)

    def whole(a: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, *a.shape[1:]), lambda track, *_: (track, 0, 0))

    def by_row(a: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, block_rows, a.shape[-1]), lambda track, tile, *_: (track, tile, 0))

    def by_step(a: Any) -> pl.BlockSpec:
        def index(track: Array, tile: Array, count: Array, reverse: Any) -> tuple[Any, ...]:
            return track if a.shape[0] > 1 else 0, chunk_of(track, count, reverse), tile, 0

        return pl.BlockSpec((None, block_steps, block_rows, a.shape[-1]), index)

    def seqjax_recurrence(reverse: Any, *refs: Any) -> None:
        track = pl.program_id(0)
        length = jnp.minimum(steps - chunk_of(track, pl.program_id(2), reverse) * block_steps, block_steps)
        _run_chunk(plan, width, length, reverse[track] > 0, *refs)

    flags = [] if real is None else [real[..., None]]
    inputs = inputs._replace(shared=[a[:, None] for a in inputs.shared])
    input_specs = Inputs(*map(list, map(map, (whole, by_row, by_row, by_step), inputs)))
    carry = [jax.ShapeDtypeStruct(a.shape, jnp.float32) for a in inputs.carry]
    ys = [jax.ShapeDtypeStruct((tracks, steps, rows, len(y) * width), jnp.float32) for y in plan.ys]
    return pl.pallas_call(
        seqjax_recurrence,
        out_shape=(carry, ys),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(tracks, rows // block_rows, chunks),
            in_specs=[[*map(by_step, flags)], input_specs, [*map(whole, matrices)]],
            out_specs=([*map(by_row, carry)], [*map(by_step, ys)]),
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
    )(reverse, flags, inputs, [a.astype(weight_type) for a in matrices])


def _run_chunk(
    plan: Plan,
    width: int,
    length: Array,
    backward: Array,
    flags: Sequence[Any],
    inputs: Inputs,
    matrices: Sequence[Any],
    carry: Sequence[Any],
    ys: Sequence[Any],
) -> None:
    """Takes `length` steps. The block of the final carry stays in place, and holds it between chunks."""
    shape = carry[0].shape[0], width

    def places(refs: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [(ref, pl.ds(start, width)) for ref in refs for start in range(0, ref.shape[-1], width)]

    def load(refs: Sequence[Any], *time: Array) -> list[Array]:
        return [jnp.broadcast_to(ref[*time, :, units], shape) for ref, units in places(refs)]

    def store(refs: Sequence[Any], values: Sequence[Array], *time: Array) -> None:
        for (ref, units), value in zip(places(refs), values, strict=True):
            ref[*time, :, units] = value

    def multiply(index: int, row: list[Array]) -> list[Array]:
        weights = matrices[index][...]
        precision = "highest" if weights.dtype == jnp.float32 else "default"
        vector = jnp.concatenate(row, 1).astype(weights.dtype)
        result = jnp.dot(vector, weights, precision=precision, preferred_element_type=jnp.float32)
        return [result[:, start : start + width] for start in range(0, result.shape[1], width)]

    def step(count: Array, _: None) -> None:
        time = jnp.where(backward, length - 1 - count, count)
        values = load([*inputs.shared, *inputs.context, *carry]) + load(inputs.xs, time)
        known = dict(zip(flat(flat(plan.reads)), values, strict=True))
        real = jnp.broadcast_to(flags[0][time], shape) if flags else None
        unit = jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        full = functools.partial(jnp.full, shape, dtype=jnp.float32)
        new_carry, new_ys = pallas.evaluate(plan, known, real, unit, width, multiply, full)
        store(carry, new_carry)
        store(ys, new_ys, time)

    pl.when(pl.program_id(2) == 0)(lambda: store(carry, load(inputs.carry)))
    jax.lax.fori_loop(jnp.int32(0), length, step, None)
