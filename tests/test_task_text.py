"""`seqjax text`."""

import gzip
import io
import json
import sys
import tracemalloc
import typing
import unicodedata

import jax
import numpy as np
import pytest
from flax import nnx

from seqjax.__main__ import main
from seqjax.data import Vocabulary, files
from seqjax.tasks.next_step import evaluate
from seqjax.tasks.terminal import show
from seqjax.tasks.text import Writer, options, splits, task, training
from seqjax.train import load_model

WORDS = ["학교에", "도서관", "바다로", "친구와"]
TEXT = "".join(f"{word}\n" for word in np.random.default_rng(0).choice(WORDS, size=2000))
ENTROPY = np.log(4) / 4


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    (folder / "text").write_bytes(
        unicodedata.normalize("NFD", TEXT.replace("\n", "\r\n")).encode("utf-8-sig")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            training, "QUICK_SIZES", {kind: training.QUICK_SIZES[kind] for kind in ("window", "gru")}
        )
        patch.setattr(training, "MARKOV_ORDERS", [0, 1])
        assert main(f"text --data {folder / 'text'} --out {folder / 'run'} --epochs 5".split()) == 0
    return folder / "run"


def test_each_model_reaches_the_entropy_and_none_beats_it(run):
    metrics = json.loads((run / "metrics.json").read_text())
    for kind in ("markov", "window", "gru"):
        assert ENTROPY - 0.01 < metrics[kind]["test"] < ENTROPY + 0.04
    assert metrics["test"] == metrics[metrics["chosen"]]["test"]
    assert metrics["markov"]["order"] == 1
    assert (run / "model.npz").read_bytes() == (run / f"{metrics['chosen']}.npz").read_bytes()


@pytest.mark.parametrize("model", ["markov.npz", "window.npz", "gru.npz"])
def test_a_saved_model_continues_a_prompt(run, model, capsys):
    assert (
        main(
            [
                "text",
                "--model",
                str(run / model),
                "--prompt",
                "\x1b\n학교에\n도",
                "--length",
                "2",
                "--temperature",
                "0",
            ]
        )
        == 0
    )
    assert capsys.readouterr().out == "\\x1b\n학교에\n도서관\n"


@pytest.mark.parametrize("kind", ["markov", "window", "gru"])
def test_each_window_is_scored_from_an_empty_context(run, kind):
    model = load_model(run / f"{kind}.npz", Writer)
    ids = model.characters.encode(splits.split(TEXT).test)[:769]
    logits = jax.jit(lambda rows: model(None, rows)[1])(ids[:-1].reshape(3, 256))
    log_p = np.asarray(jax.nn.log_softmax(logits)).reshape(768, -1)[np.arange(768), ids[1:]]
    assert evaluate(model, splits.in_windows(ids)) == pytest.approx(-log_p.mean(), rel=1e-5)
    metrics = json.loads((run / "metrics.json").read_text())[kind]
    assert metrics["test_in_windows"] == pytest.approx(-log_p.mean(), abs=0.01)


def test_the_test_text_is_the_last_tenth_and_is_never_trained_on():
    whole = "".join(map(chr, range(5000)))
    learnt, validation, test = splits.split(whole)
    assert validation + learnt + test[1:] == whole
    assert len(test[1:]) == 500


def test_a_text_of_100_mb_needs_a_few_times_its_size(tmp_path, monkeypatch, capsys):
    def first_epoch(kind, model, settings, recipe, sequences, *_):
        assert sum(map(len, sequences(0))) == splits.EPOCH
        raise KeyboardInterrupt

    (tmp_path / "text").write_bytes(b"All work and no play...\r\n" * 4_000_000)
    monkeypatch.setattr(training, "learn", first_epoch)
    monkeypatch.setattr(task, "MOST_COUNTED", 100_000)  # counting is slow while allocations are traced
    monkeypatch.setattr(training, "Writer", lambda **_: None)
    tracemalloc.start()
    status = main(f"text --data {tmp_path / 'text'} --cell gru --out {tmp_path / 'run'}".split())
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    (tmp_path / "text").unlink()
    assert status == 130
    assert peak < 350e6
    assert "10 of 10 test passages are in the training data" in capsys.readouterr().err


def test_what_the_output_cannot_encode_is_spelt_out(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", newline=""))
    show("é하")
    assert sys.stdout.buffer.getvalue() == b"\xe9\\ud558\n"


@pytest.mark.parametrize(("name", "pack"), [("text", bytes), ("text.gz", gzip.compress)])
def test_the_size_limit_is_on_the_unpacked_text(name, pack, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_TEXT", 5_000)
    (tmp_path / name).write_bytes(pack(b"a" * 5_000))
    assert len(splits.read(str(tmp_path / name))) == 5_000
    (tmp_path / name).write_bytes(pack(b"a" * 5_001))
    with pytest.raises(ValueError, match="may have 5,000 bytes"):
        splits.read(str(tmp_path / name))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "1,000 characters or more, got 0"),
        (b"a\n\xe9" * 900, "line 2: text must be UTF-8"),
        (b"a\0" * 900, "line 1: text must be UTF-8"),
    ],
    ids=["empty", "latin-1", "utf-16"],
)
def test_a_bad_file_gets_one_line(content, cause, tmp_path, capsys):
    (tmp_path / "bad.txt").write_bytes(content)
    assert main(["text", "--data", str(tmp_path / "bad.txt"), "--out", str(tmp_path / "run")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "bad.txt" in line
    assert cause in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("cell", typing.get_args(options.Cell))
def test_every_cell_has_about_100000_parameters(cell):
    sizes = training.recipe_for(cell, options.Options(), characters=1).model
    characters = Vocabulary.build(map(chr, range(65)))
    model = nnx.eval_shape(lambda: Writer(characters, cell, **sizes, rngs=nnx.Rngs(0)))
    assert 96_000 < sum(a.size for a in jax.tree.leaves(nnx.state(model, nnx.Param))) < 104_000
