"""A finalized loop as the plans that the kernel runs, in one of two layouts.

A *slot* is one real step of one row. By default each slot's buffers lie by themselves, and vectors run along
their elements. For tiny steps, neighbouring rows are *interleaved* element by element, and each takes one
lane. Scalars are interleaved in both layouts.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqjax.engine import internals
from seqjax.engine.backends.cpu import orientation
from seqjax.engine.backends.cpu.nest import Domain
from seqjax.engine.backends.cpu.plan import Plan, Work, plan
from seqjax.engine.internals import Atom
from seqjax.engine.ir.builder import Builder, Policy
from seqjax.engine.ir.from_jaxpr import external, translate
from seqjax.engine.ir.nodes import Buffer, Carry, External, Job, Store, Temporary, Total
from seqjax.engine.loop.partition import Phase
from seqjax.engine.loop.step import Inputs, Step, flat, halves

SMALLEST_MATRIX = 128  # weights; a smaller product costs less as a loop nest than the call of a routine does


class Layout(NamedTuple):
    lanes: int  # of a vector of float32
    registers: int  # vectors that a nest may hold
    interleaved: bool

    def interleaves(self, buffer: Buffer) -> bool:
        return not isinstance(buffer, External) and (self.interleaved or buffer.size == 1)


class Stepper(NamedTuple):
    """One of a loop's steps, planned.

    Attributes:
        resident: what is copied in for each row, and from where: the carry and, if interleaved, the context.
        carry: the first of those.
    """

    plan: Plan
    resident: dict[Carry, External]
    carry: Sequence[Carry]
    totals: Sequence[Total]

    @property
    def work(self) -> list[Work]:
        return flat(self.plan.work[phase] for phase in Phase)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Attributes:

    tape: the ys of the replay, which the main step reads.
    """

    layout: Layout
    operands: Inputs[External]
    ys: Sequence[External]
    main: Stepper
    replay: Stepper | None
    tape: Sequence[Temporary]

    @functools.cached_property
    def steppers(self) -> list[Stepper]:
        return [self.main] if self.replay is None else [self.main, self.replay]


@internals.cache
def lower(step: Step, replay: Step | None, layout: Layout) -> Program:
    """Raises `Unsupported` if the IR cannot express a step."""
    taped = [] if replay is None else replay.outputs.ys
    tape = [Temporary(buffer.size, buffer.dtype) for buffer in _externals(taped, "ys")]
    own = step.inputs._replace(xs=step.inputs.xs[len(tape) :])
    groups = zip(own._fields, own, replay.inputs if replay else Inputs([], [], [], []), strict=True)
    operands = Inputs(*(_externals([*first, *second], name) for name, first, second in groups))
    first, second = halves(operands, own)
    ys = _externals(step.outputs.ys, "ys")
    replayed = None if replay is None else _plan_step(replay, layout, second, [], tape)
    return Program(layout, operands, ys, _plan_step(step, layout, first, tape, ys), replayed, tape)


def _externals(atoms: Sequence[Atom], group: str) -> list[External]:
    return [external(atom, group, index) for index, atom in enumerate(atoms)]


def _plan_step(
    step: Step, layout: Layout, operands: Inputs[External], tape: Sequence[Buffer], ys: Sequence[Buffer]
) -> Stepper:
    builder = Builder(Policy(math.inf if layout.interleaved else SMALLEST_MATRIX, stores_to_save_work=True))

    def is_staged(buffer: Buffer) -> bool:
        return isinstance(buffer, External) and (layout.interleaved or buffer.size == 1)

    def staged(x: External) -> Buffer:
        return builder.in_scratch(builder.read(x, [x.size])) if is_staged(x) else x

    by_row = [*operands.carry, *(operands.context if layout.interleaved else [])]
    resident = {Carry(operand.size, operand.dtype): operand for operand in by_row}
    carry, context = list(resident)[: len(operands.carry)], list(resident)[len(operands.carry) :]
    xs = [*tape, *map(staged, operands.xs)]
    results = translate(builder, step, Inputs(operands.shared, context or operands.context, carry, xs))
    for tensor, y in zip(results.ys, ys, strict=True):
        builder.store(builder.read(builder.in_scratch(tensor), [y.size]) if is_staged(y) else tensor, y)
    for tensor, buffer in zip(results.carry, carry, strict=True):
        if tensor != builder.read(buffer, tensor.shape):
            builder.store(tensor, buffer)

    def arrange(store: Store) -> tuple[Store, Domain]:
        buffers = [buffer for buffer in [*store.reads, store.target] if not _is_shared(buffer)]
        across_slots = all(map(layout.interleaves, buffers)) and (layout.interleaved or not store.shape)
        if len(store.shape) > 1 and (layout.interleaved or store.shape[-1] < layout.lanes):
            store = orientation.merged(builder.graph, store)
        store, lanes = orientation.orient(builder.graph, store, 1 if layout.interleaved else layout.lanes)
        return store, Domain(store.shape, lanes, across_slots)

    summed = [buffer for total in results.totals for term in total.terms for buffer in term.reads]
    jobs = [*_live(builder.jobs, {*summed, *ys}, carry)][::-1]
    return Stepper(
        plan(builder.graph, jobs, carry, summed, arrange, layout.registers), resident, carry, results.totals
    )


def _is_shared(buffer: Buffer) -> bool:
    return isinstance(buffer, External) and buffer.group == "shared"


def _live(jobs: Sequence[Job], wanted: set[Buffer], carry: Sequence[Carry]) -> Iterator[Job]:
    """The jobs that lead to the `wanted` buffers or the carry, last first."""
    wanted = {*wanted, *carry}
    for job in reversed(jobs):
        if job.target in wanted:
            wanted.update(job.reads)
            yield job
