"""CTC, against an enumeration of all paths and against PyTorch."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy.special import log_softmax
from support import assert_close, kernels_and_loops, noise

import seqjax
from seqjax import heads
from seqjax.nn.heads import CTC

LENGTHS = np.array([5, 4, 0, 5, 3, 1])
LOGITS = np.where(np.arange(5)[:, None] < LENGTHS[:, None, None], noise(6, 5, 3), np.nan)


def enumerate_labels(logits, blank):
    """The probability of every sequence of labels."""
    log_p, total = log_softmax(np.float64(logits), -1), collections.defaultdict(float)
    for path in itertools.product(range(logits.shape[1]), repeat=len(logits)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        total[labels] += np.exp(sum(log_p[t, label] for t, label in enumerate(path)))
    return total


def spelt(transcript):
    labels, lengths = np.asarray(transcript.labels), np.asarray(transcript.lengths)
    return [tuple(row[:length].tolist()) for row, length in zip(labels, lengths, strict=True)]


def test_the_likelihood_of_every_sequence_of_labels():
    every = [labels for n in range(5) for labels in itertools.product([0, 2], repeat=n)]
    labels, label_lengths = seqjax.data.pad([np.array(labels, int) for labels in every], value=-7)
    logits = np.where([[0, 0, 0], [1, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]], -np.inf, LOGITS[1])
    got = jax.jit(heads.ctc_log_likelihood, static_argnames="blank")(
        np.tile(logits, (len(every), 1, 1)),
        labels,
        lengths=np.full(len(every), 4),
        label_lengths=label_lengths,
        blank=1,
    )
    expected = np.array([enumerate_labels(logits[:4], blank=1)[labels] for labels in every])
    np.testing.assert_allclose(np.exp(got), expected, rtol=1e-5)
    np.testing.assert_array_equal(got == -np.inf, expected == 0)


def test_loss_and_gradient_leave_out_padding_and_impossible_rows(torch):
    labels = np.array([[1, 1, 2], [2, 9, 9], [9, 9, 9], [9, 9, 9], [1, 1, 2], [2, 9, 9]])
    label_lengths, kept = np.array([3, 1, 0, 0, 3, 1]), [0, 1, 3, 5]
    with pytest.warns(RuntimeWarning, match="impossible"):
        value, gradient = jax.jit(jax.value_and_grad(heads.ctc_loss))(
            LOGITS, labels, lengths=LENGTHS, label_lengths=label_lengths
        )
        jax.effects_barrier()
    logits = torch.tensor(np.nan_to_num(LOGITS), requires_grad=True)
    arguments = (torch.tensor(a[kept]) for a in (labels % 9, LENGTHS, label_lengths))
    expected = torch.nn.functional.ctc_loss(
        logits[kept].log_softmax(-1).transpose(0, 1), *arguments, reduction="none"
    )
    expected.mean().backward()
    np.testing.assert_allclose(value, expected.mean().item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-6)


def test_a_repeated_label_needs_three_frames():
    loss = jax.jit(jax.value_and_grad(lambda logits, n: heads.ctc_loss(logits, [1, 1], lengths=n)))
    np.testing.assert_allclose(loss(jnp.zeros((3, 3)), 3)[0], 3.2958, atol=1e-4)
    with pytest.warns(RuntimeWarning, match="impossible"):
        value, gradient = loss(jnp.zeros((3, 3)), 2)
        jax.effects_barrier()
    assert value == np.inf and not np.any(gradient)
    with pytest.warns(RuntimeWarning, match="impossible"):
        heads.ctc_loss(jnp.zeros((3, 3)), [1, 1], lengths=2)


@pytest.mark.parametrize(
    ("lengths", "label_lengths", "expected"),
    [([2, 1], [2, 2], np.inf), ([2, 0], [2, 0], np.inf), ([0, 0], [1, 0], np.inf), ([0, 0], [0, 0], 0)],
    ids=["too few frames", "beside a spare row", "no frames", "only spare rows"],
)
def test_a_batch_in_which_no_row_aligns_has_no_finite_loss(lengths, label_lengths, expected):
    padding = {"lengths": lengths, "label_lengths": label_lengths}
    assert heads.ctc_loss(jnp.zeros((2, 3, 3)), np.ones((2, 2), int), warn=False, **padding) == expected


@pytest.mark.parametrize("label", [0, 3, -1])
def test_a_blank_or_a_label_outside_the_classes_is_an_error_or_nan(label):
    with pytest.raises(ValueError, match=f"not the blank, 0, got {label}"):
        heads.ctc_loss(jnp.zeros((3, 3)), np.array([1, label]))
    assert np.isnan(jax.jit(heads.ctc_loss)(jnp.zeros((3, 3)), np.array([1, label])))


def test_fit_warns_of_an_impossible_row_and_learns_the_others():
    head, states = CTC(4, 3, rngs=nnx.Rngs(0)), np.tile(np.eye(4, dtype=np.float32), (2, 1, 1))
    batch = {"targets": np.array([[2, 2], [1, 1]]), "lengths": np.array([4, 2])}
    with pytest.warns(RuntimeWarning, match="impossible"):
        seqjax.fit(
            head,
            lambda head, b: head.loss(states, **b),
            [batch] * 60,
            optimizer=optax.adam(0.1),
            progress=False,
        )
    assert spelt(nnx.jit(CTC.predict)(head, states))[0] == (2, 2)


def test_greedy_takes_the_best_path_and_the_beam_the_best_labels():
    logits = np.log([[[0.6, 0.4], [0.6, 0.4]]])
    for decode, labels, p in [(heads.ctc_greedy, (), 0.36), (heads.ctc_beam_search, (1,), 0.64)]:
        found = jax.jit(decode)(logits)
        assert spelt(found) == [labels]
        np.testing.assert_allclose(np.exp(found.log_probability), p, rtol=1e-5)
        assert np.isnan(jax.jit(decode)(logits * [[1], [np.nan]]).log_probability)


def test_a_wide_beam_is_exact():
    found = jax.jit(lambda logits: heads.ctc_beam_search(logits, lengths=LENGTHS, blank=2, beam_size=64))(
        LOGITS
    )
    for row, labels in enumerate(spelt(found)):
        every = enumerate_labels(LOGITS[row, : LENGTHS[row]], blank=2)
        assert labels == max(every, key=every.get)
        np.testing.assert_allclose(np.exp(found.log_probability[row]), every[labels], rtol=1e-5)


def test_a_narrow_beam_keeps_what_a_search_over_whole_prefixes_keeps():
    logits = noise(20, 30, 3)
    found = jax.jit(lambda logits: heads.ctc_beam_search(logits, beam_size=3))(logits)
    for row, labels in enumerate(spelt(found)):
        beam = {(): np.array([1.0, 0.0])}  # the probability of ending in a blank, and in a label
        for p in np.exp(log_softmax(np.float64(logits[row]), -1)):
            grown = collections.defaultdict(lambda: np.zeros(2))
            for prefix, (in_blank, in_label) in beam.items():
                grown[prefix][0] += (in_blank + in_label) * p[0]
                for label in (1, 2):
                    grown[(*prefix, label)][1] += in_blank * p[label]
                    grown[prefix if prefix[-1:] == (label,) else (*prefix, label)][1] += in_label * p[label]
            beam = dict(sorted(grown.items(), key=lambda item: -item[1].sum())[:3])
        assert labels == next(iter(beam))
        np.testing.assert_allclose(found.log_probability[row], np.log(beam[labels].sum()), rtol=1e-5)


def test_samples_follow_the_model():
    drawn = jax.jit(heads.ctc_sample)(
        jax.random.key(0), np.tile(LOGITS[4], (5000, 1, 1)), lengths=np.full(5000, 3)
    )
    counts, every = collections.Counter(spelt(drawn)), enumerate_labels(LOGITS[4, :3], blank=0)
    assert counts.keys() <= every.keys()
    np.testing.assert_allclose([counts[labels] / 5000 for labels in every], list(every.values()), atol=0.025)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blank": 3}, "blank must be a class in 0..2"),
        ({"lengths": 4}, "lengths must lie between"),
        ({"label_lengths": 3}, "label_lengths do not fit"),
        ({"labels": np.ones((1, 2), int)}, "labels must be integers"),
        ({"logits": np.zeros(3)}, "time, classes"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        heads.ctc_loss(**{"logits": np.zeros((3, 3)), "labels": [1, 1]} | options)


def loss_and_gradient(logits, labels, lengths):
    options = {"lengths": lengths, "label_lengths": lengths // 2, "warn": False}
    return jax.value_and_grad(heads.ctc_loss)(logits, labels, **options)


def batch_of(classes):
    """Logits with NaN at padding, labels with a repeat, and lengths."""
    logits = np.where(np.isnan(LOGITS[..., :1]), np.nan, noise(6, 5, classes))
    return logits, np.array([[2, 2], [classes - 1, 1]] * 3), LENGTHS


@pytest.mark.usefixtures("on_cpu")
def test_the_loss_and_its_gradient_are_kernels():
    kernels, loops = kernels_and_loops(loss_and_gradient, *batch_of(3))
    assert (len(kernels), loops) == (2, 0)
    assert len(kernels_and_loops(loss_and_gradient, *batch_of(30_000))[0]) == 2


@pytest.mark.parametrize(("classes", "dtype"), [(30_000, np.float32), (4, np.float64)])
def test_a_large_vocabulary_and_float64_agree_with_pytorch(torch, classes, dtype):
    logits, labels, lengths = batch_of(classes)
    with jax.enable_x64(dtype == np.float64):
        got = jax.device_get(jax.jit(loss_and_gradient)(dtype(logits), labels, lengths))
    logits = torch.tensor(np.nan_to_num(np.float64(logits)), requires_grad=True)
    arguments = (torch.tensor(a[lengths > 0]) for a in (labels, lengths, lengths // 2))
    log_p = logits[lengths > 0].log_softmax(-1).transpose(0, 1)
    expected = torch.nn.functional.ctc_loss(log_p, *arguments, reduction="none").mean()
    expected.backward()
    assert_close(got, (expected.item(), logits.grad.numpy()), 100 * np.finfo(dtype).eps)


def test_the_loss_exports_for_any_number_of_frames_and_labels():
    batch = batch_of(3)
    shapes = jax.export.symbolic_args_specs(batch, ("rows, time, _", "rows, labels", "rows"))
    exported = jax.export.export(jax.jit(loss_and_gradient))(*shapes)
    assert_close(exported.call(*batch), jax.jit(loss_and_gradient)(*batch))


def test_no_device_gathers_the_batch():
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        batch = jax.device_put(batch_of(3), jax.P("rows"))
        assert "all-gather" not in jax.jit(loss_and_gradient).lower(*batch).compile().as_text()
