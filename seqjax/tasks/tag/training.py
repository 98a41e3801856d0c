"""How `seqjax tag` trains and scores a model."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import optax
from flax import nnx

from seqjax import train
from seqjax.data import Sentence, Vocabulary
from seqjax.tasks.runs import Run
from seqjax.tasks.tag.corpus import Batch, vocabularies
from seqjax.tasks.tag.model import Tagger, loss
from seqjax.tasks.tag.options import Options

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
