"""What `fit` keeps when it is stopped, what it resumes from, and what it leaves alone."""

import concurrent.futures
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from small_runs import Holder, Noisy, batches, learned, loss_fn, train

import seqjax
from seqjax.train import NonFiniteError, checkpoints, fit, parallel

TESTS = Path(__file__).parent


def descend(model, data, **options):
    """Each step takes its batch from `w`."""
    options = {"optimizer": optax.sgd(1.0), "clip_norm": None, "progress": False} | options
    return fit(model, lambda model, x: (model.w[...] * x).sum(), data, **options)


def stopping(data, after, error=KeyboardInterrupt, in_epoch=0):
    def stopped(epoch):
        yield from itertools.islice(data(epoch), after if epoch == in_epoch else None)
        if epoch == in_epoch:
            raise error

    return stopped


def ones(count):
    return lambda epoch: [1.0] * count


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("resume", [False, True])
def test_nothing_else_in_the_directory_is_touched(tmp_path, resume):
    for name in ("1/a", "2/arrays/a", "2024/_CHECKPOINT_METADATA", "7", "x.orbax-checkpoint-tmp/a", "a.npz"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "3").mkdir()
    before = contents(tmp_path)
    descend(model := Holder(w=0.0), ones(2), epochs=3, directory=tmp_path, resume=resume)
    assert model.w[...] == -6
    assert before.items() < contents(tmp_path).items()


