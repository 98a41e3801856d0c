"""Our models and cells as PyTorch's."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.interop.exports import Stack, stack_of
from seqjax.interop.layouts import activation_name, check_fields, kind_of, weights_for
from seqjax.interop.torch_import import BIASES, MATRICES


def to_torch(model: Any) -> Any:
    """A `torch.nn.LSTM`, `GRU` or `RNN` with a copy of the model's weights; for a cell, PyTorch's cell.

    It has the model's dropout and mode, and `batch_first=True` unless the model is time-major.

    Example:
        >>> import seqjax; from flax import nnx
        >>> to_torch(seqjax.nn.GRU(3, 4, num_layers=2, rngs=nnx.Rngs(0)))
        GRU(3, 4, num_layers=2, batch_first=True)
    """
    import torch

    stack = stack_of(model, "PyTorch")
    state, first = _state_dict(stack), stack.layers[0][0]
    options = _options(first) | {"dtype": getattr(torch, _common_dtype(stack).name), "device": "meta"}
    if stack.is_cell:
        options.pop("proj_size", None)
    else:
        options |= {
            "num_layers": len(stack.layers),
            "bidirectional": len(stack.layers[0]) == 2,
            "dropout": stack.dropout,
            "batch_first": not stack.time_major,
        }
    module_type = getattr(torch.nn, kind_of(first) + "Cell" * stack.is_cell)
    module = module_type(first.input_size, **options).to_empty(device="cpu")  # draws no random numbers
    module.load_state_dict(
        {name: torch.from_numpy(a.astype(np.result_type(a, np.float32))) for name, a in state.items()}
    )
    return module.train(stack.training)


def to_state_dict(model: Any, prefix: str = "") -> dict[str, np.ndarray]:
    """The state dict of `to_torch(model)` as NumPy arrays, ready for safetensors. It needs no PyTorch.

    Example:
        >>> import seqjax
        >>> list(to_state_dict(seqjax.GRUCell.init(jax.random.key(0), 3, 4), prefix="decoder"))
        ['decoder.weight_ih', 'decoder.weight_hh', 'decoder.bias_ih', 'decoder.bias_hh']
    """
    start = prefix and prefix.removesuffix(".") + "."
    return {start + name: array for name, array in _state_dict(stack_of(model, "PyTorch")).items()}


def _state_dict(stack: Stack) -> dict[str, np.ndarray]:
    _check(stack)
    state, dtype = {}, _common_dtype(stack)
    for layer, cells in enumerate(stack.layers):
        for direction, cell in zip(("", "_reverse"), cells, strict=False):
            suffix = "" if stack.is_cell else f"_l{layer}{direction}"
            arrays = *weights_for("PyTorch", cell), getattr(cell, "projection", None)
            for name, array in zip((*MATRICES, *BIASES, "weight_hr"), arrays, strict=True):
                if array is not None:  # safetensors scrambles a transposed view, so this makes a real copy
                    state[name + suffix] = np.array(array.T, dtype, order="C")
    return state


def _options(cell: Any) -> dict[str, Any]:
    """The arguments of PyTorch's constructor that all layers share."""
    kind = kind_of(cell)
    check_fields(
        cell, "PyTorch", {"LSTM": ["projection"], "GRU": ["reset_after"], "RNN": ["activation"]}[kind]
    )
    has_bias = cell.bias is not None or getattr(cell, "candidate_bias", None) is not None
    options = {"hidden_size": cell.hidden_size, "bias": has_bias}
    if kind == "GRU" and not cell.reset_after:
        raise _inexpressible("reset_after=False, which is another function", "Use `to_onnx`, which has it.")
    if kind == "RNN":
        options["nonlinearity"] = activation_name(cell.activation)
        if options["nonlinearity"] not in ("tanh", "relu"):
            raise _inexpressible(f"activation={cell.activation!r}", "It has 'tanh' and 'relu'.")
    if kind == "LSTM" and cell.projection is not None:
        options["proj_size"] = cell.output_size
        if cell.output_size >= cell.hidden_size:
            raise _inexpressible("a projection that is not narrower than the memory", "Train a narrower one.")
    return options


def _check(stack: Stack) -> None:
    shared = [(kind_of(cell), _options(cell)) for cells in stack.layers for cell in cells]
    if other := next((each for each in shared if each != shared[0]), None):
        raise _inexpressible(
            f"layers or directions that differ, here {shared[0]} and {other}",
            "Convert each of `model.cells` alone, in its own `seqjax.nn.Recurrent`.",
        )
    if stack.is_cell and "proj_size" in shared[0][1]:
        raise _inexpressible("a projection in a cell", "Convert `seqjax.nn.Recurrent(cell)` instead.")
    if len(stack.layers[0]) == 2 and stack.merge != "concat":
        raise _inexpressible(f"merge={stack.merge!r}", "It only concatenates the directions.")
    if jax.tree.leaves(stack.starts):
        raise _inexpressible("a learned initial carry", "Convert the cells inside it, and pass its `start`.")
    if stack.noise:
        raise _inexpressible(f"the training noise {stack.noise}", "Call `model.eval()` first.")
    if stack.reverse:
        raise _inexpressible("reverse=True", "Convert `seqjax.nn.Recurrent(model.cells)` and flip its input.")


def _common_dtype(stack: Stack) -> np.dtype:
    """A PyTorch module has one type, so it gets one that holds every parameter exactly."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(stack.layers)}
    return (
        dtypes.pop()
        if len(dtypes) == 1
        else np.dtype(jnp.float64 if np.dtype(float) in dtypes else jnp.float32)
    )


def _inexpressible(what: str, fix: str) -> ValueError:
    return ValueError(f"PyTorch's recurrent layers cannot express {what}. {fix}")
