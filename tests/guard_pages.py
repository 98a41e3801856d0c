"""Runs CPU kernels on copies of their buffers that touch an inaccessible page, so an overrun is a crash.

A kernel's scratch and packed weights are among its results, so they are guarded too.
"""

import ctypes
import math
import mmap
import random
import threading

from seqjax.engine.backends.cpu.runtime import compiler
from seqjax.engine.backends.cpu.runtime.launch import ITEM_SIZES, OFFSETS

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
SIZE_BEFORE_TABLE = 16  # in `XLA_FFI_Args` and `XLA_FFI_Rets`
PAGE, GUARD = mmap.PAGESIZE, 1 << 20  # wide enough that a stray row of a matrix cannot leap over it
mprotect = ctypes.CDLL(None).mprotect
mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _word(address):
    return ctypes.c_int64.from_address(address)


def _buffers(frame, table):
    """For each operand ("args") or result ("rets") of a call: its data pointer, and its size in bytes."""
    field = frame + OFFSETS[f"CallFrame.{table}.{table}"]
    for index in range(_word(field - SIZE_BEFORE_TABLE).value):
        buffer = _word(_word(field).value + 8 * index).value
        rank, dims = (_word(buffer + OFFSETS[f"Buffer.{name}"]).value for name in ("rank", "dims"))
        item = ITEM_SIZES.get(ctypes.c_int.from_address(buffer + OFFSETS["Buffer.dtype"]).value, 4)
        size = item * math.prod(_word(dims + 8 * axis).value for axis in range(rank))
        yield _word(buffer + OFFSETS["Buffer.data"]), size


class _Moved:
    """Points a buffer at guarded memory. An operand is read-only there, and a result starts as NaN."""

    def __init__(self, pointer, size, is_result, side, is_read_only):
        self.pointer, self.size, self.is_result, self.home = pointer, size, is_result, pointer.value
        room = -(-size // PAGE) * PAGE
        self.memory = mmap.mmap(-1, room + 2 * GUARD, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.memory)) + GUARD
        ctypes.memset(start, 0xFF, room)
        pointer.value = start + (room - size if side == "after" else 0)
        errors = [mprotect(guard, GUARD, 0) for guard in (start - GUARD, start + room)]
        if not is_result:
            ctypes.memmove(pointer.value, self.home, size)
        if is_read_only and not is_result:
            errors.append(mprotect(start, room, mmap.PROT_READ))
        assert not any(errors)

    def restore(self):
        if self.is_result:
            ctypes.memmove(self.home, self.pointer.value, self.size)
        self.pointer.value = self.home
        self.memory.close()


def _while_scribbling(handler, frame, operands):
    """Calls the handler again and again, until another thread has rewritten every operand several times."""
    rng = random.Random(0)
    largest = max(buffer.size for buffer in operands)
    sparse = bytes(rng.choice(b"\0\0\1") for _ in range(251)) * (largest // 251 + 1)
    fillings = [rng.randbytes(largest), sparse, bytes(largest), b"\1" * largest, b"\xff" * largest]

    def scribble(rounds):
        for _ in range(rounds):
            for buffer in operands:
                ctypes.memmove(buffer.pointer.value, rng.choice(fillings), buffer.size)

    scribble(1)
    scribbler = threading.Thread(target=scribble, args=[8])
    scribbler.start()
    while (error := handler(frame)) is None and scribbler.is_alive():
        pass
    scribbler.join()
    return error


class Guards:
    """Wraps the handler of every kernel that this process compiles from now on.

    Attributes:
        side: whether the page that touches each buffer is "before" or "after" it.
        scribbles: whether to fill the operands with noise, before a call and all the while that it runs.
        calls: how many guarded calls have ended.
    """

    def __init__(self):
        self.side, self.scribbles, self.calls, self._wrappers = "after", False, 0, []
        self._load, compiler.load = compiler.load, self._load_wrapped

    def _load_wrapped(self, *args):
        handler = Handler(self._load(*args))
        self._wrappers.append(Handler(lambda frame: self._call(handler, frame)))
        return ctypes.cast(self._wrappers[-1], ctypes.c_void_p).value

    def _call(self, handler, frame):
        if _word(frame + OFFSETS["CallFrame.extension_start"]).value:  # XLA only asks for the version
            return handler(frame)
        moved = [
            _Moved(pointer, size, table == "rets", self.side, is_read_only=not self.scribbles)
            for table in ("args", "rets")
            for pointer, size in _buffers(frame, table)
        ]
        operands = [buffer for buffer in moved[1:] if not buffer.is_result]  # the first is a constant of ours
        error = _while_scribbling(handler, frame, operands) if self.scribbles else handler(frame)
        for buffer in moved:
            buffer.restore()
        self.calls += 1
        return error
