"""Matrix products in register tiles.

One routine for each panel width serves every kernel and every shape, both for `rows @ weights` and for the
weights' gradients.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqjax.engine.backends.cpu.codegen.maths import bfloat16_pair
from seqjax.engine.backends.cpu.codegen.packing import (
    Weights,
    fill,
    is_paired,
    packed_depth,
    packed_size,
    reader,
    split_columns,
)
from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.llvm import FLOAT, Function, Module, Value
from seqjax.engine.backends.cpu.runtime import column_sharing
from seqjax.engine.ir.nodes import Batch, OuterSum, Product

TALLEST_TILE = 6
PARAMETERS = column_sharing.PRODUCT[2:]
Number = int | Value


class Strided(NamedTuple):
    """A matrix in memory: its first element, and the distance between its rows."""

    start: Value
    row: int


class Routine(NamedTuple):
    vectors: int  # of a panel
    paired: bool  # whether each word of the operands holds two bfloat16 values

    @property
    def name(self) -> str:
        return f"seqjax_multiply_{self.vectors}{'_bfloat16' if self.paired else ''}"

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if not self.paired:
            return a.intrinsic("fma", b, total)
        pairs = (operand.cast("bitcast", "i32") for operand in (a, b))
        return a.code.call(total.type, "llvm.x86.avx512bf16.dpbf16ps.512", total, *pairs)


@functools.cache
def routine_module(routine: Routine, target: Target) -> str:
    """Defines `c = a @ b`, or `c += a @ b`, for some panels of b and c. Each matrix has two strides."""
    module, lanes, vectors = Module(), target.lanes, routine.vectors
    tallest = min(TALLEST_TILE, target.accumulators // vectors)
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


class Operands(NamedTuple):
    """The arguments of a routine, for `c = a @ b`. b and c are cut into panels of columns."""

    rows: Number
    depth: Number
    panels: Number
    accumulate: Number  # whether to add to c
    a: Value
    a_row: int  # this and the like are strides
    a_depth: int
    b: Value
    b_panel: int
    b_depth: int
    c: Value
    c_panel: int
    c_row: int


class _Offsets(NamedTuple):
    """Where one of a batch of products lies, and how many before it have added to the same target."""

    left: Number
    right: Number
    target: Number
    earlier: Number


@contextlib.contextmanager
def _each_of(code: Function, batches: Sequence[Batch]) -> Iterator[_Offsets]:
    offsets = _Offsets(0, 0, 0, 0)
    with contextlib.ExitStack() as loops:
        for batch in batches:
            index = loops.enter_context(code.repeat(batch.size))
            strides = batch.left, batch.right, batch.target, 0 if batch.target else 1
            offsets = _Offsets(*(at + index * stride for at, stride in zip(offsets, strides, strict=True)))
        yield offsets


class Multiplier:
    """Emits products, and notes which routines they need. Paired operands are written to `staging` first."""

    def __init__(self, target: Target, staging: Value, board: Value, members: Value) -> None:
        self.target, self.staging, self.code = target, staging, staging.code
        self.board, self.members = board, members
        self.routines: set[Routine] = set()

    def multiply(
        self,
        product: Product,
        count: Value,
        left: Strided,
        weights: Weights,
        result: Strided,
        backwards: Number,
    ) -> None:
        """Does a product for `count` slots. If each slot has many rows of its own, it goes slot by slot."""
        own_rows = [batch for batch in product.batches if not batch.right and batch.size >= TALLEST_TILE]
        with contextlib.ExitStack() as loops:
            rows: Number = count
            if own_rows:
                slot, rows = loops.enter_context(self.code.range(0, count)), own_rows[-1].size
                left = Strided(left.start + slot * left.row, own_rows[-1].left)
                result = Strided(result.start + slot * result.row, own_rows[-1].target)
            batches = [batch for batch in product.batches if batch not in own_rows[-1:]]
            at = loops.enter_context(_each_of(self.code, batches))
            block = weights._replace(packed=weights.packed + at.right * packed_size(product.matrix))
            left, result = (
                left._replace(start=left.start + at.left),
                result._replace(start=result.start + at.target),
            )
            self._by_weights(product, rows, left, block, result, at.earlier, backwards)

    def _by_weights(
        self,
        product: Product,
        rows: Number,
        a: Strided,
        weights: Weights,
        c: Strided,
        accumulate: Number,
        backwards: Number,
    ) -> None:
        paired, depth = is_paired(product.matrix, self.target), packed_depth(product.matrix, self.target)
        if paired:
            with self.code.range(0, rows) as i:
                fill(self.staging + i * a.row, depth, self.target.lanes, reader(a.start + i * a.row, depth))
            a = a._replace(start=self.staging)
        for panels in split_columns(product.matrix.width, self.target):
            routine, width = Routine(panels.vectors, paired), panels.vectors * self.target.lanes
            unpacked = weights.panels_in_place(panels, self.target)
            first = unpacked * width + panels.first
            operands = Operands(
                rows=rows,
                depth=depth,
                panels=panels.number - unpacked,
                accumulate=accumulate,
                a=a.start,
                a_row=a.row,
                a_depth=product.depth_stride,
                b=weights.packed + first * depth,
                b_panel=width * depth,
                b_depth=width,
                c=c.start + first,
                c_panel=width,
                c_row=c.row,
            )
            if isinstance(unpacked, Value):
                with self.code.when(unpacked > 0):
                    b, results = weights.stored + panels.first, c.start + panels.first
                    in_place = operands._replace(
                        panels=unpacked, b=b, b_panel=width, b_depth=product.matrix.stride, c=results
                    )
                    self._call(routine, backwards, in_place)
            self._call(routine, backwards, operands)

    def add_outer(
        self,
        term: OuterSum,
        width: int,
        count: Value,
        a: Strided,
        b: Strided,
        total: Value,
        accumulate: Number,
    ) -> None:
        """`total = a.T @ b`, or `total += a.T @ b`, where a and b have `count` rows."""
        if paired := term.bfloat16 and self.target.bfloat16:
            half = (count + 1) >> 1
            a = self._fold_rows(a, term.height, count, half, self.staging)
            b = self._fold_rows(b, width, count, half, self.staging + half * a.row)
            count = half
        with _each_of(self.code, term.batches) as at:
            for panels in split_columns(width, self.target):
                panel_width = panels.vectors * self.target.lanes
                operands = Operands(
                    rows=term.height,
                    depth=count,
                    panels=panels.number,
                    accumulate=accumulate + at.earlier,
                    a=a.start + at.left,
                    a_row=term.left_stride,
                    a_depth=a.row,
                    b=b.start + (at.right + panels.first),
                    b_panel=panel_width,
                    b_depth=b.row,
                    c=total + (at.target + panels.first),
                    c_panel=panel_width,
                    c_row=term.target_stride,
                )
                self._call(Routine(panels.vectors, paired), 0, operands)

    def _fold_rows(self, matrix: Strided, width: int, count: Value, half: Value, into: Value) -> Strided:
        """Pairs row i with row `half + i`, or with zeros if there is none."""
        with self.code.range(0, half) as i:
            has_partner = half + i < count
            first, second = (matrix.start + row * matrix.row for row in (i, has_partner.select(half + i, i)))

            def pair(column: Number, lanes: int) -> Value:
                partner = has_partner.select((second + column).load(lanes), self.code.value(0, FLOAT, lanes))
                return bfloat16_pair((first + column).load(lanes), partner)

            fill(into + i * matrix.row, width, self.target.lanes, pair)
        return matrix._replace(start=into)

    def _call(self, routine: Routine, backwards: Number, operands: Operands) -> None:
        self.routines.add(routine)
        address = self.code.address_of(routine.name, *PARAMETERS)
        column_sharing.multiply(self.board, self.members, address, backwards, *operands)
