"""A loop nest: stores that share their loops, the order of those loops, and how far they are unrolled."""

import dataclasses
import math
from typing import NamedTuple

from seqjax.engine.backends.cpu.orientation import axes_of, instructions
from seqjax.engine.ir.nodes import Buffer, Load, Node, Shape, Store, ancestors

BODY_INSTRUCTIONS = 96  # up to which a body is copied: more would only take longer to compile
LARGE_SWEEP = 1024  # elements, from which twice as many are worth it
MOST_COPIES = 8


class Domain(NamedTuple):
    """What stores must agree on to share a nest.

    Attributes:
        lanes: the elements of the last axis in a vector.
        across_slots: whether the lanes can hold one element of neighbouring slots instead.
    """

    shape: Shape
    lanes: int
    across_slots: bool


@dataclasses.dataclass(eq=False)
class Nest:
    domain: Domain
    stores: list[Store]
    reloads: dict[Node, Load] = dataclasses.field(default_factory=dict)  # kept by an earlier nest

    @property
    def roots(self) -> list[Node]:
        return [root for store in self.stores for root in store.roots]

    @property
    def nodes(self) -> list[Node]:
        return ancestors(self.roots, self.reloads)

    @property
    def loads(self) -> list[Load]:
        nodes = (self.reloads.get(node, node) for node in self.nodes)
        return [node for node in nodes if isinstance(node, Load)]

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in self.loads]

    @property
    def folded(self) -> list[Store]:
        """The reductions that end with one across the lanes."""
        is_vector = self.domain.lanes > 1
        return [
            store for store in self.stores if is_vector and store.combine and not store.access.strides[-1]
        ]


class Loops(NamedTuple):
    """The axes from the outermost loop in, and by axis the iterations and the copies in each."""

    order: list[int]
    trips: list[int]
    unrolled: list[int]

    def revisits(self, domain: Domain) -> bool:
        """Whether the last vector overlaps one that an earlier iteration has finished."""
        return bool(domain.shape) and domain.shape[-1] % domain.lanes > 0 and self.unrolled[-1] == 1


def choose_loops(nest: Nest, registers: int) -> Loops:
    """`registers` is the number of vectors that may be held through the innermost loop."""
    shape, lanes, _ = nest.domain
    if not shape:
        return Loops([], [], [])
    last = len(shape) - 1
    # A reduction that keeps the last axis stays in registers if that axis's loop lies outside its own.
    reductions = [store.access.strides for store in nest.stores if store.combine and store.access.strides[-1]]
    place = min(
        (max((a + 1 for a in range(last) if strides[a]), default=0) for strides in reductions), default=last
    )
    order = [*range(place), last, *range(place, last)]

    axes = axes_of(nest.nodes, nest.reloads)
    inner = [nest.reloads.get(node, node) for node in axes if last in axes[node]]
    body = len(nest.stores) + sum(instructions(node, lanes) for node in inner)
    budget = BODY_INSTRUCTIONS * (2 if last and math.prod(shape) >= LARGE_SWEEP else 1)
    copies = min(max(budget // body, 1), MOST_COPIES if last else MOST_COPIES // 2)
    held = len(reductions) + sum(1 for node in axes if last in axes[node] and order[-1] not in axes[node])

    counts = [*shape[:-1], -(-shape[-1] // lanes)]
    unrolled = [1] * len(shape)
    unrolled[last] = _divisor(counts[last], min(copies, max(registers // max(held, 1), 1)))
    if last:
        unrolled[last - 1] = _divisor(counts[last - 1], min(copies // unrolled[last], MOST_COPIES // 2))
    return Loops(order, [count // each for count, each in zip(counts, unrolled, strict=True)], unrolled)


def _divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
