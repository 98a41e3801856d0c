"""Beam search."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.cells.base import working_dtype
from seqjax.decode.generation import (
    Step,
    check_context,
    giving_logits,
    read_prompts,
    swap_batch_and_time,
    with_context,
)
from seqjax.decode.tokens import check_count
from seqjax.sequence import scan


class Hypothesis(NamedTuple):
    """The best continuation of each prompt, its length and its score. `n_best` adds an axis after `batch`."""

    tokens: Array  # [batch, steps], zero after each row's length
    lengths: Array  # [batch], the `end` token included
    score: Array  # [batch]


def beam_search(
    step: Step,
    carry: Any,
    prompts: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    context: Any = None,
    steps: int,
    beam_size: int = 8,
    n_best: int | None = None,
    end: int | None = None,
    length_penalty: ArrayLike = 1.0,
) -> Hypothesis:
    """The best continuation found for each prompt, by `score = log p / length ** length_penalty`.

    A continuation is complete after the token `end`, or after `steps` tokens. Complete ones take no place in
    the beam, and never cut the search short: a live one may still overtake them. After the prompts, `step`
    is given `batch * beam_size` rows, of the `context` too. The other arguments are those of `generate`.

    With `n_best`, at most `beam_size`, it gives so many different continuations of each prompt, best first.
    If it finds fewer, the rest have length 0 and score -inf.

    >>> p = jnp.array([[0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [0.0, 0.0, 1.0]])  # of each token, given the last
    >>> step = lambda carry, tokens: (carry, jnp.log(p[tokens]))
    >>> beam_search(step, None, jnp.array([[0]]), steps=2).tokens.tolist()
    [[2, 2]]
    >>> beam_search(step, None, jnp.array([[0]]), steps=2, n_best=2).tokens.tolist()
    [[[2, 2], [1, 0]]]
    """
    wanted = 1 if n_best is None else n_best
    _check_sizes(steps, beam_size, wanted)
    step, prompts = giving_logits(step, end), jnp.asarray(prompts)
    check_context(context, prompts)
    state = read_prompts(with_context(step, context), carry, prompts, lengths)
    (rows, classes), dtype = state[1].shape, working_dtype(state[1])
    is_end = jnp.arange(beam_size * classes) % classes == (-1 if end is None else end)
    step = with_context(step, _merged_rows(_for_each_place(context, beam_size)))

    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def choose(state: Any, log_p: Array, is_last: Array) -> tuple[Any, Array, Any, Array]:
        """For one prompt: the new carries and log p, (parents, tokens), and the best complete log p."""
        carry, logits = state
        grown = log_p[:, None] + jax.nn.log_softmax(logits.astype(dtype))
        grown = jnp.where(log_p[:, None] == -jnp.inf, -jnp.inf, grown).ravel()  # an empty place may give NaN
        complete, ended = _largest(jnp.where(is_end | is_last | jnp.isnan(grown), grown, -jnp.inf), wanted)
        log_p, chosen = jax.lax.top_k(jnp.where(is_end, -jnp.inf, grown), beam_size)
        carry = jax.tree.map(lambda a: a[chosen // classes], carry)
        # The best complete candidates are recorded as further places in the beam, from which none descends.
        return carry, log_p, jnp.divmod(jnp.append(chosen, ended), classes), complete

    def advance(beam: tuple[Any, Array], is_last: Array) -> tuple[Any, Any]:
        carry, log_p, (parents, tokens), complete = choose(*beam, is_last)
        state = step(*_merged_rows((carry, tokens[:, :beam_size])))
        state = jax.tree.map(lambda a: a.reshape(rows, beam_size, *a.shape[1:]), state)
        return (state, log_p), (parents, tokens, complete)

    state = _for_each_place(state, beam_size)
    log_p = jnp.zeros_like(state[1][..., 0], dtype) + jnp.where(jnp.arange(beam_size) == 0, 0, -jnp.inf)[None]
    _, history = jax.lax.scan(advance, (state, log_p), jnp.arange(steps) == steps - 1)
    parents, tokens, log_p = swap_batch_and_time(history)
    scores = log_p / jnp.arange(1, steps + 1, dtype=dtype)[None, :, None] ** length_penalty
    best = _best_complete(parents, tokens, scores)
    return jax.tree.map(lambda a: a[:, 0], best) if n_best is None else best


def _check_sizes(steps: int, beam_size: int, n_best: int) -> None:
    for name, count in {"steps": steps, "beam_size": beam_size, "n_best": n_best}.items():
        check_count(name, count)
    if n_best > beam_size:
        raise ValueError(
            f"n_best must be at most the beam_size of {beam_size}, got {n_best}. Widen the beam."
        )


def _for_each_place(tree: Any, places: int) -> Any:
    """`[batch, ...]` as `[batch, places, ...]`."""
    return jax.tree.map(jax.vmap(lambda a: jax.lax.broadcast(a, (places,))), tree)


def _merged_rows(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), tree)


def _largest(scores: Array, count: int) -> tuple[Array, Array]:
    """`top_k` of a vector of log probabilities, in which a NaN comes first, so that it is never hidden."""
    ranked, indices = jax.lax.top_k(jnp.where(jnp.isnan(scores), jnp.inf, scores), count)
    return jnp.where(ranked == jnp.inf, jnp.nan, ranked), indices


def _best_complete(parents: Array, tokens: Array, scores: Array) -> Hypothesis:
    """The n best of the last n places at all steps, whose `scores` are `[batch, steps, n]`."""
    rows, _, count = scores.shape
    score, chosen = jax.vmap(functools.partial(_largest, count=count))(scores.reshape(rows, -1))
    lengths = jnp.where(score == -jnp.inf, 0, chosen // count + 1)
    places = parents.shape[-1] - count + chosen % count
    parents, tokens = _for_each_place((parents, tokens), count)
    return Hypothesis(trace_back(parents, tokens, places, lengths=lengths), lengths, score)


def trace_back(parents: Array, values: Array | None, last: Array, **padding: Any) -> Array:
    """The `values` `[*batch, time]` along the path that ends in place `last` at each row's last real step.

    `parents` and `values` are `[*batch, time, places]`. A parent is a place at the real step before.
    Without `values`, it gives the places themselves.
    """

    def step(place: Array, now: tuple[Array, Array | None]) -> tuple[Array, Array]:
        parents, values = now
        return parents[place], place if values is None else values[place]

    last = last.astype(parents.dtype)
    return scan(step, last, (parents, values), reverse=True, batch_ndim=last.ndim, **padding)[1]
