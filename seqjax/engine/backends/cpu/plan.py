"""Orders a step's jobs into three phases over a block of steps, and fuses its stores into loop nests.

Only the recurrence runs step by step. What comes before or after it runs on the whole block at once, unless
it is cheaper to do on the way, in a nest that the recurrence needs anyway.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from seqjax.engine.backends.cpu.nest import Domain, Nest, choose_loops
from seqjax.engine.backends.cpu.orientation import axes_of
from seqjax.engine.ir.graph import COSTLY, Graph
from seqjax.engine.ir.nodes import (
    Access,
    Buffer,
    Carry,
    Job,
    Load,
    Node,
    Product,
    Shape,
    Store,
    Temporary,
    ancestors,
    contiguous,
)
from seqjax.engine.loop.partition import Phase, phases

LARGE_NEST = 256  # elements, from which a second sweep over an array costs more than a longer recurrence


Work = Nest | Product
Arrange = Callable[[Store], tuple[Store, Domain]]


class Plan(NamedTuple):
    """Attributes:

    snapshots: for a carry that is read after the recurrence, the buffer with its value before each step.
    """

    work: dict[Phase, list[Work]]
    snapshots: dict[Buffer, Temporary]


def targets(work: Work) -> list[Buffer]:
    return [work.target] if isinstance(work, Product) else [store.target for store in work.stores]


@dataclasses.dataclass(eq=False)
class _Item:
    """A job on its way to a place in the plan. Within a phase, it runs after all of lower levels."""

    job: Job
    domain: Domain | None
    reads: frozenset[Buffer]
    phase: Phase = Phase.BEFORE
    level: int = 0

    @property
    def is_update(self) -> bool:
        return isinstance(self.job.target, Carry)


def plan(
    graph: Graph,
    jobs: Sequence[Job],
    carry: Sequence[Carry],
    summed: Sequence[Buffer],
    arrange: Arrange,
    registers: int,
) -> Plan:
    """Plans live jobs. `summed` are the buffers that totals read, and `arrange` orients a store."""

    def item_of(job: Job) -> _Item:
        job, domain = arrange(job) if isinstance(job, Store) else (job, None)
        return _Item(job, domain, frozenset(job.reads))

    def copy(source: Buffer, target: Buffer) -> Nest:
        shape = (source.size,) if source.size > 1 else ()
        access = Access(0, contiguous(shape))
        store, domain = arrange(Store(shape, graph.load(source, access), target, access))
        return Nest(domain, [store])

    items = [item_of(job) for job in jobs]
    _assign_phases(items, carry)
    work = {phase: _fuse([item for item in items if item.phase == phase]) for phase in Phase}
    _keep_costly_values(graph, [each for phase in Phase for each in work[phase] if isinstance(each, Nest)])

    recurrence = work[Phase.RECURRENT]
    for buffer in carry:
        if not _can_update_in_place(recurrence, buffer, registers):
            recurrence.append(copy(_redirect(recurrence, buffer), buffer))
    read_later = {*summed, *(buffer for each in work[Phase.AFTER] for buffer in each.reads)}
    snapshots = {buffer: Temporary(buffer.size, buffer.dtype) for buffer in carry if buffer in read_later}
    recurrence[:0] = [copy(buffer, snapshot) for buffer, snapshot in snapshots.items()]
    return Plan(work, dict(snapshots.items()))


def _assign_phases(items: Sequence[_Item], carry: Sequence[Carry]) -> None:
    """Large nests join the recurrence if it sweeps the same domain; so do outputs that share its work."""
    writers: dict[Buffer, list[_Item]] = collections.defaultdict(list)
    for item in items:
        if not item.is_update:
            writers[item.job.target].append(item)

    def assign(also_recurrent: Iterable[_Item]) -> None:
        marked = {*also_recurrent, *(item for item in items if item.is_update)}
        found = phases(
            items,
            reads=lambda item: [
                *item.reads,
                *(writer for buffer in item.reads for writer in writers[buffer]),
            ],
            writes=lambda item: [item],
            carried_in=[*carry, *marked],
            carried_out=marked,
        )
        for item, phase in zip(items, found, strict=True):
            item.phase = phase

    assign([])
    swept = {item.domain for item in items if item.phase == Phase.RECURRENT and _is_large(item.domain)}
    assign(item for item in items if item.domain in swept)

    shared_work: dict[Domain | None, set[Node]] = collections.defaultdict(set)
    for item in items:
        if item.phase == Phase.RECURRENT and isinstance(item.job, Store):
            shared_work[item.domain].update(ancestors([item.job.value]))
    late: set[Buffer] = set()
    for item in items:
        if item.phase == Phase.AFTER and isinstance(item.job, Store) and late.isdisjoint(item.reads):
            common = shared_work[item.domain].intersection(ancestors([item.job.value]))
            if any(node.cost >= COSTLY for node in common) or not item.reads.isdisjoint(carry):
                item.phase = Phase.RECURRENT
        if item.phase == Phase.AFTER:
            late.add(item.job.target)


def _is_large(domain: Domain | None) -> bool:
    return domain is not None and len(domain.shape) > 1 and math.prod(domain.shape) >= LARGE_NEST


def _fuse(items: Sequence[_Item]) -> list[Work]:
    """Gives the stores of each level and domain one nest, which joins a later one if it can wait."""
    ready: dict[Buffer, int] = collections.defaultdict(int)
    for item in items:
        item.level = max((ready[buffer] for buffer in item.reads), default=0)
        if not item.is_update:
            ready[item.job.target] = max(ready[item.job.target], item.level + 1)
    updates = [item for item in items if item.is_update]
    for _ in {item.job.target for item in updates}:  # an update waits for the last reader of the old value
        for update in updates:
            update.level = max(
                [update.level, *(item.level for item in items if update.job.target in item.reads)]
            )

    grouped: dict[object, list[_Item]] = collections.defaultdict(list)
    for item in items:
        grouped[item.level, item.domain or item].append(item)
    groups = sorted(
        grouped.values(), key=lambda group: (group[0].level, any(item.is_update for item in group))
    )
    for index, group in enumerate(groups):
        for later in groups[index + 1 :]:
            if group[0].domain is None or any(
                _must_follow(item, group) for item in later if item.domain != group[0].domain
            ):
                break
            if later[0].domain == group[0].domain:
                if not any(
                    first.job.target in item.reads for first in group for item in later if not first.is_update
                ):
                    later[:0], group[:] = group, []
                break
    return [_as_work(group) for group in groups if group]


def _must_follow(item: _Item, group: Sequence[_Item]) -> bool:
    """Whether it reads what the group writes, or overwrites what the group reads."""
    return any(
        (first.job.target in item.reads and not first.is_update)
        or (item.is_update and item.job.target in first.reads)
        for first in group
    )


def _as_work(group: Sequence[_Item]) -> Work:
    first = group[0]
    if isinstance(first.job, Product):
        return first.job
    assert first.domain is not None
    return Nest(first.domain, [item.job for item in group if isinstance(item.job, Store)])


def _keep_costly_values(graph: Graph, nests: Iterable[Nest]) -> None:
    """Lets each nest reload what an earlier one has computed, where that is cheaper than doing it again."""
    computed_in: dict[tuple[Domain, Node], Nest] = {}
    kept: dict[tuple[Domain, Node], Load] = {}
    for nest in nests:
        domain = nest.domain
        known = {node for node in nest.nodes if (domain, node) in computed_in}
        for node in filter(known.__contains__, ancestors(nest.roots, known)):
            if (domain, node) not in kept:
                access = Access(0, contiguous(domain.shape))
                buffer = Temporary(math.prod(domain.shape), node.dtype)
                computed_in[domain, node].stores.append(Store(domain.shape, node, buffer, access))
                kept[domain, node] = graph.load(buffer, access)
            nest.reloads[node] = kept[domain, node]
        for node, axes in axes_of(nest.nodes, nest.reloads).items():
            if node.cost >= COSTLY and len(axes) == len(domain.shape):
                computed_in.setdefault((domain, node), nest)


def _can_update_in_place(recurrence: Sequence[Work], carry: Carry, registers: int) -> bool:
    """Whether nothing reads an element of the carry once it is overwritten."""
    written: list[range] = []
    for work in recurrence:
        if isinstance(work, Product):
            if work.left is carry and written:
                return False
            continue
        shape = work.domain.shape
        own = [store.access for store in work.stores if store.target is carry]
        if own and carry in work.reads and choose_loops(work, registers).revisits(work.domain):
            return False
        for load in (load for load in work.loads if load.buffer is carry):
            span = range(carry.size) if load.args else span_of(load.access, shape)
            others = [span_of(access, shape) for access in own if load.args or access != load.access]
            # One evaluation loads before it stores, so only a longer nest can overwrite what it will read.
            if any(_overlap(span, other) for other in written + (others if shape else [])):
                return False
        written += [span_of(access, shape) for access in own]
    return True


def span_of(access: Access, shape: Shape) -> range:
    reaches = [stride * (size - 1) for stride, size in zip(access.strides, shape, strict=True)]
    low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return range(access.offset + low, access.offset + high + 1)


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _redirect(recurrence: Sequence[Work], carry: Carry) -> Temporary:
    """Sends the updates of a carry to a new buffer."""
    following = Temporary(carry.size, carry.dtype)
    for work in recurrence:
        if isinstance(work, Nest):
            work.stores = [s._replace(target=following) if s.target is carry else s for s in work.stores]
    return following
