"""PyTorch's recurrent layers and cells, from a module, a state dict or a safetensors file."""

import os
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from seqjax.extras import require
from seqjax.interop.layouts import GATES, Weights, cell_from
from seqjax.interop.models import Converted, Layer, converted

MODULES = "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"
MATRICES, BIASES = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh")
FIRST_MATRIX = re.compile(r"(.*?)(parametrizations\.)?weight_ih(_l0)?(_[gv]|_orig|\.original\d*)?")


def from_torch(
    source: Any,
    *,
    prefix: str | None = None,
    nonlinearity: str | None = None,
    time_major: bool | None = None,
    dtype: DTypeLike | None = None,
    rngs: nnx.Rngs | None = None,
) -> Converted:
    """A model with the weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    Args:
        source: the module, a state dict of tensors or arrays, or the path of a safetensors file.
        prefix: where the layer is in a larger model, such as "encoder.lstm". Needed if there are several.
        nonlinearity: "tanh" or "relu". The state dict of a plain RNN cannot tell, so it needs this.
        time_major: whether the model reads `[time, batch, features]`. By default the batch comes first,
            with a warning if that is not so in the module.
        dtype: of the parameters; by default, the source's.
        rngs: for dropout, which follows the module's rate and mode.

    Example:
        >>> import torch
        >>> model = from_torch(torch.nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True))
        >>> model(jnp.ones((2, 5, 3)), lengths=[5, 2]).shape
        (2, 5, 8)
    """
    options: dict[str, Any] = {"time_major": bool(time_major), "dtype": dtype, "rngs": rngs}
    if isinstance(source, str | os.PathLike):
        return converted(_layers(_read_safetensors(Path(source), prefix), nonlinearity), **options)
    if isinstance(source, Mapping):
        return converted(
            _layers({k: source[key] for k, key in _under(prefix, source).items()}, nonlinearity), **options
        )
    module = _recurrent_module(source, prefix)
    own = getattr(module, "nonlinearity", None)
    if own and nonlinearity not in (None, own):
        raise ValueError(f"The module's nonlinearity is {own!r}, got {nonlinearity!r}. Leave the option out.")
    if time_major is None and not getattr(module, "batch_first", True):
        warnings.warn(
            "This module has batch_first=False, but the converted model reads [batch, time, features]. "
            "Pass time_major=True to keep [time, batch, features], or time_major=False to confirm.",
            stacklevel=2,
        )
    layers = _layers(_current_weights(module), own or nonlinearity)
    return converted(layers, dropout=getattr(module, "dropout", 0.0), training=module.training, **options)


def _layers(state: Mapping[str, Any], nonlinearity: str | None) -> list[Layer]:
    """The layers of a state dict that holds one module and nothing else."""
    directions = ["", "_reverse"] if "weight_ih_l0_reverse" in state else [""]
    depth = 1
    while f"weight_ih_l{depth}" in state:
        depth += 1
    suffixes = [[""]] if "weight_ih" in state else [[f"_l{i}{d}" for d in directions] for i in range(depth)]
    optional = [names for names in (BIASES, ("weight_hr",)) if any(key.startswith(names) for key in state)]
    expected = {
        name + s for names in (MATRICES, *optional) for name in names for row in suffixes for s in row
    }
    if unknown := sorted(state.keys() - expected):
        raise ValueError(
            f"The state dict of a PyTorch recurrent layer holds only its weights and biases, got {unknown}. "
            "If the layer is parametrised, weight-normed or pruned, pass the module itself."
        )
    if missing := sorted(expected - state.keys()):
        raise ValueError(f"The state dict lacks {missing}. Pass every entry of the recurrent layer.")
    arrays = {name: _to_numpy(value).T for name, value in state.items()}
    return [Layer([_cell(arrays, suffix, nonlinearity) for suffix in row]) for row in suffixes]


def _cell(arrays: Mapping[str, np.ndarray], suffix: str, nonlinearity: str | None) -> Any:
    weights = Weights(*(arrays.get(name + suffix) for name in MATRICES + BIASES))
    projection, shape = arrays.get(f"weight_hr{suffix}"), weights.recurrent.shape[::-1]
    kinds = [
        kind for kind, gates in GATES["PyTorch"].items() if shape[1:] and shape[0] == len(gates) * shape[1]
    ]
    if not kinds and projection is None:
        raise ValueError(
            f"weight_hh{suffix} must be [gates * hidden, hidden] with 1, 3 or 4 gates, got {list(shape)}. "
            "Pass the state dict of a torch.nn.RNN, GRU or LSTM, or of one of their cells."
        )
    kind = "LSTM" if projection is not None else kinds[0]
    if nonlinearity not in (("tanh", "relu") if kind == "RNN" else (None, "tanh")):
        raise ValueError(
            f"These are the weights of a PyTorch {kind}, got nonlinearity={nonlinearity!r}. A plain RNN's "
            "state dict cannot tell it, so pass nonlinearity='tanh' or 'relu'; an LSTM or a GRU takes none."
        )
    fields: dict[str, dict[str, Any]] = {
        "LSTM": {"projection": projection},
        "GRU": {"reset_after": True},
        "RNN": {"activation": nonlinearity},
    }
    return cell_from("PyTorch", kind, weights, **fields[kind])


