"""Lets a traced function update the NNX modules among its arguments, as `nnx.jit` does."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from seqjax.sequence.types import PyTree

TAG = "seqjax.fuse"
Thunk = Callable[[], PyTree]


def call_through(
    run: Callable[[Thunk], PyTree], function: Callable[..., PyTree], args: PyTree, kwargs: dict[str, Any]
) -> PyTree:
    """`function(*args, **kwargs)`, where `run` traces a thunk and gives its result."""
    call = _Call(function, args, kwargs)
    if not call.nodes:
        return run(lambda: function(*args, **kwargs))
    from flax import nnx

    def with_state() -> PyTree:
        copies = nnx.from_tree(state, ctxtag=TAG, is_inner=True)
        before = list(map(_snapshot, copies))
        result = call.on(copies)
        # The others may belong to an outer trace, where NNX forbids even writing the same values back.
        changed = [copy for copy, old in zip(copies, before, strict=True) if _has_changed(copy, old)]
        return nnx.to_tree((changed, result), ctxtag=TAG)

    with nnx.update_context(TAG):
        state = nnx.to_tree(call.nodes, ctxtag=TAG)
        return nnx.from_tree(run(with_state), ctxtag=TAG, is_inner=False)[1]


def on_copies(function: Callable[..., PyTree], args: PyTree, kwargs: dict[str, Any]) -> Thunk:
    """The call as a thunk that changes no module."""
    call = _Call(function, args, kwargs)
    if not call.nodes:
        return lambda: function(*args, **kwargs)
    from flax import nnx

    return lambda: call.on(nnx.clone(call.nodes))


def _is_node(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


def _snapshot(node: PyTree) -> tuple[object, list[Any]]:
    from flax import nnx

    graph, state = nnx.split(node)
    return graph, jax.tree.leaves(state)


def _has_changed(node: PyTree, before: tuple[object, list[Any]]) -> bool:
    graph, values = _snapshot(node)
    return graph != before[0] or any(new is not old for new, old in zip(values, before[1], strict=True))


def _nodes_in(tree: PyTree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_node) if _is_node(leaf)]


class _Call:
    """A call whose NNX objects can be exchanged. The function may be one, a method of one, or a `partial`."""

    def __init__(self, function: Callable[..., PyTree], args: PyTree, kwargs: dict[str, Any]) -> None:
        if isinstance(function, functools.partial):
            args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
        if inspect.ismethod(function):
            args, function = (function.__self__, *args), function.__func__
        self._values, self._names = [function, *args, *kwargs.values()], list(kwargs)
        self.nodes = _nodes_in(self._values)

    def on(self, nodes: list[Any]) -> PyTree:
        """An argument that holds no such object is passed on itself."""
        others = iter(nodes)

        def exchanged(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: next(others) if _is_node(leaf) else leaf, tree, is_leaf=_is_node)

        function, *values = (exchanged(value) if _nodes_in(value) else value for value in self._values)
        count = len(values) - len(self._names)
        return function(*values[:count], **dict(zip(self._names, values[count:], strict=True)))
