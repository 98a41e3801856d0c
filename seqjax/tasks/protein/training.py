"""How `seqjax protein` trains and scores a model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from seqjax import heads, train
from seqjax.data import STRUCTURES, Protein, pad
from seqjax.tasks.protein.model import RESIDUES, Predictor
from seqjax.tasks.protein.options import Options
from seqjax.tasks.protein.recipes import Recipe
from seqjax.tasks.protein.splits import Folds
from seqjax.tasks.runs import Run

ROWS, WIDTH = 8, 96
ALIKE = "ILVM", "FYW", "KRQE", "DN", "ST"  # amino acids that often replace each other, and keep the structure

Batch = dict[str, Any]


def learn(
    model: Predictor,
    settings: dict,
    recipe: Recipe,
    data: Folds,
    options: Options,
    folder: Run,
) -> dict[str, Any]:
    """Member m never trains on fold m, and is validated on it."""
    proteins, folds = data
    held_out = [
        (protein, fold) for protein, fold in zip(proteins, folds, strict=True) if fold < len(model.members)
    ]

    def validate(model: Predictor) -> float:
        log_ps = model.log_probabilities([protein.residues for protein, _ in held_out])
        right = [
            log_p[fold, np.arange(log_p.shape[1]), labels(protein)]
            for log_p, (protein, fold) in zip(log_ps, held_out, strict=True)
        ]
        return -float(np.concatenate(right).mean())

    def batches(epoch: int) -> list[Batch]:
        rng = np.random.default_rng([options.seed, epoch])
        shuffled = training_batches(proteins, folds, rng)
        return [batch | {"ids": substituted(batch["ids"], recipe.substitution, rng)} for batch in shuffled]

    epochs = options.epochs or recipe.epochs
    schedule = train.warmup_then_decay(recipe.learning_rate, epochs * len(batches(0)))
    return folder.fit(
        settings["kind"],
        model,
        settings,
        loss,
        batches,
        optimizer=optax.adamw(schedule, weight_decay=recipe.weight_decay),
        epochs=epochs,
        average=recipe.average,
        validate=validate,
        maximize=False,
    )


def substituted(ids: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """That share of the residues is drawn anew from those `ALIKE`."""
    ids, is_chosen = ids.copy(), rng.random(ids.shape) < share
    for group in map(RESIDUES.encode, ALIKE):
        places = is_chosen & np.isin(ids, group)
        ids[places] = rng.choice(group, places.sum())
    return ids


def training_batches(proteins: list[Protein], folds: np.ndarray, rng: np.random.Generator) -> list[Batch]:
    """The proteins in random order, the long ones cut at random places into pieces that fit a row."""
    pieces = []
    for protein, fold in zip(proteins, folds, strict=True):
        columns = np.stack(
            [RESIDUES.encode(protein.residues), labels(protein), np.full(len(protein.residues), fold)], -1
        )
        cuts = range(rng.integers(1, WIDTH + 1), len(columns), WIDTH) if len(columns) > WIDTH else ()
        pieces += np.split(columns, cuts)
    pieces = [pieces[index] for index in rng.permutation(len(pieces))]
    padded = (
        pad(pieces[first : first + ROWS], length=WIDTH, rows=ROWS) for first in range(0, len(pieces), ROWS)
    )
    return [
        {"ids": x[..., 0], "labels": x[..., 1], "folds": x[:, 0, 2], "lengths": lengths}
        for x, lengths in padded
    ]


def loss(model: Predictor, batch: Batch) -> jax.Array:
    losses = []
    for fold, member in enumerate(model.members):
        lengths = jnp.where(batch["folds"] == fold, 0, batch["lengths"])
        losses.append(heads.cross_entropy(member(batch["ids"], lengths), batch["labels"], lengths=lengths))
    return jnp.stack(losses).mean()


def labels(protein: Protein) -> np.ndarray:
    return np.array([STRUCTURES.index(letter) for letter in protein.structure])


def q3(model: Predictor, proteins: list[Protein]) -> float:
    """The fraction of residues whose structure is predicted right."""
    predicted = "".join(model.predict([protein.residues for protein in proteins]))
    return float(np.mean(np.array(list(predicted)) == np.array(list("".join(p.structure for p in proteins)))))
