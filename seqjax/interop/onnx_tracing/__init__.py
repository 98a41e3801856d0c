"""Any model as an ONNX graph: seqjax traces it with free axes, and jax2onnx translates the trace.

signature   the names and free axes of the inputs and outputs
recurrence  what runs in place of each scan: a native node, or `lax.scan`
rewrites    what jax2onnx cannot translate on a free axis, in terms that it can
nodes       an ONNX operator as a JAX primitive
plugin      its translation
conversion  those in order, and a check in onnxruntime
"""

from seqjax.interop.onnx_tracing.conversion import convert
from seqjax.interop.onnx_tracing.signature import Inputs

__all__ = ["Inputs", "convert"]
