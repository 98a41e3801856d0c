"""Reduces vectors across their lanes. Many at once take three instructions each, and one alone eight."""

import functools
from collections.abc import Callable, Sequence

from seqjax.engine.backends.cpu.codegen import arithmetic
from seqjax.engine.backends.cpu.llvm import Value
from seqjax.engine.ir.nodes import Store


def fold(store: Store, partials: Value, target: Value, lanes: int) -> None:
    """Writes each element of a reduction's target from its vector in `partials`, and maybe some padding."""
    count = store.target.size
    group = min(lanes, 1 << (count - 1).bit_length())
    combine = functools.partial(arithmetic.apply, str(store.combine), store.target.dtype)
    with target.code.repeat(-(-count // group), group) as first:
        start = partials + first * lanes
        vectors = [(start + index * lanes).load(lanes) for index in range(group)]
        (target + first).store(across_lanes(combine, vectors))


def across_lanes(combine: Callable[[Value, Value], Value], vectors: Sequence[Value]) -> Value:
    """One lane for each of the vectors, whose number is a power of two."""
    count, lanes = len(vectors), vectors[0].lanes
    for bit in (1 << level for level in range(lanes.bit_length() - 1)):
        if len(vectors) == 1:
            vectors = [combine(vectors[0], vectors[0].shuffle(vectors[0], [i ^ bit for i in range(lanes)]))]
            continue
        # The lanes with this bit go on with the second vector of each pair, and the others with the first.
        own = [i + lanes if i & bit else i for i in range(lanes)]
        partners = [pick ^ bit for pick in own]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(a.shuffle(b, own), a.shuffle(b, partners)) for a, b in pairs]
    (result,) = vectors
    return result.lane(0) if count == 1 else result.shuffle(result, range(count))
