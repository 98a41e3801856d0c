"""Matrix products in register tiles, and the packing of weights into the panels that they read.

A *panel* is a strip of columns as wide as a tile. One routine for each panel width serves every kernel and
every shape, both for `rows @ weights` and for the weights' gradients.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from seqjax.engine.cpu.graph import Matrix
from seqjax.engine.cpu.host import Target
from seqjax.engine.cpu.ir import FLOAT, INT, Function, Module, Value
from seqjax.engine.cpu.passes import columns, copy, lanes_for

MAX_TILE_ROWS = 6
FLOATS = "float*"


class Strided(NamedTuple):
    """A matrix in memory: its first element, and the distances between its rows and along them."""

    start: Value
    row: Any
    column: Any = 1


class Panels(NamedTuple):
    """`count` panels of `vectors` vectors each, from column `first` on."""

    first: int
    count: int  # type: ignore[assignment]
    vectors: int


def split_columns(width: int, target: Target) -> Iterator[Panels]:
    """Covers `width` columns with as few panels as possible, of nearly equal widths."""
    vectors = -(-width // target.lanes)
    count = -(-vectors // target.tile_vectors)
    narrow, wide_count = divmod(vectors, count)
    if wide_count:
        yield Panels(0, wide_count, narrow + 1)
    yield Panels(wide_count * (narrow + 1) * target.lanes, count - wide_count, narrow)


def routine_name(vectors: int) -> str:
    return f"seqjax_multiply_{vectors}"


@functools.cache
def routine(vectors: int, target: Target) -> str:
    """The module of `c (+)= a @ b` for some panels of b and c. Its parameters are named below."""
    module, lanes = Module(), target.lanes
    tallest = min(MAX_TILE_ROWS, target.accumulators // vectors)
    with module.function(routine_name(vectors), *[INT] * 4, *[FLOATS, INT, INT] * 3) as code:
        rows, depth, panels, accumulate, a, a_row, a_depth, b, b_panel, b_depth, c, c_panel, c_row = (
            code.parameters
        )

        def tile(height: int, a: Value, b: Value, c: Value) -> None:
            cells = [(r, v) for r in range(height) for v in range(vectors)]
            sums = {cell: code.variable(code.value(0, FLOAT, lanes)) for cell in cells}
            a_rows, c_rows = (
                [start + stride * r for r in range(height)] for start, stride in [(a, a_row), (c, c_row)]
            )
            with code.range(0, depth) as k:
                b_now, a_offset = b + k * b_depth, k * a_depth
                weights = [(b_now + v * lanes).load(lanes) for v in range(vectors)]
                for r in range(height):
                    x = a_rows[r][a_offset].splat(lanes)
                    for v in range(vectors):
                        sums[r, v].set(x.intrinsic("fma", weights[v], sums[r, v].get()))
            with code.when(accumulate.differs(0)):
                for r, v in cells:
                    sums[r, v].add((c_rows[r] + v * lanes).load(lanes))
            for r, v in cells:
                (c_rows[r] + v * lanes).store(sums[r, v].get())

        # Tiles of nearly equal heights: 8 rows are 4 + 4, since a tile of 2 would wait on memory.
        tiles = (rows + (tallest - 1)) // tallest
        short, tall_count = rows // tiles, rows % tiles
        with code.range(0, panels) as panel, code.range(0, tiles) as i:
            first, height = i * short + i.at_most(tall_count), (i < tall_count).select(short + 1, short)
            operands = a + first * a_row, b + panel * b_panel, c + panel * c_panel + first * c_row
            for candidate in range(1, tallest + 1):
                with code.when(height.equals(candidate)):
                    tile(candidate, *operands)
    return str(module)


class Multiplier:
    """Emits products into one function, and notes which routines they need."""

    def __init__(self, code: Function, target: Target) -> None:
        self.code, self.target = code, target
        self.routines: set[int] = set()

    def _call(self, panels: Panels, rows: Any, depth: Any, accumulate: bool, *operands: Any) -> None:
        self.routines.add(panels.vectors)
        self.code.call("void", routine_name(panels.vectors), rows, depth, panels.count, accumulate, *operands)

    def by_weights(
        self, rows: Value, a: Strided, packed: Value, matrix: Matrix, c: Strided, backwards: Value
    ) -> None:
        """`c = a @ matrix`. Taking the panels `backwards` every other time finds the last ones still in cache."""
        for panels in split_columns(matrix.width, self.target):
            width = panels.vectors * self.target.lanes
            first = backwards.select((panels.count - 1) * width, 0) + panels.first
            onward = backwards.select(-width, width)
            b = packed + first * matrix.depth, onward * matrix.depth, width
            self._call(panels, rows, matrix.depth, False, *a, *b, c.start + first, onward, c.row)

    def add_outer(self, count: Value, a: Strided, b: Strided, c: Strided, height: int, width: int) -> None:
        """`c += a.T @ b`, where a and b have `count` rows and c is `[height, width]`."""
        for panels in split_columns(width, self.target):
            onward = panels.vectors * self.target.lanes
            b_and_c = b.start + panels.first, onward, b.row, c.start + panels.first, onward, c.row
            self._call(panels, height, count, True, a.start, a.column, a.row, *b_and_c)


def pack(source: Value, packed: Value, matrix: Matrix, target: Target, share: Value, shares: Value) -> None:
    """Copies every `shares`-th panel of a matrix, so that each is `[depth, panel width]` and contiguous."""
    code = source.code
    for first, count, vectors in split_columns(matrix.width, target):
        stride = vectors * target.lanes
        full = min(count, (matrix.width - first) // stride)
        for start, stop, width in [(0, full, stride), (full, count, matrix.width - first - full * stride)]:
            if start == stop:
                continue
            with code.range(share + start, stop, shares) as panel:
                column = panel * stride + first
                into = Strided(packed + column * matrix.depth, stride)
                if matrix.transposed:
                    _transpose(
                        Strided(source + column * matrix.depth, matrix.depth),
                        into,
                        width,
                        matrix.depth,
                        target,
                    )
                else:
                    with code.range(0, matrix.depth) as k:
                        copy(source + k * matrix.width + column, into.start + k * stride, width, target.lanes)


def _transpose(source: Strided, into: Strided, height: int, width: int, target: Target) -> None:
    """Transposes `[height, width]` in square blocks, each by rounds of interleaving its rows."""
    code, size = source.start.code, lanes_for(min(height, width), min(target.lanes, 8))
    interleavings = [[i // 2 + half + size * (i % 2) for i in range(size)] for half in (0, size // 2)]
    with columns(code, width, size) as (left, _), columns(code, height, size) as (top, _):
        corner = source.start + top * source.row + left
        rows = [(corner + i * source.row).load(size) for i in range(size)]
        for _ in range(size.bit_length() - 1):
            rows = [
                a.shuffle(b, picks)
                for a, b in zip(rows, rows[size // 2 :], strict=False)
                for picks in interleavings
            ]
        corner = into.start + left * into.row + top
        for i, row in enumerate(rows):
            (corner + i * into.row).store(row)
