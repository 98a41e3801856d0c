"""Between a pytree of device arrays and named NumPy arrays, the form in which both are stored."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Tree = TypeVar("Tree")
IN_AN_ACTIVATION = re.compile(r"(forward|backward)/\d+/(cell_)*(gate_)?activation/")


def to_arrays(tree: object) -> dict[str, np.ndarray]:
    """Copy each leaf to the host, under a name such as `lstm/cells/0/bias`. Keys become their raw bits."""
    leaves = _named_leaves(tree).items()
    return {name: np.array(jax.random.key_data(leaf) if _is_key(leaf) else leaf) for name, leaf in leaves}


def from_arrays(arrays: Mapping[str, np.ndarray], like: Tree, *, promote: bool = False) -> Tree:
    """Undo `to_arrays`, into a tree with the structure, shapes and types of `like`, which may be abstract.

    With `promote`, an array of another type than its leaf takes the wider of the two.
    """
    expected = _named_leaves(like)
    arrays = _with_modules_in_cells(arrays, expected)
    if differing := sorted(arrays.keys() ^ expected.keys()):
        side = "the model" if differing[0] in expected else "the stored state"
        raise ValueError(f"only {side} has {differing[0]}")
    leaves = [_restored(name, arrays[name], leaf, promote) for name, leaf in expected.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def is_plain(dtype: np.dtype) -> bool:
    """Whether NumPy's file format knows the type. Others, such as bfloat16, are stored as raw bytes."""
    return dtype.type.__module__ == "numpy"


def _with_modules_in_cells(
    arrays: Mapping[str, np.ndarray], expected: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Migrates what seqjax 0.1.0 stored of a module inside a pytree cell.

    It joined the module's names with "_", and left out an activation's parameters, which never changed.
    """
    migrated = dict(arrays)
    unused = {name.replace("/", "_"): name for name in arrays.keys() - expected.keys()}
    for name in expected.keys() - arrays.keys():
        if old_name := unused.pop(name.replace("/", "_"), None):
            migrated[name] = migrated.pop(old_name)
        elif IN_AN_ACTIVATION.search(name) and isinstance(expected[name], jax.Array | np.ndarray):
            migrated[name] = to_arrays([expected[name]])["0"]
    return migrated


def _restored(name: str, stored: np.ndarray, leaf: Any, promote: bool) -> Any:
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        if (stored.shape, stored.dtype) == (np.shape(leaf), np.asarray(leaf).dtype):
            return stored if hasattr(leaf, "dtype") else stored.item()  # JAX would cut it to 32 bits
        leaf = jnp.asarray(leaf)
    if _is_key(leaf):
        value = jax.random.wrap_key_data(jax.device_put(stored), dtype=leaf.dtype)
    elif stored.dtype.type is not np.void:
        value = jax.device_put(stored)
    elif not is_plain(leaf.dtype) and stored.itemsize == leaf.dtype.itemsize:
        value = jax.device_put(stored.view(leaf.dtype))
    else:
        raise ValueError(f"{name} is stored in another type than the model's {leaf.dtype}")
    if promote and value.dtype != leaf.dtype and value.shape == leaf.shape:
        return value.astype(jnp.promote_types(value.dtype, leaf.dtype))
    if (value.shape, value.dtype) != (leaf.shape, leaf.dtype):
        raise ValueError(
            f"{name} is stored as {value.dtype}{list(value.shape)}, "
            f"but is {leaf.dtype}{list(leaf.shape)} in the model"
        )
    return value


def _named_leaves(tree: object) -> dict[str, Any]:
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value")
        while name in named:  # the key "a/b", beside "b" within "a"
            name += "'"
        named[name] = leaf
    return named


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
