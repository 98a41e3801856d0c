"""Flax NNX modules. They hold parameters and random state, and leave the maths to the pure functions."""

from seqjax.nn.recurrent import GRU, LSTM, RNN, Recurrent

__all__ = ["GRU", "LSTM", "RNN", "Recurrent"]
