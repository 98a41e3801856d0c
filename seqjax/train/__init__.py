"""Training Flax NNX models with optax, and saving the result."""

from seqjax.train.hosts import HostError, join_hosts
from seqjax.train.loop import History, NonFiniteError, fit, warmup_then_decay
from seqjax.train.noise import add_weight_noise
from seqjax.train.saving import load_model, save_model

__all__ = [
    "History",
    "HostError",
    "NonFiniteError",
    "add_weight_noise",
    "fit",
    "join_hosts",
    "load_model",
    "save_model",
    "warmup_then_decay",
]
