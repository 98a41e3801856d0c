"""Runs any row-wise step as one primitive: a portable loop or a fused kernel. It knows no cell by name."""

from seqjax.engine.closure import Closure, close
from seqjax.engine.entry import check, check_kernel, scan
from seqjax.engine.step import Unsupported

__all__ = ["Closure", "Unsupported", "check", "check_kernel", "close", "scan"]
