"""The entry point that XLA calls, and the sharing of a kernel's parts among XLA's threads."""

import functools
import mmap
from collections.abc import Callable
from typing import NamedTuple

from seqjax.engine.backends.cpu.llvm import BYTES, INT, Function, Module, Value
from seqjax.engine.backends.cpu.runtime.waiting import wait_while

# Byte offsets in XLA's stable C interface, `xla/ffi/api/c_api.h`. A test checks them against that header.
OFFSETS = {
    "CallFrame.extension_start": 8,
    "CallFrame.api": 16,
    "CallFrame.ctx": 24,
    "CallFrame.args.args": 72,
    "CallFrame.rets.size": 96,
    "CallFrame.rets.rets": 112,
    "Buffer.dtype": 16,
    "Buffer.data": 24,
    "Buffer.rank": 32,
    "Buffer.dims": 40,
    "Api.XLA_FFI_Error_Destroy": 64,
    "Api.XLA_FFI_ThreadPool_Schedule": 136,
    "Metadata_Extension.metadata": 24,
    "Metadata.api_version.major_version": 24,
    "Metadata.api_version.minor_version": 28,
    "ThreadPool_Schedule_Args.ctx": 16,
    "ThreadPool_Schedule_Args.task": 24,
    "ThreadPool_Schedule_Args.data": 32,
    "Error_Destroy_Args.error": 16,
}
API_VERSION = {"major": 0, "minor": 3}  # that of the oldest jaxlib we support; XLA keeps one for a year
HUGE_PAGES_FROM = 4 << 20  # bytes of results
TASK = (BYTES, INT, INT)  # a task's parameters: the call frame, its number, and that of its thread
ITEM_SIZES = {1: 1, 5: 8, 12: 8}  # of XLA's types PRED, S64 and F64; any other that a kernel sees has 4 bytes

# A job is on the heap, since a helper may start after the call has returned. It then finds no task left.
FRAME, PREPARE, RUN, PARTS, TAKEN, FINISHED, THREADS, REFERENCES, JOB_WORDS = range(9)


def _field(struct: Value, name: str, kind: str = BYTES) -> Value:
    return (struct + OFFSETS[name]).pointer_to(kind)


class Array(NamedTuple):
    data: Value
    dims: Value


def array_at(frame: Value, table: str, index: int | Value, element: str = "float") -> Array:
    """An operand (`table="args"`) or a result (`"rets"`) of the call."""
    buffer = _buffer(frame, table, index)
    return Array(
        _field(buffer, "Buffer.data", f"{element}*").load(), _field(buffer, "Buffer.dims", "i64*").load()
    )


def _buffer(frame: Value, table: str, index: int | Value) -> Value:
    return _field(frame, f"CallFrame.{table}.{table}", "i8**").load()[index]


def emit_handler(module: Module, threads_and_parts: Callable[[Value], tuple[Value, Value]]) -> None:
    """Defines `handler`, which runs `prepare` for every part, and after that `run` for every part."""
    with module.function("handler", BYTES, returns=BYTES) as code:
        (frame,) = code.parameters
        extension = _field(frame, "CallFrame.extension_start").load()
        is_call = extension.cast("ptrtoint", INT).equals(0)
        with code.when(is_call.equals(0)):  # on registration, XLA asks for the interface's version
            metadata = _field(extension, "Metadata_Extension.metadata").load()
            for name, number in API_VERSION.items():
                _field(metadata, f"Metadata.api_version.{name}_version", "i32")[0] = number
        with code.when(is_call):
            tasks = [code.address_of(name, *TASK) for name in ("prepare", "run")]
            code.call("void", "seqjax_launch", frame, *tasks, *threads_and_parts(frame))


