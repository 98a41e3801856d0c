"""Turns measurements into a page of tables and a plot."""

from statistics import geometric_mean

import matplotlib.figure

TITLES = {
    "ragged": "Ragged and bidirectional",
    "dense": "Dense",
    "unfused": "Cells that no peer fuses",
    "drawn": "Shapes drawn at random",
    "avx2": "AVX2 alone",
}
MODES = {False: "forward", True: "training"}


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def figure(value):
    return "" if value is None else f"{value:.3g}" if value < 100 else f"{value:.0f}"


def best(row, prefix="", key="seconds"):
    """The least value among the peers whose name has this prefix, with that name."""
    found = [
        (t[key], name) for name, t in row["timings"].items() if name != "seqjax" and name.startswith(prefix)
    ]
    return min((pair for pair in found if pair[0] is not None), default=(None, ""))


def ours(row, key="seconds"):
    return row["timings"]["seqjax"][key]


def speedup(row):
    return best(row)[0] / ours(row)


def scaled(value, factor):
    return figure(value and value * factor)


def summary(results):
    def cells(suite, training):
        ratios = [speedup(row) for row in results[suite]["rows"] if row["training"] == training]
        return [f"**{geometric_mean(ratios):.2f}**", f"{min(ratios):.2f}"]

    rows = [
        [title, *cells(suite, False), *cells(suite, True)]
        for suite, title in TITLES.items()
        if suite in results
    ]
    return table(
        ["times the fastest peer", "forward, geometric mean", "least", "training, geometric mean", "least"],
        rows,
    )


def times(result):
    peers = list(dict.fromkeys(name.split()[0] for row in result["rows"] for name in row["timings"]))[1:]
    rows = [
        [
            row["case"],
            MODES[row["training"]],
            scaled(ours(row), 1e3),
            *(scaled(best(row, peer)[0], 1e3) for peer in peers),
            f"**{speedup(row):.2f}**",
            f"{row['flops'] / ours(row) / result['peak']:.0%}",
        ]
        for row in sorted(result["rows"], key=lambda row: row["training"])
    ]
    return table(["case", "", "seqjax", *peers, "ratio", f"of {result['peak'] / 1e9:.0f} GFLOP/s"], rows)


def gradient_costs(results):
    rows = [
        [
            row["case"],
            *(
                scaled(size, 1e-6)
                for size in (
                    ours(row, "memory"),
                    best(row, "Flax", "memory")[0],
                    best(row, "PyTorch", "memory")[0],
                )
            ),
            f"{ours(row, 'memory') / best(row, 'Flax', 'memory')[0]:.2f}",
            *(figure(seconds) for seconds in (ours(row, "first_call"), best(row, "Flax", "first_call")[0])),
        ]
        for suite in ("ragged", "dense")
        for row in results.get(suite, {"rows": []})["rows"]
        if row["training"]
    ]
    return table(
        ["training", "seqjax, MB", "Flax", "PyTorch", "seqjax / Flax", "first call: seqjax, s", "Flax"], rows
    )


def options(result):
    def relative(row, name, key):
        return row["timings"][name][key] / ours(row, key) if name in row["timings"] else None

    rows = [
        [
            row["case"],
            MODES[row["training"]],
            *(figure(relative(row, "checkpointed", key)) for key in ("seconds", "memory")),
            figure((ratio := relative(row, "bfloat16", "seconds")) and 1 / ratio),
        ]
        for row in result["rows"]
    ]
    return table(
        ["relative to the default", "", "checkpointed: time", "memory", "bfloat16 operands: speed"], rows
    )


def short(result):
    names = "seqjax", "jit", "onnxruntime"
    seconds = {row["case"]: [row["timings"][name]["seconds"] for name in names] for row in result["rows"]}
    served, jitted = ([each[2] / each[column] for each in seconds.values()] for column in (0, 1))
    rows = [
        [case, *(scaled(s, 1e6) for s in each), f"**{ratio:.2f}**"]
        for (case, each), ratio in zip(seconds.items(), served, strict=True)
    ]
    return (
        f"`serve` is {geometric_mean(served):.2f} times as fast as onnxruntime in the geometric mean, "
        f"and at least {min(served):.2f}.\n"
        f"Under `jit` the figures are {geometric_mean(jitted):.2f} and {min(jitted):.2f}.\n\n"
    ) + table(["microseconds", "serve", "jit", "onnxruntime", "ratio"], rows)


def scaling(result):
    rows = [
        [row["case"], scaled(ours(row), 1e3), scaled(ours(row, "memory"), 1e-6)]
        for row in result["rows"]
        if row["training"]
    ]
    return table(["training", "ms", "MB"], rows)


def side_by_side(unit, factor):
    def render(result):
        rows = [
            [
                f"{row['case']} {MODES.get(row.get('training'), '')}".strip(),
                *(scaled(s, factor) for s in row["seconds"].values()),
            ]
            for row in result["rows"]
        ]
        return table([unit, *result["rows"][0]["seconds"]], rows)

    return render


OTHERS = {
    "options": ("Checkpointing and bfloat16", options),
    "short": ("Short calls", short),
    "streaming": ("One streaming step at batch 1", side_by_side("microseconds; (inputs, hidden)", 1e6)),
    "first_call": ("The first call in a new process", side_by_side("seconds, at (8, 256, 64, 128)", 1)),
    "scaling": ("Ten times the length and the batch", scaling),
    "tagger": ("The tagger on the English Web Treebank", side_by_side("seconds", 1)),
}


def plot(results, path):
    rows = [row for suite in ("ragged", "dense") for row in results.get(suite, {"rows": []})["rows"]]
    canvas = matplotlib.figure.Figure(figsize=(9, 1.2 + 0.14 * len(rows)), layout="constrained")
    for axes, (training, mode) in zip(canvas.subplots(1, 2, sharey=True), MODES.items(), strict=True):
        chosen = [row for row in rows if row["training"] == training][::-1]
        bars = axes.barh([row["case"] for row in chosen], [speedup(row) for row in chosen], color="#3b75af")
        axes.bar_label(
            bars, [f"{speedup(row):.1f}x {best(row)[1].split()[0]}" for row in chosen], padding=3, size=8
        )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=mode, xlabel="speed over the fastest peer")
        axes.margins(x=0.35)
        axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(path, dpi=110)


def write(results, folder):
    results = {suite: result for suite, result in results.items() if result["rows"]}
    parts = [
        "# Benchmarks\n",
        f"Written by `python -m benchmarks` on {next(iter(results.values()))['machine']}.\n"
        "[Speed](speed.md) gives the method.\n"
        "A case is (batch, steps, inputs, hidden units), and its times are in milliseconds.\n",
        summary(results),
        "![Speed over the fastest peer](benchmarks.png)\n",
    ]
    for suite, title in TITLES.items():
        if suite in results:
            seed = f", with `--seed {results[suite]['seed']}`" * (suite == "drawn")
            parts += [f"## {title}{seed}\n", times(results[suite])]
    parts += ["## Temporary memory and compilation\n", gradient_costs(results)]
    for suite, (title, render) in OTHERS.items():
        if suite in results:
            parts += [f"## {title}\n", render(results[suite])]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "benchmarks.md").write_text("\n".join(parts), encoding="utf-8")
    plot(results, folder / "benchmarks.png")
    print(summary(results))
