"""Orders a graph's work into three phases over a block of steps.

Only the recurrence runs step by step. What does not need the carry runs before it, and products that do not
feed the carry run after it, each on the whole block at once.
"""

import collections
import dataclasses
import enum
from collections.abc import Iterable
from typing import NamedTuple

from seqjax.engine.backends.cpu.maths import COSTLY
from seqjax.engine.vectors.graph import (
    Buffer,
    Node,
    Operand,
    Product,
    Reduction,
    Source,
    ancestors,
    with_offsets,
)
from seqjax.engine.vectors.translate import Program

WORTH_KEEPING = 6  # operations; a cheaper value is recomputed where it is needed again


class Phase(enum.IntEnum):
    BEFORE, RECURRENCE, AFTER = range(3)


Time = tuple[Phase, int]


class Result(NamedTuple):
    group: str  # "carry" or "ys"
    index: int  # type: ignore[assignment]


class Store(NamedTuple):
    """Writes a piece into `destination` at `offset`. A `Reduction` takes the piece's reduced value."""

    piece: Node
    destination: Source | Result
    offset: int


@dataclasses.dataclass
class Pass:
    """One loop over rows and columns, for all the stores of one width that can be made at one time."""

    width: int
    stores: list[Store] = dataclasses.field(default_factory=list)
    reloads: dict[Node, Source] = dataclasses.field(default_factory=dict)  # kept by an earlier pass

    @property
    def nodes(self) -> list[Node]:
        return ancestors((store.piece for store in self.stores), self.reloads)


class Plan(NamedTuple):
    work: dict[Phase, list[Pass | Product]]
    scratch: dict[Source, bool]  # what needs memory; True if for the whole block, False if for one step


def plan(program: Program) -> Plan:
    outputs = [piece for vector in [*program.carry, *program.ys] for piece in vector]
    factors = [source for total in program.totals for pair in total.pairs for source in pair]
    live = _reachable([*_read_by(outputs), *factors])
    feeds_carry = _reachable(_read_by(piece for vector in program.carry for piece in vector))
    ready: dict[Source, Time] = {}
    work: dict[Time, dict[int | Product, Pass | Product]] = collections.defaultdict(dict)

    def add(store: Store, earliest: Phase = Phase.BEFORE) -> Time:
        time = max([(earliest, 0), *(ready[source] for source in _read_by([store.piece]))])
        same_width = work[time].setdefault(store.piece.width, Pass(store.piece.width))
        same_width.stores.append(store)  # type: ignore[union-attr]
        return time

    for source in filter(live.__contains__, program.graph.sources):
        if isinstance(source, Operand):
            ready[source] = (Phase.RECURRENCE if source.group == "carry" else Phase.BEFORE, 0)
            continue
        if isinstance(source, Product):
            time = ready[source.row]
            if time[0] == Phase.RECURRENCE and source not in feeds_carry:
                time = (Phase.AFTER, 0)
            work[time][source] = source
        else:
            time = max(add(Store(piece, source, offset)) for piece, offset in with_offsets(_pieces(source)))
        ready[source] = (time[0], time[1] + 1)
    for group, vectors, earliest in (
        ("carry", program.carry, Phase.RECURRENCE),
        ("ys", program.ys, Phase.BEFORE),
    ):
        for index, vector in enumerate(vectors):
            for piece, offset in with_offsets(vector):
                add(Store(piece, Result(group, index), offset), earliest)

    phases = {p: [job for time in sorted(work) if time[0] == p for job in work[time].values()] for p in Phase}
    _keep_costly_values(job for jobs in phases.values() for job in jobs if isinstance(job, Pass))
    return Plan(phases, _find_scratch(phases, factors))


def _pieces(source: Source) -> tuple[Node, ...]:
    return (
        source.pieces
        if isinstance(source, Buffer)
        else (source.piece,)
        if isinstance(source, Reduction)
        else ()
    )


def _read_by(pieces: Iterable[Node]) -> list[Source]:
    return [node.detail[0] for node in ancestors(pieces) if node.op == "read"]


def _reachable(sources: Iterable[Source]) -> set[Source]:
    found, pending = set(), list(sources)
    while pending:
        if (source := pending.pop()) not in found:
            found.add(source)
            pending.extend([source.row] if isinstance(source, Product) else _read_by(_pieces(source)))
    return found


def _keep_costly_values(passes: Iterable[Pass]) -> None:
    """Lets each pass reload what an earlier one has computed, where that is cheaper than doing it again."""
    computed_in: dict[Node, Pass] = {}
    kept: dict[Node, Source] = {}
    for current in passes:
        costly = {node for node in current.nodes if node in computed_in and _cost(node) >= WORTH_KEEPING}
        for node in filter(costly.__contains__, ancestors((store.piece for store in current.stores), costly)):
            if node not in kept:
                kept[node] = Source(node.width)
                computed_in[node].stores.append(Store(node, kept[node], 0))
            current.reloads[node] = kept[node]
        for node in current.nodes:
            if node.width == current.width:
                computed_in.setdefault(node, current)


def _cost(root: Node) -> int:
    return sum(WORTH_KEEPING if node.op in COSTLY else bool(node.args) for node in ancestors([root]))


def _find_scratch(phases: dict[Phase, list[Pass | Product]], factors: list[Source]) -> dict[Source, bool]:
    uses = [(source, Phase.AFTER) for source in factors]
    for phase, jobs in phases.items():
        for job in jobs:
            if isinstance(job, Product):
                touched = [job, job.row]
            else:
                touched = [
                    job.reloads.get(n) or n.detail[0] for n in job.nodes if n.op == "read" or n in job.reloads
                ]
                touched += [
                    store.destination for store in job.stores if isinstance(store.destination, Source)
                ]
            uses += [(source, phase) for source in touched]
    scratch: dict[Source, bool] = {}
    for source, phase in uses:
        if not isinstance(source, Operand):
            scratch[source] = scratch.get(source, False) or phase != Phase.RECURRENCE
    return scratch
