"""Recurrent sequence models in JAX: write a cell once, run it right on ragged data and fast."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seqjax import data, heads, nn, train
    from seqjax.cells import Checkpointed, GRUCell, LSTMCell, LSTMState, RNNCell
    from seqjax.sequence import bidirectional, explain, pool, scan, stack, stack_step
    from seqjax.train import fit

__version__ = "0.1.0"
__all__ = [
    "Checkpointed",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "RNNCell",
    "bidirectional",
    "data",
    "explain",
    "fit",
    "heads",
    "nn",
    "pool",
    "scan",
    "stack",
    "stack_step",
    "train",
]


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that `seqjax --help` does not wait for JAX, nor `scan` for Flax."""
    if name in ("data", "heads", "nn", "train"):
        return importlib.import_module(f"seqjax.{name}")
    if name in __all__:
        for home in ("cells", "sequence", "train"):
            if hasattr(module := importlib.import_module(f"seqjax.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'seqjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
