"""What the GPU and TPU kernels share: a recurrence as pointwise work on equal pieces, between products.

recurrence.py the recurrence of a loop, whole or head by head
plan.py       which pieces there are
arrays.py     operands and results, cut to match
evaluate.py   one step, on whatever part of every piece a kernel holds; pointwise.py has its operations
"""

from seqjax.engine.backends.pallas.arrays import Operands, call, round_up
from seqjax.engine.backends.pallas.evaluate import evaluate
from seqjax.engine.backends.pallas.plan import Accuracy, Plan, Stage, plan
from seqjax.engine.backends.pallas.pointwise import POINTWISE
from seqjax.engine.backends.pallas.recurrence import plan_recurrence, run

__all__ = [
    "POINTWISE",
    "Accuracy",
    "Operands",
    "Plan",
    "Stage",
    "call",
    "evaluate",
    "plan",
    "plan_recurrence",
    "round_up",
    "run",
]
