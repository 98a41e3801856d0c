"""What an exporter may see of a model. Only what is listed here passes, so a new option is refused."""

from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from seqjax import nn
from seqjax.cells import Checkpointed, LearnedCarry
from seqjax.interop.layouts import kind_of, name_of_merge
from seqjax.interop.models import Converted
from seqjax.sequence.merging import Merge

MODEL_TYPES = nn.Recurrent, nn.LSTM, nn.GRU, nn.RNN, Converted
READ = {"forward", "backward", "merge", "reverse", "time_major", "dropout", "noise"}
WITHOUT_EFFECT = {"implementation", "in_features", "hidden_features", "out_features"}


class Stack(NamedTuple):
    """A model's settings and its bare cells, whose arrays are NumPy's.

    Attributes:
        layers, starts: by layer, then by direction: the cells, and their learned initial carries or None.
        dropout: the rate between layers.
        noise: the other rates, by name, if the model is in training mode.
        is_cell: whether this was a cell and no model.
    """

    layers: list[list[Any]]
    starts: list[list[Any]]
    merge: Merge
    reverse: bool
    time_major: bool
    dropout: float
    noise: dict[str, Any]
    training: bool
    is_cell: bool


def stack_of(model: Any, library: str) -> Stack:
    is_cell = not isinstance(model, nnx.Module)
    if is_cell:
        kind_of(unwrap(model)[0])
        model = nn.Recurrent(model)
    if type(model) not in MODEL_TYPES:
        raise ValueError(
            f"{library} has a native form for exactly seqjax's {[each.__name__ for each in MODEL_TYPES]}, "
            f"got a {type(model).__name__}. From a larger model, pass the recurrent layer."
        )
    by_layer = [jax.tree.leaves(layer, is_leaf=callable) for layer in model.cells]
    unwrapped = [[unwrap(cell) for cell in cells] for cells in by_layer]
    for cells in unwrapped:
        for cell, _ in cells:
            kind_of(cell)
    plain = vars(nn.Recurrent(by_layer[0][0]))
    for name, value in vars(model).items():
        if (
            name not in READ | WITHOUT_EFFECT
            and not name.startswith("_pytree__")
            and value != plain.get(name)
        ):
            raise ValueError(
                f"{library}'s recurrent layers cannot express {name}={value!r}. "
                "Convert each layer alone, or ship the model with `jax.export`."
            )
    unwrapped = jax.tree.map(np.asarray, unwrapped)
    is_noisy = model.noise is not None and not model.noise.deterministic
    return Stack(
        layers=[[cell for cell, _ in cells] for cells in unwrapped],
        starts=[[start for _, start in cells] for cells in unwrapped],
        merge=name_of_merge(model.merge) if model.backward else "concat",
        reverse=getattr(model, "reverse", False),
        time_major=model.time_major,
        dropout=0.0 if model.dropout is None else model.dropout.rate,
        noise=dict(model.noise.rates) if is_noisy else {},
        training=model.dropout is None or not model.dropout.deterministic,
        is_cell=is_cell,
    )


def unwrap(cell: Any) -> tuple[Any, Any]:
    """A cell without the wrappers that leave its step as it is, and its learned initial carry or None."""
    if type(cell) not in (Checkpointed, LearnedCarry):
        return cell, None
    inner, start = unwrap(cell.cell)
    return inner, cell.start if type(cell) is LearnedCarry else start
