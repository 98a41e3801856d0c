"""Weights in and out: PyTorch, Keras, Flax and ONNX. What the other side cannot express is refused."""

from seqjax.interop.flax import FlaxCell, from_flax
from seqjax.interop.keras import from_keras
from seqjax.interop.models import Converted
from seqjax.interop.onnx_export import to_onnx
from seqjax.interop.onnx_import import from_onnx
from seqjax.interop.torch_export import to_state_dict, to_torch
from seqjax.interop.torch_import import from_torch

__all__ = [
    "Converted",
    "FlaxCell",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_torch",
    "to_onnx",
    "to_state_dict",
    "to_torch",
]
