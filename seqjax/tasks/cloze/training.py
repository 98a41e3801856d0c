"""How `seqjax cloze` trains and scores a model."""

import jax
import numpy as np
import optax
from flax import nnx

from seqjax import heads, train
from seqjax.tasks.cloze.model import Filler
from seqjax.tasks.cloze.options import Options
from seqjax.tasks.runs import Run

ROWS, WINDOW, HOLES = 32, 60, 9  # a batch is windows of text, with 15% of each hidden
EPOCHS, LEARNING_RATE = 8, 1e-2
STEPS_PER_EPOCH = 40, 150  # at least and at most; between them, an epoch reads as much as the text holds


Batch = tuple[np.ndarray, np.ndarray]  # character ids [rows, WINDOW], and the positions to hide [rows, HOLES]


def learn(
    name: str, settings: dict, training: np.ndarray, validation: np.ndarray, options: Options, folder: Run
) -> tuple[Filler, dict]:
    steps = int(np.clip(len(training) // (ROWS * WINDOW), *STEPS_PER_EPOCH))

    def batches(epoch: int) -> list[Batch]:
        rng = np.random.default_rng([options.seed, epoch])
        starts = rng.integers(len(training) - WINDOW + 1, size=(steps, ROWS, 1))
        return [(training[start + np.arange(WINDOW)], draw_holes(rng, ROWS)) for start in starts]

    epochs = options.epochs or EPOCHS
    optimizer = optax.adamw(
        train.warmup_then_decay(LEARNING_RATE, epochs * steps), b2=0.98, weight_decay=0.05
    )
    model = Filler(**settings, rngs=nnx.Rngs(options.seed))
    return model, folder.fit(
        name,
        model,
        settings,
        loss,
        batches,
        optimizer=optimizer,
        epochs=epochs,
        validate=lambda m: accuracy(m, validation),
    )


def draw_holes(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Distinct positions in each window, every one as likely as any other."""
    return rng.random((rows, WINDOW)).argsort()[:, :HOLES]


def loss(model: Filler, batch: Batch) -> jax.Array:
    ids, holes = batch
    return heads.cross_entropy(model(ids, holes), ids[np.arange(len(ids))[:, None], holes])


def accuracy(model: Filler, ids: np.ndarray) -> float:
    """The fraction of holes guessed right. Every model meets the same ones; an unseen character is a miss."""
    rows, rng = 4 * ROWS, np.random.default_rng(0)
    line_end, hits = model.characters.encode("\n"), []
    count = -(-len(ids) // (rows * WINDOW))
    for windows in np.resize(ids, (count, rows, WINDOW)):  # the text starts again to fill the last batch
        holes = draw_holes(rng, rows)
        hidden = np.take_along_axis(windows, holes, axis=1)
        hits.append((model.guess(windows, holes).argmax(-1) == hidden)[hidden != line_end])
    return float(np.concatenate(hits).mean())
