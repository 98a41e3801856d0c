"""Labels from the frames of a CTC model."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.decode.beam import trace_back
from seqjax.decode.tokens import check_count, sample_token
from seqjax.heads.ctc import frame_log_probabilities
from seqjax.sequence import scan


class Transcript(NamedTuple):
    """The labels decoded from each row, their number and their log probability."""

    labels: Array  # [*batch, time], blank after each row's length
    lengths: Array  # [*batch]
    log_probability: Array  # [*batch]


def ctc_greedy(logits: ArrayLike, *, lengths: ArrayLike | None = None, blank: int = 0) -> Transcript:
    """The labels that the likeliest path spells, their number, and the log probability of that one path.

    >>> labels, length, _ = ctc_greedy(jnp.eye(3)[jnp.array([1, 1, 0, 1, 2])])
    >>> labels[:length].tolist()
    [1, 1, 2]
    """
    log_p, frames = frame_log_probabilities(logits, lengths, blank)
    return _spell(log_p.argmax(-1), log_p, frames, blank)


def ctc_sample(
    key: Array,
    logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    blank: int = 0,
    temperature: ArrayLike = 1.0,
) -> Transcript:
    """Like `ctc_greedy`, for a path drawn at random. At temperature 1 its labels follow the model."""
    log_p, frames = frame_log_probabilities(logits, lengths, blank)
    return _spell(sample_token(key, log_p, temperature=temperature), log_p, frames, blank)


def ctc_beam_search(
    logits: ArrayLike, *, lengths: ArrayLike | None = None, blank: int = 0, beam_size: int = 16
) -> Transcript:
    """The likeliest labels that a prefix beam search finds (Hannun et al. 2014), in linear time.

    Their log probability sums the paths that stayed in the beam, so it is at most `ctc_log_likelihood`.

    >>> best = ctc_beam_search(jnp.log(jnp.array([[0.6, 0.4], [0.6, 0.4]])))
    >>> best.labels[: best.lengths].tolist(), round(float(jnp.exp(best.log_probability)), 2)
    ([1], 0.64)
    """
    check_count("beam_size", beam_size)
    return _search(*frame_log_probabilities(logits, lengths, blank), blank, beam_size)


class _Beam(NamedTuple):
    """Prefixes, best first. Each is known by a 64-bit hash, so none is stored or compared whole."""

    name: Array  # [beam, 2]
    parent_name: Array  # the name of the prefix without its last label
    last: Array  # that label; the blank for the empty prefix
    in_blank: Array  # the log probability of the paths that spell the prefix and end in a blank
    in_label: Array  # and of those that end in its last label


@functools.partial(jax.jit, static_argnums=(2, 3))
def _search(log_p: Array, frames: Array, blank: int, beam_size: int) -> Transcript:
    shape = (*frames.shape[:-1], beam_size)
    name, never = jnp.zeros((*shape, 2), jnp.uint32), jnp.full(shape, -jnp.inf, log_p.dtype)
    empty = _Beam(name, name + 1, jnp.full(shape, blank, jnp.int32), never.at[..., 0].set(0), never)
    step = functools.partial(_advance, blank)
    beam, (parents, added) = scan(step, empty, log_p, mask=frames, implementation="scan")
    added = trace_back(parents, added, jnp.zeros(shape[:-1], int), mask=frames)
    best = jnp.logaddexp(beam.in_blank, beam.in_label)[..., 0]
    best = jnp.where(jnp.isnan(log_p).any((-2, -1)), jnp.nan, best)
    return Transcript(*_compact(added, frames & (added != blank), blank), best)


def _advance(blank: int, beam: _Beam, log_p: Array) -> tuple[_Beam, tuple[Array, Array]]:
    """One frame of one row. Also gives each prefix's earlier place, and the label added, or the blank."""
    classes = jnp.arange(len(log_p))
    total, is_last = jnp.logaddexp(beam.in_blank, beam.in_label), beam.last[:, None] == classes[None]
    grown = jnp.where(is_last, beam.in_blank[:, None], total[:, None]) + log_p[None]  # a repeat needs a blank

    # Where prefix i grows into prefix j of the beam, those paths count for j.
    joins = (beam.name[:, None] == beam.parent_name[None]).all(-1) & (total > -jnp.inf)[None]
    joined = jax.nn.logsumexp(jnp.where(joins, grown[:, beam.last], -jnp.inf), 0)
    grown = jnp.where((joins[..., None] & is_last[None]).any(1), -jnp.inf, grown)

    # Candidate (i, c) is prefix i grown by c. The blank's column holds prefix i as it is.
    in_label = grown.at[:, blank].set(jnp.logaddexp(beam.in_label + log_p[beam.last], joined))
    in_blank = jnp.full_like(grown, -jnp.inf).at[:, blank].set(total + log_p[blank])
    _, chosen = jax.lax.top_k(jnp.logaddexp(in_blank, in_label).ravel(), len(total))
    parents, added = jnp.divmod(chosen, len(log_p))
    name, stays = beam.name[parents], added == blank
    return _Beam(
        jnp.where(stays[:, None], name, jax.vmap(_hash)(name, added)),
        jnp.where(stays[:, None], beam.parent_name[parents], name),
        jnp.where(stays, beam.last[parents], added),
        in_blank[parents, added],
        in_label[parents, added],
    ), (parents, added)


def _hash(name: Array, label: Array) -> Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(name, impl="threefry2x32"), label))


def _spell(path: Array, log_p: Array, frames: Array, blank: int) -> Transcript:
    changes = (path != jnp.roll(path, 1, -1)).at[..., :1].set(True)
    path_log_p = jnp.take_along_axis(log_p, path[..., None], -1)[..., 0].sum(-1, where=frames)
    return Transcript(*_compact(path, frames & changes & (path != blank), blank), path_log_p)


def _compact(labels: Array, keep: Array, blank: int) -> tuple[Array, Array]:
    """The labels to `keep`, moved to the front of each row, and their number."""
    order = jnp.argsort(~keep, -1, stable=True)
    return jnp.take_along_axis(jnp.where(keep, labels, blank), order, -1), keep.sum(-1)
