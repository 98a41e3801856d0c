"""The LSTM, GRU and RNN nodes of an ONNX graph, as a model."""

import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from seqjax.cells import LearnedCarry, LSTMState
from seqjax.extras import require
from seqjax.interop import onnx_graph
from seqjax.interop.layouts import CELL_TYPES, Weights, cell_from, split_gates
from seqjax.interop.models import Converted, Layer, converted
from seqjax.interop.onnx_graph import Scope

OPERANDS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
PEEPHOLES = "iof"
# Our name: ONNX's, with its alpha and beta if it takes them.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "tanh": ("Tanh",),
    "relu": ("Relu",),
    "sigmoid": ("Sigmoid",),
    "softsign": ("Softsign",),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
    "identity": ("Affine", 1.0, 0.0),
}
# The fields of our cell that a node's activations stand for, in its order.
ACTIVATION_FIELDS = {
    "LSTM": ("gate_activation", "activation", "activation"),
    "GRU": ("gate_activation", "activation"),
    "RNN": ("activation",),
}
DEFAULT_ACTIVATIONS = {"gate_activation": "Sigmoid", "activation": "Tanh"}
ATTRIBUTES = {"hidden_size", "direction", "layout", "linear_before_reset", "input_forget", "output_sequence"}
ATTRIBUTES |= {"activations", "activation_alpha", "activation_beta"}


def from_onnx(
    source: Any,
    *,
    nodes: int | str | Sequence[int | str] | None = None,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
) -> Converted:
    """A model with the weights of a graph's LSTM, GRU and RNN nodes. What is before and after them is left.

    Args:
        source: the path of an ONNX file, or an `onnx.ModelProto`.
        nodes: the recurrent nodes to stack, by name or by their order in the graph. By default, all of
            them. Each must read the outputs of the one before, with nothing between but a change of axes.
        time_major: whether the model reads `[time, batch, features]`, whatever the nodes' `layout`.
        dtype: of the parameters; by default, the source's.

    Example:
        >>> import seqjax; from flax import nnx
        >>> graph = seqjax.interop.to_onnx(seqjax.nn.GRU(3, 4, num_layers=2, rngs=nnx.Rngs(0)))
        >>> from_onnx(graph, nodes=[0])(np.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 4)
    """
    model = _load(source)
    try:
        chosen = _choose(model, nodes)
        layers = [_layer(node, scope) for node, scope in chosen]
    except ValueError as error:
        raise ValueError(f"{'The ONNX graph' if source is model else source}: {error}") from error
    return converted(layers, time_major=time_major, dtype=dtype)


