"""Emits a kernel. For one part of the rows of one track, it does:

for each tile of rows:
    load the carry; zero the outputs at padding
    for each block of real steps:
        the work before the recurrence, on the whole block
        the recurrence, step by step
        the work after it, and the totals, on the whole block
"""

from typing import Any, NamedTuple

from seqjax.engine.backends.cpu import packing, products, runtime, team
from seqjax.engine.backends.cpu.host import Target
from seqjax.engine.backends.cpu.ir import INT, Function, Module, Value
from seqjax.engine.backends.cpu.memory import Frame, Memory, padded, read_settings, stride
from seqjax.engine.backends.cpu.passes import emit_pass
from seqjax.engine.backends.cpu.plan import Phase, Plan, Result
from seqjax.engine.backends.cpu.products import Multiplier, Strided
from seqjax.engine.backends.cpu.schedule import Schedule
from seqjax.engine.loop.step import flat
from seqjax.engine.vectors.graph import Matrix, Operand, Product, Source, width_of
from seqjax.engine.vectors.translate import Program


class Kernel(NamedTuple):
    text: str
    libraries: list[str]  # the modules that it calls


def emit(program: Program, plan: Plan, residuals: int, target: Target) -> Kernel:
    """`residuals` is the number of last ys that need no zeros at padding."""
    module, memory = Module(), Memory(program, plan)
    with module.function("prepare", *runtime.TASK) as code:
        frame = Frame(*code.parameters, program)  # type: ignore[call-arg, arg-type]
        _, parts, members, *_ = frame.settings
        for weights in _weights(frame, program, memory).values():
            packing.pack(weights, target, frame.member * parts + frame.part, parts * members)
        with code.when(frame.member.equals(0)):
            team.open_board(frame.scratch(), members)
    with module.function("run", *runtime.TASK) as code:
        part = _Part(code, program, plan, memory, target)
        board, member, members = part.frame.scratch(), part.frame.member, part.frame.settings.members
        with code.when(member.equals(0)):
            part.emit(zeroed=len(program.ys) - residuals)
            team.dismiss(board, members)
        with code.when(member.differs(0)):
            team.assist(board, member, members)

    def threads_and_parts(call_frame: Value) -> tuple[Value, Value]:
        settings, tracks = read_settings(call_frame)
        return settings.threads, settings.parts * tracks * settings.members

    runtime.emit_handler(module, threads_and_parts)
    routines = [products.routine_module(routine, target) for routine in sorted(part.multiplier.routines)]
    return Kernel(str(module), [runtime.launcher(), team.library(), *routines])


def _weights(frame: Frame, program: Program, memory: Memory) -> dict[Matrix, packing.Weights]:
    return {
        matrix: packing.Weights(
            matrix,
            stored=frame.operand(program.operands.shared[matrix.index]).start,
            packed=frame.packed() + offset,
            in_place=frame.settings.in_place.differs(0),
        )
        for matrix, offset in memory.packed.items()
    }


