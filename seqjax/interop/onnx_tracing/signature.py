"""The names and free axes of a graph's inputs, and the names of its outputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.sequence.types import PyTree

Inputs = Sequence[PyTree] | Mapping[str, PyTree]
AxisNames = Sequence[str | None]
Parameter = inspect.Parameter


class Arguments(NamedTuple):
    """The arguments of a call by name, of which the first `positional` are passed in order."""

    names: Sequence[str]
    values: Sequence[PyTree]
    positional: int

    @property
    def arrays(self) -> dict[str, Array]:
        """The leaves, by their names in the graph."""
        pairs = zip(self.names, self.values, strict=True)
        return {_name(name, path): a for name, tree in pairs for path, a in jax.tree.leaves_with_path(tree)}

    def pass_to(self, function: Callable[..., PyTree], leaves: Sequence[Array]) -> PyTree:
        """Calls `function` with other leaves."""
        values = jax.tree.unflatten(jax.tree.structure(self.values), leaves)
        keywords = dict(list(zip(self.names, values, strict=True))[self.positional :])
        return function(*values[: self.positional], **keywords)


def bind(function: Callable[..., PyTree], inputs: Inputs) -> Arguments:
    """Inputs in order go on into the keyword-only parameters, so `(x, lengths)` fits a layer."""
    if isinstance(inputs, Mapping):
        return Arguments(list(inputs), list(map(_as_arrays, inputs.values())), 0)
    values = list(map(_as_arrays, inputs if isinstance(inputs, tuple | list) else [inputs]))
    in_order, by_keyword = [], []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == Parameter.VAR_POSITIONAL:
            in_order += [f"{name}_{index}" for index in range(len(values))]
        elif parameter.kind == Parameter.KEYWORD_ONLY:
            by_keyword.append(name)
        elif parameter.kind != Parameter.VAR_KEYWORD:
            in_order.append(name)
    names = [*in_order, *by_keyword]
    if len(values) > len(names):
        raise ValueError(
            f"The model names the parameters {names}, got {len(values)} inputs. "
            "To pass others by keyword, make `inputs` a dict."
        )
    return Arguments(names[: len(values)], values, len(in_order))


def free_types(
    arguments: Arguments, axes: Mapping[str, AxisNames], time_major: bool
) -> dict[str, jax.ShapeDtypeStruct]:
    """The type of each input. The first sequence's leading axes are free, and so are the same in others."""
    arrays = arguments.arrays
    _check_axes(axes, arrays)
    if not arrays:
        raise ValueError(
            f"inputs must hold an example of each array that the model takes, got {arguments.values}."
        )
    main = min(arrays, key=lambda name: (arrays[name].ndim < 2, name not in arguments.names))
    leading = axes.get(main, ("time", "batch") if time_major else ("batch", "time"))
    sizes = dict(zip(leading, arrays[main].shape, strict=False))

    def names_of(shape: tuple[int, ...]) -> AxisNames:
        fitting = (each for each in (leading, ["batch"]) if tuple(map(sizes.get, each)) == shape[: len(each)])
        return next(fitting, ())

    scope, types = jax.export.SymbolicScope(), {}
    for name, a in arrays.items():
        spec = [axis or "_" for axis in axes.get(name, names_of(a.shape))]
        shape = jax.export.symbolic_shape(", ".join([*spec, "..."]), scope=scope, like=a.shape)
        types[name] = jax.ShapeDtypeStruct(shape, a.dtype)
    return types


def output_names(results: PyTree, taken: Sequence[str]) -> list[str]:
    """Keys and fields name themselves. Other results are "y", or "y_0", "y_1" and so on."""
    names = []
    for path, _ in jax.tree.leaves_with_path(results):
        is_named = path and isinstance(path[0], jax.tree_util.DictKey | jax.tree_util.GetAttrKey)
        name = _name("" if is_named else "y", path)
        names.append(f"output_{name}" if name in taken else name)
    return names


def _name(stem: str, path: jax.tree_util.KeyPath) -> str:
    return "_".join(filter(None, [stem, jax.tree_util.keystr(path, simple=True, separator="_")]))


def _as_arrays(tree: PyTree) -> PyTree:
    """A list of numbers is one array, as it is for `lengths`."""

    def is_numbers(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(map(np.isscalar, jax.tree.leaves(value)))

    return jax.tree.map(jnp.asarray, tree, is_leaf=is_numbers)


def _check_axes(axes: Mapping[str, AxisNames], arrays: Mapping[str, Array]) -> None:
    for name, leading in axes.items():
        if name not in arrays:
            raise ValueError(f"axes must name some of the inputs {list(arrays)}, got {name!r}.")
        are_names = not isinstance(leading, str) and all(a is None or str(a).isidentifier() for a in leading)
        if not are_names or len(leading) > arrays[name].ndim:
            raise ValueError(
                f"axes[{name!r}] must list a name or None for each leading axis of {arrays[name].shape}, "
                f"as in ['batch', 'time']; got {leading!r}."
            )
