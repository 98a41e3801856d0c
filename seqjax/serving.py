"""`serve`: a model compiled for inference, which notices when its weights change."""

import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from seqjax.engine.fixed_weights import Arrays, FixedWeights

Function = Callable[..., Any]
ARRAYS = (jax.Array, np.ndarray, np.generic)


def serve(model: Function) -> Function:
    """Compiles a model for inference, with its weights arranged once instead of at every call.

    That is what short inputs spend most of their time on. Each call first checks that the model still holds
    the same arrays, and starts afresh if not, so it never uses old ones. Arguments that are arrays may take
    any values, and each new shape compiles. Any other argument is a setting, and each new value compiles.

    Args:
        model: an NNX module or a method of one. It runs in evaluation mode.

    Example:
        >>> import seqjax
        >>> model = seqjax.nn.LSTM(3, 4, bidirectional=True, rngs=nnx.Rngs(0))
        >>> served = serve(model)
        >>> served(np.ones((1, 16, 3), np.float32), lengths=np.array([9])).shape
        (1, 16, 8)
    """
    if isinstance(model, types.MethodType) and isinstance(model.__self__, nnx.Module):
        return _Served(model.__self__, model.__func__)
    if isinstance(model, nnx.Module) and callable(model):
        return _Served(model, type(model).__call__)
    raise TypeError(
        f"serve takes a callable NNX module or a plain method of one, whose weights it can watch; got a "
        f"{type(model).__name__}. Make the function a method, or put cells in `seqjax.nn.Recurrent`."
    )


class _Served:
    def __init__(self, module: nnx.Module, method: Function) -> None:
        self._module, self._method = module, method
        self._current = _Snapshot(module), _Programs(module, method)

    def __call__(self, *args: Any, **options: Any) -> Any:
        snapshot, programs = self._current
        if snapshot.is_outdated():
            self._current = snapshot, programs = (
                _Snapshot(self._module),
                _Programs(self._module, self._method),
            )
        return programs(*args, **options)


class _Programs:
    """A method of a module as it is now, compiled for each kind of arguments that it meets."""

    def __init__(self, module: nnx.Module, method: Function) -> None:
        copy = nnx.clone(module)
        copy.eval()
        self._graph, self._state = nnx.split(copy)
        for path, leaf in jax.tree.leaves_with_path(self._state):
            if not isinstance(leaf, jax.Array | np.generic | int | float):
                raise TypeError(
                    "serve needs weights that cannot change in place, but "
                    f"{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Use `jax.device_put`."
                )
        self._method, self._fixed = method, FixedWeights(jax.tree.leaves(self._state))
        self._compiled: dict[Hashable, Callable[[Arrays], Any]] = {}

    def __call__(self, *args: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, options))
        key = structure, jax.default_matmul_precision.value, jax.enable_x64.value, *map(_kind, leaves)
        arrays: list[Any] = [leaf for leaf in leaves if isinstance(leaf, ARRAYS)]
        if key not in self._compiled:
            _refuse_tracers([*leaves, *jax.tree.leaves(self._state), jnp.negative(0)])
            self._compiled[key] = self._fixed.compile(
                functools.partial(self._apply, leaves, structure), arrays
            )
        return self._compiled[key](arrays)

    def _apply(self, leaves: list[Any], structure: Any, weights: Arrays, arrays: Arrays) -> Any:
        traced = iter(arrays)
        args, options = structure.unflatten(next(traced) if isinstance(a, ARRAYS) else a for a in leaves)
        state = jax.tree.unflatten(jax.tree.structure(self._state), weights)
        module = nnx.merge(self._graph, state, copy=True)
        before = _changeable_state(module)
        results = self._method(module, *args, **options)
        if not _are_same(_changeable_state(module), before):
            raise ValueError(
                f"A served model must leave its own state alone, but this {type(module).__name__} "
                "changes it or draws from its `rngs`. Pass state and keys as arguments, or use `nnx.jit`."
            )
        return results


def _changeable_state(module: nnx.Module) -> list[Any]:
    """Parameters are left out, since Flax's transforms write them back even if they stay as they are."""
    return jax.tree.leaves(nnx.state(module, nnx.Not(nnx.Param)))


def _kind(leaf: Any) -> tuple[object, ...]:
    if isinstance(leaf, jax.Array):
        return type(leaf), leaf.shape, leaf.dtype, leaf.weak_type, getattr(leaf, "sharding", None)  # type: ignore[attr-defined]
    if isinstance(leaf, ARRAYS):
        return type(leaf), leaf.shape, leaf.dtype
    if not isinstance(leaf, Hashable):
        raise TypeError(f"A served model takes arrays and hashable settings; got a {type(leaf).__name__}.")
    return type(leaf), leaf


def _refuse_tracers(values: list[Any]) -> None:
    if any(isinstance(value, jax.core.Tracer) for value in values):
        raise TypeError(
            "A served model is compiled already, and cannot run under `jit`, `grad` or `vmap`. "
            "Use the model itself there, or serve a method that does the whole job."
        )


class _Snapshot:
    """All that a module holds, by identity. Checking it takes microseconds, where `nnx.split` takes many."""

    def __init__(self, module: nnx.Module) -> None:
        nodes = list(_reachable(module, {}))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._views = [view for view in map(_view, nodes) if view is not None]
        self._held = self._now()

    def _now(self) -> list[object]:
        values = (variable.get_raw_value() for variable in self._variables)
        return [*values, *itertools.chain.from_iterable(self._views)]

    def is_outdated(self) -> bool:
        return not _are_same(self._now(), self._held)


def _view(node: Any) -> Collection[object] | None:
    """What a mutable container holds, in a view that follows later changes."""
    if isinstance(node, list):
        return node
    if isinstance(node, dict):
        return node.values()
    is_record = dataclasses.is_dataclass(type(node)) and not node.__dataclass_params__.frozen
    has_attributes = is_record or isinstance(node, nnx.Pytree | nnx.State | types.SimpleNamespace)
    return getattr(node, "__dict__", {}).values() if has_attributes else None


def _reachable(node: object, seen: dict[int, object]) -> Iterator[object]:
    if id(node) in seen:
        return
    seen[id(node)] = node
    yield node
    members = [node.get_raw_value()] if isinstance(node, nnx.Variable) else _view(node)
    if members is None:
        members = jax.tree.leaves(node, is_leaf=lambda member: member is not node)
    for member in members:
        yield from _reachable(member, seen)


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
