"""`seqjax waveform`: a tanh RNN, a GRU and an LSTM of equal size as models of raw speech."""

import jax

from seqjax.data import Splits, write_audio
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.runs import Run
from seqjax.tasks.sounds import fingerprint, fsdd
from seqjax.tasks.terminal import show
from seqjax.tasks.waveform.model import AHEAD, Synthesizer, autoregression, cut
from seqjax.tasks.waveform.options import Options
from seqjax.tasks.waveform.splits import describe, own_splits, thinned
from seqjax.tasks.waveform.training import learn

SAMPLE = "sample.wav"
HIDDEN_SIZES = {"tanh": 400, "gru": 227, "lstm": 195}  # each cell has about 169,000 parameters
MOST_VALIDATION, MOST_TEST, MOST_FITTED = 512, 8_192, 32_768  # sequences; the last for the autoregression
UNIT = f"nats a step of {AHEAD} samples, standardised with the training sound's mean and standard deviation"


class Waveform(Task[Options, Splits, Synthesizer]):
    name, model_class, outputs, needs_folder = "waveform", Synthesizer, (SAMPLE,), True

    def read(self) -> Splits:
        return fsdd(dequantize=True) if self.options.data == "fsdd" else own_splits(str(self.options.data))

    def fingerprint(self, data: Splits) -> object:
        return fingerprint(data)

    def train(self, data: Splits, folder: Run) -> Synthesizer:
        sound = describe(data.training)
        training, validation, test = (
            cut([r.samples for r in s], sound["mean"], sound["scale"]) for s in data
        )
        validation, test = thinned(validation, MOST_VALIDATION), thinned(test, MOST_TEST)
        models, results = {}, {}
        for cell in [self.options.cell] if self.options.cell else HIDDEN_SIZES:
            settings = {"cell": cell, "hidden_size": HIDDEN_SIZES[cell], **sound}
            models[cell], result = learn(settings, training, validation, self.options, folder)
            results[cell] = {"test": models[cell].score(test)} | result

        scores = autoregression(thinned(training, MOST_FITTED), test, validation)
        linear = {"autoregression": {"test": scores[0], "validation": scores[1]}}
        chosen = folder.choose(results, maximize=False, unit=UNIT, **linear)
        show("", f"Negative log-likelihood, in {UNIT}:", f"  {'':<14} {'validation':>10} {'test':>8}")
        for name, result in (linear | results).items():
            show(f"  {name:<14} {result['validation']:>10.3f} {result['test']:>8.3f}")
        return models[chosen]

    def measures(self, model: Synthesizer) -> Measures:
        return Measures("nats a step", "nats a step")

    def use(self, model: Synthesizer, folder: Run) -> None:
        samples = model.sample(jax.random.key(self.options.seed), self.options.seconds)
        write_audio(folder.path / SAMPLE, samples, model.rate)
        show(f"sample: {folder.path / SAMPLE}")
