"""Saved models."""

import collections
import concurrent.futures
import enum
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import seqjax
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


class Configured(nnx.Module):
    def __init__(self, setting, *, rngs):
        self.setting = setting


@pytest.mark.parametrize(
    "setting",
    [
        [{0: "a"}, {None: 1}, {(1, 2.5): True}],
        [(3, 3), {"tuple": [()]}, float("nan"), -float("inf"), 2**70, 1.0],
        {"tuple": [1, 2]},
    ],
)
def test_a_setting_loads_as_it_was_saved(tmp_path, setting):
    save_model(tmp_path / "model", Configured(setting, rngs=None), {"setting": setting})
    assert repr(load_model(tmp_path / "model", Configured).setting) == repr(setting)


@pytest.mark.parametrize(
    "words",
    [
        Vocabulary([("a", "b"), ("a", ("b", 1)), ()]),
        Vocabulary([("a", "b")], unknown=("?", "?")),
        Vocabulary(np.arange(3), unknown=None),
    ],
)
def test_a_vocabulary_of_other_things_than_strings_loads_as_it_was_saved(tmp_path, words):
    save_model(tmp_path / "model", Configured(words, rngs=None), {"setting": words})
    assert load_model(tmp_path / "model", Configured).setting == words


@pytest.mark.parametrize(
    "setting",
    [
        enum.IntEnum("Size", "SMALL").SMALL,
        [collections.namedtuple("Pair", "a b")(1, 2)],
        collections.defaultdict(int),
        {1, 2},
        Vocabulary([b"a"]),
    ],
    ids=["enum", "named tuple", "defaultdict", "set", "bytes"],
)
def test_a_setting_that_would_load_as_something_else_is_refused_before_writing(tmp_path, setting):
    with pytest.raises(TypeError, match="in 'setting'"):
        save_model(tmp_path / "model", Configured(setting, rngs=None), {"setting": setting})
    assert not list(tmp_path.iterdir())


def test_raw_bytes_are_not_read_as_another_type(tmp_path):
    settings = {"words": Vocabulary("ab"), "features": 2}
    model = Lookup(**settings, dtype="bfloat16", rngs=nnx.Rngs(0))
    save_model(tmp_path / "model", model, settings | {"dtype": "float16"})
    with pytest.raises(ValueError, match="another type"):
        load_model(tmp_path / "model", Lookup)


def test_threads_that_save_to_one_path_leave_one_whole_model(tmp_path):
    settings = {"in_features": 300, "out_features": 300}
    models = [nnx.Linear(**settings, rngs=nnx.Rngs(seed)) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda model: save_model(tmp_path / "model", model, settings), models * 5))
    kernel = load_model(tmp_path / "model", nnx.Linear).kernel[...]
    assert any((kernel == model.kernel[...]).all() for model in models)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_link_and_a_files_mode_stay(tmp_path):
    (tmp_path / "private").touch(mode=0o600)
    (tmp_path / "link").symlink_to("private")
    save_model(tmp_path / "link", Configured(1, rngs=None), {"setting": 1})
    assert (tmp_path / "link").is_symlink() and (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    assert load_model(tmp_path / "private", Configured).setting == 1


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.layers = seqjax.nn.GRU(3, 7, num_layers=2, dropout=0.5, zoneout=0.5, rngs=rngs)


def test_loading_compiles_nothing_and_the_model_can_train(tmp_path, compilations):
    save_model(tmp_path / "model.npz", Noisy(nnx.Rngs(1)), {})
    jax.clear_caches()
    compilations.clear()
    model = load_model(tmp_path / "model.npz", Noisy)
    assert not compilations
    model.train()
    draws = [model.layers.dropout.rngs(), model.layers.dropout.rngs(), model.layers.noise.rngs()]
    assert len({jax.random.key_data(key).tobytes() for key in draws}) == 3


class NeedsValues(nnx.Module):
    def __init__(self, how, rngs):
        self.weight, table = nnx.Param(rngs.params.normal((3,))), jnp.arange(3.0)
        total = float(table.sum()) if how == "reads" else None
        self.total = lambda: table.sum() if total is None else total


@pytest.mark.parametrize("how", ["reads", "keeps"])
def test_a_constructor_may_read_arrays_or_keep_them_outside_the_state(how, tmp_path):
    model = NeedsValues(how, nnx.Rngs(1))
    save_model(tmp_path / "model.npz", model, {"how": how})
    loaded = load_model(tmp_path / "model.npz", NeedsValues)
    assert loaded.total() == 3
    np.testing.assert_array_equal(loaded.weight[...], model.weight[...])
