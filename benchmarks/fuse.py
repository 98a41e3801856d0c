"""Times other libraries' models with and without `fuse`: `python -m benchmarks.fuse docs`."""

import importlib.metadata
import sys
from pathlib import Path
from statistics import geometric_mean

import jax

import seqjax
from benchmarks import others, timing
from benchmarks.report import scaled, table
from benchmarks.steps import TOLERANCE, ways
from benchmarks.suites import machine

SIZES = [others.Size(16, 256, 32, 64), others.Size(32, 128, 64, 128), others.Size(64, 64, 128, 256)]
GROUPS = {"Recurrent networks": others.NETWORKS, "Filters, CTC and spiking neurons": others.OTHERS}
MODES = "forward", "training", "training, `fuse` around the gradient"
PACKAGES = "jax", "flax", "keras", "equinox", "optax", "dynamax", "spyx"
METHOD = """\
Written by `python -m benchmarks --suites fuse`, from the models of `benchmarks/others.py`. Each is compiled
by `jax.jit` with and without [`fuse`](fuse.md), the results are checked to agree, and the two are timed in
turns. A size is (batch, steps, inputs, units), in float32. Training is the value and the gradient of the
outputs' summed squares. The PPO update takes its own gradients, so it has one figure for both columns.
"""


def gradient(function):
    def loss(parameters, data):
        return sum((a**2).sum() for a in jax.tree.leaves(function(parameters, data)))

    return jax.value_and_grad(loss)


def measure(case):
    """For each mode that the case has, the seconds without `fuse` and with it."""
    function, fused = case.function, seqjax.fuse(case.function)
    if case.is_update:
        return dict.fromkeys(MODES[1:], race(case, function, fused)[0])
    training = race(case, gradient(function), gradient(fused), seqjax.fuse(gradient(function)))
    return dict(zip(MODES, [*race(case, function, fused), *training], strict=True))


def race(case, original, *fused):
    built = [ways.jax_way(function, (case.parameters, case.data)) for function in (original, *fused)]
    for way in built[1:]:
        if not (error := ways.relative_error(way.results, built[0].results)) < TOLERANCE:
            raise AssertionError(f"The results differ by {error:.1e}.")
    without, *seconds = timing.in_turns(dict(enumerate(way.run for way in built)), rest=0.005).values()
    return [(without, each) for each in seconds]


def summary(title, rows):
    ratios = ([row[mode][0] / row[mode][1] for row in rows.values() if mode in row] for mode in MODES)
    return [title, *(f"**{geometric_mean(each):.2f}** (least {min(each):.2f})" for each in ratios)]


def line(name, row):
    def cell(without, fused):
        return f"{scaled(without, 1e3)} / {scaled(fused, 1e3)} = **{without / fused:.2f}**"

    return [name, *(cell(*row[mode]) if mode in row else "" for mode in MODES)]


def write(results, folder):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES[1:])
    parts = [
        "# Benchmarks of `fuse`\n",
        METHOD,
        f"On {machine(['jax', 'llvmlite'])}, {versions}.\n",
        table(["geometric mean", *MODES], [summary(title, rows) for title, rows in results.items()]),
    ]
    for title, rows in results.items():
        parts += [
            f"## {title}\n",
            table(["milliseconds, without / with", *MODES], map(line, rows, rows.values())),
        ]
    (folder / "others.md").write_text("\n".join(parts), encoding="utf-8")
    print(parts[3])


def main(folder):
    results = {title: {} for title in GROUPS}
    for title, builders in GROUPS.items():
        for name, build in builders.items():
            for size in SIZES:
                case = f"{name} {tuple(size)}"
                results[title][case] = measure(build(size))
                print(*line(case, results[title][case]), sep=" | ", flush=True)
    write(results, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
