"""Training Flax NNX models with optax, and saving the result."""

from seqjax.train.loop import History, NonFiniteError, fit, warmup_then_decay
from seqjax.train.saving import load_model, save_model

__all__ = ["History", "NonFiniteError", "fit", "load_model", "save_model", "warmup_then_decay"]
