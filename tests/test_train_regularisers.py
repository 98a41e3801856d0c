"""`fit` with a carried state, weight noise and averaging, against values worked out by hand."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import seqjax
from seqjax.train import fit


class Weights(nnx.Module):
    def __init__(self, shape=()):
        self.w, self.b = nnx.Param(jnp.ones(shape)), nnx.Param(jnp.ones(3))


def train(model, loss_fn, batches, rate, **options):
    return fit(model, loss_fn, batches, optimizer=optax.sgd(rate), clip_norm=None, progress=False, **options)


def test_the_carry_passes_between_batches_without_a_gradient_and_restarts_each_epoch():
    def loss_fn(model, x, total):
        w = model.w[...]
        total, _ = seqjax.scan(lambda h, x: (h + w * x, h), 0.0 if total is None else total, x, batch_ndim=0)
        return total, total

    model, windows = Weights(), [np.float32([1, 2]), np.float32([3, 4])]
    assert train(model, loss_fn, windows, 0.0, carry=True, epochs=2).loss == [(3 + 10) / 2] * 2
    train(model, loss_fn, windows, 0.01, carry=True)
    assert model.w[...] == pytest.approx(1 - 0.01 * (3 + 7))


def test_weight_noise_moves_the_gradient_of_matrices_and_is_new_at_each_step():
    def loss_fn(model, _):
        return (model.w[...] ** 2).sum() / 2 + (model.b[...] ** 2).sum() / 2

    results = []
    for steps, seed in [(1, 0), (2, 0), (1, 1)]:  # at rate 1, a step leaves minus its own noise
        train(model := Weights((100, 100)), loss_fn, [0] * steps, 1.0, weight_noise=0.5, seed=seed)
        assert model.w[...].std() == pytest.approx(0.5, rel=0.03)
        assert not model.b[...].any()
        results.append(model.w[...].ravel())
    np.testing.assert_allclose(np.corrcoef(results), np.eye(3), atol=0.05)


def test_the_average_is_validated_kept_and_resumed(tmp_path):
    average = 0.0
    for step in range(40):
        average += max(0.25, 9 / (9 + step)) * (-step - average)

    options = {"average": 0.75, "validate": lambda m: m.w[...], "directory": tmp_path, "resume": True}
    for epochs in (1, 2):
        history = train(model := Weights(), lambda m, _: m.w[...], [0] * 20, 1.0, epochs=epochs, **options)
    assert history.validation[-1] == model.w[...] == pytest.approx(average)


@pytest.mark.parametrize("option", [{"weight_noise": -1}, {"average": 1}])
def test_bad_settings_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        train(Weights(), lambda m, _: m.w[...], [0], 1.0, **option)
