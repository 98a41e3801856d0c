"""`seqjax protein`."""

import json

import numpy as np

from seqjax.__main__ import main
from seqjax.tasks import protein


def chains(count, seed):
    return [
        "".join(row) for row in np.random.default_rng(seed).choice(list("ACDEFGHIKLMNPQRSTVWY"), (count, 90))
    ]


def test_relatives_share_a_fold():
    unrelated = chains(20, 0)
    folds = protein.assign_folds(unrelated + [chain[:40] + "W" + chain[41:] for chain in unrelated])
    assert folds[:20].tolist() == folds[20:].tolist()
    assert np.bincount(folds).tolist() == [8] * 5


def test_the_fold_that_validates_is_never_the_bulk():
    first, *others = chains(6, 0)
    assert (protein.assign_folds([*others, *[first] * 20]) == 0).sum() == 1


def test_only_models_with_future_context_learn_the_next_residue(tmp_path, capsys, monkeypatch):
    def structure(chain):
        return "".join("h" if following < "M" else "e" for following in chain[1:]) + "_"

    for seed, name in enumerate(["train", "test"]):
        lines = (
            "\n".join(["<>", *map(" ".join, zip(c, structure(c), strict=True))]) for c in chains(60, seed)
        )
        (tmp_path / name).write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(protein, "HIDDEN_SIZES", {"window": 32, "forward": 8, "bidirectional": 16})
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
