"""`seqjax music`: Chung et al.'s (2014) comparison of cells on polyphonic music, and samples as MIDI."""

import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax import train
from seqjax.data import KEYS, files_below, read_midi, read_piano_rolls, warn_of_files, write_midi
from seqjax.extras import require
from seqjax.tasks.music_model import Composer, note_log_odds
from seqjax.tasks.next_step import Recipe, evaluate, learn
from seqjax.tasks.options import TaskOptions, named_files, saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show

STEPS_PER_BEAT = {"jsb": 1, "nottingham": 2, "musedata": 2, "piano-midi": 2}  # of the named data sets
CHUNG_SIZES = {"tanh": 100, "gru": 46, "lstm": 36}  # about 20,000 parameters each
CHORALE_STEPS = 14_000  # the size of the training set that the recipes are scaled from
BEST_FOR_LITTLE = {
    "hidden_size": 256,
    "interval_size": 32,
    "note_dropout": 0.2,
    "drop_connect": 0.75,
    "output_dropout": 0.5,
}
BEST_FOR_MUCH = {"hidden_size": 512, "drop_connect": 0.55, "output_dropout": 0.25}
MIDI_SUFFIXES = ".mid", ".midi", ".smf", ".kar", ".rmi"
OPENING, LONGEST_SAMPLE = 4, 100_000

Pieces = list[np.ndarray]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train recurrent networks to predict the next notes, and write a sample to OUT/sample.mid."""

    data: str | None = None
    """jsb, nottingham, musedata, piano-midi, or a folder of MIDI files."""
    steps_per_beat: int = 2
    """The time grid for your own MIDI files: 2 is eighth notes."""
    fraction: float = 1.0
    """The share of the training pieces to learn from."""
    length: int = 128
    """The number of steps to sample."""

    RECIPE: ClassVar[tuple[str, ...]] = (*TaskOptions.RECIPE, "steps_per_beat", "fraction")


def run(options: Options) -> None:
    require("mido", extra="midi")  # before training, not when the sample is written
    if not (0 < options.fraction <= 1 and 0 < options.length <= LONGEST_SAMPLE):
        raise ValueError(
            f"--fraction must be above 0 and at most 1, and --length from 1 to {LONGEST_SAMPLE}; "
            f"got {options.fraction} and {options.length}."
        )
    if options.model:
        composer = train.load_model(saved_model(options.model), Composer)
        folder = Run("music", options, data=str(options.model))
        write_sample(composer, np.zeros((1, KEYS), bool), options, folder)
        folder.finish(test=None)
    else:
        compare(options)


def compare(options: Options) -> None:
    training, validation, test = read_pieces(str(options.data), options.steps_per_beat)
    order = np.random.default_rng(0).permutation(len(training))
    training = [training[index] for index in order[: max(1, round(options.fraction * len(training)))]]
    folder = Run(
        "music", options, data=[[digest(piece) for piece in part] for part in (training, validation)]
    )
    cells = [options.cell] if options.cell else ["lstm"] if options.preset == "best" else list(CHUNG_SIZES)
    models, results = {}, {}
    for cell in cells:
        recipe = recipe_for(cell, options, steps=sum(map(len, training)))
        steps_per_beat = STEPS_PER_BEAT.get(str(options.data), options.steps_per_beat)
        settings = {"cell": cell, "steps_per_beat": steps_per_beat, **recipe.model}
        model = Composer(**settings, rngs=nnx.Rngs(options.seed))
        model.output.bias = nnx.Param(jnp.asarray(note_log_odds(training)))
        result = learn(cell, model, settings, recipe, lambda _: training, validation, folder, options.seed)
        models[cell], results[cell] = model, {"test": evaluate(model, test)} | result

    chosen = folder.choose(results)
    show("", "Negative log-likelihood of the test pieces, in nats a step:")
    show(*(f"  {cell:<5} {r['test']:6.3f}  ({r['parameters']:,} parameters)" for cell, r in results.items()))
    write_sample(models[chosen], validation[0][:OPENING], options, folder)


def recipe_for(cell: str, options: Options, steps: int) -> Recipe:
    """Less music gets more noise, shorter windows and more epochs."""
    scarcity = min(CHORALE_STEPS / steps, 16) ** 0.5
    is_little = steps < 2 * CHORALE_STEPS
    layout: dict[str, Any] = {"rows": 8, "width": 32 if is_little else 64}
    if options.preset == "best":
        model, layout["rows"] = (BEST_FOR_LITTLE, 8) if is_little else (BEST_FOR_MUCH, 16)
        epochs = options.epochs or math.ceil(min(120 * scarcity, 450 * scarcity**2))
        return Recipe(
            model=model, **layout, epochs=epochs, learning_rate=4e-3, weight_decay=0.1, average=0.998
        )
    gentleness = 0.5 if cell == "tanh" else 1
    return Recipe(
        model={"hidden_size": CHUNG_SIZES[cell], "chung": True},
        **layout,
        epochs=options.epochs or math.ceil(np.clip(45, 40 * scarcity, 1_000 * scarcity**2)),
        learning_rate=1e-2 * gentleness,
        weight_decay=0.1 * scarcity,
        weight_noise=min(0.15 * scarcity, 0.2) * gentleness,
    )


def read_pieces(source: str, steps_per_beat: int) -> tuple[Pieces, ...]:
    """The training, validation and test pieces. Of a folder's distinct pieces, a tenth each are held out."""
    if source in STEPS_PER_BEAT:
        return read_piano_rolls(named_files(source)["rolls"])
    if not Path(source).is_dir():
        raise ValueError(
            f"--data must be {', '.join(STEPS_PER_BEAT)} or a folder of MIDI files, got {source}."
        )
    distinct: dict[str, np.ndarray] = {}
    silent, copies = [], []
    for path in files_below(source, MIDI_SUFFIXES):
        piece = read_midi(path, steps_per_beat=steps_per_beat)
        if len(piece) < 2:
            silent.append(path.relative_to(source))
        elif distinct.setdefault(digest(piece), piece) is not piece:
            copies.append(path.relative_to(source))
    warn_of_files(source, silent, "under two steps of pitched notes")
    warn_of_files(source, copies, "the same notes as another file")
    if len(distinct) < 3:
        raise ValueError(
            f"{source}: training, validation and test need three different .mid files, got {len(distinct)}. "
            "Add more."
        )
    pieces, each = [distinct[key] for key in sorted(distinct)], max(1, len(distinct) // 10)
    return pieces[2 * each :], pieces[:each], pieces[each : 2 * each]


def digest(piece: np.ndarray) -> str:
    return hashlib.sha256(piece.tobytes()).hexdigest()


def write_sample(composer: Composer, opening: np.ndarray, options: Options, folder: Run) -> None:
    roll = composer.compose(opening, options.length, options.seed)
    write_midi(folder.path / "sample.mid", roll, steps_per_beat=composer.steps_per_beat)
    show(f"Sample: {folder.path / 'sample.mid'}")
