"""Padding, masks, segments and direction, on every implementation. A 9 is padding."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import add, assert_close, make_cell, noise

import seqjax


@pytest.fixture
def scan(implementation):
    return functools.partial(seqjax.scan, implementation=implementation)


@pytest.mark.parametrize(
    ("start", "xs", "options", "final", "ys"),
    [
        (0, [1, 2, 3, 9], {"lengths": 3}, 6, [1, 3, 6, 0]),
        (0, [1, 2, 3, 9], {"lengths": 3, "reverse": True}, 6, [6, 5, 3, 0]),
        (10, [1, 2, 3], {"lengths": 0}, 10, [0, 0, 0]),
        (10, [], {}, 10, []),
        (0, [1, 9, 2, 9], {"mask": [1, 0, 1, 0]}, 3, [1, 0, 3, 0]),
        (0, [1, 9, 2, 9], {"mask": [1, 0, 1, 1], "lengths": 3}, 3, [1, 0, 3, 0]),
        (0, [1, 2, 3, 4], {"segment_ids": [1, 1, 2, 2]}, 7, [1, 3, 3, 7]),
        (0, [1, 2, 3, 4], {"segment_ids": [1, 1, 2, 2], "reverse": True}, 3, [3, 2, 7, 4]),
        (10, [1, 2, 3, 4], {"segment_ids": [0, 0, 5, 0]}, 4, [11, 13, 3, 4]),
        (10, [1, 2, 3, 4], {"segment_ids": [1, 1, 2, 2], "reverse": True}, 3, [3, 2, 17, 14]),
        (0, [1, 9, 2], {"segment_ids": [1, 2, 2], "mask": [1, 0, 1]}, 2, [1, 0, 2]),
        (0, [1, 9, 2], {"segment_ids": [1, 2, 1], "mask": [1, 0, 1]}, 2, [1, 0, 2]),
        (0, [1, 9, 2], {"segment_ids": [1, 1, 2], "mask": [1, 0, 1], "reverse": True}, 1, [1, 0, 2]),
        (10, [1, 2, 9], {"segment_ids": [1, 1, 0], "lengths": 2}, 13, [11, 13, 0]),
        (10, [1, 2, 9], {"segment_ids": [1, 1, 0], "lengths": 2, "reverse": True}, 13, [13, 12, 0]),
    ],
)
def test_sums(scan, start, xs, options, final, ys):
    carry, outputs = scan(add, float(start), jnp.array(xs, float), start=0, **options)
    assert (carry.item(), outputs.tolist()) == (final, ys)


def test_left_padding_does_not_run_the_step(scan):
    carry, _ = scan(lambda h, x: add(h + 1, x), 0.0, jnp.array([0.0, 0, 5]), mask=[0, 0, 1])
    assert carry == 6


def test_traced_lengths_are_clamped(scan):
    run = jax.jit(lambda lengths: scan(add, jnp.zeros(2), jnp.ones((2, 3)), lengths=lengths, reverse=True))
    carry, ys = run(jnp.array([4, -1]))
    assert (carry.tolist(), ys.tolist()) == ([3, 0], [[3, 2, 1], [0, 0, 0]])


@pytest.mark.parametrize(("junk", "reverse"), [(np.nan, False), (np.inf, True)])
def test_what_padding_holds_reaches_nothing(scan, junk, reverse):
    cell = make_cell("lstm", 1, 3)

    @functools.partial(jax.value_and_grad, argnums=(0, 1), has_aux=True)
    def run(cell, xs):
        carry, ys = scan(cell, None, xs, lengths=2, reverse=reverse)
        return ys.sum() + carry.c.sum(), carry

    padded, (cell_gradient, x_gradient) = run(cell, jnp.array([[1], [2], [junk]]))
    assert_close((padded, (cell_gradient, x_gradient[:2])), run(cell, jnp.array([[1.0], [2]])))
    assert x_gradient[2] == 0


@pytest.mark.parametrize("padding", [9.0, 0.0, -1.0])
@pytest.mark.parametrize(("lengths", "expected"), [([2, 0], 0.6931), ([0, 2], 0.6931), ([0, 0], 0)])
def test_what_the_step_makes_of_padding_reaches_nothing(scan, padding, lengths, expected):
    xs = jnp.where(np.arange(3) < np.array(lengths)[:, None], jnp.array([1.0, 2, 3]), padding)

    def final(w):
        return scan(lambda h, x: add(h, w * jnp.log(x)), jnp.zeros(2), xs, lengths=lengths)[0].sum()

    assert_close(jax.value_and_grad(final)(1.0), (expected, expected), 1e-4)
    assert_close(jax.jvp(final, (1.0,), (1.0,)), (expected, expected), 1e-4)


def test_a_state_that_only_padding_would_see_reaches_no_gradient(scan):
    def final(w):  # after the one real step h is 0, where the square root's derivative is infinite
        return scan(lambda h, x: add(w * jnp.sqrt(h), x), 1.0, jnp.array([-1.0, 9]), lengths=1)[0]

    assert jax.grad(final)(1.0) == 1


@pytest.mark.parametrize("name", ["lstm", "gru", "relu"])
def test_nan_in_real_data_shows_and_stays_in_its_row(scan, name):
    cell, clean = make_cell(name, 3, 20), noise(3, 4, 3)
    dirty = clean.copy()
    dirty[0, 0, 1] = np.nan

    def run(xs):
        ys, pull_back = jax.vjp(lambda xs: scan(cell, None, xs, lengths=[3, 2, 0])[1], xs)
        return ys, pull_back(jnp.ones_like(ys))[0]

    (ys, gradient), expected = run(dirty), run(clean)
    assert np.isnan(ys[0, :3]).all() and not ys[0, 3].any()
    assert_close((ys[1:], gradient[1:]), [a[1:] for a in expected])


def test_later_segments_start_from_the_cells_initial_carry(scan):
    class StartsAtHundred:
        __call__ = staticmethod(add)

        def initial_carry(self, x):
            return jnp.full_like(x, 100)

    xs, options = jnp.array([1.0, 2, 3]), {"segment_ids": [0, 0, 1]}
    assert scan(StartsAtHundred(), 10.0, xs, **options)[1].tolist() == [11, 13, 103]
    assert scan(StartsAtHundred(), None, xs, reverse=True, **options)[1].tolist() == [103, 102, 103]


@pytest.mark.parametrize("reverse", [False, True])
def test_every_mask_and_segmentation_of_four_steps(scan, reverse):
    pairs = np.array(list(itertools.product([0, 1], repeat=8))).reshape(-1, 2, 4)
    masks, ids, xs = pairs[:, 0], pairs[:, 1], np.array([1.0, 2, 4, 8], np.float32)
    finals, outputs = np.full(len(pairs), 16.0), np.zeros(masks.shape)
    for row in range(len(pairs)):
        last = None
        for t in np.flatnonzero(masks[row])[:: -1 if reverse else 1]:
            if last is not None and len(set(ids[row, min(t, last) : max(t, last) + 1])) > 1:
                finals[row] = 0
            finals[row] += xs[t]
            outputs[row, t], last = finals[row], t
    got = scan(
        add,
        jnp.full(len(pairs), 16.0),
        np.tile(xs, (len(pairs), 1)),
        mask=masks,
        segment_ids=ids,
        start=0,
        reverse=reverse,
    )
    assert_close(got, (finals, outputs), 0)


@pytest.mark.parametrize("implementation", ["scan", None])
def test_packing_equals_one_sequence_a_row(implementation):
    """In both directions, and with truncation windows, which count from the ends of each sequence."""
    cells, sizes = [make_cell("gru", 3, 5, seed) for seed in (0, 1)], [3, 5, 1, 0, 4, 2]
    packing, xs = seqjax.data.pack(sizes, 7), noise(sum(sizes), 3)
    steps, lengths = seqjax.data.pad(np.split(np.arange(len(xs)), np.cumsum(sizes)[:-1]))

    def by_step(steps, lengths, segment_ids=None):
        """The outputs in the order of `xs`, and a gradient."""
        real = np.arange(steps.shape[1]) < lengths[:, None]
        options = {"lengths": lengths, "segment_ids": segment_ids, "implementation": implementation}

        def loss(cells, xs):
            ys = seqjax.bidirectional(*cells, None, xs[steps], truncate=2, **options)[1]
            return jnp.sin(ys).sum(), ys[real][np.argsort(steps[real])]

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(cells, xs)

    assert_close(by_step(packing.steps, packing.lengths, packing.segment_ids), by_step(steps, lengths))


@pytest.mark.parametrize("implementation", ["scan", None])
def test_ragged_chunks_of_a_stream_equal_one_pass(implementation):
    model = seqjax.nn.Recurrent(
        [make_cell("lstm", 3, 4), make_cell("gru", 4, 4)], implementation=implementation
    )
    xs, fed, carry = noise(3, 7, 3), np.zeros(3, int), None
    outputs = np.zeros((3, 7, 4))
    for width, lengths in [(4, [4, 0, 2]), (1, [1, 1, 0]), (4, [2, 4, 0])]:  # each row at its own pace
        chunk, _ = seqjax.data.pad(
            [x[a : a + n] for x, a, n in zip(xs, fed, lengths, strict=True)], length=width, value=np.nan
        )
        carry, ys = model.stream(carry, chunk, lengths=np.array(lengths))
        for row, length in enumerate(lengths):
            outputs[row, fed[row] : fed[row] + length] = ys[row, :length]
        fed += lengths
    assert_close((carry, outputs), model(xs, lengths=fed, return_carry=True))


def test_an_initial_carry_never_sees_an_empty_row(scan):
    class StartsFromInput:
        __call__ = staticmethod(add)

        def __init__(self, start):
            self.initial_carry = start

    def finals(start, w):
        cell = StartsFromInput(functools.partial(start, w))
        carry, _ = scan(cell, None, jnp.array([[2.0, 9], [9, 9]]), lengths=[1, 0])
        return carry.sum(), carry

    run = jax.grad(finals, 1, has_aux=True)
    assert_close(run(lambda w, x: w * jnp.log(x), 1.0), (np.log(2), np.array([2 + np.log(2), 0])))
    assert_close(run(lambda w, x: w + 0 * x, 5.0), (2, np.array([7, 5])))


def test_segment_ids_of_64_bits(scan):
    assert scan(add, 0.0, jnp.ones(3), segment_ids=np.array([1, 1, 1 + 2**32]))[1].tolist() == [1, 2, 1]


def test_a_key_in_the_carry_runs_on_through_segments():
    def draw(key, _):
        key, now = jax.random.split(key)
        return key, jax.random.normal(now)

    _, ys = seqjax.scan(draw, jax.random.key(0), jnp.ones(4), segment_ids=[0, 1, 2, 3])
    assert len(set(ys.tolist())) == 4


def test_narrow_weights_get_gradients_summed_in_float32(scan):
    def total(w):
        return scan(lambda h, x: add(h, x * w.astype(jnp.float32)), 0.0, jnp.ones(1024))[0]

    assert jax.grad(total)(jnp.bfloat16(1)) == 1024
