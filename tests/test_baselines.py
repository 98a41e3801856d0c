"""Markov models, windows and delays, against plain loops."""

import collections
import functools

import jax
import numpy as np
import pytest
from flax import nnx
from support import assert_close, noise

import seqjax
from seqjax.baselines import MarkovCell, delayed, time_window
from seqjax.nn.baselines import Markov, WindowNetwork
from seqjax.train import load_model, save_model


def kneser_ney(sequences, classes, order, discount, context):
    grams = collections.Counter(
        tuple(s[i : i + n]) for s in sequences for n in range(1, order + 2) for i in range(len(s) - n + 1)
    )
    p = np.full(classes, 1 / classes)
    for size in range(min(order, len(context)) + 1):
        h = tuple(context[len(context) - size :])
        if size == order:
            n = np.array([grams[(*h, x)] for x in range(classes)])
        else:
            n = np.array([sum(grams[(w, *h, x)] > 0 for w in range(classes)) for x in range(classes)])
        if n.any():
            p = (np.maximum(n - discount, 0) + discount * (n > 0).sum() * p) / n.sum()
    return p


@pytest.mark.parametrize("order", [0, 1, 3])
def test_markov_is_kneser_ney_on_ragged_rows(order, tmp_path):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(4, size=n).tolist() for n in (40, 0, 2, 25)]  # token 4 is never seen
    counted = Markov.count(sequences, classes=5, order=order, discount=0.6)
    save_model(tmp_path / "markov.npz", counted, counted.settings)
    ids, lengths = rng.integers(5, size=(3, 12)), np.array([12, 0, 7])
    log_p = load_model(tmp_path / "markov.npz", Markov)(ids, lengths=lengths)

    expected = np.zeros(log_p.shape)
    for row, length in enumerate(lengths):
        for t in range(length):
            expected[row, t] = np.log(kneser_ney(sequences, 5, order, 0.6, ids[row, : t + 1].tolist()))
    assert_close(log_p, expected)
    np.testing.assert_allclose(np.exp(log_p[0]).sum(-1), 1, rtol=1e-5)


@pytest.mark.parametrize("sequences", [[0, 1], [[0, 2]], [[-1]], [[0.5]]])
def test_markov_refuses_what_is_not_a_token(sequences):
    with pytest.raises(ValueError, match=r"tokens in 0\.\.1"):
        MarkovCell.count(sequences, classes=2, order=1)


@pytest.mark.parametrize(("past", "future"), [(2, 3), (1, 0)])
def test_a_time_window_stays_in_its_segment_and_off_the_padding(past, future):
    xs, lengths, ids = noise(2, 7, 3), np.array([7, 4]), np.array([[0, 0, 0, 0, 1, 1, 1], [5] * 7])
    xs[1, 4:] = np.nan
    expected = np.zeros((2, 7, past + 1 + future, 3))
    for row, t, slot in np.ndindex(expected.shape[:3]):
        if (s := t - past + slot) >= 0 and max(s, t) < lengths[row] and ids[row, s] == ids[row, t]:
            expected[row, t, slot] = xs[row, s]
    windows = time_window(xs, past=past, future=future, lengths=lengths, segment_ids=ids)
    assert_close(windows, expected.reshape(2, 7, -1))


def test_a_window_network_streams_unless_it_looks_ahead():
    model, xs, lengths = WindowNetwork(3, 4, past=2, rngs=nnx.Rngs(0)), noise(2, 6, 3), np.array([6, 4])
    model.linear.bias[...] += 1
    carry, first = model.stream(None, xs[:, :3])
    _, second = model.stream(carry, xs[:, 3:], lengths=lengths - 3)
    assert_close(np.concatenate([first, second], 1), model(xs, lengths=lengths))
    assert not second[1, 1:].any()
    with pytest.raises(ValueError, match="cannot see ahead"):
        WindowNetwork(3, 4, past=2, future=1, rngs=nnx.Rngs(0)).stream(None, xs)


def test_a_delay_reads_zeros_after_each_row():
    def count_and_sum(xs, lengths):
        return seqjax.scan(lambda h, x: (h + x + 1, h + x + 1), np.zeros((3, 1)), xs, lengths=lengths)[1]

    xs = np.float32([[10, 20, 30], [10, np.nan, np.nan], [np.nan] * 3])[..., None]
    ys = jax.jit(functools.partial(delayed, count_and_sum, delay=2))(xs, lengths=np.array([3, 1, 0]))
    assert ys[..., 0].tolist() == [[63, 64, 65], [13, 0, 0], [0, 0, 0]]


def test_a_delay_needs_no_lengths():
    run = jax.jit(functools.partial(delayed, lambda xs, lengths: xs.cumsum(1), delay=1))
    assert run(np.float32([[[1], [2], [3]]]))[0, :, 0].tolist() == [3, 6, 6]
