"""What the tasks of version 0.1.0 wrote still loads, predicts the same, and resumes.

The fixtures are runs of two epochs on toy data, with layers of 2 to 8 units. That version computed
`predictions.npz` too, by `task_predictions.py`.
"""

import json
import shutil

import numpy as np
import pytest
from support import ROOT
from task_predictions import MODELS, predictions

from seqjax.__main__ import main
from seqjax.tasks.text import training

FIXTURES = ROOT / "tests/fixtures/tasks-v1"


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_predicts_the_same(name, on_cpu):
    with np.load(FIXTURES / "predictions.npz") as expected:
        np.testing.assert_allclose(predictions(FIXTURES, name), expected[name], rtol=1e-4, atol=1e-5)


def test_a_stopped_run_resumes_to_the_same_result(tmp_path, monkeypatch, capsys, on_cpu):
    run = shutil.copytree(FIXTURES / "text-run", tmp_path / "run")
    monkeypatch.setattr(training, "QUICK_SIZES", {"gru": {"embedding_size": 3, "hidden_size": 4}})
    arguments = ["--data", FIXTURES / "text.txt", "--cell", "gru", "--epochs", 2, "--length", 9, "--out", run]
    assert main(["text", *map(str, arguments), "--resume"]) == 0
    assert "epoch 1/2" not in capsys.readouterr().err
    metrics = json.loads((run / "metrics.json").read_text())
    assert (metrics["validation"], metrics["test"]) == pytest.approx((2.723898, 2.761996), abs=1e-4)
