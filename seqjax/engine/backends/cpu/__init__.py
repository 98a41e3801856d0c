"""The CPU back end: a step's whole time loop, compiled by LLVM to vector code and run on XLA's threads.

plan.py      when each part of a step is computed, and what is kept
kernel.py    the loops over rows and time; schedule.py, passes.py and products.py fill them
runtime.py   the entry point that XLA calls, and its threads
call.py      the kernel as a JAX function
"""

from seqjax.engine.backends.cpu.call import check, is_faster, run

__all__ = ["check", "is_faster", "run"]
