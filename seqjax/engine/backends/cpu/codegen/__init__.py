"""Writes a program as LLVM IR.

kernel.py    the loops over rows and time
blocks.py    which real steps make up each block
memory.py    where every buffer lies
nests.py     one loop nest; arithmetic.py and maths.py are its operations
gemm.py      matrix products in register tiles; packing.py lays out their weights
staging.py   quick copies into and out of interleaved memory
totals.py    sums over all steps
"""
