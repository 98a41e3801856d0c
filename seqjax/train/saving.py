"""A trained model as one `.npz` file: its arrays, and a JSON header that says how to build it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from flax import nnx

from seqjax.train.archives import read_archive, reporting_damage, write_archive
from seqjax.train.arrays import from_arrays, to_arrays
from seqjax.train.settings import decode_settings, encode_settings

FORMAT_VERSION = 1
LEARNED = nnx.Not(nnx.RngState)  # random streams are no part of what a model has learned

Model = TypeVar("Model", bound=nnx.Module)


def save_model(path: str | Path, model: nnx.Module, settings: Mapping[str, Any]) -> None:
    """Save `model`, with the keyword arguments that build it again: plain values and vocabularies.

    A setting that would not load as it is, such as a set or an enum, is refused before anything is written.

    >>> import tempfile
    >>> settings = {"in_features": 2, "out_features": 3}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save_model(f"{folder}/model.npz", nnx.Linear(**settings, rngs=nnx.Rngs(1)), settings)
    ...     load_model(f"{folder}/model.npz", nnx.Linear).kernel.shape
    (2, 3)
    """
    header = {"format_version": FORMAT_VERSION, "class": type(model).__name__, **encode_settings(settings)}
    try:
        write_archive(path, header, to_arrays(nnx.state(model, LEARNED)))
    except OSError as error:  # a failed write does not say to which file
        raise OSError(error.errno, error.strerror, str(path)) from error


def load_model(path: str | Path, model_class: type[Model]) -> Model:
    """Build `model_class(**settings, rngs=...)` with the saved arrays, in evaluation mode."""
    fix = "Copy it again, or train anew."
    header, arrays = read_archive(path, kind="model", version=FORMAT_VERSION, fix=fix)
    with reporting_damage(path, "model", fix):
        name, settings = header["class"], decode_settings(header)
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
