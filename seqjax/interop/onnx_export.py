"""Our models as ONNX graphs, with one native LSTM, GRU or RNN node for each layer."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from seqjax.cells.base import working_dtype
from seqjax.data import replacing
from seqjax.extras import require
from seqjax.interop import onnx_activations
from seqjax.interop.exports import Stack, stack_of
from seqjax.interop.layouts import check_fields, join_gates, kind_of, weights_for
from seqjax.interop.onnx_graph import REDUCTIONS
from seqjax.interop.onnx_import import OPERANDS, PEEPHOLES
from seqjax.sequence.merging import merged_width

OPSET, IR_VERSION = 18, 8
EXPRESSIBLE = "activation", "gate_activation", "reset_after", "peepholes", "coupled"


def to_onnx(model: Any, path: str | os.PathLike[str] | None = None, *, initial_carry: bool = False) -> Any:
    """Returns a model or a cell as an `onnx.ModelProto`, without dropout, and writes it to `path` if given.

    The inputs are "x", `[batch, time, features]`, and "lengths", int32 `[batch]`; batch and time are free.
    The outputs are "y", zero at padding, and the leaves of the final carry in their order, each
    `[batch, hidden]`: "c_0", "h_0", "c_0_reverse", "h_0_reverse", "c_1" and so on.

    Args:
        initial_carry: whether the graph also takes "initial_c_0" and so on, so that it can be streamed.

    Example:
        >>> import seqjax; from flax import nnx
        >>> graph = to_onnx(seqjax.nn.LSTM(3, 4, rngs=nnx.Rngs(0))).graph
        >>> [value.name for value in (*graph.input, *graph.output)]
        ['x', 'lengths', 'y', 'c_0', 'h_0']
    """
    stack = stack_of(model, "ONNX")
    graph = Graph(working_dtype(*jax.tree.leaves(stack.layers)))
    graph.take("x", ["batch", "time", stack.layers[0][0].input_size])
    graph.take("lengths", ["batch"], np.int32)
    x = graph.add("Transpose", "x", perm=[1, 0, 2])
    for index in range(len(stack.layers)):
        x = _add_layer(graph, stack, index, x, initial_carry)
    width = merged_width(stack.merge, [cell.output_size for cell in stack.layers[-1]])
    graph.give("y", graph.add("Transpose", x, perm=[1, 0, 2]), ["batch", "time", width], first=True)
    proto = graph.to_model()
    if path is not None:
        with replacing(os.fspath(path)) as file:
            file.write(proto.SerializeToString())
    return proto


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
        described = [_describe(cell) for cell in cells]
        (kind, attributes, arrays), other = described[0], described[-1]
        shapes = jax.tree.map(np.shape, [arrays, other[2]])
        if (kind, attributes, shapes[0]) != (*other[:2], shapes[1]):
            raise ValueError(
                f"An ONNX node cannot express directions that differ, got {kind} {attributes} {shapes[0]} "
                f"and {other[0]} {other[1]} {shapes[1]}. Give both the same width and options."
            )
        stacked = {
            role: np.stack([each[2][role] for each in described]).astype(self.dtype) for role in arrays
        }
        inputs = [(operands | stacked).get(role, "") for role in OPERANDS]
        while isinstance(inputs[-1], str) and not inputs[-1]:
            inputs.pop()
        direction = "bidirectional" if len(cells) == 2 else "reverse" if reverse else "forward"
        attributes |= onnx_activations.to_attributes(cells)
        results = 2 + (kind == "LSTM") if finals else 1
        return self.add_node(kind, inputs, results, direction=direction, **attributes)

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
        if isinstance(operand, str):
            return operand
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


def _describe(cell: Any) -> tuple[str, dict[str, Any], dict[str, np.ndarray]]:
    """One direction's operator, attributes and weights."""
    check_fields(cell, "ONNX", EXPRESSIBLE)
    kind, (w, u, *biases) = kind_of(cell), weights_for("ONNX", cell)
    attributes, arrays = {"hidden_size": cell.hidden_size}, {"W": w.T, "R": u.T}
    if biases[0] is not None:
        arrays["B"] = np.concatenate(biases)
    if kind == "GRU":
        attributes["linear_before_reset"] = int(cell.reset_after)
    if kind == "LSTM":
        attributes["input_forget"] = int(cell.coupled)
        if cell.peepholes is not None:
            blocks = dict(zip("io" if cell.coupled else "ifo", cell.peepholes, strict=True))
            arrays["P"] = join_gates(blocks, PEEPHOLES)
    return kind, attributes, arrays
