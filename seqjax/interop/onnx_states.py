"""The initial state that an ONNX graph stores for a recurrent node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from seqjax.cells import LearnedCarry, LSTMState
from seqjax.extras import require
from seqjax.interop.onnx_graph import COPYING_OPERATORS, SHAPE_OPERATORS, Scope, attributes

FREE_SIZE = 2  # stands for the size of a free axis: the fewest rows that can differ


def with_starts(cells: list[Any], node: Any, operands: dict[str, str], scope: Scope) -> list[Any]:
    """A node's cells, with the initial state that the graph stores for them, if that is not zero."""
    roles = ["initial_c", "initial_h"] if node.op_type == "LSTM" else ["initial_h"]
    names = {role: operands[role] for role in roles if role in operands}
    for role, name in names.items():
        _check_width(scope.shapes.get(name), role, cells[0].hidden_size)
    stored = {role: stored_state(name, scope) for role, name in names.items()}
    zeros = np.zeros((len(cells), cells[0].hidden_size), cells[0].input_weights.dtype)
    starts = {role: _one_row(stored.get(role), role, node, zeros) for role in roles}
    if not any(map(np.any, starts.values())):
        return cells
    if any(state is None for state in stored.values()):
        raise ValueError(f"{roles} must both be stored or both come from the graph's inputs. Export them so.")
    by_direction = map(LSTMState, *starts.values()) if node.op_type == "LSTM" else starts["initial_h"]
    return [*map(LearnedCarry, cells, by_direction)]


def stored_state(name: str, scope: Scope) -> np.ndarray | None:
    """A state, or something that broadcasts to it. None if it comes from the graph's inputs."""
    if (fill := _fill(scope.origin(name), scope)) is not None:
        return fill
    if (state := scope.constant(name)) is not None:
        return state
    gathered = scope.origin(name, tuple(set(COPYING_OPERATORS) - {"Gather"}))
    rows = _reordered_rows(gathered, scope)
    known = {} if rows is None else {gathered: rows}
    sources = scope.sources(name, known)
    if any(map(scope.is_given, sources)):
        return None
    sizes = {
        value: _size(node, scope)
        for value in sources
        if (node := scope.producers.get(value)) and node.op_type in SHAPE_OPERATORS
    }
    return scope.evaluate([name], known | sizes)[0]


def _fill(name: str, scope: Scope) -> np.ndarray | None:
    """The one number that fills a value, if it is so."""
    node = scope.producers.get(name)
    if node and node.op_type == "ConstantOfShape":
        value = attributes(node).get("value")
        to_array = require("onnx", extra="onnx").numpy_helper.to_array
        return np.zeros(()) if value is None else to_array(value).reshape(())
    if node and node.op_type == "ConstantFill":  # its forerunner, before opset 9
        return np.asarray(attributes(node).get("value", 0.0))
    if (array := scope.constant(name)) is None or len(np.unique(array)) != 1:
        return None
    return np.asarray(array.flat[0])


def _reordered_rows(name: str, scope: Scope) -> np.ndarray | None:
    """Packing sorts a state's rows by length, which changes nothing if they are equal. This gives those."""
    node = scope.producers.get(name)
    if not node or node.op_type != "Gather" or not any(map(scope.is_given, scope.sources(node.input[1]))):
        return None
    rows = stored_state(node.input[0], scope)
    if rows is None or rows.ndim != 3:
        return None
    return rows if np.all(rows == rows.take([0], attributes(node).get("axis", 0))) else None


def _size(node: Any, scope: Scope) -> np.ndarray:
    """What a Shape or Size node gives, for some size of the free axes."""
    if (shape := scope.shapes.get(node.input[0])) is None:
        raise ValueError(
            f"an initial state is computed from stored values and the shape of {node.input[0]!r}, which is "
            "unknown. Export with the shapes of the inputs, or with the state as an input."
        )
    sizes = np.array([FREE_SIZE if size is None else size for size in shape], np.int64)
    if node.op_type == "Size":
        return np.asarray(sizes.prod())
    return sizes[attributes(node).get("start") : attributes(node).get("end")]


def _check_width(shape: Sequence[int | None] | None, role: str, hidden: int) -> None:
    if shape and shape[-1] not in (None, hidden):
        raise ValueError(
            f"{role} must have the node's hidden_size of {hidden}, got the shape {shape}. PyTorch writes "
            "such a node for proj_size, and loses the projection: convert that module with `from_torch`."
        )


def _one_row(state: np.ndarray | None, role: str, node: Any, zeros: np.ndarray) -> np.ndarray:
    """From a state whose rows are equal, one like `zeros`, which is `[directions, hidden]`."""
    if state is None:
        return zeros
    if state.ndim == 0:
        return np.full_like(zeros, state)
    rows = state if attributes(node).get("layout") or state.ndim != 3 else state.swapaxes(0, 1)
    if rows.shape[1:] != zeros.shape:
        raise ValueError(
            f"each row of {role} must be [directions, hidden_size], here {zeros.shape}, but it has the shape "
            f"{state.shape}. Export it again."
        )
    if np.any(rows != rows[0]):
        raise ValueError(f"seqjax cannot express a stored {role} that differs by row. Export it as an input.")
    return rows[0].astype(zeros.dtype)
