"""Chooses the form of a kernel for a loop and a batch, and weighs it against `lax.scan`.

vector states   rows advance together, so that they share each matrix product
large states    one row and one head at a time, so that the state stays in the cache
tiny states     rows side by side in the vector lanes
"""

import math
from typing import NamedTuple

from seqjax.engine.backends.cpu import settings
from seqjax.engine.backends.cpu.codegen.memory import Memory
from seqjax.engine.backends.cpu.costs import cost_of, kernel_cycles, lax_scan_cycles
from seqjax.engine.backends.cpu.host import host_target, thread_count
from seqjax.engine.backends.cpu.program import Layout, Program, lower
from seqjax.engine.ir.equations import POINTWISE
from seqjax.engine.ir.nodes import Product
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.heads import Heads, find_heads, one_part, state_size
from seqjax.engine.tracing.jaxprs import avals

SMALLEST_PART = 1024  # elements of state, below which cutting it further only adds overhead
LARGEST_PART = 1024  # that is left whole if there are rows enough for all threads
MOST_REPEATED_WORK = 0.2  # by all the parts, as a share of the whole
LARGEST_INTERLEAVED = 512  # elements of any one value
BENEFIT_OF_DOUBT = 1.5  # the estimates are rough, and a gradient gains several times as much as they count
WEIGHTS_FOR_A_STEP = 800_000  # floats: packing this many takes what the kernel gains on one step


class Form(NamedTuple):
    """`program` runs one of `parts` of the loop's `heads`, or else all of it."""

    program: Program
    heads: Heads | None
    parts: int


def choose_form(loop: Loop, rows: int, steps: int) -> Form:
    """For a finalized loop. Raises `Unsupported` if there is none."""
    step, replay = loop.step, loop.replay and loop.replay.step
    state = state_size(step)
    heads = find_heads(step, replay, POINTWISE) if state >= 2 * SMALLEST_PART else None
    parts = 1 if heads is None else _part_count(heads, state, rows * loop.tracks)
    if heads is not None and parts > 1:
        step, replay = one_part(heads, parts)

    lanes, registers = host_target().lanes, host_target().accumulators
    program = lower(step, replay, Layout(lanes, registers, interleaved=False))
    largest = max((aval.size for eqn in step.eqns for aval in avals([*eqn.invars, *eqn.outvars])), default=1)
    if rows > 1 and largest <= LARGEST_INTERLEAVED:
        other = lower(step, replay, Layout(lanes, registers, interleaved=True))
        program = other if is_quicker_in_lanes(program, other, (rows, steps, loop.tracks)) else program
    return Form(program, heads if parts > 1 else None, parts)


def is_quicker_in_lanes(by_row: Program, in_lanes: Program, shape: tuple[int, int, int]) -> bool:
    """For a call of this `shape`: its rows, steps and tracks. Idle lanes and idle threads count."""
    (rows, _, tracks), lanes = shape, in_lanes.layout.lanes
    threads = min(settings.useful_threads(by_row, *shape), rows * tracks)
    vectors_a_thread = math.ceil(math.ceil(rows / lanes) * tracks / threads)
    return (
        cost_of(in_lanes).cycles * lanes * vectors_a_thread < cost_of(by_row).cycles * rows * tracks / threads
    )


def _part_count(heads: Heads, state: int, sequences: int) -> int:
    """The fewest parts that fit the cache and give each thread work."""
    divisor = heads.axis_class.divisor
    counts = [n for n in range(1, divisor + 1) if divisor % n == 0 and state // n >= SMALLEST_PART]
    counts = [n for n in counts if (n - 1) * heads.repeated <= MOST_REPEATED_WORK]
    enough = (n for n in counts if state // n <= LARGEST_PART and n * sequences >= thread_count())
    return next(enough, counts[-1])


def estimates(loop: Loop, rows: int, steps: int) -> tuple[float, float]:
    """The cycles of one step in the kernel and in `lax.scan`."""
    program, _, parts = choose_form(loop, rows, steps)
    threads = settings.divide_work(program, Memory(program), (rows, steps, parts), ragged=False).threads
    return parts * kernel_cycles(program, rows) / threads, lax_scan_cycles(
        loop.step, rows, program.layout.lanes
    )


def beats_lax_scan(loop: Loop, rows: int, steps: int) -> bool:
    """A call begins by copying the weights into panels, which a few steps with large weights do not repay."""
    work = choose_form(loop, rows, steps).program.main.work
    weights = sum(each.matrix.depth * each.matrix.width for each in work if isinstance(each, Product))
    in_kernel, in_lax_scan = estimates(loop, rows, steps)
    return steps > min(weights // WEIGHTS_FOR_A_STEP, 2) and in_kernel <= BENEFIT_OF_DOUBT * in_lax_scan
