"""Measures one suite: `python -m benchmarks.suites NAME SEED FILE`."""

import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
import statistics
import subprocess
import sys
from pathlib import Path

import jax

import seqjax
from benchmarks import cases, contenders, streaming, timing
from benchmarks.contenders import ours
from benchmarks.peak import peak_flops
from seqjax.engine.backends.cpu import host

ON_CPU = jax.default_backend() == "cpu"
TOLERANCE = 1e-3 if ON_CPU else 2e-2  # accelerators round the operands of products by default


def measure(case, training, jobs, tolerance=TOLERANCE):
    timings = timing.compare(jobs, case.real, tolerance)
    print(
        case,
        "training" if training else "forward",
        {k: round(t.seconds * 1e3, 3) for k, t in timings.items()},
        flush=True,
    )
    row = {"case": str(case), "training": training, "flops": case.flops(training)}
    return row | {"timings": {name: value._asdict() for name, value in timings.items()}}


def beside_peers(suite, names=contenders.CONTENDERS):
    rows, modules = [], contenders.installed(names)
    for problem in map(cases.make_problem, suite):
        for training in (False, True):
            ways = (
                (name, *way)
                for name, module in modules.items()
                for way in module.jobs(problem, training).items()
            )
            rows.append(
                measure(problem.case, training, {f"{name} {way}".strip(): job for name, way, job in ways})
            )
    return rows


def avx2():
    """onnxruntime cannot be held to AVX2, so it sits this one out."""
    if not ON_CPU or "avx512" not in host.available_targets():
        return []
    return beside_peers(cases.ragged() + cases.dense(), ["seqjax", "PyTorch", "Flax", "lax.scan"])


def options():
    """Training with checkpointed cells, and wide layers with bfloat16 operands."""
    rows = []
    for problem in map(cases.make_problem, cases.dense()):
        checkpointed = problem._replace(cells=[[*map(seqjax.Checkpointed, cells)] for cells in problem.cells])
        for training in (False, True):
            jobs = {"seqjax": ours.job(problem, training)}
            if training:
                jobs["checkpointed"] = ours.job(checkpointed, training)
            if problem.case.hidden >= 256:
                jobs["bfloat16"] = ours.job(problem, training, precision="BF16_BF16_F32")
            if len(jobs) > 1:
                rows.append(measure(problem.case, training, jobs, tolerance=2e-2))
    return rows


def short():
    rows, peers = [], contenders.installed(["onnxruntime"])
    for problem in map(cases.make_problem, cases.short() if ON_CPU and peers else []):
        jobs = {"seqjax": ours.served(problem), "jit": ours.job(problem, False)}
        rows.append(
            measure(
                problem.case, False, jobs | {"onnxruntime": peers["onnxruntime"].jobs(problem, False)[""]}
            )
        )
    return rows


def scaling():
    usual = cases.Case("LSTM", 8, 256, 64, 128)
    larger = (
        dataclasses.replace(usual, steps=10 * usual.steps),
        dataclasses.replace(usual, rows=10 * usual.rows),
    )
    return beside_peers([usual, *larger], ["seqjax"])


FIRST_CALL = """
import jax
from benchmarks import cases, contenders, timing
jax.jit(lambda x: x + 1)(1.0)
problem = cases.make_problem(cases.Case({cell!r}, 8, 256, 64, 128))
job, *_ = contenders.installed([{name!r}])[{name!r}].jobs(problem, {training}).values()
print(timing.seconds_of(job.run))
"""


def first_call():
    """Seconds in a new process, which has compiled no kernel yet."""

    def seconds(**fields):
        command = [sys.executable, "-c", FIRST_CALL.format(**fields)]
        return statistics.median(float(subprocess.check_output(command)) for _ in range(3))

    return [
        {
            "case": cell,
            "training": training,
            "seconds": {n: seconds(cell=cell, name=n, training=training) for n in ("seqjax", "Flax")},
        }
        for cell in (cases.STANDARD if ON_CPU else [])  # this process may hold the accelerator
        for training in (False, True)
    ]


def tagger():
    if not importlib.util.find_spec("torch") or jax.default_backend() == "tpu":
        return []
    return [{"case": "one epoch", "seconds": importlib.import_module("benchmarks.tagger").measure()}]


def machine(names=("jax", "flax", "llvmlite", "torch", "onnxruntime", "keras")):
    versions = [
        f"{name} {importlib.metadata.version(name)}" for name in names if importlib.util.find_spec(name)
    ]
    device = (
        f"{host.thread_count()} cores ({host.host_target().cpu})" if ON_CPU else jax.devices()[0].device_kind
    )
    return f"{device}, {platform.system()}, Python {platform.python_version()}, {', '.join(versions)}"


if __name__ == "__main__":
    name, seed, path = sys.argv[1:]
    suites = {
        "ragged": lambda: beside_peers(cases.ragged()),
        "dense": lambda: beside_peers(cases.dense()),
        "unfused": lambda: beside_peers(cases.unfused()),
        "drawn": lambda: beside_peers(cases.drawn(int(seed))),
        "streaming": streaming.measure,
    } | {suite.__name__: suite for suite in (avx2, options, short, scaling, first_call, tagger)}
    rows = suites[name]()
    Path(path).write_text(
        json.dumps({"machine": machine(), "seed": int(seed), "peak": peak_flops(), "rows": rows})
    )
