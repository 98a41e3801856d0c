"""Lets a traced function update the NNX modules among its arguments, as `nnx.jit` does."""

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
        before = [jax.tree.flatten(copy) for copy in copies]
        result = call.on(copies)
        # The others may belong to an outer trace, where NNX forbids even writing the same values back.
        changed = [copy for copy, old in zip(copies, before, strict=True) if _may_differ(copy, *old)]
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


def _may_differ(node: PyTree, old_leaves: list[Any], old_structure: object) -> bool:
    """A module that is no pytree is a leaf, and hides its changes."""
    leaves, structure = jax.tree.flatten(node)
    pairs = zip(leaves, old_leaves, strict=False)
    return structure != old_structure or any(new is not old or _is_node(new) for new, old in pairs)


class _Call:
    """A call whose NNX objects can be exchanged. The function may be one, or a method of one."""

    def __init__(self, function: Callable[..., PyTree], args: PyTree, kwargs: dict[str, Any]) -> None:
        if inspect.ismethod(function):
            args, function = (function.__self__, *args), function.__func__
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten((function, args, kwargs), is_leaf=_is_node)
        self.nodes = [leaf for leaf in self._leaves if _is_node(leaf)]

    def on(self, nodes: list[Any]) -> PyTree:
        others = iter(nodes)
        leaves = (next(others) if _is_node(leaf) else leaf for leaf in self._leaves)
        function, args, kwargs = self._structure.unflatten(leaves)
        return function(*args, **kwargs)
