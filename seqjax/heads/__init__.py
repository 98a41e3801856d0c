"""Output distributions on padded batches, as pure functions: losses, metrics, predictions and samples.

Most take `lengths` (`[*batch]`) or `mask` (`[*batch, time]`) or both. A loss is a mean over the whole batch:
0 if it has no real step. Nothing that padding holds reaches a value or a gradient.
"""

from seqjax.heads.bernoulli import bernoulli_predict, bernoulli_sample, binary_accuracy, binary_cross_entropy
from seqjax.heads.categorical import accuracy, categorical_predict, categorical_sample, cross_entropy
from seqjax.heads.crf import crf_log_likelihood, crf_loss, crf_marginals, crf_sample, crf_viterbi
from seqjax.heads.ctc import ctc_log_likelihood, ctc_loss
from seqjax.heads.ctc_decoding import Transcript, ctc_beam_search, ctc_greedy, ctc_sample
from seqjax.heads.gaussian import squared_error
from seqjax.heads.masking import masked_mean
from seqjax.heads.mixture import Mixture, gaussian_mixture, mixture_loss, mixture_predict, mixture_sample
from seqjax.heads.transitions import Transitions, bio_transitions, bioes_transitions, constrain

__all__ = [
    "Mixture",
    "Transcript",
    "Transitions",
    "accuracy",
    "bernoulli_predict",
    "bernoulli_sample",
    "binary_accuracy",
    "binary_cross_entropy",
    "bio_transitions",
    "bioes_transitions",
    "categorical_predict",
    "categorical_sample",
    "constrain",
    "crf_log_likelihood",
    "crf_loss",
    "crf_marginals",
    "crf_sample",
    "crf_viterbi",
    "cross_entropy",
    "ctc_beam_search",
    "ctc_greedy",
    "ctc_log_likelihood",
    "ctc_loss",
    "ctc_sample",
    "gaussian_mixture",
    "masked_mean",
    "mixture_loss",
    "mixture_predict",
    "mixture_sample",
    "squared_error",
]
