"""Cells: the maths of one step. They know nothing of time, padding or devices."""

from seqjax.cells.conv import ConvLSTMCell
from seqjax.cells.dropout import Noise, RecurrentDropout, Zoneout, coin_flips, drop_connect, dropout_mask
from seqjax.cells.gru import GRUCell
from seqjax.cells.linear import LinearCell
from seqjax.cells.lru import LRUCell, LRUState
from seqjax.cells.lstm import LSTMCell, LSTMState
from seqjax.cells.mgu import MGUCell
from seqjax.cells.minimal import MinGRUCell, MinLSTMCell
from seqjax.cells.options import LayerNorm
from seqjax.cells.rnn import RNNCell
from seqjax.cells.wrappers import Checkpointed, LearnedCarry

__all__ = [
    "Checkpointed",
    "ConvLSTMCell",
    "GRUCell",
    "LRUCell",
    "LRUState",
    "LSTMCell",
    "LSTMState",
    "LayerNorm",
    "LearnedCarry",
    "LinearCell",
    "MGUCell",
    "MinGRUCell",
    "MinLSTMCell",
    "Noise",
    "RNNCell",
    "RecurrentDropout",
    "Zoneout",
    "coin_flips",
    "drop_connect",
    "dropout_mask",
]
