"""`fuse`: puts the `lax.scan`s of an unedited function on the engine.

api.py       traces the function, and runs the rewritten program
modules.py   passes the state of NNX modules through that
rewrite.py   finds the scans, at any depth, and replaces those that gain
calls.py     a scan and the equation that replaces it
residuals.py what a forward scan hands to its backward scan
layouts.py   whether a scan's arrays lie time-major in memory
plan.py      divides a scan's body into what the engine runs and what runs around it
checks.py    the reasons to leave a scan as it is
carries.py   the parts of a carry that are no state: clocks, sums and output arrays
rows.py      which axes of a body are its rows
row_step.py  the step of one row, as the engine takes it
run.py       carries a plan out
"""

from seqjax.fusion.api import Fused, fuse

__all__ = ["Fused", "fuse"]
