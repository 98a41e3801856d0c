"""The LSTM, GRU and RNN nodes of an ONNX graph, as a model."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from seqjax.extras import require
from seqjax.interop import onnx_activations, onnx_graph
from seqjax.interop.layouts import CELL_TYPES, GATES, Weights, cell_from, split_gates
from seqjax.interop.models import Converted, Layer, converted
from seqjax.interop.onnx_graph import Scope
from seqjax.interop.onnx_states import with_starts
from seqjax.interop.onnx_unrolled import rolled

OPERANDS = "X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"
PEEPHOLES = "iof"
COMMON_ATTRIBUTES = {"hidden_size", "direction", "layout", "output_sequence"}
COMMON_ATTRIBUTES |= {"activations", "activation_alpha", "activation_beta"}
OWN_ATTRIBUTES = {"LSTM": {"input_forget"}, "GRU": {"linear_before_reset"}, "RNN": set[str]()}
CHOICES: dict[str, list[Any]] = {
    "direction": ["forward", "reverse", "bidirectional"],
    "layout": [0, 1],
    "input_forget": [0, 1],
}


def from_onnx(
    source: Any,
    *,
    nodes: int | str | Sequence[int | str] | None = None,
    time_major: bool = False,
    dtype: DTypeLike | None = None,
) -> Converted:
    """A model with the weights of a graph's LSTM, GRU and RNN nodes. What is before and after them is left.

    Args:
        source: the path of an ONNX file, an `onnx.ModelProto`, or what `torch.onnx.export` returns.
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
        raise ValueError(
            f"{source if isinstance(source, str | os.PathLike) else 'The ONNX graph'}: {error}"
        ) from error
    return converted(layers, time_major=time_major, dtype=dtype)


def _load(source: Any) -> Any:
    onnx = require("onnx", extra="onnx")
    if isinstance(model := getattr(source, "model_proto", source), onnx.ModelProto):
        return model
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
    everything = list(onnx_graph.all_nodes(rolled(model)))
    found = [
        each for each in everything if each[0].op_type in CELL_TYPES and each[0].domain in ("", "ai.onnx")
    ]
    if not found:
        raise ValueError(
            f"there is no LSTM, GRU or RNN node among its {len(everything)} nodes. A quantised recurrence "
            "cannot be read back, nor can a cell or most unrolled layers: convert the original weights, with "
            "`from_torch` for example. For PyTorch's nn.RNN, an export with dynamo=False also serves."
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
    _check_attributes(kind, options)
    direction = options.get("direction", "forward")
    directions = 2 if direction == "bidirectional" else 1
    arrays: dict[str, Any] = {"W": None, "R": None}
    arrays |= {role: scope.constant(operands[role]) for role in ("W", "R", "B", "P") if role in operands}
    _check_arrays(kind, arrays, directions, options.get("hidden_size"))
    cells = [
        _cell(kind, options, {role: a[index] for role, a in arrays.items()}, fields)
        for index, fields in enumerate(onnx_activations.from_attributes(kind, options, directions))
    ]
    return Layer(
        with_starts(cells, node, operands, scope),
        onnx_graph.merge_after(node, scope),
        reverse=direction == "reverse",
    )


def _check_attributes(kind: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in COMMON_ATTRIBUTES | OWN_ATTRIBUTES[kind]:
            note = " Ours bounds the memory, and ONNX's the gates' inputs." if name == "clip" else ""
            raise ValueError(f"seqjax's {kind} cannot express ONNX's {name}={value}.{note}")
        if name in CHOICES and value not in CHOICES[name]:
            raise ValueError(
                f"the {kind} node's {name} must be one of {CHOICES[name]}, got {value!r}. Export it again."
            )
        if name == "linear_before_reset" and not isinstance(value, int):
            raise ValueError(f"the {kind} node's {name} must be an integer, got {value!r}. Export it again.")


def _check_arrays(kind: str, arrays: dict[str, Any], directions: int, hidden: int | None) -> None:
    if missing := [role for role, array in arrays.items() if array is None]:
        raise ValueError(
            f"the {kind} node's {missing[0]} must be stored in the graph. Export with the weights."
        )
    inputs, recalled = (np.atleast_1d(arrays[role]).shape[-1] for role in "WR")
    hidden = recalled if hidden is None else hidden
    width = len(GATES["ONNX"][kind]) * hidden
    shapes = {
        "W": (directions, width, inputs),
        "R": (directions, width, hidden),
        "B": (directions, 2 * width),
    }
    if kind == "LSTM":
        shapes["P"] = directions, len(PEEPHOLES) * hidden
    for role, array in arrays.items():
        if array.shape != shapes.get(role):
            raise ValueError(
                f"with {directions} direction(s) and hidden_size={hidden}, the {kind} node's {role} must be "
                f"{shapes.get(role, 'absent')}, got the shape {array.shape}. Export it again."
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
