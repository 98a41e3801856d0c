"""A step as loop nests over typed buffers: the form from which every kernel is built.

nodes.py       expressions, the jobs that store them, and the buffers between jobs
graph.py       makes expressions, each only once, and substitutes their indices
ops.py         the pointwise operations
tensors.py     arrays as pieces of expressions, and the moves that only change their indices
builder.py     decides what is written to memory
products.py    which products are matrix multiplications
lookups.py     reads at an index that the step computes
from_jaxpr.py  translates a step
printer.py     lists a program
"""
