"""Writes docs/layer_speed.md."""

import statistics
from pathlib import Path

from benchmarks.layers.peers import PEERS
from benchmarks.layers.recurrences import RULES
from benchmarks.layers.whole import PARALLEL, SLOW
from benchmarks.report import figure, table
from benchmarks.steps import MODES, OURS, TOLERANCE, contender

PACKAGES = {"transformers": "transformers", "xlstm": "xlstm", "jla": "jax-linear-attention"}
PAGE = """# Speed of the sequence-mixing layers

Written by `python -m benchmarks.layers FOLDER`, with the packages that [Speed](speed.md) installs.
On {machine}, jax-linear-attention 0.1.0.
Times are in milliseconds, in float32, and a ratio is the fastest peer's time over seqjax's.
Nothing here has been timed on a GPU or TPU, where these peers have kernels of their own.{missing}

## Whole layers

A pass forward and back through one [layer](layers.md), with its projections, on dense input (batch, time, width).
Layers have four heads and otherwise their defaults. The ratio is {mean:.1f} in the geometric mean, and at least 3 in
{above} of {count} cases. A wide layer is mostly matrix products, which the peers do as well.

{layers}
- Peers get the same weights, and their outputs and input gradients must agree to 1e-3. The exception is
  jax-linear-attention's mLSTM, whose norm does not subtract the mean.
- PyTorch runs eagerly. The sLSTM of xlstm and the Mamba and RG-LRU of transformers loop over time in Python.
- A peer with a chunk size runs at 16, 32 and 64, and its best counts. jax-linear-attention's Mamba runs step by step
  and in chunks of 64.
- Contenders take turns for three rounds. A call of PyTorch's that takes over {slow} seconds is timed once. A peer ten
  times behind another sits the later shapes out.

## The chunkwise form

The recurrence alone, from given coefficients of shape (batch, time, heads, size): a `MatrixCell` with
`implementation="parallel"`, against the best of jax-linear-attention's chunks of 16, 32 and 64.
That package's RWKV-7 hangs with few threads, so for that rule and its layer XLA gets eight.{crashes}

{recurrences}"""


def least(seconds, name):
    return min((s for way, s in seconds.items() if contender(way) == name), default=None)


def milliseconds(seconds):
    return figure(seconds and 1e3 * seconds)


def ratio(seconds):
    return min(s for way, s in seconds.items() if contender(way) != OURS) / seconds[OURS]


def layer_row(name, row):
    seconds = row["training"]
    times = seconds[OURS], seconds.get(f"{OURS}: {PARALLEL}"), *(least(seconds, each) for each in PACKAGES)
    return [name, row["case"], *map(milliseconds, times), f"**{ratio(seconds):.1f}**"]


def recurrence_row(rule, row):
    cells = [rule, row["case"]]
    for mode in MODES:
        assert all(way["error"] < TOLERANCE for way in row["details"][mode].values())
        seconds = row[mode]
        cells += [
            milliseconds(seconds[OURS]),
            milliseconds(least(seconds, "jla")),
            f"**{ratio(seconds):.2f}**",
        ]
    return cells


def rows_of(results, case):
    return results[case]["rows"] if case in results else []


def write(results, machine):
    layers = [(name, row) for name in PEERS for row in rows_of(results, name)]
    ratios = [ratio(row["training"]) for _, row in layers]
    crashed = ", ".join(case for case, result in results.items() if result["crashed"])
    missing = ", ".join(case for case in (*PEERS, *RULES) if case not in results)
    text = PAGE.format(
        machine=machine,
        mean=statistics.geometric_mean(ratios),
        above=sum(each >= 3 for each in ratios),
        count=len(ratios),
        slow=SLOW,
        missing=f"\nNot measured: {missing}." if missing else "",
        layers=table(
            ["layer", "input", OURS, f'"{PARALLEL}"', *PACKAGES.values(), "ratio"],
            [layer_row(*each) for each in layers],
        ),
        crashes=f"\nXLA failed with its chunks of 32, which are left out, in: {crashed}." if crashed else "",
        recurrences=table(
            ["rule", "shape", *(each for mode in MODES for each in (f"{mode}: {OURS}", "peer", "ratio"))],
            [recurrence_row(rule, row) for rule in RULES for row in rows_of(results, rule)],
        ),
    )
    (Path(__file__).parents[2] / "docs" / "layer_speed.md").write_text(text, encoding="utf-8")
