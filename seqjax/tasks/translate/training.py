"""How `seqjax translate` trains and scores a model."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from seqjax import heads, train
from seqjax.data import Vocabulary, bucket_batches
from seqjax.tasks.runs import Run
from seqjax.tasks.translate.model import SHORTEST_BUCKET, Translator, closed_ids
from seqjax.tasks.translate.options import Options
from seqjax.tasks.translate.splits import Example, Examples

Batch = dict[str, Any]

LEARNING_RATE, WEIGHT_DECAY, LABEL_SMOOTHING = 8e-3, 0.1, 0.1
TOKENS_PER_BATCH, LARGEST_VOCABULARY = 1024, 16_000
WITHHOLDING = (
    0.5  # how often a source token that occurs once passes as unknown, so that the model meets those
)
SIZES = {"embedding_size": 64, "encoder_size": 96, "encoder_layers": 2, "decoder_size": 128}


class Preset(NamedTuple):
    networks: int
    dropout: float
    effort: int  # the epochs, times the square root of the number of tokens


PRESETS = {"quick": Preset(1, 0.2, 5_000), "best": Preset(3, 0.3, 9_000)}


class Corpus:
    """Encoded examples."""

    def __init__(self, examples: Sequence[Example], model: Translator) -> None:
        self.sources = [closed_ids(example.source, model.sources) for example in examples]
        self.targets = [closed_ids(example.target, model.targets) for example in examples]
        self.lengths = [max(map(len, pair)) for pair in zip(self.sources, self.targets, strict=True)]
        self._is_rare = np.bincount(np.concatenate(self.sources)) == 1

    def batches(self, seed: int | None = None) -> Iterator[Batch]:
        for bucket in bucket_batches(self.lengths, TOKENS_PER_BATCH, seed=seed, shortest=SHORTEST_BUCKET):
            source, lengths = bucket.pad(self.sources)
            target, target_lengths = bucket.pad(self.targets)
            yield {"source": source, "lengths": lengths, "target": target, "target_lengths": target_lengths}

    def training_batches(self, rng: np.random.Generator) -> list[Batch]:
        batches = list(self.batches(int(rng.integers(2**31))))
        for batch in batches:
            source = batch["source"]
            source[self._is_rare[source] & (rng.random(source.shape) < WITHHOLDING)] = 0
        return batches


def learn(data: Examples, options: Options, folder: Run) -> tuple[Translator, dict[str, Any]]:
    settings = settings_for(data.training, options)
    model = Translator(**settings, rngs=nnx.Rngs(options.seed))
    corpus, held_out = Corpus(data.training, model), list(Corpus(data.validation, model).batches())

    def batches(epoch: int) -> list[Batch]:
        return corpus.training_batches(np.random.default_rng([options.seed, epoch]))

    epochs = options.epochs or default_epochs(sum(corpus.lengths), options.preset)
    schedule = train.warmup_then_decay(LEARNING_RATE, steps=epochs * len(batches(0)))
    optimizer = optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY)
    recipe = {"optimizer": optimizer, "epochs": epochs, "validate": lambda model: errors(model, held_out)}
    history = folder.fit("translator", model, settings, loss, batches, maximize=False, **recipe)["history"]
    wrong = history["validation_metrics"]["wrong sequences"][history["best_epoch"]]
    return model, {"validation": wrong, "history": history}


def settings_for(training: list[Example], options: Options) -> dict[str, Any]:
    """A `Translator`'s arguments for these examples."""
    sources, targets = zip(*training, strict=True)
    source_lengths, target_lengths = (np.array([*map(len, side)]) for side in (sources, targets))
    stretch = float(target_lengths.sum() / source_lengths.sum())
    return {
        "sources": Vocabulary.build(
            (token for each in sources for token in each), max_size=LARGEST_VOCABULARY
        ),
        "targets": Vocabulary.build(
            (token for each in targets for token in each), max_size=LARGEST_VOCABULARY
        ),
        "source_units": options.source,
        "target_units": options.target,
        "stretch": stretch,
        "slack": math.ceil((target_lengths - stretch * source_lengths).max()) + 2,
        "networks": PRESETS[options.preset].networks,
        "dropout": PRESETS[options.preset].dropout,
        "cell": options.cell or "lstm",
        **SIZES,
    }


def default_epochs(tokens: int, preset: str) -> int:
    """Half as many for four times the tokens.

    >>> default_epochs(62_500, "quick"), default_epochs(250_000, "quick")
    (20, 10)
    """
    return int(np.clip(round(PRESETS[preset].effort / tokens**0.5), 3, 100))


def loss(model: Translator, batch: Batch) -> jax.Array:
    target, lengths = batch["target"], batch["target_lengths"]
    losses = []
    for network in model.networks:
        logits = network(network.encode(batch["source"], batch["lengths"]), model.shifted(target), lengths)
        losses.append(heads.cross_entropy(logits, target, lengths=lengths, label_smoothing=LABEL_SMOOTHING))
    return jnp.stack(losses).mean()


def errors(model: Translator, batches: list[Batch]) -> tuple[float, dict[str, float]]:
    """The share of wrong tokens, each guessed after the right ones; and that of sequences with any.

    The second is the error of greedy decoding. The first tells epochs apart even if no sequence is right.
    """
    graph, state = nnx.split(model)
    mistakes = np.concatenate([_mistakes(graph, state, batch) for batch in batches])
    lengths = np.concatenate([batch["target_lengths"] for batch in batches])
    return mistakes.sum() / lengths.sum(), {"wrong sequences": float(np.mean(mistakes[lengths > 0] > 0))}


@jax.jit
def _mistakes(graph: Any, state: Any, batch: Batch) -> jax.Array:
    model, target, lengths = nnx.merge(graph, state), batch["target"], batch["target_lengths"]
    guesses = model(batch["source"], batch["lengths"], model.shifted(target), lengths).argmax(-1)
    is_wrong = (guesses != target) | (target == 0)  # to guess "unknown" is never right
    return (is_wrong & (jnp.arange(target.shape[1]) < lengths[:, None])).sum(1)
