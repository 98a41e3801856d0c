"""Keras 3's recurrent layers, on any of its back ends. Keras itself is never imported."""

import warnings
from typing import Any

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from seqjax.cells.options import Activation
from seqjax.interop.activations import Formula
from seqjax.interop.layouts import Weights, cell_from
from seqjax.interop.models import Converted, Layer, converted

KINDS = {"LSTMCell": "LSTM", "GRUCell": "GRU", "SimpleRNNCell": "RNN"}
RUNNERS = "LSTM", "GRU", "SimpleRNN", "RNN"
MERGES = {"concat": "concat", "sum": "sum", "ave": "mean", "mul": "product"}
ACTIVATIONS: dict[str, Activation] = {
    **{name: name for name in ("tanh", "relu", "sigmoid", "hard_sigmoid", "hard_tanh", "softsign")},
    "linear": "identity",
    "elu": Formula("Elu", 1.0),
    "gelu": Formula("Gelu"),
    "leaky_relu": Formula("LeakyRelu", 0.2),
    "selu": Formula("Selu"),
    "silu": Formula("Swish"),
    "softplus": Formula("Softplus"),
}


def from_keras(layer: Any, *, dtype: DTypeLike | None = None, rngs: nnx.Rngs | None = None) -> Converted:
    """A model with the weights of a Keras `LSTM`, `GRU`, `SimpleRNN`, `RNN`, `Bidirectional` or cell.

    It returns every step's output, as with `return_sequences=True`, and zeros at masked steps.

    Args:
        layer: one of those, built, or a list or `Sequential` of them to stack, with or without one rate
            of `Dropout` between all of them.
        dtype: of the parameters; by default, the source's.
        rngs: for dropout, which has the layers' rates and is off until `model.train()`.

    Example:
        >>> import os; _ = os.environ.setdefault("KERAS_BACKEND", "jax")
        >>> import keras
        >>> layer = keras.layers.Bidirectional(keras.layers.GRU(4))
        >>> layer.build((None, None, 3))
        >>> from_keras(layer)(np.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 8)
    """
    if _name(layer) == "Sequential":
        layer = layer.layers
    layers = list(layer) if isinstance(layer, list | tuple) else [layer]
    between = {
        each.rate if _name(each) == "Dropout" and not each.noise_shape else None for each in layers[1::2]
    }
    rates: dict[str, Any] = {}
    if len(layers) % 2 and len(between) == 1 and None not in between:
        layers, rates["dropout"] = layers[::2], between.pop()
    by_layer = [each for layer in layers for each in _layers(layer)]
    if rates.get("dropout") and len(by_layer) > len(layers):
        raise ValueError(
            "seqjax has dropout between all layers or none, so it cannot express Dropout beside "
            "StackedRNNCells, which have none between them. Leave out the Dropout layers."
        )
    for ours, theirs in ("input_dropout", "dropout"), ("recurrent_dropout", "recurrent_dropout"):
        found = {getattr(cell, theirs) for each in by_layer for cell in each.cells}
        if len(found) > 1:
            warnings.warn(
                f"A model has one {ours} for all layers, but these have {theirs} of {sorted(found)}, so it "
                "is left out. That matters only in training; to keep it, convert the layers one by one.",
                stacklevel=2,
            )
        rates[ours] = found.pop() if len(found) == 1 else 0.0
    layers = [each._replace(cells=[*map(_cell, each.cells)]) for each in by_layer]
    return converted(layers, dtype=dtype, rngs=rngs, **rates)


def _layers(layer: Any) -> list[Layer]:
    """The layers that a Keras layer amounts to, still with Keras's cells."""
    if _name(layer) != "Bidirectional":
        return [Layer([cell]) for cell in _cells(layer, backwards=False)]
    if layer.merge_mode not in MERGES:
        raise ValueError(
            f"seqjax cannot express merge_mode={layer.merge_mode!r}. Use 'concat', and split the outputs."
        )
    forward, backward = (
        _cells(layer.forward_layer, backwards=False),
        _cells(layer.backward_layer, backwards=True),
    )
    if len(forward) > 1 or len(backward) > 1:
        raise ValueError(
            "seqjax joins the directions after every layer, so it cannot express StackedRNNCells inside "
            "Bidirectional. Convert each direction's `cell` alone."
        )
    return [Layer(forward + backward, merge=MERGES[layer.merge_mode])]


def _cells(layer: Any, backwards: bool) -> list[Any]:
    """The cells that a one-way layer stacks."""
    if _name(layer) in RUNNERS:
        if layer.go_backwards != backwards:
            raise ValueError(
                f"seqjax keeps outputs in input order, so it cannot express go_backwards=True in "
                f"{layer.name!r}. Convert `layer.cell`, and flip the time axis of its input and mask."
            )
        layer = layer.cell
    cells = list(layer.cells) if _name(layer) == "StackedRNNCells" else [layer]
    if other := [type(cell).__name__ for cell in cells if _name(cell) not in KINDS]:
        raise ValueError(
            f"from_keras takes exactly Keras 3's {', '.join(RUNNERS)}, Bidirectional and their cells, got a "
            f"{other[0]}. From a larger model, pass the recurrent layers: `model.layers[1:3]`, say."
        )
    return cells


def _cell(cell: Any) -> Any:
    if not cell.built:
        raise ValueError(f"{cell.name!r} has no weights yet. Call the layer once, or load its weights.")
    kind = KINDS[_name(cell)]
    fields: dict[str, Any] = {"activation": _activation(cell, "activation")}
    if kind != "RNN":
        fields["gate_activation"] = _activation(cell, "recurrent_activation")
    if kind == "GRU":
        fields["reset_after"] = cell.reset_after
    biases = np.atleast_2d(cell.bias.numpy()) if cell.use_bias else ()  # a reset-after GRU has two rows
    return cell_from(
        "Keras", kind, Weights(cell.kernel.numpy(), cell.recurrent_kernel.numpy(), *biases), **fields
    )


def _activation(cell: Any, option: str) -> Activation:
    function = getattr(cell, option)
    name = getattr(function, "__name__", repr(function))
    if not _is_from_keras(function) or name not in ACTIVATIONS:
        raise ValueError(
            f"seqjax has Keras's activations {list(ACTIVATIONS)}, got {option}={name} in {cell.name!r}. "
            "Convert with one of those, then set a JAX function on the cell with `dataclasses.replace`."
        )
    return ACTIVATIONS[name]


def _name(layer: Any) -> str:
    """The name of one of Keras's own classes, or "" for any other, a subclass included."""
    return type(layer).__name__ if _is_from_keras(type(layer)) else ""


def _is_from_keras(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith("keras.src.")
