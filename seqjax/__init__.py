"""Recurrent sequence models in JAX: write a cell once, run it right on ragged data and fast."""

import importlib
from typing import TYPE_CHECKING, Any

from seqjax.versions import check_versions

if TYPE_CHECKING:
    from seqjax import baselines, data, decode, heads, interop, nn, testing, train
    from seqjax.attention import AttentionCell, AttentionState, Source
    from seqjax.cells import (
        Checkpointed,
        Coefficients,
        ConvLSTMCell,
        GatedDeltaNetCell,
        GLACell,
        GRUCell,
        LayerNorm,
        LearnedCarry,
        LinearCell,
        LRUCell,
        LRUState,
        LSTMCell,
        LSTMState,
        Mamba2Cell,
        MambaCell,
        MatrixCell,
        MGUCell,
        MinGRUCell,
        MinLSTMCell,
        MLSTMCell,
        Noise,
        RecurrentDropout,
        RGLRUCell,
        RNNCell,
        RWKV7Cell,
        SLSTMCell,
        SLSTMState,
        Windowed,
        WindowedState,
        Zoneout,
        coin_flips,
        drop_connect,
        dropout_mask,
    )
    from seqjax.flow import gradient_flow, plot_gradient_flow
    from seqjax.fusion import fuse
    from seqjax.sequence import bidirectional, explain, pool, scan, stack, stack_step
    from seqjax.serving import serve
    from seqjax.train import fit

check_versions()

__version__ = "0.1.0"
__all__ = [
    "AttentionCell",
    "AttentionState",
    "Checkpointed",
    "Coefficients",
    "ConvLSTMCell",
    "GLACell",
    "GRUCell",
    "GatedDeltaNetCell",
    "LRUCell",
    "LRUState",
    "LSTMCell",
    "LSTMState",
    "LayerNorm",
    "LearnedCarry",
    "LinearCell",
    "MGUCell",
    "MLSTMCell",
    "Mamba2Cell",
    "MambaCell",
    "MatrixCell",
    "MinGRUCell",
    "MinLSTMCell",
    "Noise",
    "RGLRUCell",
    "RNNCell",
    "RWKV7Cell",
    "RecurrentDropout",
    "SLSTMCell",
    "SLSTMState",
    "Source",
    "Windowed",
    "WindowedState",
    "Zoneout",
    "baselines",
    "bidirectional",
    "coin_flips",
    "data",
    "decode",
    "drop_connect",
    "dropout_mask",
    "explain",
    "fit",
    "fuse",
    "gradient_flow",
    "heads",
    "interop",
    "nn",
    "plot_gradient_flow",
    "pool",
    "scan",
    "serve",
    "stack",
    "stack_step",
    "testing",
    "train",
]
_SUBMODULES = "baselines", "data", "decode", "heads", "interop", "nn", "testing", "train"


def __getattr__(name: str) -> Any:
    """Loads a name on first use, so that `seqjax --help` does not wait for JAX, nor `scan` for Flax."""
    if name in _SUBMODULES:
        return importlib.import_module(f"seqjax.{name}")
    if name in __all__:
        for home in ("cells", "sequence", "attention", "fusion", "flow", "serving", "train"):
            if hasattr(module := importlib.import_module(f"seqjax.{home}"), name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'seqjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
