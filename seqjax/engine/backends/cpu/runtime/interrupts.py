"""Lets Ctrl-C interrupt the wait for a long kernel.

XLA runs a program of under 1,000 operations on the calling thread, where Python sees no signal until it ends.
It counts none for a kernel. So a long kernel is given an operand that takes more than that to compute.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

NOTICEABLE_CYCLES = 30_000_000  # about 10 ms; a shorter call is not worth handing to another thread
OPERATIONS = 2048


def interruptible(numbers: ArrayLike, cycles: float) -> ArrayLike:
    """The same `numbers`. If the kernel is long, a sum of zeros that XLA cannot see is added to them."""
    if cycles < NOTICEABLE_CYCLES:
        return numbers
    return numbers + jax.lax.optimization_barrier(jnp.zeros(OPERATIONS, jnp.int32)).sum(dtype=jnp.int32)
