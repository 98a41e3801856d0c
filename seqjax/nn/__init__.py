"""Flax NNX modules. They hold parameters and random state, and leave the maths to the pure functions."""

from seqjax.nn.attention import Attention
from seqjax.nn.baselines import Markov, WindowNetwork
from seqjax.nn.dropout import Dropout
from seqjax.nn.heads import CRF, CTC, Bernoulli, Categorical, GaussianMixture, Head
from seqjax.nn.layers import GRU, LRU, LSTM, MGU, RNN, ConvLSTM, MinGRU, MinLSTM
from seqjax.nn.recurrent import Recurrent

__all__ = [
    "CRF",
    "CTC",
    "GRU",
    "LRU",
    "LSTM",
    "MGU",
    "RNN",
    "Attention",
    "Bernoulli",
    "Categorical",
    "ConvLSTM",
    "Dropout",
    "GaussianMixture",
    "Head",
    "Markov",
    "MinGRU",
    "MinLSTM",
    "Recurrent",
    "WindowNetwork",
]
