"""Cells: the maths of one step. They know nothing of time, padding or devices."""

from seqjax.cells.gru import GRUCell
from seqjax.cells.lstm import LSTMCell, LSTMState
from seqjax.cells.rnn import RNNCell

__all__ = ["GRUCell", "LSTMCell", "LSTMState", "RNNCell"]
