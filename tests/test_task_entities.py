"""`seqjax tag` on entities, in a toy language."""

import json
import re

import numpy as np
import pytest

from seqjax.__main__ import main
from seqjax.data import Entity, entity_scores, entity_tags, read_columns
from seqjax.tasks.tag import Tagger, training
from seqjax.tasks.tag.corpus import WIDTH
from seqjax.tasks.tag.entities import well_formed
from seqjax.tasks.tag.formats import read_sentences
from seqjax.train import load_model

NAMES = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefgh"), (600, 7))]
TYPES = {name: ("PER", "LOC")[index % 2] for index, name in enumerate(NAMES)}  # only the vectors tell


def columns(path, names, count, separator="\t"):
    """An entity is a name, or `von` and a name. The first sentence is longer than a row of a batch."""
    rng, blocks = np.random.default_rng(0), []
    for index in range(count):
        words, entities = [], []
        for name in rng.choice(names, rng.integers(1, 4) if index else 40):
            words += [str(rng.choice(["to", "and", "#"]))]
            spelt = ["von", name.title()][rng.integers(2) :]
            entities.append(Entity(TYPES[name], len(words), len(words) + len(spelt)))
            words += spelt
        tags = entity_tags(entities, len(words) + 1, bioes=True)
        blocks.append("".join(f"{w}{separator}{t}\n" for w, t in zip([*words, "."], tags, strict=True)))
    path.write_text("\n".join(blocks) + "\n")
    return path


def tag(*arguments):
    return main(["tag", *map(str, arguments)])


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("entities")
    vectors = (f"{name} {'1 0 0.5' if type_ == 'PER' else '0 1 0.5'}\n" for name, type_ in TYPES.items())
    (folder / "vectors").write_text("".join(vectors))
    files = ["--train", columns(folder / "train", NAMES[:500], 900), "--vectors", folder / "vectors"]
    files += ["--test", columns(folder / "test", NAMES[500:], 30, " ")]
    with pytest.MonkeyPatch.context() as patch:
        sizes = {"embedding_size": 4, "spelling_size": 4, "hidden_size": 16, "num_layers": 1}
        patch.setattr(training, "SIZES", training.SIZES | sizes)
        assert tag(*files, "--epochs", 15, "--out", folder / "run") == 0
    (folder / "vectors").unlink()
    return folder / "run"


def test_it_finds_new_names_by_their_vectors(run):
    assert (metrics(run)["metric"], metrics(run)["test"]) == ("entity F1", 1)
    assert (run / "test.conll").read_text() == (run.parent / "test").read_text()


def test_a_saved_tagger_scores_by_type_in_any_scheme(run, tmp_path, capsys):
    text = (run.parent / "test").read_text().replace("S-LOC", "B-ORG").replace("S-", "B-").replace("E-", "I-")
    (tmp_path / "test").write_text(text)
    assert tag("--model", run, "--test", tmp_path / "test", "--out", tmp_path / "run") == 0
    labels, predicted = ([s.tags for s in read_columns(tmp_path / f)] for f in ("test", "run/test.conll"))
    figures = metrics(tmp_path / "run")
    assert (
        figures["test"]
        == entity_scores(labels, predicted)[0].f1
        == pytest.approx(1 - text.count("ORG") / text.count("B-"))
    )
    assert figures["types"]["PER"]["f1"] == 1
    assert figures["types"]["ORG"] == {"f1": 0, "precision": 0, "recall": 0, "support": text.count("ORG")}
    assert "PER" in capsys.readouterr().out


def test_a_saved_tagger_reads_plain_text(run, tmp_path):
    person, place = NAMES[-2].title(), NAMES[-1].title()
    (tmp_path / "text").write_text(f"to von {person}.\n\nand {place} to {person}.\n")
    assert tag("--model", run, "--test", tmp_path / "text", "--out", tmp_path / "run") == 0
    assert metrics(tmp_path / "run")["test"] is None
    assert (tmp_path / "run/test.conll").read_text() == (
        f"to\tO\nvon\tB-PER\n{person}\tE-PER\n.\tO\n\nand\tO\n{place}\tS-LOC\nto\tO\n{person}\tS-PER\n.\tO\n\n"
    )


def test_a_bonus_is_saved_as_it_was_validated_and_keeps_to_the_scheme(run):
    tagger, sentences = (
        load_model(run / "model.npz", Tagger),
        [s.words for s in read_columns(run / "test.conll")],
    )
    plain, eager = tagger.predict_with_bonuses(tagger.encode(sentences), [0, 20])
    assert eager.count("O") < plain.count("O")
    tagger.add_bonus(20)
    tags = tagger.tag(sentences)
    assert [tag for row in tags for tag in row] == eager
    assert all(well_formed(row, "BIOES") == row for row in tags[1:])


def test_the_export_holds_the_vectors(run, tmp_path):
    pytest.importorskip("jax2onnx")
    tagger, words = (
        load_model(run / "model.npz", Tagger),
        ["to", NAMES[-2].title(), "and", NAMES[-1].title(), "."],
    )
    tagger.to_onnx(tmp_path / "m.onnx")
    session, corpus = (
        pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "m.onnx"),
        tagger.encode([words]),
    )
    known = json.loads(session.get_modelmeta().custom_metadata_map["vector_words"])
    feed = {"words": corpus.words, "affixes": corpus.affixes, "characters": corpus.spellings}
    feed |= {"character_lengths": corpus.spelling_lengths, "lengths": 5}
    feed |= {"vector_words": [known.index(w.lower()) if w.lower() in known else 0 for w in words]}
    [tags] = session.run(["tags"], {name: np.array([value], np.int32) for name, value in feed.items()})
    assert tagger.tags.decode(tags[0]) == ["O", "S-PER", "O", "S-LOC", "O"]


def test_an_entity_that_training_cuts_starts_again():
    tags = well_formed(["I-X"] * 2 * WIDTH, "BIO")
    assert tags == ["B-X", *["I-X"] * (WIDTH - 1)] * 2


def test_entity_tags_in_conllu_are_entities(tmp_path):
    rows = [f"{n}\tw\t_\t{tag}" + "\t_" * 6 for n, tag in enumerate(["O", "I-X", "I-X"], 1)]
    (tmp_path / "f").write_text("\n".join(rows))
    settings, (labels, _) = training.settings_and_labels(read_sentences(tmp_path / "f"))
    assert (settings["scheme"], settings["tags"].decode(labels)) == ("BIO", ["O", "B-X", "I-X"])


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (
            "a O\nb O\n\nc O\nd PER",
            "--train bad --dev good",
            "from line 4: an entity tag is O, .* 'PER' for 'd'",
        ),
        ("a O\nb O\nc _", "--train good --dev good --test bad", "got None for 'c'"),
        ("a O\nb O", "--train good --dev bad", "validation sentences need an entity"),
        ("a NOUN\nb VERB", "--train good --dev bad", "an entity tag is O"),
        ("Just some text.", "--train good --dev good --test bad", "Tag plain text afterwards"),
        ("zz 1 2\nyy 2 1", "--train good --dev good --vectors bad", "Is it their language"),
        ("", "--model good --test good --vectors bad", "holds its own vectors"),
    ],
)
def test_bad_input_is_named(content, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good").write_text("a O\nb B-X\n")
    (tmp_path / "bad").write_text(content)
    assert tag(*arguments.split()) == 1
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "runs").exists()
