"""Between the activations of a layer's cells and the attributes of an ONNX node."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from seqjax.cells.options import Activation
from seqjax.interop.activations import Formula
from seqjax.interop.layouts import activation_name, kind_of

# What a recurrent node may name, with the default of each constant that it takes, or None if it has none.
CONSTANTS: dict[str, dict[str, float | None]] = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": None, "beta": None},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}
NAMED = {
    "tanh": Formula("Tanh"),
    "relu": Formula("Relu"),
    "sigmoid": Formula("Sigmoid"),
    "softsign": Formula("Softsign"),
    "hard_sigmoid": Formula("HardSigmoid", float(np.float32(1 / 6)), 0.5),  # attributes are float32
    "identity": Formula("Affine", 1.0, 0.0),
}
# The fields of our cell that one direction's activations stand for, in the node's order.
FIELDS = {
    "LSTM": ("gate_activation", "activation", "activation"),
    "GRU": ("gate_activation", "activation"),
    "RNN": ("activation",),
}
DEFAULTS = {"gate_activation": "Sigmoid", "activation": "Tanh"}


def from_attributes(kind: str, attributes: dict[str, Any], directions: int) -> list[dict[str, Any]]:
    """The activation fields of each direction's cell."""
    fields = FIELDS[kind]
    names = attributes.get("activations") or [DEFAULTS[field] for field in fields] * directions
    if kind == "RNN" and len(names) == 2:  # ONNX's own default lists two, also for one direction
        names = names[:directions]
    if len(names) != len(fields) * directions:
        raise ValueError(
            f"this {kind} node must have {len(fields) * directions} activations, {len(fields)} for each "
            f"direction, got {names}. Export it again."
        )
    names = [*map(_spelled, names)]
    alphas, betas = (_constants(names, attributes, constant) for constant in ("alpha", "beta"))
    formulas = map(Formula, names, alphas, betas)
    our_names = {formula: name for name, formula in NAMED.items()}
    cells: list[dict[str, Activation]] = [{} for _ in range(directions)]
    for (cell, field), formula in zip(itertools.product(cells, fields), formulas, strict=True):
        activation = our_names.get(formula, formula)
        if cell.setdefault(field, activation) != activation:
            raise ValueError(
                "seqjax's LSTM has one activation for its candidate and its output, so it cannot express "
                f"activations={names}, where they are {cell[field]} and {activation}."
            )
    return cells


def to_attributes(cells: Sequence[Any]) -> dict[str, Any]:
    formulas = [_formula(cell, field) for cell in cells for field in FIELDS[kind_of(cell)]]
    attributes: dict[str, Any] = {"activations": [formula.name for formula in formulas]}
    for constant in ("alpha", "beta"):
        values = [float(getattr(each, constant)) for each in formulas if constant in CONSTANTS[each.name]]
        if values:
            attributes[f"activation_{constant}"] = values
    return attributes


def _spelled(name: str) -> str:
    """The name as the specification spells it. Runtimes ignore its case."""
    for known in CONSTANTS:
        if known.lower() == str(name).lower():
            return known
    raise ValueError(f"an activation must be one of ONNX's {list(CONSTANTS)}, got {name!r}. Export it again.")


def _constants(names: list[str], attributes: dict[str, Any], constant: str) -> Iterator[float]:
    """Each activation's alpha, or beta. Those that take one consume the given values in order."""
    given = iter(attributes.get(f"activation_{constant}", []))
    for name in names:
        if constant not in CONSTANTS[name]:
            yield 0.0
            continue
        value = next(given, CONSTANTS[name][constant])
        if value is None:
            raise ValueError(f"{name} has no default {constant}. Give the node an activation_{constant}.")
        yield float(np.float32(value))


def _formula(cell: Any, field: str) -> Formula:
    activation = activation_name(getattr(cell, field))
    formula = NAMED.get(activation) if isinstance(activation, str) else activation
    if not isinstance(formula, Formula) or formula.name not in CONSTANTS:
        raise ValueError(f"ONNX cannot express {field}={activation!r}. It has {list(NAMED)}.")
    return formula
