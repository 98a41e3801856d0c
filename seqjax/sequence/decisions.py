"""Decides how each pass runs. `dispatch` carries a decision out, and `explain` prints it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from seqjax import engine
from seqjax.engine import Choice, Closure
from seqjax.sequence import chunks, sharding
from seqjax.sequence.records import Batch, Options
from seqjax.sequence.types import PyTree, Types
from seqjax.sequence.wrappers import Inputs, Pass

NO_SPLIT = Choice(
    "scan",
    "on an explicit mesh, nothing but the batch axes of xs may be sharded, and the step may hold no control "
    "flow, solver or `custom_vjp`",
)


class Refused(ValueError):
    """The implementation that the caller named cannot run a step."""


class Question(NamedTuple):
    """The arguments of `engine.choose` and `engine.report`."""

    step: Closure
    carry: Types
    xs: PyTree
    context: PyTree
    shape: tuple[int, int]  # the rows and the steps of one loop, on one device
    name: str | None


@dataclasses.dataclass(frozen=True)
class Decision:
    """How one loop runs.

    Attributes:
        passes: one, or two directions that run side by side as tracks.
        question: what the engine answered with `choice`; None if the choice is not the engine's.
        split: how the rows are divided among devices, unless that is left to XLA.
        chunk: the number of steps that a gradient redoes at a time, or None.
        time_major: whether the user's arrays have time as their first axis.
    """

    passes: Sequence[Pass]
    choice: Choice
    question: Question | None
    split: sharding.Split | None
    chunk: int | None
    time_major: bool = False

    @property
    def kernel(self) -> engine.KernelUse:
        return engine.kernel_for(self.choice, self.question and self.question.name)


def decide(passes: Sequence[Pass], batch: Batch, options: Options) -> list[Decision]:
    """One decision for all the passes if they can share a loop, or else one for each."""
    decisions = [_decide_alone(each, batch, options) for each in passes]
    if len(passes) > 1 and _can_share_a_loop(decisions):
        return [dataclasses.replace(decisions[0], passes=passes)]
    return decisions


def refuse_a_fallback(decision: Decision) -> None:
    """A caller who names the kernel gets it or an error, except on arrays that only `lax.scan` can hold."""
    question = decision.question
    if question is None or question.name != "fused" or decision.choice.implementation == "fused":
        return
    if engine.has_ordinary_arrays((question.step, question.xs, question.context)):
        raise Refused(
            f"implementation='fused' cannot run this step: {decision.choice.reason}. "
            "Leave `implementation` unset to run the fastest one that can."
        )


def _decide_alone(only: Pass, batch: Batch, options: Options) -> Decision:
    xs, layout = batch.xs, batch.layout
    chunk = chunks.size_of(options.remat, layout.steps)
    if only.parallel is not None:
        return Decision([only], only.parallel.choice, None, None, chunk)

    mesh = sharding.mesh_of((xs, layout))
    split = None if mesh is None else sharding.find_split(mesh, only.step, xs, layout)
    is_explicit = sharding.is_explicit(mesh or sharding.mesh_of((only.step, only.carry)))
    if is_explicit and split is None and options.implementation != "scan":
        return Decision([only], NO_SPLIT, None, None, chunk)

    question = Question(
        step=only.step,
        carry=only.step.out_avals[0],
        xs=Inputs(layout.to_steps(xs), only.marks),
        context=only.context,
        shape=(layout.rows if split is None else split.rows_each(layout.rows), chunk or layout.steps),
        name=options.implementation,
    )
    choice = engine.choose(*question)
    # XLA partitions `lax.scan` on any mesh, the portable loop on an automatic one, and a kernel on none.
    needs_split = choice.implementation == "fused" or (choice.implementation == "xla" and is_explicit)
    return Decision([only], choice, question, split if needs_split else None, chunk, layout.time_major)


def _can_share_a_loop(decisions: Sequence[Decision]) -> bool:
    """Tracks take the same steps at a time, which chunks from opposite ends do not, and have one context."""
    passes = [decision.passes[0] for decision in decisions]
    return (
        all(decision.choice.implementation in ("xla", "fused") for decision in decisions)
        and decisions[0].chunk is None
        and all(leaf is None for each in passes for leaf in each.context.start)
        and engine.can_share_a_loop([each.step for each in passes])
    )
