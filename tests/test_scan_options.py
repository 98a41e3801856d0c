"""`return_states`, `truncate` and `remat`: alone, together, and on every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import add, assert_close, kernels_and_loops, make_cell, noise

import seqjax
from seqjax import LinearCell

MASK = np.array(
    [[1] * 11, [0, 0, 0, 0, 0, 1, 1, 0, 1, 1, 1], [1, 0, 1, 1, 0, 0, 0, 0, 1, 1, 0], [0] * 11], bool
)
IDS = np.array([[0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 2], [0] * 11, [0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0], [0] * 11])


class Decay(LinearCell):
    """h' = w h + x from h = w, so that the gradient by w counts every step and every restart."""

    def __init__(self, w):
        self.w = w

    def coefficients(self, x):
        return self.w, x

    def read_out(self, h, x):
        return h * h

    def initial_carry(self, x):
        return jnp.full_like(x, self.w)


def by_hand(w, start, xs, reverse, window):
    """The outputs, the states and the final states of `Decay`, each with its gradient, in float64."""
    inputs = np.concatenate([[w], start, xs.ravel()])
    seeds = np.column_stack([inputs, np.eye(len(inputs))])  # a value, then its derivatives
    states, finals = np.zeros((*xs.shape, 1 + len(inputs))), []
    for row, real in enumerate(MASK):
        h, last, count = seeds[1 + row], None, 0
        for t in np.flatnonzero(real)[:: -1 if reverse else 1]:
            if last is not None and len(set(IDS[row, min(t, last) : max(t, last) + 1])) > 1:
                h, count = seeds[0], 0
            if window and count and count % window == 0:
                h = np.r_[h[0], 0 * h[1:]]
            h = w * h + np.r_[0, h[0] * seeds[0, 1:]] + seeds[1 + len(start) + row * len(real) + t]
            states[row, t], last, count = h, t, count + 1
        finals.append(h)
    ys = states * states[..., :1] * np.r_[1, [2] * len(inputs)]
    return np.array(finals), ys, states


def check_against_the_loop(implementation, reverse, truncate, remat):
    start, xs = noise(4), np.where(MASK, noise(4, 11), np.nan)
    cotangents = noise(4, seed=1), noise(4, 11, seed=1), noise(4, 11, seed=2)
    options = {"reverse": reverse, "truncate": truncate, "remat": remat, "implementation": implementation}

    @jax.jit
    def run(*args):
        results, pull_back = jax.vjp(
            lambda w, *args: seqjax.scan(
                Decay(w), *args, mask=MASK, segment_ids=IDS, return_states=True, **options
            ),
            *args,
        )
        return results, jnp.hstack([a.ravel() for a in pull_back(cotangents)])

    expected = by_hand(0.75, start, xs, reverse, truncate)
    gradient = sum(np.tensordot(c, a[..., 1:], c.ndim) for c, a in zip(cotangents, expected, strict=True))
    assert_close(run(jnp.float32(0.75), start, xs), ([a[..., 0] for a in expected], gradient))


CASES = pytest.mark.parametrize(("reverse", "truncate", "remat"), [(False, 2, 4), (True, 3, True)])


@CASES
def test_all_options_on_ragged_segments(reverse, truncate, remat, implementation):
    check_against_the_loop(implementation, reverse, truncate, remat)


@CASES
def test_all_options_in_parallel(reverse, truncate, remat):
    check_against_the_loop("parallel", reverse, truncate, remat)


def test_truncation_windows_count_from_the_first_real_step(implementation):
    mask = np.array([[1, 1, 1, 1, 0], [0, 1, 1, 1, 1], [1, 0, 1, 1, 1]], bool)

    def final(xs):
        carry, ys = seqjax.scan(add, jnp.zeros(3), xs, mask=mask, truncate=2, implementation=implementation)
        return carry.sum(), ys

    gradient, ys = jax.jit(jax.grad(final, has_aux=True))(jnp.ones((3, 5)))
    assert ys[mask].tolist() == [1, 2, 3, 4] * 3
    assert gradient[mask].tolist() == [0, 0, 1, 1] * 3


@pytest.mark.parametrize("remat", [1, 100])
def test_chunks_of_any_size_with_a_context_and_time_first(remat):
    step = lambda h, x, gain: add(h, gain * x)  # noqa: E731
    xs, gain = noise(6, 2, 3, 1), noise(2, 3, 1)
    got = seqjax.scan(step, jnp.zeros((2, 3, 1)), xs, context=gain, time_major=True, remat=remat)
    totals = np.cumsum(gain * xs, 0)
    assert_close(got, (totals[-1], totals))


def test_no_steps():
    options = {"return_states": True, "truncate": 2, "remat": True}
    for implementation in (None, "parallel"):
        carry, ys, states = seqjax.scan(
            Decay(0.5), 3.0, jnp.ones(0), implementation=implementation, **options
        )
        assert (carry, ys.shape, states.shape) == (3, (0,), (0,))


@pytest.mark.usefixtures("on_cpu")
def test_a_bidirectional_lstm_with_every_option_stays_on_the_kernel():
    cells, xs, lengths = [make_cell("lstm", 3, 4, seed) for seed in (0, 1)], noise(2, 9, 3), np.array([9, 4])
    options = {"lengths": lengths, "return_states": True, "truncate": 9, "remat": True}

    def loss(cells, **options):
        finals, ys, *states = seqjax.bidirectional(*cells, None, xs, **options)
        return jnp.sin(ys).sum(), (finals, ys, states)

    assert seqjax.explain(cells[0], None, xs, **options).startswith("fused")
    run = jax.jit(jax.grad(functools.partial(loss, **options), has_aux=True)).lower(cells).compile()
    assert run.as_text().count(" while(") == 4  # only those over chunks: two directions, there and back
    gradient, (finals, ys, [(forward, backward)]) = run(cells)
    plain = jax.jit(jax.grad(functools.partial(loss, lengths=lengths), has_aux=True))
    assert_close((gradient, finals, ys), plain(cells))
    assert_close(jnp.concatenate([forward.h, backward.h], -1), ys)
    assert_close((forward.c[[0, 1], lengths - 1], backward.c[:, 0]), [final.c for final in finals])


@pytest.mark.usefixtures("on_cpu")
def test_states_and_truncation_add_no_loop():
    def loss(cell):
        return seqjax.scan(cell, None, noise(2, 9, 3), return_states=True, truncate=2)[2].sum()

    kernels, loops = kernels_and_loops(jax.grad(loss), make_cell("gru", 3, 4))
    assert (len(kernels), loops) == (2, 0)


@pytest.mark.usefixtures("on_cpu")
def test_remat_needs_memory_near_the_square_root_of_the_length():
    def temporary_bytes(steps):
        loss = lambda cell, xs: seqjax.scan(cell, None, xs, remat=True)[0].h.sum()  # noqa: E731
        args = make_cell("lstm", 3, 4), jax.ShapeDtypeStruct((64, steps, 3), jnp.float32)
        return jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(100_000) < 12 * temporary_bytes(1_000)


def test_remat_refuses_a_symbolic_length():
    xs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("time"), jnp.float32)
    with pytest.raises(ValueError, match="remat needs a fixed number of steps"):
        jax.eval_shape(lambda xs: seqjax.scan(add, 0.0, xs, remat=True), xs)


@pytest.mark.parametrize("option", [{"truncate": 0}, {"truncate": True}, {"truncate": 2.5}, {"remat": -1}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be .* positive number of steps"):
        seqjax.scan(add, 0.0, jnp.ones(3), **option)
