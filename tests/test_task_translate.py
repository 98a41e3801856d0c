"""`seqjax translate`, and its files."""

import gzip
import json
import unicodedata

import numpy as np
import pytest
from flax import nnx
from support import assert_close

from seqjax.__main__ import main
from seqjax.data import Pair, read_pairs, write_pairs
from seqjax.tasks.translate import Options, Translator, training
from seqjax.tasks.translate.picture import labels
from seqjax.tasks.translate.splits import Example, set_aside
from seqjax.tasks.translate.task import share_wrong
from seqjax.tasks.translate.units import join, split

TINY = {"embedding_size": 8, "encoder_size": 16, "encoder_layers": 1, "decoder_size": 32}
NAMES = dict(zip("abcdé", ["A", "B", "C", "D", "E acute"], strict=True))


def spelt_backwards(count, seed):
    rng = np.random.default_rng(seed)
    words = ("".join(rng.choice(list(NAMES), rng.integers(4, 8))) for _ in range(count))
    return [Pair(word, " ".join(NAMES[letter] for letter in reversed(word))) for word in words]


def test_it_learns_to_spell_backwards_and_a_saved_model_needs_no_targets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(training, "SIZES", TINY)
    monkeypatch.setattr(training, "LEARNING_RATE", 0.03)
    test = [*spelt_backwards(49, seed=1), Pair("abcd", "a wrong target")]
    write_pairs("train.tsv", spelt_backwards(3000, seed=0))
    write_pairs("test.tsv", test)
    command = "translate --train train.tsv --test test.tsv --source characters --epochs 10 --out run"
    assert main(command.split()) == 0
    written = read_pairs("run/test.tsv")
    assert [pair.source for pair in written] == [pair.source for pair in test]
    wrong = np.mean([ours != theirs for ours, theirs in zip(written, test, strict=True)])
    assert 0 < json.loads((tmp_path / "run/metrics.json").read_text())["test"] == wrong < 0.15
    assert (tmp_path / "run/attention.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "new.txt").write_text("\n".join(pair.source for pair in test), encoding="utf-8")
    assert main(["translate", "--model", "run", "--test", "new.txt", "--out", "new"]) == 0
    assert read_pairs("new/test.tsv") == written
    assert json.loads((tmp_path / "new/metrics.json").read_text())["test"] is None
    assert "the file has no targets" in capsys.readouterr().out


def test_an_exported_ensemble_gives_the_models_logits(tmp_path, monkeypatch):
    pytest.importorskip("jax2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(training, "SIZES", TINY)
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "scan")  # it defines the results, and compiles fastest
    settings = training.settings_for([Example(tuple("abc"), tuple("xy"))], Options()) | {"networks": 2}
    model = Translator(**settings, rngs=nnx.Rngs(0))
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {
        "source": np.int32([[1, 2, 3, 4], [2, 4, 0, 0], [0, 1, 4, 0]]),
        "lengths": np.int32([4, 2, 3]),
        "previous": np.int32([[3, 1], [3, 0], [3, 2]]),
        "previous_lengths": np.int32([2, 1, 2]),
    }
    model.eval()
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], inputs)
    assert_close(logits, nnx.jit(lambda model: model(**inputs))(model), 1e-4)


def test_pairs_are_read_as_editors_and_spreadsheets_save_them(tmp_path):
    text = '\ufeffa b\t"x"\r\n\r\n \t\r\n c \t y\u2028z \t\t\r\nd\t\r\ne'
    (tmp_path / "pairs.tsv.gz").write_bytes(gzip.compress(text.encode()))
    assert read_pairs(tmp_path / "pairs.tsv.gz") == [
        ("a b", '"x"'),
        ("c", "y\u2028z"),
        ("d", None),
        ("e", None),
    ]
    with pytest.raises(ValueError, match="no tab or line break"):
        write_pairs(tmp_path / "pairs.tsv", [Pair("a\tb", "c")])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tb\n1\tc\td\n", "line 2: expected a source, a tab and a target, got 3 columns"),
        ("\tb\n", "line 1: a target needs a source"),
        ('"a"\t"b"\n', "every source is in quotation marks"),
        ("a,b\nc,d\n", "with tabs between"),
        ("a\tb\na\tc\n", "one source cannot serve"),
        ("a " * 300 + "\tb\n", "may have 255 tokens"),
    ],
    ids=["three columns", "no source", "quoted", "commas", "one source", "too long"],
)
def test_bad_input_leaves_nothing_behind(tmp_path, capsys, text, message):
    (tmp_path / "train.tsv").write_text(text)
    assert main(["translate", "--train", str(tmp_path / "train.tsv"), "--out", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_no_source_is_both_learnt_and_validated():
    examples = [Example((str(number % 50),), (str(number),)) for number in range(100)]
    learnt, validated = ({example.source for example in part} for part in set_aside(examples, "pairs"))
    assert (len(learnt), len(validated), learnt & validated) == (45, 5, set())


def test_spacing_and_normal_forms_are_no_errors():
    pairs = [Pair("1", unicodedata.normalize("NFD", "한  글")), Pair("2", "글"), Pair("3", None)]
    for units in "words", "characters":
        assert join(split(pairs[0].target, units), units) == "한 글"
        assert share_wrong(["한 글", "한", ""], pairs, units) == 0.5


def test_the_picture_names_what_its_font_cannot_draw():
    assert labels(["$a", *split("가", "characters"), "한글"]) == ["$a", "kiyeok", "a", "#4", "end"]
