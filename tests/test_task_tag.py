"""`seqjax tag`, on a toy language, and the run folders that all tasks share."""

import json
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from flax import nnx
from support import examples, run_script

from seqjax.__main__ import main
from seqjax.data import read_conllu
from seqjax.tasks.options import saved_model
from seqjax.tasks.tag import Options, Tagger, training
from seqjax.tasks.tag.model import _logits
from seqjax.tasks.tag.task import Tag
from seqjax.train import load_model


def treebank(path, sentences, seed, labelled=True):
    """An ending gives a word's tag, except for "ko", whose tag the next word gives."""
    rng, blocks = np.random.default_rng(seed), []
    for number in range(sentences):
        rows = [f"# sent_id = {number}", "1-2\tjoined" + "\t_" * 8]
        for index, ending in enumerate(rng.choice(["다", "s"], size=rng.integers(1, 5))):
            label, before = ("VERB", "AUX") if ending == "다" else ("NOUN", "DET")
            word = "".join(rng.choice(list("abcdefg"), size=4)) + ending
            for offset, (form, upos) in enumerate([("ko", before), (word, label)], start=1):
                rows.append(
                    f"{2 * index + offset}\t{form}\tlemma\t{upos if labelled else '_'}\t_\t_\t0\tdep\t_\t_"
                )
        blocks.append("\n".join([*rows, "2.1\tempty\t_\tX" + "\t_" * 6]) + "\n\n")
    path.write_text("".join(blocks), encoding="utf-8")
    return str(path)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a finished run in `run`, and the command that made it."""
    folder = tmp_path_factory.mktemp("tag")
    command = [
        "tag",
        "--train",
        treebank(folder / "train", 400, 0),
        "--test",
        treebank(folder / "test", 30, 1),
    ]
    command += ["--epochs", "8", "--out", str(folder / "run")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            training, "SIZES", training.SIZES | {"spelling_size": 16, "hidden_size": 16, "num_layers": 1}
        )
        assert main(command) == 0
        yield folder, command


@pytest.fixture(scope="module")
def tagger(trained):
    return load_model(trained[0] / "run/tagger.npz", Tagger)


def test_it_learns_spelling_and_right_context(trained):
    folder, _ = trained
    assert metrics(folder / "run")["test"] == 1
    assert (folder / "run/test.conllu").read_bytes() == (folder / "test").read_bytes()


def test_the_manuals_example(trained, tagger, tmp_path, monkeypatch):
    shutil.copytree(trained[0] / "run", tmp_path / "runs/mine")
    monkeypatch.chdir(tmp_path)
    assert run_script(examples("docs/tasks.md", "py"))["tags"] == tagger.tag([["It", "works", "."]])


def test_a_saved_tagger_labels_a_file_without_labels(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unlabelled = treebank(tmp_path / "new", 30, 1, labelled=False)
    for _ in range(2):
        assert main(["tag", "--model", str(trained[0] / "run"), "--test", unlabelled]) == 0
    run, _ = (tmp_path / "runs").iterdir()
    assert metrics(run)["test"] is None
    assert (run / "test.conllu").read_bytes() == (trained[0] / "test").read_bytes()


def test_the_best_preset_with_another_cell_and_a_crf(trained, tmp_path, monkeypatch, capsys):
    folder, command = trained
    monkeypatch.setattr(training, "NETWORKS", {"best": 2})
    partly_labelled = (folder / "train").read_text(encoding="utf-8").replace("\tDET", "\t_", 100)
    (tmp_path / "train").write_text(partly_labelled, encoding="utf-8")
    command = [*command, "--train", str(tmp_path / "train"), "--out", str(tmp_path / "run")]
    assert main([*command, "--preset", "best", "--cell", "gru", "--crf"]) == 0
    assert metrics(tmp_path / "run")["test"] == 1

    with np.load(tmp_path / "run/tagger.npz") as saved:
        assert saved["others/0/sentence_lstm/forward/0/recurrent_weights"].shape == (16, 3 * 16)
        index_of = json.loads(saved["seqjax.json"].tobytes())["vocabularies"]["tags"]["tokens"].index
        for name in ("crf/pairs", "others/0/crf/pairs"):
            assert saved[name][index_of("DET")].argmax() == index_of("NOUN")
    assert main([*command, "--preset", "best", "--cell", "gru", "--resume"]) == 1
    assert "the same crf" in capsys.readouterr().err


def test_unknown_tags_are_misses_and_missing_ones_do_not_count(trained, tmp_path):
    text = (trained[0] / "test").read_text(encoding="utf-8")
    (tmp_path / "test").write_text(text.replace("AUX", "NEW").replace("DET", "_"), encoding="utf-8")
    arguments = ["--model", trained[0] / "run", "--test", tmp_path / "test", "--out", tmp_path / "run"]
    assert main(["tag", *map(str, arguments)]) == 0
    right = text.count("VERB") + text.count("NOUN")
    assert metrics(tmp_path / "run")["test"] == right / (right + text.count("AUX"))


def test_a_sentence_is_scored_the_same_alone_and_packed_among_others(trained, tagger):
    sentences = [sentence.words for sentence in read_conllu(trained[0] / "test")]

    def logits(sentences, index):
        [batch] = tagger.encode(sentences).batches()
        return tagger(batch)[0][batch["sentence_ids"] == index]

    np.testing.assert_allclose(logits(sentences, 5), logits(sentences[5:6], 0), atol=1e-5)


def test_no_new_size_of_input_compiles(tagger, compilations):
    tagger.tag([["ko"]])
    compilations.clear()
    for sentences, words in [(1, 200), (3, 7), (150, 30)]:
        tagger.tag([[f"{i}-{j}" for j in range(words)] for i in range(sentences)])
    assert not compilations


def test_long_and_empty_input(tagger):
    assert tagger.tag([[], ["ko", "a" * 500 + "다"] * 100]) == [[], ["AUX", "VERB"] * 100]
    assert tagger.tag([[]]) == [[]]
    with pytest.raises(ValueError, match="list of non-empty words"):
        tagger.tag(["ko abcs"])


def test_a_sentence_of_10_000_words_needs_little_memory(tagger):
    sentences = [[word for n in range(5_000) for word in ("ko", f"{n}다")], *[["ko", "abcs"]] * 200]
    tracemalloc.start()
    [batch] = tagger.encode(sentences).unspelt_batches()
    on_host, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    spellings = np.zeros((*batch["words"].shape, tagger.spelling_lstm.out_features), np.float32)
    compiled = _logits.lower(*nnx.split(tagger), batch, spellings).compile()
    assert on_host + compiled.memory_analysis().temp_size_in_bytes < 100e6
    assert tagger.tag(sentences)[0] == ["AUX", "VERB"] * 5_000


def test_an_unfinished_run_gives_its_only_model(tmp_path):
    (tmp_path / "lstm.npz").touch()
    assert saved_model(tmp_path) == tmp_path / "lstm.npz"
    (tmp_path / "gru.npz").touch()
    with pytest.raises(ValueError, match=r"got gru\.npz, lstm\.npz"):
        saved_model(tmp_path)


def test_training_batches_hold_each_word_once(tagger):
    batches = tagger.encode([["ko"] * length for length in (1, 48, 49, 2000)]).training_batches(
        np.random.default_rng(0)
    )
    assert sorted(np.concatenate([b["positions"][b["sentence_ids"] >= 0] for b in batches])) == list(
        range(2098)
    )
    assert len({tuple(array.shape for array in batch.values()) for batch in batches}) == 1


def test_validation_set_aside_shares_no_sentence_with_training(trained, tmp_path, capsys):
    treebank(tmp_path / "unlabelled", 5, 2, labelled=False)
    content = (trained[0] / "test").read_bytes() * 2 + (tmp_path / "unlabelled").read_bytes()
    (tmp_path / "train").write_bytes(content)
    data = Tag(Options(train=tmp_path / "train", test=trained[0] / "test")).read()
    assert (len(data.training), len(data.validation)) == (54, 6)
    assert not set(data.training) & set(data.validation)
    warnings = capsys.readouterr().err
    assert "left out 5 of 65 sentences" in warnings
    assert "27 of 30 test sentences are in the training data" in warnings


def test_a_run_folder_is_resumed_but_never_overwritten(trained, capsys):
    folder, command = trained
    before = metrics(folder / "run")
    for extra, message in [
        ([], "add --resume"),
        (["--resume", "--seed", "1"], "the same seed"),
        (["--resume", "--dev", str(folder / "test")], "the same data"),
        (["--resume", "--out", str(folder)], "holds files"),
        (["--resume", "--test", str(folder / "run/../run/test.conllu")], "would write over it"),
    ]:
        assert main(command + extra) == 1
        assert message in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    assert "epoch" not in capsys.readouterr().err
    assert metrics(folder / "run") | {"seconds": 0} == before | {"seconds": 0}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tag", "exactly one of"),
        ("tag --data ewt", "ud-english-ewt"),
        ("tag --train missing", "No such file"),
        ("tag --train unlabelled", "needs UPOS tags"),
        ("tag --train one", "one sentence"),
        ("tag --train one --dev one --test escape", r"escape, line 1: .*\\x1b\[2J"),
        ("tag --train one --dev one --out one", "one"),
        ("tag --train one --resume", "Add --out"),
        ("tag --train one --epochs 0", "at least 1"),
        ("tag --train one --seed -1", "--seed"),
        ("tag --model one --test one --out . --resume", "does not train, but got --resume"),
        ("tag --model one", "Give --test"),
        ("tag --model one --test one --crf", "does not train, but got --crf"),
        ("text --model one --epochs 2", "does not train, but got --epochs"),
        ("music --model one --cell gru", "does not train, but got --cell"),
        ("music --model .", "model.npz, got no .npz file"),
        ("speech", "exactly one of --data, --model; got none"),
        ("protein --train one --model one", "got --train and --model"),
        ("tag --model one --test one", "not a seqjax model"),
        ("cloze escape", "too little text"),
        ("cloze --fill whole", "a _ for each blank"),
        ("cloze --model one", "Give --fill"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing_behind(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    treebank(tmp_path / "one", 1, 0)
    treebank(tmp_path / "unlabelled", 3, 0, labelled=False)
    (tmp_path / "escape").write_text("\x1b[2J")
    assert main(arguments.split()) == 1
    [line] = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("Warning")]
    assert re.match(f"seqjax [a-z]+: .*{message}", line)
    assert len(list(tmp_path.iterdir())) == 3


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "seqjax", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "cloze" in result.stdout
    assert "jaxlib" not in result.stderr
