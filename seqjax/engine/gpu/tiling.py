"""Divides a recurrence among thread blocks.

A *cluster* of blocks takes some rows of one track through all steps. Each block owns some units of every
piece, and keeps its share of the weights in registers and shared memory.

The tensor cores read bfloat16. A float32 operand is therefore written as a sum of bfloat16 *terms*, of 8
significant bits each: two are more exact than the TF32 of XLA's default, and three hold all of a float32.
"""

import dataclasses
import os
from typing import NamedTuple

from seqjax.engine.pieces import Plan, Stage, round_up
from seqjax.engine.step import Unsupported

MAX_BLOCKS = 16  # of a cluster
SHARED_BYTES = 220 * 1024  # of a block's 227 KiB; the rest is for barriers and alignment
REGISTER_BYTES = 64 * 1024  # of weights in one warpgroup: half of the registers that it can name
PROCESSORS = 112  # that large clusters can fill, of the H100's 132
TILE = 64  # results of one tensor-core instruction, for each row


class Shape(NamedTuple):
    """One block's part of a product: `[height, depth]` weights times `[depth, rows]`.

    Blocks exchange the narrower side. They either gather the whole row and compute their own units of the
    result, or multiply their own units of the row and scatter partial sums to the owners of the result.
    """

    gathers: bool
    height: int
    depth: int


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Attributes:
    rows: of a cluster.
    blocks: that share those rows.
    units: of a block.
    warpgroups: of a block.
    terms: of a weight.
    """

    rows: int
    blocks: int
    units: int
    warpgroups: int
    terms: int

    @property
    def width(self) -> int:
        return self.blocks * self.units

    @property
    def row_terms(self) -> int:
        """The terms of a row lie side by side, and their number must be a power of two."""
        return 4 if self.terms == 3 else self.terms

    @property
    def columns(self) -> int:
        return self.row_terms * self.rows

    def shape(self, stage: Stage) -> Shape:
        gathers = len(stage.row) <= len(stage.reads)
        height = len(stage.reads) * (self.units if gathers else self.width)
        depth = len(stage.row) * (self.width if gathers else self.units)
        return Shape(gathers, round_up(height, TILE * self.warpgroups), round_up(depth, self.columns))

    def term_bytes(self, plan: Plan) -> int:
        """Of one term of all of a block's weights."""
        return sum(2 * shape.height * shape.depth for shape in map(self.shape, plan.stages))

    def register_terms(self, plan: Plan) -> int:
        """How many terms of the weights are held in registers. The rest are in shared memory."""
        budget = REGISTER_BYTES * min(self.warpgroups, 2)
        return min(self.terms, budget // max(self.term_bytes(plan), 1), int(os.environ.get("RT", 9)))

    def shared_bytes(self, plan: Plan) -> int:
        buffers = sum(
            2 * depth * self.columns + 4 * height * self.rows * (1 if gathers else 2)
            for gathers, height, depth in map(self.shape, plan.stages)
        )
        return buffers + (self.terms - self.register_terms(plan)) * self.term_bytes(plan)


def candidates(plan: Plan) -> list[Tiling]:
    """The tilings that fit on the chip. Raises `Unsupported` if none does."""
    every = (
        Tiling(rows, -(-plan.width // units), units, warpgroups, plan.accuracy.value)
        for units, warpgroups in [(16, 1), (32, 1), (32, 2), (64, 2), (64, 4)]
        for rows in (8, 16, 32)
    )
    found = [
        tiling
        for tiling in every
        if not plan.stages
        or (
            tiling.blocks <= MAX_BLOCKS
            and 16 <= tiling.columns <= 64
            and tiling.shared_bytes(plan) <= SHARED_BYTES
        )
    ]
    if not found:
        raise Unsupported(
            f"the recurrent weights of {plan.width} units do not fit in a cluster of thread blocks"
        )
    return found


def choose(plan: Plan, rows: int, tracks: int) -> Tiling:
    """The tiling that should take the least time."""
    if forced := os.environ.get("TILING"):
        r, u, w = map(int, forced.split(","))
        return next(t for t in candidates(plan) if (t.rows, t.units, t.warpgroups) == (r, u, w))
    return min(candidates(plan), key=lambda tiling: _cycles(plan, tiling, rows, tracks))


def _cycles(plan: Plan, tiling: Tiling, rows: int, tracks: int) -> float:
    clusters = tracks * -(-rows // tiling.rows)
    waves = -(-clusters // max(PROCESSORS // tiling.blocks, 1))
    products = tiling.terms * tiling.term_bytes(plan) / 2048 * max(16, tiling.columns / 2)
    pointwise = tiling.units * tiling.rows * (1.2 if tiling.warpgroups > 1 else 1.5)
    exchanges = 600 * len(plan.stages) * (tiling.blocks > 1)
    return waves * (300 + products + pointwise + exchanges)
