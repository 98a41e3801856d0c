"""From a model and example inputs to an ONNX graph."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from seqjax.engine.internals import ClosedJaxpr
from seqjax.extras import require
from seqjax.interop.onnx_tracing import plugin, recurrence, rewrites, signature
from seqjax.interop.onnx_tracing.signature import AxisNames, Inputs
from seqjax.sequence import substitution
from seqjax.sequence.types import PyTree

OPSET = 21
TOLERANCE = 1e-2  # of an output's largest value; an accelerator rounds matrix products that much


def convert(model: Callable[..., PyTree], inputs: Inputs, axes: Mapping[str, AxisNames]) -> Any:
    plugin.register()
    arguments = signature.bind(model, inputs)
    types = signature.free_types(arguments, axes, getattr(_owner(model), "time_major", False))

    def function(*leaves: Array) -> PyTree:
        return arguments.pass_to(_in_evaluation_mode(model), leaves)

    program, results = _trace(function, types)
    proto = _translate(program, types, signature.output_names(results, list(types)))
    _compare_in_onnxruntime(proto, jax.jit(function), arguments.arrays)
    return proto


def _owner(model: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return getattr(model, "__self__", model)


def _in_evaluation_mode(model: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """A copy of a module, or the same method of a copy."""
    owner = _owner(model)
    if not isinstance(owner, nnx.Module):
        return model
    copy: Any = nnx.clone(owner)
    copy.eval()
    return copy if owner is model else functools.partial(model.__func__, copy)  # type: ignore[attr-defined]


@functools.cache
def _exporting() -> Any:
    """A setting that is part of `jit`'s keys, so that traces for export and for running never mix."""
    return jax.make_user_context(False)


def _trace(
    function: Callable[..., PyTree], types: Mapping[str, jax.ShapeDtypeStruct]
) -> tuple[ClosedJaxpr, PyTree]:
    try:
        with _exporting()(True), substitution.running_with(recurrence.run):
            return jax.make_jaxpr(function, return_shape=True)(*types.values())
    except Exception as error:
        shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in types.items())
        error.add_note(
            f"The model was traced with the inputs {shapes}. If other axes should be free, name each input's "
            "leading axes, as in `axes={'context': ['batch']}`. Write `x.shape[0]` for `len(x)`."
        )
        raise


def _translate(
    program: ClosedJaxpr, types: Mapping[str, jax.ShapeDtypeStruct], outputs: Sequence[str]
) -> Any:
    """jax2onnx replaces much of `jax.numpy` while it traces, so it gets a program of bare primitives."""
    jax2onnx, ir = require("jax2onnx", extra="export"), require("onnx_ir", extra="export")
    passes = require("onnx_ir.passes.common", extra="export")
    try:
        model = jax2onnx.to_onnx(
            rewrites.rewritten(program),
            list(types.values()),
            model_name="seqjax",
            opset=OPSET,
            prng_mode="threefry",
            return_mode="ir",
        )
    except (NotImplementedError, jax.errors.InconclusiveDimensionOperation) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"jax2onnx cannot translate this model: {reason}. Write that part in other "
            "operations, fix the size of an axis with `axes=`, or ship the model with `jax.export`."
        ) from error
    _rename(model.graph, list(types), outputs)
    _round_sizes_down(model.graph)
    tidy = [passes.IdentityEliminationPass(), passes.RemoveUnusedNodesPass(), passes.NameFixPass()]
    model = ir.passes.Sequential(*tidy)(model).model
    for graph in model.graphs():  # onnxruntime warns of each that is left
        for value in [*graph.initializers.values()]:
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[value.name]
    return ir.to_proto(model)


def _rename(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Each output gets a value of its own, since it may be an input or another output too."""
    ir = require("onnx_ir", extra="export")
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
    for index, (value, name) in enumerate(zip(tuple(graph.outputs), outputs, strict=True)):
        named = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.append(ir.node("Identity", [value], outputs=[named]))
        graph.outputs[index] = named


def _round_sizes_down(graph: Any) -> None:
    """jax2onnx writes a size such as `-time // 2` as Div, which rounds towards zero."""
    ir = require("onnx_ir", extra="export")
    for node in [*graph.all_nodes()]:
        if node.op_type == "Div" and "dimexpr_div" in node.outputs[0].name:
            remainder = ir.node("Mod", node.inputs)
            multiple = ir.node("Sub", [node.inputs[0], *remainder.outputs])
            node.graph.insert_before(node, [remainder, multiple])
            node.replace_input_with(0, multiple.outputs[0])


def _compare_in_onnxruntime(proto: Any, function: Callable[..., PyTree], arrays: Mapping[str, Array]) -> None:
    """It only warns: the graph may be meant for another runtime, and rounding may break a tie either way."""
    onnxruntime = require("onnxruntime", extra="export")
    expected = jax.tree.leaves(function(*arrays.values()))
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
        found = session.run(None, {name: np.asarray(a) for name, a in arrays.items()})
    except Exception as error:  # its errors have no base class of their own
        warnings.warn(f"onnxruntime cannot run this graph on a CPU: {error}", stacklevel=4)
        return
    for output, got, wanted in zip(proto.graph.output, found, map(np.asarray, expected), strict=True):
        if not _agree(got, wanted):
            warnings.warn(
                f"On the example inputs, onnxruntime's {output.name!r} differs from the model's. "
                "Compare the two before you use this graph.",
                stacklevel=4,
            )


def _agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    if got.shape != wanted.shape or wanted.dtype.kind != "f":
        return np.array_equal(got, wanted)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.allclose(got, wanted, rtol=0, atol=TOLERANCE * scale, equal_nan=True)