def _load(source: Any) -> Any:
    onnx = require("onnx", extra="onnx")
    if isinstance(source, onnx.ModelProto):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"from_onnx takes a path or an onnx.ModelProto, got a {type(source).__name__}.")
    protobuf = require("google.protobuf.message", extra="onnx")
    try:
        return onnx.load(source, format="protobuf")
    except (protobuf.DecodeError, onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(
            f"{source} is damaged, lacks its external data or is not an ONNX file ({error}). "
            "Copy it again, with any data file beside it."
        ) from error


def _choose(model: Any, wanted: Any) -> list[tuple[Any, Scope]]:
    if model.functions:
        model = require("onnx.inliner", extra="onnx").inline_local_functions(model)
    everything = list(onnx_graph.all_nodes(model))
    found = [
        each for each in everything if each[0].op_type in CELL_TYPES and each[0].domain in ("", "ai.onnx")
    ]
    if not found:
        raise ValueError(
            f"there is no LSTM, GRU or RNN node among its {len(everything)} nodes. An unrolled or quantised "
            "recurrence cannot be read back: convert the original weights, with `from_torch` for example."
        )
    listing = ", ".join(f"{i}: {node.op_type} {node.name!r}" for i, (node, _) in enumerate(found))
    by_key = dict(enumerate(found)) | {node.name: (node, scope) for node, scope in found}
    keys = range(len(found)) if wanted is None else [wanted] if isinstance(wanted, int | str) else wanted
    if not keys or any(key not in by_key for key in keys):
        raise ValueError(f"nodes must be among its recurrent nodes ({listing}), got {wanted!r}.")
    chosen = [by_key[key] for key in keys]
    for (first, _), (second, scope) in itertools.pairwise(chosen):
        if reason := onnx_graph.obstacle(first, second, scope):
            raise ValueError(
                f"the {second.op_type} node {second.name!r} is not simply the layer after {first.name!r}, "
                f"since {reason}. Convert them apart, with nodes= chosen from ({listing})."
            )
    return chosen


def _layer(node: Any, scope: Scope) -> Layer:
    kind, options = node.op_type, onnx_graph.attributes(node)
    operands = {role: name for role, name in zip(OPERANDS, node.input, strict=False) if name}
    if unknown := sorted(options.keys() - ATTRIBUTES):
        note = " Ours bounds the memory, and ONNX's the gates' inputs." if unknown[0] == "clip" else ""
        raise ValueError(f"seqjax's {kind} cannot express ONNX's {unknown[0]}={options[unknown[0]]}.{note}")
    arrays: dict[str, Any] = {"W": None, "R": None}
    arrays |= {role: scope.constant(operands[role]) for role in ("W", "R", "B", "P") if role in operands}
    direction = options.get("direction", "forward")
    directions = 1 + (direction == "bidirectional")
    for role, array in arrays.items():
        if array is None:
            raise ValueError(
                f"the {kind} node's {role} must be stored in the graph. Export with the weights."
            )
        if array.shape[:1] != (directions,):
            raise ValueError(f"the {direction} {kind} node's {role} cannot have the shape {array.shape}.")
    cells = [
        _cell(kind, options, {role: a[index] for role, a in arrays.items()}, fields)
        for index, fields in enumerate(_activations(kind, options, directions))
    ]
    return Layer(
        _starts(node, scope, operands, cells),
        onnx_graph.merge_after(node, scope),
        reverse=direction == "reverse",
    )


def _cell(kind: str, options: dict[str, Any], arrays: dict[str, np.ndarray], fields: dict[str, Any]) -> Any:
    if kind == "GRU":
        fields["reset_after"] = bool(options.get("linear_before_reset"))
    if kind == "LSTM":
        fields["coupled"] = bool(options.get("input_forget"))
    if "P" in arrays:
        blocks = split_gates(arrays["P"], PEEPHOLES)
        fields["peepholes"] = tuple(blocks[gate] for gate in ("io" if fields["coupled"] else "ifo"))
    biases = np.split(arrays["B"], 2) if "B" in arrays else ()
    return cell_from("ONNX", kind, Weights(arrays["W"].T, arrays["R"].T, *biases), **fields)


def _activations(kind: str, options: dict[str, Any], directions: int) -> list[dict[str, Any]]:
    """The activation fields of each direction's cell."""
    fields = ACTIVATION_FIELDS[kind]
    names = options.get("activations") or [DEFAULT_ACTIVATIONS[field] for field in fields] * directions
    parameters = zip(options.get("activation_alpha", []), options.get("activation_beta", []), strict=False)
    ours = iter([_activation(name, parameters) for name in names])
    cells: list[dict[str, Any]] = [{} for _ in range(directions)]
    for cell, field in itertools.product(cells, fields):
        if (name := next(ours, None)) is None or cell.setdefault(field, name) != name:
            raise ValueError(
                f"seqjax's {kind} takes activations for {fields} in each direction, the same wherever a name "
                f"repeats, so it cannot express activations={names}."
            )
    return cells


def _activation(name: str, parameters: Any) -> str:
    """Those activations that take an alpha and a beta consume the next pair of `parameters`."""
    for ours, (theirs, *expected) in ACTIVATIONS.items():
        if theirs.lower() == name.lower():
            given = next(parameters, (math.nan, math.nan)) if expected else ()
            if np.array_equal(np.array(given, np.float32), np.array(expected, np.float32)):
                return ours
    raise ValueError(
        f"seqjax cannot express the activation {name} as this node sets it. "
        f"It has these, with their alpha and beta: {list(ACTIVATIONS.values())}."
    )


def _starts(node: Any, scope: Scope, operands: dict[str, str], cells: list[Any]) -> list[Any]:
    """The cells, with the initial state that the graph stores for them, if that is not zero."""
    roles = ["initial_c", "initial_h"] if node.op_type == "LSTM" else ["initial_h"]
    stored = [scope.stored_state(operands[role]) if role in operands else 0 for role in roles]
    if all(state is None or not np.any(state) for state in stored):  # None: the caller's `initial_carry`
        return cells
    if any(state is None for state in stored):
        raise ValueError(f"{roles} must both be stored or both come from the graph's inputs. Export them so.")
    by_direction = []
    for role, state in zip(roles, stored, strict=True):
        state = np.array(state, cells[0].input_weights.dtype, ndmin=3)
        rows = state if onnx_graph.attributes(node).get("layout") else state.swapaxes(0, 1)
        if np.any(rows != rows[0]):
            raise ValueError(
                f"seqjax cannot express a stored {role} that differs by row. Export it as an input."
            )
        by_direction.append(np.broadcast_to(rows[0], (len(cells), cells[0].hidden_size)))
    starts = map(LSTMState, *by_direction) if node.op_type == "LSTM" else by_direction[0]
    return [*map(LearnedCarry, cells, starts)]
