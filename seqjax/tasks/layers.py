"""The recurrent layers that `--cell` chooses between."""

from typing import Any

from seqjax import nn

LAYERS = {"tanh": nn.RNN, "gru": nn.GRU, "lstm": nn.LSTM}
CHUNG: dict[str, dict[str, Any]] = {"tanh": {}, "gru": {"reset_after": False}, "lstm": {"peepholes": True}}


def recurrent(
    cell: str, in_features: int, hidden_features: int, *, chung: bool = False, **options: Any
) -> Any:
    """`nn.RNN`, `nn.GRU` or `nn.LSTM` by name. `chung` gives the cells the form of Chung et al. (2014)."""
    return LAYERS[cell](in_features, hidden_features, **(CHUNG[cell] if chung else {}), **options)
