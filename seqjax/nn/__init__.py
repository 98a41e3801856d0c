"""Flax NNX modules. They hold parameters and random state, and leave the maths to the pure functions."""

from seqjax.nn.attention import Attention
from seqjax.nn.baselines import Markov, WindowNetwork
from seqjax.nn.dropout import Dropout
from seqjax.nn.heads import CRF, CTC, Bernoulli, Categorical, GaussianMixture, Head
from seqjax.nn.latent import HMM, CategoricalHMM, GaussianHMM, LinearGaussian
from seqjax.nn.layers import (
    GLA,
    GRU,
    LRU,
    LSTM,
    MGU,
    MLSTM,
    RGLRU,
    RNN,
    RWKV7,
    SLSTM,
    ConvLSTM,
    GatedDeltaNet,
    Mamba,
    Mamba2,
    MinGRU,
    MinLSTM,
)
from seqjax.nn.recurrent import Recurrent

__all__ = [
    "CRF",
    "CTC",
    "GLA",
    "GRU",
    "HMM",
    "LRU",
    "LSTM",
    "MGU",
    "MLSTM",
    "RGLRU",
    "RNN",
    "RWKV7",
    "SLSTM",
    "Attention",
    "Bernoulli",
    "Categorical",
    "CategoricalHMM",
    "ConvLSTM",
    "Dropout",
    "GatedDeltaNet",
    "GaussianHMM",
    "GaussianMixture",
    "Head",
    "LinearGaussian",
    "Mamba",
    "Mamba2",
    "Markov",
    "MinGRU",
    "MinLSTM",
    "Recurrent",
    "WindowNetwork",
]
