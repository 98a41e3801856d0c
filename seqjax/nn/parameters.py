"""Keeps the arrays of a pytree cell as NNX parameters, and gives the cell back."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from seqjax.sequence import dispatch


class CellParameters(nnx.Module):
    """A pytree cell's leaves, named after their place in it. Floating arrays are `nnx.Param`s."""

    def __init__(self, cell: Any) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(cell, is_leaf=_is_variable)
        self._is_plain_data = dispatch.is_plain_data(cell)
        self._fields: tuple[tuple[str, bool], ...] = ()  # each leaf's name, and whether it was an array
        for path, leaf in leaves:
            name = jax.tree_util.keystr(path, simple=True, separator="_")
            while hasattr(self, name):
                name += "_"
            if is_array := not _is_variable(leaf) and hasattr(leaf, "dtype"):
                leaf = (nnx.Param if jnp.issubdtype(leaf.dtype, jnp.inexact) else nnx.Variable)(
                    jnp.asarray(leaf)
                )
            setattr(self, name, leaf)
            self._fields += ((name, is_array),)


def hold(cell: Any) -> Any:
    """A cell in the form in which a module keeps it. Modules and plain functions stay as they are."""
    if not callable(cell):
        raise TypeError(f"A cell must be callable as (carry, x) -> (carry, y), got {cell!r}.")
    is_function = jax.tree_util.treedef_is_leaf(jax.tree.structure(cell))
    return cell if isinstance(cell, nnx.Module) or is_function else CellParameters(cell)


def read(held: Any) -> Any:
    """Undoes `hold`, with the parameters' current values."""
    return jax.tree.unflatten(held._structure, leaves_of(held)) if isinstance(held, CellParameters) else held


def structure_of(held: Any) -> Any:
    """What rebuilds a held dataclass of arrays from its `leaves_of`. None for any other cell."""
    return held._structure if isinstance(held, CellParameters) and held._is_plain_data else None


def leaves_of(held: CellParameters) -> list[Any]:
    attributes = vars(held)
    return [_value(attributes[name]) if is_array else attributes[name] for name, is_array in held._fields]


def _value(variable: nnx.Variable) -> Any:
    """`get_value` copies a pytree, which would be a third of the time of a streaming step."""
    raw = variable.get_raw_value()
    return raw if isinstance(raw, jax.Array) else variable.get_value()


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, nnx.Variable)
