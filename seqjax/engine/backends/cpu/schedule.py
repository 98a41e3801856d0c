"""Emits the bookkeeping that packs a tile of rows' real steps into blocks, leaving out all padding.

Rows come sorted by their number of real steps, so those still running are always the first of the tile.
A block lists *slots*: the next real step of every running row, then the one after, until it is full.
"""

from collections.abc import Callable

from seqjax.engine.backends.cpu.ir import INT, Value

MAX_TILE_ROWS = 64
MAX_SLOTS = 512


class Schedule:
    """Attributes, all known only when the kernel runs:

    rows: each row of the tile, as its index in the batch.
    slot_rows, slot_tokens: each slot's row, and its index `row * steps + t`.
    running: for each step of the block, and for the one after it, how many rows take part.
    """

    def __init__(
        self, is_real: Callable[[Value], Value], counts: Value, steps: Value, direction: Value
    ) -> None:
        self._is_real, self._counts, self._steps, self._direction = is_real, counts, steps, direction
        self.code = code = steps.code
        self.rows, self._cursors = (code.array(INT, MAX_TILE_ROWS) for _ in range(2))
        self.slot_rows, self.slot_tokens, self.running = (code.array(INT, MAX_SLOTS + 1) for _ in range(3))
        self.alive, self._done = code.variable(0), code.variable(0)

    def count(self, row: Value) -> Value:
        """How many real steps a row of the batch has."""
        return self._counts[row].cast("sext", INT)

    def start_tile(self, size: Value, row_at: Callable[[Value], Value]) -> None:
        with self.code.range(0, size) as j:
            self.rows[j] = row = row_at(j)
            self._cursors[j] = row * self._steps + (self._direction < 0).select(self._steps - 1, 0)
        self.alive.set(size)
        self._done.set(0)
        self._retire()

    def fill_block(self, capacity: Value) -> tuple[Value, Value]:
        """Schedules as many whole steps as fit. Returns how many steps and slots that makes."""
        code = self.code
        steps, slots = code.variable(0), code.variable(0)
        with code.while_(lambda: (self.alive.get() > 0) & (slots.get() + self.alive.get() <= capacity)):
            with code.range(0, self.alive.get()) as j:
                token = code.variable(self._cursors[j])
                with code.while_(lambda: self._is_real(token.get()).equals(0)):
                    token.add(self._direction)
                self.slot_rows[slots.get() + j] = self.rows[j]
                self.slot_tokens[slots.get() + j] = token.get()
                self._cursors[j] = token.get() + self._direction
            self.running[steps.get()] = self.alive.get()
            slots.add(self.alive.get())
            steps.add(1)
            self._done.add(1)
            self._retire()
        self.running[steps.get()] = self.alive.get()
        return steps.get(), slots.get()

    def _retire(self) -> None:
        def last_has_ended() -> Value:
            alive = self.alive.get()
            return (alive > 0) & (self.count(self.rows[(alive - 1).at_least(0)]) <= self._done.get())

        with self.code.while_(last_has_ended):
            self.alive.add(-1)
