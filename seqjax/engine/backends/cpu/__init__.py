"""The CPU back end: a step's whole time loop, compiled by LLVM to vector code and run on XLA's threads.

call.py      the kernel as a JAX function; forms.py chooses how it treats heads and rows
program.py   a loop's steps in the IR, in one of two layouts
plan.py      when each job runs, and which share a loop nest
nest.py      the loops of a nest; orientation.py picks the axis of its vectors
costs.py     how long a program takes; settings.py divides a call among threads and into blocks
codegen/     the kernel's code, written with llvm.py
runtime/     the compiler, the entry point that XLA calls, and its threads
"""

from seqjax.engine.backends.cpu.call import check, is_faster, listing, pack, packing_key, run, serves

__all__ = ["check", "is_faster", "listing", "pack", "packing_key", "run", "serves"]
