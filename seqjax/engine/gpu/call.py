"""The kernel as a JAX function: where it can run, where it is the default, and its operands."""

import functools

import jax
from jax import Array

from seqjax.engine import pieces, xla
from seqjax.engine.gpu import tiling
from seqjax.engine.loop import Loop
from seqjax.engine.step import Inputs, Outputs, Step, Unsupported

OLDEST_JAX = (0, 11, 2)


def compute_capability() -> str:
    return getattr(jax.local_devices()[0], "compute_capability", "unknown")


def check(step: Step) -> None:
    """Raises `Unsupported` unless this GPU can run `step` as a kernel."""
    if jax.__version_info__ < OLDEST_JAX:
        raise Unsupported(f"the GPU kernel needs jax 0.11.2 or newer, and this is {jax.__version__}")
    if (found := compute_capability()) != "9.0":
        raise Unsupported(f"the GPU kernel needs Hopper, compute capability 9.0, and this GPU has {found}")
    tiling.candidates(pieces.plan_recurrence(step))


def is_faster(step: Step, rows: int, steps: int) -> bool:
    return False


def _recur(loop: Loop, real: Array, inputs: Inputs) -> Outputs:
    from seqjax.engine.gpu import kernel  # Pallas takes a while to import

    plan, (_, steps, rows) = pieces.plan(loop.step), real.shape
    tiles = tiling.choose(plan, rows, loop.tracks)
    operands = pieces.operands(loop, real, inputs, tiles.width, max(rows, tiles.rows))
    return pieces.results(loop, real, *kernel.call(plan, tiles, operands, steps))


run = functools.partial(xla.run, recur=_recur)
