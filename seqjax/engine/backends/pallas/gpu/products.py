"""A product on the tensor cores, across the blocks of a cluster.

The weights are the tall operand and the rows the narrow one, so a cluster wastes nothing on as few as 8 rows.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from seqjax.engine.backends.pallas import Stage
from seqjax.engine.backends.pallas.gpu import cluster
from seqjax.engine.backends.pallas.gpu.tiling import Tiling

WARPGROUP_AXIS = "warpgroup"
# A `[units, rows]` tile, element by element: a warp takes 8 units of 4 rows, which are whole sectors of
# global memory and all different banks of shared memory.
LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 8), (8, 4), (1,))), warp_dims=(-5, -4), lane_dims=(-3, -2), vector_dim=-1
)


def full(shape: tuple[int, ...], value: float, dtype: Any = jnp.float32) -> Array:
    return plgpu.layout_cast(jnp.full(shape, value, dtype), LAYOUT)


def load(ref: Any, layout: Any = LAYOUT) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]


def store(ref: Any, value: Array) -> None:
    """To global memory. From jax 0.12, an assignment there must fill whole cache lines."""
    if hasattr(plgpu, "store"):
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def packed(matrix: Array, stage: Stage, tiling: Tiling) -> Array:
    """A stage's weights as bfloat16 `[G, blocks, terms, height, depth]`."""
    gathers, height, depth = tiling.shape(stage)
    by_block = (tiling.blocks, tiling.units)
    a = matrix.reshape(len(matrix), len(stage.row), *by_block, len(stage.reads), *by_block)
    if gathers:
        a = jnp.einsum("gibuocv->gcovbiu", a).reshape(
            len(a), tiling.blocks, len(stage.reads) * tiling.units, -1
        )
    else:
        a = jnp.einsum("gibuocv->gbcoviu", a).reshape(
            len(a), tiling.blocks, -1, len(stage.row) * tiling.units
        )
    a = jnp.pad(a, [(0, 0), (0, 0), (0, height - a.shape[2]), (0, depth - a.shape[3])])
    # XLA may drop a conversion to bfloat16 and back, but never this.
    rounded = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=7)
    return jnp.stack(_terms(a, tiling.terms, rounded), 2)


def _terms(a: Array, count: int, rounded: Callable[[Array], Array]) -> list[Array]:
    """bfloat16 arrays, each holding what those before it lost of `a`."""
    terms = [rounded(a)]
    for _ in range(count - 1):
        a = a - terms[-1].astype(jnp.float32)
        terms.append(rounded(a))
    return [term.astype(jnp.bfloat16) for term in terms]


def _operand_transforms(tiling: Tiling) -> tuple[Any, ...]:
    return plgpu.TilingTransform((8, tiling.columns)), plgpu.SwizzleTransform(2 * tiling.columns)


def _result_transforms(tiling: Tiling) -> tuple[Any, ...]:
    return (plgpu.SwizzleTransform(4 * tiling.rows),)


def scratch(stage: Stage, tiling: Tiling, register_terms: int) -> dict[str, Any]:
    """The shared memory of a `Multiplier`."""
    gathers, height, depth = tiling.shape(stage)
    operand = functools.partial(plgpu.SMEM, dtype=jnp.bfloat16, transforms=_operand_transforms(tiling))
    result = functools.partial(plgpu.SMEM, dtype=jnp.float32, transforms=_result_transforms(tiling))
    types = {
        "row": operand((depth, tiling.columns)),
        "result": result((height, tiling.rows)),
        "weights": [operand((height, depth)) for _ in range(tiling.terms - register_terms)],
        "loaded": plgpu.Barrier(),
        "together": plgpu.Barrier(num_arrivals=tiling.warpgroups),
    }
    if tiling.blocks > 1:
        types["mailbox"] = cluster.Mailbox.scratch(tiling.warpgroups)
        if not gathers:
            types["inbox"] = result(((tiling.blocks - 1) * len(stage.reads) * tiling.units, tiling.rows))
    return types


