"""How a call divides its work among threads and into blocks. The constants are measured."""

from seqjax.engine.backends.cpu.host import thread_count
from seqjax.engine.backends.cpu.memory import Memory, Settings
from seqjax.engine.backends.cpu.plan import Phase, Plan
from seqjax.engine.vectors.graph import Product

WORK_FOR_A_THREAD = 1_500_000  # multiply-adds: below this, waking a thread costs more than it saves
POINTWISE_WORK = 32  # multiply-adds that one float of scratch stands for
CACHED_WEIGHTS = 240_000  # floats that stay in one core's cache from step to step
WEIGHTS_FOR_A_MEMBER = 40_000  # floats: a smaller share of a product is not worth handing over
WEIGHTS_FOR_A_STEP = 800_000  # floats: packing this many takes what the kernel gains on one step
MOST_TILE_ROWS = 48
STREAMING_ROWS = 4  # a product of fewer rows takes as long as one of this many: it waits for its weights


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _weights(plan: Plan, *phases: Phase) -> list[int]:
    """The size of each product's matrix."""
    jobs = (job for phase in phases for job in plan.work[phase])
    return [job.matrix.depth * job.matrix.width for job in jobs if isinstance(job, Product)]


def repays_packing(plan: Plan, rows: int, steps: int) -> bool:
    """A call begins by copying the weights into panels, which a few steps with large weights do not repay."""
    return steps > min(sum(_weights(plan, *Phase)) // WEIGHTS_FOR_A_STEP, 2)


def divide_work(plan: Plan, memory: Memory, rows: int, steps: int, tracks: int) -> Settings:
    floats_a_slot = memory.scratch(Settings(1, 1, members=0, tile_rows=0, slots=1, in_place=0))[1]
    work_a_step = max(rows, STREAMING_ROWS) * memory.packed_size + rows * POINTWISE_WORK * floats_a_slot
    threads = max(1, min(thread_count(), steps * tracks * work_a_step // WORK_FOR_A_THREAD))
    threads_a_track = _ceil_div(threads, tracks)

    recurrent = _weights(plan, Phase.RECURRENCE)
    if sum(recurrent) < CACHED_WEIGHTS:
        parts, members = min(threads_a_track, rows), 1
    else:
        parts = max(1, min(threads_a_track, rows // STREAMING_ROWS))
        members = max(1, min(threads // (tracks * parts), min(recurrent) // WEIGHTS_FOR_A_MEMBER))

    rows_a_part = _ceil_div(rows, parts)
    tile_rows = _ceil_div(rows_a_part, _ceil_div(rows_a_part, MOST_TILE_ROWS))
    # A block passes once over the input weights and the totals: long blocks pay if those leave the cache.
    slots = min(max(64, 2 * tile_rows) if memory.packed_size < CACHED_WEIGHTS else 128, tile_rows * steps)
    in_place = steps <= 10 and rows * steps <= 128
    return Settings(min(threads, tracks * parts * members), parts, members, tile_rows, slots, int(in_place))
