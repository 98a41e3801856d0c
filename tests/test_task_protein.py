"""Protein files, and `seqjax protein`."""

import json
import os

import numpy as np
import pytest

from seqjax.__main__ import main
from seqjax.data import Protein, dataset_files, read_proteins
from seqjax.tasks import protein


def test_a_file_as_people_save_it(tmp_path):
    (tmp_path / "p").write_bytes(
        "# note\r\n\r\n<>\r\nG _\r\nv\tE \r\nEND\r\n<>\r\nA h\r\n<>\r\nX C".encode("utf-8-sig")
    )
    assert read_proteins(tmp_path / "p") == [Protein("GV", "_e"), Protein("A", "h"), Protein("X", "_")]


@pytest.mark.parametrize(
    ("content", "cause"), [("<>\nG _\nV", "p, line 3: expected"), ("<>\nend", "p: .* got none")]
)
def test_a_bad_file_is_named(content, cause, tmp_path):
    (tmp_path / "p").write_text(content)
    with pytest.raises(ValueError, match=cause):
        read_proteins(tmp_path / "p")


@pytest.mark.skipif(not os.environ.get("SEQJAX_DATA_DIR"), reason="needs the proteins in SEQJAX_DATA_DIR")
def test_always_coil_scores_as_published():
    training, test = map(read_proteins, dataset_files("qian-sejnowski").values())
    structures = ["".join(p.structure for p in part) for part in (training, test)]
    assert (len(training), len(test), *map(len, structures)) == (111, 17, 18_105, 3_520)
    assert round(100 * structures[1].count("_") / 3_520, 1) == 54.6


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
