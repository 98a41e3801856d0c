"""Teaches jax2onnx to translate the primitive of `nodes`. Its `ctx` builds one graph or subgraph."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from seqjax.engine.internals import Aval, Equation, Jaxpr
from seqjax.extras import require
from seqjax.interop.onnx_tracing.nodes import ARRAY, node_p

_import = functools.partial(require, extra="export")


@functools.cache
def register() -> None:
    plugins, cumsum = _import("jax2onnx.plugins.plugin_system"), jnp.cumsum
    plugins.import_all_plugins()
    jnp.cumsum = cumsum  # one of them replaces it for good, with a function that takes other arguments

    @plugins.register_primitive(jaxpr_primitive=node_p.name)
    class Plugin(plugins.PrimitiveLeafPlugin):  # type: ignore[name-defined]
        def lower(self, ctx: Any, eqn: Equation) -> None:
            _add_node(ctx, eqn)


def _add_node(ctx: Any, eqn: Equation) -> None:
    ir, operator = _import("onnx_ir"), eqn.params["operator"]
    arrays = map(ctx.get_value_for_var, eqn.invars)
    inputs = [next(arrays) if kind == ARRAY else _vector(ctx, kind) for kind in eqn.params["operands"]]
    attributes = dict(eqn.params["attributes"])
    if eqn.params["body"] is not None:
        attributes["body"] = _subgraph(ctx, eqn.params["body"], list(arrays))
    outputs = [_new_value(ctx, var.aval) for var in eqn.outvars]
    ctx.add_node(ir.node(operator, inputs, attributes, outputs=outputs, name=ctx.fresh_name(operator)))
    for var, output in zip(eqn.outvars, outputs, strict=True):
        ctx.bind_value_for_var(var, output)


def _subgraph(parent: Any, body: Jaxpr, captured: Sequence[Any]) -> Any:
    control_flow = _import("jax2onnx.plugins.jax.lax._control_flow_utils")
    ctx = control_flow.make_subgraph_context(parent, prefix="body")
    inputs = [ctx.add_graph_input_value(_new_value(ctx, var.aval)) for var in body.invars]
    for var, value in zip([*body.constvars, *body.invars], [*captured, *inputs], strict=True):
        ctx.bind_value_for_var(var, value)
    control_flow.lower_jaxpr_eqns(ctx, body)
    for result in map(ctx.get_value_for_var, body.outvars):
        ctx.add_graph_output_value(control_flow.builder_identity(ctx, result, name_hint="result"))
    return ctx.builder.graph.clone(allow_outer_scope_values=True)


def _vector(ctx: Any, sizes: tuple[Any, ...] | None) -> Any:
    if sizes is None:
        return None
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return ctx.dim_expr_lowerer(
            [size if jax.export.is_symbolic_dim(size) else int(size) for size in sizes]
        )
    return ctx.bind_const_for_var(object(), np.array(sizes, np.int64))


def _new_value(ctx: Any, aval: Aval) -> Any:
    ir = _import("onnx_ir")
    shape = ir.Shape([str(size) if jax.export.is_symbolic_dim(size) else size for size in aval.shape])
    element = ir.DataType.from_numpy(aval.dtype)
    return ir.Value(name=ctx.fresh_name("value"), shape=shape, type=ir.TensorType(element))
