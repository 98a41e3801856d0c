"""Translates `dot_general`: as a matrix multiplication if one side is weights, and else as a loop nest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from seqjax.engine.internals import Equation
from seqjax.engine.ir import tensors
from seqjax.engine.ir.builder import Builder
from seqjax.engine.ir.equations import shape_of
from seqjax.engine.ir.nodes import (
    FLOAT32,
    Batch,
    External,
    Load,
    Matrix,
    OuterSum,
    Product,
    Temporary,
    contiguous,
    padded,
)
from seqjax.engine.ir.tensors import Tensor
from seqjax.engine.tracing.jaxprs import avals

BFLOAT16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


class Index(NamedTuple):
    """An index of a product: its size, and its axis in each operand, or None where that lacks it."""

    size: int
    left: int | None
    right: int | None

    def swapped(self) -> "Index":
        return Index(self.size, self.right, self.left)


class Contraction(NamedTuple):
    """`result[kept] = sum over summed of left * right`."""

    kept: Sequence[Index]
    summed: Sequence[Index]
    bfloat16: bool

    def swapped(self) -> "Contraction":
        kept, summed = ([index.swapped() for index in group] for group in (self.kept, self.summed))
        return Contraction(kept, summed, self.bfloat16)


def contraction_of(dot: Equation, permutation: Sequence[int]) -> Contraction:
    """That of the equation's result, transposed by `permutation`."""
    left, right = map(shape_of, dot.invars)
    contracted, batch = (list(zip(*axes, strict=True)) for axes in dot.params["dimension_numbers"])
    paired = [*contracted, *batch]
    kept = [Index(left[i], i, j) for i, j in batch]
    kept += [Index(n, i, None) for i, n in enumerate(left) if i not in (pair[0] for pair in paired)]
    kept += [Index(n, None, j) for j, n in enumerate(right) if j not in (pair[1] for pair in paired)]
    summed = [Index(left[i], i, j) for i, j in contracted]
    bfloat16 = dot.params["precision"] == BFLOAT16 or all(a.dtype == jnp.bfloat16 for a in avals(dot.invars))
    return Contraction([kept[axis] for axis in permutation], summed, bfloat16)


def contract(builder: Builder, contraction: Contraction, left: Tensor, right: Tensor) -> Tensor:
    return (
        _by_weights(builder, contraction, left, right)
        or _by_weights(builder, contraction.swapped(), right, left)
        or _as_nest(builder, contraction, left, right)
    )


def _as_nest(builder: Builder, contraction: Contraction, left: Tensor, right: Tensor) -> Tensor:
    indices = [*contraction.kept, *contraction.summed]
    shape = [index.size for index in indices]

    def spread(operand: Tensor, axes: list[int | None]) -> Tensor:
        return builder.broadcast(operand, shape, [axes.index(axis) for axis in range(len(operand.shape))])

    factors = (
        spread(left, [index.left for index in indices]),
        spread(right, [index.right for index in indices]),
    )
    return builder.reduce("add", builder.apply("mul", *factors), range(len(contraction.kept), len(indices)))


def _long(indices: Sequence[Index]) -> list[Index]:
    return [index for index in indices if index.size > 1]


def _stride(strides: Sequence[int], axis: int | None) -> int:
    return 0 if axis is None else strides[axis]


def _by_weights(builder: Builder, contraction: Contraction, left: Tensor, weights: Tensor) -> Tensor | None:
    """A `Product`, if `weights` is a large enough shared operand whose axes come last in the result."""
    load = weights.pieces[0].node
    if not isinstance(load, Load) or not isinstance(load.buffer, External) or load.buffer.group != "shared":
        return None
    if load.dtype != FLOAT32 or weights != builder.read(load.buffer, weights.shape):
        return None
    kept, summed = _long(contraction.kept), _long(contraction.summed)
    left_strides, weight_strides = contiguous(left.shape), contiguous(weights.shape)
    if not kept or not summed or kept[-1].left is not None:
        return None

    columns = [kept.pop()]
    width_stride, width = _stride(weight_strides, columns[0].right), columns[0].size
    while kept and kept[-1].left is None and _stride(weight_strides, kept[-1].right) == width * width_stride:
        columns.insert(0, kept.pop())
        width *= columns[0].size
    depth = min(summed, key=lambda index: _stride(weight_strides, index.right))
    depth_stride = _stride(weight_strides, depth.right)
    if 1 not in (width_stride, depth_stride) or depth.size * width < builder.policy.smallest_matrix:
        return None

    looped = [*kept, *(index for index in summed if index != depth)]
    blocks = [index for index in looped if index.right is not None]
    block_strides = dict(zip(blocks, contiguous([index.size for index in blocks]), strict=True))
    row = padded(width) if kept else width
    result_shape = [*(index.size for index in kept), row]
    result_strides = dict(zip(kept, contiguous(result_shape), strict=False))
    result_strides |= zip(columns, contiguous([index.size for index in columns]), strict=True)
    matrix = Matrix(
        load.buffer,
        depth.size,
        width,
        transposed=width_stride != 1,
        stride=max(width_stride, depth_stride),
        blocks=tuple((index.size, _stride(weight_strides, index.right)) for index in blocks),
        bfloat16=contraction.bfloat16 and not looped,
    )
    batches = tuple(
        Batch(i.size, _stride(left_strides, i.left), block_strides.get(i, 0), result_strides.get(i, 0))
        for i in looped
    )
    target = Temporary(math.prod(result_shape), FLOAT32)
    target = builder.multiply(
        Product(builder.in_scratch(left), _stride(left_strides, depth.left), matrix, batches, target)
    )
    shape = [index.size for index in contraction.kept]
    return tensors.read(builder.graph, target, shape, [result_strides.get(i, 0) for i in contraction.kept])


def is_outer_sum(contraction: Contraction, smallest_matrix: float) -> bool:
    """Whether each operand has an axis of its own in the result, one of which is its last."""
    kept = _long(contraction.kept)
    if not kept or None not in (kept[-1].left, kept[-1].right):
        return False
    oriented = kept if kept[-1].left is None else [index.swapped() for index in kept]
    height = max((index.size for index in oriented if index.right is None), default=0)
    return height > 0 and height * kept[-1].size >= smallest_matrix


def outer_sum(builder: Builder, contraction: Contraction, left: Tensor, right: Tensor) -> OuterSum:
    """The term of a total, for a product that `is_outer_sum`."""
    *kept, column = _long(contraction.kept)
    if column.right is None:
        return outer_sum(builder, contraction.swapped(), right, left)
    order = [*(axis for axis in range(len(right.shape)) if axis != column.right), column.right]
    right = tensors.transpose(builder.graph, right, order)
    moved = dict(zip(order, contiguous(right.shape), strict=True))
    left_strides, right_strides = contiguous(left.shape), [moved[axis] for axis in range(len(order))]
    target_strides = dict(zip(kept, contiguous([*(i.size for i in kept), padded(column.size)]), strict=False))
    row = max((index for index in kept if index.right is None), key=lambda index: index.size)
    batches = tuple(
        Batch(
            i.size, _stride(left_strides, i.left), _stride(right_strides, i.right), target_strides.get(i, 0)
        )
        for i in [*kept, *_long(contraction.summed)]
        if i != row
    )
    return OuterSum(
        left=builder.in_scratch(left),
        right=builder.in_scratch(right),
        height=row.size,
        left_stride=_stride(left_strides, row.left),
        target_stride=target_strides[row],
        batches=batches,
        bfloat16=contraction.bfloat16 and not batches,
    )
