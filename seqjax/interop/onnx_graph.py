"""Finds the recurrent nodes of an ONNX graph, the values of their weights, and what lies between them."""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seqjax.extras import require
from seqjax.interop.layouts import CELL_TYPES

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "product": "ReduceProd"}  # merges of the directions
SHAPE_OPERATORS = ("Shape", "Size")
# These copy elements of their first operand; the others only say which.
COPYING_OPERATORS = ("Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile",
                     "Transpose", "Unsqueeze")  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Scope:
    """The values that one graph can name: its own, then those of the graphs around it."""

    model: Any
    graph: Any
    producers: ChainMap[str, Any]  # nodes
    initializers: ChainMap[str, Any]

    def constant(self, name: str) -> np.ndarray | None:
        """A value, or None if it may depend on the graph's inputs."""
        if name in self.initializers:
            return require("onnx", extra="onnx").numpy_helper.to_array(self.initializers[name])
        if any(map(self.is_given, self._upstream([name], lambda _: True))):
            return None
        return self.evaluate([name], {})[0]

    def evaluate(self, names: Sequence[str], known: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Values that follow from the stored ones and those that are `known`."""
        helper = require("onnx", extra="onnx").helper
        values = self._upstream(names, lambda node: known.keys().isdisjoint(node.output)) - known.keys()
        nodes = {id(node): node for value, node in self.producers.items() if value in values}  # in order
        stored = [self.initializers[value] for value in values if value in self.initializers]
        inputs, outputs = ([*map(helper.make_empty_tensor_value_info, each)] for each in (known, names))
        graph = helper.make_graph(list(nodes.values()), "part", inputs, outputs, stored)
        opsets = {opset.domain: opset.version for opset in self.model.opset_import}
        evaluator = require("onnx.reference", extra="onnx").ReferenceEvaluator
        try:
            return evaluator(graph, opsets).run(None, dict(known))
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise ValueError(
                f"{names[0]!r} cannot be computed from the stored values ({error}). "
                "Export with constant folding."
            ) from error

    @functools.cached_property
    def shapes(self) -> dict[str, list[int | None]]:
        """The shapes that ONNX can infer, with None for a free or unknown size."""
        model = require("onnx", extra="onnx").shape_inference.infer_shapes(self.model, data_prop=True)
        graphs = [model.graph, *(graph for node, _ in all_nodes(model) for graph in _subgraphs(node))]
        return {name: list(tensor.dims) for name, tensor in self.initializers.items()} | {
            value.name: [size.dim_value if size.dim_value > 0 else None for size in tensor.shape.dim]
            for graph in graphs
            for value in (*graph.input, *graph.value_info, *graph.output)
            if (tensor := value.type.tensor_type).HasField("shape")
        }

    def origin(self, name: str, through: tuple[str, ...] = COPYING_OPERATORS) -> str:
        """The value that `name` copies its elements from."""
        while name in self.producers and self.producers[name].op_type in through:
            name = self.producers[name].input[0]
        return name

    def sources(self, name: str, known: Collection[str] = ()) -> set[str]:
        """The values whose elements, and not only whose shapes, reach this one, but for the `known` ones."""

        def follows(node: Any) -> bool:
            return node.op_type not in SHAPE_OPERATORS and not any(each in known for each in node.output)

        return self._upstream([name], follows).difference(known)

    def is_given(self, name: str) -> bool:
        """Whether a value is not stored and we cannot compute it: an input, a branch's result, or noise."""
        if (node := self.producers.get(name)) is None:
            return name not in self.initializers
        return bool(_subgraphs(node)) or node.op_type.startswith("Random")

    def axes(self, node: Any) -> list[int] | None:
        """The axes of a Squeeze or a reduction: an attribute in old opsets, an operand in new ones."""
        axes = self.constant(node.input[1]) if any(node.input[1:]) else attributes(node).get("axes")
        return None if axes is None else list(axes)

    def _upstream(self, names: Sequence[str], follows: Callable[[Any], bool]) -> set[str]:
        seen, pending = {""}, list(names)
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                if value in self.producers and follows(node := self.producers[value]):
                    pending += node.input
        return seen - {""}


def attributes(node: Any) -> dict[str, Any]:
    helper = require("onnx", extra="onnx").helper
    return {attribute.name: _decoded(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def scope_of(model: Any, outer: Scope | None = None, graph: Any = None) -> Scope:
    """The scope of the main graph, or of a `graph` within `outer`."""
    graph = graph or model.graph
    producers = {name: node for node in graph.node for name in node.output if name}
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    if outer is None:
        return Scope(model, graph, ChainMap(producers), ChainMap(initializers))
    return Scope(
        model, graph, outer.producers.new_child(producers), outer.initializers.new_child(initializers)
    )


def all_nodes(model: Any, outer: Scope | None = None, graph: Any = None) -> Iterator[tuple[Any, Scope]]:
    """Every node with its scope, in order, those in branches and loop bodies included."""
    scope = scope_of(model, outer, graph)
    for node in scope.graph.node:
        yield node, scope
        for subgraph in _subgraphs(node):
            yield from all_nodes(model, scope, subgraph)


def merge_after(node: Any, scope: Scope) -> str:
    """How the graph joins a node's directions: by a reduction of that axis, or else side by side."""
    merges = {operator: merge for merge, operator in REDUCTIONS.items()}
    for reader in scope.graph.node:
        if reader.op_type in merges and reader.input[0] in node.output[:1]:
            axes = output_axes(node)
            if [axes[axis] for axis in scope.axes(reader) or []] == ["direction"]:
                return merges[reader.op_type]
    return "concat"


def input_axes(node: Any) -> list[str]:
    return ["batch", "time", "features"] if attributes(node).get("layout") else ["time", "batch", "features"]


def output_axes(node: Any) -> list[str]:
    if attributes(node).get("layout"):
        return ["batch", "time", "direction", "features"]
    return ["time", "direction", "batch", "features"]


def obstacle(first: Any, second: Any, scope: Scope) -> str | None:
    """Why the node `second` is not simply the next layer after `first`, or None if it is.

    Exporters join layers with nodes that only move and merge axes. This follows the axes through them.
    """
    between, name = [], second.input[0]
    while name not in first.output[:1]:
        if name not in scope.producers or not scope.producers[name].input:
            return "it does not read that node's outputs"
        between.append(scope.producers[name])
        name = between[-1].input[0]
    axes = output_axes(first)
    for node in reversed(between):
        moved = _axes_after(node, axes, scope, attributes(first).get("direction") == "bidirectional")
        if moved is None:
            return f"a node of type {node.op_type} lies between them"
        axes = moved
    if axes != input_axes(second):
        return f"it reads that node's outputs as {axes}"
    sizes = [
        dict(zip(input_axes(n), scope.shapes.get(n.input[0], ()), strict=False)) for n in (first, second)
    ]
    if any(len({each.get(axis) for each in sizes} - {None}) > 1 for axis in ("time", "batch")):
        return "a Reshape between them mixes time and batch"
    states = {value for state in second.input[5:7] for value in scope.sources(state)}
    if any(scope.producers[value].op_type in CELL_TYPES for value in states if value in scope.producers):
        return "its initial state comes from a recurrent node"
    lengths = {scope.origin("".join(node.input[4:5]), ("Cast", "Identity")) for node in (first, second)}
    return None if len(lengths) == 1 else "they have different sequence_lens"


def _axes_after(node: Any, axes: list[str], scope: Scope, two_way: bool) -> list[str] | None:
    if node.op_type in ("Identity", "Dropout"):
        return axes
    if node.op_type == "Transpose":
        return [axes[axis] for axis in attributes(node).get("perm", range(len(axes))[::-1])]
    if node.op_type == "Reshape":
        drops_direction = axes[-2:] == ["direction", "features"] or ("direction" in axes and not two_way)
    elif node.op_type == "Squeeze" or (
        node.op_type in REDUCTIONS.values() and attributes(node).get("keepdims") == 0
    ):
        drops_direction = [axes[axis] for axis in scope.axes(node) or []] == ["direction"]
    else:
        return None
    return [axis for axis in axes if axis != "direction"] if drops_direction else None


def _subgraphs(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
