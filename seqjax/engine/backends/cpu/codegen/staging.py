"""Copies a block of an operand or a result between its rows and interleaved memory, by transposing it.

That takes rows whose steps lie end to end, as those of a dense batch with one track do. Then it is several
times as quick as copying slot by slot, which matters when a step is a few instructions long.
"""

import functools

from seqjax.engine.backends.cpu.codegen.packing import transposed
from seqjax.engine.backends.cpu.llvm import INT, Module, Value
from seqjax.engine.backends.cpu.nest import Nest
from seqjax.engine.ir.nodes import Access, Buffer, External, Load, Store, Temporary

SQUARE = 8  # elements along each side of what is transposed in registers, at most


def copied(nest: Nest) -> list[tuple[External, Buffer]] | None:
    """The operands or results that a nest copies whole, each with its staged twin, if that is all it does."""

    def pair(store: Store) -> tuple[External, Buffer] | None:
        load, whole = store.value, Access(0, (1,) * len(store.shape))
        if not isinstance(load, Load) or load.args or store.combine or store.offset:
            return None
        outer, inner = (
            (store.target, load.buffer) if isinstance(store.target, External) else (load.buffer, store.target)
        )
        if not isinstance(inner, Temporary):  # what is held by row has no block
            return None
        is_whole = load.access == store.access == whole and outer.size == inner.size == (*store.shape, 1)[0]
        return (
            (outer, inner)
            if is_whole and isinstance(outer, External) and outer.group in ("xs", "ys")
            else None
        )

    pairs = [pair(store) for store in nest.stores]
    return None if None in pairs else list(filter(None, pairs))


def routine_name(item_size: int, outward: bool) -> str:
    return f"seqjax_{'unstage' if outward else 'stage'}_{item_size}"


@functools.cache
def routine_module(item_size: int, outward: bool, lanes: int) -> str:
    """Defines the copy of `steps` steps of `size` elements, which must make `SQUARE` or more.

    Its arguments are the array, the interleaved block, each row's token at the block's first step, the number
    of rows, `steps`, `size`, and the direction in which the tokens follow each other.
    """
    module, element, square = Module(), f"i{8 * item_size}", min(SQUARE, lanes)
    with module.function(routine_name(item_size, outward), "i8*", "i8*", f"{INT}*", *[INT] * 4) as code:
        array, block = (pointer.pointer_to(element) for pointer in code.parameters[:2])
        tokens, rows, steps, size, direction = code.parameters[2:]
        length, is_backward = steps * size, direction < 0
        earliest = is_backward.select(1 - steps, 0)
        with code.range(0, rows, square) as first_row:
            # An idle lane stands in for the last row, and is stored before it.
            starts = [
                array + (tokens[(first_row + j).at_most(rows - 1)] + earliest) * size for j in range(square)
            ]
            step, item = code.variable(0), code.variable(0)
            with code.range(0, length, square) as fresh:
                column = fresh.at_most(length - square)
                with code.when(column < fresh):
                    step.set(column // size)
                    item.set(column % size)
                places: list[Value] = []
                for _ in range(square):
                    group = is_backward.select(steps - 1 - step.get(), step.get()) * size + item.get()
                    places.append(block + (group * lanes + first_row))
                    wraps = (item.get() + 1).equals(size)
                    item.set(wraps.select(0, item.get() + 1))
                    step.add(wraps.cast("zext", INT))
                in_rows = [start + column for start in starts]
                sources, targets = (places, in_rows) if outward else (in_rows, places)
                vectors = transposed([source.load(square) for source in sources])
                for target, vector in reversed(list(zip(targets, vectors, strict=True))):
                    target.store(vector)
    return str(module)
