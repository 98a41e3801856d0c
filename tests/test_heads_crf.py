"""The CRF, against an enumeration of all labellings."""

import itertools

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from support import assert_close, kernels_and_loops, noise

from seqjax import heads

ALLOWED = heads.bio_transitions(["O", "B-X", "I-X"])._replace(end=np.array([True, False, True]))
SCORES = heads.Transitions(*noise(1, 3), noise(3, 3), *noise(1, 3, seed=1))
PADDING = {
    "lengths": np.array([5, 0, 4, 5]),
    "mask": np.array([[1, 1, 1, 1, 1], [1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [1, 1, 0, 1, 1]], bool),
    "segment_ids": np.array([[0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [4, 7, 7, 7, 8], [1, 1, 2, 1, 0]]),
}
CHAINS = [[[0, 1, 2, 3, 4]], [], [[1, 3]], [[0, 1], [3], [4]]]  # the steps of each row's chains
REAL = PADDING["mask"] & (np.arange(5) < PADDING["lengths"][:, None])
LOGITS = np.where(REAL[..., None], noise(4, 5, 3), np.nan)
LABELS = np.where(REAL, [[1, 2, 0, 1, 2], [0] * 5, [0, 1, 0, 2, 0], [1, 2, 0, 0, 0]], -100)


def enumerate_row(row, logits=LOGITS, scores=SCORES):
    """Every labelling `[labellings, time]`, zero at padding, and its log probability."""
    start, pairs, end = (np.where(ok, np.float64(a), -np.inf) for a, ok in zip(scores, ALLOWED, strict=True))
    paths = np.array(list(itertools.product(*(range(3 if real else 1) for real in REAL[row]))))
    total = np.zeros(len(paths))
    for steps in CHAINS[row]:
        y = paths[:, steps]
        total += (
            start[y[:, 0]] + logits[row, steps, y].sum(1) + pairs[y[:, :-1], y[:, 1:]].sum(1) + end[y[:, -1]]
        )
    return paths, log_softmax(total)


def enumerated_loss(labelled, logits, scores):
    total = 0
    for row in range(4):
        paths, log_p = enumerate_row(row, logits, scores)
        total -= np.logaddexp.reduce(log_p[(paths == LABELS[row])[:, labelled[row]].all(1)])
    return total / labelled.sum()


@jax.jit
@jax.value_and_grad
def loss(arguments, labels, labelled):
    logits, scores = arguments
    return heads.crf_loss(logits, labels, heads.constrain(scores, ALLOWED), labelled=labelled, **PADDING)


@jax.jit
def marginals_and_best(logits):
    transitions = heads.constrain(SCORES, ALLOWED)
    return heads.crf_marginals(logits, transitions, **PADDING), heads.crf_viterbi(
        logits, transitions, **PADDING
    )


@pytest.mark.parametrize(
    "given", [None, REAL, REAL & (np.arange(5) != 1)], ids=["by default", "all labels", "some labels"]
)
def test_loss_and_gradient(given):
    labelled = REAL if given is None else given
    value, gradient = loss((LOGITS, SCORES), np.where(labelled, LABELS, -1), given)
    leaves, structure = jax.tree.flatten(jax.tree.map(np.float64, (LOGITS, SCORES)))
    expected, slopes = enumerated_loss(labelled, *structure.unflatten(leaves)), []
    for leaf in leaves:
        slopes.append(np.zeros(leaf.shape))
        for index in np.ndindex(leaf.shape):
            leaf[index] += 1e-7
            slopes[-1][index] = (enumerated_loss(labelled, *structure.unflatten(leaves)) - expected) / 1e-7
            leaf[index] -= 1e-7
    assert_close((value, gradient), (expected, slopes))


@pytest.mark.parametrize("scale", [1, 300])
def test_marginals_and_viterbi(scale):
    marginals, best = marginals_and_best(scale * LOGITS)
    for row in range(4):
        paths, log_p = enumerate_row(row, scale * LOGITS)
        expected = np.tensordot(np.exp(log_p), np.eye(3)[paths], 1) * REAL[row, :, None]
        assert_close(np.asarray(marginals)[row], expected, 1e-4)
        np.testing.assert_array_equal(np.asarray(best)[row], paths[log_p.argmax()])


def test_samples_follow_the_distribution():
    def draw(key):
        return heads.crf_sample(key, LOGITS, heads.constrain(SCORES, ALLOWED), **PADDING)

    drawn = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 8000)))
    for row in range(4):
        paths, log_p = enumerate_row(row)
        shares = (drawn[:, None, row] == paths).all(-1).mean(0)
        np.testing.assert_allclose(shares, np.exp(log_p), atol=0.02)
        np.testing.assert_allclose(shares[log_p > -np.inf].sum(), 1)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_nan_or_a_row_without_a_path_shows_in_that_row_alone(bad):
    logits = LOGITS.copy()
    logits[0, 2] = bad
    (marginals, best), clean = jax.device_get([marginals_and_best(a) for a in (logits, LOGITS)])
    assert np.isnan(marginals[0]).all() and (best[0] == -1).all()
    assert_close((marginals[1:], best[1:]), [a[1:] for a in clean])
    for labelled in (None, REAL):
        np.testing.assert_equal(float(loss((logits, SCORES), LABELS, labelled)[0]), -bad)


