"""`seqjax protein`: Schuster and Paliwal's (1997) ways to use future context, on secondary structure."""

import collections
import dataclasses
import itertools
import re
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from scipy.cluster.hierarchy import DisjointSet

from seqjax import heads, train
from seqjax.data import STRUCTURES, Protein, pad, read_proteins
from seqjax.tasks.options import TaskOptions, named_files, saved_model
from seqjax.tasks.protein_model import RESIDUES, Predictor
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import show, warn_if_seen

PUBLISHED = {"train": 18_105, "test": 3_520}  # residues in the named data set, which has no checksums
FOLDS, ROWS, WIDTH = 5, 8, 96
MOTIF, SHARED_MOTIFS = 5, 3  # proteins count as related if they share this many runs of five residues
HIDDEN_SIZES = {"window": 256, "forward": 32, "delayed": 32, "bidirectional": 32}
EMBEDDING_SIZE, DROPOUT, EPOCHS, LEARNING_RATE, WEIGHT_DECAY = 32, 0.5, 25, 1e-2, 0.2

Batch = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(TaskOptions):
    """Train window, forward, delayed and bidirectional networks to tell helix, sheet and coil apart."""

    data: str | None = None
    """qian-sejnowski, in place of your own files."""
    train: Path | None = None
    """The proteins to learn from: a residue and its structure on each line, and <> before each protein."""
    test: Path | None = None
    """The proteins to score the models on."""
    sequence: str | None = None
    """A chain to predict the structure of, in one-letter codes."""

    SOURCES: ClassVar[tuple[str, ...]] = ("data", "train", "model")


def run(options: Options) -> None:
    files = choose_files(options)
    splits = {split: read_proteins(path) for split, path in files.items()}
    for split, proteins in splits.items():
        if (
            not getattr(options, split)
            and (count := sum(len(p.residues) for p in proteins)) != PUBLISHED[split]
        ):
            raise ValueError(
                f"{files[split]}: expected {PUBLISHED[split]:,} residues, got {count:,}. Download it again."
            )
    if options.model:
        predictor = train.load_model(saved_model(options.model), Predictor)
        score = q3(predictor, splits["test"]) if "test" in splits else None
        if options.out:
            Run("protein", options, data=str(options.model)).finish(test=score)
        if score is not None:
            show(f"test Q3 {score:.1%}")
    else:
        predictor = compare(splits["train"], splits.get("test"), options)
    if chain := "".join((options.sequence or "").split()).upper():
        show("", chain, *predictor.predict([chain]))


def choose_files(options: Options) -> dict[str, Path]:
    if options.data not in (None, "qian-sejnowski"):
        raise ValueError(f"--data must be qian-sejnowski, got {options.data}. Give your own file as --train.")
    if options.model and not (options.test or (options.sequence or "").strip()):
        raise ValueError("--model predicts without training. Give --test FILE or --sequence LETTERS.")
    if other := re.search(r"[^A-Za-z\s]", options.sequence or ""):
        raise ValueError(f"--sequence takes one letter for each amino acid, got {other[0]!r}. Remove it.")
    named = named_files(options.data) if options.data else {}
    return named | {split: path for split in ("train", "test") if (path := getattr(options, split))}


def compare(training: list[Protein], test: list[Protein] | None, options: Options) -> Predictor:
    folds, chains = assign_folds([p.residues for p in training]), {p.residues for p in training}
    warn_if_seen([protein.residues in chains for protein in test or ()], "test proteins")
    folder = Run("protein", options, data=training)
    members = int(folds.max()) + 1 if options.preset == "best" else 1
    models = {}
    results: dict[str, dict[str, Any]] = {}
    for kind, hidden_size in HIDDEN_SIZES.items():
        settings: dict[str, Any] = {"members": members, "kind": kind, "cell": options.cell or "lstm"}
        settings |= {"embedding_size": EMBEDDING_SIZE, "hidden_size": hidden_size, "dropout": DROPOUT}
        model = Predictor(**settings, rngs=nnx.Rngs(options.seed))
        result = learn(model, settings, training, folds, options, folder)
        models[kind], results[kind] = model, {"test": q3(model, test) if test else None} | result

    chosen = folder.choose(results)
    show("", "                validation loss   test Q3")
    for kind, result in results.items():
        score = "none" if result["test"] is None else f"{result['test']:.1%}"
        show(f"  {kind:<13} {result['validation']:15.4f} {score:>9}{'  (chosen)' * (kind == chosen)}")
    return models[chosen]


def assign_folds(chains: list[str]) -> np.ndarray:
    """Folds of about equal size. Relatives share one, or validation would reward learning them by heart."""
    holders = collections.defaultdict(list)
    for index, chain in enumerate(chains):
        for motif in {chain[start : start + MOTIF] for start in range(len(chain) - MOTIF + 1)}:
            holders[motif].append(index)
    families = DisjointSet(range(len(chains)))
    for pair, shared in collections.Counter(
        p for h in holders.values() for p in itertools.pairwise(h)
    ).items():
        if shared >= max(
            SHARED_MOTIFS, len(chains[pair[0]]) * len(chains[pair[1]]) // 20_000
        ):  # not by chance
            families.merge(*pair)
    if families.n_subsets < 2:
        raise ValueError(
            f"Validation needs two unrelated proteins, got one family of {len(chains)}. Add others."
        )
    folds, sizes = np.zeros(len(chains), np.int32), np.zeros(FOLDS)
    for family in sorted(map(sorted, families.subsets()), key=len):
        folds[family] = fold = sizes.argmin()
        sizes[fold] += sum(len(chains[index]) for index in family)
    if sizes[0] > sizes.sum() / 2:  # a single model never learns from fold 0, so it must not be the bulk
        return (folds + 1) % (folds.max() + 1)
    return folds


def learn(
    model: Predictor,
    settings: dict,
    proteins: list[Protein],
    folds: np.ndarray,
    options: Options,
    folder: Run,
) -> dict[str, Any]:
    """Member m never trains on fold m, and is validated on it."""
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
        return training_batches(proteins, folds, np.random.default_rng([options.seed, epoch]))

    epochs = options.epochs or EPOCHS
    optimizer = optax.adamw(
        train.warmup_then_decay(LEARNING_RATE, epochs * len(batches(0))), weight_decay=WEIGHT_DECAY
    )
    recipe: dict[str, Any] = {"optimizer": optimizer, "epochs": epochs, "validate": validate}
    return folder.fit(settings["kind"], model, settings, loss, batches, maximize=False, **recipe)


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