class _Part:
    """Scratch holds a row for each slot of the block, or else for each row of the current step.

    The carry is held by slot too: a step reads it at its own slots, and writes it to those of the next step.
    """

    def __init__(self, code: Function, program: Program, plan: Plan, memory: Memory, target: Target) -> None:
        self.code, self.program, self.plan, self.lanes = code, program, plan, target.lanes
        self.frame = frame = Frame(code.parameters[0], code.parameters[1], program)
        self.schedule = Schedule(
            lambda token: frame.mask.at(token).load(), frame.counts, frame.steps, frame.direction
        )
        self.operands = {operand: frame.operand(operand) for operand in flat(program.operands)}
        self.ys = [frame.y(i, width_of(vector)) for i, vector in enumerate(program.ys)]
        self.totals = [Strided(frame.total(i), padded(total.width)) for i, total in enumerate(program.totals)]
        self.weights, start = _weights(frame, program, memory), frame.scratch()
        self.scratch = {
            source: start + offset for source, offset in memory.scratch(frame.settings)[0].items()
        }
        self.multiplier = Multiplier(target, self.scratch[memory.staging], start, frame.settings.members)
        self.has_totals = code.variable(0)

    def emit(self, zeroed: int) -> None:
        code, frame, schedule = self.code, self.frame, self.schedule
        parts, tile_rows = frame.settings.parts, frame.settings.tile_rows

        def rank(i: Value) -> Value:
            """Rows are dealt to the parts back and forth, longest first, which evens out their work."""
            return i * parts + (i & 1).equals(0).select(frame.part, parts - 1 - frame.part)

        rounds = frame.rows // parts
        my_rows = (rank(rounds) < frame.rows).select(rounds + 1, rounds)
        with code.range(0, my_rows, tile_rows) as first:
            size = (my_rows - first).at_most(tile_rows)
            schedule.start_tile(size, lambda j: frame.order[rank(first + j)].cast("sext", INT))
            with code.range(0, size) as j:
                for carry in self.program.operands.carry:
                    self._slot(carry, j).copy_from(self.operands[carry].at(schedule.rows[j]), carry.width)
                self._zero_padding(schedule.rows[j], zeroed)
            self._return_carry(schedule.alive.get(), size, code.value(0))
            with code.while_(lambda: schedule.alive.get() > 0):
                self._block()
        with code.when(self.has_totals.get().equals(0)):
            for total, accumulator in zip(self.program.totals, self.totals, strict=True):
                accumulator.start.zero(total.height * accumulator.row)

    def _block(self) -> None:
        code, schedule, none = self.code, self.schedule, self.code.value(0)
        steps, slots = schedule.fill_block(self.frame.settings.slots)
        self._phase(Phase.BEFORE, none, slots, none)
        start = code.variable(0)
        with code.range(0, steps) as step:
            running = schedule.running[step]
            self._phase(Phase.RECURRENCE, start.get(), running, step)
            start.add(running)
            self._return_carry(schedule.running[step + 1], running, start.get())
        self._phase(Phase.AFTER, none, slots, none)
        for total, accumulator in zip(self.program.totals, self.totals, strict=True):
            for index, pair in enumerate(total.pairs):
                left, right = (Strided(self.scratch[source], stride(source.width)) for source in pair)
                self.multiplier.add_outer(
                    slots, left, right, accumulator, total, self.has_totals.get() + index
                )
        self.has_totals.set(1)
        with code.range(0, schedule.alive.get()) as j:
            for carry in self.program.operands.carry:
                self._slot(carry, j).copy_from(self._slot(carry, slots + j), carry.width)

    def _phase(self, phase: Phase, start: Value, count: Value, step: Value) -> None:
        """Does a phase's work on `count` slots from `start` on."""

        def in_scratch(source: Source, j: Any) -> Value:
            return self._slot(source, start + j if self.plan.scratch.get(source, True) else j)

        def locate(place: Source | Result, j: Value) -> tuple[Value, Value | None]:
            group = getattr(place, "group", None)
            if group in ("xs", "ys"):
                rows = self.ys[place.index] if isinstance(place, Result) else self.operands[place]
                return rows.at(self.schedule.slot_tokens[start + j]), rows.stride * self.frame.direction
            if isinstance(place, Result):
                return in_scratch(self.program.operands.carry[place.index], count + j), None
            if group == "context":
                return self.operands[place].at(self.schedule.slot_rows[start + j]), None
            return (self.operands[place].start if group == "shared" else in_scratch(place, j)), None

        for job in self.plan.work[phase]:
            if isinstance(job, Product):
                a, c = (Strided(in_scratch(source, 0), stride(source.width)) for source in (job.row, job))
                self.multiplier.by_weights(count, a, self.weights[job.matrix], c, backwards=step & 1)
            else:
                with self.code.range(0, count) as j:
                    emit_pass(self.code, job, lambda place: locate(place, j), self.lanes)

    def _slot(self, source: Source, slot: Any) -> Value:
        return self.scratch[source] + slot * stride(source.width)

    def _return_carry(self, first: Value, stop: Value, slot: Value) -> None:
        """Writes out the final carry of the tile's rows `first` to `stop`. Row 0's carry is at `slot`."""
        carry: Operand
        with self.code.range(first, stop) as j:
            for carry in self.program.operands.carry:
                final = self.frame.final_carry(carry).at(self.schedule.rows[j])
                final.copy_from(self._slot(carry, slot + j), carry.width)

    def _zero_padding(self, row: Value, zeroed: int) -> None:
        code, steps = self.code, self.frame.steps
        with (
            code.when(self.schedule.count(row) < steps),
            code.range(row * steps, (row + 1) * steps) as token,
            code.when(self.frame.mask.at(token).load().equals(0)),
        ):
            for rows, vector in zip(self.ys[:zeroed], self.program.ys, strict=False):
                rows.at(token).zero(width_of(vector))
