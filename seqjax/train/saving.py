"""A trained model as one `.npz` file: its arrays, and a JSON header that says how to build it. No pickle."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from flax import nnx

from seqjax.data import Vocabulary, replacing
from seqjax.train.arrays import from_arrays, to_arrays

FORMAT_VERSION = 1
HEADER = "seqjax.json"
LEARNED = nnx.Not(nnx.RngState)  # random streams are no part of what a model has learned

Model = TypeVar("Model", bound=nnx.Module)


def save_model(path: str | Path, model: nnx.Module, settings: Mapping[str, Any]) -> None:
    """Save `model`, with the keyword arguments that build it again: JSON values and vocabularies.

    >>> import tempfile
    >>> settings = {"in_features": 2, "out_features": 3}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_model(f"{folder}/model.npz", nnx.Linear(**settings, rngs=nnx.Rngs(1)), settings)
    ...     load_model(f"{folder}/model.npz", nnx.Linear).kernel.shape
    (2, 3)
    """
    vocabularies = {
        name: {"tokens": value.tokens, "unknown": value.unknown}
        for name, value in settings.items()
        if isinstance(value, Vocabulary)
    }
    header = {
        "format_version": FORMAT_VERSION,
        "class": type(model).__name__,
        "settings": {name: value for name, value in settings.items() if name not in vocabularies},
        "vocabularies": vocabularies,
    }
    try:
        text = json.dumps(header)
    except TypeError as error:
        raise TypeError(
            f"settings must be JSON values or vocabularies: {error}. Leave rngs out, and give types by name."
        ) from error
    arrays: dict[str, Any] = to_arrays(nnx.state(model, LEARNED))
    arrays[HEADER] = np.frombuffer(text.encode(), np.uint8)
    try:
        with replacing(path) as file:
            np.savez(file, **arrays)
    except OSError as error:  # a failed write does not say to which file
        raise OSError(error.errno, error.strerror, str(path)) from error


def load_model(path: str | Path, model_class: type[Model]) -> Model:
    """Build `model_class(**settings, rngs=...)` with the saved arrays, in evaluation mode."""
    name, settings, arrays = _read(path)
    if name != model_class.__name__:
        raise ValueError(f"{path}: expected a saved {model_class.__name__}, got a {name}.")
    try:
        model = model_class(**settings, rngs=nnx.Rngs(0))  # type: ignore[call-arg]
        nnx.update(model, from_arrays(arrays, like=nnx.state(model, LEARNED)))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not fit {name}: {error}. Load it with the code that saved it."
        ) from error
    model.eval()
    return model


def _read(path: str | Path) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """The class name, settings and arrays. The archive's own checksums reveal damage."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            if member := archive.zip.testzip():  # type: ignore[union-attr]
                raise ValueError(f"wrong checksum of {member}")
            header = json.loads(archive[HEADER].tobytes())
            version = header["format_version"]
            if version <= FORMAT_VERSION:
                vocabularies = {name: Vocabulary(**saved) for name, saved in header["vocabularies"].items()}
                arrays = {name: archive[name] for name in archive.files if name != HEADER}
                return header["class"], header["settings"] | vocabularies, arrays
        except _DAMAGE as error:
            raise ValueError(
                f"{path} is damaged or is not a seqjax model ({error}). Copy it again, or train anew."
            ) from error
    raise ValueError(
        f"{path} has format version {version}, and this seqjax reads up to {FORMAT_VERSION}. Upgrade seqjax."
    )


_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, KeyError, TypeError, ValueError
