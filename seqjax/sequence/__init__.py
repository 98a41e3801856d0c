"""Runs a step along time: one direction or both, stacked, on padded, masked or packed batches.

Every call takes one route:

    api         checks the arguments; `axes` and `layout` find the rows, the real steps and the boundaries
    tracing     traces each direction's step on one row
    wrappers    adds restarts, truncation and states to the step
    decisions   chooses the implementation, which is what `explain` prints
    dispatch    runs it: on the engine, on its `reference`, or in its `parallel` form
"""

from seqjax.sequence.api import bidirectional, scan
from seqjax.sequence.explanation import explain
from seqjax.sequence.pooling import pool
from seqjax.sequence.stacks import stack, stack_step

__all__ = ["bidirectional", "explain", "pool", "scan", "stack", "stack_step"]
