"""Operations on tensors that may need memory, and the jobs that result.

A value stays an expression, and so is fused into whatever reads it, until it is reduced, multiplied by a
matrix, broadcast, or reshaped in a way that no strides describe.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from seqjax.engine.ir import tensors
from seqjax.engine.ir.graph import Graph
from seqjax.engine.ir.nodes import (
    BOOL,
    INT32,
    Access,
    Buffer,
    External,
    Job,
    Load,
    Node,
    Product,
    Store,
    Temporary,
    contiguous,
)
from seqjax.engine.ir.tensors import Tensor, long_axes

MOST_PIECES = 16  # of one tensor; each takes its own copy of the code
SMALLEST_PIECE = 16  # elements, below which a piece's own copy of the code is mostly idle lanes


class Policy(NamedTuple):
    """What a back end wants of a program.

    Attributes:
        smallest_matrix: the fewest weights for which a product is a `Product`, rather than a loop nest.
        stores_to_save_work: whether to store values that could stay expressions.
    """

    smallest_matrix: float
    stores_to_save_work: bool


class Builder:
    """Attributes:

    jobs: each after those that it reads from.
    contents: what each temporary that is a plain copy of a tensor holds.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy, self.graph = policy, Graph()
        self.jobs: list[Job] = []
        self.contents: dict[Buffer, Tensor] = {}
        self._made: dict[object, Temporary] = {}

    def constant(self, value: float, dtype: np.dtype, shape: Sequence[int] = ()) -> Tensor:
        return tensors.whole(self.graph.constant(value, dtype), shape)

    def read(self, buffer: Buffer, shape: Sequence[int]) -> Tensor:
        return tensors.read(self.graph, buffer, shape)

    def store(self, tensor: Tensor, target: Buffer) -> None:
        strides = contiguous(tensor.shape)
        for start, shape, node in tensor.pieces:
            access = Access(tensors.dot(start, strides), long_axes(strides, shape))
            self.jobs.append(Store(long_axes(shape, shape), node, target, access))

    def in_scratch(self, tensor: Tensor) -> Buffer:
        """A buffer in the kernel's own memory that holds just `tensor`, in row-major order."""
        tensor = tensors.reshape(self.graph, tensor, long_axes(tensor.shape, tensor.shape)) or tensor
        node = tensor.pieces[0].node
        if isinstance(node, Load) and not isinstance(node.buffer, External):
            is_all_of_it = node.buffer.size == tensor.size and tensor == self.read(node.buffer, tensor.shape)
            if is_all_of_it:
                return node.buffer
        if tensor not in self._made:
            self._made[tensor] = target = Temporary(tensor.size, tensor.dtype)
            self.contents[target] = tensor
            self.store(tensor, target)
        return self._made[tensor]

    def stored(self, tensor: Tensor) -> Tensor:
        """The tensor as one plain load."""
        node = tensor.pieces[0].node
        if len(tensor.pieces) == 1 and isinstance(node, Load) and not node.args:
            return tensor
        return self.read(self.in_scratch(tensor), tensor.shape)

    def multiply(self, product: Product) -> Temporary:
        """Adds a product unless it is there already, and returns its target."""
        key = product[:-1]
        if key not in self._made:
            self._made[key] = product.target
            self.jobs.append(product)
        return self._made[key]

    def broadcast(self, tensor: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """As `lax.broadcast_in_dim`. What is repeated is stored first, so that it is computed only once."""
        is_work = any(piece.node.args and piece.node.reads_memory for piece in tensor.pieces)
        is_work = is_work or len(tensor.pieces) > 1
        if math.prod(shape) > tensor.size and is_work and self.policy.stores_to_save_work:
            tensor = self.stored(tensor)
        sources = {new: old for old, new in enumerate(axes) if tensor.shape[old] == shape[new]}
        return tensors.rearrange(self.graph, tensor, [sources.get(axis) for axis in range(len(shape))], shape)

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return tensors.reshape(self.graph, tensor, shape) or self.read(self.in_scratch(tensor), shape)

    def map(self, function: Callable[..., Node], *operands: Tensor, joins_pieces: bool = True) -> Tensor:
        """Applies a function of nodes. An operand that is a scalar, or has axes of size one, is broadcast."""
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        full = [self.broadcast(operand, shape, range(len(operand.shape))) for operand in operands]
        full = [self.stored(each) if self._is_fragmented(each, joins_pieces) else each for each in full]
        boxes = tensors.aligned(self.graph, full)
        return Tensor(shape, tuple(box._replace(node=function(*nodes)) for box, nodes in boxes))

    def _is_fragmented(self, tensor: Tensor, minds_small_pieces: bool) -> bool:
        if len(tensor.pieces) == 1 or not self.policy.stores_to_save_work:
            return False
        smallest = min(math.prod(piece.shape) for piece in tensor.pieces)
        return len(tensor.pieces) > MOST_PIECES or (minds_small_pieces and smallest < SMALLEST_PIECE)

    def apply(self, op: str, *operands: Tensor | float) -> Tensor:
        dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Tensor))
        arrays = (each if isinstance(each, Tensor) else self.constant(each, dtype) for each in operands)
        is_sum = op in ("add", "add_any")  # adding to padding costs nothing
        return self.map(functools.partial(self.graph.apply, op), *arrays, joins_pieces=not is_sum)

    def convert(self, tensor: Tensor, dtype: np.dtype) -> Tensor:
        return self.map(lambda node: self.graph.convert(node, dtype), tensor, joins_pieces=False)

    def reduce(self, op: str, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        kept = [axis for axis in range(len(tensor.shape)) if axis not in axes]
        shape = [tensor.shape[axis] for axis in kept]
        if math.prod(shape) == tensor.size:
            return self.reshape(tensor, shape)
        if tensor.dtype == BOOL:
            return self.convert(self.reduce(op, self.convert(tensor, INT32), axes), BOOL)
        if any(piece.shape[axis] < tensor.shape[axis] for piece in tensor.pieces for axis in kept):
            tensor = self.stored(tensor)
        stride_of = dict(zip(kept, contiguous(shape), strict=True))
        strides = [stride_of.get(axis, 0) for axis in range(len(tensor.shape))]

        def of_piece(piece: tensors.Piece) -> Tensor:
            if math.prod(piece.shape) == math.prod(shape):
                return self.reshape(tensors.whole(piece.node, piece.shape), shape)
            nest, access = long_axes(piece.shape, piece.shape), Access(0, long_axes(strides, piece.shape))
            key = op, nest, piece.node, access
            if key not in self._made:
                self._made[key] = target = Temporary(math.prod(shape), tensor.dtype)
                self.jobs.append(Store(nest, piece.node, target, access, op))
            return self.read(self._made[key], shape)

        return functools.reduce(functools.partial(self.apply, op), map(of_piece, tensor.pieces))
