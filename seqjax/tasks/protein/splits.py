"""The data of `seqjax protein`, split for training, validation and the test."""

import collections
import itertools
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from seqjax.data import Protein, dataset_files, read_named_proteins
from seqjax.tasks.protein.options import Options
from seqjax.tasks.terminal import note

PUBLISHED = {"train": 18_105, "test": 3_520}  # residues in the named data set, which has no checksums
FOLDS = 5
MOTIF, SHARED_MOTIFS = 5, 3  # proteins count as related if they share this many runs of five residues


class Folds(NamedTuple):
    """The training proteins, and the fold of each."""

    proteins: list[Protein]
    folds: np.ndarray


def read_split(split: str, options: Options) -> list[tuple[str, Protein]]:
    """The named proteins of `"train"` or `"test"`: the user's, or else the data set's, or else none."""
    if path := getattr(options, split):
        return read_named_proteins(path)
    if not options.data:
        return []
    path = dataset_files(options.data)[split]
    named = read_named_proteins(path)
    if (count := sum(len(protein.residues) for _, protein in named)) != PUBLISHED[split]:
        raise ValueError(f"{path}: expected {PUBLISHED[split]:,} residues, got {count:,}. Download it again.")
    return named


def without_copies(data: Folds) -> Folds:
    """A chain that is listed several times would count as often, in training and in validation."""
    first: dict[str, int] = {}
    for index, protein in enumerate(data.proteins):
        first.setdefault(protein.residues, index)
    if copies := len(data.proteins) - len(first):
        note(f"Warning: left out {copies:,} of {len(data.proteins):,} training proteins, which are copies.")
    kept = list(first.values())
    return Folds([data.proteins[index] for index in kept], data.folds[kept])


def assign_folds(chains: list[str]) -> np.ndarray:
    """Folds of about equal size. Relatives share one, or validation would reward learning them by heart."""
    holders = collections.defaultdict(list)
    for index, chain in enumerate(chains):
        for motif in {chain[start : start + MOTIF] for start in range(len(chain) - MOTIF + 1)}:
            holders[motif].append(index)
    families = DisjointSet(range(len(chains)))
    pairs = collections.Counter(pair for indices in holders.values() for pair in itertools.pairwise(indices))
    for (first, second), shared in pairs.items():
        beyond_chance = len(chains[first]) * len(chains[second]) // 20_000
        if shared >= max(SHARED_MOTIFS, beyond_chance):
            families.merge(first, second)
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
