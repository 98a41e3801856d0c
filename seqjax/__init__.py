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
_SUBMODULES = "baselines", "data", "decode", "extras", "heads", "interop", "nn", "testing", "train"
_HOMES = {"fit": "train", "gradient_flow": "flow", "plot_gradient_flow": "flow"}


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that `seqjax --help` does not wait for JAX, nor `scan` for Flax."""
    if name in _SUBMODULES:
        return importlib.import_module(f"seqjax.{name}")
    if not name.startswith("_"):
        for home in [_HOMES[name]] if name in _HOMES else ["cells", "sequence"]:
            module = importlib.import_module(f"seqjax.{home}")
            if name in _HOMES or name in module.__all__:
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'seqjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
