"""Where a kernel finds everything: its operands and results, and the layout of its working memory.

With B rows, T steps, G tracks, P parts a track and W workspaces:

    operands   settings int32 [9 + G]: the fields of `Settings`, then each track's direction, 1 or -1
               mask bool [B, T, G or 1];  order int32 [G or 1, B]: the rows from the longest to the shortest
               packed weights float32 [G, n], from an earlier call, or else empty
               shared [G n];  context and carry [B, G n];  xs [B, T, (G or 1) n]
    results    carry [B, G n];  ys [B, T, G n];  totals [P, G, height, padded width]
               packed weights float32 [G, n];  workspaces float32 [W, n]

Tracks share an axis with the elements, since XLA may copy an array merely to move an axis of size 1.
In a time-major call the mask, the xs and the ys begin `[T, B]`. A *token* is an index into those two axes.
"""

import itertools
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

from seqjax.engine.backends.cpu.codegen.arithmetic import stored_element
from seqjax.engine.backends.cpu.codegen.nests import LINE_BYTES, partial_bytes
from seqjax.engine.backends.cpu.codegen.packing import packed_size
from seqjax.engine.backends.cpu.llvm import INT, Value
from seqjax.engine.backends.cpu.nest import Nest
from seqjax.engine.backends.cpu.plan import targets
from seqjax.engine.backends.cpu.program import Program
from seqjax.engine.backends.cpu.runtime import column_sharing
from seqjax.engine.backends.cpu.runtime.launch import Array, array_at
from seqjax.engine.ir.nodes import LINE, Buffer, Carry, External, Matrix, OuterSum, Product, Temporary, padded
from seqjax.engine.loop.partition import Phase
from seqjax.engine.loop.step import flat

SETTINGS, MASK, ORDER, PACKED, FIRST_INPUT = range(5)
SLACK_BYTES = 2 * LINE * 8  # a product, a fold or a total may read whole vectors past the end of a buffer
Number = TypeVar("Number", int, Value)
Key = TypeVar("Key")


class Settings(NamedTuple, Generic[Number]):
    """How a call divides its work. They are operands, so one kernel serves every batch size and length."""

    threads: Number
    parts: Number  # of each track; a part is a share of the rows
    members: Number  # of the team of threads that runs each part
    tile_rows: Number  # how many rows of a part advance together
    slots: Number  # how many steps of those rows make a block
    in_place: Number  # 1 to read the weights without packing them
    prepacked: Number  # 1 if the packed weights are an operand
    ragged: Number  # 1 if the mask must be read
    time_major: Number  # 1 or 0


class Regions(NamedTuple, Generic[Number]):
    """The offsets of the regions of a workspace, in bytes."""

    board: Number  # through which a team shares products
    by_row: Number  # the carry and what else the recurrence needs for one step
    by_slot: Number  # what is held for a whole block
    partials: Number
    paired: Number  # for operands on their way to a bfloat16 product
    row_table: Number  # this and the next two are the tables of `Blocks`
    slot_table: Number
    positions: Number
    checkpoints: Number  # the replay's carry before each block
    end: Number


def round_up(number: Number, multiple: int) -> Number:
    return (number + (multiple - 1)) // multiple * multiple


def stride(size: int) -> int:
    """The distance between a buffer's slots. A large power of two would map them all to one cache set."""
    if size == 1:
        return 1
    return padded(size) + (LINE if padded(size) % (8 * LINE) == 0 else 0)


class Memory:
    """The sizes and offsets of a kernel's working memory.

    Attributes:
        by_row, by_slot: each buffer's offset, in bytes for each row or slot of the region.
        packed: each matrix's offset among the packed weights, in floats.
    """

    def __init__(self, program: Program) -> None:
        self._layout = program.layout
        self.by_slot: dict[Buffer, int]
        self.by_row: dict[Buffer, int]
        work = flat(stepper.work for stepper in program.steppers)
        terms = [(term, total) for total in program.main.totals for term in total.terms]
        for_a_block = [*program.tape, *(buffer for term, _ in terms for buffer in term.reads)]
        for stepper in program.steppers:
            for_a_block += stepper.plan.snapshots.values()
            for each in [*stepper.plan.work[Phase.BEFORE], *stepper.plan.work[Phase.AFTER]]:
                for_a_block += [*each.reads, *targets(each)]
        self.by_slot, self.slot_bytes = _end_to_end(
            {buffer: self._bytes(buffer) for buffer in for_a_block if isinstance(buffer, Temporary)}
        )
        replayed = [] if program.replay is None else program.replay.carry
        for_a_step = [
            *replayed,
            *program.resident,
            *flat(map(targets, work)),
        ]
        sizes: dict[Buffer, int] = {
            buffer: self._bytes(buffer)
            if program.layout.interleaved
            else round_up(self._bytes(buffer), LINE_BYTES)
            for buffer in for_a_step
            if isinstance(buffer, Carry | Temporary) and buffer not in self.by_slot
        }
        self.by_row, self.row_bytes = _end_to_end(sizes)
        self.checkpoint_bytes = sum(sizes[buffer] for buffer in replayed)

        matrices = dict.fromkeys(each.matrix for each in work if isinstance(each, Product))
        self.packed: dict[Matrix, int]
        self.packed, self.packed_size = _end_to_end(
            {each: each.count * packed_size(each) for each in matrices}
        )
        paired = [stride(matrix.depth) for matrix in matrices if matrix.bfloat16]
        paired += [
            stride(t.height) + stride(total.width)
            for t, total in terms
            if isinstance(t, OuterSum) and t.bfloat16
        ]
        self._paired_bytes = 4 * max(paired, default=0)
        nests = [each for each in work if isinstance(each, Nest)]
        self._partial_bytes = max(
            (sum(partial_bytes(store, nest.domain.lanes) for store in nest.folded) for nest in nests),
            default=0,
        )

    def _bytes(self, buffer: Buffer) -> int:
        return buffer.dtype.itemsize * (buffer.size if self._layout.interleaved else stride(buffer.size))

    def regions(self, settings: Settings[Number], steps: Number) -> Regions[Number]:
        slots, rows = round_up(settings.slots, LINE), settings.tile_rows
        blocks = steps // (settings.slots // rows) + 1
        sizes = [
            column_sharing.board_bytes(settings.members),
            rows * self.row_bytes,
            slots * self.slot_bytes + SLACK_BYTES,
            settings.members * 0 + self._partial_bytes,
            slots * self._paired_bytes,
            rows * 16,
            (slots + LINE) * 32,
            settings.ragged * rows * steps * 4,
            blocks * rows * self.checkpoint_bytes,
        ]
        return Regions(
            *itertools.accumulate((round_up(size, LINE_BYTES) for size in sizes), initial=rows * 0)
        )


