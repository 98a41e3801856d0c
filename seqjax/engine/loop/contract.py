"""What the loop primitive computes. Every back end implements this contract."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

from jax import Array

from seqjax.engine.internals import Var
from seqjax.engine.loop.step import Inputs, Outputs, Step, halves, joined

T = TypeVar("T")
KernelUse = Literal["never", "if faster", "always"]


class Replay(NamedTuple):
    """A second step over the same mask, whose ys are the first xs of a loop's own step.

    It is the forward pass that a derivative reads, when its states are too large to save. The CPU kernel
    keeps them for one block of steps at a time; any other back end runs the two loops one after the other.
    """

    step: Step
    opposite: bool  # whether it runs against the direction of the loop's own step


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `step` along time for every row, on several independent *tracks* at once.

    A track has its own shared operands and its own direction. The two directions of a bidirectional layer
    are two tracks; so are the members of an ensemble under `vmap`. With B rows, T steps and G tracks:

        mask              [B, T, G or 1]        where False, the carry stays and the step counts for nothing
        shared, totals    [G, ...]
        context, carry    [B, G, ...]
        xs                [B, T, G or 1, ...]
        ys                [B, T, G, ...]        zero where the mask is False

    Attributes:
        reverse: each track's direction.
        ragged: whether the mask can be False anywhere.
        kernel: when to run the device's kernel, where it can serve the step.
        residuals: how many of the last ys are read only by loops with this mask, and so need no zeros.
        may_replay: whether its derivative may replay it, which pays only on a kernel that holds blocks.
        time_major: whether the xs were transposed from `[T, B, ...]`, and the ys will be. The axes stay as
            above, but a kernel that transposes them back lets XLA drop both copies.
    """

    step: Step
    reverse: tuple[bool, ...]
    ragged: bool
    kernel: KernelUse
    residuals: int = 0
    may_replay: bool = False
    replay: Replay | None = None
    time_major: bool = False

    @property
    def tracks(self) -> int:
        return len(self.reverse)

    @property
    def replayed(self) -> int:
        """How many of the step's first xs come from the replay, and so are not operands."""
        return 0 if self.replay is None else len(self.replay.step.outputs.ys)

    @property
    def own_inputs(self) -> Inputs[Var]:
        return self.step.inputs._replace(xs=self.step.inputs.xs[self.replayed :])

    @property
    def inputs(self) -> Inputs[Var]:
        """The variable of each operand. In each group, the step's come before the replay's."""
        return self.own_inputs if self.replay is None else joined(self.own_inputs, self.replay.step.inputs)

    def own_and_replayed(self, operands: Inputs[T]) -> tuple[Inputs[T], Inputs[T]]:
        return halves(operands, self.own_inputs)


Run = Callable[[Loop, Array, Inputs[Array]], Outputs[Array]]  # on a mask and operands


def run_replay_first(run: Run, loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    """Implements a loop with a replay, given a way to run loops that have none."""
    assert loop.replay is not None
    own, replayed = loop.own_and_replayed(operands)
    plain = dataclasses.replace(loop, replay=None)
    reverse = tuple(flag != loop.replay.opposite for flag in loop.reverse)
    first = dataclasses.replace(plain, step=loop.replay.step, reverse=reverse, residuals=loop.replayed)
    return run(plain, mask, own._replace(xs=[*run(first, mask, replayed).ys, *own.xs]))
