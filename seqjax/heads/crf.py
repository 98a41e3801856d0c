"""A linear-chain conditional random field (Lafferty et al. 2001): labels that depend on their neighbours.

    p(y) = exp(start[y_1] + sum_t logits[t, y_t] + sum_t pairs[y_(t-1), y_t] + end[y_T]) / Z

`logits` is `[*batch, time, classes]`, and a score of -inf forbids. Every function takes `lengths`, `mask`,
`segment_ids` and `resets` as `seqjax.scan` does: a chain passes over masked steps, and each segment has one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.decode.beam import trace_back
from seqjax.heads.log_space import at_least_never, log_sum
from seqjax.heads.masking import (
    NEVER,
    layout_of,
    one_if_class,
    real_steps,
    require,
    restore_never,
    step_labels,
    widen,
    zero_padding,
)
from seqjax.heads.transitions import Transitions, check_transitions
from seqjax.sequence import scan
from seqjax.sequence.layout import Layout

Padding = ArrayLike | None
Pair = tuple[Array, Array]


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
    chain = _chain(logits, transitions, lengths, mask, segment_ids, resets)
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
        _chain(logits, transitions, lengths, mask, segment_ids, resets), labels, labelled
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
    chain = _chain(logits, transitions, lengths, mask, segment_ids, resets)
    log_z, pull_back = jax.vjp(lambda scores: _log_partition(chain._replace(scores=scores)), chain.scores)
    return zero_padding(pull_back(jnp.where(_has_path(log_z), jnp.ones_like(log_z), jnp.nan))[0], chain.real)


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
    return _path(_chain(logits, transitions, lengths, mask, segment_ids, resets), None)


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
    return _path(_chain(logits, transitions, lengths, mask, segment_ids, resets), key)


class _Chain(NamedTuple):
    """A row as one chain, in which a segment's first label is free of the label before it."""

    scores: Array  # the logits, plus `start` and `end` at each segment's first and last step
    pairs: Array
    first: Array  # [*batch, time], True at those first steps
    real: Array


def _chain(
    logits: ArrayLike,
    transitions: Transitions,
    lengths: Padding,
    mask: Padding,
    segment_ids: Padding,
    resets: Padding,
) -> _Chain:
    logits = widen(logits)
    layout = layout_of(logits, lengths, mask, segment_ids, resets)
    check_transitions(transitions, logits.shape[-1])
    return _build(logits, Transitions(*(jnp.asarray(part, logits.dtype) for part in transitions)), layout)


@jax.jit
def _build(logits: Array, transitions: Transitions, layout: Layout) -> _Chain:
    real = layout.from_steps(layout.real_steps())

    def met_first(reverse: bool) -> Array:
        edge = jax.lax.cumsum(real.astype(int), real.ndim - 1, reverse) == 1
        return edge | layout.from_steps(layout.restarts(reverse)) if layout.has_boundaries else edge

    def add_at(steps: Array, bonus: Array, scores: Array) -> Array:
        return jnp.where(steps[..., None], scores + jax.lax.broadcast_to_rank(bonus, scores.ndim), scores)

    first, last = met_first(False), met_first(True)
    scores = zero_padding(add_at(last, transitions.end, add_at(first, transitions.start, logits)), real)
    return _Chain(at_least_never(scores), at_least_never(transitions.pairs), first, real)


def _before_the_chain(chain: _Chain) -> Array:
    """An alpha `[*batch, classes]` whose sum and maximum are both log 1."""
    zeros = jnp.zeros_like(chain.scores.sum(-2))
    return zeros.at[..., 1:].set(NEVER)


def _advance(pairs: Array, alpha: Array, scores: Array, first: Array) -> tuple[Array, Array]:
    """`alpha[j] = log sum_i exp(alpha[i] + pairs[i, j]) + scores[j]`, scaled to sum to 1, and its scale.

    Scaling keeps the digits of a long chain. The log scales add up to `log Z`.
    """
    alpha = jnp.where(first, 0, log_sum(alpha[:, None] + pairs)) + scores
    scale = log_sum(alpha)
    return alpha - scale, scale


@jax.jit
def _log_partition(chain: _Chain) -> Array:
    def step(alpha: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return _advance(chain.pairs, alpha, *now)

    _, scales = scan(step, _before_the_chain(chain), (chain.scores, chain.first), mask=chain.real)
    return scales.sum(-1)


@jax.jit
def _one_path_and_all(chain: _Chain, labels: Array) -> tuple[Array, Array]:
    """The score of the path `labels`, and `log Z`."""
    classes = jnp.arange(len(chain.pairs))

    def step(carry: Pair, now: tuple[Array, Array, Array]) -> tuple[Pair, Pair]:
        (alpha, previous), (scores, first, label) = carry, now
        alpha, scale = _advance(chain.pairs, alpha, scores, first)
        is_taken = ((classes == previous) & ~first)[:, None] & (classes == label)[None]
        score = scores[label] + chain.pairs.sum(where=is_taken)
        return (alpha, label), (score, scale)

    carry = _before_the_chain(chain), jnp.zeros_like(labels.sum(-1))
    _, (scores, scales) = scan(step, carry, (chain.scores, chain.first, labels), mask=chain.real)
    return scores.sum(-1), scales.sum(-1)


@jax.jit
def _agreeing_paths_and_all(chain: _Chain, labels: Array, known: Array) -> tuple[Array, Array]:
    """`log Z` of the paths that have these `labels` where they are `known`, and of all paths."""
    agrees = jax.nn.one_hot(labels, chain.scores.shape[-1], dtype=bool) | ~known[..., None]
    both = jnp.stack([jnp.where(agrees, chain.scores, NEVER), chain.scores])
    agreeing, log_z = jax.vmap(lambda scores: _log_partition(chain._replace(scores=scores)))(both)
    return agreeing, log_z


def _log_likelihood(chain: _Chain, labels: ArrayLike, labelled: ArrayLike | None) -> tuple[Array, Array]:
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


@jax.jit
def _path(chain: _Chain, key: Array | None) -> Array:
    """The best path or, with a key, a draw: forward filtering, then backward sampling by Gumbel noise."""
    *batch, time, classes = chain.scores.shape
    reduce = jnp.max if key is None else log_sum

    # The parents are carried too. As mere outputs, the portable loop would find them afterwards, and keep
    # every step's `[classes, classes]` arrivals until then.
    def step(carry: Pair, now: tuple[Array, Array, Array | None]) -> tuple[Pair, Pair]:
        (alpha, _), (scores, first, noise) = carry, now
        arrivals = alpha[:, None] + jnp.where(first, 0, chain.pairs)
        parents = (arrivals if noise is None else arrivals + noise[:, None]).argmax(0)
        alpha = reduce(arrivals, 0) + scores
        scale = reduce(alpha, 0)
        return (alpha - scale, parents), (scale, parents)

    noise = None if key is None else jax.random.gumbel(key, (*batch, time + 1, classes), chain.scores.dtype)
    xs = chain.scores, chain.first, None if noise is None else noise[..., 1:, :]
    alpha = _before_the_chain(chain)
    (alpha, _), (scales, parents) = scan(step, (alpha, jnp.zeros_like(alpha, int)), xs, mask=chain.real)
    last = (alpha if noise is None else alpha + noise[..., 0, :]).argmax(-1)
    path = trace_back(parents, None, last, mask=chain.real)
    return jnp.where(chain.real & ~_has_path(scales.sum(-1))[..., None], -1, path)


def _has_path(total: Array) -> Array:
    return jnp.isfinite(restore_never(total))
