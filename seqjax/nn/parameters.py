"""Keeps the arrays of a pytree cell as NNX parameters, and gives the cell back."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.tree_util import PyTreeDef

from seqjax.cells.compiling import is_built_in
from seqjax.cells.wrappers import Wrapper
from seqjax.sequence.types import Step


class Leaf(NamedTuple):
    name: str
    is_array: bool  # whether the cell had an array here, which is now kept in a variable


class CellParameters(nnx.Module):
    """A pytree cell's leaves, named after their place in it. Floating arrays are `nnx.Param`s.

    A module in the cell stays a module. Assigning to any field of the cell changes the cell.
    """

    def __init__(self, cell: Step) -> None:
        self._leaves: tuple[Leaf, ...] = ()
        self._keep(cell, [])

    def __getattr__(self, name: str) -> Any:
        """The fields that are no leaves, such as `activation`."""
        if name.startswith("_"):
            raise AttributeError(name)
        cell = read(self)
        while not _has_field(cell, name):
            cell, name = _inner(cell, name)
        return getattr(cell, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_variable = isinstance(value, nnx.Variable)
        if name.startswith("_") or (is_variable and name in vars(self)):
            super().__setattr__(name, value)
            return
        names, leaves = [leaf.name for leaf in self._leaves], leaves_of(self)
        new = _value(value) if is_variable else value
        variables = [_Kept(each, leaf, vars(self)[each]) for each, leaf in zip(names, leaves, strict=True)]
        if is_variable:
            variables.append(_Kept(None, new, value))
        if name in names:
            leaves[names.index(name)] = new
            self._keep(jax.tree.unflatten(self._structure, leaves), variables)
        else:
            self._keep(_replaced(jax.tree.unflatten(self._structure, leaves), name, new), variables)

    def _keep(self, cell: Step, variables: list["_Kept"]) -> None:
        """Holds `cell` in place of the last. An array that is in one of `variables` stays there."""
        for leaf in self._leaves:
            delattr(self, leaf.name)
        named, self._structure = jax.tree.flatten_with_path(cell, is_leaf=_is_nnx)
        self._is_built_in = is_built_in(cell)
        self._leaves = ()
        for path, leaf in named:
            name = jax.tree_util.keystr(path, simple=True, separator="_")
            while name in vars(self) or hasattr(type(self), name):
                name += "_"
            is_array = not _is_nnx(leaf) and hasattr(leaf, "dtype")
            super().__setattr__(name, _variable(name, leaf, variables) if is_array else leaf)
            self._leaves += (Leaf(name, is_array),)


class Layers(nnx.List):
    """A list that holds each cell that is put in it, so that the cell's arrays are parameters."""

    def append(self, cell: Any) -> None:
        super().append(hold(cell))

    def insert(self, index: int, cell: Any) -> None:
        super().insert(index, hold(cell))

    def __setitem__(self, index: Any, cell: Any) -> None:
        super().__setitem__(index, list(map(hold, cell)) if isinstance(index, slice) else hold(cell))


def hold(cell: Any) -> Any:
    """A cell in the form in which a module keeps it. Modules and plain functions stay as they are."""
    if isinstance(cell, CellParameters):
        return cell
    if not callable(cell):
        raise TypeError(f"A cell must be callable as (carry, x) -> (carry, y), got {cell!r}.")
    is_function = jax.tree_util.treedef_is_leaf(jax.tree.structure(cell))
    return cell if isinstance(cell, nnx.Module) or is_function else CellParameters(cell)


def read(held: Any) -> Any:
    """Undoes `hold`, with the parameters' current values."""
    return jax.tree.unflatten(held._structure, leaves_of(held)) if isinstance(held, CellParameters) else held


def structure_of(held: Any) -> PyTreeDef | None:
    """What rebuilds a held built-in cell from its `leaves_of`. None for any other cell."""
    return held._structure if isinstance(held, CellParameters) and held._is_built_in else None


def leaves_of(held: CellParameters) -> list[Any]:
    attributes = vars(held)
    return [_value(attributes[name]) if is_array else attributes[name] for name, is_array in held._leaves]


class _Kept(NamedTuple):
    """A variable with its array, and its name if it has one yet."""

    name: str | None
    array: Array
    variable: nnx.Variable


def _variable(name: str, array: Array, variables: list[_Kept]) -> nnx.Variable:
    for kept in variables:
        if kept.array is array and kept.name in (name, None):
            return kept.variable
    kind = nnx.Param if jnp.issubdtype(array.dtype, jnp.inexact) else nnx.Variable
    return kind(jnp.asarray(array))


def _value(variable: nnx.Variable) -> Array:
    """`get_value` copies a pytree, which would be a third of the time of a streaming step."""
    raw = variable.get_raw_value()
    return raw if isinstance(raw, jax.Array) else variable.get_value()


def _replaced(cell: Any, name: str, value: Any) -> Any:
    """`cell` with another value in a field of its own, or of the cell that it wraps."""
    if _has_field(cell, name):
        return dataclasses.replace(cell, **{name: value})
    return dataclasses.replace(cell, cell=_replaced(*_inner(cell, name), value))


def _inner(cell: Any, name: str) -> tuple[Any, str]:
    """The cell inside a wrapper, and the name there of a field that the wrapper lacks."""
    if not isinstance(cell, Wrapper) or isinstance(cell.cell, nnx.Module):
        raise AttributeError(
            f"This layer's {type(cell).__name__} has no field {name!r}. Replace the layer with another cell, "
            "or, if it wraps a module, use `layer.cell`."
        )
    return cell.cell, name.removeprefix("cell_")


def _has_field(cell: Any, name: str) -> bool:
    return dataclasses.is_dataclass(cell) and any(field.name == name for field in dataclasses.fields(cell))


def _is_nnx(leaf: object) -> bool:
    return isinstance(leaf, nnx.Variable | nnx.Module)
