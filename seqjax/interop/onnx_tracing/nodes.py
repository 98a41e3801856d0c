"""An ONNX operator as a JAX primitive, which can be traced and translated but never run."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from seqjax.engine.internals import ClosedJaxpr, Primitive, rebuilt

ARRAY = "array"
node_p = Primitive("seqjax_onnx_node")
node_p.multiple_results = True
node_p.def_abstract_eval(lambda *_, results, **__: results)


def node(
    operator: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    body: ClosedJaxpr | None = None,
    **attributes: Any,
) -> list[Array]:
    """The results of an ONNX operator.

    Args:
        operands: each an array; or a tuple of integers, some of which may be free sizes; or None if left out.
        results: anything with their shapes and types.
        body: the operator's subgraph. What that closes over, it reads from the graph around it.
    """
    kinds = tuple(each if isinstance(each, tuple | None) else ARRAY for each in operands)
    return node_p.bind(
        *(operand for operand, kind in zip(operands, kinds, strict=True) if kind == ARRAY),
        *([] if body is None else body.consts),
        operator=operator,
        operands=kinds,
        results=tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results),
        body=None if body is None else rebuilt(body.jaxpr, body.jaxpr.constvars),
        attributes=tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in attributes.items()),
    )


def _batch(args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[list[Array], list[int]]:
    """Under `vmap`, the node runs once for each item."""

    def one(mapped: list[Array | None]) -> list[Array]:
        return node_p.bind(*(a if b is None else b for a, b in zip(args, mapped, strict=True)), **params)

    pairs = zip(args, axes, strict=True)
    results = jax.lax.map(one, [None if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs])
    return results, [0] * len(results)


batching.primitive_batchers[node_p] = _batch
