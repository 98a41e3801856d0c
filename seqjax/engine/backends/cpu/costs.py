"""Estimates how long a program takes, in processor cycles. The constants are measured."""

import math
from typing import NamedTuple

from seqjax.engine import internals
from seqjax.engine.backends.cpu.nest import Nest
from seqjax.engine.backends.cpu.orientation import FOLD_INSTRUCTIONS, axes_of, instructions
from seqjax.engine.backends.cpu.plan import Work
from seqjax.engine.backends.cpu.program import Program, Stepper
from seqjax.engine.ir.nodes import Load, OuterSum, Product
from seqjax.engine.loop.partition import Phase
from seqjax.engine.loop.step import flat

INSTRUCTIONS_A_CYCLE = 2
NEST_CYCLES = 6  # to enter a nest for one slot
SLOT_CYCLES = 6  # to list a slot


class Cost(NamedTuple):
    """Cycles for one slot, by what they are spent on."""

    nests: float
    products: float

    @property
    def cycles(self) -> float:
        return self.nests + self.products


def _nest_instructions(nest: Nest) -> float:
    shape, lanes, _ = nest.domain
    last, axes = len(shape) - 1, axes_of(nest.nodes, nest.reloads)
    counts = [*shape[:-1], -(-shape[-1] // lanes)] if shape else []
    total = len(nest.stores) * math.prod(counts)
    for original, varies in axes.items():
        node = nest.reloads.get(original, original)
        each = instructions(node, lanes)
        if isinstance(node, Load) and lanes > 1:
            is_scattered = node.access.strides[-1] not in (0, 1) or any(
                last in axes[arg] for arg in node.args
            )
            each += 2 * lanes if is_scattered else 0
        total += each * math.prod(counts[: max(varies, default=-1) + 1])
    return total + FOLD_INSTRUCTIONS * sum(store.target.size for store in nest.folded)


def _nest_cycles(nest: Nest, phase: Phase, program: Program) -> float:
    cycles, layout = NEST_CYCLES + _nest_instructions(nest) / INSTRUCTIONS_A_CYCLE, program.layout
    is_across = nest.domain.across_slots and (layout.interleaved or phase != Phase.RECURRENT)
    return cycles / layout.lanes if is_across else cycles


def _multiplications(work: list[Work]) -> int:
    return sum(each.multiplications for each in work if isinstance(each, Product))


def _stepper_cost(stepper: Stepper, program: Program) -> Cost:
    work = [(each, phase) for phase in Phase for each in stepper.plan.work[phase]]
    nests = sum(_nest_cycles(each, phase, program) for each, phase in work if isinstance(each, Nest))
    multiplications = _multiplications(stepper.work)
    for total in stepper.totals:
        for term in total.terms:
            if isinstance(term, OuterSum):
                multiplications += term.height * total.width * math.prod(batch.size for batch in term.batches)
            else:
                multiplications += INSTRUCTIONS_A_CYCLE * term.reads[-1].size
    return Cost(nests, multiplications / (INSTRUCTIONS_A_CYCLE * program.layout.lanes))


@internals.cache
def cost_of(program: Program) -> Cost:
    """A replay runs twice."""
    steppers = [program.main, *flat([each] * 2 for each in program.steppers[1:])]
    nests, products = map(sum, zip(*(_stepper_cost(each, program) for each in steppers), strict=True))
    return Cost(nests + SLOT_CYCLES, products)
