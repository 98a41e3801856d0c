"""`seqjax cloze`: what reading in both directions is worth, shown by filling in masked characters."""

import re
import unicodedata

import numpy as np

from seqjax.data import Vocabulary, read_text
from seqjax.tasks.cloze.model import BLANK, Filler
from seqjax.tasks.cloze.options import Options
from seqjax.tasks.cloze.splits import Paragraphs, python_help, split
from seqjax.tasks.cloze.training import WINDOW, accuracy, draw_holes, learn
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note, show


class Cloze(Task[Options, Paragraphs, Filler]):
    name, model_class, model_name = "cloze", Filler, "bidirectional"

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.trained: dict[str, Filler] = {}

    def read(self) -> Paragraphs:
        file = self.options.file
        return split(read_text(file) if file else python_help(), file)

    def fingerprint(self, data: Paragraphs) -> object:
        return [data.training, data.validation]

    def train(self, data: Paragraphs, folder: Run) -> Filler:
        characters = Vocabulary.build("\n".join(data.training), max_size=4_000)
        training, validation, test = (characters.encode("\n".join(["", *part, ""])) for part in data)
        results = {}
        for name in ("forward", "bidirectional"):
            settings = {"characters": characters, "bidirectional": name == "bidirectional"}
            self.trained[name], result = learn(name, settings, training, validation, self.options, folder)
            results[name] = {"test": accuracy(self.trained[name], test)} | result

        chosen = folder.choose(results, maximize=True, fill={})
        show("", "Masked characters guessed right, in paragraphs that neither model has seen:")
        show(*(f"  {name:<14} {result['test']:.1%}" for name, result in results.items()))
        show_examples(data.test, self.trained)
        return self.trained[chosen]

    def measures(self, model: Filler) -> Measures:
        return Measures("nats a masked character", "share of masked characters guessed")

    def use(self, model: Filler, folder: Run) -> None:
        """After training, both models fill in the sentence."""
        if self.options.fill:
            filled = fill(self.options.fill, self.trained or {"filled": model})
            folder.record(fill=filled)
            show_fill(self.options.fill, filled)


def fill(text: str, models: dict[str, Filler]) -> dict[str, str]:
    """Each model's version of the user's sentence, with a warning if it is in a script they do not know."""
    visible = [c for c in unicodedata.normalize("NFC", text) if c not in (BLANK, " ")]
    unseen = [c for c in visible if any(c not in model.characters for model in models.values())]
    if len(unseen) > len(visible) / 4:
        note(
            f"Warning: {len(unseen)} of these {len(visible)} characters, like {unseen[0]}, are not in the "
            "training text, so the guesses mean little. Train on this language: seqjax cloze FILE --fill ..."
        )
    return {name: model.fill(text) for name, model in models.items()}


def show_examples(paragraphs: list[str], models: dict[str, Filler]) -> None:
    """The beginnings of three paragraphs, plain prose if there is any."""
    rng, prose = np.random.default_rng(0), re.compile(rf"([^\W_]|[ ,.']){{{WINDOW}}}")
    for paragraph in sorted(paragraphs, key=lambda paragraph: not prose.match(paragraph))[:3]:
        original = paragraph if len(paragraph) <= WINDOW else paragraph[:WINDOW].rsplit(" ", 1)[0]
        holes = draw_holes(rng, 1)
        text = "".join(BLANK if i in holes else character for i, character in enumerate(original))
        show_fill(text, {name: model.fill(text) for name, model in models.items()} | {"original": original})


def show_fill(text: str, versions: dict[str, str]) -> None:
    show("", *(f"  {name:<14} {line}" for name, line in ({"blanks": text} | versions).items()))