def _under(prefix: str | None, keys: Any) -> dict[str, str]:
    """The keys of the recurrent layer under `prefix`, or of the only one, by their names within it."""
    keys = [key for key in keys if isinstance(key, str)]
    found = sorted({match[1] for key in keys if (match := FIRST_MATRIX.fullmatch(key))})
    if not found:
        raise ValueError(
            f"A recurrent layer has an entry weight_ih_l0 or weight_ih, but none is among {keys[:8]}. "
            "If this is a checkpoint, pass the state dict inside it."
        )
    chosen = [each for each in found if prefix is None or each in (prefix, f"{prefix}.")]
    if len(chosen) != 1:
        raise ValueError(f"prefix must name one of the recurrent layers {found}, got {prefix!r}.")
    own = (key for key in keys if key.startswith(chosen[0]))
    return {key.removeprefix(chosen[0]): key for key in own}


def _read_safetensors(path: Path, prefix: str | None) -> dict[str, np.ndarray]:
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar", ".jit"):
        raise ValueError(
            f"{path}: a file from torch.save is a pickle, which can run code, so seqjax does not open it. "
            "Pass the state dict from `torch.load(path, map_location='cpu', weights_only=True)` instead."
        )
    safetensors = require("safetensors", extra="safetensors")
    path.open("rb").close()  # its own errors for a folder or a locked file do not name the path
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            return {name: file.get_tensor(key) for name, key in _under(prefix, file.keys()).items()}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is damaged or is not a safetensors file ({error}). Copy it again, or pass a state dict."
        ) from error


def _recurrent_module(source: Any, prefix: str | None) -> Any:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch is None or not isinstance(source, torch.nn.Module):
        raise TypeError(
            f"from_torch takes a module, a state dict or a safetensors path, got a {type(source).__name__}."
        )
    modules = dict(source.named_modules(remove_duplicate=False))
    module = modules.get((prefix or "").removesuffix("."))
    types = tuple(getattr(torch.nn, name) for name in MODULES)
    if module is None or torch.nn.utils.parametrize.type_before_parametrizations(module) not in types:
        inside = [name for name, child in modules.items() if isinstance(child, types)]
        if module is None or (inside and not isinstance(module, types)):
            raise ValueError(f"prefix must name one of the recurrent layers {inside}, got {prefix!r}.")
        raise ValueError(
            f"The module must be exactly torch.nn's {', '.join(MODULES)}, got a {type(module).__name__}. "
            "If it computes the same as one of them, pass its state_dict()."
        )
    return module


def _current_weights(module: Any) -> dict[str, Any]:
    """The weights that the next call would use. Those that hooks derive may be stale on the module."""
    suffixes = [
        f"_l{layer}{direction}"
        for layer in range(getattr(module, "num_layers", 0))
        for direction in ["", "_reverse"][: 1 + module.bidirectional]
    ]
    names = (name + suffix for name in (*MATRICES, *BIASES, "weight_hr") for suffix in suffixes or [""])
    weights = {name: value for name in names if (value := getattr(module, name, None)) is not None}
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        home = type(hook).__module__
        if home == "torch.nn.utils.weight_norm":
            weights[hook.name] = hook.compute_weight(module)
        elif home == "torch.nn.utils.spectral_norm":
            weights[hook.name] = hook.compute_weight(module, do_power_iteration=False)
        elif home == "torch.nn.utils.prune":
            weights[hook._tensor_name] = hook.apply_mask(module)
        else:
            raise ValueError(
                f"The module has a forward hook, {hook!r}, which may change what it computes. "
                "Remove the hook or, if it only observes, pass the module's state_dict()."
            )
    return weights


def _to_numpy(value: Any) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    if str(value.dtype) == "torch.bfloat16":  # which NumPy itself lacks
        return value.float().numpy(force=True).astype(jnp.bfloat16)
    return value.numpy(force=True)
