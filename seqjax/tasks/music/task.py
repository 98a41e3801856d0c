"""`seqjax music`: Chung et al.'s (2014) comparison of cells on polyphonic music, and samples as MIDI."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax.data import KEYS, write_midi
from seqjax.extras import require
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.music.model import Composer, note_log_odds
from seqjax.tasks.music.options import Options
from seqjax.tasks.music.splits import STEPS_PER_BEAT, Pieces, digest, read_pieces
from seqjax.tasks.music.training import cells_to_compare, recipe_for
from seqjax.tasks.next_step import evaluate, learn
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show

SAMPLE = "sample.mid"
OPENING = 4  # after training, the sample continues this many steps of a validation piece


class Music(Task[Options, Pieces, Composer]):
    name, model_class, outputs, needs_folder = "music", Composer, (SAMPLE,), True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        require("mido", extra="midi")  # before training, not when the sample is written
        self.opening = np.zeros((1, KEYS), bool)

    def read(self) -> Pieces:
        pieces = read_pieces(str(self.options.data), self.options.steps_per_beat)
        order = np.random.default_rng(0).permutation(len(pieces.training))
        count = max(1, round(self.options.fraction * len(order)))
        return pieces._replace(training=[pieces.training[index] for index in order[:count]])

    def fingerprint(self, data: Pieces) -> object:
        return [[digest(piece) for piece in part] for part in (data.training, data.validation)]

    def train(self, data: Pieces, folder: Run) -> Composer:
        options, (training, validation, test) = self.options, data
        steps_per_beat = STEPS_PER_BEAT.get(str(options.data), options.steps_per_beat)
        models, results = {}, {}
        for cell in cells_to_compare(options):
            recipe = recipe_for(cell, options, steps=sum(map(len, training)))
            settings = {"cell": cell, "steps_per_beat": steps_per_beat, **recipe.model}
            model = Composer(**settings, rngs=nnx.Rngs(options.seed))
            model.output.bias = nnx.Param(jnp.asarray(note_log_odds(training)))
            result = learn(
                cell, model, settings, recipe, lambda _: training, validation, folder, options.seed
            )
            models[cell], results[cell] = model, {"test": evaluate(model, test)} | result

        chosen = folder.choose(results)
        show("", "Negative log-likelihood of the test pieces, in nats a step:")
        for cell, result in results.items():
            show(f"  {cell:<5} {result['test']:6.3f}  ({result['parameters']:,} parameters)")
        self.opening = validation[0][:OPENING]
        return models[chosen]

    def measures(self, model: Composer) -> Measures:
        return Measures("nats a step", "nats a step")

    def use(self, model: Composer, folder: Run) -> None:
        roll = model.compose(self.opening, self.options.length, self.options.seed)
        write_midi(folder.path / SAMPLE, roll, steps_per_beat=model.steps_per_beat)
        show(f"Sample: {folder.path / SAMPLE}")
