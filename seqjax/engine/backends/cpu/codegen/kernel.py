"""Emits a kernel. For one part of the rows of one track, it does:

    for each tile of rows:
        load the carry; zero the outputs at padding
        for each block of real steps:
            the work before the recurrence, on the whole block
            the recurrence, step by step
            the work after it, and the totals, on the whole block
        store the carry

With a replay, it first runs that through the blocks and keeps its carry before each. Then it takes the blocks
from the last to the first: the replay again, which fills the tape, and the main step backward over that.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from seqjax.engine.backends.cpu.codegen import gemm, packing, staging
from seqjax.engine.backends.cpu.codegen.blocks import NO_TOKEN, Blocks
from seqjax.engine.backends.cpu.codegen.memory import Frame, Memory, read_settings
from seqjax.engine.backends.cpu.codegen.nests import Place, Site, emit_nest
from seqjax.engine.backends.cpu.codegen.totals import Totals
from seqjax.engine.backends.cpu.codegen.workspace import Workspace
from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.llvm import FLOAT, INT, Function, Module, Value
from seqjax.engine.backends.cpu.nest import Nest
from seqjax.engine.backends.cpu.program import Program, Stepper
from seqjax.engine.backends.cpu.runtime import column_sharing, launch
from seqjax.engine.ir.nodes import Buffer, External, Matrix, Product
from seqjax.engine.loop.partition import Phase
from seqjax.engine.loop.step import flat

PREFETCHED_SLOTS = 6  # how far ahead operands are fetched, if that is more than one step


class Kernel(NamedTuple):
    text: str
    libraries: list[str]  # the modules that it calls


def emit(program: Program, residuals: int, target: Target) -> Kernel:
    """`residuals` is the number of last ys that need no zeros at padding."""
    module, memory = Module(), Memory(program)
    with module.function("prepare", *launch.TASK) as code:
        frame = Frame(program, *code.parameters)
        parts, members = frame.settings.parts, frame.settings.members
        with code.when(frame.settings.prepacked.equals(0)):
            for weights in _weights(frame, memory).values():
                packing.pack(weights, target, frame.member * parts + frame.part, parts * members)
        with code.when(frame.member.equals(0)):
            column_sharing.open_board(frame.workspace(), members)
    with module.function("run", *launch.TASK) as code:
        frame = Frame(program, *code.parameters)
        board, members = frame.workspace(), frame.settings.members
        with code.when(frame.member.equals(0)):
            part = _Part(code, frame, program, memory, target)
            part.emit(zeroed=len(program.ys) - residuals)
            column_sharing.dismiss(board, members)
        with code.when(frame.member.differs(0)):
            column_sharing.assist(board, frame.member, members)

    def threads_and_tasks(call_frame: Value) -> tuple[Value, Value]:
        settings, tracks = read_settings(call_frame)
        return settings.threads, settings.parts * tracks * settings.members

    launch.emit_handler(module, threads_and_tasks)
    routines = [gemm.routine_module(routine, target) for routine in sorted(part.multiplier.routines)]
    return Kernel(
        str(module), [launch.launcher(), column_sharing.library(), *routines, *sorted(part.libraries)]
    )


def _weights(frame: Frame, memory: Memory) -> dict[Matrix, packing.Weights]:
    return {
        matrix: packing.Weights(
            matrix,
            stored=frame.external(matrix.buffer).start,
            packed=frame.packed() + offset,
            in_place=frame.settings.in_place.differs(0),
        )
        for matrix, offset in memory.packed.items()
    }


class _Span(NamedTuple):
    """The slots that a phase works on: one step's in the recurrence, and else the whole block's."""

    phase: Phase
    first: Value
    slots: Value
    direction: Value  # in which the tokens follow each other


class _Part:
    def __init__(
        self, code: Function, frame: Frame, program: Program, memory: Memory, target: Target
    ) -> None:
        self.code, self.frame, self.program, self.memory, self.target = code, frame, program, memory, target
        self.workspace = workspace = Workspace(frame, memory, program.layout)
        self.direction = frame.direction if program.replay is None else -frame.direction  # of the blocks
        self.blocks = Blocks(frame, workspace.regions, program.layout, backward=self.direction < 0)
        self.externals = {buffer: frame.external(buffer) for buffer in [*flat(program.operands), *program.ys]}
        self.weights = _weights(frame, memory)
        self.libraries: set[str] = set()
        paired = (workspace.start + workspace.regions.paired).pointer_to(FLOAT)
        self.multiplier = gemm.Multiplier(target, paired, workspace.start, frame.settings.members)
        starts = [frame.total(index) for index in range(len(program.main.totals))]
        self.totals = Totals(program, starts, workspace, self.blocks, self.multiplier)
        steps_ahead = (code.value(PREFETCHED_SLOTS) // frame.settings.tile_rows).at_least(1)
        self.tokens_ahead = steps_ahead * frame.time_stride

    def emit(self, zeroed: int) -> None:
        code, frame = self.code, self.frame
        parts, tile_rows = frame.settings.parts, frame.settings.tile_rows

        def rank(i: Value) -> Value:
            """Rows are dealt to the parts back and forth, longest first, which evens out their work."""
            return i * parts + (i & 1).equals(0).select(frame.part, parts - 1 - frame.part)

        rounds = frame.rows // parts
        own_rows = (rank(rounds) < frame.rows).select(rounds + 1, rounds)
        with code.range(0, own_rows, tile_rows) as first:
            size = (own_rows - first).at_most(tile_rows)
            longest = self.blocks.start_tile(size, lambda j: frame.order[rank(first + j)].cast("sext", INT))
            with code.range(0, size) as j:
                self._start_row(j, zeroed)
            if self.program.replay is None or self.program.advance is None:
                self._run_blocks(size, longest)
            else:
                self._replay_blocks(self.program.advance, self.program.replay, size, longest)
            with code.range(0, size) as j:
                for index, carry in enumerate(self.program.main.carry):
                    final = Place(frame.final_carry(index).at(self.blocks.rows[j]))
                    self._copy(final, self.workspace.place(carry, 0, j), carry.size)
        self.totals.finish()

    def _start_row(self, j: Value, zeroed: int) -> None:
        code, steps, row = self.code, self.frame.steps, self.blocks.rows[j]
        for buffer, operand in self.program.resident.items():
            self._copy(
                self.workspace.place(buffer, 0, j), Place(self.externals[operand].at(row)), buffer.size
            )
        with (
            code.when(self.blocks.counts[j] < steps),
            code.range(0, steps) as time,
            code.when(self.frame.mask.at(token := self.frame.token(row, time)).load().equals(0)),
        ):
            for y in self.program.ys[:zeroed]:
                start = self.externals[y].at(token)
                if y.size == 1:
                    start[0] = 0
                else:
                    start.zero(y.size)

    def _copy(self, target: Place, source: Place, size: int) -> None:
        if target.spacing == source.spacing == 1:
            target.start.copy_from(source.start, size)
            return
        with self.code.repeat(size) as index:
            target.start[index * target.spacing] = source.start[index * source.spacing]

    def _run_blocks(self, size: Value, longest: Value) -> None:
        done = self.code.variable(0)
        with self.code.while_(lambda: done.get() < longest):
            steps, slots = self.blocks.fill(size, done.get(), longest)
            self._block(self.program.main, steps, slots)
            self.totals.add_block(slots)
            done.add(steps)

    def _replay_blocks(self, advance: Stepper, replay: Stepper, size: Value, longest: Value) -> None:
        code, settings, workspace = self.code, self.frame.settings, self.workspace
        length = settings.slots // settings.tile_rows  # of a block, in steps
        count = (longest + length - 1) // length
        carry_bytes = settings.tile_rows * self.memory.checkpoint_bytes

        def checkpoint(block: Value) -> Value:
            return workspace.start + workspace.regions.checkpoints + block * carry_bytes

        def fill(block: Value) -> tuple[Value, Value]:
            return self.blocks.fill(size, block * length, (block * length + length).at_most(longest))

        with code.range(0, count - 1) as block:
            checkpoint(block).copy_from(workspace.by_row, carry_bytes)
            self._block(advance, *fill(block))
        with code.range(0, count) as done:
            with code.when(done > 0):
                workspace.by_row.copy_from(checkpoint(count - 1 - done), carry_bytes)
            steps, slots = fill(count - 1 - done)
            self._block(replay, steps, slots)
            self._block(self.program.main, steps, slots, backward=True)
            self.totals.add_block(slots)

    def _block(self, stepper: Stepper, steps: Value, slots: Value, backward: bool = False) -> None:
        code, zero = self.code, self.code.value(0)
        direction = -self.direction if backward else self.direction
        self._phase(stepper, _Span(Phase.BEFORE, zero, slots, direction))
        with code.range(0, steps) as count:
            step = steps - 1 - count if backward else count
            span = _Span(Phase.RECURRENT, self.blocks.starts[step], self.blocks.running[step], direction)
            self._phase(stepper, span, is_odd=step & 1)
        self._phase(stepper, _Span(Phase.AFTER, zero, slots, direction))

    def _phase(self, stepper: Stepper, span: _Span, is_odd: Value | int = 0) -> None:
        snapshots = stepper.plan.snapshots if span.phase == Phase.AFTER else {}
        for work in stepper.plan.work[span.phase]:
            if isinstance(work, Product):
                left = self.workspace.matrix(snapshots.get(work.left, work.left), span.first)
                result = self.workspace.matrix(work.target, span.first)
                self.multiplier.multiply(work, span.slots, left, self.weights[work.matrix], result, is_odd)
            elif self.program.layout.interleaved and span.phase != Phase.RECURRENT and staging.copied(work):
                self._copy_block(work, span, snapshots)
            else:
                self._nest(work, span, snapshots)

    def _copy_block(self, nest: Nest, span: _Span, snapshots: Mapping[Buffer, Buffer]) -> None:
        code, pairs, lanes = self.code, staging.copied(nest) or [], self.program.layout.lanes
        steps, size = span.slots // lanes, pairs[0][0].size
        is_dense = self.frame.settings.ragged.equals(0) & (steps * size >= staging.SQUARE)
        is_dense &= self.frame.time_stride.equals(1)
        for outer, _ in pairs:
            is_dense &= self.externals[outer].stride.equals(size)
        with code.when(is_dense):
            for outer, inner in pairs:
                array, outward = self.externals[outer].start, outer.group == "ys"
                block = self.workspace.across(snapshots.get(inner, inner), span.first).start
                self.libraries.add(staging.routine_module(outer.dtype.itemsize, outward, lanes))
                pointers = array.pointer_to("i8"), block.pointer_to("i8"), self.blocks.slot_tokens
                name = staging.routine_name(outer.dtype.itemsize, outward)
                code.call("void", name, *pointers, self.blocks.running[0], steps, size, self.direction)
        with code.when(is_dense.equals(0)):
            self._nest(nest, span, snapshots)

    def _nest(self, nest: Nest, span: _Span, snapshots: Mapping[Buffer, Buffer]) -> None:
        layout, is_recurrent = self.program.layout, span.phase == Phase.RECURRENT
        is_across = nest.domain.across_slots and (layout.interleaved or not is_recurrent)
        with self._each_vector(span) if is_across else self._each_slot(span) as (first, row):

            def locate(buffer: Buffer) -> Place:
                if isinstance(buffer, External):
                    return self._external(buffer, first + row, span.direction)
                buffer = snapshots.get(buffer, buffer)
                return (
                    self.workspace.across(buffer, first)
                    if is_across
                    else self.workspace.place(buffer, first, row)
                )

            live = self.blocks.live(first) if is_across and is_recurrent else None
            site = Site(locate, self.workspace.partials, layout.lanes if is_across else 1, live)
            emit_nest(self.code, nest, site, layout.registers)

    @contextlib.contextmanager
    def _each_vector(self, span: _Span) -> Iterator[tuple[Value, Value | int]]:
        if span.phase == Phase.RECURRENT:
            yield span.first, 0
        else:
            with self.code.range(0, span.slots, self.program.layout.lanes) as first:
                yield first, 0

    @contextlib.contextmanager
    def _each_slot(self, span: _Span) -> Iterator[tuple[Value, Value | int]]:
        """Yields a slot as the first of its step or vector, and how far it is from that."""
        with self.code.range(0, span.slots) as index:
            if span.phase == Phase.RECURRENT or not self.program.layout.interleaved:
                yield span.first, index
            else:
                with self.code.when(self.blocks.slot_tokens[index].differs(NO_TOKEN)):
                    lane = index & (self.program.layout.lanes - 1)
                    yield index - lane, lane

    def _external(self, buffer: External, slot: Value, direction: Value) -> Place:
        rows = self.externals[buffer]
        if buffer.group == "shared":
            return Place(rows.start)
        if buffer.group == "context":
            return Place(rows.at(self.blocks.slot_rows[slot]))
        ahead = rows.stride * direction * self.tokens_ahead if buffer.size > 1 else None
        return Place(rows.at(self.blocks.slot_tokens[slot]), ahead=ahead)
