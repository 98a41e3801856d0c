"""Column files, entities and word vectors."""

import gzip
import itertools

import numpy as np
import pytest

from seqjax import heads
from seqjax.data import (
    Entity,
    LeftOutWarning,
    entity_scores,
    entity_tags,
    find_entities,
    read_columns,
    read_vectors,
    write_conllu,
)
from seqjax.tasks.tag.formats import format_of

WORDS = [("New", "York", "#", "#1"), ("1", "go")]
TAGS = [("B-LOC", "I-LOC", "O", "O"), ("O", "O")]
FORMS = {
    "WNUT": "New\tB-LOC\nYork\tI-LOC\n#\tO\n#1\tO\n\n1\tO\ngo\tO\n\n",
    "CoNLL-2003": "-DOCSTART- -X- -X- O\n\nNew NNP B-NP B-LOC\nYork NNP I-NP I-LOC\n# # O O\n#1 CD B-NP O\n\n"
    "1 CD B-NP O\ngo VB B-VP O\n\n",
    "Universal NER": "# text = New York\n1\tNew\tB-LOC\t-\tann\n2\tYork\tI-LOC\t-\tann\n3\t#\tO\t-\t-\n"
    "4\t#1\tO\n\n1\t1\tO\t-\t-\n2\tgo\tO\t-\t-\n\n",
    "comments": "# id 1\tdomain=en\nNew B-LOC\nYork I-LOC\n# O\n#1 O\n\n# two\n1 O\ngo O\n\n",
}


def read(tmp_path, content):
    (tmp_path / "f").write_bytes(content.encode())
    return read_columns(tmp_path / "f")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_read_and_written_back(form, tmp_path):
    sentences = read(tmp_path, FORMS[form])
    assert [(s.words, s.tags) for s in sentences if s.words] == list(zip(WORDS, TAGS, strict=True))
    assert format_of(tmp_path / "f") == "conll"
    renamed = [s.with_tags([tag.replace("LOC", "X") for tag in s.tags]) for s in sentences]
    write_conllu(tmp_path / "out", renamed)
    assert (tmp_path / "out").read_text() == FORMS[form].replace("LOC", "X")


def test_a_file_as_people_save_it(tmp_path):
    sentences = read(
        tmp_path, "\ufeff\r\nNew \t\tB-LOC \r\nYork  I-LOC\t\r\n#\tO\r\n#1\tO\r\n\t\r\n\r\n1\tO\r\ngo\tO"
    )
    assert [(s.words, s.tags) for s in sentences] == list(zip(WORDS, TAGS, strict=True))


@pytest.mark.parametrize(
    ("content", "tagged"),
    [("a\nb\n", ("a\tO", "b\tB")), ("1\ta\t-\t-\n2\tb\t-\t-", ("1\ta\tO\t-", "2\tb\tB\t-"))],
)
def test_words_without_tags_gain_them(content, tagged, tmp_path):
    [sentence] = read(tmp_path, content)
    assert (sentence.words, sentence.tags) == (("a", "b"), (None, None))
    assert sentence.with_tags("OB").lines == tagged


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a O\nNew York B-LOC\nb O", "line 2: expected 2 columns"),
        ("a\tO\n\nb\tO\nc\n", "line 4: expected 2 columns"),
        ("1\ta\tO\n2\tb\tO\n1\tc\tO", "line 3: expected the number 3"),
        ("O\ta\nB-X\tb", "Swap the columns"),
        ("# nothing", "got none"),
    ],
)
def test_a_bad_file_is_named(content, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1\ta" + "\t_" * 8, "conllu"),
        ("1 a" + " _" * 8, "conllu"),
        ("It PRON\nworks VERB\n. PUNCT\n\nGo VERB", "conll"),
        ("It\nworks", "conll"),
        ("1 in 5 of us would go for plan B", "text"),
        ("It works.\n\nGood morning\n", "text"),
        ("#tag is here\n", "text"),
    ],
)
def test_the_format_follows_from_the_lines(content, expected, tmp_path):
    (tmp_path / "f").write_text(content)
    assert format_of(tmp_path / "f") == expected


@pytest.mark.parametrize("letters", ["BI", "BIES"])
def test_scores_are_those_of_seqeval(letters):
    metrics, rng = pytest.importorskip("seqeval.metrics"), np.random.default_rng(0)
    tags = ["O", "O", *(f"{letter}-{type_}" for letter in letters for type_ in ("a", "b-c"))]
    labels = [rng.choice(tags, rng.integers(1, 9)).tolist() for _ in range(300)]
    predicted = [
        [str(rng.choice([*tags, "B-d"])) if rng.random() < 0.3 else t for t in row] for row in labels
    ]
    report = metrics.classification_report(labels, predicted, output_dict=True, zero_division=0)
    total, by_type = entity_scores(labels, predicted)
    assert list(by_type) == ["a", "b-c", "d"]
    for name, score in [*by_type.items(), ("micro avg", total)]:
        assert score == pytest.approx(
            [report[name][key] for key in ("f1-score", "precision", "recall", "support")]
        )


@pytest.mark.parametrize(
    ("tags", "transitions"),
    [("O B-a I-a B-b I-b", heads.bio_transitions), ("O B-a I-a E-a S-a B E", heads.bioes_transitions)],
)
def test_a_scheme_allows_just_the_tags_that_entities_give(tags, transitions):
    tags = tags.split()
    start, pairs, end = transitions(tags)
    for path in itertools.product(range(len(tags)), repeat=3):
        spelt = [tags[index] for index in path]
        is_allowed = start[path[0]] and pairs[path[:2]] and pairs[path[1:]] and end[path[2]]
        assert is_allowed == (entity_tags(find_entities(spelt), 3, bioes="E" in tags) == spelt)


def test_other_letters_for_the_same_entities():
    expected = [Entity("a", 0, 3), Entity("a", 3, 4)]
    for letters in ("BILU", "BMES", "IIIB"):
        assert find_entities([f"{letter}-a" for letter in letters]) == expected
    with pytest.raises(ValueError, match="got 'PER'"):
        find_entities(["O", "PER"])
    with pytest.raises(ValueError, match="lie apart"):
        entity_tags([Entity("a", 0, 2), Entity("a", 1, 2)], 2)


@pytest.mark.parametrize("header", ["", "4 2\n"])
def test_vectors_with_or_without_a_header(header, tmp_path):
    content = header + "the 1 -2e-1 \r\n. . . 0.5 3\n\ne\u0301\u00a0a\t4\t5\nthe 9 9\n"
    (tmp_path / "v.gz").write_bytes(gzip.compress(content.encode()))
    words, vectors = read_vectors(tmp_path / "v.gz")
    assert words == ("the", ". . .", "é\u00a0a")
    np.testing.assert_allclose(vectors, [[1, -0.2], [0.5, 3], [4, 5]])
    with pytest.warns(LeftOutWarning, match="first 2 words"):
        assert read_vectors(tmp_path / "v.gz", max_words=2).words == words[:2]


@pytest.mark.parametrize(
    "line", [b"b 1", b"b 0.1 0.2 0.3", b"b nan 1", b"b 1,5 2", b"b \x80\x3f\xcd\xcc \x00"]
)
def test_a_bad_vector_is_named(line, tmp_path):
    (tmp_path / "v").write_bytes(b"a 1 2\n" + line)
    with pytest.raises(ValueError, match="line 2: expected a word and then 2 finite numbers"):
        read_vectors(tmp_path / "v")
