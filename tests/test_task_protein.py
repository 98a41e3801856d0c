"""`seqjax protein`."""

import dataclasses
import json
import re

import numpy as np

from seqjax.__main__ import main
from seqjax.data import Protein
from seqjax.tasks.protein import task
from seqjax.tasks.protein.model import RESIDUES
from seqjax.tasks.protein.recipes import recipe_for
from seqjax.tasks.protein.splits import Folds, assign_folds, without_copies
from seqjax.tasks.protein.training import substituted


def chains(count, seed):
    return [
        "".join(row) for row in np.random.default_rng(seed).choice(list("ACDEFGHIKLMNPQRSTVWY"), (count, 90))
    ]


def test_relatives_share_a_fold():
    unrelated = chains(20, 0)
    folds = assign_folds(unrelated + [chain[:40] + "W" + chain[41:] for chain in unrelated])
    assert folds[:20].tolist() == folds[20:].tolist()
    assert np.bincount(folds).tolist() == [8] * 5


def test_the_fold_that_validates_is_never_the_bulk():
    first, *others = chains(6, 0)
    assert (assign_folds([*others, *[first] * 20]) == 0).sum() == 1


def test_copies_count_once(capsys):
    proteins = [Protein(chain, "___") for chain in ("MKV", "GGS", "MKV", "AAA")]
    kept, folds = without_copies(Folds(proteins, np.array([0, 1, 0, 2])))
    assert ([protein.residues for protein in kept], folds.tolist()) == (["MKV", "GGS", "AAA"], [0, 1, 2])
    assert "left out 1 of 4" in capsys.readouterr().err


def test_a_residue_is_swapped_only_for_its_like():
    ids = np.tile(RESIDUES.encode("SGX"), (4_000, 1))
    swapped = substituted(ids, 0.2, np.random.default_rng(0))
    assert [set(RESIDUES.decode(column)) for column in swapped.T] == [{"S", "T"}, {"G"}, {RESIDUES.unknown}]
    assert 0.08 < (swapped != ids)[:, 0].mean() < 0.12


def test_only_models_with_future_context_learn_the_next_residue(tmp_path, capsys, monkeypatch):
    def structure(chain):
        return "".join("h" if following < "M" else "e" for following in chain[1:]) + "_"

    for seed, name in enumerate(["train", "test"]):
        lines = (
            "\n".join(["<>", *map(" ".join, zip(c, structure(c), strict=True))]) for c in chains(60, seed)
        )
        (tmp_path / name).write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    recipe = dataclasses.replace(
        recipe_for(100_000, "quick"),
        window={"embedding_size": 8, "hidden_size": 32, "dropout": 0.0},
        recurrent={"embedding_size": 8, "motif_size": 16, "hidden_size": 8, "dropout": 0.0},
        learning_rate=2e-2,
        average=None,
    )
    monkeypatch.setattr(task, "recipe_for", lambda *_: recipe)
    monkeypatch.setattr(task, "KINDS", ("window", "forward", "bidirectional"))
    assert main(["protein", "--train", "train", "--test", "test", "--out", "run", "--epochs", "15"]) == 0
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (
        min(metrics["window"]["test"], metrics["bidirectional"]["test"])
        > 0.9
        > 0.55
        > metrics["forward"]["test"]
    )

    assert main(["protein", "--model", "run", "--sequence", "mkv yaw a"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("heeheh")

    (tmp_path / "new.fasta").write_text(">one\nMKV\nYAWA\n>two\x1b\nAAYA\n")
    assert main(["protein", "--model", "run", "--test", "new.fasta"]) == 0
    assert re.fullmatch(r">one\nMKVYAWA\nheeheh.\n>two\\x1b\nAAYA\nheh.\n", capsys.readouterr().out)
    assert main(["protein", "--train", "new.fasta"]) == 1
    assert "--train needs each protein's structure" in capsys.readouterr().err

    (tmp_path / "test.fasta").write_text("".join(f">p\n{c}\n{structure(c)}\n" for c in chains(60, 1)))
    assert main(["protein", "--model", "run", "--test", "test.fasta", "--out", "again"]) == 0
    assert json.loads((tmp_path / "again/metrics.json").read_text())["test"] == metrics["test"]
    assert not (tmp_path / "runs").exists()
