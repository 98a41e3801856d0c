"""The recursions over a chain of labels, which a CRF and a hidden Markov model share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.decode.beam import trace_back
from seqjax.heads.log_space import at_least_never, log_sum
from seqjax.heads.masking import NEVER, layout_of, restore_never, widen, zero_padding
from seqjax.heads.transitions import Transitions, check_transitions
from seqjax.sequence import scan
from seqjax.sequence.layout import Layout

Padding = ArrayLike | None
Pair = tuple[Array, Array]


class Chain(NamedTuple):
    """A row as one chain, in which a segment's first label is free of the label before it."""

    scores: Array  # the logits, plus `start` and `end` at each segment's first and last step
    pairs: Array
    first: Array  # [*batch, time], True at those first steps
    real: Array


def chain_of(
    logits: ArrayLike,
    transitions: Transitions,
    lengths: Padding,
    mask: Padding,
    segment_ids: Padding,
    resets: Padding,
) -> Chain:
    logits = widen(logits)
    layout = layout_of(logits, lengths, mask, segment_ids, resets)
    check_transitions(transitions, logits.shape[-1])
    return _build(logits, Transitions(*(jnp.asarray(part, logits.dtype) for part in transitions)), layout)


@jax.jit
def _build(logits: Array, transitions: Transitions, layout: Layout) -> Chain:
    real = layout.from_steps(layout.real_steps())

    def met_first(reverse: bool) -> Array:
        edge = jax.lax.cumsum(real.astype(int), real.ndim - 1, reverse) == 1
        return edge | layout.from_steps(layout.restarts(reverse)) if layout.has_boundaries else edge

    def add_at(steps: Array, bonus: Array, scores: Array) -> Array:
        return jnp.where(steps[..., None], scores + jax.lax.broadcast_to_rank(bonus, scores.ndim), scores)

    first, last = met_first(False), met_first(True)
    scores = zero_padding(add_at(last, transitions.end, add_at(first, transitions.start, logits)), real)
    return Chain(at_least_never(scores), at_least_never(transitions.pairs), first, real)


def before_the_chain(chain: Chain) -> Array:
    """An alpha `[*batch, classes]` whose sum and maximum are both log 1."""
    zeros = jnp.zeros_like(chain.scores.sum(-2))
    return zeros.at[..., 1:].set(NEVER)


def advance(pairs: Array, alpha: Array, scores: Array, first: Array) -> tuple[Array, Array]:
    """`alpha[j] = log sum_i exp(alpha[i] + pairs[i, j]) + scores[j]`, scaled to sum to 1, and its scale.

    Scaling keeps the digits of a long chain. The log scales add up to `log Z`.
    """
    alpha = jnp.where(first, 0, log_sum(alpha[:, None] + pairs)) + scores
    scale = log_sum(alpha)
    return alpha - scale, scale


def forward(chain: Chain, keeps_shares: bool = False) -> tuple[Array, Array | None]:
    """Each step's log scale and, if wanted, `exp(alpha)`: the labels' shares of the paths up to it."""

    def step(alpha: Array, now: Pair) -> tuple[Array, tuple[Array, Array | None]]:
        alpha, scale = advance(chain.pairs, alpha, *now)
        return alpha, (scale, jnp.exp(alpha) if keeps_shares else None)

    return scan(step, before_the_chain(chain), (chain.scores, chain.first), mask=chain.real)[1]


@jax.jit
def log_partition(chain: Chain) -> Array:
    """`log Z`, of the sum over all paths."""
    return forward(chain)[0].sum(-1)


def marginals(chain: Chain, log_z_of: Callable[[Chain], Array] = log_partition) -> Array:
    """The probability of each label at each step, which is the gradient of `log Z` by the scores."""
    log_z, pull_back = jax.vjp(lambda scores: log_z_of(chain._replace(scores=scores)), chain.scores)
    return zero_padding(pull_back(jnp.where(has_path(log_z), jnp.ones_like(log_z), jnp.nan))[0], chain.real)


@jax.jit
def best_or_drawn_path(chain: Chain, key: Array | None) -> Array:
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
    alpha = before_the_chain(chain)
    (alpha, _), (scales, parents) = scan(step, (alpha, jnp.zeros_like(alpha, int)), xs, mask=chain.real)
    last = (alpha if noise is None else alpha + noise[..., 0, :]).argmax(-1)
    path = trace_back(parents, None, last, mask=chain.real)
    return jnp.where(chain.real & ~has_path(scales.sum(-1))[..., None], -1, path)


def has_path(total: Array) -> Array:
    return jnp.isfinite(restore_never(total))
