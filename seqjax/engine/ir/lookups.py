"""Translates reads at an index that the step computes: `gather` and `dynamic_slice`."""

import functools
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from seqjax.engine.internals import Equation
from seqjax.engine.ir import tensors
from seqjax.engine.ir.builder import Builder
from seqjax.engine.ir.nodes import INT32, Access, Load
from seqjax.engine.ir.tensors import Tensor
from seqjax.engine.tracing.jaxprs import avals


def dynamic_slice(builder: Builder, eqn: Equation, x: Tensor, *starts: Tensor) -> Tensor:
    sizes = eqn.params["slice_sizes"]
    return _windows(builder, x, dict(enumerate(starts)), sizes, range(len(sizes)), sizes, [])


def gather(builder: Builder, eqn: Equation, x: Tensor, indices: Tensor) -> Tensor:
    numbers, sizes, shape = (
        eqn.params["dimension_numbers"],
        eqn.params["slice_sizes"],
        avals(eqn.outvars)[0].shape,
    )
    items = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    left_out = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sources = dict(zip(numbers.offset_dims, (a for a in range(len(sizes)) if a not in left_out), strict=True))
    for axis, item in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        sources[items[item]] = axis

    def component(position: int) -> Tensor:
        ranges = [*map(range, indices.shape[:-1]), range(position, position + 1)]
        return builder.reshape(tensors.cut(builder.graph, indices, ranges), indices.shape[:-1])

    starts = {axis: component(position) for position, axis in enumerate(numbers.start_index_map)}
    found = _windows(
        builder, x, starts, sizes, [sources.get(axis) for axis in range(len(shape))], shape, items
    )
    if eqn.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP or not starts:
        return found
    unmoved = (
        builder.apply("eq", start, clamped(builder, start, x.shape[axis] - sizes[axis]))
        for axis, start in starts.items()
    )
    is_inside = builder.broadcast(
        functools.reduce(functools.partial(builder.apply, "and"), unmoved), shape, items
    )
    return builder.apply("select", is_inside, found, np.asarray(eqn.params["fill_value"]).item())


def clamped(builder: Builder, index: Tensor, last: int) -> Tensor:
    return builder.apply("clamp", 0, index, last)


def _windows(
    builder: Builder,
    x: Tensor,
    starts: Mapping[int, Tensor],
    sizes: Sequence[int],
    sources: Sequence[int | None],
    shape: Sequence[int],
    items: Sequence[int],
) -> Tensor:
    """Windows of `x` with these `sizes`, moved inside it if they are not.

    Args:
        starts: where they begin, by axis of `x`. Their own axes are the `items` of the result.
        sources: for each axis of the result, the axis of `x` that it runs along, if any.
    """
    load = builder.stored(x).pieces[0].node
    assert isinstance(load, Load)
    strides = tensors.all_axes(load.access.strides, x.shape)
    moved = [0 if axis is None else strides[axis] for axis in sources]
    access = Access(load.access.offset, tensors.long_axes(moved, shape))
    terms = [
        builder.apply("mul", builder.convert(clamped(builder, start, last), INT32), strides[axis])
        for axis, start in starts.items()
        if (last := x.shape[axis] - sizes[axis]) > 0
    ]
    if not terms:
        return tensors.whole(builder.graph.load(load.buffer, access), shape)
    offsets = functools.reduce(functools.partial(builder.apply, "add"), terms)
    offsets = builder.broadcast(
        offsets if len(offsets.pieces) == 1 else builder.stored(offsets), shape, items
    )
    return tensors.whole(builder.graph.load(load.buffer, access, offsets.pieces[0].node), shape)
