"""The TPU back end: the recurrence as one Pallas kernel, with its weights and carry in vector memory.

It lowers, and is right in Pallas's interpreter, but has never run on a TPU. So it is never the default.

kernel.py   the grid over chunks of time
call.py     the kernel as a JAX function. It alone is imported until a kernel is lowered
"""

from seqjax.engine.backends.pallas.plan import serves
from seqjax.engine.backends.pallas.recurrence import listing
from seqjax.engine.backends.pallas.tpu.call import check, is_faster, run

__all__ = ["check", "is_faster", "listing", "run", "serves"]
