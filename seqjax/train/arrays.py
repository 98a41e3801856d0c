"""Between a pytree of device arrays and named NumPy arrays, the form in which both are stored."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Copy each leaf to the host, under a name such as `lstm/cells/0/bias`. Keys become their raw bits."""
    leaves = _named_leaves(tree).items()
    return {name: np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for name, leaf in leaves}


def from_arrays(arrays: Mapping[str, np.ndarray], like: Any) -> Any:
    """Undo `to_arrays`, into a tree with the structure, shapes and types of `like`, which may be abstract."""
    expected = _named_leaves(like)
    if differing := sorted(arrays.keys() ^ expected.keys()):
        side = "the model" if differing[0] in expected else "the stored state"
        raise ValueError(f"only {side} has {differing[0]}")
    leaves = []
    for name, leaf in expected.items():
        stored = arrays[name]
        if _is_key(leaf):
            value = jax.random.wrap_key_data(jnp.array(stored), dtype=leaf.dtype)
        else:  # NumPy's file format knows no bfloat16, and hands it back as raw bytes
            value = jnp.array(stored.view(leaf.dtype) if stored.dtype.kind == "V" else stored)
        if (value.shape, value.dtype) != (leaf.shape, leaf.dtype):
            raise ValueError(
                f"{name} is stored as {value.dtype}{list(value.shape)}, "
                f"but is {leaf.dtype}{list(leaf.shape)} in the model"
            )
        leaves.append(value)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
