"""Losses and metrics on padded batches, as pure functions.

Each takes `lengths` (`[*batch]`) or `mask` (`[*batch, time]`) or both, and returns the mean over the real
steps of the whole batch: 0 if there are none. Nothing that padding holds reaches a value or a gradient.
"""

from seqjax.heads.bernoulli import binary_accuracy, binary_cross_entropy
from seqjax.heads.categorical import accuracy, cross_entropy
from seqjax.heads.gaussian import squared_error
from seqjax.heads.masking import masked_mean

__all__ = [
    "accuracy",
    "binary_accuracy",
    "binary_cross_entropy",
    "cross_entropy",
    "masked_mean",
    "squared_error",
]
