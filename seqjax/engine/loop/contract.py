"""What the loop primitive computes. Every back end implements this contract."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax import Array

from seqjax.engine.loop.step import Inputs, Step, hoist, trace

KernelUse = Literal["never", "if faster", "always"]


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
    """

    step: Step
    reverse: tuple[bool, ...]
    ragged: bool
    kernel: KernelUse
    residuals: int = 0

    @property
    def tracks(self) -> int:
        return len(self.reverse)


@functools.lru_cache(1024)
def finalize(step: Step) -> tuple[Step, Callable[[Sequence[Array], int], list[Array]]]:
    """Readies a step for a back end, once no more derivatives will be taken.

    Returns the step with no calls or invariant work left in it, and a function from the loop's shared
    operands and its number of tracks to the shared operands of that step.
    """
    if any(eqn.primitive.name == "custom_jvp_call" for eqn in step.eqns):
        types = Inputs(*([var.aval for var in group] for group in step.inputs))
        step = trace(step, types, inline=("jit", "custom_jvp_call"))
    step, prepare = hoist(step)

    def prepare_tracks(shared: Sequence[Array], tracks: int) -> Any:
        return jax.vmap(prepare, axis_size=tracks)(shared)

    return step, prepare_tracks
