"""`seqjax text`."""

import json
import unicodedata

import numpy as np
import pytest

from seqjax.__main__ import main
from seqjax.tasks import text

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
        patch.setattr(text, "QUICK_SIZES", {kind: text.QUICK_SIZES[kind] for kind in ("window", "gru")})
        patch.setattr(text, "MARKOV_ORDERS", [0, 1])
        assert main(f"text --data {folder / 'text'} --out {folder / 'run'} --epochs 5".split()) == 0
    return folder / "run"


def test_each_model_reaches_the_entropy_and_none_beats_it(run):
    metrics = json.loads((run / "metrics.json").read_text())
    for kind in ("markov", "window", "gru"):
        assert ENTROPY - 0.01 < metrics[kind]["test"] < ENTROPY + 0.04
    assert metrics["test"] == metrics[metrics["chosen"]]["test"]
    assert metrics["markov"]["order"] == 1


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


def test_the_test_text_is_the_last_tenth_and_is_never_trained_on():
    whole = "".join(map(chr, range(5000)))
    training, validation, test = text.split(whole)
    assert validation + training + test[1:] == whole
    assert len(test[1:]) == 500


def test_an_epoch_of_a_long_text_is_bounded():
    assert sum(map(len, text.excerpts("ab" * 5 * text.EPOCH, seed=0))) == text.EPOCH


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "1,000 characters or more, got 0"), (b"a\n\xe9" * 900, "line 2: text must be UTF-8")],
)
def test_a_bad_file_gets_one_line(content, cause, tmp_path, capsys):
    (tmp_path / "bad.txt").write_bytes(content)
    assert main(["text", "--data", str(tmp_path / "bad.txt"), "--out", str(tmp_path / "run")]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "bad.txt" in line
    assert cause in line
    assert not (tmp_path / "run").exists()