class Multiplier:
    """One warpgroup's part in a stage. Its pieces are float32 `[its units, rows]`."""

    def __init__(self, stage: Stage, tiling: Tiling, weights: Any, scratch: dict[str, Any]) -> None:
        """Brings the block's `weights`, `[terms, height, depth]` in global memory, onto the chip."""
        self.stage, self.tiling, self.scratch = stage, tiling, scratch
        self.gathers, height, depth = tiling.shape(stage)
        self.block, self.warpgroup = jax.lax.axis_index(cluster.AXIS), jax.lax.axis_index(WARPGROUP_AXIS)
        self.height = height // tiling.warpgroups
        self.outputs = pl.ds(self.warpgroup * self.height, self.height)
        in_memory = scratch["weights"]
        register_terms = tiling.terms - len(in_memory)

        @pl.when(self.warpgroup == 0)
        def _() -> None:
            for term, ref in enumerate(in_memory, register_terms):
                plgpu.copy_gmem_to_smem(weights.at[term], ref, scratch["loaded"])
                plgpu.barrier_wait(scratch["loaded"])
            used = len(stage.row) * (tiling.width if self.gathers else tiling.units)
            if used < depth:
                scratch["row"][used:] = full((depth - used, tiling.columns), 0, jnp.bfloat16)

        self.terms = [load(weights.at[t, self.outputs], plgpu.Layout.WGMMA) for t in range(register_terms)]
        self.terms += [ref.at[self.outputs] for ref in in_memory]
        self.mailbox = None
        if tiling.blocks > 1:
            slot_rows = len(stage.row if self.gathers else stage.reads) * tiling.units
            self.mailbox = cluster.Mailbox(tiling.blocks, tiling.warpgroups, slot_rows, **scratch["mailbox"])
            self.mailbox.open()
            if self.gathers:
                self.mailbox.release()

    def __call__(self, row: Sequence[Array], count: Array, meanwhile: Callable[[], None]) -> list[Array]:
        """The pieces of the result. `count` numbers the call; `meanwhile` runs while it would wait."""
        if self.mailbox is None:
            self._write_row(row, 0)
            meanwhile()
            self._write_result(self._multiply())
            return self._read(self.scratch["result"], 0)
        return (self._gather if self.gathers else self._scatter)(self.mailbox, row, count, meanwhile)

    def close(self) -> None:
        """A block must not end while its messages are on their way."""
        if self.mailbox is not None:
            if not self.gathers:
                self._synchronize()
                self.mailbox.release()
            self.mailbox.acquire()

    def _gather(
        self, mailbox: cluster.Mailbox, row: Sequence[Array], count: Array, meanwhile: Callable[[], None]
    ) -> list[Array]:
        mailbox.acquire()
        self._write_row(row, self.block)
        mailbox.gather(self.scratch["row"], _operand_transforms(self.tiling))
        meanwhile()
        mailbox.wait(count)
        self._write_result(self._multiply())
        mailbox.release()
        return self._read(self.scratch["result"], 0)

    def _scatter(
        self, mailbox: cluster.Mailbox, row: Sequence[Array], count: Array, meanwhile: Callable[[], None]
    ) -> list[Array]:
        outbox, inbox = self.scratch["result"], self.scratch["inbox"]
        self._write_row(row, 0)
        mailbox.release()
        partial_sums = self._multiply()
        mailbox.acquire()
        self._write_result(partial_sums, for_copies=True)
        mailbox.scatter(outbox, inbox, _result_transforms(self.tiling))
        meanwhile()
        own = self._read(outbox, self.block)
        mailbox.wait(count)
        others = [self._read(inbox, slot) for slot in range(self.tiling.blocks - 1)]
        return list(map(_sum, zip(own, *others, strict=True)))

    def _place(self, slot: Array | int, piece: int, pieces: int) -> Any:
        """This warpgroup's rows of a buffer that holds, slot by slot, a block's units of several pieces."""
        units = self.tiling.units // self.tiling.warpgroups
        return pl.ds(((slot * pieces + piece) * self.tiling.warpgroups + self.warpgroup) * units, units)

    def _write_row(self, row: Sequence[Array], slot: Array | int) -> None:
        for index, piece in enumerate(row):
            terms = _terms(piece, self.tiling.row_terms, lambda a: a.astype(jnp.bfloat16))
            self.scratch["row"][self._place(slot, index, len(row))] = jnp.concatenate(terms, 1)
        self._synchronize(for_copies=True)

    def _multiply(self) -> Array:
        rows, columns = self.tiling.rows, self.tiling.columns

        def accumulate(total: Any) -> Array:
            for term in reversed(self.terms):
                plgpu.wgmma(total, term, self.scratch["row"])
            return total[...]

        total = pl.run_scoped(accumulate, plgpu.ACC((self.height, columns), jnp.float32))
        return _sum([total[:, start : start + rows] for start in range(0, columns, rows)])

    def _write_result(self, value: Array, for_copies: bool = False) -> None:
        self.scratch["result"][self.outputs] = value
        self._synchronize(for_copies)

    def _read(self, buffer: Any, slot: Array | int) -> list[Array]:
        pieces = len(self.stage.reads)
        return [load(buffer.at[self._place(slot, index, pieces)]) for index in range(pieces)]

    def _synchronize(self, for_copies: bool = False) -> None:
        """Shows the block's writes to its threads and, `for_copies`, to the copy engine and tensor cores."""
        if for_copies:
            plgpu.commit_smem()  # which is also a barrier of one warpgroup
        if not for_copies or self.tiling.warpgroups > 1:
            plgpu.barrier_arrive(self.scratch["together"])
            plgpu.barrier_wait(self.scratch["together"])


def _sum(arrays: Sequence[Array]) -> Array:
    """Adds pairwise, so that few additions wait for one another."""
    half = len(arrays) // 2
    return operator.add(_sum(arrays[:half]), _sum(arrays[half:])) if half else arrays[0]
