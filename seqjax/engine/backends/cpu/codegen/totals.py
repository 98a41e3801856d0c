"""Adds a block's terms to the totals. Each block is summed by itself first, which keeps rounding small."""

import operator
from collections.abc import Callable, Sequence

from seqjax.engine.backends.cpu.codegen.arithmetic import element
from seqjax.engine.backends.cpu.codegen.blocks import NO_TOKEN, Blocks
from seqjax.engine.backends.cpu.codegen.folding import across_lanes
from seqjax.engine.backends.cpu.codegen.gemm import Multiplier
from seqjax.engine.backends.cpu.codegen.workspace import Workspace
from seqjax.engine.backends.cpu.llvm import INT, Value
from seqjax.engine.backends.cpu.program import Program
from seqjax.engine.ir.nodes import Buffer, OuterSum, PlainSum, RowSum, Total, padded

COLUMN_CHAINS = 4  # vectors of columns that are summed side by side


class Totals:
    """The totals of one part. One that starts with a matrix product is not zeroed first."""

    def __init__(
        self,
        program: Program,
        starts: Sequence[Value],
        workspace: Workspace,
        blocks: Blocks,
        multiplier: Multiplier,
    ) -> None:
        self._layout, self._snapshots = program.layout, program.main.plan.snapshots
        self._totals = list(zip(program.main.totals, starts, strict=True))
        self._workspace, self._blocks, self._multiplier, self.code = (
            workspace,
            blocks,
            multiplier,
            blocks.code,
        )
        self._has_terms = self.code.variable(0)
        self._zero(lambda total: not isinstance(total.terms[0], OuterSum))

    def finish(self) -> None:
        with self.code.when(self._has_terms.get().equals(0)):
            self._zero(lambda total: isinstance(total.terms[0], OuterSum))

    def _zero(self, is_chosen: Callable[[Total], bool]) -> None:
        for total, start in self._totals:
            if is_chosen(total):
                start.zero(total.height * padded(total.width))

    def add_block(self, slots: Value) -> None:
        for total, start in self._totals:
            for index, term in enumerate(total.terms):
                buffers = [self._snapshots.get(buffer, buffer) for buffer in term.reads]
                match term:
                    case OuterSum():
                        left, right = (self._workspace.matrix(buffer, 0) for buffer in buffers)
                        earlier = self._has_terms.get() + index
                        self._multiplier.add_outer(term, total.width, slots, left, right, start, earlier)
                    case RowSum():
                        self._add_rows(total, start, slots, *buffers)
                    case PlainSum() if self._layout.interleaves(term.buffer):
                        self._add_lanes(total, start, slots, *buffers)
                    case PlainSum():
                        self._add_columns(total, start, slots, *buffers)
        self._has_terms.set(1)

    def _add_columns(self, total: Total, start: Value, slots: Value, buffer: Buffer) -> None:
        """Whole vectors run past a row's end, into the padding of the total."""
        code, lanes, terms = self.code, self._layout.lanes, self._workspace.matrix(buffer, 0)
        vectors = -(-total.width // lanes)
        chains = max(count for count in range(1, COLUMN_CHAINS + 1) if vectors % count == 0)
        with code.repeat(total.height) as row, code.repeat(vectors // chains, chains * lanes) as column:
            sums = [code.variable(code.value(0, element(total.dtype), lanes)) for _ in range(chains)]
            with code.range(0, slots) as slot:
                source = terms.start + slot * terms.row + (row * total.width + column)
                for chain, partial in enumerate(sums):
                    partial.add((source + chain * lanes).load(lanes))
            for chain, partial in enumerate(sums):
                _add_to(start + (row * padded(total.width) + column + chain * lanes), partial.get())

    def _add_lanes(self, total: Total, start: Value, slots: Value, buffer: Buffer) -> None:
        code, lanes = self.code, self._layout.lanes
        with code.repeat(total.height) as row, code.repeat(total.width) as column:
            partial = code.variable(code.value(0, element(total.dtype), lanes))
            with code.range(0, slots, lanes) as slot:
                terms = self._workspace.across(buffer, slot).start + (row * total.width + column) * lanes
                partial.add(self._blocks.live(slot).select(terms.load(lanes), 0))
            _add_to(start + (row * padded(total.width) + column), across_lanes(operator.add, [partial.get()]))

    def _add_rows(self, total: Total, start: Value, slots: Value, places: Buffer, rows: Buffer) -> None:
        code, layout = self.code, self._layout
        height = rows.size // places.size // total.width  # of what one place takes
        lanes = 1 if layout.interleaved else layout.lanes
        with code.range(0, slots) as slot, code.when(self._blocks.slot_tokens[slot].differs(NO_TOKEN)):
            lane = slot % layout.lanes if layout.interleaved else 0
            where, source = (self._workspace.place(buffer, slot - lane, lane) for buffer in (places, rows))
            with code.repeat(places.size) as item:
                place = where.start[item * where.spacing].cast("sext", INT)
                with (
                    code.when((place >= 0) & (place < total.height // height)),
                    code.repeat(height) as row,
                    code.repeat(-(-total.width // lanes), lanes) as column,
                ):
                    terms = source.start + ((item * height + row) * total.width + column) * source.spacing
                    _add_to(
                        start + ((place * height + row) * padded(total.width) + column), terms.load(lanes)
                    )


def _add_to(pointer: Value, value: Value) -> None:
    pointer.store(pointer.load(value.lanes) + value)
