"""Turns the suites' rows into docs/steps.md."""

from statistics import geometric_mean

from benchmarks.report import figure, scaled, table
from benchmarks.steps import MODES, NEEDS, OURS, TOLERANCE, contender

VECTOR_STEPS = {
    *("lmu", "cornn", "cfc", "grud", "ode_rk4", "lif_custom_jvp", "gae", "returns", "hmm_scaled"),
    *("eqx_gru", "eqx_lstm", "haiku_lstm"),
}
ISAS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
TITLES = {
    "steps": "Steps from the literature",
    "matrix_states": "Matrix states",
    "filters": "HMM and Kalman filters",
    "losses": "CRF and CTC losses",
}
NOTES = {
    "steps": "The steps of `benchmarks/literature.py` at their default sizes, on 16 sequences of 128 steps, "
    "in float32. A first call includes tracing and compilation, and is set against plain `lax.scan`'s.",
    "matrix_states": "A case is (batch, steps, heads, head size), in float32. onnxruntime has no gradient, "
    "mLSTM or RWKV-7.",
    "filters": "An HMM is (batch, steps, states), and a Kalman filter (batch, steps, state size, observation "
    "size). seqjax and dynamax compute in float32, hmmlearn and statsmodels in float64.",
    "losses": "The cases are those of `benchmarks/losses.py`.",
}
ON_AVX2 = {"matrix_states": "onnxruntime cannot be held to AVX2, and is left out here."}


def fastest(seconds, name=None):
    """The least time among the peers' ways, or among those of one contender."""
    peers = (s for way, s in seconds.items() if way != OURS and name in (None, contender(way)))
    return min(peers, default=None)


def speedup(seconds):
    """None where no peer ran."""
    return fastest(seconds) and fastest(seconds) / seconds[OURS]


def groups(suite, rows):
    if suite != "steps":
        return {TITLES[suite]: rows}
    return {
        "Steps with heads, matrices, control flow, custom gradients or complex states": [
            row for row in rows if row["case"] not in VECTOR_STEPS
        ],
        "Steps on plain vectors": [row for row in rows if row["case"] in VECTOR_STEPS],
    }


def summary(results):
    def cells(rows, mode):
        ratios = [ratio for row in rows if (ratio := speedup(row[mode]))]
        return [f"**{geometric_mean(ratios):.2f}**", f"{min(ratios):.2f}"] if ratios else ["", ""]

    lines = [
        [title, ISAS[result["isa"]], str(len(rows)), *cells(rows, "forward"), *cells(rows, "training")]
        for suite in NEEDS
        for result in variants(results, suite)
        for title, rows in groups(suite, result["rows"]).items()
    ]
    means = ["forward, geometric mean", "least", "training, geometric mean", "least"]
    return table(["times the fastest peer", "on", "cases", *means], lines)


def variants(results, suite):
    return [results[name] for name in (suite, f"{suite}_avx2") if name in results]


def times(rows):
    names = dict.fromkeys(contender(way) for row in rows for mode in MODES for way in row[mode])
    peers = [name for name in names if name != OURS]
    lines = [
        [
            row["case"],
            mode,
            scaled(row[mode][OURS], 1e3),
            *(scaled(fastest(row[mode], peer), 1e3) for peer in peers),
            f"**{speedup(row[mode]):.2f}**",
        ]
        for mode in MODES
        for row in rows
        if speedup(row[mode])
    ]
    return table(["case", "", OURS, *peers, "ratio"], lines)


def steps(rows):
    def is_fused(row, mode):
        """Training takes a kernel for each pass."""
        return row["details"][mode][OURS]["kernels"] >= (2 if mode == "training" else 1)

    def first_calls(row, mode):
        return [row["details"][mode][way]["first_call"] for way in (OURS, "lax.scan")]

    def cells(row, mode):
        ours, theirs = first_calls(row, mode)
        return [
            "yes" if is_fused(row, mode) else "no",
            scaled(row[mode][OURS], 1e3),
            scaled(fastest(row[mode]), 1e3),
            f"**{speedup(row[mode]):.2f}**",
            f"{ours:.2f} / {theirs:.2f}",
        ]

    def verdict(mode):
        ratios = [ours / theirs for ours, theirs in (first_calls(row, mode) for row in rows)]
        return (
            f"- {mode.capitalize()}: {sum(is_fused(row, mode) for row in rows)} of {len(rows)} are fused. "
            f"A first call takes {geometric_mean(ratios):.2f} times as long as `lax.scan`'s in the geometric "
            f"mean, and at most {max(ratios):.2f} times.\n"
        )

    columns = [OURS, "lax.scan", "ratio", "first calls, s"]
    header = ["forward: fused", *columns, "training: fused", *columns]
    tables = [
        table([title, *header], [[r["case"], *cells(r, "forward"), *cells(r, "training")] for r in group])
        for title, group in groups("steps", rows).items()
    ]
    return "\n".join(["".join(map(verdict, MODES)), *tables])


def memory(rows):
    def line(row):
        sizes = {way: details["memory"] for way, details in row["details"]["training"].items()}
        ours, plain = sizes[OURS], sizes["lax.scan"]
        least, chunks = fastest(sizes, "lax.scan"), fastest(sizes, "jax-linear-attention")
        megabytes = (scaled(size, 1e-6) for size in (ours, plain, least, chunks))
        return [row["case"], *megabytes, f"**{figure(ours / plain)}**", figure(ours / least)]

    peers = ["lax.scan", "its leanest variant", "jax-linear-attention"]
    header = ["the gradient's temporary MB", OURS, *peers, "seqjax / lax.scan", "seqjax / leanest"]
    return table(header, map(line, rows))


def disagreements(result):
    return [
        f"{row['case']}, {mode}: {way} differs from seqjax by {details['error']:.1e}."
        for row in result["rows"]
        for mode, ways in row.get("details", {}).items()
        for way, details in ways.items()
        if not details["error"] < TOLERANCE
    ]


def section(suite, result, is_held_to_avx2):
    versions, rows = result["versions"], result["rows"]
    installed = "".join(f", {package} {version}" for package, version in versions.items() if version)
    notes = [f"On {result['machine']}{installed}."]
    notes += [f"{name} was not installed, and is skipped." for name in versions if not versions[name]]
    notes += [
        f"XLA crashed or hung on {row['case']}, so jax-linear-attention had the chunks {row['chunks']}."
        for row in rows
        if "chunks" in row
    ]
    if is_held_to_avx2 and suite in ON_AVX2:
        notes.append(ON_AVX2[suite])
    notes += [f"**{text}**" for text in disagreements(result)]
    parts = [f"### {ISAS[result['isa']]}\n", "\n".join(notes) + "\n"]
    parts.append(steps(rows) if suite == "steps" else times(rows))
    return [*parts, memory(rows)] if suite == "matrix_states" and not is_held_to_avx2 else parts


def write(results, folder):
    parts = [
        "# Benchmarks of steps\n",
        "Written by `python -m benchmarks`. [Speed](speed.md#steps-filters-and-losses) gives the method.\n"
        "Times are in milliseconds, and a ratio is the fastest peer's time over seqjax's.\n"
        "A blank means that the peer cannot run the case or, on AVX2, was behind on AVX-512.\n",
        summary(results),
    ]
    for suite in NEEDS:
        if variants(results, suite):
            parts += [f"## {TITLES[suite]}\n", NOTES[suite] + "\n"]
        for name in (suite, f"{suite}_avx2"):
            if name in results:
                parts += section(suite, results[name], is_held_to_avx2=name != suite)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "steps.md").write_text("\n".join(parts), encoding="utf-8")
    print(summary(results))
