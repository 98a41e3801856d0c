"""A kill, Ctrl-C or a full disk loses no saved work, and the run resumes as if it had never stopped."""

import os
import resource
import signal
import subprocess

import numpy as np
import pytest
from flax import nnx
from support import noise

from seqjax.__main__ import main
from seqjax.tasks import cloze
from seqjax.tasks.runs import Run
from seqjax.train import checkpoints

SCORES = [1, 3, 2, 4]


class Counting(nnx.Module):
    def __init__(self):
        self.weights, self.steps = nnx.Param(noise(64, 64)), nnx.Variable(np.int32(0))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


def loss(model, x):
    model.steps[...] += 1
    return (model.dropout(x @ model.weights[...]) ** 2).mean()


@pytest.fixture
def task(monkeypatch):
    """Runs the command line on a tiny task, which calls `before(epoch)`. Gives the exit status."""

    def start(folder, *arguments, before=lambda epoch: None):
        def batches(epoch):
            before(epoch)
            return [noise(4, 64, seed=epoch)]

        def run(options):
            recipe = {"epochs": len(SCORES), "validate": lambda model: SCORES[int(model.steps[...]) - 1]}
            Run("tiny", options, data=None).fit("model", Counting(), {}, loss, batches, **recipe)

        monkeypatch.setattr(cloze, "run", run)
        return main(["cloze", "--out", str(folder), *arguments])

    return start


def saved(folder):
    with np.load(folder / "model.npz") as arrays:
        return int(arrays["steps"]), arrays["weights"].tobytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_killed_at_any_change_of_its_folder_resumes_exactly(task, tmp_path, monkeypatch):
    """A copy of the folder is what a kill at that moment leaves: nothing gets to tidy up."""
    whole, copies = tmp_path / "whole", {}

    def copying(change):
        def changed(*args, **options):
            change(*args, **options)
            state = tuple(sorted(path.name for path in whole.rglob("*")))
            if state not in copies:
                copies[state] = tmp_path / str(len(copies))
                subprocess.run(["cp", "-R", whole, copies[state]], timeout=30, capture_output=True)

        return changed

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)
    with monkeypatch.context() as patch:
        for name in ("mkdir", "fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        assert task(whole) == 0
    # Some copies were taken in mid-write, with the new checkpoint beside the older one.
    assert any(sum(checkpoints.FILE_NAME in name for name in state) == 2 for state in copies)

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 1e9)
    for state, folder in copies.items():
        assert task(folder, "--resume") == 0, state
        assert saved(folder) == saved(whole), state


def test_ctrl_c_keeps_the_best_model_and_the_last_epoch(task, tmp_path, monkeypatch, capsys):
    def interrupt(epoch):
        latest = checkpoints.Checkpoints(tmp_path / "checkpoints/model").read(resume=True)
        written.append(len(latest.record["history"]["loss"]) if latest else 0)
        if epoch == 3:
            signal.default_int_handler(signal.SIGINT, None)  # a background job would ignore the signal

    written, resumed = [], []
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 1e9)
    assert task(tmp_path, before=interrupt) == 130
    assert "interrupted" in capsys.readouterr().err.splitlines()[-1]
    assert written == [0, 1, 1, 1]  # quick epochs do not wait for the disk
    assert saved(tmp_path)[0] == 2
    assert task(tmp_path, "--resume", before=resumed.append) == 0
    assert resumed == [3] and saved(tmp_path)[0] == 4


@pytest.mark.parametrize(("full_from", "failing"), [(1, "model.npz"), (2, "a checkpoint")])
def test_a_full_disk_or_a_used_folder_gets_one_line_and_destroys_nothing(
    full_from, failing, task, tmp_path, monkeypatch, capfd
):
    def fill_the_disk(epoch):
        if epoch == full_from:
            intact.update(contents(tmp_path))
            capfd.readouterr()
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))

    intact, limits = {}, resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)
    try:
        assert task(tmp_path, before=fill_the_disk) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert task(tmp_path) == 1
    full, used = capfd.readouterr().err.splitlines()
    assert failing in full and "File too large" in full and "add --resume" in used
    assert contents(tmp_path) == intact
    assert task(tmp_path, "--resume") == 0 and saved(tmp_path)[0] == 4
