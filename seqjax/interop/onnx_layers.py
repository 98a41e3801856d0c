"""The cells of one layer as the attributes and weights of ONNX's LSTM, GRU or RNN operator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from seqjax.interop import onnx_activations
from seqjax.interop.layouts import array_library, check_fields, join_gates, kind_of, weights_for
from seqjax.interop.onnx_import import OPERANDS, PEEPHOLES

EXPRESSIBLE = "activation", "gate_activation", "reset_after", "peepholes", "coupled"


class NativeLayer(NamedTuple):
    operator: str
    attributes: dict[str, Any]
    weights: dict[str, np.ndarray]  # by ONNX's name, with the directions along the first axis

    @property
    def states(self) -> str:
        """The letters of the final states, in the order of the node's results."""
        return "hc" if self.operator == "LSTM" else "h"

    def operands(self, **others: ArrayLike | str) -> list[ArrayLike | str | None]:
        """The weights and the `others` in the node's order. None stands for one that is left out."""
        given = others | self.weights
        count = 1 + max(map(OPERANDS.index, given))
        return [given.get(role) for role in OPERANDS[:count]]


def native_layer(cells: Sequence[Any], reverse: bool, dtype: DTypeLike) -> NativeLayer:
    """One cell, or a forward and a backward one. Raises a `ValueError` for what one node cannot express."""
    described = [_describe(cell) for cell in cells]
    forms = [
        f"{each.operator} {each.attributes} {jax.tree.map(np.shape, each.weights)}" for each in described
    ]
    if forms[0] != forms[-1]:
        raise ValueError(
            f"An ONNX node cannot express directions that differ, got {forms[0]} and {forms[-1]}. "
            "Give both the same width and options."
        )
    operator, attributes, roles = described[0]
    xp = array_library([each.weights for each in described])
    weights = {role: xp.stack([each.weights[role] for each in described]).astype(dtype) for role in roles}
    direction = "bidirectional" if len(cells) == 2 else "reverse" if reverse else "forward"
    attributes = {**attributes, **onnx_activations.to_attributes(cells), "direction": direction}
    return NativeLayer(operator, attributes, weights)


def _describe(cell: Any) -> NativeLayer:
    """One direction, without its activations."""
    check_fields(cell, "ONNX", EXPRESSIBLE)
    kind, (w, u, *biases) = kind_of(cell), weights_for("ONNX", cell)
    attributes, weights = {"hidden_size": cell.hidden_size}, {"W": w.T, "R": u.T}
    if biases[0] is not None:
        weights["B"] = array_library(biases).concatenate(biases)
    if kind == "GRU":
        attributes["linear_before_reset"] = int(cell.reset_after)
    if kind == "LSTM":
        attributes["input_forget"] = int(cell.coupled)
        if cell.peepholes is not None:
            blocks = dict(zip("io" if cell.coupled else "ifo", cell.peepholes, strict=True))
            weights["P"] = join_gates(blocks, PEEPHOLES)
    return NativeLayer(kind, attributes, weights)
