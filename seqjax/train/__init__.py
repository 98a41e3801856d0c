"""Training Flax NNX models with optax, and saving the result."""

from seqjax.train.epochs import Steps
from seqjax.train.history import History
from seqjax.train.hosts import HostError, Hosts, join_hosts
from seqjax.train.loop import NonFiniteError, fit
from seqjax.train.noise import add_weight_noise
from seqjax.train.saving import load_model, save_model
from seqjax.train.schedule import warmup_then_decay

__all__ = [
    "History",
    "HostError",
    "Hosts",
    "NonFiniteError",
    "Steps",
    "add_weight_noise",
    "fit",
    "join_hosts",
    "load_model",
    "save_model",
    "warmup_then_decay",
]
