"""Chooses the form of a kernel for a loop and a batch, and weighs it against `lax.scan`.

vector states   rows advance together, so that they share each matrix product
large states    one row and one head at a time, so that the state stays in the cache
tiny states     rows side by side in the vector lanes
"""

from typing import NamedTuple

from seqjax.engine.backends.cpu import settings
from seqjax.engine.backends.cpu.costs import cost_of
from seqjax.engine.backends.cpu.host import host_target, thread_count
from seqjax.engine.backends.cpu.program import Layout, Program, lower
from seqjax.engine.ir.equations import POINTWISE
from seqjax.engine.ir.nodes import Product
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.heads import Heads, find_heads, one_part
from seqjax.engine.tracing.jaxprs import avals

SMALLEST_PART = 1024  # elements of state, below which cutting it further only adds overhead
LARGEST_PART = 1024  # that is left whole if there are rows enough for all threads
LARGEST_INTERLEAVED = 512  # elements of any one value
WEIGHTS_FOR_A_STEP = 800_000  # floats: packing this many takes what the kernel gains on one step


class Form(NamedTuple):
    """`program` runs one of `parts` of the loop's `heads`, or else all of it."""

    program: Program
    heads: Heads | None
    parts: int


def choose_form(loop: Loop, rows: int, steps: int) -> Form:
    """For a finalized loop. Raises `Unsupported` if there is none."""
    step, replay = loop.step, loop.replay and loop.replay.step
    state = max((aval.size for aval in avals(step.inputs.carry)), default=0)
    heads = find_heads(step, replay, POINTWISE) if state >= 2 * SMALLEST_PART else None
    parts = 1 if heads is None else _part_count(heads.axis_class.divisor, state, rows * loop.tracks)
    if heads is not None and parts > 1:
        step, replay = one_part(heads, parts)

    lanes, registers = host_target().lanes, host_target().accumulators
    program = lower(step, replay, Layout(lanes, registers, interleaved=False))
    largest = max((aval.size for eqn in step.eqns for aval in avals([*eqn.invars, *eqn.outvars])), default=1)
    if rows > 1 and largest <= LARGEST_INTERLEAVED:
        other = lower(step, replay, Layout(lanes, registers, interleaved=True))
        threads = min(settings.useful_threads(program, rows, steps, loop.tracks), rows * loop.tracks)
        vectors = -(-rows // lanes) * loop.tracks
        if (
            cost_of(other).cycles * lanes * -(-vectors // threads)
            < cost_of(program).cycles * rows * loop.tracks / threads
        ):
            program = other
    return Form(program, heads if parts > 1 else None, parts)


def _part_count(divisor: int, state: int, sequences: int) -> int:
    """The fewest parts that fit the cache and give each thread work."""
    counts = [n for n in range(1, divisor + 1) if divisor % n == 0 and state // n >= SMALLEST_PART]
    enough = (n for n in counts if state // n <= LARGEST_PART and n * sequences >= thread_count())
    return next(enough, counts[-1])


def beats_lax_scan(loop: Loop, rows: int, steps: int) -> bool:
    """A call begins by copying the weights into panels, which a few steps with large weights do not repay."""
    work = choose_form(loop, rows, steps).program.main.work
    weights = sum(each.matrix.depth * each.matrix.width for each in work if isinstance(each, Product))
    return steps > min(weights // WEIGHTS_FOR_A_STEP, 2)
