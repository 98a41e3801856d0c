"""`seqjax waveform`: a tanh RNN, a GRU and an LSTM of equal size as models of raw speech."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

from seqjax import train
from seqjax.data import (
    FINEST_STEP,
    Recording,
    Splits,
    read_recordings,
    split_recordings,
    warn_of_files,
    write_audio,
)
from seqjax.tasks.options import saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.sounds import SoundOptions, fingerprint, fsdd
from seqjax.tasks.terminal import show
from seqjax.tasks.waveform_model import AHEAD, CONTEXT, ROWS, Sequences, Synthesizer, autoregression, cut

HIDDEN_SIZES = {"tanh": 400, "gru": 227, "lstm": 195}  # each cell has about 169,000 parameters
LEARNING_RATES = {"tanh": 1e-3, "gru": 3e-3, "lstm": 3e-3}
EPOCHS, STEPS_PER_EPOCH = {"quick": 5, "best": 25}, 150
MOST_VALIDATION, MOST_TEST, MOST_FITTED = 512, 8_192, 32_768  # sequences; the last for the autoregression
ENOUGH_FILES, LONGEST_SAMPLE = 10, 60
UNIT = f"nats a step of {AHEAD} samples, standardised with the training sound's mean and standard deviation"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(SoundOptions):
    """Compare Chung et al.'s models of raw sound, and write a sample of the best to OUT/sample.wav."""

    seconds: float = 2.0
    """The length of the sample."""

    def check(self) -> None:
        super().check()
        if not 0 < self.seconds <= LONGEST_SAMPLE:
            raise ValueError(f"--seconds must be above 0 and at most {LONGEST_SAMPLE}, got {self.seconds}.")


def run(options: Options) -> None:
    if options.model:
        model = train.load_model(saved_model(options.model), Synthesizer)
        folder = Run("waveform", options, data=str(options.model))
        folder.finish(test=None)
    else:
        splits = fsdd(dequantize=True) if options.data == "fsdd" else own_splits(str(options.data))
        folder = Run("waveform", options, fingerprint(splits))
        model = compare(splits, options, folder)
    write_audio(
        folder.path / "sample.wav", model.sample(jax.random.key(options.seed), options.seconds), model.rate
    )
    show(f"sample: {folder.path / 'sample.wav'}")


def own_splits(path: str) -> Splits:
    """Whole files are held out if there are enough; else the last two tenths of each."""
    recordings = long_enough(read_recordings(path, dequantize=True), CONTEXT + AHEAD, path)
    if recordings and max(np.ptp(r.samples) for r in recordings) <= 2 * FINEST_STEP:
        raise ValueError(f"{path}: expected sound to learn from, got only silence. Check the recordings.")
    if len(recordings) >= ENOUGH_FILES:
        return split_recordings(recordings, path)
    parts = [split_in_time(r) for r in long_enough(recordings, 10 * (CONTEXT + AHEAD), path)]
    if not parts:
        raise ValueError(
            f"{path}: too little sound to learn from and to hold out: no file has {10 * (CONTEXT + AHEAD)} "
            "samples. Give some seconds, or more."
        )
    return Splits(*map(list, zip(*parts, strict=True)))


def long_enough(recordings: list[Recording], fewest: int, source: str) -> list[Recording]:
    warn_of_files(source, [r.name for r in recordings if len(r.samples) < fewest], f"under {fewest} samples")
    return [r for r in recordings if len(r.samples) >= fewest]


def split_in_time(recording: Recording) -> list[Recording]:
    tenth = len(recording.samples) // 10
    return [recording._replace(samples=part) for part in np.split(recording.samples, [-2 * tenth, -tenth])]


def compare(splits: Splits, options: Options, folder: Run) -> Synthesizer:
    """Train and score each cell, and give the model that is best on validation."""
    sound = describe(splits.training)
    training, validation, test = (cut([r.samples for r in s], sound["mean"], sound["scale"]) for s in splits)
    validation, test = thinned(validation, MOST_VALIDATION), thinned(test, MOST_TEST)
    models, results = {}, {}
    for cell in [options.cell] if options.cell else HIDDEN_SIZES:
        settings = {"cell": cell, "hidden_size": HIDDEN_SIZES[cell], **sound}
        models[cell], result = learn(settings, training, validation, options, folder)
        results[cell] = {"test": models[cell].score(test)} | result

    scores = autoregression(thinned(training, MOST_FITTED), test, validation)
    linear = {"autoregression": {"test": scores[0], "validation": scores[1]}}
    chosen = folder.choose(results, maximize=False, unit=UNIT, **linear)
    results = linear | results
    show("", f"Negative log-likelihood, in {UNIT}:", f"  {'':<14} {'validation':>10} {'test':>8}")
    show(*(f"  {name:<14} {r['validation']:>10.3f} {r['test']:>8.3f}" for name, r in results.items()))
    return models[chosen]


def describe(recordings: list[Recording]) -> dict[str, Any]:
    """Their rate, and the mean and standard deviation of all their samples."""
    sizes = [len(r.samples) for r in recordings]
    mean = float(np.average([r.samples.mean() for r in recordings], weights=sizes))
    variance = float(np.average([np.square(r.samples - mean).mean() for r in recordings], weights=sizes))
    return {"rate": recordings[0].rate, "mean": mean, "scale": variance**0.5}


def thinned(sequences: Sequences, most: int) -> Sequences:
    """At most `most` of them, evenly spread."""
    count = len(sequences.lengths)
    return sequences.take(np.linspace(0, count - 1, min(count, most)).round().astype(int))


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
