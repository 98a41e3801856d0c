"""Cells: the maths of one step. They know nothing of time, padding or devices."""

from seqjax.cells.gru import GRUCell
from seqjax.cells.lstm import LSTMCell, LSTMState
from seqjax.cells.mgu import MGUCell
from seqjax.cells.rnn import RNNCell
from seqjax.cells.wrappers import Checkpointed

__all__ = ["Checkpointed", "GRUCell", "LSTMCell", "LSTMState", "MGUCell", "RNNCell"]
