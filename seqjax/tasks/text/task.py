"""`seqjax text`: from Markov models to the LSTM, each predicting the next character of a text."""

import hashlib

from seqjax.data import Vocabulary, replacing
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.next_step import evaluate
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show
from seqjax.tasks.text.model import Writer
from seqjax.tasks.text.options import Options
from seqjax.tasks.text.splits import CONTEXT, Texts, excerpts, in_windows, read, split, warn_of_repeats
from seqjax.tasks.text.training import kinds_to_compare, learn_kind

SAMPLE = "sample.txt"
MOST_COUNTED = 10_000_000  # characters, for the vocabulary


class Text(Task[Options, Texts, Writer]):
    name, model_class, outputs = "text", Writer, (SAMPLE,)

    def read(self) -> Texts:
        texts = split(read(str(self.options.data)))
        warn_of_repeats(texts)
        return texts

    def fingerprint(self, data: Texts) -> object:
        return [hashlib.sha256(part.encode()).hexdigest() for part in (data.training, data.validation)]

    def train(self, data: Texts, folder: Run) -> Writer:
        counted = "".join(excerpts(data.training, seed=0, most=MOST_COUNTED))
        characters = Vocabulary.build(counted, max_size=4_000)
        test = characters.encode(data.test)
        models, results = {}, {}
        for kind in kinds_to_compare(self.options):
            model, result = learn_kind(kind, characters, data, self.options, folder)
            scores = {"test": evaluate(model, [test]), "test_in_windows": evaluate(model, in_windows(test))}
            models[kind], results[kind] = model, scores | result

        chosen = folder.choose(results)
        show("", "Negative log-likelihood of the end of the text, in nats a character:")
        for kind, result in results.items():
            windowed = f"{result['test_in_windows']:.3f} in windows of {CONTEXT}"
            show(f"  {kind:<7} {result['test']:.3f}  ({result['parameters']:,} parameters)  {windowed}")
        show("")
        return models[chosen]

    def measures(self, model: Writer) -> Measures:
        return Measures("nats a character", "nats a character")

    def use(self, model: Writer, folder: Run) -> None:
        options = self.options
        sample = model.write(
            options.prompt, options.length, seed=options.seed, temperature=options.temperature
        )
        show(*sample.expandtabs().split("\n"))
        with replacing(folder.path / SAMPLE) as file:
            file.write(sample.encode(errors="surrogateescape"))  # a prompt may hold bytes that are not UTF-8