def test_a_flipped_bit_in_an_array_is_damage(tmp_path):
    weights = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    descend(Holder(w=jnp.asarray(weights)), [0.0], directory=tmp_path)
    largest = max(tmp_path.rglob("*"), key=lambda path: path.stat().st_size * path.is_file())
    content = bytearray(largest.read_bytes())
    content[len(content) // 4] ^= 1
    largest.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        descend(Holder(w=jnp.zeros(5000)), [0.0], directory=tmp_path, resume=True)
    assert largest.read_bytes() == content


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    descend(Holder(w=0.0), ones(2), directory=tmp_path)
    (path,), store = tmp_path.iterdir(), checkpoints.Checkpoints(tmp_path)
    content, (record, arrays), refused = path.read_bytes(), store.read(resume=True), 0
    for position, byte in enumerate(content):
        flipped = content[:position] + bytes([byte ^ 1 << position % 8]) + content[position + 1 :]
        for damaged in (flipped, content[:position]):
            path.write_bytes(damaged)
            try:
                read = store.read(resume=True)
            except ValueError as error:
                assert "damaged" in str(error)
                refused += 1
            else:
                assert read == (record, arrays)
    assert refused > len(content)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("validate", [None, lambda model: 0.0], ids=["plain", "validated"])
def test_the_steps_of_an_unfinished_first_epoch_are_kept(tmp_path, error, validate):
    with pytest.raises(error):
        descend(
            model := Holder(w=0.0), stopping(ones(600), 500, error), validate=validate, directory=tmp_path
        )
    assert model.w[...] == -500
    descend(model := Holder(w=0.0), [0.0] * 500 + [1.0] * 100, directory=tmp_path, resume=True)
    assert model.w[...] == -600


def test_without_validation_a_later_epochs_steps_are_kept_too():
    with pytest.raises(KeyboardInterrupt):
        descend(model := Holder(w=0.0), stopping(ones(10), 3, in_epoch=1), epochs=2)
    assert model.w[...] == -13


@pytest.mark.parametrize("devices", [1, 2])
def test_a_run_with_a_carry_resumes_within_an_epoch(tmp_path, devices):
    def carrying(model, x, carry):
        before = 0 if carry is None else carry["last"] * carry["count"]
        count = jnp.ones((), jnp.bfloat16) + (0 if carry is None else carry["count"])
        return loss_fn(model, x + 0.1 * before), {"last": x, "count": count}

    def run(data, **more):
        mesh = None if devices == 1 else jax.sharding.Mesh(jax.devices("cpu")[:devices], ("rows",))
        options = {"epochs": 2, "carry": True, "weight_noise": 0.1, "average": 0.9, "progress": False}
        history = fit(model := Noisy(), carrying, data, mesh=mesh, **options, **more)
        return history.loss, learned(model)

    with pytest.raises(KeyboardInterrupt):
        run(stopping(batches, 5, in_epoch=1), directory=tmp_path)
    resumed = run(
        lambda epoch: [0 * x for x in batches(1)[:5]] + batches(1)[5:], directory=tmp_path, resume=True
    )
    chex.assert_trees_all_close(resumed, run(batches), rtol=0, atol=0 if devices == 1 else 1e-5)


@pytest.mark.parametrize("hook", ["validate", "on_best"])
def test_an_error_after_an_epoch_loses_neither_the_steps_nor_the_call(tmp_path, hook):
    with pytest.raises(ZeroDivisionError):
        descend(model := Holder(w=0.0), ones(3), directory=tmp_path, **{hook: lambda model: 1 / 0})
    assert model.w[...] == -3
    seen = []
    mended = {hook: lambda model: seen.append(model.w[...]) or 0}
    history = descend(Holder(w=0.0), [0.0] * 3, directory=tmp_path, resume=True, **mended)
    assert (seen, history.loss) == ([-3], [-1])


def test_a_first_epoch_outlives_faulty_validation_data(tmp_path):
    with pytest.raises(NonFiniteError):
        descend(Holder(w=0.0), ones(3), directory=tmp_path, validate=lambda model: np.nan)
    descend(model := Holder(w=0.0), [0.0] * 3, directory=tmp_path, resume=True, validate=lambda model: 0)
    assert model.w[...] == -3


def test_ctrl_c_as_a_step_returns_keeps_that_step(tmp_path, monkeypatch):
    compile_step, calls = parallel.OneDevice.compile, itertools.count(1)

    def compile_interrupted(self, step):
        compiled = compile_step(self, step)

        def interrupted(*args):
            results = compiled(*args)
            if next(calls) == 20:
                signal.raise_signal(signal.SIGINT)
            return results

        return interrupted

    monkeypatch.setattr(parallel.OneDevice, "compile", compile_interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            descend(model := Holder(w=0.0), ones(30), directory=tmp_path)
    finally:
        assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert model.w[...] == -20
    descend(model, [0.0] * 20 + [1.0] * 10, directory=tmp_path, resume=True)
    assert model.w[...] == -30


TERMINATED = """
import signal, sys, optax, seqjax
from small_runs import Holder

def batches(epoch):
    yield from [1.0] * 20
    signal.raise_signal(signal.SIGTERM)

loss = lambda model, x: model.w[...] * x
seqjax.fit(Holder(w=0.0), loss, batches, optimizer=optax.sgd(1.0), directory=sys.argv[1])
"""


def test_sigterm_writes_a_checkpoint_and_still_ends_the_process(tmp_path):
    paths = os.pathsep.join(map(str, [TESTS, Path(seqjax.__file__).parents[1]]))
    environment = os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"}
    ended = subprocess.run([sys.executable, "-c", TERMINATED, tmp_path], env=environment, timeout=300)
    assert ended.returncode == -signal.SIGTERM
    descend(model := Holder(w=0.0), [0.0] * 20 + [1.0], directory=tmp_path, resume=True)
    assert model.w[...] == -21


def test_a_long_epoch_has_checkpoints_within_it(tmp_path, monkeypatch):
    def copied_halfway(epoch):
        yield from [1.0] * 3
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        yield 1.0

    monkeypatch.setattr(checkpoints, "SECONDS_WITHIN_EPOCH", 0)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_WRITES", 0)
    descend(Holder(w=0.0), copied_halfway, directory=tmp_path / "run")
    descend(model := Holder(w=0.0), [0.0] * 3 + [1.0], directory=tmp_path / "killed", resume=True)
    assert model.w[...] == -4


def test_a_step_that_fails_on_the_device_leaves_the_last_epoch(tmp_path):
    def refuse(x):
        if x == 2:
            raise RuntimeError("the device failed")
        return x

    def failing(model, x):
        return model.w[...] * jax.pure_callback(refuse, x, x)

    options = {"optimizer": optax.sgd(1.0), "epochs": 2, "directory": tmp_path, "progress": False}
    with pytest.raises((RuntimeError, ValueError), match="the device failed"):
        fit(model := Holder(w=0.0), failing, lambda epoch: np.float32([1, 1 + epoch]).tolist(), **options)
    assert model.w[...] == -2
    descend(model, ones(2), resume=True, **options)
    assert model.w[...] == -4


@pytest.mark.parametrize(("error", "seen"), [(LookupError, LookupError), (KeyboardInterrupt, OSError)])
def test_a_last_write_that_fails_is_reported_and_hides_no_error(tmp_path, error, seen):
    def blocked(epoch):
        yield 1.0
        (tmp_path / checkpoints.FILE_NAME).mkdir()
        raise error

    with pytest.raises(seen, match="Cannot write a checkpoint"):
        descend(model := Holder(w=0.0), blocked, directory=tmp_path)
    assert model.w[...] == -1


def test_fit_runs_outside_the_main_thread(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(descend, Holder(w=1.0), [1.0], directory=tmp_path).result().loss == [1]


def test_a_reader_may_refill_its_array():
    room = np.zeros(2**16 + 16, np.float32)
    aligned = room[-room.ctypes.data % 64 // 4 :][: 2**16]  # which JAX reads in place

    def refilled(epoch):
        for value in range(100):
            aligned[:] = value
            yield aligned

    descend(model := Holder(w=jnp.zeros(2**16)), refilled)
    np.testing.assert_array_equal(model.w[...], -sum(range(100)))


@pytest.mark.parametrize(("dtype", "score"), [("float32", 1.8630755), ("bfloat16", 0.8000761)])
def test_a_checkpoint_of_version_1_resumes(tmp_path, dtype, score):
    """Commit 53e4b32 wrote each fixture, by this call with two epochs."""

    def run(epochs, **options):
        history = train(model := Noisy(dtype=dtype), epochs=epochs, average=0.5, validate=validate, **options)
        return history, model

    def validate(model):
        return loss_fn(model, batches(9)[0])

    shutil.copytree(TESTS / "fixtures" / f"checkpoint-v1-{dtype}", tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError):
        run(2, directory=tmp_path)
    history, model = run(2, directory=tmp_path, resume=True)
    assert [history.validation[1], validate(model)] == pytest.approx([score, score], rel=1e-4)
    history, model = run(3, directory=tmp_path, resume=True)
    assert history.loss[2] == pytest.approx(run(3)[0].loss[2], rel=1e-4 if dtype == "float32" else 0.05)
    assert model.linear.kernel.dtype == dtype
    assert before.items() < contents(tmp_path).items()


def test_a_cut_checkpoint_of_version_1_is_damage(tmp_path):
    shutil.copytree(TESTS / "fixtures" / "checkpoint-v1-float32", tmp_path, dirs_exist_ok=True)
    (tmp_path / "2" / "arrays" / "manifest.ocdbt").write_bytes(b"\x0c")
    with pytest.raises(ValueError, match="damaged"):
        train(Noisy(), average=0.5, directory=tmp_path, resume=True)


def test_a_frozen_part_stays_so_when_the_same_model_resumes(tmp_path):
    model = Noisy()
    model.norm.eval()
    with pytest.raises(KeyboardInterrupt):
        train(model, stopping(batches, 5), directory=tmp_path)
    train(model, directory=tmp_path, resume=True)
    assert not nnx.state(model)["norm"]["mean"][...].any()
