"""Our models as ONNX graphs, with one native LSTM, GRU or RNN node for each layer."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import working_dtype
from seqjax.data import replacing
from seqjax.extras import require
from seqjax.interop.exports import Stack, stack_of
from seqjax.interop.layouts import kind_of
from seqjax.interop.onnx_graph import REDUCTIONS
from seqjax.interop.onnx_layers import native_layer
from seqjax.interop.onnx_tracing import Inputs, convert
from seqjax.sequence.merging import merged_width

OPSET, IR_VERSION = 18, 8


def to_onnx(
    model: Any,
    path: str | os.PathLike[str] | None = None,
    *,
    inputs: Inputs | None = None,
    axes: Mapping[str, Sequence[str | None]] | None = None,
    initial_carry: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> Any:
    """Returns a model as an `onnx.ModelProto`, without dropout, and writes it to `path` if given.

    With `inputs`, the model is any NNX module, a method of one, or a function (extra `export`). The graph's
    inputs are named after its parameters. Its outputs are named after the keys or fields of the result, or
    else "y". LSTM, GRU and RNN layers become native nodes, and other scans become loops.

    Without `inputs`, it is one recurrent layer or cell (extra `onnx`). The graph takes "x",
    `[batch, time, features]`, and "lengths", int32 `[batch]`. It gives "y", zero at padding, and the leaves
    of the final carry, each `[batch, hidden]`: "c_0", "h_0", "c_0_reverse", "h_0_reverse", "c_1" and so on.

    Args:
        inputs: example arguments, in order or by name. The first two axes of the first array are batch and
            time. They stay free, also in any other input that starts with their sizes.
        axes: for an input where that is wrong, the names of its leading axes. None marks a fixed one.
        initial_carry: whether a layer's graph also takes "initial_c_0" and so on, so that it can be streamed.
        metadata: text to store in the file, such as a vocabulary.

    Example:
        >>> import seqjax; from flax import nnx
        >>> graph = to_onnx(seqjax.nn.LSTM(3, 4, rngs=nnx.Rngs(0))).graph
        >>> [value.name for value in (*graph.input, *graph.output)]
        ['x', 'lengths', 'y', 'c_0', 'h_0']
    """
    if inputs is None and axes is not None:
        raise ValueError(f"axes describes the example inputs, got {axes} without any. Pass `inputs=` too.")
    if inputs is not None and initial_carry:
        raise ValueError(
            "initial_carry=True is for a single layer without `inputs`, got both. To stream a model, export "
            "a method that takes its carry, as in `to_onnx(model.stream, inputs=(carry, x))`."
        )
    proto = _layer_graph(model, initial_carry) if inputs is None else convert(model, inputs, axes or {})
    for key, value in (metadata or {}).items():
        proto.metadata_props.add(key=key, value=value)
    if path is not None:
        with replacing(os.fspath(path)) as file:
            file.write(proto.SerializeToString())
    return proto


def _layer_graph(model: Any, initial_carry: bool) -> Any:
    try:
        stack = stack_of(model, "ONNX")
    except ValueError as error:
        raise ValueError(f"{error} With example `inputs=`, `to_onnx` takes any model.") from None
    graph = Graph(working_dtype(*jax.tree.leaves(stack.layers)))
    graph.take("x", ["batch", "time", stack.layers[0][0].input_size])
    graph.take("lengths", ["batch"], np.int32)
    x = graph.add("Transpose", "x", perm=[1, 0, 2])
    for index in range(len(stack.layers)):
        x = _add_layer(graph, stack, index, x, initial_carry)
    width = merged_width(stack.merge, [cell.output_size for cell in stack.layers[-1]])
    graph.give("y", graph.add("Transpose", x, perm=[1, 0, 2]), ["batch", "time", width], first=True)
    return graph.to_model()


class Graph:
    """An ONNX graph under construction. An operand is a value's name, or an array or integers to store."""

    def __init__(self, dtype: Any = np.float32) -> None:
        self.onnx, self.dtype = require("onnx", extra="onnx"), np.dtype(dtype)
        self.proto = self.onnx.GraphProto(name="seqjax")

    def add_node(self, operator: str, operands: Sequence[Any], results: int, **attributes: Any) -> list[str]:
        name = f"{operator}_{len(self.proto.node)}"
        inputs, outputs = [*map(self._name, operands)], [f"{name}:{i}" for i in range(results)]
        self.proto.node.append(self.onnx.helper.make_node(operator, inputs, outputs, name, **attributes))
        return outputs

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.add_node(operator, operands, 1, **attributes)[0]

    def add_recurrence(
        self, cells: Sequence[Any], reverse: bool = False, finals: bool = True, **operands: str
    ) -> list[str]:
        """Adds a layer's native node, with `operands` under ONNX's names. Gives Y, then the `finals`."""
        layer = native_layer(cells, reverse, self.dtype)
        results = 1 + len(layer.states) if finals else 1
        return self.add_node(layer.operator, layer.operands(**operands), results, **layer.attributes)

    def take(self, name: str, shape: Sequence[Any], dtype: Any = None) -> str:
        self.proto.input.append(self._declared(name, shape, dtype))
        return name

    def give(self, name: str, value: str, shape: Sequence[Any] | None, first: bool = False) -> None:
        for node in self.proto.node:
            node.output[:] = [name if output == value else output for output in node.output]
        self.proto.output.insert(0 if first else len(self.proto.output), self._declared(name, shape))

    def to_model(self) -> Any:
        opsets = [self.onnx.helper.make_opsetid("", OPSET)]
        return self.onnx.helper.make_model(
            self.proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="seqjax"
        )

    def _declared(self, name: str, shape: Sequence[Any] | None, dtype: Any = None) -> Any:
        element = self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return self.onnx.helper.make_tensor_value_info(name, element, shape)

    def _name(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        name = f"stored_{len(self.proto.initializer)}"
        self.proto.initializer.append(self.onnx.numpy_helper.from_array(np.asarray(operand), name))
        return name


def _add_layer(graph: Graph, stack: Stack, index: int, x: str, takes_carry: bool) -> str:
    """Adds a layer that reads `x`, `[time, batch, features]`, and gives its outputs in that layout."""
    cells = stack.layers[index]
    states, hidden = "ch" if kind_of(cells[0]) == "LSTM" else "h", cells[0].hidden_size
    suffixes = [f"_{index}", f"_{index}_reverse"][: len(cells)]
    initial: dict[str, Any] = {}
    if takes_carry:
        taken = {(s, d): graph.take(f"initial_{s}{d}", ["batch", hidden]) for d in suffixes for s in states}
        for state in states:
            rows = (graph.add("Unsqueeze", taken[state, suffix], [0]) for suffix in suffixes)
            initial[f"initial_{state}"] = graph.add("Concat", *rows, axis=0)
    elif jax.tree.leaves(starts := stack.starts[index]):
        batch = graph.add("Concat", [1], graph.add("Shape", "lengths"), [1], axis=0)
        stored = np.zeros((len(states), len(cells), 1, hidden), graph.dtype)
        for direction, start in enumerate(starts):
            for by_direction, leaf in zip(stored, jax.tree.leaves(start), strict=False):
                by_direction[direction] = leaf
        initial = {f"initial_{s}": graph.add("Expand", a, batch) for s, a in zip(states, stored, strict=True)}
    y, *results = graph.add_recurrence(cells, stack.reverse, X=x, sequence_lens="lengths", **initial)
    finals = dict(zip("hc", results, strict=False))
    if initial:  # onnxruntime zeroes the state of an empty row, which must keep the one that it came with
        has_steps = graph.add("Unsqueeze", graph.add("Greater", "lengths", np.int32(0)), [1])
        finals = {s: graph.add("Where", has_steps, finals[s], initial[f"initial_{s}"]) for s in states}
    for direction, suffix in enumerate(suffixes):
        for state in states:
            graph.give(state + suffix, graph.add("Gather", finals[state], direction), ["batch", hidden])
    if len(cells) == 1:
        return graph.add("Squeeze", y, [1])
    if stack.merge == "concat":
        return graph.add("Reshape", graph.add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, 2 * hidden])
    if stack.merge not in REDUCTIONS:
        raise ValueError(f"ONNX cannot express merge={stack.merge!r}. Use one of {['concat', *REDUCTIONS]}.")
    return graph.add(REDUCTIONS[stack.merge], y, [1], keepdims=0)
