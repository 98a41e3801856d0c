"""The data of `seqjax tag`, split for training, validation and the test."""

import zlib
from pathlib import Path
from typing import NamedTuple

from seqjax.data import Sentence, dataset_files
from seqjax.tasks.tag.formats import read_sentences
from seqjax.tasks.tag.options import Options
from seqjax.tasks.tag.scoring import are_entity_tags, check_entity_tags, labels_of
from seqjax.tasks.terminal import note, warn_if_seen


class Sentences(NamedTuple):
    """Each has at least one label."""

    training: list[Sentence]
    validation: list[Sentence]


def choose_files(options: Options) -> dict[str, Path]:
    """The file of `"train"`, `"dev"` and `"test"`: the user's, or else the data set's."""
    named = dataset_files(options.data) if options.data else {}
    return named | {split: path for split in ("train", "dev", "test") if (path := getattr(options, split))}


def read_splits(files: dict[str, Path]) -> Sentences:
    training = read_labelled(files["train"], "train")
    if "dev" in files:
        data = Sentences(training, read_labelled(files["dev"], "dev"))
    else:
        data = set_aside(training, files["train"])
    if are_entity_tags(labels_of(data.training)):
        _check_entities(data.training, files["train"], "training")
        _check_entities(data.validation, files.get("dev", files["train"]), "validation")
    return data


def _check_entities(sentences: list[Sentence], path: Path, split: str) -> None:
    check_entity_tags(sentences, path)
    if set(labels_of(sentences)) == {"O"}:
        raise ValueError(f"{path}: the {split} sentences need an entity, got only O. Label more sentences.")


def read_labelled(path: Path, split: str) -> list[Sentence]:
    sentences = [sentence for sentence in read_sentences(path) if sentence.words]
    labelled = [sentence for sentence in sentences if any(sentence.tags)]
    if not labelled:
        raise ValueError(
            f"{path}: --{split} needs UPOS tags in column 4 of CoNLL-U, or a tag after each word and a tab, "
            "got none. Is it for --test?"
        )
    if unused := len(sentences) - len(labelled):
        note(f"Warning: {path}: left out {unused:,} of {len(sentences):,} sentences, which have no tags.")
    return labelled


def set_aside(sentences: list[Sentence], source: Path) -> Sentences:
    """A tenth of the distinct sentences serves for validation."""
    distinct = sorted(
        {s.words for s in sentences}, key=lambda words: (zlib.crc32(" ".join(words).encode()), words)
    )
    if len(distinct) < 2:
        raise ValueError(f"{source}: one sentence cannot serve for validation too. Add more, or --dev.")
    aside = set(distinct[::10])
    return Sentences(
        [s for s in sentences if s.words not in aside], [s for s in sentences if s.words in aside]
    )


def warn_of_repeats(data: Sentences, test: list[Sentence]) -> None:
    seen = {sentence.words for sentence in data.training}
    for split, sentences in (("validation", data.validation), ("test", test)):
        warn_if_seen([s.words in seen for s in sentences if any(s.tags)], f"{split} sentences")
