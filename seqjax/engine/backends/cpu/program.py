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

    replay: fills the `tape`, which the main step reads.
    advance: the replay without that, which only moves its carry on.
    """

    layout: Layout
    operands: Inputs[External]
    ys: Sequence[External]
    main: Stepper
    replay: Stepper | None = None
    advance: Stepper | None = None
    tape: Sequence[Temporary] = ()

    @functools.cached_property
    def steppers(self) -> list[Stepper]:
        return [each for each in (self.main, self.replay, self.advance) if each is not None]

    @property
    def resident(self) -> dict[Carry, External]:
        return self.main.resident | (self.replay.resident if self.replay else {})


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
    main = _Planner(step, layout, first, tape, ys).plan(ys)
    if replay is None:
        return Program(layout, operands, ys, main)
    planner = _Planner(replay, layout, second, [], tape)
    return Program(layout, operands, ys, main, planner.plan(tape), planner.plan([]), tape)


def _externals(atoms: Sequence[Atom], group: str) -> list[External]:
    return [external(atom, group, index) for index, atom in enumerate(atoms)]


class _Planner:
    """Translates a step whose first xs are on the `tape`. What is interleaved is copied in and out."""

    def __init__(
        self,
        step: Step,
        layout: Layout,
        operands: Inputs[External],
        tape: Sequence[Buffer],
        ys: Sequence[Buffer],
    ) -> None:
        smallest_matrix = math.inf if layout.interleaved else SMALLEST_MATRIX
        self._layout, self._builder = layout, Builder(Policy(smallest_matrix, stores_to_save_work=True))
        builder = self._builder
        by_row = [*operands.carry, *(operands.context if layout.interleaved else [])]
        self._resident = {Carry(operand.size, operand.dtype): operand for operand in by_row}
        self._carry = list(self._resident)[: len(operands.carry)]
        context = list(self._resident)[len(operands.carry) :] or operands.context
        xs = [builder.in_scratch(builder.read(x, [x.size])) if self._is_staged(x) else x for x in operands.xs]
        results = translate(builder, step, Inputs(operands.shared, context, self._carry, [*tape, *xs]))
        self._totals = results.totals
        for tensor, y in zip(results.ys, ys, strict=True):
            builder.store(
                builder.read(builder.in_scratch(tensor), [y.size]) if self._is_staged(y) else tensor, y
            )
        for tensor, buffer in zip(results.carry, self._carry, strict=True):
            if tensor != builder.read(buffer, tensor.shape):
                builder.store(tensor, buffer)

    def plan(self, ys: Sequence[Buffer]) -> Stepper:
        """The work for the carry, the totals and these ys."""
        summed = [buffer for total in self._totals for term in total.terms for buffer in term.reads]
        jobs = [*_live(self._builder.jobs, {*summed, *ys, *self._carry})][::-1]
        planned = plan(self._builder.graph, jobs, self._carry, summed, self._arrange, self._layout.registers)
        return Stepper(planned, self._resident, self._carry, self._totals)

    def _is_staged(self, buffer: Buffer) -> bool:
        return isinstance(buffer, External) and (self._layout.interleaved or buffer.size == 1)

    def _arrange(self, store: Store) -> tuple[Store, Domain]:
        layout, graph = self._layout, self._builder.graph
        buffers = [buffer for buffer in [*store.reads, store.target] if not _is_shared(buffer)]
        across_slots = all(map(layout.interleaves, buffers)) and (layout.interleaved or not store.shape)
        if store.offset is not None:
            across_slots = False
        elif len(store.shape) > 1 and (layout.interleaved or store.shape[-1] < layout.lanes):
            store = orientation.merged(graph, store)
        store, lanes = orientation.orient(graph, store, 1 if layout.interleaved else layout.lanes)
        return store, Domain(store.shape, lanes, across_slots)


def _is_shared(buffer: Buffer) -> bool:
    return isinstance(buffer, External) and buffer.group == "shared"


def _live(jobs: Sequence[Job], wanted: set[Buffer]) -> Iterator[Job]:
    """The jobs that lead to the `wanted` buffers, last first. It adds what they read to those."""
    for job in reversed(jobs):
        if job.target in wanted:
            wanted.update(job.reads)
            yield job