@functools.cache
def launcher() -> str:
    """The module of `seqjax_launch`, which every kernel shares."""
    module = Module()
    with module.function("seqjax_work", BYTES) as code:
        _work(code, code.parameters[0].pointer_to(INT))
    with module.function("seqjax_help", BYTES) as code:
        code.call("void", "seqjax_work", *code.parameters)
        _release(code.parameters[0].pointer_to(INT))
    with module.function("seqjax_launch", BYTES, BYTES, BYTES, INT, INT) as code:
        frame, prepare, run, threads, parts = code.parameters
        if hasattr(mmap, "MADV_HUGEPAGE"):
            _advise_huge_pages(code, frame)
        memory = code.call(BYTES, "malloc", 8 * JOB_WORDS)
        job = memory.pointer_to(INT)
        for word, value in {FRAME: frame, PREPARE: prepare, RUN: run, PARTS: parts}.items():
            job[word] = value
        job[TAKEN], job[FINISHED], job[THREADS], job[REFERENCES] = 0, 0, 0, threads
        with code.range(1, threads):
            _start_helper(code, frame, memory)
        code.call("void", "seqjax_work", memory)
        _wait(job, parts * 2)
        _release(job)
    return str(module)


def _wait(job: Value, finished: Value) -> None:
    """Waits only ever for tasks that a running thread has taken, so a busy pool cannot deadlock."""
    wait_while(job.code, lambda: (job + FINISHED).load_atomic() < finished)


def _work(code: Function, job: Value) -> None:
    pointers, parts = job.pointer_to(BYTES), job[PARTS]
    thread = (job + THREADS).add_atomic(1)
    task = code.variable((job + TAKEN).add_atomic(1))
    with code.while_(lambda: task.get() < parts * 2):
        prepares = task.get() < parts
        _wait(job, prepares.select(0, parts))
        code.call(
            "void", pointers[prepares.select(PREPARE, RUN)], pointers[FRAME], task.get() % parts, thread
        )
        (job + FINISHED).add_atomic(1)
        task.set((job + TAKEN).add_atomic(1))


def _release(job: Value) -> None:
    with job.code.when((job + REFERENCES).add_atomic(-1).equals(1)):
        job.code.call("void", "free", job.pointer_to("i8"))


def _call_xla(frame: Value, function: str, returns: str, **fields: Value) -> Value:
    """Calls a function of XLA's interface. Its arguments are a struct: size, extension, then `fields`."""
    code, words = frame.code, 2 + len(fields)
    struct = code.array(INT, words)
    struct[0], struct[1] = 8 * words, 0
    for name, value in fields.items():
        _field(struct.pointer_to("i8"), f"{function}_Args.{name}").store(value)
    api = _field(frame, "CallFrame.api").load()
    return code.call(returns, _field(api, f"Api.XLA_FFI_{function}").load(), struct.pointer_to("i8"))


def _start_helper(code: Function, frame: Value, job: Value) -> None:
    ctx, task = _field(frame, "CallFrame.ctx").load(), code.address_of("seqjax_help", BYTES)
    error = _call_xla(frame, "ThreadPool_Schedule", BYTES, ctx=ctx, task=task, data=job)
    with code.when(error.cast("ptrtoint", INT).differs(0)):  # there is no pool: the caller works alone
        _call_xla(frame, "Error_Destroy", "void", error=error)
        _release(job.pointer_to(INT))


def _advise_huge_pages(code: Function, frame: Value) -> None:
    """XLA maps large results afresh for each call. In small pages, that can cost as much as the maths."""
    results = _field(frame, "CallFrame.rets.size", INT).load()

    def size_of(index: Value) -> Value:
        size, dims = code.variable(4), array_at(frame, "rets", index).dims
        dtype = _field(_buffer(frame, "rets", index), "Buffer.dtype", "i32").load()
        for number, item_size in ITEM_SIZES.items():
            size.set(dtype.equals(number).select(item_size, size.get()))
        with code.range(0, _field(_buffer(frame, "rets", index), "Buffer.rank", INT).load()) as axis:
            size.set(size.get() * dims[axis])
        return size.get()

    total = code.variable(0)
    with code.range(0, results) as index:
        total.add(size_of(index))
    with code.when(total.get() >= HUGE_PAGES_FROM), code.range(0, results) as index:
        start = array_at(frame, "rets", index).data.cast("ptrtoint", INT)
        page = start & -mmap.PAGESIZE
        advice = code.value(mmap.MADV_HUGEPAGE, "i32")
        code.call("i32", "madvise", page.cast("inttoptr", BYTES), start - page + size_of(index), advice)
