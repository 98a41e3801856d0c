"""`fit`'s metrics, loggers, budgets in steps and loaders, on a model whose every figure is known."""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_runs import Holder

from seqjax.train import Steps, fit

PLAIN = {"optimizer": optax.sgd(1.0), "clip_norm": None, "progress": False}


def adding(model, x):
    """A step adds the batch to the weight."""
    return -model.w[...] * x, {"x": x, "weight": model.w[...]}


def test_metrics_are_recorded_shown_and_logged(capsys):
    def validate(model):
        return -model.w[...], {"weight": model.w[...]} | ({"late": 7} if model.w[...] > 4 else {})

    log, options = [], {"epochs": 2, "validate": validate}
    options["progress"] = ["sum", lambda *arguments: log.append(arguments)]
    history = fit(Holder(w=0.0), adding, [1.0, 3.0], **PLAIN | options)
    assert history.metrics == {"x": [2, 2], "weight": [0.5, 4.5]}
    np.testing.assert_equal(history.validation_metrics, {"weight": [4, 8], "late": [np.nan, 7]})
    assert [step for step, _ in log] == [1, 2, 2, 3, 4, 4]
    assert log[1][1] == {"train/loss": -3, "train/x": 3, "train/weight": 1}
    means = {"epoch/loss": -1.5, "epoch/x": 2, "epoch/weight": 0.5}
    assert log[2][1] == {"epoch": 1, **means, "validation/score": -4, "validation/weight": 4}
    shown = "sum: epoch 1/2, loss -1.5000 (weight 0.5000, x 2.0000), validation -4.0000 (weight 4.0000)"
    assert shown in capsys.readouterr().err


def test_a_budget_reads_just_its_steps_from_an_endless_stream():
    model, stream = Holder(w=0.0), itertools.count(1.0)
    history = fit(model, adding, stream, epochs=Steps(7, per_epoch=3), **PLAIN)
    assert (history.metrics["x"], model.w[...], next(stream)) == ([2, 5, 7], 28, 8)
    with pytest.raises(ValueError, match="must last 7 steps, but ended after 2"):
        fit(model, adding, iter([1.0, 2.0]), epochs=Steps(7), **PLAIN)


def counting(model, x, carry):
    carry = jnp.float32(1) if carry is None else carry + 1
    loss, metrics = adding(model, x * carry)
    return (loss, metrics), carry


def numbered_passes(number):
    return [10.0**number] * 8


@pytest.mark.parametrize("stop", [None, "a step", "an epoch", "a smaller budget"])
def test_a_budget_spans_passes_with_a_carry_for_each_and_resumes_exactly(tmp_path, stop):
    def logger(step, metrics):
        if (stop, step, "epoch" in metrics) in [("a step", 11, False), ("an epoch", 12, True)]:
            raise KeyboardInterrupt

    options = PLAIN | {"carry": True, "directory": tmp_path, "resume": True}
    if stop == "a smaller budget":
        fit(Holder(w=0.0), counting, numbered_passes, epochs=Steps(12, 12), **options)
    elif stop:
        with pytest.raises(KeyboardInterrupt):
            fit(
                Holder(w=0.0),
                counting,
                numbered_passes,
                epochs=Steps(20, 12),
                **options | {"progress": logger},
            )
    history = fit(model := Holder(w=0.0), counting, numbered_passes, epochs=Steps(20, 12), **options)
    added = np.outer([1, 10, 100], np.arange(1, 9)).ravel()[:20]
    assert model.w[...] == added.sum()
    assert history.metrics["x"] == [added[:12].mean(), added[12:].mean()]


def summing(model, batch):
    return -model.w[...] * batch["x"].sum()


def test_a_loader_of_pytorch(torch):
    def collate(rows):
        return collections.UserDict(x=torch.tensor(rows))

    loader = torch.utils.data.DataLoader([1.0, 2.0, 3.0, 4.0], batch_size=2, shuffle=True, collate_fn=collate)
    fit(model := Holder(w=0.0), summing, loader, epochs=3, **PLAIN)
    assert model.w[...] == 30


def test_a_data_set_of_grain():
    grain = pytest.importorskip("grain")
    endless = grain.MapDataset.source([{"x": 1.0}, {"x": 2.0}]).shuffle(seed=0).repeat().batch(2)
    fit(model := Holder(w=0.0), summing, endless.to_iter_dataset(), epochs=Steps(5), **PLAIN)
    assert model.w[...] == 15


def test_mistakes_are_named():
    def run(loss=adding, **options):
        fit(Holder(w=0.0), loss, [1.0], **PLAIN | options)

    for message, mistake in {
        r"loss_fn must give the loss, or `\(loss, \{name": lambda: run(lambda model, x: (x, x)),
        r"'errors' .* shape \(2,\)": lambda: run(lambda model, x: (x, {"errors": jnp.ones(2)})),
        "validate must give the score.* got a dict": lambda: run(validate=lambda model: {"f1": 1}),
        "positive integers": lambda: Steps(10, per_epoch=0.5),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
