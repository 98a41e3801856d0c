"""The most float32 arithmetic that this device does in a second."""

import concurrent.futures
import ctypes

import jax

from benchmarks.timing import seconds_of
from seqjax.engine.backends.cpu import host, llvm
from seqjax.engine.backends.cpu.runtime import compiler


def peak_flops():
    return _multiply_adds_in_registers() if jax.default_backend() == "cpu" else _large_product()


def _large_product(size=8192):
    a, product = jax.random.normal(jax.random.key(0), (size, size)), jax.jit(lambda a: a @ a)
    return 2 * size**3 / min(seconds_of(lambda: product(a).block_until_ready()) for _ in range(10))


def _multiply_adds_in_registers(repeats=5_000_000):
    """Independent chains of fused multiply-adds on every core, with no access to memory."""
    target, threads, module = host.host_target(), host.thread_count(), llvm.Module()
    with module.function("multiply_adds", "float*") as code:
        (data,) = code.parameters
        a, b = data.load(target.lanes), (data + 1).load(target.lanes)
        sums = [code.variable((data + i).load(target.lanes)) for i in range(target.accumulators)]
        with code.range(0, repeats):
            for total in sums:
                total.set(a.intrinsic("fma", b, total.get()))
        for i, total in enumerate(sums):
            (data + i * target.lanes).store(total.get())
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiler.load([str(module)], "multiply_adds", target))
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:

        def on_every_core():
            list(
                pool.map(
                    loop, [(ctypes.c_float * 1024)(*(0.37 * i for i in range(64))) for _ in range(threads)]
                )
            )

        seconds = min(seconds_of(on_every_core) for _ in range(10))
    return 2 * repeats * target.accumulators * target.lanes * threads / seconds
