"""The models that recurrent networks are compared with, as pure functions on padded batches."""

from seqjax.baselines.hmm import HMM
from seqjax.baselines.kalman import Gaussians, LinearGaussian
from seqjax.baselines.markov import MarkovCell
from seqjax.baselines.windows import WindowCell, delayed, time_window

__all__ = ["HMM", "Gaussians", "LinearGaussian", "MarkovCell", "WindowCell", "delayed", "time_window"]
