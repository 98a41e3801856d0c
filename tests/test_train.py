"""`fit`, against a plain optax loop."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from small_runs import Noisy, batches, learned, loss_fn, train

from seqjax.train import NonFiniteError, fit


def test_fit_equals_a_plain_loop_with_clipping():
    model, reference = Noisy(), Noisy()
    history = train(model, epochs=2, clip_norm=0.5)

    clipped = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.5))
    optimizer = nnx.Optimizer(reference, clipped, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(loss_fn)(model, x)
        optimizer.update(model, grads)
        return loss

    losses = [np.mean([step(reference, optimizer, x) for x in batches(epoch)]) for epoch in range(2)]
    np.testing.assert_allclose(history.loss, losses, rtol=1e-4)
    chex.assert_trees_all_close(learned(model), learned(reference), atol=1e-4)
    assert model.dropout.deterministic


def test_one_trace_for_each_shape():
    traced = []

    def counting(model, x):
        traced.append(len(x))
        return loss_fn(model, x)

    fit(Noisy(), counting, [np.ones((n, 3)) for n in (2, 4, 2, 4)], epochs=3, progress=False)
    assert traced == [2, 4]


@pytest.mark.parametrize("sign", [1, -1])
def test_early_stopping_keeps_the_best_epoch(sign):
    model, seen, best = Noisy(), [], []

    def validate(model):
        assert model.dropout.deterministic
        seen.append(learned(model))
        return sign * [1, 0, 3, 3, 2, 9][len(seen) - 1]

    history = train(
        model,
        epochs=9,
        validate=validate,
        maximize=sign > 0,
        patience=2,
        on_best=lambda _: best.append(len(seen)),
    )
    assert (len(history.loss), history.best_epoch, best) == (5, 2, [1, 3])
    chex.assert_trees_all_equal(learned(model), seen[2])


@pytest.mark.parametrize("optimizer", [optax.adam(optax.linear_schedule(0.1, 0, 48)), optax.sgd(0.1)])
def test_an_interrupted_run_resumes_exactly(tmp_path, optimizer):
    def interrupted(epoch):
        yield from batches(epoch)[: 5 if epoch == 2 else None]
        if epoch == 2:
            raise KeyboardInterrupt

    options = {"epochs": 4, "optimizer": optimizer, "validate": lambda model: loss_fn(model, batches(9)[0])}
    whole, stopped, resumed, finished = Noisy(), Noisy(), Noisy(), Noisy()
    expected = train(whole, **options)
    with pytest.raises(KeyboardInterrupt):
        train(stopped, interrupted, directory=tmp_path, **options)
    assert options["validate"](stopped) == min(expected.validation[:2])

    for model, data in ((resumed, lambda epoch: batches(epoch) if epoch >= 2 else []), (finished, [])):
        assert train(model, data, directory=tmp_path, resume=True, **options) == expected
        chex.assert_trees_all_equal(learned(model), learned(whole))


def test_a_checkpoint_is_neither_overwritten_nor_misread(tmp_path):
    train(Noisy(), directory=tmp_path)
    with pytest.raises(FileExistsError, match="resume=True"):
        train(Noisy(), directory=tmp_path)
    with pytest.raises(ValueError, match="another model"):
        train(Noisy(features=5), directory=tmp_path, resume=True)
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:10])
    with pytest.raises(ValueError, match="damaged"):
        train(Noisy(), directory=tmp_path, resume=True)


def test_a_non_finite_loss_names_the_step_and_keeps_the_state_before_it():
    data = [batches(0), batches(1)]
    model, reference = Noisy(), Noisy()
    train(reference, data[0] + data[1][:2])
    data[1][2][0, 0] = np.nan
    with pytest.raises(NonFiniteError, match=r"step 15 \(epoch 2\)"):
        train(model, data.__getitem__, epochs=2)
    chex.assert_trees_all_equal(learned(model), learned(reference))


@pytest.mark.parametrize(
    "options",
    [
        {"loss_fn": lambda model, x: jnp.sqrt(model.linear.bias[...]).sum()},  # 0, with an infinite slope
        {"loss_fn": loss_fn, "optimizer": optax.sgd(np.inf)},
        {"loss_fn": loss_fn, "validate": lambda model: np.nan},
    ],
    ids=["gradient", "update", "validation"],
)
def test_other_non_finite_values_stop_the_run(options):
    model = Noisy()
    with pytest.raises(NonFiniteError):
        fit(model, batches=batches, progress=False, **options)
    chex.assert_trees_all_equal(learned(model), learned(Noisy()))


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_shows_its_title_as_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    train(Noisy(), epochs=2, validate=lambda model: 0.5, progress="[red]x")
    captured = capsys.readouterr()
    assert "[red]x: epoch 2/2, loss" in captured.err
    assert not captured.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": iter(batches(0)), "epochs": 2}, "one epoch uses up"),
        ({"data": batches(0)[0]}, r"Pass \[batch\]"),
        ({"data": []}, "at least one batch"),
        ({"epochs": 0}, "epochs must be positive"),
        ({"patience": 2}, "Pass validate"),
        ({"resume": True}, "directory=None"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(Noisy(), **options)
