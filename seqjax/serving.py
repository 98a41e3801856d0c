"""`serve`: a model compiled for inference, which notices when its weights change."""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx

from seqjax.engine.fixed_weights import Arrays, FixedWeights
from seqjax.sequence.types import PyTree

Function = Callable[..., Any]
ARRAYS = (jax.Array, np.ndarray, np.generic)


def serve(model: Function) -> Function:
    """Compiles a model for inference, with its weights arranged once instead of at every call.

    That is what short inputs spend most of their time on. Each call first checks that the weights are still
    the same arrays, and starts afresh if not, so it never uses old ones. Arguments that are arrays may take
    any values, and each new shape compiles. Any other argument is a setting, and each new value compiles.

    Args:
        model: an NNX module or a method of one, which then runs in evaluation mode; or a pure function
            `(weights, *args)` whose first argument is a pytree of JAX arrays.

    Example:
        >>> import seqjax
        >>> model = seqjax.nn.LSTM(3, 4, bidirectional=True, rngs=nnx.Rngs(0))
        >>> served = serve(model)
        >>> served(np.ones((1, 16, 3), np.float32), lengths=np.array([9])).shape
        (1, 16, 8)
    """
    module = getattr(model, "__self__", model)
    if not callable(model):
        raise TypeError(f"serve takes a module, a method or a function; got a {type(model).__name__}.")
    if not isinstance(module, nnx.Module):
        return _ServedFunction(model)
    return _ServedModule(module, type(module).__call__ if module is model else model.__func__)  # type: ignore[attr-defined]


class _Programs:
    """`function(weights, ...)` for one set of weights, compiled for each kind of arguments that it meets."""

    def __init__(self, function: Function, weights: PyTree) -> None:
        self.structure: Any
        self.leaves, self.structure = jax.tree.flatten(weights)
        for path, leaf in jax.tree.leaves_with_path(weights):
            _refuse_tracer(leaf)
            if not isinstance(leaf, jax.Array | np.generic | int | float):
                raise TypeError(
                    "serve needs weights that cannot change in place, but "
                    f"weights{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Use `jax.device_put`."
                )
        self._function, self._fixed = function, FixedWeights(self.leaves)
        self._compiled: dict[Hashable, Callable[[Arrays], PyTree]] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, options))
        key = structure, *map(_kind, leaves)
        arrays: list[Any] = [leaf for leaf in leaves if isinstance(leaf, ARRAYS)]
        if key not in self._compiled:
            for leaf in leaves:
                _refuse_tracer(leaf)
            on_arrays = functools.partial(self._on_arrays, leaves, structure)
            self._compiled[key] = self._fixed.compile(on_arrays, arrays)
        return self._compiled[key](arrays)

    def _on_arrays(self, leaves: list[Any], structure: Any, weights: Arrays, arrays: Arrays) -> Any:
        traced = iter(arrays)
        args, options = structure.unflatten(next(traced) if isinstance(a, ARRAYS) else a for a in leaves)
        return self._function(self.structure.unflatten(weights), *args, **options)


def _kind(leaf: Any) -> tuple[object, ...]:
    if isinstance(leaf, ARRAYS):
        return type(leaf), leaf.shape, leaf.dtype, getattr(leaf, "sharding", None)
    return type(leaf), leaf


def _refuse_tracer(leaf: object) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "A served model is compiled already, and cannot run under `jit`, `grad` or `vmap`, but it got a "
            "tracer. Use the model itself there, or serve the whole function."
        )


class _ServedFunction:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._programs = _Programs(function, ())

    def __call__(self, weights: PyTree, *args: Any, **options: Any) -> Any:
        programs, (leaves, structure) = self._programs, jax.tree.flatten(weights)
        if programs.structure != structure or not _are_same(leaves, programs.leaves):
            self._programs = programs = _Programs(self._function, weights)
        return programs(*args, **options)


class _ServedModule:
    def __init__(self, module: nnx.Module, method: Function) -> None:
        self._module, self._method = module, method
        self._current = self._prepare()

    def __call__(self, *args: Any, **options: Any) -> Any:
        snapshot, programs = self._current
        if snapshot.is_outdated():
            self._current = snapshot, programs = self._prepare()
        return programs(*args, **options)

    def _prepare(self) -> tuple["_Snapshot", _Programs]:
        snapshot, copy = _Snapshot(self._module), nnx.clone(self._module)
        copy.eval()
        graph, state = nnx.split(copy)

        def apply(state: nnx.State, *args: Any, **options: Any) -> Any:
            module = nnx.merge(graph, state, copy=True)
            before = jax.tree.leaves(nnx.state(module))
            results = self._method(module, *args, **options)
            if not _are_same(jax.tree.leaves(nnx.state(module)), before):
                raise ValueError(
                    f"A served model must leave its own state alone, but this {type(module).__name__} "
                    "changes it or draws from its `rngs`. Pass state and keys as arguments, or use `nnx.jit`."
                )
            return results

        return snapshot, _Programs(apply, state)


class _Snapshot:
    """All that a module holds, by identity. Checking it takes microseconds, where `nnx.split` takes many."""

    def __init__(self, module: nnx.Module) -> None:
        nodes = list(_reachable(module, set()))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._views = list(map(_members, nodes))
        self._held = self._now()

    def _now(self) -> list[object]:
        values = (variable.get_raw_value() for variable in self._variables)
        return [*values, *itertools.chain.from_iterable(self._views)]

    def is_outdated(self) -> bool:
        return not _are_same(self._now(), self._held)


def _members(node: object) -> Collection[object]:
    """A view that follows later changes."""
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, dict):
        return node.values()
    return vars(node).values() if isinstance(node, nnx.Pytree) else ()


def _reachable(node: object, seen: set[int]) -> Iterator[object]:
    if id(node) not in seen and (isinstance(node, nnx.Variable | list | dict) or _members(node)):
        seen.add(id(node))
        yield node
        for member in _members(node):
            yield from _reachable(member, seen)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
