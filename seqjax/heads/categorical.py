"""One of several classes at each step."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.decode import likeliest_token, sample_token
from seqjax.heads.masking import map_over, mean_over, one_if_class, real_vectors, step_labels, widen


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    label_smoothing: float = 0.0,
) -> jax.Array:
    """Nats a real step: `-(1 - s) log p[label] - s mean(log p)`, for `p = softmax(logits)` and smoothing `s`.

    `logits` is `[*batch, time, classes]` and `labels` is `[*batch, time]`. A label outside the classes at a
    real step is an error or, when traced, makes the loss NaN.

    >>> logits, labels = jnp.zeros((1, 3, 4)), jnp.array([[2, 0, -1]])
    >>> round(float(cross_entropy(logits, labels, lengths=jnp.array([2]))), 4)  # log 4
    1.3863
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {label_smoothing}.")

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        log_p = jax.nn.log_softmax(logits)
        chosen = jnp.where(jax.nn.one_hot(labels, logits.shape[-1], dtype=bool), log_p, 0).sum(-1)
        if not label_smoothing:  # a forbidden class has log p = -inf, which must not meet a weight of 0
            return -chosen
        return -(1 - label_smoothing) * chosen - label_smoothing * log_p.mean(-1)

    return _mean(loss, logits, labels, lengths, mask)


def accuracy(
    logits: ArrayLike, labels: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The fraction of real steps whose largest logit is the label's. Arguments are as for `cross_entropy`.

    >>> float(accuracy(jnp.eye(3), jnp.array([0, 2, 2]), mask=jnp.array([True, True, False])))
    0.5
    """

    def correct(logits: jax.Array, labels: jax.Array) -> jax.Array:
        hits = (logits.argmax(-1) == labels).astype(logits.dtype)
        return jnp.where(jnp.isnan(logits).any(-1), jnp.nan, hits)

    return _mean(correct, logits, labels, lengths, mask)


def categorical_predict(
    logits: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The likeliest class of each step: 0 at padding, and -1 where a logit is NaN.

    >>> categorical_predict(jnp.eye(3), lengths=2).tolist()
    [0, 1, 0]
    """
    logits = widen(logits)
    return map_over(real_vectors(logits, lengths, mask), likeliest_token, logits)


def categorical_sample(
    key: jax.Array,
    logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    top_k: int | None = None,
    top_p: ArrayLike | None = None,
) -> jax.Array:
    """A class for each step, drawn by `seqjax.decode.sample_token`: 0 at padding.

    >>> categorical_sample(jax.random.key(0), jnp.eye(3), top_k=1).tolist()
    [0, 1, 2]
    """
    logits = widen(logits)
    draw = functools.partial(sample_token, key, temperature=temperature, top_k=top_k, top_p=top_p)
    return map_over(real_vectors(logits, lengths, mask), draw, logits)


def _mean(
    score: Callable[[jax.Array, jax.Array], jax.Array],
    logits: ArrayLike,
    labels: ArrayLike,
    lengths: ArrayLike | None,
    mask: ArrayLike | None,
) -> jax.Array:
    def checked(logits: jax.Array, labels: jax.Array) -> jax.Array:
        return one_if_class(labels, logits.shape[-1]) * score(logits, labels)

    logits = widen(logits)
    labels = step_labels(logits, labels)
    return mean_over(real_vectors(logits, lengths, mask), checked, logits, labels)
