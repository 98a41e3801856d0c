"""The Hopper back end: the whole recurrence as one Mosaic GPU kernel, whose weights never leave the chip.

tiling.py     how rows, units and weights are divided among blocks
kernel.py     the loop over time
products.py   a product on the tensor cores, across the blocks of a cluster
cluster.py    copies between those blocks
call.py       the kernel as a JAX function. It alone is imported until a kernel is lowered
"""

from seqjax.engine.backends.pallas.gpu.call import check, is_faster, run
from seqjax.engine.backends.pallas.plan import serves
from seqjax.engine.backends.pallas.recurrence import listing

__all__ = ["check", "is_faster", "listing", "run", "serves"]
