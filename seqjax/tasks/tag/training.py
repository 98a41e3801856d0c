"""How `seqjax tag` trains a model."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optax
from flax import nnx

from seqjax import train
from seqjax.data import Sentence, Vocabulary
from seqjax.tasks.runs import Run
from seqjax.tasks.tag.corpus import Batch, Corpus, vocabularies
from seqjax.tasks.tag.entities import all_tags, scheme_of, well_formed
from seqjax.tasks.tag.model import Tagger, by_sentence, loss
from seqjax.tasks.tag.options import Options
from seqjax.tasks.tag.pretrained import Pretrained
from seqjax.tasks.tag.scoring import accuracy, are_entity_tags, entity_f1, labels_of
from seqjax.tasks.tag.splits import Sentences

LEARNING_RATE, WEIGHT_DECAY, MOST_FINE_TAGS = 1e-2, 0.15, 128
SIZES = {
    "embedding_size": 48,
    "character_size": 32,
    "spelling_size": 48,
    "hidden_size": 96,
    "num_layers": 2,
    "dropout": 0.25,
}
# Few words are entities, and most of those in new text are new. So that model is smaller and has more noise.
ENTITY_SIZES = {"num_layers": 1, "dropout": 0.4}
ENTITY_WORD_DROPOUT, ENTITY_AVERAGE = 0.2, 0.995
NETWORKS = {"quick": 1, "best": 5}  # by preset
BONUSES = 0.0, 0.5, 1.0, 2.0, 3.0, 4.0  # in nats, for each entity that is found


def learn(
    data: Sentences, pretrained: Pretrained | None, options: Options, folder: Run
) -> tuple[Tagger, dict[str, Any]]:
    settings, labels = settings_and_labels(data.training)
    settings = {"cell": options.cell or "lstm", "crf": options.crf, **settings}
    settings |= {"networks": NETWORKS[options.preset], "vector_size": pretrained.size if pretrained else 0}
    tagger = Tagger(**settings, rngs=nnx.Rngs(options.seed))
    corpus, held_out = (tagger.encode([s.words for s in part], pretrained) for part in data)

    def batches(epoch: int) -> Iterator[Batch]:
        rng = np.random.default_rng([options.seed, epoch])
        for batch in corpus.training_batches(rng, ENTITY_WORD_DROPOUT if tagger.scheme else 0.0):
            yield batch | corpus.vectors_of(batch) | {"labels": labels[:, batch["positions"]]}

    def finished(tagger: Tagger) -> Tagger:
        """With its bonus, and with the vectors that each step and checkpoint would otherwise copy."""
        copy = nnx.clone(tagger)
        if tagger.scheme:
            copy.add_bonus(best_bonus(tagger, held_out, data.validation)[1])
        copy.pretrained = pretrained
        return copy

    def validate(tagger: Tagger) -> float:
        if tagger.scheme:
            return best_bonus(tagger, held_out, data.validation)[0]
        return accuracy(by_sentence(tagger.predict(held_out), words_of(data.validation)), data.validation)

    epochs = options.epochs or default_epochs(len(corpus.text))
    schedule = train.warmup_then_decay(LEARNING_RATE, steps=epochs * sum(1 for _ in batches(0)))
    optimizer = optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY)
    recipe: dict[str, Any] = {
        "optimizer": optimizer,
        "epochs": epochs,
        "validate": validate,
        "finished": finished,
    }
    recipe["average"] = ENTITY_AVERAGE if tagger.scheme else None
    settings["vector_words"] = pretrained.words if pretrained else None
    metrics = folder.fit("tagger", tagger, settings, loss, batches, **recipe)
    return finished(tagger), metrics


def best_bonus(tagger: Tagger, corpus: Corpus, sentences: list[Sentence]) -> tuple[float, float]:
    """The highest entity F1 that one of `BONUSES` gives, and that bonus.

    The likeliest tags miss most of the entities that a model is unsure of, and F1 would reward a guess.
    """
    words = words_of(sentences)
    each = tagger.predict_with_bonuses(corpus, BONUSES)
    scores = [entity_f1(by_sentence(tags, words), sentences)[0].f1 for tags in each]
    return max(scores), BONUSES[np.argmax(scores)]


def words_of(sentences: list[Sentence]) -> list[tuple[str, ...]]:
    return [sentence.words for sentence in sentences]


def settings_and_labels(training: list[Sentence]) -> tuple[dict[str, Any], np.ndarray]:
    """A `Tagger`'s arguments for these sentences, and each running word's tag and fine tag, as ids."""
    words, labels = [w for s in training for w in s.words], labels_of(training)
    settings: dict[str, Any] = {**vocabularies(words), **SIZES}
    tags: list[str | None]
    if are_entity_tags(labels):
        scheme = scheme_of(labels)
        tags = [tag for s in training for tag in well_formed(labels_of([s]), scheme)]
        settings |= {"tags": all_tags(labels, scheme), "scheme": scheme, "crf": True, **ENTITY_SIZES}
        fine_tags = [tag and tag[0] for tag in tags]  # where entities are, whatever their type
    else:
        tags = [tag for s in training for tag in s.tags]
        settings |= {"tags": Vocabulary.build(labels, unknown=None)}
        fine_tags = [tag and outer_parts(tag) for s in training for tag in s.fine_tags]
    settings["fine_tags"] = Vocabulary.build(filter(None, fine_tags), max_size=MOST_FINE_TAGS)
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
