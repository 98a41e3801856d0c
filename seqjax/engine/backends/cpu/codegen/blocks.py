"""Emits the bookkeeping that packs the real steps of a tile of rows into blocks, leaving out all padding.

Rows come sorted by their number of real steps, so those still running are always the first of the tile.
A block lists *slots*: the next real step of every running row, then the one after, until it is full.

The caller's memory may change during a call. So the mask is read once, into tables of the kernel's own, and
whatever it held, those name only steps that exist.
"""

from collections.abc import Callable

from seqjax.engine.backends.cpu.codegen.memory import Frame, Regions, round_up
from seqjax.engine.backends.cpu.llvm import BOOL, INT, Value
from seqjax.engine.backends.cpu.program import Layout
from seqjax.engine.ir.nodes import LINE

NO_TOKEN = -1


class Blocks:
    """Attributes, all known only when the kernel runs:

    rows, counts: each row of the tile, as its index in the batch, and its number of real steps.
    slot_rows, slot_tokens: each slot's row, and its token, or `NO_TOKEN` in an idle lane.
    starts, running: for each step of the block, its first slot, and how many rows take part.
    """

    def __init__(self, frame: Frame, regions: Regions[Value], layout: Layout, backward: Value) -> None:
        self._frame, self._layout, self._backward = frame, layout, backward
        self.code, workspace = backward.code, frame.workspace()
        self.rows = (workspace + regions.row_table).pointer_to(INT)
        self.counts = self.rows + frame.settings.tile_rows
        table, room = (
            (workspace + regions.slot_table).pointer_to(INT),
            round_up(frame.settings.slots, LINE) + LINE,
        )
        self.slot_rows, self.slot_tokens, self.starts, self.running = (table + room * i for i in range(4))
        self._positions = (workspace + regions.positions).pointer_to("i32")

    def start_tile(self, size: Value, row_at: Callable[[Value], Value]) -> Value:
        """Returns the number of real steps of its longest row."""
        code, frame = self.code, self._frame
        shortest = code.variable(frame.steps)
        with code.range(0, size) as j:
            self.rows[j] = row = row_at(j).at_least(0).at_most(frame.rows - 1)
            with code.when(frame.settings.ragged.differs(0)):
                count, positions = code.variable(0), self._positions + j * frame.steps
                with code.range(0, frame.steps) as t:
                    positions[count.get()] = t.cast("trunc", "i32")
                    count.add(frame.mask.at(frame.token(row, t)).load().differs(0).cast("zext", INT))
                shortest.set(shortest.get().at_most(count.get()))
            self.counts[j] = shortest.get()
        return self.counts[0]

    def fill(self, size: Value, first: Value, stop: Value) -> tuple[Value, Value]:
        """Lists as many of the steps `first` to `stop` as fit, and returns the steps and slots listed."""
        code, lanes = self.code, self._layout.lanes
        step, slots, running = code.variable(first), code.variable(0), code.variable(size)

        def width() -> Value:
            return code.value(lanes) if self._layout.interleaved else running.get()

        def has_room() -> Value:
            with code.while_(lambda: (running.get() > 1) & (self.counts[running.get() - 1] <= step.get())):
                running.add(-1)
            return (step.get() < stop) & (slots.get() + width() <= self._frame.settings.slots)

        with code.while_(has_room):
            is_whole_vector = code.value(self._layout.interleaved, BOOL) & self._frame.settings.ragged.equals(
                0
            )
            with code.when(is_whole_vector):
                self._list_dense_vector(slots.get(), step.get(), size)
            with code.when(is_whole_vector.equals(0)):
                if self._layout.interleaved:
                    self._mark_idle(slots.get())
                with code.range(0, running.get()) as j:
                    self.slot_rows[slots.get() + j] = self.rows[j]
                    self.slot_tokens[slots.get() + j] = self._token(j, step.get())
            self.starts[step.get() - first] = slots.get()
            self.running[step.get() - first] = running.get()
            slots.add(width())
            step.add(1)
        self._mark_idle(slots.get())
        return step.get() - first, slots.get()

    def live(self, slot: Value) -> Value:
        """Which of the slots in a vector from this one on are real."""
        return (self.slot_tokens + slot).load(self._layout.lanes).differs(NO_TOKEN)

    def _list_dense_vector(self, slot: Value, step: Value, size: Value) -> None:
        """Interleaved rows have their context with them, and so need no `slot_rows`."""
        lanes, frame = self._layout.lanes, self._frame
        time = self._backward.select(frame.steps - 1 - step, step)
        tokens = self.rows.load(lanes) * frame.row_stride.splat(lanes) + (time * frame.time_stride).splat(
            lanes
        )
        is_row = self.code.constants(INT, range(lanes)) < size.splat(lanes)
        (self.slot_tokens + slot).store(is_row.select(tokens, NO_TOKEN))

    def _mark_idle(self, slot: Value) -> None:
        (self.slot_tokens + slot).store(self.code.value(NO_TOKEN, INT, self._layout.lanes))

    def _token(self, j: Value, step: Value) -> Value:
        frame = self._frame
        time = self.code.variable(self._backward.select(self.counts[j] - 1 - step, step))
        with self.code.when(frame.settings.ragged.differs(0)):
            time.set(self._positions[j * frame.steps + time.get()].cast("sext", INT))
        return frame.token(self.rows[j], time.get())
