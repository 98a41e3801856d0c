"""The portable back end: the loop as XLA operations, for any device."""

from seqjax.engine.xla.loop import run

__all__ = ["run"]
