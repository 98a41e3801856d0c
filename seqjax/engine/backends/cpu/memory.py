"""Where a kernel finds everything: its operands and results, and the layout of its working memory.

With B rows, T steps, G tracks and P parts a track, all float32 unless marked:

    operands   settings int32 [6 + G]: the fields of `Settings`, then each track's direction, 1 or -1
               mask bool [B, T, G or 1];  order and counts int32 [G or 1, B]: rows by real steps, and those
               shared [G, n];  context and carry [B, G, n];  xs [B, T, G or 1, n]
    results    carry [B, G, n];  ys [B, T, G, n];  totals [P, G, height, padded width]
               packed weights [G, n];  scratch [P, G, n]
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from seqjax.engine.backends.cpu import team
from seqjax.engine.backends.cpu.ir import INT, Value
from seqjax.engine.backends.cpu.plan import Plan
from seqjax.engine.backends.cpu.runtime import Array, array_at
from seqjax.engine.loop.step import flat
from seqjax.engine.vectors.graph import Matrix, Operand, Product, Source
from seqjax.engine.vectors.translate import Program

LINE = 16  # floats in a cache line, and a multiple of every vector
SETTINGS, MASK, ORDER, COUNTS, FIRST_INPUT = range(5)


class Settings(NamedTuple):
    """How a call divides its work. They are operands, so one kernel serves every batch size and length."""

    threads: Any
    parts: Any  # of each track; a part is a share of the rows
    members: Any  # of the team of threads that runs each part
    tile_rows: Any  # how many rows of a part advance together
    slots: Any  # how many steps of those rows make a block
    in_place: Any  # 1 to read the weights without packing them


def padded(width: int) -> int:
    return -(-width // LINE) * LINE


def stride(width: int) -> int:
    """The distance between rows in scratch. A large power of two would map them all to one cache set."""
    return padded(width) + LINE * (width > 0 and padded(width) % (8 * LINE) == 0)


class Memory:
    """The sizes and offsets of a kernel's working memory, in floats. Settings may be numbers or `Value`s."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self._carry, self._scratch = program.operands.carry, plan.scratch
        matrices = dict.fromkeys(job.matrix for job in flat(plan.work.values()) if isinstance(job, Product))
        paired = [stride(matrix.depth) for matrix in matrices if matrix.bfloat16]
        paired += [stride(total.height) + stride(total.width) for total in program.totals if total.bfloat16]
        self.staging = Source(max(paired, default=0))  # for operands on their way to a bfloat16 product
        self.packed: dict[Matrix, int]
        self.packed, self.packed_size = _end_to_end((m, m.depth * padded(m.width)) for m in matrices)

    def scratch(self, settings: Settings) -> tuple[dict[Source, Any], Any]:
        """Each source's offset in a part's scratch, after its team's board, and the size of that."""
        rows = dict.fromkeys(self._carry, settings.slots + settings.tile_rows)
        rows |= {
            source: settings.slots if whole else settings.tile_rows for source, whole in self._scratch.items()
        }
        rows[self.staging] = settings.slots
        sizes = [(source, count * stride(source.width)) for source, count in rows.items()]
        return _end_to_end([(None, team.board_size(settings.members)), *sizes])


def _end_to_end(sizes: Iterable[tuple[Any, Any]]) -> tuple[dict[Any, Any], Any]:
    offsets, end = {}, 0
    for key, size in sizes:
        offsets[key], end = end, end + size
    return offsets, end


class Rows(NamedTuple):
    """One track's share of an operand or result: vectors by row or by token, `stride` apart."""

    start: Value
    stride: Value

    def at(self, index: Value) -> Value:
        return self.start + index * self.stride


class Frame:
    """One part's view of a call's operands and results."""

    def __init__(self, frame: Value, task: Value, program: Program) -> None:
        self._frame, self._program = frame, program
        self.settings, self.tracks = read_settings(frame)
        teams = self.tracks * self.settings.parts  # the leaders' tasks come first
        self._team, self.member = task % teams, task // teams
        self.track, self.part = task % self.tracks, self._team // self.tracks
        settings = array_at(frame, "args", SETTINGS, "i32").data
        self.direction = settings[self.track + len(self.settings)].cast("sext", INT)
        mask = array_at(frame, "args", MASK, "i8")
        self.rows, self.steps = mask.dims[0], mask.dims[1]
        self.mask = self._by_track(mask, 2, 1)
        first_row = self._track_among(mask.dims[2]) * self.rows
        self.order, self.counts = (
            array_at(frame, "args", i, "i32").data + first_row for i in (ORDER, COUNTS)
        )

    def _track_among(self, tracks: Value) -> Value:
        """This track's index in an array that has all tracks, or one for all."""
        return self.track.at_most(tracks - 1)

    def _by_track(self, array: Array, axis: int, width: int) -> Rows:
        tracks = array.dims[axis]
        return Rows(array.data + self._track_among(tracks) * width, tracks * width)

    def operand(self, operand: Operand) -> Rows:
        array = array_at(self._frame, "args", FIRST_INPUT + flat(self._program.operands).index(operand))
        return self._by_track(array, {"shared": 0, "xs": 2}.get(operand.group, 1), operand.width)

    def _results(self, *earlier: Sequence[Any], index: int = 0) -> Array:
        return array_at(self._frame, "rets", sum(map(len, earlier)) + index)

    def final_carry(self, operand: Operand) -> Rows:
        return self._by_track(self._results(index=operand.index), 1, operand.width)

    def y(self, index: int, width: int) -> Rows:
        return self._by_track(self._results(self._program.carry, index=index), 2, width)

    def total(self, index: int) -> Value:
        array = self._results(self._program.carry, self._program.ys, index=index)
        return array.data + self._team * array.dims[2] * array.dims[3]

    def packed(self) -> Value:
        array = self._results(*self._program[2:])
        return array.data + self.track * array.dims[1]

    def scratch(self) -> Value:
        array = self._results(*self._program[2:], index=1)
        return array.data + self._team * array.dims[2]


def read_settings(frame: Value) -> tuple[Settings, Value]:
    """The settings of a call, and its number of tracks."""
    data, dims = array_at(frame, "args", SETTINGS, "i32")
    count = len(Settings._fields)
    return Settings(*(data[i].cast("sext", INT) for i in range(count))), dims[0] - count
