"""Divides a recurrence among thread blocks.

A *cluster* of blocks takes some rows of one track through all steps. Each block owns some units of every
piece, and keeps its share of the weights in registers and shared memory.

The tensor cores read bfloat16. A float32 operand is therefore written as a sum of bfloat16 *terms*, of 8
significant bits each: two are more exact than the TF32 of XLA's default, and three hold all of a float32.
"""

import dataclasses
from typing import NamedTuple

from seqjax.engine.backends.pallas import Accuracy, Plan, Stage, round_up
from seqjax.engine.loop.refusals import Unsupported

TERMS = {Accuracy.BFLOAT16: 1, Accuracy.DEFAULT: 2, Accuracy.HIGH: 2, Accuracy.FLOAT32: 3}
MAX_BLOCKS = 16  # of a cluster
SHARED_BYTES = 224 * 1024  # of a block's 227 KiB
PADDING_BYTES = 4 * 1024  # for a stage's barriers, and to align its buffers
REGISTER_BYTES = 64 * 1024  # of weights in one warpgroup: half of the registers that it can name
PROCESSORS = 112  # of the H100's 132 that the largest clusters fill
LATENCY = 10  # of a step, in the time that one more row adds to it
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
    rows: int  # of a cluster
    blocks: int  # that share those rows
    units: int  # of a block
    warpgroups: int  # of a block
    terms: int  # of a weight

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
        budget = REGISTER_BYTES * self.warpgroups
        return min(self.terms, budget // max(self.term_bytes(plan), 1))

    def shared_bytes(self, plan: Plan) -> int:
        buffers = sum(
            2 * depth * self.columns + 4 * height * self.rows * (1 if gathers else 2) + PADDING_BYTES
            for gathers, height, depth in map(self.shape, plan.stages)
        )
        return buffers + (self.terms - self.register_terms(plan)) * self.term_bytes(plan)

    def fits(self, plan: Plan) -> bool:
        """Without a product, blocks share nothing and need no cluster."""
        if not plan.stages:
            return True
        return self.blocks <= MAX_BLOCKS and self.columns >= 16 and self.shared_bytes(plan) <= SHARED_BYTES


def candidates(plan: Plan) -> list[Tiling]:
    """The tilings that fit and have the most blocks, which is fastest. Raises `Unsupported` if none fits."""
    for units, warpgroups in [(16, 1), (32, 2)]:
        blocks = -(-plan.width // units)
        every = [Tiling(rows, blocks, units, warpgroups, TERMS[plan.accuracy]) for rows in (8, 16)]
        if found := [tiling for tiling in every if tiling.fits(plan)]:
            return found
    raise Unsupported(f"the recurrent weights of {plan.width} units do not fit in a cluster of thread blocks")


def choose(plan: Plan, rows: int, tracks: int) -> Tiling:
    """Fewer rows make a step shorter, until there are more clusters than the chip can run at once."""

    def time(tiling: Tiling) -> int:
        blocks_a_processor = min(max(512 // tiling.width, 1), 4)  # as many as its registers hold
        at_once = max(PROCESSORS * blocks_a_processor // tiling.blocks, 1)
        clusters = tracks * -(-rows // tiling.rows)
        return -(-clusters // at_once) * (LATENCY + tiling.rows)

    return min(candidates(plan), key=time)
