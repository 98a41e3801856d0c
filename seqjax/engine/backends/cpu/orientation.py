"""Orders the axes of a store's loop nest, and picks the one that runs along the vector lanes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from seqjax.engine.backends.cpu.llvm import lanes_for
from seqjax.engine.ir import ops
from seqjax.engine.ir.graph import Graph
from seqjax.engine.ir.nodes import FLOAT64, Access, Apply, Constant, Load, Node, Position, Store, ancestors
from seqjax.engine.ir.tensors import reshape_access

TRANSCENDENTAL_INSTRUCTIONS = 16
LIBRARY_CALL_INSTRUCTIONS = 100  # for each lane
FOLD_INSTRUCTIONS = 5  # to reduce one vector across its lanes, among many


class Oriented(NamedTuple):
    """A store whose last axis is evaluated `lanes` elements at a time."""

    store: Store
    lanes: int


def axes_of(nodes: Sequence[Node], leaves: dict[Node, Load] | None = None) -> dict[Node, frozenset[int]]:
    """The axes along which each node varies. `nodes` has arguments first; `leaves` replace some by loads."""
    found: dict[Node, frozenset[int]] = {}
    for original in nodes:
        node = (leaves or {}).get(original, original)
        strides = node.access.strides if isinstance(node, Load | Position) else ()
        own = frozenset(axis for axis, stride in enumerate(strides) if stride)
        found[original] = own.union(*(found[arg] for arg in node.args))
    return found


def is_library_call(op: str, dtype: np.dtype) -> bool:
    """Whether an operation calls the C library for each lane."""
    return op in ops.FROM_THE_C_LIBRARY or (dtype == FLOAT64 and op in ("pow", "sin", "cos", "erf", "erfc"))


def instructions(node: Node, lanes: int) -> int:
    """Roughly, for one vector."""
    if not isinstance(node, Apply):
        return 1 if isinstance(node, Load | Position) else 0
    if is_library_call(node.op, node.dtype):
        return LIBRARY_CALL_INSTRUCTIONS * lanes
    if node.op in ops.TRANSCENDENTAL:
        return TRANSCENDENTAL_INSTRUCTIONS * node.dtype.itemsize // 4
    if node.op in ("div", "rem") and node.dtype.kind != "f" and not isinstance(node.args[1], Constant):
        return 20 * lanes
    return 6 if node.op in ops.COSTLY else 1


def nest_instructions(store: Store, nodes: Sequence[Node], axis: int, lanes: int) -> float:
    """Roughly how many instructions the store takes with vectors along `axis`."""
    varies = axes_of(nodes)

    def moving(access: Access, offsets: Sequence[Node] = ()) -> int:
        is_scattered = access.strides[axis] not in (0, 1) or any(axis in varies[node] for node in offsets)
        return 2 * (lanes - 1) if is_scattered else 0

    each = 1 + moving(store.access) + sum(instructions(node, lanes) for node in nodes)
    each += sum(moving(node.access, node.args) for node in nodes if isinstance(node, Load))
    size = store.shape[axis]
    folds = store.target.size if store.combine and lanes > 1 and not store.access.strides[axis] else 0
    return math.prod(store.shape) // size * -(-size // lanes) * each + FOLD_INSTRUCTIONS * folds


def orient(graph: Graph, store: Store, most_lanes: int) -> Oriented:
    """Stores that sweep one array get one order, so that they can share a nest and their common work."""
    rank, nodes = len(store.shape), ancestors([store.value])
    if not rank:
        return Oriented(store, 1)
    if store.offset is not None:  # lanes must not meet in one place, nor cover one twice
        is_window = (
            store.access.strides[-1] == 1 and rank - 1 not in axes_of(ancestors([store.offset]))[store.offset]
        )
        return Oriented(store, math.gcd(store.shape[-1], most_lanes) if is_window else 1)
    if any(node.dtype.itemsize > 4 for node in nodes):
        most_lanes = max(most_lanes // 2, 1)
    kept = [axis for axis in range(rank) if store.access.strides[axis]]
    candidates = [(axis, lanes_for(store.shape[axis], most_lanes)) for axis in reversed(range(rank))]
    candidates = [(axis, lanes) for axis, lanes in candidates if lanes > 1] + [((kept or [rank - 1])[-1], 1)]
    last, lanes = min(candidates, key=lambda candidate: nest_instructions(store, nodes, *candidate))

    accesses = [*(node.access for node in nodes if isinstance(node, Load)), store.access]
    widest = max(
        accesses,
        key=lambda access: math.prod(n for n, s in zip(store.shape, access.strides, strict=True) if s),
    )
    others = [axis for axis in range(rank) if axis != last]
    if all(widest.strides):
        others.sort(key=lambda axis: -abs(widest.strides[axis]))
    else:  # a product of matrices, whose sums should stay in registers
        others.sort(key=lambda axis: axis not in kept)
    return Oriented(_permuted(graph, store, [*others, last]), lanes)


def _permuted(graph: Graph, store: Store, order: Sequence[int]) -> Store:
    if list(order) == sorted(order):
        return store

    def change(access: Access) -> Access:
        return Access(access.offset, tuple(access.strides[axis] for axis in order))

    shape = tuple(store.shape[axis] for axis in order)
    return store._replace(shape=shape, value=graph.view(store.value, change), access=change(store.access))


def merged(graph: Graph, store: Store) -> Store:
    """The store with its axes merged into one, if they lie end to end in all that it touches."""
    flat = (math.prod(store.shape),)
    access = reshape_access(store.access, store.shape, flat)
    value = access and graph.substitute(store.value, lambda each: reshape_access(each, store.shape, flat))
    return store._replace(shape=flat, value=value, access=access) if access and value else store
