"""Saved models."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from seqjax.data import Vocabulary
from seqjax.train import load_model, save_model

VERSION_1 = Path(__file__).parent / "fixtures" / "lookup-v1.npz"


class Lookup(nnx.Module):
    def __init__(self, words, features, dtype="float32", *, rngs):
        self.words = words
        self.embed = nnx.Embed(len(words), features, param_dtype=jnp.dtype(dtype), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, words):
        return self.dropout(self.embed(self.words.encode(words)))


def edited(path, arrays=(), **changes):
    """A copy of the fixture with other arrays or header fields."""
    with np.load(VERSION_1) as archive:
        header = json.dumps(json.loads(archive["seqjax.json"].tobytes()) | changes)
        np.savez(path, **{**archive, "seqjax.json": np.frombuffer(header.encode(), np.uint8), **dict(arrays)})
    return path


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_loaded_model_equals_the_saved_one(tmp_path, dtype):
    settings = {"words": Vocabulary(["a\0", "말", "\n"], unknown=None), "features": 3, "dtype": dtype}
    model = Lookup(**settings, rngs=nnx.Rngs(7))
    save_model(tmp_path / "model", model, settings)
    model.eval()
    loaded = load_model(tmp_path / "model", Lookup)
    assert loaded.words == model.words
    np.testing.assert_array_equal(loaded(["말", "a\0"]), model(["말", "a\0"]), strict=True)


def test_version_1_stays_readable():
    np.testing.assert_array_equal(
        load_model(VERSION_1, Lookup)(["둘", "three", "one"]), [[4, 5], [0, 1], [2, 3]]
    )


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    content, refused = VERSION_1.read_bytes(), 0
    for position in range(0, len(content), 3):
        flipped = content[:position] + bytes([content[position] ^ 0x55]) + content[position + 1 :]
        for damaged in (flipped, content[:position]):
            (tmp_path / "model").write_bytes(damaged)
            try:
                np.testing.assert_array_equal(load_model(tmp_path / "model", Lookup)(["둘"]), [[4, 5]])
            except ValueError as error:
                assert str(tmp_path) in str(error)
                refused += 1
    assert refused > len(content) / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"class": "Other"}, "expected a saved Lookup, got a Other"),
        ({"settings": {"features": 3}}, r"embed/embedding is stored as float32\[3, 2\]"),
        ({"settings": {"width": 3}}, "does not fit Lookup"),
        ({"arrays": {"extra": np.zeros(1)}}, "only the stored state has extra"),
        ({"arrays": {"embed/embedding": np.array([{}], object)}}, "not a seqjax model.*allow_pickle=False"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_model(edited(tmp_path / "model.npz", **changes), Lookup)


def test_settings_must_be_json(tmp_path):
    with pytest.raises(TypeError, match="Leave rngs out"):
        save_model(tmp_path / "model", load_model(VERSION_1, Lookup), {"rngs": nnx.Rngs(0)})
