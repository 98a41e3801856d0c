"""How `seqjax waveform` trains a model."""

from typing import Any

import numpy as np
import optax
from flax import nnx

from seqjax import train
from seqjax.tasks.runs import Run
from seqjax.tasks.waveform.model import ROWS, Sequences, Synthesizer
from seqjax.tasks.waveform.options import Options

LEARNING_RATES = {"tanh": 1e-3, "gru": 3e-3, "lstm": 3e-3}
EPOCHS, STEPS_PER_EPOCH = {"quick": 5, "best": 25}, 150


def learn(
    settings: dict[str, Any], training: Sequences, validation: Sequences, options: Options, folder: Run
) -> tuple[Synthesizer, dict[str, Any]]:
    cell, epochs = settings["cell"], options.epochs or EPOCHS[options.preset]
    order = np.random.default_rng(options.seed).permutation(len(training.lengths))
    steps = min(STEPS_PER_EPOCH, len(order))

    def batches(epoch: int) -> list[Sequences]:
        """Epochs follow one another round one shuffled order, so no sequence repeats before all were seen."""
        places = np.arange(epoch * steps * ROWS, (epoch + 1) * steps * ROWS).reshape(steps, ROWS)
        return [training.take(order[rows % len(order)]) for rows in places]

    model = Synthesizer(**settings, rngs=nnx.Rngs(options.seed))
    return model, folder.fit(
        cell,
        model,
        settings,
        Synthesizer.loss,
        batches,
        optimizer=optax.adam(train.warmup_then_decay(LEARNING_RATES[cell], epochs * steps), b2=0.98),
        epochs=epochs,
        validate=lambda model: model.score(validation),
        maximize=False,
    )
