"""How a call divides its work among threads and into blocks. The constants are measured."""

from seqjax.engine.backends.cpu.codegen.memory import Memory, Settings
from seqjax.engine.backends.cpu.costs import STREAMING_ROWS, kernel_cycles, recurrent_weights
from seqjax.engine.backends.cpu.host import thread_count
from seqjax.engine.backends.cpu.program import Program

CYCLES_FOR_A_THREAD = 50_000  # below this, waking a thread costs more than it saves
CACHED_WEIGHTS = 240_000  # floats that stay in one core's cache from step to step
WEIGHTS_FOR_A_MEMBER = 40_000  # floats: a smaller share of a product is not worth handing over
MOST_TILE_ROWS = 48  # with products in the recurrence, which read their weights once for the tile
MOST_ROWS_WITHOUT_PRODUCTS = 8  # enough to hide the time that each row waits for its own results
FIRST_CACHE_BYTES = 24 * 1024  # for what a step touches
SECOND_CACHE_BYTES = 384 * 1024  # for what a block touches
FEWEST_REPLAYED_STEPS = 12  # of a block, whose checkpoints then take a twelfth of all the states
MOST_SLOTS = 128  # of a block with matrix products
STEPS_FOR_A_SLOT = 8  # of the whole call, for each slot that more than two threads hold in all
SMALL_TOTALS_BYTES = 16 * 1024  # which cost a part less than the rest of its workspace
PARTS_FOR_A_THREAD = 4  # where parts are cheap, so that a thread that is held up can leave some to the others
ROWS_FOR_A_PART = 12  # of a further part with weights; twice as many if those leave the cache
STEPS_FOR_A_PART = 2048  # of a further part with totals, which must be zeroed and summed


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def useful_threads(program: Program, rows: int, steps: int, tracks: int) -> int:
    cycles = steps * tracks * kernel_cycles(program, rows)
    return max(1, min(thread_count(), int(cycles // CYCLES_FOR_A_THREAD)))


def _affordable_parts(program: Program, memory: Memory, tokens: int) -> int:
    """Each part has its own totals and workspace. Together they take at most a third of what is streamed.

    So a gradient does not grow with the cores. Further threads share columns, if the weights are large.
    """
    totals = sum(total.height * total.width * total.dtype.itemsize for total in program.main.totals)
    if totals < SMALL_TOTALS_BYTES:
        return tokens
    streamed = tokens * sum(
        buffer.size * buffer.dtype.itemsize for buffer in [*program.operands.xs, *program.ys]
    )
    fewest = 1 if sum(recurrent_weights(program)) >= CACHED_WEIGHTS else 2
    return max(fewest, streamed // (3 * (totals + MOST_SLOTS * memory.slot_bytes)))


def _parts_for_a_thread(program: Program, rows: int, steps: int, fewest_rows: int) -> int:
    """Into how many parts one thread's rows can be cut, with products that stay as efficient."""
    affordable = rows * steps // STEPS_FOR_A_PART if program.main.totals else rows
    return max(1, min(rows // fewest_rows, affordable, PARTS_FOR_A_THREAD))


def divide_work(
    program: Program, memory: Memory, shape: tuple[int, int, int], ragged: bool, time_major: bool = False
) -> Settings[int]:
    """For a call of this `shape`: its rows, steps and tracks."""
    (rows, steps, tracks), layout, weights = shape, program.layout, recurrent_weights(program)
    caches = min(_ceil_div(tracks * memory.packed_size, CACHED_WEIGHTS), thread_count())
    threads = max(useful_threads(program, rows, steps, tracks), caches)
    most_parts = _affordable_parts(program, memory, rows * steps)
    threads_a_track = min(_ceil_div(threads, tracks), most_parts)
    if layout.interleaved:
        most_rows = layout.lanes
    elif weights:
        context_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in program.operands.context)
        most_rows = min(
            max(SECOND_CACHE_BYTES // (memory.row_bytes + context_bytes), STREAMING_ROWS), MOST_TILE_ROWS
        )
    else:
        most_rows = min(
            max(FIRST_CACHE_BYTES // 4 // max(memory.row_bytes, 1), 1), MOST_ROWS_WITHOUT_PRODUCTS
        )

    if sum(weights) >= CACHED_WEIGHTS:
        parts = max(1, min(threads_a_track, rows // STREAMING_ROWS))
        parts *= _parts_for_a_thread(program, rows // parts, steps, 2 * ROWS_FOR_A_PART) if threads > 1 else 1
    elif memory.packed_size or threads == 1:
        parts = min(threads_a_track, rows)
        parts *= _parts_for_a_thread(program, rows // parts, steps, ROWS_FOR_A_PART) if threads > 1 else 1
    else:
        fewest = threads if rows >= threads else threads_a_track  # threads on one row would share cache lines
        tiles = _ceil_div(rows, most_rows)
        parts = min(
            fewest * max(min(tiles // fewest, PARTS_FOR_A_THREAD), 1), tiles if layout.interleaved else rows
        )
    parts = min(parts, most_parts)
    product = min(weights, default=memory.packed_size)
    members = max(1, min(threads // (tracks * parts), product // WEIGHTS_FOR_A_MEMBER))

    rows_a_part = _ceil_div(rows, parts)
    tile_rows = most_rows if layout.interleaved else _ceil_div(rows_a_part, _ceil_div(rows_a_part, most_rows))
    # A block passes once over the input weights and the totals: long blocks pay if those leave the cache.
    wanted = (32 if layout.interleaved else 2) * tile_rows
    wanted = max(64, wanted) if memory.packed_size < CACHED_WEIGHTS else MOST_SLOTS
    slots = min(wanted, max(SECOND_CACHE_BYTES, 4 * memory.packed_size) // max(memory.slot_bytes, 1))
    workspaces = min(threads, tracks * parts)
    slots = min(slots, max(2 * slots, rows * steps * tracks // STEPS_FOR_A_SLOT) // workspaces)
    slots = max(slots, tile_rows * (1 if program.replay is None else FEWEST_REPLAYED_STEPS))
    return Settings(
        threads=min(threads, tracks * parts * members),
        parts=parts,
        members=members,
        tile_rows=tile_rows,
        slots=min(slots, tile_rows * steps),
        in_place=int(steps <= 10 and rows * steps <= 128),
        prepacked=0,
        ragged=int(ragged),
        time_major=int(time_major),
    )
