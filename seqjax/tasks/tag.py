"""`seqjax tag`: train a part-of-speech tagger on CoNLL-U files, or tag a file with a saved one."""

import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import optax
from flax import nnx

from seqjax import train
from seqjax.data import Sentence, Vocabulary, read_conllu, write_conllu
from seqjax.tasks.options import TaskOptions, named_files, saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.tag_corpus import Batch, vocabularies
from seqjax.tasks.tag_model import Tagger, loss
from seqjax.tasks.terminal import show, warn_if_seen

LEARNING_RATE, WEIGHT_DECAY, MOST_FINE_TAGS = 1e-2, 0.15, 128
SIZES = {
    "embedding_size": 48,
    "character_size": 32,
    "spelling_size": 48,
    "hidden_size": 96,
    "num_layers": 2,
    "dropout": 0.25,
}
NETWORKS = {"quick": 1, "best": 5}  # by preset


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train a word and character BiLSTM to tag parts of speech, and write OUT/test.conllu with its UPOS."""

    data: str | None = None
    """A named data set, in place of your own files: ud-english-ewt or ud-korean-gsd."""
    train: Path | None = None
    """The CoNLL-U file to learn from, plain or gzipped."""
    dev: Path | None = None
    """The file that chooses the best epoch. By default a tenth of --train is set aside."""
    test: Path | None = None
    """The file to tag. It needs no labels."""
    crf: bool = False
    """Choose a sentence's tags together, with a linear-chain CRF."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "crf")
    SOURCES: ClassVar[tuple[str, ...]] = ("data", "train", "model")


def run(options: Options) -> None:
    files = choose_files(options)
    splits = {split: read_conllu(path) for split, path in files.items()}  # a bad file fails before training
    metrics: dict[str, Any] = {}
    if options.model:
        tagger = train.load_model(saved_model(options.model), Tagger)
        folder = Run("tag", options, data=str(options.model))
    else:
        training, validation = learning_sets(splits, files)
        data = [[(s.words, s.tags, s.fine_tags) for s in part] for part in (training, validation)]
        folder = Run("tag", options, data)
        tagger, metrics = learn(training, validation, options, folder)
        folder.keep("tagger")
        show(f"validation accuracy  {metrics['validation']:.2%}")
        show(f"model                {folder.path / 'model.npz'}")
    score = tag_file(tagger, splits["test"], folder.path / "test.conllu") if "test" in splits else None
    folder.finish(test=score, **metrics)


def tag_file(tagger: Tagger, sentences: list[Sentence], path: Path) -> float | None:
    """Write the sentences with their predicted tags, and give the accuracy if they had labels."""
    tags = tagger.tag([sentence.words for sentence in sentences])
    write_conllu(path, map(Sentence.with_tags, sentences, tags))
    score = accuracy(itertools.chain.from_iterable(tags), sentences)
    show(f"test accuracy        {'none: the file has no labels' if score is None else f'{score:.2%}'}")
    show(f"tagged file          {path}")
    return score


def choose_files(options: Options) -> dict[str, Path]:
    if options.model and (options.dev or not options.test):
        raise ValueError("--model tags a file without training. Give --test FILE, and no --dev.")
    named = named_files(options.data) if options.data else {}
    return named | {split: path for split in ("train", "dev", "test") if (path := getattr(options, split))}


