"""Runs a step along time: one direction or both, stacked, on padded, masked or packed batches."""

from seqjax.sequence.pooling import pool
from seqjax.sequence.scans import bidirectional, explain, scan
from seqjax.sequence.stacks import stack, stack_step

__all__ = ["bidirectional", "explain", "pool", "scan", "stack", "stack_step"]
