"""`fit` with optimisers that wrap others, skip steps or need more than a gradient."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_runs import Holder, Noisy, batches, learned, train

from seqjax.train import NonFiniteError, fit

SGD = optax.sgd(1.0)
XS = np.linspace(-10, 10, 8, dtype=np.float32)


def weight_after(gradients, optimizer, **options):
    model = Holder(w=jnp.zeros(np.shape(gradients[0])))
    loss_fn = lambda model, gradient: (model.w[...] * gradient).sum()  # noqa: E731
    fit(model, loss_fn, list(np.float32(gradients)), optimizer=optimizer, progress=False, **options)
    return model.w[...].tolist()


def line_error(model, xs):
    return ((model.w[...] * xs - 3 * xs) ** 2).mean()


ACCUMULATING = {
    "itself": optax.MultiSteps(SGD, 2),
    "transformation": optax.MultiSteps(SGD, 2).gradient_transformation(),
    "chained": optax.chain(optax.zero_nans(), optax.MultiSteps(SGD, 2)),
    "guarded": optax.apply_if_finite(optax.MultiSteps(SGD, 2), 3),
    "injected": optax.inject_hyperparams(lambda rate: optax.MultiSteps(optax.sgd(rate), 2))(1.0),
}


@pytest.mark.parametrize("name", ACCUMULATING)
def test_clipping_comes_after_accumulation(name):
    assert weight_after([5, -1, 9, -8, 70], ACCUMULATING[name]) == pytest.approx(-1 - 0.5)


@pytest.mark.parametrize(("mean", "expected"), [(True, [-0.4, -0.3]), (False, [-0.8, -0.6])])
def test_a_mean_and_a_sum_are_each_clipped_as_one_batch(mean, expected):
    optimizer = optax.MultiSteps(SGD, lambda step: 3, use_grad_mean=mean)
    assert weight_after([[9, 0], [-8, 2], [0.2, -1.1]], optimizer) == pytest.approx(expected, rel=1e-5)


def test_accumulation_that_would_go_wrong_is_refused():
    in_part = optax.partition(
        {"a": optax.MultiSteps(SGD, 2), "b": SGD}, lambda params: jax.tree.map(lambda _: "b", params)
    )
    with pytest.raises(ValueError, match="Wrap the whole optimiser"):
        weight_after([1], in_part)


def test_complex_gradients_are_never_gathered_as_real_ones():
    def run(**options):
        optimizer = optax.MultiSteps(SGD, 2, **options)
        fit(model, lambda model, g: (model.w[...] * g).imag, [5.0, -1.0], optimizer=optimizer, progress=False)

    model = Holder(w=jnp.complex64(0))
    try:
        run()
    except ValueError as error:  # which type optax gathers in by default depends on its version
        assert "accumulator_dtype" in str(error)
        run(accumulator_dtype=jnp.complex64)
    assert model.w[...] == pytest.approx(-1j)


@pytest.mark.parametrize("size", [2e20, 8e37])
def test_a_huge_gradient_is_clipped(size):
    assert weight_after([[0.6 * size, 0.8 * size, 1]], SGD) == pytest.approx([-0.6, -0.8, 0], abs=1e-6)


def test_an_unclipped_huge_gradient_takes_a_step_or_is_an_error():
    assert weight_after([2e20], SGD, clip_norm=None) == pytest.approx(-2e20)
    with pytest.raises(NonFiniteError):  # its square would stop Adam for good
        weight_after([2e21], optax.adam(0.1), clip_norm=None)


NEEDY = {
    "lbfgs": (optax.lbfgs(), 20),
    "backtracking": (optax.chain(SGD, optax.scale_by_backtracking_linesearch(30)), 200),
    "polyak": (optax.chain(optax.zero_nans(), optax.polyak_sgd()), 60),
    "momo": (optax.contrib.momo(), 600),
    "sophia": (optax.contrib.sophia(optax.linear_schedule(0.1, 0, 200), b1=0.5, weight_decay=0), 200),
    "sam": (optax.contrib.sam(optax.sgd(0.01), optax.sgd(1e-3), opaque_mode=True), 400),
    "plateau": (optax.chain(optax.sgd(0.01), optax.contrib.reduce_on_plateau()), 400),
    "only value": (
        optax.GradientTransformationExtraArgs(
            SGD.init, lambda grads, state, params, *, value: (optax.tree.scale(-0.01, grads), state)
        ),
        400,
    ),
}


@pytest.mark.parametrize("name", NEEDY)
def test_an_optimiser_gets_the_arguments_that_it_needs(tmp_path, name):
    optimizer, steps = NEEDY[name]
    for epochs in (1, 2):
        options = {"epochs": epochs, "directory": tmp_path, "resume": True, "progress": False}
        fit(model := Holder(w=-0.3), line_error, [XS] * (steps // 2), optimizer=optimizer, **options)
    assert model.w[...] == pytest.approx(3, abs=1e-3)


def test_lookahead_leaves_its_slow_weights():
    assert weight_after([1] * 5, optax.lookahead(SGD, sync_period=2, slow_step_size=0.5)) == -2


def test_a_schedule_free_optimiser_leaves_its_averaged_weights():
    optimizer = optax.contrib.schedule_free(SGD, learning_rate=1.0)
    assert weight_after([1] * 3, optimizer) == pytest.approx(np.mean([-1, -2, -3]))


@pytest.mark.parametrize(
    "guard",
    [
        lambda inner: optax.apply_if_finite(inner, 2),
        lambda inner: optax.MultiSteps(inner, 2, should_skip_update_fn=optax.skip_not_finite),
    ],
    ids=["apply_if_finite", "skip_not_finite"],
)
def test_a_skipped_batch_leaves_no_trace(guard):
    model, reference, data = Noisy(), Noisy(), batches(0)
    history = train(model, [*data[:3], data[3] * np.nan, *data[3:]], optimizer=guard(optax.adam(0.1)))
    assert history == train(reference, data, optimizer=guard(optax.adam(0.1)))
    chex.assert_trees_all_equal(learned(model), learned(reference))


def test_a_skipped_batch_does_not_spoil_the_carry():
    def loss_fn(model, x, total):
        total = x if total is None else total + x
        return model.w[...] * total, total

    options = {
        "optimizer": optax.apply_if_finite(SGD, 1),
        "carry": True,
        "clip_norm": None,
        "progress": False,
    }
    fit(model := Holder(w=0.0), loss_fn, [1.0, np.nan, 2.0, 2.0], **options)
    assert model.w[...] == -(1 + 2 + 4)


def test_an_infinite_loss_with_a_finite_gradient_is_skipped_until_the_optimiser_gives_up():
    model, data = Holder(w=0.0), [0.0, np.inf, 0.0, np.inf, np.inf]
    with pytest.raises(NonFiniteError, match="step 5"):
        fit(model, lambda m, x: m.w[...] + x, data, optimizer=optax.apply_if_finite(SGD, 1), progress=False)
    assert model.w[...] == -2
