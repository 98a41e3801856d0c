"""Runs any row-wise step as one primitive: a portable loop or a fused kernel. It knows no cell by name."""

from seqjax.engine.back_ends import Choice
from seqjax.engine.closure import Closure, close
from seqjax.engine.entry import can_share_a_loop, choose, has_ordinary_arrays, scan
from seqjax.engine.loop import KernelUse
from seqjax.engine.moving import can_move, moved

__all__ = [
    "Choice",
    "Closure",
    "KernelUse",
    "can_move",
    "can_share_a_loop",
    "choose",
    "close",
    "has_ordinary_arrays",
    "moved",
    "scan",
]
