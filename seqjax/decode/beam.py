"""Beam search."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.cells.base import working_dtype
from seqjax.decode.generation import Step, giving_logits, read_prompts, swap_batch_and_time
from seqjax.decode.tokens import check_count
from seqjax.sequence import scan


class Hypothesis(NamedTuple):
    """The best continuation of each prompt, its length and its score."""

    tokens: Array  # [batch, steps], zero after each row's length
    lengths: Array  # [batch], the `end` token included
    score: Array  # [batch]


def beam_search(
    step: Step,
    carry: Any,
    prompts: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    steps: int,
    beam_size: int = 8,
    end: int | None = None,
    length_penalty: ArrayLike = 1.0,
) -> Hypothesis:
    """The best continuation found for each prompt, by `score = log p / length ** length_penalty`.

    A continuation is complete after the token `end`, or after `steps` tokens. Complete ones take no place in
    the beam, and never cut the search short: a live one may still overtake them. After the prompts, `step`
    is given `batch * beam_size` rows. The other arguments are those of `generate`.

    >>> p = jnp.array([[0.0, 0.6, 0.4], [0.4, 0.3, 0.3], [0.0, 0.0, 1.0]])  # of each token, given the last
    >>> best = beam_search(lambda carry, tokens: (carry, jnp.log(p[tokens])), None, jnp.array([[0]]), steps=2)
    >>> best.tokens.tolist()
    [[2, 2]]
    """
    check_count("steps", steps)
    check_count("beam_size", beam_size)
    step = giving_logits(step, end)
    state = read_prompts(step, carry, jnp.asarray(prompts), lengths)
    (rows, classes), dtype = state[1].shape, working_dtype(state[1])
    is_end = jnp.arange(beam_size * classes) % classes == (-1 if end is None else end)

    @functools.partial(jax.vmap, in_axes=(0, 0, None))
    def choose(state: Any, log_p: Array, is_last: Array) -> tuple[Any, Array, Any, Array]:
        """For one prompt: the new carries and log p, (parents, tokens), and the best complete log p."""
        carry, logits = state
        grown = log_p[:, None] + jax.nn.log_softmax(logits.astype(dtype))
        grown = jnp.where(log_p[:, None] == -jnp.inf, -jnp.inf, grown).ravel()  # an empty place may give NaN
        complete = jnp.where(is_end | is_last | jnp.isnan(grown), grown, -jnp.inf)
        log_p, chosen = jax.lax.top_k(jnp.where(is_end, -jnp.inf, grown), beam_size)
        carry = jax.tree.map(lambda a: a[chosen // classes], carry)
        # The best complete candidate is recorded as one more place in the beam, from which none descends.
        return carry, log_p, jnp.divmod(jnp.append(chosen, complete.argmax()), classes), complete.max()

    def advance(beam: tuple[Any, Array], is_last: Array) -> tuple[Any, Any]:
        carry, log_p, (parents, tokens), complete = choose(*beam, is_last)
        state = step(*jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), (carry, tokens[:, :-1])))
        state = jax.tree.map(lambda a: a.reshape(rows, beam_size, *a.shape[1:]), state)
        return (state, log_p), (parents, tokens, complete)

    state = jax.tree.map(jax.vmap(lambda a: jax.lax.broadcast(a, (beam_size,))), state)
    log_p = jnp.zeros_like(state[1][..., 0], dtype) + jnp.where(jnp.arange(beam_size) == 0, 0, -jnp.inf)[None]
    _, history = jax.lax.scan(advance, (state, log_p), jnp.arange(steps) == steps - 1)
    parents, tokens, log_p = swap_batch_and_time(history)
    scores = log_p / jnp.arange(1, steps + 1, dtype=dtype)[None] ** length_penalty
    best_lengths = scores.argmax(1) + 1
    tokens = trace_back(parents, tokens, jnp.full_like(best_lengths, beam_size), lengths=best_lengths)
    return Hypothesis(tokens, best_lengths, scores.max(1))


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
