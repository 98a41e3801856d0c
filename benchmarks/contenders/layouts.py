"""Our weights in the peers' gate orders."""

import numpy as np


def reordered(cell, order):
    """The input and recurrent weights, then the two biases, with our gates taken in `order`."""
    recurrent_bias = np.zeros_like(cell.bias)
    if getattr(cell, "candidate_bias", None) is not None:
        recurrent_bias[-cell.hidden_size :] = cell.candidate_bias
    arrays = cell.input_weights, cell.recurrent_weights, cell.bias, recurrent_bias
    return [np.concatenate([np.split(a, len(order), -1)[i] for i in order], -1) for a in arrays]
