"""Continues ragged prompts by sampling or by beam search. Everything here works under `jit`.

A `step` is `(carry, inputs) -> (carry, outputs)` on a whole batch, such as an embedding, `model.step` and an
output layer. Every leaf of its carry starts with the batch axis. So does every leaf of a `context`, which the
step then gets as a third argument.
"""

from seqjax.decode.beam import Hypothesis, beam_search
from seqjax.decode.generation import Continuation, generate, unroll
from seqjax.decode.tokens import likeliest_token, sample_token

__all__ = [
    "Continuation",
    "Hypothesis",
    "beam_search",
    "generate",
    "likeliest_token",
    "sample_token",
    "unroll",
]
