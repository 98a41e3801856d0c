"""Turns an unrolled plain RNN into an RNN node. PyTorch's default exporter writes `nn.RNN` step by step:

projected = x @ W + b_x
h_t = activation((h_{t-1} @ U + b_h) + projected[t])
y = concatenate(h_0, h_1, ...)
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from seqjax.extras import require
from seqjax.interop.layouts import Weights
from seqjax.interop.onnx_graph import Scope, attributes, scope_of
from seqjax.interop.onnx_states import stored_state


class Affine(NamedTuple):
    """The names in `operand @ matrix + bias`. The bias may be None."""

    operand: str
    matrix: str
    bias: str | None


class Step(NamedTuple):
    """The names in `output = activation(recalled + projected)`."""

    activation: str
    recalled: str
    projected: str
    output: str


class Run(NamedTuple):
    """One direction of one layer.

    Attributes:
        x, start: the names of its input and its initial state, which is "" for zeros.
        states: the names of its outputs, in the order of time.
    """

    x: str
    start: str
    states: list[str]
    weights: Weights
    activation: str
    reverse: bool


def rolled(model: Any) -> Any:
    """A copy of the model with an RNN node for each unrolled layer, or itself if any cannot be read."""
    scope = scope_of(model)
    found = [_run(projected, steps, scope) for projected, steps in _chains(scope).items()]
    runs = [run for run in found if run is not None]
    if not runs or len(runs) < len(found):
        return model
    nodes = list(model.graph.node)
    for index, layer in enumerate(_layers(runs)):
        joining = _joining_node(layer, nodes)
        states = {name for run in layer for name in run.states}
        after = 1 + max(i for i, node in enumerate(nodes) if states.intersection(node.output))
        name = f"unrolled_{index}"
        native = _native_nodes(layer, name, joining.output[0] if joining else f"{name}/output")
        nodes[after:] = native + [node for node in nodes[after:] if node is not joining]
    copy = type(model)()
    copy.CopyFrom(model)
    copy.graph.ClearField("node")
    copy.graph.node.extend(nodes)
    return copy


def _affine(name: str, scope: Scope) -> Affine | None:
    node, bias = scope.producers.get(name), None
    if node and node.op_type == "Add":
        product, bias = node.input
        node = scope.producers.get(product)
    return Affine(node.input[0], node.input[1], bias) if node and node.op_type == "MatMul" else None


def _chains(scope: Scope) -> dict[str, list[Step]]:
    """Steps that each recall the one before, by the projected input that they read parts of."""
    groups = collections.defaultdict(list)
    for node in scope.graph.node:
        total = scope.producers.get(node.input[0]) if node.op_type in ("Tanh", "Relu") else None
        if total and total.op_type == "Add":
            recalled, projected = total.input
            groups[scope.origin(projected)].append(Step(node.op_type, recalled, projected, node.output[0]))

    def follows(before: Step, step: Step) -> bool:
        recall = _affine(step.recalled, scope)
        return recall is not None and recall.operand == before.output and step.activation == before.activation

    return {
        projected: steps
        for projected, steps in groups.items()
        if len(steps) > 1 and all(itertools.starmap(follows, itertools.pairwise(steps)))
    }


def _run(projected: str, steps: list[Step], scope: Scope) -> Run | None:
    projection = _affine(projected, scope)
    first, *recalls = (_affine(step.recalled, scope) for step in steps)
    inputs, recurrent = _arrays([projection], scope), _arrays([first, *recalls] if first else recalls, scope)
    if projection is None or inputs is None or recurrent is None:
        return None
    weights = Weights(inputs[0], recurrent[0], inputs[1], recurrent[1])
    if first is None:  # the exporter has computed h_0 @ U + b_h, which gives h_0 away only if that is zero
        folded = stored_state(steps[0].recalled, scope)
        if folded is None or np.any(folded != (0 if recurrent[1] is None else recurrent[1])):
            return None
    if (reverse := _is_reversed(projected, steps, len(weights.recurrent), scope)) is None:
        return None
    states = [step.output for step in (reversed(steps) if reverse else steps)]
    return Run(
        projection.operand, first.operand if first else "", states, weights, steps[0].activation, reverse
    )


def _arrays(maps: Sequence[Affine | None], scope: Scope) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The stored matrix and bias that all these maps share, if they do."""
    shared: list[Any] = []
    for each in {each and each._replace(operand="") for each in maps}:
        if each is None:
            return None
        arrays: list[Any] = [scope.constant(name) for name in (each.matrix, each.bias) if name]
        shared = shared or arrays
        if [np.ndim(a) for a in arrays] != [2, 1][: len(shared)] or not all(
            map(np.array_equal, arrays, shared)
        ):
            return None
    return shared[0], shared[1] if len(shared) == 2 else None


