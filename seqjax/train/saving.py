"""A trained model as one `.npz` file: its arrays, and a JSON header that says how to build it."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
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
        model = _with_arrays(lambda: model_class(**settings, rngs=nnx.Rngs(0)), arrays)  # type: ignore[call-arg]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{path} does not fit {name}: {error}. Load it with the code that saved it."
        ) from error
    model.eval()
    return model


def _with_arrays(build: Callable[[], Model], arrays: Mapping[str, np.ndarray]) -> Model:
    """Compiling the initialisers takes seconds, so `build` is only traced, unless it needs real values."""
    with contextlib.suppress(Exception):  # if the fault is another, it recurs below
        graph, learned, streams = _outline(build)
        return nnx.merge(graph, from_arrays(arrays, like=learned), _new_streams(streams))
    model = build()
    nnx.update(model, from_arrays(arrays, like=nnx.state(model, LEARNED)))
    return model


def _outline(build: Callable[[], Model]) -> list[Any]:
    """The model's graph, learned state and random streams, with shapes in place of JAX's arrays."""
    parts: list[Any] = []

    def shape_of(leaf: object) -> object:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf

    with jax.checking_leaks():  # it raises if the model keeps an array outside its state
        jax.eval_shape(lambda: parts.extend(jax.tree.map(shape_of, nnx.split(build(), LEARNED, ...))))
    return parts


def _new_streams(streams: nnx.State) -> nnx.State:
    """Counts of zero, and keys that differ from each other but are the same at each load."""
    bits = np.random.default_rng(0)

    def new(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.device_put(np.zeros(leaf.shape, leaf.dtype))
        data = bits.integers(2**32, size=jax.eval_shape(jax.random.key_data, leaf).shape, dtype=np.uint32)
        return jax.random.wrap_key_data(jax.device_put(data), dtype=leaf.dtype)

    return jax.tree.map(new, streams)
