"""`seqjax translate`: learn to turn one text into another, or translate a file with a saved model."""

from collections.abc import Sequence

from seqjax.data import Pair, read_pairs, replacing, write_pairs
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show, warn_if_seen
from seqjax.tasks.translate.model import Translator
from seqjax.tasks.translate.options import Options
from seqjax.tasks.translate.picture import draw_attention
from seqjax.tasks.translate.splits import Examples, read_examples, set_aside, warn_of_new_words
from seqjax.tasks.translate.training import learn
from seqjax.tasks.translate.units import Units, split

TRANSLATED, PICTURE = "test.tsv", "attention.png"


class Translate(Task[Options, Examples, Translator]):
    name, model_class, outputs = "translate", Translator, (TRANSLATED, PICTURE)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.test = read_pairs(options.test) if options.test else []
        if options.test and not self.test:
            raise ValueError(f"{options.test}: --test needs a source on each line, got only blank lines.")
        self.needs_folder = bool(self.test)

    def read(self) -> Examples:
        options = self.options
        assert options.train
        training = read_examples(options.train, options)
        if options.dev:
            data = Examples(training, read_examples(options.dev, options))
        else:
            data = set_aside(training, options.train)
        seen = {example.source for example in data.training}
        warn_if_seen([example.source in seen for example in data.validation], "validation sources")
        scored = (tuple(split(source, options.source)) for source, target in self.test if target)
        warn_if_seen([source in seen for source in scored], "test sources")
        warn_of_new_words(data, options)
        return data

    def fingerprint(self, data: Examples) -> object:
        return data

    def train(self, data: Examples, folder: Run) -> Translator:
        model, metrics = learn(data, self.options, folder)
        folder.keep("translator")
        folder.record(**metrics)
        show(f"wrong in validation  {metrics['validation']:.2%}, without a beam")
        show(f"model                {folder.path / 'model.npz'}")
        return model

    def measures(self, model: Translator) -> Measures:
        return Measures("nats a token, with smoothed labels", "share of wrong tokens")

    def use(self, model: Translator, folder: Run) -> None:
        """Write each test source with its translation, and score those that had a target."""
        if not self.test:
            return
        sources = [pair.source for pair in self.test]
        predictions = model.translate(sources, self.options.beam_size)
        translated = list(map(Pair, sources, predictions))
        write_pairs(folder.path / TRANSLATED, translated)
        score = share_wrong(predictions, self.test, model.target_units)
        folder.record(test=score)
        with replacing(folder.path / PICTURE) as file:
            draw_attention(model, translated, file)
        show(
            f"wrong in the test    {'unknown: the file has no targets' if score is None else f'{score:.2%}'}"
        )
        show(f"translations         {folder.path / TRANSLATED}")
        show(f"attention            {folder.path / PICTURE}")


def share_wrong(predictions: Sequence[str], pairs: Sequence[Pair], units: Units) -> float | None:
    """Of the pairs that have a target; None if none has. Spacing and Unicode's normal form do not count."""
    is_wrong = [
        split(prediction, units) != split(pair.target, units)
        for prediction, pair in zip(predictions, pairs, strict=True)
        if pair.target
    ]
    return sum(is_wrong) / len(is_wrong) if is_wrong else None
