"""`seqjax waveform`."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.signal import lfilter

from seqjax.__main__ import main
from seqjax.data import LeftOutWarning, read_audio, write_audio
from seqjax.tasks.waveform.model import Synthesizer, autoregression, cut
from seqjax.tasks.waveform.splits import own_splits
from seqjax.tasks.waveform.task import HIDDEN_SIZES
from seqjax.train import load_model


def resonance(count, seed=0):
    """An autoregression whose errors have a standard deviation of 0.01."""
    return lfilter([1], [1, -1.6, 0.9], np.random.default_rng(seed).normal(0, 0.01, count)).astype(np.float32)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on one file, half of it digital silence, and one that is too short to use."""
    folder = tmp_path_factory.mktemp("waveform")
    write_audio(folder / "data" / "a.wav", resonance(30_000) * (np.arange(30_000) % 3_000 < 1_500), 8_000)
    write_audio(folder / "data" / "click.wav", [0.5], 8_000)
    arguments = ["--data", folder / "data", "--out", folder / "run", "--epochs", 1, "--cell", "gru"]
    assert main(["waveform", *map(str, arguments), "--seconds", "0.1"]) == 0
    return folder / "run"


def test_it_beats_a_model_of_constant_variance(run):
    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    assert metrics["chosen"] == "gru"
    assert -60 < metrics["test"] == metrics["gru"]["test"] < metrics["autoregression"]["test"] - 10


def test_a_saved_model_samples_again(run, tmp_path):
    for seed in "01":
        arguments = ["--model", str(run), "--out", str(tmp_path / seed), "--seed", seed, "--seconds", "0.1"]
        assert main(["waveform", *arguments]) == 0
    first, same, other = (
        read_audio(folder / "sample.wav") for folder in (run, tmp_path / "0", tmp_path / "1")
    )
    assert (first.samples.shape, first.rate) == ((800,), 8_000)
    np.testing.assert_array_equal(first.samples, same.samples)
    assert (first.samples != other.samples).any()


def test_only_the_training_part_sets_the_scale(run):
    training = read_audio(run.parent / "data" / "a.wav").samples[:24_000]
    assert load_model(run / "gru.npz", Synthesizer).scale == pytest.approx(training.std(), rel=1e-4)


def test_the_score_weighs_every_step_alike(run):
    model, sounds = load_model(run / "model.npz", Synthesizer), [resonance(35_020), np.zeros(50, np.float32)]
    whole, long, short = (
        model.score(cut(s, model.mean, model.scale)) for s in (sounds, sounds[:1], sounds[1:])
    )
    assert whole == pytest.approx((3_500 * long + 3 * short) / 3_503, rel=1e-5)


def test_each_sample_is_predicted_once_from_the_twenty_before_its_step():
    sequences = cut([np.arange(1_234.0)], mean=0, scale=1)
    inputs, targets = (part[np.arange(50) < sequences.lengths[:, None]] for part in sequences.steps())
    np.testing.assert_array_equal(targets.ravel(), np.arange(20, 1_230))
    np.testing.assert_array_equal(inputs, targets[:, :1] + np.arange(-20, 0))


def test_the_autoregression_finds_the_entropy_of_one():
    training, test = (cut([resonance(200_000, seed)], mean=0, scale=1) for seed in (0, 1))
    assert autoregression(training, test) == [pytest.approx(5 * np.log(2 * np.pi * np.e * 1e-4), abs=0.05)]


@pytest.mark.parametrize(("cell", "size"), HIDDEN_SIZES.items())
def test_the_cells_have_equal_numbers_of_parameters(cell, size):
    model = nnx.eval_shape(
        lambda: Synthesizer(cell=cell, hidden_size=size, rate=8_000, mean=0, scale=1, rngs=nnx.Rngs(0))
    )
    assert sum(p.size for p in jax.tree.leaves(nnx.state(model.layer))) == pytest.approx(168_700, abs=500)


def test_with_enough_files_whole_ones_are_held_out(tmp_path):
    for index in range(10):
        write_audio(tmp_path / f"{index}.wav", resonance(100, index), 8_000)
    write_audio(tmp_path / "click.wav", [0.5], 8_000)
    with pytest.warns(LeftOutWarning, match=r"click\.wav': under 30 samples"):
        splits = own_splits(tmp_path)
    assert [[len(r.samples) for r in split] for split in splits] == [[100] * n for n in (8, 1, 1)]


@pytest.mark.parametrize(
    ("samples", "cause"), [(resonance(200), "too little sound"), (np.zeros(8_000), "silence")]
)
def test_a_folder_with_nothing_to_learn_is_refused(samples, cause, tmp_path, capsys):
    write_audio(tmp_path / "a.wav", samples, 8_000)
    assert main(["waveform", "--data", str(tmp_path), "--out", str(tmp_path / "run")]) == 1
    assert cause in capsys.readouterr().err
