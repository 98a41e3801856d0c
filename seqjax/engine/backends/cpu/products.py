"""Matrix products in register tiles.

One routine for each panel width serves every kernel and every shape, both for `rows @ weights` and for the
weights' gradients.
"""

import functools
from typing import Any, NamedTuple

from seqjax.engine.backends.cpu import team
from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.ir import FLOAT, Module, Value
from seqjax.engine.backends.cpu.maths import bfloat16_pair
from seqjax.engine.backends.cpu.packing import Weights, is_paired, packed_depth, reader, split_columns
from seqjax.engine.backends.cpu.passes import fill
from seqjax.engine.vectors.graph import Total

MAX_TILE_ROWS = 6
PARAMETERS = team.PRODUCT[2:]


class Strided(NamedTuple):
    """A matrix in memory: its first element, and the distance between its rows."""

    start: Value
    row: int


class Routine(NamedTuple):
    vectors: int  # of a panel
    paired: bool  # whether each word of the operands holds two bfloat16 values

    @property
    def name(self) -> str:
        return f"seqjax_multiply_{self.vectors}{'_bfloat16' * self.paired}"

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if not self.paired:
            return a.intrinsic("fma", b, total)
        pairs = (operand.cast("bitcast", "i32") for operand in (a, b))
        return a.code.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)


@functools.cache
def routine_module(routine: Routine, target: Target) -> str:
    """Defines `c = a @ b`, or `c += a @ b`, for some panels of b and c. Each matrix has two strides."""
    module, lanes, vectors = Module(), target.lanes, routine.vectors
    tallest = min(MAX_TILE_ROWS, target.accumulators // vectors)
    with module.function(routine.name, *PARAMETERS) as code:
        rows, depth, panels, accumulate, *matrices = code.parameters
        a, a_row, a_depth, b, b_panel, b_depth, c, c_panel, c_row = matrices

        def tile(height: int, a: Value, b: Value, c: Value) -> None:
            cells = [(r, v) for r in range(height) for v in range(vectors)]
            sums = {cell: code.variable(code.value(0, FLOAT, lanes)) for cell in cells}
            a_rows = [a + a_row * r for r in range(height)]
            results = {(r, v): c + c_row * r + v * lanes for r, v in cells}
            with code.when(accumulate.differs(0)):
                for result in results.values():
                    code.prefetch(result, write=True)
            with code.range(0, depth) as k:
                b_now, a_offset = b + k * b_depth, k * a_depth
                weights = [(b_now + v * lanes).load(lanes) for v in range(vectors)]
                for r in range(height):
                    x = a_rows[r][a_offset].splat(lanes)
                    for v in range(vectors):
                        sums[r, v].set(routine.multiply_add(x, weights[v], sums[r, v].get()))
            with code.when(accumulate.differs(0)):
                for cell in cells:
                    sums[cell].add(results[cell].load(lanes))
            for cell in cells:
                results[cell].store(sums[cell].get())

        # Tiles of nearly equal heights: 8 rows are 4 + 4, since a tile of 2 would wait on memory.
        tiles = (rows + (tallest - 1)) // tallest
        short, tall_ones = rows // tiles, rows % tiles
        with code.range(0, panels) as panel, code.range(0, tiles) as i:
            first, height = i * short + i.at_most(tall_ones), (i < tall_ones).select(short + 1, short)
            operands = a + first * a_row, b + panel * b_panel, c + panel * c_panel + first * c_row
            for candidate in range(1, tallest + 1):
                with code.when(height.equals(candidate)):
                    tile(candidate, *operands)
    return str(module)


class Multiplier:
    """Emits products, and notes which routines they need. Paired operands are written to `staging` first."""

    def __init__(self, target: Target, staging: Value, board: Value, members: Value) -> None:
        self.target, self.staging, self.code = target, staging, staging.code
        self.board, self.members = board, members
        self.routines: set[Routine] = set()

    def by_weights(self, rows: Value, a: Strided, weights: Weights, c: Strided, backwards: Value) -> None:
        """`c = a @ weights`."""
        matrix = weights.matrix
        paired, depth = is_paired(matrix, self.target), packed_depth(matrix, self.target)
        if paired:
            with self.code.range(0, rows) as i:
                fill(self.staging + i * a.row, depth, self.target.lanes, reader(a.start + i * a.row, depth))
            a = a._replace(start=self.staging)
        for panels in split_columns(matrix.width, self.target):
            routine, width = Routine(panels.vectors, paired), panels.vectors * self.target.lanes
            skipped, results = weights.panels_in_place(panels, self.target), c.start + panels.first
            if isinstance(skipped, Value):
                with self.code.when(skipped > 0):
                    b = weights.stored + panels.first, width, matrix.width
                    self._call(routine, backwards, rows, depth, skipped, 0, *a, 1, *b, results, width, c.row)
            b = weights.packed + (skipped * width + panels.first) * depth, width * depth, width
            rest, results = panels.number - skipped, results + skipped * width
            self._call(routine, backwards, rows, depth, rest, 0, *a, 1, *b, results, width, c.row)

    def add_outer(
        self, count: Value, a: Strided, b: Strided, c: Strided, total: Total, accumulate: Any
    ) -> None:
        """`c = a.T @ b`, or `c += a.T @ b`, where a and b have `count` rows."""
        if paired := total.bfloat16 and self.target.bfloat16:
            half = (count + 1) >> 1
            a = self._fold_rows(a, total.height, count, half, self.staging)
            b = self._fold_rows(b, total.width, count, half, self.staging + half * a.row)
            count = half
        for panels in split_columns(total.width, self.target):
            onward = panels.vectors * self.target.lanes
            b_and_c = b.start + panels.first, onward, b.row, c.start + panels.first, onward, c.row
            sizes = total.height, count, panels.number
            self._call(Routine(panels.vectors, paired), 0, *sizes, accumulate, a.start, 1, a.row, *b_and_c)

    def _fold_rows(self, matrix: Strided, width: int, count: Value, half: Value, into: Value) -> Strided:
        """Pairs row i with row `half + i`, or with zeros if there is none."""
        with self.code.range(0, half) as i:
            has_partner = half + i < count
            first, second = (matrix.start + row * matrix.row for row in (i, has_partner.select(half + i, i)))

            def pair(column: Value, lanes: int) -> Value:
                partner = has_partner.select((second + column).load(lanes), self.code.value(0, FLOAT, lanes))
                return bfloat16_pair((first + column).load(lanes), partner)

            fill(into + i * matrix.row, width, self.target.lanes, pair)
        return matrix._replace(start=into)

    def _call(self, routine: Routine, backwards: Any, *arguments: Any) -> None:
        self.routines.add(routine)
        address = self.code.address_of(routine.name, *PARAMETERS)
        team.multiply(self.board, self.members, address, backwards, *arguments)