def learning_sets(
    splits: dict[str, list[Sentence]], files: dict[str, Path]
) -> tuple[list[Sentence], list[Sentence]]:
    """The labelled sentences for training and for validation."""
    labelled = {split: [s for s in sentences if any(s.tags)] for split, sentences in splits.items()}
    for split in ("train", "dev"):
        if labelled.get(split) == []:
            raise ValueError(
                f"{files[split]}: --{split} needs UPOS tags in column 4, got none. Is it for --test?"
            )
    training, validation = labelled["train"], labelled.get("dev")
    if validation is None:
        distinct = sorted(
            {s.words for s in training}, key=lambda words: (zlib.crc32(" ".join(words).encode()), words)
        )
        if len(distinct) < 2:
            raise ValueError(
                f"{files['train']}: one sentence cannot serve for validation too. Add more, or --dev."
            )
        aside = set(distinct[::10])
        training, validation = ([s for s in training if (s.words in aside) == side] for side in (False, True))

    seen = {sentence.words for sentence in training}
    for split, sentences in (("validation", validation), ("test", labelled.get("test", []))):
        warn_if_seen([sentence.words in seen for sentence in sentences], f"{split} sentences")
    return training, validation


def learn(
    training: list[Sentence], validation: list[Sentence], options: Options, folder: Run
) -> tuple[Tagger, dict]:
    settings, labels = settings_and_labels(training)
    settings |= {"cell": options.cell or "lstm", "crf": options.crf, "networks": NETWORKS[options.preset]}
    tagger = Tagger(**settings, rngs=nnx.Rngs(options.seed))
    corpus, held_out = (tagger.encode([s.words for s in part]) for part in (training, validation))

    def batches(epoch: int) -> list[Batch]:
        shuffled = corpus.training_batches(np.random.default_rng([options.seed, epoch]))
        return [batch | {"labels": labels[:, batch["positions"]]} for batch in shuffled]

    def validate(tagger: Tagger) -> float | None:
        return accuracy(tagger.predict(held_out), validation)

    epochs = options.epochs or default_epochs(len(corpus.text))
    schedule = train.warmup_then_decay(LEARNING_RATE, steps=epochs * len(batches(0)))
    optimizer = optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY)
    recipe = {"optimizer": optimizer, "epochs": epochs, "validate": validate}
    return tagger, folder.fit("tagger", tagger, settings, loss, batches, **recipe)


def settings_and_labels(training: list[Sentence]) -> tuple[dict[str, Any], np.ndarray]:
    """A `Tagger`'s arguments for these sentences, and each running word's tag and fine tag, as ids."""
    words, tags = [w for s in training for w in s.words], [tag for s in training for tag in s.tags]
    fine_tags = [tag and outer_parts(tag) for s in training for tag in s.fine_tags]
    settings: dict[str, Any] = {
        **vocabularies(words),
        "tags": Vocabulary.build(filter(None, tags), unknown=None),
        "fine_tags": Vocabulary.build(filter(None, fine_tags), max_size=MOST_FINE_TAGS),
        **SIZES,
    }
    return settings, np.stack(
        [label_ids(tags, settings["tags"]), label_ids(fine_tags, settings["fine_tags"])]
    )


def default_epochs(words: int) -> int:
    """Half as many for four times the words.

    >>> default_epochs(50_000), default_epochs(200_000)
    (22, 11)
    """
    return int(np.clip(round(4_900 / words**0.5), 3, 60))


def outer_parts(fine_tag: str) -> str:
    """Where XPOS has a tag for each morpheme, the stem's and the ending's make a set small enough to learn.

    >>> outer_parts("NNG+XSV+EC"), outer_parts("VBZ")
    ('NNG+EC', 'VBZ')
    """
    return re.sub(r"\+.*\+", "+", fine_tag)


def label_ids(tags: Sequence[str | None], vocabulary: Vocabulary) -> np.ndarray:
    """-1 marks a word without a label."""
    ids = np.full(len(tags), -1, np.int32)
    ids[[tag is not None for tag in tags]] = vocabulary.encode(filter(None, tags))
    return ids


def accuracy(predicted: Iterable[str], sentences: Sequence[Sentence]) -> float | None:
    """The fraction of labelled running words that are tagged right; None if no word has a label."""
    labels = (tag for sentence in sentences for tag in sentence.tags)
    hits = [tag == label for tag, label in zip(predicted, labels, strict=True) if label is not None]
    return sum(hits) / len(hits) if hits else None