@pytest.mark.parametrize(
    ("label", "message", "traced"), [(2, "allowed.* got 3", np.inf), (3, "0..2, got 3", np.nan)]
)
def test_a_forbidden_or_unknown_label_is_an_error_or_not_finite(label, message, traced):
    labels = LABELS.copy()
    labels[3, 3] = label
    with pytest.raises(ValueError, match=message):
        heads.crf_loss(LOGITS, labels, heads.constrain(SCORES, ALLOWED), **PADDING)
    for labelled in (None, REAL):
        np.testing.assert_equal(float(loss((LOGITS, SCORES), labels, labelled)[0]), traced)


def test_a_long_chain_without_transitions_is_a_softmax_at_each_step():
    logits, zeros = 10 + noise(20_000, 3), jax.tree.map(np.zeros_like, SCORES)
    assert_close(jax.jit(heads.crf_marginals)(logits, zeros), np.exp(log_softmax(logits, -1)), 1e-4)


def test_bio_keeps_kinds_apart():
    allowed = heads.bio_transitions(["I-A", "O", "B-A", "B-B", "I-B"])
    assert allowed.start.tolist() == [False, True, True, True, False]
    assert np.argwhere(~allowed.pairs).tolist() == [[0, 4], [1, 0], [1, 4], [2, 4], [3, 0], [4, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: heads.bio_transitions(["O", "NOUN"]), "got 'NOUN'"),
        (lambda: heads.crf_viterbi(LOGITS, SCORES.pairs), "need Transitions"),
        (lambda: heads.crf_viterbi(LOGITS[..., :2], SCORES), "2 classes need"),
        (lambda: heads.constrain(SCORES, SCORES), "booleans"),
    ],
)
def test_wrong_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_one_flag_a_row_says_whether_the_whole_row_is_labelled():
    zeros = heads.Transitions(np.zeros(3), np.zeros((3, 3)), np.zeros(3))
    logits, labels = np.zeros((2, 2, 3)), np.zeros((2, 2), int)
    log_p = jax.jit(heads.crf_log_likelihood)(logits, labels, zeros, labelled=np.array([True, False]))
    np.testing.assert_allclose(log_p, [-2 * np.log(3), 0], atol=1e-6)


def loss_and_gradient(logits, **options):
    return jax.value_and_grad(heads.crf_loss, (0, 2))(logits, LABELS, SCORES, **PADDING, **options)


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda logits: heads.crf_loss(logits, LABELS, SCORES, **PADDING), 1),
        (loss_and_gradient, 2),
        (lambda logits: loss_and_gradient(logits, labelled=LABELS > 0), 2),
        (lambda logits: heads.crf_viterbi(logits, SCORES, **PADDING), 2),
    ],
    ids=["loss", "gradient", "some labels", "viterbi"],
)
def test_every_recursion_is_a_kernel(function, count):
    kernels, loops = kernels_and_loops(function, LOGITS)
    assert (len(kernels), loops) == (count, 0)


def test_no_device_gathers_the_batch():
    def train_and_decode(logits, labels, lengths):
        gradients = jax.grad(heads.crf_loss, (0, 2))(logits, labels, SCORES, lengths=lengths)
        return gradients, heads.crf_viterbi(logits, SCORES, lengths=lengths)

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        batch = jax.device_put((LOGITS, LABELS, PADDING["lengths"]), jax.P("rows"))
        assert "all-gather" not in jax.jit(train_and_decode).lower(*batch).compile().as_text()
