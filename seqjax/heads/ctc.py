"""Connectionist temporal classification (Graves et al. 2006): labels without an alignment to the frames."""

import functools
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.engine.internals import is_tracer
from seqjax.heads.log_space import at_least_never, log_add, log_sum
from seqjax.heads.masking import NEVER, require, restore_never, steps_of, widen, zero_padding
from seqjax.sequence import scan

Pair = tuple[Array, Array]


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
    logits, frames = _checked_frames(logits, lengths, blank)
    batch, classes, labels = logits.shape[:-2], logits.shape[-1], jnp.asarray(labels)
    if not labels.ndim or labels.shape[:-1] != batch or (labels.size and labels.dtype.kind not in "iu"):
        raise ValueError(
            f"labels must be integers [*batch, labels] for logits of shape {logits.shape}, "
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
    return _sum_over_paths(logits, frames, labels, real, blank) * jnp.where(valid.all(-1), 1, jnp.nan)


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
    logits, frames = _checked_frames(logits, lengths, blank)
    return jax.nn.log_softmax(zero_padding(logits, frames)), frames


def _checked_frames(logits: ArrayLike, lengths: ArrayLike | None, blank: int) -> tuple[Array, Array]:
    logits = widen(logits)
    frames = steps_of(logits, lengths)
    if not 0 <= blank < logits.shape[-1]:
        raise ValueError(f"blank must be a class in 0..{logits.shape[-1] - 1}, got {blank}.")
    return logits, frames


class _Paths(NamedTuple):
    """The log probabilities of the paths so far, by where they end. Each has a place after the last label."""

    in_blank: Array  # in the blank before label i
    in_label: Array  # in label i

    def before_label(self) -> Array:
        """Of those that have spelt the labels before label i, and no more."""
        return log_add(self.in_blank, _delayed(self.in_label, NEVER))


@functools.partial(jax.jit, static_argnums=4)
def _sum_over_paths(logits: Array, frames: Array, labels: Array, real: Array, blank: int) -> Array:
    def step(paths: _Paths, logits: Array, row: Pair) -> tuple[_Paths, None]:
        labels, repeats = row
        of_labels = jnp.take_along_axis(logits, labels, -1, mode="clip")
        normaliser = log_sum(logits)
        return _advance(paths, logits[blank] - normaliser, of_labels - normaliser, repeats), None

    labels = jnp.pad(zero_padding(labels, real), [(0, 0)] * (labels.ndim - 1) + [(0, 1)])
    places = jnp.broadcast_to(jnp.arange(labels.shape[-1]), labels.shape)
    never = jnp.full_like(labels, NEVER, logits.dtype)
    context = labels, labels == _delayed(labels, blank)
    paths, _ = scan(
        step, _Paths(jnp.where(places == 0, 0, never), never), logits, mask=frames, context=context
    )
    return restore_never(paths.before_label().sum(-1, where=places == real.sum(-1, keepdims=True)))


def _advance(paths: _Paths, log_p_blank: Array, log_p_labels: Array, repeats: Array) -> _Paths:
    """One frame of one row. A label that `repeats` the one before can begin only after a blank."""
    before_label = paths.before_label()
    begins = jnp.where(repeats, paths.in_blank, before_label)
    return _Paths(
        in_blank=before_label + at_least_never(log_p_blank),
        in_label=log_add(paths.in_label, begins) + at_least_never(log_p_labels),
    )


def _delayed(values: Array, first: float) -> Array:
    return jnp.concatenate([jnp.full_like(values[..., :1], first), values[..., :-1]], -1)


def _warn_if_any(impossible: Array) -> None:
    if impossible.any():
        warnings.warn(
            "ctc_loss left out sequences whose labels are impossible. Each needs a frame for every label, "
            "and one more between equal neighbours. To find them, look for -inf in `ctc_log_likelihood`.",
            RuntimeWarning,
            stacklevel=1,
        )
