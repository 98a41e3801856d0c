"""Times each cell and option beside `jax.lax.scan` and the peers that have it, and writes docs/options.md."""

import json
import sys
from pathlib import Path

import tyro

from benchmarks import option_cases, timing
from benchmarks.contenders import option_peers
from benchmarks.option_cases import OPTIONS, RATE, WINDOW
from benchmarks.report import MODES, scaled, table
from benchmarks.suites import TOLERANCE, machine

PAGE = """# Speed of the cells and options

Written by `python -m benchmarks.options` on {machine}.
`--only zoneout lru` times some rows again. The [method](speed.md#method) is that of the other benchmarks,
with turns half as long, through `seqjax.stack`. Times are in milliseconds.

{verdict}

- A shape is (batch, steps, inputs, hidden units). `conv-lstm` has a height and a width after the steps.
- A row that names no cell uses an LSTM. `residual`, `widths` and `dropout` have two layers, and in `widths`
  the second is half as wide. The projection halves the width too. `activations` are the hard sigmoid and
  softsign.
- Noise has a rate of {rate}, is on in both tables, and is drawn in every call. `truncate` is {window} steps.
- `lax.scan` runs the same step, time-major, with the same masks drawn in the same way.
- Keras draws its own masks, and Flax's minimal gated unit has other equations with the same products. Those
  results are not compared with seqjax's; all others must agree.
- `parallel-min-gru` asks for `implementation="parallel"`, which is never the default on a CPU.

{tables}"""


def measure(name, shape, training):
    problem = option_cases.make_problem(name, shape)
    jobs = option_cases.jobs(problem, training) | option_peers.jobs(problem, training)
    alike = {peer: job for peer, job in jobs.items() if (name, peer) not in option_peers.UNLIKE}
    for peer in jobs.keys() - alike.keys():
        jobs[peer].run()  # compiles it, as the check does the others
    timing.check_agreement(alike, problem.case.real, TOLERANCE)
    seconds = timing.in_turns({peer: job.run for peer, job in jobs.items()}, turn=0.04)
    print(name, shape, MODES[training], {peer: scaled(s, 1e3) for peer, s in seconds.items()}, flush=True)
    return {"name": name, "shape": str(shape), "training": training, "seconds": seconds}


def ratio(row):
    return row["seconds"]["lax.scan"] / row["seconds"]["seqjax"]


def times(rows):
    def line(row):
        ours, plain, *peers = ((peer, scaled(seconds, 1e3)) for peer, seconds in row["seconds"].items())
        others = ", ".join(map(" ".join, peers))
        return [f"`{row['name']}`", row["shape"], ours[1], plain[1], f"**{ratio(row):.2f}**", others]

    return table(["option", "shape", "seqjax", "`lax.scan`", "ratio", "peers"], map(line, rows))


def page(rows):
    losses = [row["name"] for row in rows if ratio(row) < 1]
    verdict = f"seqjax is faster than `lax.scan` in {len(rows) - len(losses)} of {len(rows)} measurements."
    if losses:
        verdict += f" It is slower in some of {', '.join(f'`{name}`' for name in dict.fromkeys(losses))}."
    tables = "\n".join(
        f"## {mode.capitalize()}\n\n{times(row for row in rows if row['training'] == training)}"
        for training, mode in MODES.items()
    )
    return PAGE.format(machine=machine(), verdict=verdict, rate=RATE, window=WINDOW, tables=tables)


def main(
    only: tuple[str, ...] = tuple(OPTIONS), results: Path = Path("runs/options"), docs: Path = Path("docs")
):
    """Times each cell and option, forward and in training, on a small shape and a larger one.

    Args:
        only: The rows to time. The page also covers what earlier runs left in `results`.
        results: Where each row's measurements go, as JSON.
        docs: Where options.md goes.
    """
    if unknown := set(only) - set(OPTIONS):
        sys.exit(f"The rows are {', '.join(OPTIONS)}; got {', '.join(sorted(unknown))}.")
    results.mkdir(parents=True, exist_ok=True)
    for name in only:
        rows = [measure(name, shape, training) for shape in OPTIONS[name].shapes for training in MODES]
        (results / f"{name}.json").write_text(json.dumps(rows))
    paths = (results / f"{name}.json" for name in OPTIONS)
    rows = [row for path in paths if path.exists() for row in json.loads(path.read_text())]
    (docs / "options.md").write_text(page(rows), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
