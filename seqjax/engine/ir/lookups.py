"""Translates reads and sums at an index that the step computes: `gather`, `dynamic_slice`, `scatter-add`."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from seqjax.engine.internals import Equation
from seqjax.engine.ir import tensors
from seqjax.engine.ir.builder import Builder
from seqjax.engine.ir.nodes import INT32, Access, Load, Shape, Store, Temporary
from seqjax.engine.ir.tensors import Tensor
from seqjax.engine.tracing.jaxprs import avals


class _Windows(NamedTuple):
    """Windows of an array, which together make up another of `shape`.

    Attributes:
        starts: where they begin, by axis of the array. Their own axes are the `items` of `shape`.
        sizes: of one window.
        sources: for each axis of `shape`, the axis of the array that it runs along, if any.
    """

    starts: Mapping[int, Tensor]
    sizes: Sequence[int]
    sources: Sequence[int | None]
    shape: Shape
    items: Sequence[int]


def dynamic_slice(builder: Builder, eqn: Equation, x: Tensor, *starts: Tensor) -> Tensor:
    sizes = tuple(map(int, eqn.params["slice_sizes"]))
    return _read(builder, x, _Windows(dict(enumerate(starts)), sizes, range(len(sizes)), sizes, []))


def gather(builder: Builder, eqn: Equation, x: Tensor, indices: Tensor) -> Tensor:
    shape = tuple(map(int, avals(eqn.outvars)[0].shape))
    windows = _windows_of(builder, eqn, x, indices, shape)
    fill = eqn.params["fill_value"]
    return _where_inside(builder, eqn, x, windows, _read(builder, x, windows), np.asarray(fill).item())


def scatter_add(builder: Builder, eqn: Equation, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    windows, target = _windows_of(builder, eqn, x, indices, updates.shape), Temporary(x.size, x.dtype)
    terms = _where_inside(builder, eqn, x, windows, updates, 0)
    terms = terms if len(terms.pieces) == 1 else builder.stored(terms)
    result = builder.read(target, x.shape)
    place = _read(builder, result, windows).pieces[0].node
    assert isinstance(place, Load)
    offset = place.args[0] if place.args else builder.graph.constant(0, INT32)
    builder.store(x, target)
    nest = tensors.long_axes(terms.shape, terms.shape)
    builder.jobs.append(Store(nest, terms.pieces[0].node, target, place.access, offset=offset))
    return result


def clamped(builder: Builder, index: Tensor, last: int) -> Tensor:
    return builder.apply("clamp", 0, index, last)


def _windows_of(builder: Builder, eqn: Equation, x: Tensor, indices: Tensor, shape: Shape) -> _Windows:
    """Those of a gather's result, or of a scatter's updates. Their dimension numbers have one order."""
    spanning, collapsed, indexed, batched, index_batches = eqn.params["dimension_numbers"]
    items = [axis for axis in range(len(shape)) if axis not in spanning]
    spanned = [axis for axis in range(len(x.shape)) if axis not in (*collapsed, *batched)]
    sizes = dict(zip(spanned, (shape[axis] for axis in spanning), strict=True))
    sources = dict(zip(spanning, spanned, strict=True))
    sources |= {items[item]: axis for axis, item in zip(batched, index_batches, strict=True)}

    def component(position: int) -> Tensor:
        ranges = [*map(range, indices.shape[:-1]), range(position, position + 1)]
        return builder.reshape(tensors.cut(builder.graph, indices, ranges), indices.shape[:-1])

    return _Windows(
        starts={axis: component(position) for position, axis in enumerate(indexed)},
        sizes=[sizes.get(axis, 1) for axis in range(len(x.shape))],
        sources=[sources.get(axis) for axis in range(len(shape))],
        shape=shape,
        items=items,
    )


def _where_inside(
    builder: Builder, eqn: Equation, x: Tensor, windows: _Windows, values: Tensor, otherwise: float
) -> Tensor:
    """The values, except in windows that lie outside `x`, if the equation's mode leaves those out."""
    is_scatter, mode = eqn.primitive.name != "gather", eqn.params["mode"]
    leaves_out = mode != GatherScatterMode.CLIP if is_scatter else mode == GatherScatterMode.FILL_OR_DROP
    if not leaves_out or not windows.starts:
        return values
    unmoved = (
        builder.apply("eq", start, clamped(builder, start, x.shape[axis] - windows.sizes[axis]))
        for axis, start in windows.starts.items()
    )
    is_inside = functools.reduce(functools.partial(builder.apply, "and"), unmoved)
    return builder.apply(
        "select", builder.broadcast(is_inside, windows.shape, windows.items), values, otherwise
    )


def _read(builder: Builder, x: Tensor, windows: _Windows) -> Tensor:
    """A window that would reach outside `x` is moved inside it."""
    load = builder.stored(x).pieces[0].node
    assert isinstance(load, Load)
    strides = tensors.all_axes(load.access.strides, x.shape)
    moved = [0 if axis is None else strides[axis] for axis in windows.sources]
    access = Access(load.access.offset, tensors.long_axes(moved, windows.shape))
    terms = [
        builder.apply("mul", builder.convert(clamped(builder, start, last), INT32), strides[axis])
        for axis, start in windows.starts.items()
        if (last := x.shape[axis] - windows.sizes[axis]) > 0
    ]
    if not terms:
        return tensors.whole(builder.graph.load(load.buffer, access), windows.shape)
    offsets = functools.reduce(functools.partial(builder.apply, "add"), terms)
    offsets = offsets if len(offsets.pieces) == 1 else builder.stored(offsets)
    (spread,) = builder.broadcast(offsets, windows.shape, windows.items).pieces
    return tensors.whole(builder.graph.load(load.buffer, access, spread.node), windows.shape)
