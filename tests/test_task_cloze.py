"""`seqjax cloze`."""

import json
import unicodedata

import numpy as np
import pytest

from seqjax.__main__ import main
from seqjax.tasks.cloze import Filler, splits
from seqjax.tasks.cloze.training import draw_holes
from seqjax.train import load_model

WORDS = ["학교에", "도서관", "바다로", "친구와", "고양이", "하늘을"]
LINES = [" ".join(words) for words in np.random.default_rng(0).choice(WORDS, size=(300, 9))]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run on Korean as a Mac or Windows editor may save it: decomposed, with a BOM and CRLF."""
    folder = tmp_path_factory.mktemp("cloze")
    (folder / "text").write_bytes(unicodedata.normalize("NFD", "\r\n".join(LINES)).encode("utf-8-sig"))
    arguments = [folder / "text", "--out", folder / "run", "--epochs", 1, "--fill", "친구와 _서관 바_로"]
    assert main(["cloze", *map(str, arguments)]) == 0
    return folder / "run"


def test_only_the_bidirectional_model_can_guess_how_a_word_begins(run):
    metrics = json.loads((run / "metrics.json").read_text(encoding="utf-8"))
    assert metrics["test"] == metrics["bidirectional"]["test"] > 0.93
    assert 0.5 < metrics["forward"]["test"] < 0.85  # at best 3/4 + 1/4 * 1/6
    assert metrics["fill"]["bidirectional"] == "친구와 도서관 바다로"


def test_a_saved_model_fills_decomposed_text(run, capsys):
    assert (
        main(["cloze", "--model", str(run), "--fill", unicodedata.normalize("NFD", "학교에 고__ _늘을")]) == 0
    )
    captured = capsys.readouterr()
    assert captured.out.endswith("학교에 고양이 하늘을\n")
    assert not captured.err


def test_unseen_characters_stay_as_they_are_with_a_warning(run, capsys):
    assert main(["cloze", "--model", str(run / "forward.npz"), "--fill", "[red]\x1b 도서_"]) == 0
    captured = capsys.readouterr()
    assert captured.out.endswith("[red]\\x1b 도서관\n")
    assert "6 of these 8 characters" in captured.err


def test_the_model_cannot_see_what_a_hole_hides(run):
    model, holes = load_model(run / "bidirectional.npz", Filler), np.array([[1]])
    np.testing.assert_array_equal(*(model.guess(np.array([[1, hidden, 2]]), holes) for hidden in (3, 4)))


def test_a_long_text_is_sampled(monkeypatch, capsys):
    monkeypatch.setattr(splits, "MOST_TRAINING", 3_500)
    assert sum(map(len, splits.split("\n".join(LINES))[0])) == 3_500
    assert "left out 140 of 300 paragraphs" in capsys.readouterr().err


def test_no_held_out_paragraph_occurs_in_training():
    training, validation, test = splits.split(splits.python_help())
    seen = "\n".join(training)
    assert min(len(validation), len(test)) > 100
    assert not set(validation) & set(test)
    assert not any(paragraph in seen for paragraph in validation + test)


@pytest.mark.parametrize("separator", ["\n\n", "\n \n\n", "\n", " "])
def test_paragraphs_lines_and_sentences_split_alike(separator):
    sentences = [line + "." for line in LINES]
    parts = splits.split(separator.join(sentences * 2))
    assert sorted(p for part in parts for p in part) == sorted(sentences)
    assert [len(part) for part in parts] == [240, 30, 30]


def test_holes_fall_on_all_positions_alike():
    holes = draw_holes(np.random.default_rng(0), 20_000)
    np.testing.assert_allclose(np.bincount(holes.ravel()) / 20_000, 0.15, atol=0.01)
    assert np.diff(np.sort(holes)).all()
