"""The portable back end: the loop as XLA operations, for any device.

split.py   which equations must stay in the loop
loop.py    what runs before and after it, for all steps at once
scan.py    the loop itself, which an accelerator's kernel replaces
"""

from seqjax.engine.backends.xla.loop import run
from seqjax.engine.backends.xla.split import check

__all__ = ["check", "run"]
