"""Finds the copy of a buffer that belongs to a row or a slot."""

from seqjax.engine.backends.cpu.codegen.arithmetic import stored_element
from seqjax.engine.backends.cpu.codegen.gemm import Strided
from seqjax.engine.backends.cpu.codegen.memory import Frame, Memory, round_up, stride
from seqjax.engine.backends.cpu.codegen.nests import Place
from seqjax.engine.backends.cpu.llvm import Value
from seqjax.engine.backends.cpu.program import Layout
from seqjax.engine.ir.nodes import LINE, Buffer


class Workspace:
    def __init__(self, frame: Frame, memory: Memory, layout: Layout) -> None:
        self._memory, self._layout, self._rows = memory, layout, frame.settings.tile_rows
        self._slots = round_up(frame.settings.slots, LINE)
        self.regions, self.start = memory.regions(frame.settings, frame.steps), frame.workspace()
        self.by_row, self._by_slot = self.start + self.regions.by_row, self.start + self.regions.by_slot
        self.partials = self.start + self.regions.partials

    def _first(self, buffer: Buffer) -> Value:
        if buffer in self._memory.by_slot:
            start = self._by_slot + self._slots * self._memory.by_slot[buffer]
        else:
            start = self.by_row + self._rows * self._memory.by_row[buffer]
        return start.pointer_to(stored_element(buffer.dtype))

    def place(self, buffer: Buffer, slot: Value | int, row: Value | int) -> Place:
        """The buffer of the tile's `row`, at the step whose first slot is `slot`."""
        start, is_by_slot = self._first(buffer), buffer in self._memory.by_slot
        if self._layout.interleaved:
            return Place(start + (slot * buffer.size + row if is_by_slot else row), self._layout.lanes)
        return Place(start + (slot + row if is_by_slot else row) * stride(buffer.size))

    def across(self, buffer: Buffer, slot: Value) -> Place:
        """An interleaved buffer, for a vector of slots from `slot` on."""
        return self.place(buffer, slot, 0)._replace(spacing=self._layout.lanes)

    def matrix(self, buffer: Buffer, slot: Value | int) -> Strided:
        """The buffer as one row for each slot from `slot` on."""
        return Strided(self.place(buffer, slot, 0).start, stride(buffer.size))
