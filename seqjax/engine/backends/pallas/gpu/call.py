"""The kernel as a JAX function: where it can run, where it is the default, and its operands."""

import functools
from typing import NamedTuple

import jax
from jax import Array

from seqjax.engine.backends import pallas
from seqjax.engine.backends.pallas import Accuracy, Plan
from seqjax.engine.backends.pallas.gpu import tiling
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Inputs, Outputs

OLDEST_JAX = (0, 11, 2)
MEASURED_DEVICE = "NVIDIA H100 80GB HBM3"  # a slice of it has another name, and no room for large clusters
MOST_STAGES = 2


class Region(NamedTuple):
    """Sizes at which the kernel was measured faster than the portable loop."""

    most_units: int
    most_rows: int
    fewest_steps: int
    fewest_gates: int
    most_accurate: Accuracy

    def holds(self, plan: Plan, rows: int, steps: int) -> bool:
        gates = max((len(stage.row) * len(stage.reads) for stage in plan.stages), default=0)
        is_small = plan.width <= self.most_units and rows <= self.most_rows
        is_busy = steps >= self.fewest_steps and gates >= self.fewest_gates
        return is_small and is_busy and plan.accuracy <= self.most_accurate


REGIONS = [
    Region(128, 512, 8, 1, Accuracy.FLOAT32),
    Region(256, 256, 16, 1, Accuracy.FLOAT32),
    Region(512, 128, 64, 3, Accuracy.HIGH),
]


class Device(NamedTuple):
    kind: str
    compute_capability: str


def device() -> Device:
    first = jax.local_devices()[0]
    return Device(first.device_kind, getattr(first, "compute_capability", "none"))


def check(loop: Loop, rows: int, steps: int) -> None:
    """Raises `Unsupported` unless this GPU can run the loop as a kernel."""
    if jax.__version_info__ < OLDEST_JAX:
        raise Unsupported(f"the GPU kernel needs jax 0.11.2 or newer, and this is {jax.__version__}")
    if (found := device().compute_capability) != "9.0":
        raise Unsupported(f"the GPU kernel needs Hopper, compute capability 9.0, and this GPU has {found}")
    tiling.candidates(pallas.plan_recurrence(loop).plan)


def is_faster(loop: Loop, rows: int, steps: int) -> bool:
    plan, _, heads = pallas.plan_recurrence(loop)
    pairs_of_tracks = -(-loop.tracks * heads // 2)  # the regions allow for two directions
    is_within = any(region.holds(plan, rows * pairs_of_tracks, steps) for region in REGIONS)
    return is_within and len(plan.stages) <= MOST_STAGES and device().kind == MEASURED_DEVICE


def _recur(loop: Loop, real: Array, inputs: Inputs[Array]) -> Outputs[Array]:
    from seqjax.engine.backends.pallas.gpu import kernel  # Pallas takes a while to import

    plan, (_, steps, rows) = pallas.plan(loop.step), real.shape
    tiles = tiling.choose(plan, rows, loop.tracks)
    launch = functools.partial(kernel.call, plan, tiles, steps)
    return pallas.call(launch, loop, real, inputs, tiles.width, max(rows, tiles.rows))


def run(loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    return pallas.run(_recur, loop, mask, operands)
