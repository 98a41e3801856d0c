"""The baseline for entities: CRFsuite with the usual features, scored by seqeval.

python -m benchmarks.crfsuite
"""

import collections
import itertools
import re
import tempfile

import numpy as np

from seqjax import heads
from seqjax.data import dataset_files, pad, read_columns
from seqjax.tasks.tag.training import BONUSES

REGULARISERS = list(itertools.product([0.0, 0.1], [0.001, 0.01, 0.1]))  # L1 and L2
ITERATIONS = 100


def word_features(word):
    shape = re.sub(r"(.)\1+", r"\1", re.sub(r"\d", "0", re.sub("[a-z]", "x", re.sub("[A-Z]", "X", word))))
    flags = {"upper": word.isupper(), "title": word.istitle(), "digit": word.isdigit()}
    return [f"word={word.lower()}", f"shape={shape}", *(name for name, is_so in flags.items() if is_so)]


def features(words):
    """Each word's affixes, and the form, shape and case of it and of two neighbours on either side."""
    around = [["start"]] * 2 + [word_features(word) for word in words] + [["end"]] * 2
    return [
        [
            "bias",
            *(f"prefix={word.lower()[:n]}" for n in (1, 2, 3)),
            *(f"suffix={word.lower()[-n:]}" for n in (1, 2, 3, 4)),
            *(f"{offset - 2}:{feature}" for offset in range(5) for feature in around[index + offset]),
        ]
        for index, word in enumerate(words)
    ]


def train(trainer, l1, l2):
    import pycrfsuite

    trainer.set_params(
        {"c1": l1, "c2": l2, "max_iterations": ITERATIONS, "feature.possible_transitions": True}
    )
    tagger = pycrfsuite.Tagger()
    with tempfile.TemporaryDirectory() as folder:
        trainer.train(f"{folder}/model")
        tagger.open(f"{folder}/model")
    return tagger


def tags_with_bonuses(tagger, sentences):
    """For each of `seqjax tag`'s bonuses for an entity, the best tags by CRFsuite's weights."""
    model, tags = tagger.info(), tagger.labels()
    weights = collections.defaultdict(lambda: np.zeros(len(tags)))
    for (feature, tag), weight in model.state_features.items():
        weights[feature][tags.index(tag)] = weight
    pairs = np.array([[model.transitions.get((a, b), 0) for b in tags] for a in tags])
    transitions = heads.Transitions(np.zeros(len(tags)), pairs, np.zeros(len(tags)))
    logits, lengths = pad(
        [np.array([sum(weights[f] for f in word) for word in words]) for words in sentences]
    )
    for bonus in BONUSES:
        scores = logits + bonus * np.array([tag.startswith("B") for tag in tags])
        paths = np.asarray(heads.crf_viterbi(scores, transitions, lengths=lengths))
        yield [[tags[index] for index in path[:length]] for path, length in zip(paths, lengths, strict=True)]


def measure(data="wnut17"):
    """CRFsuite's entity F1 as it is, and with a bonus. Validation chooses that and the regularisers."""
    import pycrfsuite
    from seqeval.metrics import f1_score

    splits = {split: read_columns(path) for split, path in dataset_files(data).items()}
    inputs = {split: [features(s.words) for s in sentences] for split, sentences in splits.items()}
    labels = {split: [list(s.tags) for s in sentences] for split, sentences in splits.items()}
    trainer = pycrfsuite.Trainer(verbose=False)
    for x, y in zip(inputs["train"], labels["train"], strict=True):
        trainer.append(x, y)

    def scores(dev, test):
        return {
            "validation": float(f1_score(labels["dev"], dev)),
            "test": float(f1_score(labels["test"], test)),
        }

    results = {"plain": [], "bonus": []}
    for regularisers in REGULARISERS:
        tagger, held_out = train(trainer, *regularisers), (inputs["dev"], inputs["test"])
        results["plain"].append(scores(*([tagger.tag(x) for x in part] for part in held_out)))
        results["bonus"] += map(scores, *(tags_with_bonuses(tagger, part) for part in held_out))
    return {name: max(each, key=lambda result: result["validation"]) for name, each in results.items()}


if __name__ == "__main__":
    print(measure())
