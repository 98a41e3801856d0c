"""Connectionist temporal classification (Graves et al. 2006): labels without an alignment to the frames."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from seqjax.engine.internals import is_tracer
from seqjax.heads.masking import NEVER, require, restore_never, steps_of, widen, zero_padding


def ctc_log_likelihood(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
) -> Array:
    """`log p(labels)` of each row, `[*batch]`: the sum over all paths that spell the labels.

    A path has a class for each frame, and spells what is left after merging repeats and dropping blanks. So a
    row needs a frame for each label, and one more between equal neighbours. If no path spells its labels, the
    result is -inf and has no gradient.

    Args:
        logits: `[*batch, time, classes]`, the blank included.
        labels: `[*batch, labels]`. A blank or a non-class among them is an error or, when traced, gives NaN.
        lengths, label_lengths: `[*batch]`, the numbers of real frames and real labels.

    >>> ctc_log_likelihood(jnp.zeros((2, 3, 3)), jnp.ones((2, 2), int), lengths=jnp.array([3, 2])).round(2)
    Array([-3.3, -inf], dtype=float32)
    """
    log_p, frames = frame_log_probabilities(logits, lengths, blank)
    batch, classes, labels = log_p.shape[:-2], log_p.shape[-1], jnp.asarray(labels)
    if not labels.ndim or labels.shape[:-1] != batch or (labels.size and labels.dtype.kind not in "iu"):
        raise ValueError(
            f"labels must be integers [*batch, labels] for logits of shape {log_p.shape}, "
            f"got {labels.dtype}{list(labels.shape)}. Pad them with `seqjax.data.pad`."
        )
    labels = labels.astype(int)
    try:
        real = steps_of(labels[..., None], label_lengths)
    except ValueError as error:
        raise ValueError(f"label_lengths do not fit labels of shape {labels.shape}: {error}") from error
    valid = ~real | ((labels >= 0) & (labels < classes) & (labels != blank))
    require(
        valid, labels, f"Labels within label_lengths must be in 0..{classes - 1} and not the blank, {blank}"
    )
    return _sum_over_paths(log_p, frames, labels, real, blank) * jnp.where(valid.all(-1), 1, jnp.nan)


def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    warn: bool = True,
) -> Array:
    """Nats a sequence: the mean of `-ctc_log_likelihood` over the rows that have frames.

    A row whose labels are impossible is left out, with a `RuntimeWarning`, also under `jit`. That takes a
    callback into Python: pass `warn=False` to export the loss, or to lower it for an absent device.
    If that leaves no row, the loss is infinite.

    >>> round(float(ctc_loss(jnp.zeros((3, 3)), jnp.array([1, 1]))), 4)  # the one path is 1, blank, 1
    3.2958
    """
    log_p = ctc_log_likelihood(logits, labels, lengths=lengths, label_lengths=label_lengths, blank=blank)
    impossible = log_p == -jnp.inf
    if warn and is_tracer(impossible):
        jax.lax.cond(impossible.any(), lambda: jax.debug.callback(_warn_if_any, impossible), lambda: None)
    elif warn:
        _warn_if_any(impossible)
    counted = ~impossible & steps_of(jnp.asarray(logits), lengths).any(-1)
    mean = jnp.where(counted, -log_p, 0).sum() / jnp.maximum(counted.sum(), 1)
    return jnp.where(impossible.any() & ~counted.any(), jnp.inf, mean)


def frame_log_probabilities(logits: ArrayLike, lengths: ArrayLike | None, blank: int) -> tuple[Array, Array]:
    """`log_softmax(logits)`, untouched by what padding held, and which frames are real."""
    logits = widen(logits)
    frames = steps_of(logits, lengths)
    if not 0 <= blank < logits.shape[-1]:
        raise ValueError(f"blank must be a class in 0..{logits.shape[-1] - 1}, got {blank}.")
    return jax.nn.log_softmax(zero_padding(logits, frames)), frames


@functools.partial(jax.jit, static_argnums=4)
def _sum_over_paths(log_p: Array, frames: Array, labels: Array, real: Array, blank: int) -> Array:
    def one_row(*arrays: Array) -> Array:
        # One more padded step, since optax takes no empty axis.
        log_p, frames, labels, real = (jnp.pad(a, [(0, 1), (0, 0)][: a.ndim])[None] for a in arrays)
        never: Any = jnp.zeros_like(log_p).sum() + NEVER  # optax's carry starts from it, so is sharded alike
        log_p = jnp.maximum(log_p, never)
        return -optax.ctc_loss(log_p, 1.0 - frames, labels, 1.0 - real, blank_id=blank, log_epsilon=never)[0]

    every_row = jnp.vectorize(one_row, signature="(t,c),(t),(n),(n)->()")
    with jax.default_matmul_precision("highest"):  # optax picks out log probabilities with a product
        return restore_never(every_row(log_p, frames, zero_padding(labels, real), real))


def _warn_if_any(impossible: Array) -> None:
    if impossible.any():
        warnings.warn(
            "ctc_loss left out sequences whose labels are impossible. Each needs a frame for every label, "
            "and one more between equal neighbours. To find them, look for -inf in `ctc_log_likelihood`.",
            RuntimeWarning,
            stacklevel=1,
        )
