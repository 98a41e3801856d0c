"""A linear-chain conditional random field (Lafferty et al. 2001): labels that depend on their neighbours.

    p(y) = exp(start[y_1] + sum_t logits[t, y_t] + sum_t pairs[y_(t-1), y_t] + end[y_T]) / Z

`logits` is `[*batch, time, classes]`, and a score of -inf forbids. Every function takes `lengths`, `mask`,
`segment_ids` and `resets` as `seqjax.scan` does: a chain passes over masked steps, and each segment has one.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.heads.chains import (
    Chain,
    Padding,
    Pair,
    advance,
    before_the_chain,
    best_or_drawn_path,
    chain_of,
    log_partition,
    marginals,
)
from seqjax.heads.masking import (
    NEVER,
    one_if_class,
    real_steps,
    require,
    restore_never,
    step_labels,
    zero_padding,
)
from seqjax.heads.transitions import Transitions
from seqjax.sequence import scan


def crf_log_likelihood(
    logits: ArrayLike,
    labels: ArrayLike,
    transitions: Transitions,
    *,
    lengths: Padding = None,
    mask: Padding = None,
    segment_ids: Padding = None,
    resets: Padding = None,
    labelled: ArrayLike | None = None,
) -> Array:
    """`log p(labels)` of each row, `[*batch]`; -inf if they are forbidden.

    `labels` is `[*batch, time]`. Where `labelled`, of that shape, is False, the step is real but its label is
    unknown, and is summed over.
    """
    chain = chain_of(logits, transitions, lengths, mask, segment_ids, resets)
    return _log_likelihood(chain, labels, labelled)[0]


def crf_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    transitions: Transitions,
    *,
    lengths: Padding = None,
    mask: Padding = None,
    segment_ids: Padding = None,
    resets: Padding = None,
    labelled: ArrayLike | None = None,
) -> Array:
    """Nats a labelled step: `-crf_log_likelihood`, which with zero transitions is `cross_entropy`.

    Forbidden labels are an error or, when traced, make the loss infinite.

    >>> zeros = Transitions(jnp.zeros(4), jnp.zeros((4, 4)), jnp.zeros(4))
    >>> round(float(crf_loss(jnp.zeros((3, 4)), jnp.array([2, 0, -1]), zeros, lengths=2)), 4)  # log 4
    1.3863
    """
    log_p, known = _log_likelihood(
        chain_of(logits, transitions, lengths, mask, segment_ids, resets), labels, labelled
    )
    rows = jnp.arange(log_p.size).reshape(log_p.shape)
    require(
        log_p != -jnp.inf, rows, "Labels must use only allowed transitions. Of the rows that do not, first"
    )
    return -log_p.sum() / jnp.maximum(known.sum(), 1)


def crf_marginals(
    logits: ArrayLike,
    transitions: Transitions,
    *,
    lengths: Padding = None,
    mask: Padding = None,
    segment_ids: Padding = None,
    resets: Padding = None,
) -> Array:
    """`p(y_t = c)`, shaped like `logits` and zero at padding. It is the gradient of `log Z` by the logits."""
    return marginals(chain_of(logits, transitions, lengths, mask, segment_ids, resets))


def crf_viterbi(
    logits: ArrayLike,
    transitions: Transitions,
    *,
    lengths: Padding = None,
    mask: Padding = None,
    segment_ids: Padding = None,
    resets: Padding = None,
) -> Array:
    """The likeliest labels `[*batch, time]`: 0 at padding, and -1 in a row with a NaN or no allowed labels.

    >>> alternate = Transitions(jnp.zeros(2), jnp.log(1 - jnp.eye(2)), jnp.zeros(2))
    >>> crf_viterbi(jnp.array([[3.0, 0.0], [1.0, 0.0], [1.0, 0.0]]), alternate).tolist()
    [0, 1, 0]
    """
    return best_or_drawn_path(chain_of(logits, transitions, lengths, mask, segment_ids, resets), None)


def crf_sample(
    key: Array,
    logits: ArrayLike,
    transitions: Transitions,
    *,
    lengths: Padding = None,
    mask: Padding = None,
    segment_ids: Padding = None,
    resets: Padding = None,
) -> Array:
    """An exact draw of labels, in the form of `crf_viterbi`."""
    return best_or_drawn_path(chain_of(logits, transitions, lengths, mask, segment_ids, resets), key)


@jax.jit
def _one_path_and_all(chain: Chain, labels: Array) -> tuple[Array, Array]:
    """The score of the path `labels`, and `log Z`."""
    classes = jnp.arange(len(chain.pairs))

    def step(carry: Pair, now: tuple[Array, Array, Array]) -> tuple[Pair, Pair]:
        (alpha, previous), (scores, first, label) = carry, now
        alpha, scale = advance(chain.pairs, alpha, scores, first)
        is_taken = ((classes == previous) & ~first)[:, None] & (classes == label)[None]
        score = scores[label] + chain.pairs.sum(where=is_taken)
        return (alpha, label), (score, scale)

    carry = before_the_chain(chain), jnp.zeros_like(labels.sum(-1))
    _, (scores, scales) = scan(step, carry, (chain.scores, chain.first, labels), mask=chain.real)
    return scores.sum(-1), scales.sum(-1)


@jax.jit
def _agreeing_paths_and_all(chain: Chain, labels: Array, known: Array) -> tuple[Array, Array]:
    """`log Z` of the paths that have these `labels` where they are `known`, and of all paths."""
    agrees = jax.nn.one_hot(labels, chain.scores.shape[-1], dtype=bool) | ~known[..., None]
    both = jnp.stack([jnp.where(agrees, chain.scores, NEVER), chain.scores])
    agreeing, log_z = jax.vmap(lambda scores: log_partition(chain._replace(scores=scores)))(both)
    return agreeing, log_z


def _log_likelihood(chain: Chain, labels: ArrayLike, labelled: ArrayLike | None) -> tuple[Array, Array]:
    """The paths that agree with the labels, as a share of all paths. Also gives which labels count."""
    labels, classes = step_labels(chain.scores, labels), chain.scores.shape[-1]
    known = zero_padding(chain.real, real_steps(labels, None, labelled))
    labels = zero_padding(labels, known)
    one_or_nan = one_if_class(labels, classes).min(-1, initial=1)
    if labelled is None:
        agreeing, log_z = _one_path_and_all(chain, labels)
    else:
        agreeing, log_z = _agreeing_paths_and_all(chain, labels, known)
    log_p = jnp.where(restore_never(agreeing) == -jnp.inf, -jnp.inf, agreeing - log_z)
    return jnp.where(jnp.isnan(log_z), jnp.nan, log_p) * one_or_nan, known
