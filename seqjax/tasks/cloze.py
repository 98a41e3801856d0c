"""`seqjax cloze`: what reading in both directions is worth, shown by filling in masked characters."""

import dataclasses
import re
import unicodedata
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import tyro
from flax import nnx

from seqjax import heads, train
from seqjax.data import Vocabulary, read_text
from seqjax.tasks.cloze_model import BLANK, Filler
from seqjax.tasks.options import RunOptions, saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note, show

ROWS, WINDOW, HOLES = 32, 60, 9  # a batch is windows of text, with 15% of each hidden
EPOCHS, LEARNING_RATE = 8, 1e-2
STEPS_PER_EPOCH = 40, 150  # at least and at most; between them, an epoch reads as much as the text holds
ENOUGH_PARAGRAPHS = 10  # with fewer, lines serve as paragraphs, and then sentences
MOST_HELD_OUT = 50_000  # characters, for validation and again for the test
MOST_TRAINING = 20_000_000  # characters, about ten times what the default epochs read
LONGEST_FILL = 2_000

Batch = tuple[np.ndarray, np.ndarray]  # character ids [rows, WINDOW], and the positions to hide [rows, HOLES]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(RunOptions):
    """Train a forward and a bidirectional LSTM to fill in masked characters, and compare them."""

    file: tyro.conf.Positional[Path | None] = None
    """A UTF-8 text in any language, plain or gzipped. By default the English help that ships with Python."""
    fill: str | None = None
    """Your own sentence to fill in. Each _ stands for one character."""


def run(options: Options) -> None:
    if options.fill is not None and (BLANK not in options.fill or len(options.fill) > LONGEST_FILL):
        raise ValueError(
            f"--fill takes up to {LONGEST_FILL} characters with a {BLANK} for each blank, "
            f"got {len(options.fill)} with {options.fill.count(BLANK)} blanks."
        )
    if options.model:
        fill_only(options, options.model)
    else:
        compare(options)


def fill_only(options: Options, path: Path) -> None:
    if options.file or not options.fill:
        raise ValueError('--model fills a sentence without training. Give --fill "...", and no FILE.')
    models = {"filled": train.load_model(saved_model(path, "bidirectional"), Filler)}
    filled = fill(options.fill, models)
    if options.out:
        Run("cloze", options, data=str(path)).finish(test=None, fill=filled)
    show_fill(options.fill, filled)


def compare(options: Options) -> None:
    training, validation, test = split(
        read_text(options.file) if options.file else python_help(), options.file
    )
    folder = Run("cloze", options, data=[training, validation])
    characters = Vocabulary.build("\n".join(training), max_size=4_000)
    ids = [characters.encode("\n".join(["", *part, ""])) for part in (training, validation, test)]
    models, results = {}, {}
    for name in ("forward", "bidirectional"):
        settings = {"characters": characters, "bidirectional": name == "bidirectional"}
        models[name], result = learn(name, settings, ids[0], ids[1], options, folder)
        results[name] = {"test": accuracy(models[name], ids[2])} | result

    filled = fill(options.fill, models) if options.fill else {}
    folder.choose(results, maximize=True, fill=filled)
    show("", "Masked characters guessed right, in paragraphs that neither model has seen:")
    show(*(f"  {name:<14} {result['test']:.1%}" for name, result in results.items()))
    show_examples(test, models)
    if options.fill:
        show_fill(options.fill, filled)


def python_help() -> str:
    from pydoc_data.topics import topics

    return "\n\n".join(topics.values())


def split(text: str, source: Path | None = None) -> tuple[list[str], list[str], list[str]]:
    """Training, validation and test paragraphs. No held-out one occurs in training, even inside another."""
    text = unicodedata.normalize("NFC", text)
    for boundary in (r"\n\s*\n", r"\n", r"\n|(?<=[.!?])\s|(?<=。)"):
        paragraphs = {" ".join(part.split()) for part in re.split(boundary, text)} - {""}
        if len(paragraphs) >= ENOUGH_PARAGRAPHS:
            break
    shuffled = sorted(paragraphs, key=lambda paragraph: (zlib.crc32(paragraph.encode()), paragraph))
    size = sum(map(len, shuffled))
    each = max(1, min(len(shuffled) // 10, MOST_HELD_OUT * len(shuffled) // max(size, 1)))
    training = shuffled[2 * each : 2 * each + max(1, MOST_TRAINING * len(shuffled) // max(size, 1))]
    seen = "\n".join(training)
    validation, test = ([p for p in shuffled[start : start + each] if p not in seen] for start in (0, each))
    if len(seen) < WINDOW or not (validation and test):
        raise ValueError(
            f"{source}: too little text to learn from and to hold out, with {len(paragraphs)} distinct "
            f"paragraphs, lines or sentences and {size} characters. Give some pages, or more."
        )
    return training, validation, test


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
