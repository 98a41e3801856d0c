"""`seqjax text`: from Markov models to the LSTM, each predicting the next character of a text."""

import dataclasses
import hashlib
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from seqjax import nn, train
from seqjax.data import Vocabulary, read_text, replacing
from seqjax.tasks.next_step import Recipe, evaluate, learn
from seqjax.tasks.options import TaskOptions, named_files, saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note, show, warn_if_seen
from seqjax.tasks.text_model import Writer

SHORTEST, MOST_HELD_OUT, MOST_COUNTED = 1_000, 200_000, 10_000_000  # characters; the last for the vocabulary
EPOCH, EXCERPTS = 1_000_000, 50  # of a longer text, an epoch reads this many characters, in this many pieces
PASSAGES, PASSAGE = 10, 200  # so many held-out passages, of this length, are looked for in the training text
MARKOV_ORDERS, LONGEST_SAMPLE = range(1, 8), 100_000
CONTEXT = 256  # transformers are often scored on windows of this many characters, each from an empty context

QUICK = Recipe(model={}, rows=32, width=64, epochs=3, learning_rate=1e-2, weight_decay=0.05)
QUICK_SIZES = {  # about 100,000 parameters each, for English
    "window": {"embedding_size": 16, "hidden_size": 512, "past": 7},
    "tanh": {"embedding_size": 32, "hidden_size": 270},
    "gru": {"embedding_size": 32, "hidden_size": 156},
    "lstm": {"embedding_size": 32, "hidden_size": 136},
}
BEST = Recipe(
    model={"embedding_size": 64, "hidden_size": 512, "drop_connect": 0.3, "output_dropout": 0.15},
    rows=32,
    width=64,
    epochs=20,
    learning_rate=4e-3,
    weight_decay=0.2,
    average=0.998,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train models to predict a text's next character, compare them, and sample from the best."""

    data: str | None = None
    """tinyshakespeare, or a UTF-8 file in any language, plain or gzipped."""
    prompt: str = ""
    """The text that the sample continues."""
    length: int = 400
    """The number of characters to sample."""
    temperature: float = 0.8
    """Below 1 the sample is safer, and above 1 wilder."""


def run(options: Options) -> None:
    if not (0 < options.length <= LONGEST_SAMPLE and 0 <= options.temperature < np.inf):
        raise ValueError(
            f"--length must be from 1 to {LONGEST_SAMPLE}, and --temperature at least 0; "
            f"got {options.length} and {options.temperature}."
        )
    if options.model:
        writer = train.load_model(saved_model(options.model), Writer)
        folder = Run("text", options, data=str(options.model)) if options.out else None
        write_sample(writer, options, folder)
        if folder:
            folder.finish(test=None)
    else:
        compare(options)


def compare(options: Options) -> None:
    text, held_out, test_text = split(read(str(options.data)))
    for name, part in (("validation", held_out), ("test", test_text)):
        starts = np.linspace(0, max(len(part) - PASSAGE, 0), PASSAGES, dtype=int)
        warn_if_seen([part[start : start + PASSAGE] in text for start in starts], f"{name} passages")
    folder = Run(
        "text", options, data=[hashlib.sha256(part.encode()).hexdigest() for part in (text, held_out)]
    )
    characters = Vocabulary.build("".join(excerpts(text, seed=0, most=MOST_COUNTED)), max_size=4_000)
    validation, test = [characters.encode(held_out)], [characters.encode(test_text)]

    def training(seed: int) -> list[np.ndarray]:
        return [characters.encode(excerpt) for excerpt in excerpts(text, seed)]

    kinds = (
        [options.cell] if options.cell else ["lstm"] if options.preset == "best" else ["markov", *QUICK_SIZES]
    )
    models, results = {}, {}
    for kind in kinds:
        settings: dict[str, Any] = {"characters": characters, "kind": kind}
        if kind == "markov":
            model, result = count_markov(settings, training(options.seed), validation)
            settings |= model.body.settings
            train.save_model(folder.path / "markov.npz", model, settings)
        else:
            recipe = recipe_for(kind, options, len(text))
            settings |= recipe.model
            model = Writer(**settings, rngs=nnx.Rngs(options.seed))
            result = learn(kind, model, settings, recipe, training, validation, folder, options.seed)
        scores = {"test": evaluate(model, test), "test_in_windows": evaluate(model, in_windows(test[0]))}
        models[kind], results[kind] = model, scores | result

    chosen = folder.choose(results)
    show("", "Negative log-likelihood of the end of the text, in nats a character:")
    for kind, r in results.items():
        windowed = f"{r['test_in_windows']:.3f} in windows of {CONTEXT}"
        show(f"  {kind:<7} {r['test']:.3f}  ({r['parameters']:,} parameters)  {windowed}")
    show("")
    write_sample(models[chosen], options, folder)


def read(source: str) -> str:
    path = named_files(source)["text"] if source == "tinyshakespeare" else Path(source)
    if not path.is_file():
        raise ValueError(f"--data must be tinyshakespeare or a text file, got {source}.")
    if len(text := unicodedata.normalize("NFC", read_text(path))) < SHORTEST:
        raise ValueError(
            f"{path}: a text needs {SHORTEST:,} characters or more, got {len(text)}. Give some pages."
        )
    return text


def split(text: str) -> tuple[str, str, str]:
    """Training text; the first 4% for validation; the last 10%, and the character before it, for the test."""
    start, end = min(len(text) // 25, MOST_HELD_OUT // 4), max(len(text) * 9 // 10, len(text) - MOST_HELD_OUT)
    return text[start:end], text[:start], text[end - 1 :]


def in_windows(ids: np.ndarray, width: int = CONTEXT) -> list[np.ndarray]:
    """Sequences of `width` targets, each with only the character before its first to start from.

    >>> [window.tolist() for window in in_windows(np.arange(6), width=2)]
    [[0, 1, 2], [2, 3, 4], [4, 5]]
    """
    return [ids[start : start + width + 1] for start in range(0, len(ids) - 1, width)]


def excerpts(text: str, seed: int, most: int = EPOCH) -> list[str]:
    if len(text) <= most:
        return [text]
    size = most // EXCERPTS
    chosen = np.random.default_rng(seed).choice(len(text) // size, EXCERPTS, replace=False)
    return [text[size * index : size * (index + 1)] for index in chosen]


def recipe_for(kind: str, options: Options, characters: int) -> Recipe:
    """A short text gets smaller batches and more epochs, so that there are still enough steps."""
    recipe = BEST if options.preset == "best" else dataclasses.replace(QUICK, model=QUICK_SIZES[kind])
    rate = recipe.learning_rate / (3 if kind == "tanh" else 1)
    shrink = min(max(EPOCH / characters, 1), 64) ** 0.5
    return dataclasses.replace(
        recipe,
        learning_rate=rate,
        rows=round(recipe.rows / shrink),
        epochs=options.epochs or round(recipe.epochs * shrink),
    )


def count_markov(
    settings: dict, training: list[np.ndarray], validation: list[np.ndarray]
) -> tuple[Writer, dict]:
    """Raise the order for as long as that helps on the validation text."""
    best: tuple[Writer, dict] | None = None
    for order in MARKOV_ORDERS:
        counted = nn.Markov.count(training, classes=len(settings["characters"]), order=order)
        model = Writer(**settings, **counted.settings, rngs=nnx.Rngs(0))
        model.body = counted
        score = evaluate(model, validation)
        note(f"markov: order {order}, validation {score:.4f}")
        if best and score >= best[1]["validation"]:
            break
        best = model, {"validation": score, "order": order, "parameters": counted.nodes}
    assert best
    return best


def write_sample(writer: Writer, options: Options, folder: Run | None) -> None:
    sample = writer.write(options.prompt, options.length, seed=options.seed, temperature=options.temperature)
    show(*sample.expandtabs().split("\n"))
    if folder:
        with replacing(folder.path / "sample.txt") as file:
            file.write(sample.encode())
