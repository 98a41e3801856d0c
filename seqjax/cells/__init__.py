"""Cells: the maths of one step. They know nothing of time, padding or devices."""

from seqjax.cells.conv import ConvLSTMCell
from seqjax.cells.deltanet import GatedDeltaNetCell
from seqjax.cells.dropout import Noise, RecurrentDropout, Zoneout, coin_flips, drop_connect, dropout_mask
from seqjax.cells.gla import GLACell
from seqjax.cells.gru import GRUCell
from seqjax.cells.linear import LinearCell
from seqjax.cells.lru import LRUCell, LRUState
from seqjax.cells.lstm import LSTMCell, LSTMState
from seqjax.cells.mamba import MambaCell
from seqjax.cells.mamba2 import Mamba2Cell
from seqjax.cells.matrix import Coefficients, MatrixCell
from seqjax.cells.mgu import MGUCell
from seqjax.cells.minimal import MinGRUCell, MinLSTMCell
from seqjax.cells.mlstm import MLSTMCell
from seqjax.cells.options import LayerNorm
from seqjax.cells.rglru import RGLRUCell
from seqjax.cells.rnn import RNNCell
from seqjax.cells.rwkv import RWKV7Cell
from seqjax.cells.slstm import SLSTMCell, SLSTMState
from seqjax.cells.window import Windowed, WindowedState
from seqjax.cells.wrappers import Checkpointed, LearnedCarry

__all__ = [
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
    "Windowed",
    "WindowedState",
    "Zoneout",
    "coin_flips",
    "drop_connect",
    "dropout_mask",
]
