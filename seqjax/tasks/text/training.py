"""How `seqjax text` trains a model."""

import dataclasses
from typing import Any

import numpy as np
from flax import nnx

from seqjax import nn, train
from seqjax.data import Vocabulary
from seqjax.tasks.next_step import Recipe, evaluate, learn
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note
from seqjax.tasks.text.blocks import MIXERS
from seqjax.tasks.text.model import Writer
from seqjax.tasks.text.options import Options
from seqjax.tasks.text.splits import EPOCH, Texts, excerpts

MARKOV_ORDERS = range(1, 8)

QUICK = Recipe(model={}, rows=32, width=64, epochs=3, learning_rate=1e-2, weight_decay=0.05)
QUICK_SIZES = {  # about 100,000 parameters each, for English
    "window": {"embedding_size": 16, "hidden_size": 512, "past": 7},
    "tanh": {"embedding_size": 32, "hidden_size": 270},
    "gru": {"embedding_size": 32, "hidden_size": 156},
    "lstm": {"embedding_size": 32, "hidden_size": 136},
}
QUICK_BLOCKS = {"embedding_size": 64, "hidden_size": 64, "depth": 2}
QUICK_INNER_SIZES = {  # which bring each mixer's blocks to about 100,000 parameters too
    "slstm": 256,
    "mlstm": 224,
    "mamba": 104,
    "mamba2": 88,
    "gla": 216,
    "gated-deltanet": 184,
    "rwkv7": 128,
    "rglru": 240,
}
BEST_BLOCKS = {"embedding_size": 128, "hidden_size": 128, "depth": 2, "inner": 256, "dropout": 0.1}
BEST = Recipe(
    model={"embedding_size": 64, "hidden_size": 512, "drop_connect": 0.3, "output_dropout": 0.15},
    rows=32,
    width=64,
    epochs=20,
    learning_rate=4e-3,
    weight_decay=0.2,
    average=0.998,
)


def kinds_to_compare(options: Options) -> list[str]:
    if options.cell:
        return [options.cell]
    return ["lstm"] if options.preset == "best" else ["markov", *QUICK_SIZES]


def learn_kind(
    kind: str, characters: Vocabulary, texts: Texts, options: Options, folder: Run
) -> tuple[Writer, dict]:
    def training(seed: int) -> list[np.ndarray]:
        return [characters.encode(excerpt) for excerpt in excerpts(texts.training, seed)]

    validation = [characters.encode(texts.validation)]
    settings: dict[str, Any] = {"characters": characters, "kind": kind}
    if kind == "markov":
        model, result = count_markov(settings, training(options.seed), validation)
        train.save_model(folder.path / "markov.npz", model, settings | model.body.settings)
        return model, result
    recipe = recipe_for(kind, options, len(texts.training))
    settings |= recipe.model
    model = Writer(**settings, rngs=nnx.Rngs(options.seed))
    if folder.version == 1:
        # Such a run's checkpoints hold the random stream of one more dropout, which dropped nothing.
        model.embedding_dropout = nn.Dropout(0.0, rngs=nnx.Rngs(0))  # type: ignore[attr-defined]
    return model, learn(kind, model, settings, recipe, training, validation, folder, options.seed)


def recipe_for(kind: str, options: Options, characters: int) -> Recipe:
    """A short text gets smaller batches and more epochs, so that there are still enough steps."""
    recipe = _preset(kind, options.preset)
    rate = recipe.learning_rate / (3 if kind == "tanh" else 1)
    shrink = min(max(EPOCH / characters, 1), 64) ** 0.5
    return dataclasses.replace(
        recipe,
        learning_rate=rate,
        rows=round(recipe.rows / shrink),
        epochs=options.epochs or round(recipe.epochs * shrink),
    )


def _preset(kind: str, preset: str) -> Recipe:
    if preset == "best":
        return dataclasses.replace(BEST, model=BEST_BLOCKS) if kind in MIXERS else BEST
    sizes = QUICK_BLOCKS | {"inner": QUICK_INNER_SIZES[kind]} if kind in MIXERS else QUICK_SIZES[kind]
    return dataclasses.replace(QUICK, model=sizes)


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
