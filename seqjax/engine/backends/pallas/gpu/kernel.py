"""The kernel: each warpgroup takes its units of some rows through all steps, with the carry in registers."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqjax.engine.backends import pallas
from seqjax.engine.backends.pallas import Operands, Plan
from seqjax.engine.backends.pallas.gpu import cluster, products
from seqjax.engine.backends.pallas.gpu.tiling import Tiling
from seqjax.engine.loop.step import flat

# An exact division branches, which would keep a thread from working on several gates at once.
POINTWISE = pallas.POINTWISE | {"logistic": lambda x: jnp.square(jax.lax.rsqrt(1 + jnp.exp(-x)))}


def call(plan: Plan, tiling: Tiling, steps: int, operands: Operands) -> tuple[list[Array], list[Array]]:
    """The final carry and the ys, from operands that fill at least one tile of rows."""
    reverse, real, inputs, matrices = operands
    tracks, rows, _ = inputs.carry[0].shape
    shared = [jnp.repeat(a[:, None], tiling.rows, 1) for a in inputs.shared]
    weights = [
        products.packed(matrix, stage, tiling) for matrix, stage in zip(matrices, plan.stages, strict=True)
    ]
    arrays, structure = jax.tree.flatten(Operands(reverse, real, inputs._replace(shared=shared), weights))
    shapes = [a.shape for a in inputs.carry] + [(tracks, steps, rows, len(y) * tiling.width) for y in plan.ys]
    scratch = [products.scratch(stage, tiling, tiling.register_terms(plan)) for stage in plan.stages]

    def carry_and_ys(results: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(results[: len(plan.carry)]), list(results[len(plan.carry) :])

    def seqjax_recurrence(*refs: Any, scratch: Sequence[Any]) -> None:
        sources = jax.tree.unflatten(structure, refs[: len(arrays)])
        _run_tile(plan, tiling, steps, sources, *carry_and_ys(refs[len(arrays) :]), scratch)

    grid = {"track": tracks, "tile": -(-rows // tiling.rows)}
    together = {cluster.AXIS: tiling.blocks}
    if not plan.stages or tiling.blocks == 1:
        grid, together = grid | together, {}
    results = plgpu.kernel(
        seqjax_recurrence,
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        scratch_types={"scratch": scratch},
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple(together.values()),
        cluster_names=tuple(together),
        num_threads=tiling.warpgroups,
        thread_name=products.WARPGROUP_AXIS,
        # `Multiplier` places its own barriers, and nothing else in shared memory needs any.
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True
        ),
    )(*arrays)
    return carry_and_ys(results)


class _Tile:
    """One warpgroup's share of every piece, `[units, rows]`."""

    def __init__(self, tiling: Tiling, rows: int) -> None:
        units = tiling.units // tiling.warpgroups
        self.shape, self.width = (units, tiling.rows), tiling.width
        self.track, self.block = jax.lax.axis_index("track"), jax.lax.axis_index(cluster.AXIS)
        self.first_unit = self.block * tiling.units + jax.lax.axis_index(products.WARPGROUP_AXIS) * units
        # The last tile overlaps the one before it, and writes the same values there.
        first_row = jnp.minimum(jax.lax.axis_index("tile") * tiling.rows, rows - tiling.rows)
        self.rows = pl.ds(first_row, tiling.rows)

    def of_track(self, ref: Any) -> Any:
        return ref.at[self.track if ref.shape[0] > 1 else 0]

    def windows(self, refs: Sequence[Any], *time: Array, rows: Any = None) -> list[Any]:
        """This tile of every piece of `refs`, which are `[G or 1, *time, B, pieces * width]`."""
        return [
            self.of_track(ref).at[*time, rows or self.rows, pl.ds(start + self.first_unit, self.shape[0])].T
            for ref in refs
            for start in range(0, ref.shape[-1], self.width)
        ]

    def load(self, refs: Sequence[Any], *time: Array, rows: Any = None) -> list[Array]:
        return [products.load(window) for window in self.windows(refs, *time, rows=rows)]

    def store(self, refs: Sequence[Any], values: Sequence[Array], *time: Array) -> None:
        for window, value in zip(self.windows(refs, *time), values, strict=True):
            products.store(window, value)

    def load_flags(self, ref: Any, time: Array) -> Array:
        flags = products.load(self.of_track(ref).at[time, self.rows], products.LAYOUT.reduce(0))
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(flags, self.shape, [1]), products.LAYOUT)


def _run_tile(
    plan: Plan,
    tiling: Tiling,
    steps: int,
    operands: Operands,
    final_carry: Sequence[Any],
    ys: Sequence[Any],
    scratch: Sequence[Any],
) -> None:
    """Global memory is a step ahead for reads and a step behind for writes, so that no step waits for it."""
    reverse, real, inputs, weights = operands
    tile = _Tile(tiling, inputs.carry[0].shape[1])
    multipliers = [
        products.Multiplier(stage, tiling, ref.at[tile.track, tile.block], memory)
        for stage, ref, memory in zip(plan.stages, weights, scratch, strict=True)
    ]
    fixed = tile.load(inputs.shared, rows=slice(None)) + tile.load(inputs.context)
    unit = tile.first_unit + plgpu.broadcasted_iota(jnp.int32, tile.shape, 0, layout=products.LAYOUT)
    full = functools.partial(products.full, tile.shape)
    backward = reverse[tile.track] > 0

    def time_of(count: Array) -> Array:
        count = jnp.minimum(jnp.maximum(count, 0), steps - 1)
        return jnp.where(backward, steps - 1 - count, count)

    def load_step(count: Array) -> tuple[list[Array], Array | None]:
        time = time_of(count)
        return tile.load(inputs.xs, time), None if real is None else tile.load_flags(real, time)

    def step(count: Array, state: Any) -> Any:
        carry, (xs, flags), last_ys = state

        @functools.cache  # it runs once: while the last product waits, or else at the end
        def transfer() -> Any:
            upcoming = load_step(count + 1)
            tile.store(ys, last_ys, time_of(count - 1))  # the first step's are zeros, soon overwritten
            return upcoming

        def multiply(index: int, row: list[Array]) -> list[Array]:
            return multipliers[index](row, count, transfer if index == len(multipliers) - 1 else lambda: None)

        known = dict(zip(flat(flat(plan.reads)), [*fixed, *carry, *xs], strict=True))
        carry, new_ys = pallas.evaluate(plan, known, flags, unit, tiling.width, multiply, full, POINTWISE)
        return carry, transfer(), new_ys

    start = tile.load(inputs.carry), load_step(jnp.int32(0)), [full(0) for _ in flat(plan.ys)]
    carry, _, last_ys = jax.lax.fori_loop(jnp.int32(0), jnp.int32(steps), step, start)
    tile.store(ys, last_ys, time_of(jnp.int32(steps - 1)))
    tile.store(final_carry, carry)
    for multiplier in multipliers:
        multiplier.close()
