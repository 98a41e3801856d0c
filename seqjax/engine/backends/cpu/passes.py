"""Emits a pass: the pointwise work and reductions of one row, a vector of columns at a time."""

import contextlib
from collections.abc import Callable, Iterator

from seqjax.engine.backends.cpu.ir import FLOAT, Function, Value
from seqjax.engine.backends.cpu.maths import IDENTITIES, POINTWISE
from seqjax.engine.backends.cpu.plan import Pass, Result
from seqjax.engine.vectors.graph import Node, Reduction, Source

# Where a row of a source or result starts, and how far on the next step's is if that is worth prefetching.
Locate = Callable[[Source | Result], tuple[Value, Value | None]]


def lanes_for(width: int, limit: int) -> int:
    """The widest vector that fits in `width` columns."""
    return min(limit, 1 << width.bit_length() - 1)


@contextlib.contextmanager
def columns(code: Function, width: int, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Covers `width` columns with whole vectors: the last one moves back to overlap the one before.

    So no width needs masked memory access or a second copy of the loop's body. Yields each vector's
    first column, and the first that no earlier vector has covered.
    """
    with code.range(0, width, lanes) as fresh:
        yield (fresh.at_most(width - lanes) if width % lanes else fresh), fresh


def fill(destination: Value, width: int, max_lanes: int, vector_at: Callable[[Value, int], Value]) -> None:
    """Writes `width` floats, from a function of the column and the number of lanes."""
    lanes = lanes_for(width, max_lanes)
    with columns(destination.code, width, lanes) as (column, _):
        (destination + column).store(vector_at(column, lanes))


def emit_pass(code: Function, job: Pass, locate: Locate, max_lanes: int) -> None:
    lanes, nodes = lanes_for(job.width, max_lanes), job.nodes
    reads = {node: (job.reloads[node], 0) for node in job.reloads}
    reads |= {node: node.detail for node in nodes if node.op == "read"}
    places = [place for place, _ in reads.values()] + [store.destination for store in job.stores]
    located = {place: locate(place) for place in dict.fromkeys(places)}
    values: dict[Node, Value] = {}

    def address(place: Source | Result, offset: int, column: Value | int, write: bool = False) -> Value:
        start, ahead = located[place]
        pointer = start + offset + column
        if ahead is not None:
            code.prefetch(pointer + ahead, write)
        return pointer

    def compute(node: Node, column: Value | int, lanes: int) -> Value:
        if node in reads:
            return address(*reads[node], column).load(lanes)
        if node.op == "constant":
            return code.value(node.detail, FLOAT, lanes)
        args = [values[arg] for arg in node.args]
        return args[0].splat(lanes) if node.op == "broadcast" else POINTWISE[node.op](*args)

    for node in nodes:  # scalars, once a row
        if node.width < job.width:
            values[node] = compute(node, 0, 1)
    reductions = {
        store.destination: code.variable(code.value(IDENTITIES[store.destination.op], FLOAT, lanes))
        for store in job.stores
        if isinstance(store.destination, Reduction)
    }
    with columns(code, job.width, lanes) as (column, fresh):
        for node in nodes:
            if node.width == job.width:
                values[node] = compute(node, column, lanes)
        for piece, destination, offset in job.stores:
            if not isinstance(destination, Reduction):
                address(destination, offset, column, write=True).store(values[piece])
                continue
            value = values[piece]
            if job.width % lanes:
                is_new = code.constants("i32", range(lanes)) >= (fresh - column).cast("trunc", "i32").splat(
                    lanes
                )
                value = is_new.select(value, IDENTITIES[destination.op])
            reductions[destination].set(POINTWISE[destination.op](reductions[destination].get(), value))
    for reduction, partial in reductions.items():
        located[reduction][0].store(_across_lanes(reduction.op, partial.get()))


def _across_lanes(op: str, vector: Value) -> Value:
    lanes = vector.lanes
    for level in range(lanes.bit_length() - 1):
        vector = POINTWISE[op](vector, vector.shuffle(vector, [lane ^ (1 << level) for lane in range(lanes)]))
    return vector.lane(0)
