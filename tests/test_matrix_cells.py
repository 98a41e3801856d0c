"""A user's own matrix and windowed cells, and their forms that are parallel in time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

import seqjax
from seqjax import Coefficients, engine


class Given(seqjax.MatrixCell):
    """Its input is its coefficients."""

    def coefficients(self, x):
        return x


def coefficients(time, decays, corrections):
    """Two rows and two heads, which share the query. Most steps decay little, and some wipe the state."""
    key, a = (each / np.linalg.norm(each, axis=-1, keepdims=True) for each in noise(2, 2, time, 2, 4))
    sizes = np.float32([1e-3, 0.1, 30, 1e6, np.inf])
    log_decay = -np.random.default_rng(0).choice(sizes, (2, time, 2, decays), p=[0.8, 0.1, 0.08, 0.01, 0.01])
    given = {"b": -key * np.exp(log_decay), "a": (key + a / 4) / 2}
    return Coefficients(
        noise(2, time, 4), key, noise(2, time, 2, 3), log_decay, **{name: given[name] for name in corrections}
    )


def with_gradient(cell, carry, xs, implementation, **options):
    @jax.jit
    def run(*operands):
        results, pull_back = jax.vjp(
            lambda *operands: seqjax.scan(cell, *operands, implementation=implementation, **options),
            *operands,
        )
        return results, pull_back(jax.tree.map(lambda a: noise(*a.shape), results))

    return run(carry, xs)


@pytest.mark.parametrize(("decays", "corrections", "platform"), [(1, "b", "tpu"), (4, "ab", "cpu")])
def test_chunks_equal_the_scan_over_8192_steps_with_resets_padding_and_strong_decays(
    decays, corrections, platform, monkeypatch
):
    monkeypatch.setattr(engine, "default_platform", lambda: platform)  # which decides how chunks are grouped
    draws = np.random.default_rng(1).random((2, 2, 8192))
    options = {"lengths": [8192, 5001], "mask": draws[0] < 0.9, "resets": draws[1] < 0.01}
    operands = Given(), noise(2, 2, 4, 3), coefficients(8192, decays, corrections)
    assert_close(*(with_gradient(*operands, name, **options) for name in ("parallel", "scan")))


class Smoothed(seqjax.Windowed, seqjax.LinearCell):
    """It takes a context, and is NaN at x = 0."""

    window_size = 3

    def project(self, x):
        return jnp.log(x * x)

    def coefficients(self, window, gain):
        return jnp.tanh(window[0]), gain * window[1] + window[2]


def test_windows_equal_the_scan_with_a_carry_a_start_truncation_and_states():
    mask = np.array([[1, 1, 0, 1, 1, 1, 1, 0], [0, 0, 0, 0, 1, 0, 0, 0]], bool)
    carry = seqjax.WindowedState(tuple(noise(2, 2, 3)), noise(2, 3))
    options = {"mask": mask, "resets": np.eye(2, 8, 5, bool), "start": ((1.0, noise(2, 3)), 2.0)}
    options |= {"context": noise(2), "truncate": 3, "return_states": True}
    operands = Smoothed(), carry, noise(2, 8, 3) * mask[..., None]
    assert_close(*(with_gradient(*operands, name, **options) for name in ("parallel", "scan")))


class StartsAtOne(Given):
    def initial_carry(self, x):
        return super().initial_carry(x) + 1


@pytest.mark.parametrize(
    ("cell", "options", "reason"),
    [
        (Given(), {"truncate": 2}, "takes no return_states or truncate"),
        (Given(), {"return_states": True}, "takes no return_states or truncate"),
        (Given(), {"resets": np.eye(2, 3, dtype=bool), "start": 1.0}, "from zeros only"),
        (StartsAtOne(), {"resets": np.eye(2, 3, dtype=bool)}, "from zeros only"),
    ],
)
def test_what_chunks_cannot_do_runs_step_by_step(cell, options, reason, monkeypatch):
    monkeypatch.setattr(engine, "default_platform", lambda: "tpu")
    xs, options = coefficients(3, 1, ""), options | {"batch_ndim": 1}
    assert not seqjax.explain(cell, None, xs, **options).startswith("parallel")
    with pytest.raises(ValueError, match=reason):
        seqjax.scan(cell, None, xs, implementation="parallel", **options)


def test_a_step_of_ones_own_behind_a_window_is_not_run_in_parallel():
    class Squashed(seqjax.LinearCell):
        def __call__(self, h, window):
            return jnp.tanh(h + window[0]), h

    @dataclasses.dataclass
    class Behind(seqjax.Windowed, Squashed):
        window_size = 1

    with pytest.raises(ValueError, match="keeps the inherited `__call__`"):
        seqjax.scan(Behind(), ((), 0.0), jnp.ones(3), implementation="parallel")


def test_coefficients_that_do_not_fit():
    xs = coefficients(3, 1, "")
    for wrong in xs._replace(log_decay=xs.log_decay[..., 0]), xs._replace(a=xs.key):
        with pytest.raises(ValueError, match="must end in one axis of keys"):
            seqjax.scan(Given(), None, wrong, batch_ndim=1)
