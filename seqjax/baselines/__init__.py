"""The models that recurrent networks are compared with, as pure functions on padded batches."""

from seqjax.baselines.markov import MarkovCell
from seqjax.baselines.windows import WindowCell, delayed, time_window

__all__ = ["MarkovCell", "WindowCell", "delayed", "time_window"]
