"""Which vector instructions this processor has."""

import functools
import os
import platform
from pathlib import Path
from typing import NamedTuple

from seqjax.engine.loop.refusals import Unsupported

CONTROL_GROUP = Path("/sys/fs/cgroup")


class Target(NamedTuple):
    """An instruction set, and the register tile of a matrix product that fills its registers."""

    name: str
    lanes: int  # float32 values in a vector
    tile_vectors: int  # vectors of columns
    accumulators: int  # registers for the tile; the rest hold operands
    triple: str
    cpu: str
    features: str
    bfloat16: bool = False  # whether it has dot products of bfloat16 pairs


AVX512 = Target("avx512", 16, 4, 24, "x86_64-unknown-linux-gnu", "skylake-avx512", "")
AVX2 = Target("avx2", 8, 3, 12, "x86_64-unknown-linux-gnu", "haswell", "")
NEON = Target("neon", 4, 4, 20, "aarch64-unknown-linux-gnu", "generic", "+neon")


@functools.cache
def available_targets() -> dict[str, Target]:
    """The targets that can run here, widest first."""
    import llvmlite.binding as llvm

    triple, machine = llvm.get_process_triple(), platform.machine().lower()
    if os.name != "posix":
        return {}
    if machine in ("aarch64", "arm64"):
        return {NEON.name: NEON._replace(triple=triple)}
    if machine != "x86_64":
        return {}
    has, targets = llvm.get_host_cpu_features(), []
    native = {"triple": triple, "cpu": llvm.get_host_cpu_name(), "features": has.flatten()}
    if all(has.get(f"avx512{part}") for part in ("f", "dq", "bw", "vl")):
        targets = [
            AVX512._replace(**native, bfloat16=bool(has.get("avx512bf16"))),
            AVX2._replace(triple=triple),
        ]
    elif has.get("avx2") and has.get("fma"):
        targets = [AVX2._replace(**native)]
    return {target.name: target for target in targets}


def host_target() -> Target:
    """The widest instruction set here, or the one that `SEQJAX_ISA` names."""
    targets, name = available_targets(), os.environ.get("SEQJAX_ISA")
    if not targets:
        raise Unsupported("the CPU kernel needs Linux or macOS, and a processor with AVX2 and FMA, or NEON")
    if name and name not in targets:
        raise ValueError(
            f"SEQJAX_ISA must be unset, or one of {list(targets)} on this processor; got {name!r}."
        )
    return targets[name or next(iter(targets))]


def thread_count() -> int:
    """`PJRT_NPROC` or `NPROC`, which size XLA's thread pool; else the cores that we may keep busy."""
    for name in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, quota(CONTROL_GROUP) or cores)


@functools.cache
def quota(group: Path) -> int | None:
    """How many cores' time a container grants, rounded up, under either version of Linux's control groups."""
    files = [group / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    words = [word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()]
    return -(-int(words[0]) // int(words[1])) if words and words[0].isdigit() else None
