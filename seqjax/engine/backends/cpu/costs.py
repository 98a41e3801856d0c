"""Estimates how long a program takes, in processor cycles. The constants are measured."""

import math
from typing import NamedTuple

from seqjax.engine import internals
from seqjax.engine.backends.cpu.codegen import staging
from seqjax.engine.backends.cpu.host import thread_count
from seqjax.engine.backends.cpu.nest import Nest, choose_loops
from seqjax.engine.backends.cpu.orientation import FOLD_INSTRUCTIONS, axes_of, instructions
from seqjax.engine.backends.cpu.program import Layout, Program, Stepper
from seqjax.engine.ir.nodes import Load, OuterSum, Product
from seqjax.engine.loop import work
from seqjax.engine.loop.partition import Phase
from seqjax.engine.loop.step import Step
from seqjax.engine.tracing.jaxprs import avals

INSTRUCTIONS_A_CYCLE = 2  # of those that are counted here
UNCACHED_BYTES, UNCACHED_LOAD = 256 * 1024, 4  # a vector from a larger buffer takes so many instructions more
STREAMING_ROWS = 4  # a product of fewer rows takes as long as one of this many: it waits for its weights
NEST_CYCLES = 6  # to enter a nest for one slot
SLOT_CYCLES = 4  # to list a slot, or a vector of them
STAGING_CYCLES = 1.5  # to copy an element into or out of interleaved memory
# What XLA's `lax.scan` takes: to start each operation that it cannot fuse, and then for each element.
LAX_OPERATION_CYCLES = 300
LAX_COPY_CYCLES = 3  # of the xs and the ys
LAX_CYCLES = {"sort": 500, "top_k": 100, "cumsum": 20, "gather": 3, "scatter-add": 10, "transpose": 2}
LAX_FACTORISATION_CYCLES = 1500  # for each row, in LAPACK
LAX_SHARE_OF_PEAK = 0.6  # of its matrix products
MULTIPLICATIONS_FOR_A_THREAD = 1_000_000


class Cost(NamedTuple):
    """Cycles for one slot, by what they are spent on."""

    nests: float
    products: float

    @property
    def cycles(self) -> float:
        return self.nests + self.products


def _nest_cycles(nest: Nest, phase: Phase, layout: Layout) -> float:
    shape, lanes, across_slots = nest.domain
    slots = layout.lanes if across_slots and (layout.interleaved or phase != Phase.RECURRENT) else 1
    if layout.interleaved and phase != Phase.RECURRENT and (pairs := staging.copied(nest)):
        return sum(outer.size for outer, _ in pairs) * STAGING_CYCLES
    last, axes = len(shape) - 1, axes_of(nest.nodes, nest.reloads)
    loops = choose_loops(nest, layout.registers)
    total = float(len(nest.stores) * math.prod([*loops.trips, *loops.unrolled]))
    for original, varies in axes.items():
        node = nest.reloads.get(original, original)
        each = instructions(node, lanes * slots) * (node.dtype.itemsize / 4 if slots > 1 else 1)
        if isinstance(node, Load):
            is_indexed = any(slots > 1 or last in axes[arg] for arg in node.args)
            is_strided = lanes > 1 and node.access.strides[-1] not in (0, 1)
            each += 3 * lanes * slots if is_indexed or is_strided else 0
            each += (
                UNCACHED_LOAD
                if node.buffer.size * node.dtype.itemsize > UNCACHED_BYTES and last in varies
                else 0
            )
        depth = max((loops.order.index(axis) + 1 for axis in varies), default=0)
        total += each * math.prod(
            [*(loops.trips[a] for a in loops.order[:depth]), *(loops.unrolled[a] for a in varies)]
        )
    total += FOLD_INSTRUCTIONS * sum(store.target.size for store in nest.folded)
    return (NEST_CYCLES + total / INSTRUCTIONS_A_CYCLE) / slots


def _stepper_cost(stepper: Stepper, program: Program) -> Cost:
    jobs = [(each, phase) for phase in Phase for each in stepper.plan.work[phase]]
    nests = sum(_nest_cycles(each, phase, program.layout) for each, phase in jobs if isinstance(each, Nest))
    multiplications = sum(each.multiplications for each, _ in jobs if isinstance(each, Product))
    for total in stepper.totals:
        for term in total.terms:
            if isinstance(term, OuterSum):
                multiplications += term.height * total.width * math.prod(batch.size for batch in term.batches)
            else:
                multiplications += INSTRUCTIONS_A_CYCLE * term.reads[-1].size
    return Cost(nests, multiplications / (INSTRUCTIONS_A_CYCLE * program.layout.lanes))


@internals.cache
def cost_of(program: Program) -> Cost:
    nests, products = map(sum, zip(*(_stepper_cost(each, program) for each in program.steppers), strict=True))
    return Cost(nests + SLOT_CYCLES / (program.layout.lanes if program.layout.interleaved else 1), products)


def lax_scan_cycles(step: Step, rows: int, lanes: int) -> float:
    """For one step of all rows."""
    streamed = sum(aval.size for aval in avals([*step.inputs.xs, *step.outputs.ys]))
    total = float(LAX_OPERATION_CYCLES + rows * streamed * LAX_COPY_CYCLES)
    for eqn in step.eqns:
        name, operations = eqn.primitive.name, rows * work.operations_in_xla(eqn)
        vectors = operations * max(avals(eqn.outvars)[0].dtype.itemsize, 4) / (4 * lanes)
        if name == "dot_general":
            threads = min(max(operations // MULTIPLICATIONS_FOR_A_THREAD, 1), thread_count())
            total += vectors / (INSTRUCTIONS_A_CYCLE * LAX_SHARE_OF_PEAK * threads)
            total += sum(aval.size for aval in avals(eqn.invars)) / lanes * STREAMING_ROWS
        elif name in work.FACTORISATIONS:
            total += rows * LAX_FACTORISATION_CYCLES
        else:
            total += operations * LAX_CYCLES[name] if name in LAX_CYCLES else 2 * vectors
        total += LAX_OPERATION_CYCLES if work.is_heavy(eqn) or name in LAX_CYCLES else 0
    return total


def recurrent_weights(program: Program) -> list[int]:
    """The size of each matrix that every step reads."""
    work = (each for stepper in program.steppers for each in stepper.plan.work[Phase.RECURRENT])
    return [
        each.matrix.count * each.matrix.depth * each.matrix.width
        for each in work
        if isinstance(each, Product)
    ]


def kernel_cycles(program: Program, rows: int) -> float:
    """For one step of all rows, on one thread."""
    cost = cost_of(program)
    streaming = (
        STREAMING_ROWS * sum(recurrent_weights(program)) / (INSTRUCTIONS_A_CYCLE * program.layout.lanes)
    )
    return rows * cost.nests + max(rows * cost.products, streaming)
