"""The kernel as a JAX function: the blocks that fit in vector memory, and its operands."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from seqjax.engine.backends import pallas
from seqjax.engine.backends.pallas import Accuracy, Plan, round_up
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.refusals import Unsupported
from seqjax.engine.loop.step import Inputs, Outputs, flat

LANES, SUBLANES = 128, 8
VECTOR_BYTES = 12 * 2**20  # of the 16 MiB that every TPU gives a kernel; the rest is for spilled registers
MOST_ROWS, MOST_STEPS = 128, 32  # of a block


def check(loop: Loop, rows: int, steps: int) -> None:
    """Raises `Unsupported` unless a TPU can run the loop as a kernel."""
    _block(pallas.plan_recurrence(loop).plan, SUBLANES, 1)


def is_faster(loop: Loop, rows: int, steps: int) -> bool:
    return False


def _weight_type(plan: Plan) -> Any:
    """XLA's default on a TPU is bfloat16 operands too."""
    return jnp.float32 if plan.accuracy >= Accuracy.HIGH else jnp.bfloat16


def _block(plan: Plan, rows: int, steps: int) -> tuple[int, int]:
    """How many rows and steps the kernel holds at once. Pallas keeps two copies of every block."""
    width = round_up(plan.width, LANES)
    weights = sum(len(stage.row) * len(stage.reads) for stage in plan.stages) * width**2
    room = VECTOR_BYTES // 2 - weights * jnp.dtype(_weight_type(plan)).itemsize
    a_step = 4 * (len(flat([*plan.reads.xs, *plan.ys])) * width + LANES)
    a_row = 4 * len(flat([*plan.reads.context, *plan.carry, *plan.carry])) * width
    most_rows = min(room // (a_row + a_step) // SUBLANES * SUBLANES, MOST_ROWS)
    if most_rows <= 0:
        raise Unsupported(f"the recurrent weights of {plan.width} units do not fit in vector memory")
    block_rows = round_up(-(-rows // -(-rows // most_rows)), SUBLANES)
    return block_rows, min((room // block_rows - a_row) // a_step, MOST_STEPS, steps)


def _recur(loop: Loop, real: Array, inputs: Inputs[Array]) -> Outputs[Array]:
    from seqjax.engine.backends.pallas.tpu import kernel  # Pallas takes a while to import

    plan, (_, steps, rows) = pallas.plan(loop.step), real.shape
    block_rows, block_steps = _block(plan, rows, steps)
    launch = functools.partial(kernel.call, plan, steps, block_rows, block_steps, _weight_type(plan))
    return pallas.call(launch, loop, real, inputs, round_up(plan.width, LANES), round_up(rows, block_rows))


def run(loop: Loop, mask: Array, operands: Inputs[Array]) -> Outputs[Array]:
    return pallas.run(_recur, loop, mask, operands)