def _is_reversed(projected: str, steps: list[Step], width: int, scope: Scope) -> bool | None:
    """Whether the steps read `projected` from last to first. None if they read it in neither order."""
    probe = np.arange(len(steps) * 2 * width, dtype=np.float64).reshape(len(steps), 2, width)
    try:
        read = scope.evaluate([step.projected for step in steps], {projected: probe})
    except ValueError:
        return None
    if np.array_equal(read, probe):
        return False
    return True if np.array_equal(read, probe[::-1]) else None


def _layers(runs: list[Run]) -> Iterator[list[Run]]:
    """A forward and a backward run on the same input are one layer."""
    for _, group in itertools.groupby(runs, lambda run: run.x):
        together = list(group)
        forms = {(bool(run.start), *map(np.shape, run.weights)) for run in together}
        if [run.reverse for run in together] == [False, True] and len(forms) == 1:
            yield together
        else:
            yield from ([run] for run in together)


def _joining_node(layer: list[Run], nodes: list[Any]) -> Any:
    """The node that gives a layer's whole output, or None if only its last state is used."""

    def concatenation(names: list[str], axes: tuple[int, int]) -> Any:
        found = (node for node in nodes if node.op_type == "Concat" and list(node.input) == names)
        return next((node for node in found if attributes(node)["axis"] in axes), None)

    over_time = [concatenation(run.states, (0, -3)) for run in layer]
    if len(layer) == 1:
        return over_time[0]
    return concatenation([node.output[0] for node in over_time], (2, -1)) if all(over_time) else None


def _native_nodes(layer: list[Run], name: str, output: str) -> list[Any]:
    onnx = require("onnx", extra="onnx")
    node = onnx.helper.make_node
    w, u, *biases = zip(*(run.weights for run in layer), strict=True)
    stored = {"W": np.stack(w).mT, "R": np.stack(u).mT, "shape": np.array([0, 0, -1])}
    if any(pair[0] is not None for pair in biases):
        zeros = np.zeros_like(stored["R"][:, 0])
        stored["B"] = np.hstack([zeros if pair[0] is None else np.stack(pair) for pair in biases])
    nodes = [
        node("Constant", [], [f"{name}/{role}"], value=onnx.numpy_helper.from_array(array))
        for role, array in stored.items()
    ]
    start = f"{name}/start" if layer[0].start else ""
    if start:
        nodes.append(node("Concat", [run.start for run in layer], [start], axis=0))
    operands = [layer[0].x, f"{name}/W", f"{name}/R", f"{name}/B" if "B" in stored else "", "", start]
    direction = "bidirectional" if len(layer) == 2 else "reverse" if layer[0].reverse else "forward"
    options = {"direction": direction, "activations": [run.activation for run in layer]}
    return [
        *nodes,
        node("RNN", operands, [f"{name}/Y"], name, hidden_size=len(u[0]), **options),
        node("Transpose", [f"{name}/Y"], [f"{name}/by_row"], perm=[0, 2, 1, 3]),
        node("Reshape", [f"{name}/by_row", f"{name}/shape"], [output]),
    ]
