"""Runs any row-wise step as one primitive: a portable loop or a fused kernel. It knows no cell by name."""

from seqjax.engine.backends.choice import Choice, default_platform
from seqjax.engine.loop.contract import KernelUse
from seqjax.engine.reports import report
from seqjax.engine.route import can_share_a_loop, choose, has_ordinary_arrays, kernel_for, scan
from seqjax.engine.tracing import jaxprs
from seqjax.engine.tracing.closure import Closure, Code, close
from seqjax.engine.tracing.moving import can_move, moved

__all__ = [
    "Choice",
    "Closure",
    "Code",
    "KernelUse",
    "can_move",
    "can_share_a_loop",
    "choose",
    "close",
    "default_platform",
    "has_ordinary_arrays",
    "jaxprs",
    "kernel_for",
    "moved",
    "report",
    "scan",
]
