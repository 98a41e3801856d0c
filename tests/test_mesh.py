"""`fit` on several devices and in several processes gives what it gives on one device."""

import contextlib
import functools
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from mesh_runs import batches, loss_fn, mesh_of, task, train
from support import assert_close

import seqjax
from seqjax.__main__ import main
from seqjax.tasks.options import RunOptions
from seqjax.train import parallel

pytestmark = pytest.mark.usefixtures("on_cpu")
TESTS = pathlib.Path(__file__).parent


@functools.cache
def on_one_device(rows=16):
    return train(lambda epoch: batches(epoch, slice(rows)))


def assert_same_run(got, want):
    assert_close(*([np.array(run[name]) for name in ("loss", "weights")] for run in (got, want)))


@pytest.fixture
def programs(monkeypatch):
    """The text of the first step that each `fit` compiles for a mesh."""
    texts, jit = [], jax.jit

    def recording(fun, **options):
        if "out_shardings" not in options:
            return jit(fun, **options)
        compiled = []

        def run(*args):
            if not compiled:
                compiled.append(jit(fun, **options).lower(*args).compile())
                texts.append(compiled[0].as_text())
            return compiled[0](*args)

        return run

    monkeypatch.setattr(parallel.jax, "jit", recording)
    return texts


@pytest.mark.parametrize("rows", [16, 14])
def test_eight_devices_keep_the_kernel_and_the_result(rows, programs):
    got = train(lambda epoch: batches(epoch, slice(rows)), mesh=mesh_of(8))
    assert_same_run(got, on_one_device(rows))
    (text,) = programs
    assert text.count('custom_call_target="seqjax_') == 2 and "all-reduce" in text
    assert any("f32[2,5,4]" in line for line in text.splitlines() if "seqjax_" in line)  # two rows each
    assert rows == 14 or ("all-gather" not in text and "[16," not in text)


def test_a_carry_and_leaves_that_are_not_rows():
    def loss(model, batch, carry):
        value, carry = loss_fn(model, batch | {"xs": batch["xs"][batch["order"]] + batch["table"][-1]}, carry)
        return value + jax.random.uniform(batch["key"]), carry

    extras = {
        "order": np.arange(16)[::-1],
        "table": np.linspace(0, 1, 24).reshape(8, 3),
        "key": jax.random.key(1),
    }
    options = {"loss": loss, "carry": True, "weight_noise": 0.1, "average": 0.9, "epochs": 1}
    data = [batch | extras for batch in batches(0)]
    mesh = jax.make_mesh(
        (2, 4), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2, devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        got = train(data, mesh=mesh, **options)
    assert_same_run(got, train(data, **options))


@contextlib.contextmanager
def two_processes(folder):
    """Starts `mesh_runs.py` twice, and leaves neither running."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(pathlib.Path(seqjax.__file__).parents[1])}
    options = {
        "cwd": folder,
        "env": environment,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "text": True,
    }
    command = [sys.executable, TESTS / "mesh_runs.py", "--processes", "2", "--coordinator", coordinator]
    processes = [subprocess.Popen([*command, "--process", number], **options) for number in "01"]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait(10)


@pytest.mark.long
def test_two_processes_agree_or_fail_together_and_a_killed_run_resumes(tmp_path):
    with two_processes(tmp_path) as (first, second):
        unseen = second.communicate(timeout=300)[1]
        seen = first.communicate(timeout=60)[1]
    assert (first.returncode, second.returncode) == (1, -signal.SIGKILL), seen[-2000:] + unseen[-2000:]
    assert "epoch 3/4" in seen and "epoch" not in unseen and "Traceback" not in seen
    assert "Another process has ended" in seen.splitlines()[-1]
    results, others = (json.loads((tmp_path / f"{number}.json").read_text()) for number in "01")

    assert results["shares"] == others["shares"]
    scores = [2, 1, 5]
    assert results["shares"]["validation"] == scores
    assert_same_run(results["shares"], train(validate=lambda _: scores.pop(0)))
    assert_same_run(results["odd shares"], on_one_device(14))
    assert (results["best"], others["best"]) == (2, 0)
    assert sorted(path.name for path in tmp_path.glob("*/")) == ["runs", "shares-0"]
    for name, message in {
        "fewer batches": "at batch 3 process 0 has ['lengths']",
        "other shapes": "float32[6,5,3]",
        "no common rows": "whole_batches=True",
        "other batches": "must have the same batches",
        "other options": "the same use of validate",
        "unreadable": "No such file",
        "occupied": "already holds a checkpoint",
    }.items():
        assert message in results[name] and message in others[name]
    assert results["unreadable"].startswith("HostError: Process 1")

    later_epochs = lambda epoch: batches(epoch) if epoch else []  # noqa: E731
    (killed,) = tmp_path.glob("runs/*")
    resumed = task(RunOptions(out=killed, resume=True, mesh=8), later_epochs)
    assert_same_run(resumed, on_one_device())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mesh", "99"], "--mesh must be from 1 to the"),
        (["--processes", "2"], "Give all of --processes N"),
        (["--processes", "2", "--process", "2", "--coordinator", "127.0.0.1:1"], "got 127.0.0.1:1, 2 and 2"),
    ],
)
def test_wrong_options_get_one_line_and_write_nothing(arguments, message, tmp_path, capsys):
    assert main(["cloze", "--out", str(tmp_path / "run"), *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "run").exists()
