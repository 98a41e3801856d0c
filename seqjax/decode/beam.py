"""Beam search."""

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
    is_end = jnp.arange(classes) == (-1 if end is None else end)

    def advance(beam: tuple[Any, Array], is_last: Array) -> tuple[Any, Any]:
        (carry, logits), log_p = beam
        next_log_p = jax.nn.log_softmax(logits.astype(dtype)).reshape(rows, beam_size, classes)
        alive = log_p[..., None] != -jnp.inf  # what the model makes of an impossible prefix must not count
        candidates = jnp.where(alive, log_p[..., None] + next_log_p, -jnp.inf)
        complete = jnp.where(is_end | is_last | jnp.isnan(candidates), candidates, -jnp.inf).reshape(rows, -1)
        log_p, chosen = jax.lax.top_k(jnp.where(is_end, -jnp.inf, candidates).reshape(rows, -1), beam_size)
        parents, tokens = jnp.divmod(chosen, classes)
        sources = (parents + beam_size * jnp.arange(rows)[:, None]).ravel()
        state = step(jax.tree.map(lambda a: a[sources], carry), tokens.ravel())
        # The best complete candidate is recorded as one more place in the beam, from which none descends.
        chosen = jnp.concatenate([chosen, complete.argmax(1, keepdims=True)], 1)
        return (tuple(state), log_p), (jnp.divmod(chosen, classes), complete.max(1))

    state = jax.tree.map(lambda a: jnp.repeat(a, beam_size, 0), state)
    log_p = jnp.full((rows, beam_size), -jnp.inf, dtype).at[:, 0].set(0)
    _, history = jax.lax.scan(advance, (state, log_p), jnp.arange(steps) == steps - 1)
    (parents, tokens), log_p = swap_batch_and_time(history)
    scores = log_p / jnp.arange(1, steps + 1, dtype=dtype) ** length_penalty
    best_lengths = scores.argmax(1) + 1
    tokens = trace_back(parents, tokens, jnp.full(rows, beam_size), lengths=best_lengths)
    return Hypothesis(tokens, best_lengths, scores.max(1))


def trace_back(parents: Array, values: Array, last: Array, **padding: Any) -> Array:
    """The `values` `[*batch, time]` along the path that ends in place `last` at each row's last real step.

    `parents` and `values` are `[*batch, time, places]`. A parent is a place at the real step before.
    """

    def step(place: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        return now[0][place], now[1][place]

    options = {"reverse": True, "batch_ndim": last.ndim, "implementation": "scan", **padding}
    return scan(step, last.astype(parents.dtype), (parents, values), **options)[1]