def _end_to_end(sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    offsets = itertools.accumulate(sizes.values(), initial=0)
    return dict(zip(sizes, offsets, strict=False)), sum(sizes.values())


class Rows(NamedTuple):
    """One track's share of an operand or result: vectors by row or by token, `stride` apart."""

    start: Value
    stride: Value

    def at(self, index: Value) -> Value:
        return self.start + index * self.stride


class Frame:
    """One task's view of a call's operands and results."""

    def __init__(self, program: Program, frame: Value, task: Value, thread: Value) -> None:
        self._frame, self._program = frame, program
        self.settings, self.tracks = read_settings(frame)
        teams = self.tracks * self.settings.parts  # the leaders' tasks come first
        team, self.member = task % teams, task // teams
        self.part, self.track = team % self.settings.parts, team // self.settings.parts
        self._workspace = (self.settings.members > 1).select(team, thread)
        settings = array_at(frame, "args", SETTINGS, "i32").data
        self.direction = settings[self.track + len(self.settings)].cast("sext", INT)
        mask = array_at(frame, "args", MASK, "i8")
        is_time_major, (outer, inner) = self.settings.time_major.differs(0), (mask.dims[0], mask.dims[1])
        self.rows, self.steps = is_time_major.select(inner, outer), is_time_major.select(outer, inner)
        self.row_stride, self.time_stride = is_time_major.select(1, inner), is_time_major.select(inner, 1)
        self.mask = self._by_track(mask, 2, 1)
        self.order = array_at(frame, "args", ORDER, "i32").data + self._track_among(mask.dims[2]) * self.rows

    def token(self, row: Value, time: Value) -> Value:
        return row * self.row_stride + time * self.time_stride

    def _track_among(self, tracks: Value) -> Value:
        """This track's index in an array that has all tracks, or one for all."""
        return self.track.at_most(tracks - 1)

    def _by_track(self, array: Array, axis: int, width: int) -> Rows:
        tracks = array.dims[axis] // width
        return Rows(array.data + self._track_among(tracks) * width, tracks * width)

    def _result(self, index: int, element: str = "float") -> Array:
        return array_at(self._frame, "rets", index, element)

    def external(self, buffer: External) -> Rows:
        element = stored_element(buffer.dtype)
        if buffer.group == "ys":
            array = self._result(len(self._program.main.carry) + buffer.index, element)
        else:
            array = array_at(
                self._frame, "args", FIRST_INPUT + flat(self._program.operands).index(buffer), element
            )
        return self._by_track(array, {"shared": 0, "xs": 2, "ys": 2}.get(buffer.group, 1), buffer.size)

    def final_carry(self, index: int) -> Rows:
        buffer = self._program.main.carry[index]
        return self._by_track(self._result(index, stored_element(buffer.dtype)), 1, buffer.size)

    def _after_ys(self, index: int, element: str = "float") -> Array:
        return self._result(len(self._program.main.carry) + len(self._program.ys) + index, element)

    def total(self, index: int) -> Value:
        array = self._after_ys(index, stored_element(self._program.main.totals[index].dtype))
        return array.data + (self.part * self.tracks + self.track) * array.dims[2] * array.dims[3]

    def packed(self) -> Value:
        arrays = array_at(self._frame, "args", PACKED), self._after_ys(len(self._program.main.totals))
        given, own = (array.data + self.track * array.dims[1] for array in arrays)
        return self.settings.prepacked.differs(0).select(given, own)

    def workspaces(self) -> Array:
        return self._after_ys(len(self._program.main.totals) + 1)

    def workspace(self) -> Value:
        """A team has one of its own. Otherwise each thread has one, for all the tasks that it takes."""
        array = self.workspaces()
        return (array.data + self._workspace * array.dims[1]).pointer_to("i8")


def workspace_count(settings: Settings[int], tracks: int) -> int:
    return tracks * settings.parts if settings.members > 1 else settings.threads


def read_settings(frame: Value) -> tuple[Settings[Value], Value]:
    """The settings of a call, and its number of tracks."""
    data, dims = array_at(frame, "args", SETTINGS, "i32")
    count = len(Settings._fields)
    return Settings(*(data[i].cast("sext", INT) for i in range(count))), dims[0] - count
