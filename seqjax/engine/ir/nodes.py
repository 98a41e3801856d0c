"""The IR. A *job* fills a *buffer*; a `Store` is a job that evaluates an expression over a loop nest.

An expression has no shape of its own. Its leaves are affine in the indices of the nest that evaluates it, so
broadcasts, transposes and slices are only other strides. This is `y[j] = sum_i q[i] S[i, j]` for 4 x 8:

    Store(shape=(4, 8), value=mul(Load(q, strides=(1, 0)), Load(S, strides=(8, 1))),
          target=y, access=Access(0, strides=(0, 1)), combine="add")
"""

import dataclasses
import math
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]
LINE = 16  # elements to which a matrix product pads its rows: a multiple of every vector
BOOL, INT32, FLOAT32, FLOAT64 = map(np.dtype, (bool, np.int32, np.float32, np.float64))


def padded(width: int) -> int:
    return -(-width // LINE) * LINE


def contiguous(shape: Sequence[int]) -> Shape:
    """The strides of an array in row-major order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """Memory with one copy for each row and step, unless it is an operand that varies less."""

    size: int
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Temporary(Buffer):
    """In the kernel's own memory."""


@dataclasses.dataclass(frozen=True, eq=False)
class Carry(Buffer):
    """In the kernel's own memory. A step reads the old value, and stores the new one."""


@dataclasses.dataclass(frozen=True, eq=False)
class External(Buffer):
    """An operand or a result of the loop."""

    group: str  # a field of `Inputs` or `Outputs`
    index: int


class Access(NamedTuple):
    """The element at `offset + sum(strides[k] * i[k])`, for the indices `i` of a nest."""

    offset: int
    strides: Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """An expression. `Graph` makes each only once, so nodes are equal only if they are the same."""

    dtype: np.dtype
    args: tuple["Node", ...]
    serial: int  # larger than that of its args
    cost: int  # roughly its number of instructions, up to a limit
    reads_memory: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float


@dataclasses.dataclass(frozen=True, eq=False)
class Position(Node):
    """The number `offset + sum(strides[k] * i[k])` itself."""

    access: Access


@dataclasses.dataclass(frozen=True, eq=False)
class Load(Node):
    """An element of a buffer. Its one argument, if it has one, is a further offset."""

    buffer: Buffer
    access: Access


@dataclasses.dataclass(frozen=True, eq=False)
class Apply(Node):
    op: str


def ancestors(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """The `roots` and what they are computed from, arguments first, looking no further back than `stop`."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending.extend(() if node in stop else node.args)
    return sorted(found, key=lambda node: node.serial)


def loads(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Load]:
    return [node for node in ancestors(roots, stop) if isinstance(node, Load) and node not in stop]


class Store(NamedTuple):
    """Evaluates `value` at every index of `shape`, which has no axis of size one.

    With `combine`, it is a reduction over the axes along which `access` does not move, and fills `target`.
    With `offset`, it adds to what earlier stores have left in `target`, that much further on.
    """

    shape: Shape
    value: Node
    target: Buffer
    access: Access
    combine: str | None = None
    offset: Node | None = None

    @property
    def roots(self) -> list[Node]:
        return [self.value] if self.offset is None else [self.value, self.offset]

    @property
    def reads(self) -> list[Buffer]:
        loaded = [load.buffer for load in loads(self.roots)]
        return loaded if self.offset is None else [*loaded, self.target]


class Batch(NamedTuple):
    """An axis over which a matrix product is repeated, with its stride in each of the three matrices."""

    size: int
    left: int
    right: int
    target: int


class Matrix(NamedTuple):
    """Weights, used as `[depth, width]`. If transposed, they lie the other way.

    Attributes:
        stride: the distance between their rows as they lie.
        blocks: the size and the stride of each axis along which there are more such matrices.
        bfloat16: whether the operands of their product may be rounded to that type.
    """

    buffer: External
    depth: int
    width: int
    transposed: bool
    stride: int
    blocks: tuple[tuple[int, int], ...]
    bfloat16: bool

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(size for size, _ in self.blocks)


class Product(NamedTuple):
    """`target = left @ matrix`, as one multiplication for many rows and steps.

    Attributes:
        depth_stride: of `left`.
        batches: their `right` strides count matrices. One that `target` does not move along is summed over.
    """

    left: Buffer
    depth_stride: int
    matrix: Matrix
    batches: tuple[Batch, ...]
    target: Temporary

    @property
    def reads(self) -> list[Buffer]:
        return [self.left]

    @property
    def multiplications(self) -> int:
        return self.matrix.depth * self.matrix.width * math.prod(batch.size for batch in self.batches)


Job = Store | Product


class PlainSum(NamedTuple):
    """A term of a total that is a whole buffer."""

    buffer: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.buffer]


class OuterSum(NamedTuple):
    """A term of a total that is `left[:, None] * right`. Over many steps, it is one matrix product.

    Its `height` rows lie `left_stride` apart in `left`, and `target_stride` apart in the total.
    """

    left: Buffer
    right: Buffer
    height: int
    left_stride: int
    target_stride: int
    batches: tuple[Batch, ...]
    bfloat16: bool

    @property
    def reads(self) -> list[Buffer]:
        return [self.left, self.right]


class RowSum(NamedTuple):
    """A term of a total that adds `rows` to those at `places`, as the gradient of a look-up does.

    A place outside the total is left out.
    """

    places: Buffer
    rows: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [self.places, self.rows]


class Total(NamedTuple):
    """The sum of `terms` over all rows and steps, held as `[height, padded(width)]`."""

    height: int
    width: int
    dtype: np.dtype
    terms: Sequence[PlainSum | OuterSum | RowSum]
