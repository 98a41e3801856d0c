"""The recurrence of a loop as a kernel holds it: whole if it is on vectors, or else each head as a track."""

import functools
from typing import NamedTuple

from jax import Array

from seqjax.engine import internals
from seqjax.engine.backends import xla
from seqjax.engine.backends.pallas.plan import Plan, plan, spans_of
from seqjax.engine.backends.xla.loop import Recur
from seqjax.engine.backends.xla.split import split
from seqjax.engine.ir.equations import POINTWISE
from seqjax.engine.ir.nodes import FLOAT32, Access, External, Store
from seqjax.engine.ir.printer import JobPrinter
from seqjax.engine.loop.batching import TRACK_AXES
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.finalize import finalize
from seqjax.engine.loop.heads import Heads, find_heads, one_part, run_as_tracks
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Inputs, Outputs, Step

TRACKS_FIRST = dict.fromkeys(TRACK_AXES, 0)  # as a `Recur` has them


class Recurrence(NamedTuple):
    """`plan` runs one of `parts` of the `heads`, or else all of it."""

    plan: Plan
    heads: Heads | None = None
    parts: int = 1


def plan_recurrence(loop: Loop) -> Recurrence:
    """For the recurrence within a loop's step."""
    step = finalize(loop.step).step
    xla.check(step)
    if loop.replay is not None:
        _divided(split(finalize(loop.replay.step).step).recurrence)
    return _divided(split(step).recurrence)


@internals.cache
def _divided(step: Step) -> Recurrence:
    try:
        return Recurrence(plan(step))
    except Unsupported:
        heads = find_heads(step, None, POINTWISE)
        if heads is None:
            raise
    parts = heads.axis_class.divisor
    return Recurrence(plan(one_part(heads, parts)[0]), heads, parts)


def run(recur: Recur, loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    """Implements `Loop`, given a kernel for recurrences that `plan` takes whole."""
    return xla.run(loop, mask, operands, functools.partial(_by_head, recur))


def _by_head(recur: Recur, loop: Loop, real: Array, inputs: Inputs[Array]) -> Outputs[Array]:
    _, heads, parts = _divided(loop.step)
    if heads is None:
        return recur(loop, real, inputs)
    return run_as_tracks(recur, heads, parts, loop, real, inputs, TRACKS_FIRST)


def listing(loop: Loop, rows: int, steps: int) -> list[str]:
    (planned, _, parts), printer = plan_recurrence(loop), JobPrinter()
    lines = [f"{parts} tracks, along the first axis of the carry"] if parts > 1 else []
    lines += [printer.product(product) for stage in planned.stages for product, _ in stage.terms[0]]
    for group, vectors in (("carry", planned.carry), ("ys", planned.ys)):
        for index, vector in enumerate(vectors):
            target = External(sum(piece.width for piece in vector), FLOAT32, group, index)
            for piece, (offset, width) in zip(vector, spans_of(vector), strict=True):
                lines += printer.nest([Store((width,), piece.node, target, Access(offset, (1,)))], {})
    return lines
