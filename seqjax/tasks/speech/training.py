"""How `seqjax speech` trains and scores a model."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from seqjax import heads, train
from seqjax.data import Splits
from seqjax.extras import require
from seqjax.tasks.runs import Run
from seqjax.tasks.speech.corpus import Batch, Corpus
from seqjax.tasks.speech.model import Recognizer, spectra_of, split_units
from seqjax.tasks.speech.options import Options

SIZES = {"quick": {"hidden_size": 96, "dropout": 0.0}, "best": {"hidden_size": 128, "dropout": 0.1}}
EPOCHS = {"quick": 11, "best": 26}
LEARNING_RATES, WEIGHT_DECAY = {"lstm": 1e-2, "gru": 6e-3, "tanh": 2e-3}, 0.15


def learn(splits: Splits, options: Options, folder: Run) -> tuple[Recognizer, dict[str, Any]]:
    corpus = Corpus(splits.training, options.units, digits=options.data == "fsdd")
    cell = options.cell or "lstm"
    settings: dict[str, Any] = {
        "labels": corpus.labels,
        "units": options.units,
        "rate": splits.training[0].rate,
        "stride": corpus.stride,
        "cell": cell,
        **SIZES[options.preset],
    }
    recognizer = Recognizer(**settings, rngs=nnx.Rngs(options.seed))
    recognizer.calibrate(corpus.sample(1_000))
    said, spectra = zip(
        *((r.transcript, spectra_of(r.samples, r.rate)) for r in splits.validation), strict=True
    )
    epochs = options.epochs or EPOCHS[options.preset]
    schedule = train.warmup_then_decay(LEARNING_RATES[cell], epochs * corpus.steps_per_epoch)
    return recognizer, folder.fit(
        "model",
        recognizer,
        settings,
        loss,
        lambda epoch: corpus.batches(recognizer, np.random.default_rng([options.seed, epoch])),
        optimizer=optax.adamw(schedule, b2=0.98, weight_decay=WEIGHT_DECAY),
        epochs=epochs,
        average=0.995,
        validate=lambda model: label_error(said, model.read(spectra), options.units),
        maximize=False,
    )


def loss(recognizer: Recognizer, batch: Batch) -> jax.Array:
    steps, lengths, labels, label_lengths = batch
    logits = recognizer(steps, lengths)
    # `Corpus` gives every transcript enough steps, so there is nothing to warn of.
    return heads.ctc_loss(logits, labels, lengths=lengths, label_lengths=label_lengths, warn=False)


def label_error(said: Sequence[str], heard: Sequence[str], units: str) -> float:
    """Insertions, deletions and substitutions for each label said, where that is known."""
    distance = require("rapidfuzz.distance.Levenshtein", extra="audio").distance
    pairs = [(split_units(a, units), split_units(b, units)) for a, b in zip(said, heard, strict=True) if a]
    return sum(distance(a, b) for a, b in pairs) / sum(len(a) for a, _ in pairs)
