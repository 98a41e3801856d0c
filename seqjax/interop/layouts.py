"""The one table of gate layouts, and the way through it between a cell and another library's arrays."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.cells import GRUCell, LSTMCell, RNNCell
from seqjax.cells.options import ACTIVATIONS, Activation
from seqjax.engine.internals import is_tracer
from seqjax.sequence.merging import MERGES, Merge

CELL_TYPES: dict[str, Any] = {"LSTM": LSTMCell, "GRU": GRUCell, "RNN": RNNCell}
# i input, f forget, g candidate, o output; r reset, z update, n candidate; h the plain cell's one block.
GATES = {
    "seqjax": {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"},
    "PyTorch": {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"},
    "Flax": {"LSTM": "ifgo", "GRU": "rzn", "RNN": "h"},
    "Keras": {"LSTM": "ifgo", "GRU": "zrn", "RNN": "h"},
    "ONNX": {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"},
}
WEIGHT_FIELDS = "input_weights", "recurrent_weights", "bias", "candidate_bias"


class Weights(NamedTuple):
    """The arrays of `x W + b_x` and `h U + b_h`, with the gates along the last axis. A bias may be None."""

    input: Any
    recurrent: Any
    input_bias: Any = None
    recurrent_bias: Any = None


def cell_from(library: str, kind: str, weights: Weights, **fields: Any) -> Any:
    """A cell of NumPy arrays from `weights` in `library`'s order. `fields` are the cell's other fields.

    The two biases become their sum, except where the reset gate scales the candidate's recurrent bias.
    """
    theirs, ours = GATES[library][kind], _our_gates(kind, fields.get("coupled", False))
    w, u, b_x, b_h = weights
    _check_shapes(kind, weights, len(theirs), fields.get("projection"))
    if kind == "GRU":
        fields["candidate_bias"] = None
        if fields["reset_after"] and (b_x is not None or b_h is not None):
            blocks = split_gates(np.zeros_like(b_x) if b_h is None else b_h, theirs)
            fields["candidate_bias"] = blocks["n"]
            b_h = join_gates(blocks | {"n": np.zeros_like(blocks["n"])}, theirs)
    arrays = (None if a is None else join_gates(split_gates(a, theirs), ours) for a in (w, u, _sum(b_x, b_h)))
    return CELL_TYPES[kind](*arrays, **fields)


def weights_for(library: str, cell: Any) -> Weights:
    """A cell's arrays in `library`'s order. The recurrent bias is zero but for a GRU's candidate."""
    kind = kind_of(cell)
    ours = _our_gates(kind, getattr(cell, "coupled", False))
    b_x, b_h, b_n = cell.bias, None, getattr(cell, "candidate_bias", None)
    if b_x is not None or b_n is not None:
        zeros = np.zeros(len(ours) * cell.hidden_size, (b_x if b_n is None else b_n).dtype)
        b_x = zeros if b_x is None else b_x
        b_h = zeros if b_n is None else join_gates(split_gates(zeros, ours) | {"n": b_n}, ours)
    arrays = cell.input_weights, cell.recurrent_weights, b_x, b_h
    return Weights(
        *(None if a is None else join_gates(split_gates(a, ours), GATES[library][kind]) for a in arrays)
    )


def split_gates(array: Any, gates: str) -> dict[str, np.ndarray]:
    xp = array_library(array)
    return dict(zip(gates, xp.split(xp.asarray(array), len(gates), axis=-1), strict=True))


def join_gates(blocks: Mapping[str, Any], gates: str) -> np.ndarray:
    """A coupled LSTM has no forget block. It gets the input gate's, negated: 1 - sigmoid(i) = sigmoid(-i)."""
    ordered = [-blocks["i"] if g == "f" and g not in blocks else blocks[g] for g in gates]
    return array_library(ordered).concatenate(ordered, -1)


def array_library(tree: object) -> ModuleType:
    """NumPy, which keeps float64 and leaves nothing in a trace, unless some of the arrays are traced."""
    return jnp if any(map(is_tracer, jax.tree.leaves(tree))) else np


def kind_of(cell: Any) -> str:
    """ "LSTM", "GRU" or "RNN". A subclass may compute anything, so it is none of them."""
    for kind, cell_type in CELL_TYPES.items():
        if type(cell) is cell_type:
            return kind
    raise ValueError(
        f"Only seqjax's own LSTMCell, GRUCell and RNNCell have a native form in other libraries, got a "
        f"{type(cell).__name__}. Convert Flax's cells with `from_flax` first; ship others with `jax.export`."
    )


def check_fields(cell: Any, library: str, expressible: Collection[str]) -> None:
    """Refuses a cell on which any field but its weights and the `expressible` ones is set."""
    kind = kind_of(cell)
    for field in dataclasses.fields(cell):
        value = getattr(cell, field.name)
        if field.name in (*WEIGHT_FIELDS, "precision", *expressible):
            continue
        if callable(value):
            value = activation_name(value)
        if value is not field.default and not (field.metadata.get("static") and value == field.default):
            shown = f"{field.name}={value!r}" if field.metadata.get("static") else field.name
            raise ValueError(
                f"{library}'s {kind} cannot express {shown}. "
                "Train a model without that option, or ship this one with `jax.export`."
            )


def activation_name(activation: Activation) -> Activation:
    """Our name for an activation, or the function itself if we have none."""
    return _name_of(activation, ACTIVATIONS, arity=1) if callable(activation) else activation


def name_of_merge(merge: Merge) -> Merge:
    """Our name for a way to join two directions, or the function itself if we have none."""
    known = MERGES | {"concat": lambda a, b: jnp.concatenate([a, b], -1)}
    return _name_of(merge, known, arity=2) if callable(merge) else merge


def _name_of(function: Callable[..., Any], known: Mapping[str, Callable[..., Any]], arity: int) -> Any:
    """The name of the `known` function that traces to the same program, or else `function` itself."""
    arguments = [jax.ShapeDtypeStruct((2, 3, 5), jnp.float32)] * arity
    program = str(jax.make_jaxpr(function)(*arguments))
    return next(
        (name for name, f in known.items() if str(jax.make_jaxpr(f)(*arguments)) == program), function
    )


def _our_gates(kind: str, coupled: bool) -> str:
    return "igo" if coupled else GATES["seqjax"][kind]


def _sum(a: Any, b: Any) -> Any:
    """A sum of 16-bit biases is kept in float32, unless their own type holds it exactly."""
    if a is None or b is None:
        return b if a is None else a
    wide = np.result_type(a.dtype, np.float32)
    total = a.astype(wide) + b.astype(wide)
    return total.astype(a.dtype) if np.array_equal(total.astype(a.dtype), total) else total


def _check_shapes(kind: str, weights: Weights, gates: int, projection: Any) -> None:
    w, u, *biases = weights
    arrays = [a for a in (*weights, projection) if a is not None]
    if wrong := [a.dtype for a in arrays if not jnp.issubdtype(a.dtype, jnp.floating)]:
        raise ValueError(f"Weights must have a floating type, got {wrong[0]}. Convert the unquantised model.")
    if w.ndim == u.ndim == 2:
        hidden = w.shape[1] // gates
        fits = w.shape[1] == u.shape[1] == gates * hidden > 0 and all(
            b is None or b.shape == w.shape[1:] for b in biases
        )
        if fits and ((len(u) == hidden) if projection is None else projection.shape == (hidden, len(u))):
            return
    raise ValueError(
        f"The weights of one {kind} layer must agree on its width and have {gates} gate blocks, but their "
        f"shapes, gates last, are {[a.shape for a in arrays]}. Check that they come from one such layer."
    )
