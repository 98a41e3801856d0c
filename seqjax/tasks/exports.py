"""What the tasks' ONNX graphs have in common."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import seqjax

Path = str | os.PathLike[str]
LENGTHS = np.array([5, 3], np.int32)  # of the example inputs


def example(*features: int, dtype: type = np.int32) -> np.ndarray:
    """`[batch, time, *features]` of zeros and ones, which every model takes."""
    shape = (len(LENGTHS), LENGTHS.max(), *features)
    return np.random.default_rng(0).integers(2, size=shape).astype(dtype)


def export(
    function: Callable[..., Any],
    path: Path,
    inputs: Sequence[Any],
    axes: Mapping[str, Sequence[str]] | None = None,
    **metadata: object,
) -> None:
    """`to_onnx`, with each item of `metadata` as JSON."""
    texts = {name: json.dumps(value) for name, value in metadata.items()}
    seqjax.interop.to_onnx(function, path, inputs=inputs, axes=axes, metadata=texts)


def export_stream(
    model: nnx.Module, stream: Callable[..., Any], path: Path, x: np.ndarray, **metadata: object
) -> None:
    """For `stream(model, carry, x, lengths=) -> (carry, outputs by name)`.

    The graph continues from "carry_0", "carry_1", ..., or starts afresh in the rows where "reset" is True.
    """
    model = nnx.clone(model)
    model.eval()
    leaves, structure = jax.tree.flatten(jax.eval_shape(lambda: stream(model, None, x)[0]))

    def chunk(x: jax.Array, lengths: jax.Array, reset: jax.Array, carry: Any) -> dict[str, Any]:
        fresh = jax.tree.leaves(stream(model, None, x[:, :1], lengths=jnp.zeros_like(lengths))[0])
        first = [jax.vmap(jnp.where)(reset, new, old) for new, old in zip(fresh, carry, strict=True)]
        last, outputs = stream(model, jax.tree.unflatten(structure, first), x, lengths=lengths)
        return {**outputs, "next_carry": jax.tree.leaves(last)}

    carry = tuple(np.zeros(leaf.shape, leaf.dtype) for leaf in leaves)
    axes = {f"carry_{index}": ["batch"] for index in range(len(carry))}
    export(chunk, path, (x, LENGTHS, np.ones(len(x), bool), carry), axes, **metadata)
