"""The results page. Each section is given `runs`, which maps a command to its metrics for each seed."""

import shlex
import tempfile
from pathlib import Path
from statistics import mean, stdev

from benchmarks import crfsuite, m4
from benchmarks.report import table
from benchmarks.suites import machine
from seqjax.data import dataset_files

CELLS = {"tanh": "tanh", "gru": "GRU", "lstm": "LSTM"}
CHUNG = {
    "jsb": (9.10, 8.54, 8.67),
    "nottingham": (3.13, 3.23, 3.20),
    "musedata": (6.23, 5.99, 6.23),
    "piano-midi": (9.03, 8.82, 9.03),
}
TS115 = [
    ["window", "0.799", "67.8"],
    ["forward", "0.907", "59.2"],
    ["delayed", "0.766", "68.8"],
    ["bidirectional, chosen on validation", "0.739", "70.1"],
]
FRACTIONS = 0.5, 0.25, 0.1


def figure(seeds, *path, digits=2, scale=1):
    """The mean ± the standard deviation of one metric, or its single value."""
    values = []
    for metrics in seeds:
        for key in path:
            metrics = metrics[key]
        values.append(scale * metrics)
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def percent(seeds, *path, digits=2):
    return figure(seeds, *path, digits=digits, scale=100)


def seconds(seeds):
    return f"{mean(metrics['seconds'] for metrics in seeds):.0f}"


def music(runs):
    comparison = []
    for data, published in CHUNG.items():
        seeds = runs(f"music --data {data}")
        ours = [
            f"{figure(seeds, cell, 'test')} ({paper:.2f})"
            for cell, paper in zip(CELLS, published, strict=True)
        ]
        comparison.append([data, *ours, seconds(seeds)])
    best = []
    for data, published in {"jsb": ("8.45", "8.10"), "nottingham": ("3.29", "3.07")}.items():
        seeds = runs(f"music --data {data} --preset best")
        best.append([data, figure(seeds, "test", digits=3), *published, seconds(seeds)])
    return f"""## Music

`seqjax music --data NAME`: nats a step, from each piece's second step on. The cells and sizes are those of Chung et
al. (2014), whose figures are in brackets.

{table(["data", "tanh, 100 units", "GRU, 46", "LSTM, 36", "seconds"], comparison)}
With `--preset best`, beside Bai et al. (2018). There is no augmentation, and the keys of a step stay independent. On
jsb our model also has an output network that all pitches share, which theirs lack, so that row does not compare an
LSTM with a TCN.

{table(["data", "seqjax", "their LSTM", "their TCN", "seconds"], best)}"""


def shrinking(runs):
    def row(share, gru, lstm):
        return [f"{share:.0%}", figure(gru, "gru", "test"), figure(lstm, "lstm", "test")]

    rows = [row(1, *[runs("music --data jsb")] * 2)]
    for share in FRACTIONS:
        rows += [
            row(share, *(runs(f"music --data jsb --fraction {share} --cell {c}") for c in ("gru", "lstm")))
        ]
    return f"""### GRU against LSTM as the training set shrinks

`seqjax music --data jsb --fraction F --cell CELL`: nats a step. Every seed learns from the same pieces.

{table(["share of the 229 chorales", "GRU", "LSTM"], rows)}"""


def text(runs):
    quick, best = runs("text --data tinyshakespeare"), runs("text --data tinyshakespeare --preset best")
    names = {"markov": f"Markov, order {quick[0]['markov']['order']}", "window": "window"} | CELLS
    rows = [
        [name, f"{quick[0][kind]['parameters']:,}", figure(quick, kind, "test", digits=3)]
        for kind, name in names.items()
    ]
    rows.append(
        ["`--preset best`", f"{best[0][best[0]['chosen']]['parameters']:,}", figure(best, "test", digits=3)]
    )
    in_windows = [
        ["`--preset best`", "256", figure(best, best[0]["chosen"], "test_in_windows", digits=3)],
        ["nanoGPT on a GPU, published", "256", "1.47"],
        ["nanoGPT in its CPU setting, published", "64", "1.88"],
    ]
    return f"""## Text

`seqjax text --data tinyshakespeare`: nats a character on the last 10%, read as one sequence. The five models take
{seconds(quick)} seconds together, and the best preset {seconds(best)}. A Markov model's parameters are its n-grams. The default networks
read the text only three times, and `--epochs` trains them further.

{table(["model", "parameters", "nats"], rows)}
nanoGPT scores the same last 10% in short windows, each from an empty context, which costs a model something. On that
protocol:

{table(["model", "window", "nats"], in_windows)}"""


def waveform(runs):
    seeds = runs("waveform --data fsdd")
    rows = [["linear autoregression", figure(seeds[:1], "autoregression", "test"), ""]]
    for (cell, name), paper in zip(CELLS.items(), ("6.44", "3.59", "2.70"), strict=True):
        rows.append([name, figure(seeds, cell, "test"), paper])
    return f"""## Waveform

`seqjax waveform --data fsdd`, in {seconds(seeds)} seconds: {seeds[0]["unit"]}. Chung et al.'s speech is private, so
only the order of their figures can be compared.

{table(["model", "seqjax", "Chung et al., sequences of 500 samples"], rows)}"""


def speech(runs):
    rows = []
    for options in ("", " --hold-out theo", " --hold-out george"):
        seeds = runs(command := f"speech --data fsdd{options}")
        rows.append([f"`seqjax {command}`", percent(seeds, "test"), seconds(seeds)])
    return f"""## Speech

Label error on strings of digits. With `--hold-out`, it is that of all the recordings of the speaker
left out of training. The recipe was developed with george left out.

{table(["command", "error, %", "seconds"], rows)}"""


def protein(runs):
    quick, best = runs("protein --data qian-sejnowski"), runs("protein --data qian-sejnowski --preset best")
    rows = [
        [kind, *(percent(seeds, kind, "test", digits=1) for seeds in (quick, best))]
        for kind in ("window", "forward", "delayed", "bidirectional")
    ]
    rows.append(["chosen on validation", *(percent(seeds, "test", digits=1) for seeds in (quick, best))])
    return f"""## Protein

`seqjax protein --data qian-sejnowski`: Q3, the percentage of test residues that are right. Qian and Sejnowski (1988)
reached 64.3 with two window networks in series, and always guessing coil gives 54.6.

The best figure here is that of an ensemble of five window networks, which are not recurrent. It is within noise of the
published one: a score on 3,520 test residues has a standard error of 0.8 or more. No recurrent model's mean reaches
64.3.

{table(["model", "default", "`--preset best`"], [*rows, ["seconds", seconds(quick), seconds(best)]])}
With six times the residues, recurrence wins. This is one run, of 75 seconds, of
`seqjax protein --train CB513.csv --test TS115.csv`, on the proteins of Cuff and Barton (1999) and Yang et al. (2018).
They are not a named data set, so these figures are not measured again with the others.

{table(["model", "validation loss", "Q3 on TS115"], TS115)}"""


def tag(runs):
    rows = []
    for data, published in {"ud-english-ewt": ("94.4", "95.40"), "ud-korean-gsd": ("93.7", "96.18")}.items():
        quick, best = runs(f"tag --data {data}"), runs(f"tag --data {data} --preset best")
        rows.append(
            [data, percent(quick, "test"), seconds(quick), percent(best, "test"), seconds(best), *published]
        )
    return f"""## Tagging

`seqjax tag --data NAME`: UPOS accuracy in percent, with no pretrained vectors. The published figures are on UD 2.5,
and ours on later releases. UDPipe's and ours are on the treebank's own tokens. Stanza's are on tokens that it
predicted, and it has pretrained vectors.

{table(["data", "default", "seconds", "`--preset best`", "seconds", "UDPipe 1", "Stanza 1.0"], rows)}"""


def entities(runs):
    seeds, peer = runs("tag --data wnut17"), crfsuite.measure()
    rows = [
        [name, *(percent(results, split, digits=1) for split in ("validation", "test"))]
        for name, results in [
            (f"seqjax, in {seconds(seeds)} seconds", seeds),
            ("CRFsuite", [peer["plain"]]),
            ("CRFsuite's weights, with our bonus for each entity", [peer["bonus"]]),
        ]
    ]
    return f"""## Entities

`seqjax tag --data wnut17`: [entity F1](entities.md) in percent, with no pretrained vectors. Published systems, which have
them, reach 40.8 to 49.6. CRFsuite (`python -m benchmarks.crfsuite`) has the affixes of each word, and the form, shape
and case of five words, with its regularisers chosen on validation. CRFsuite has no
[bonus for entities](entities.md#the-model). Given ours, its weights score higher on the test than our model does.

{table(["model", "validation", "test"], rows)}"""


def forecast(runs):
    ett_file = shlex.quote(str(dataset_files("etth1")["table"]))
    ett = runs(f"forecast --data {ett_file} --horizon 96 --split 8640 2880 2880")
    with tempfile.TemporaryDirectory() as folder:
        m4.write_long_table(path := Path(folder, "m4-hourly.csv"))
        hourly = runs(f"forecast --data {shlex.quote(str(path))} --id id --horizon 48")
    hourly = [metrics | m4.scores(metrics["folder"] / "forecast.csv") for metrics in hourly]
    rows = [
        ["ETTh1, MSE", figure(ett, "test", digits=3), "0.351 (SegRNN), 0.375 (PatchTST)"],
        ["M4 Hourly, sMAPE", figure(hourly, "smape"), "8.91 (the best entry), 9.33 (ES-RNN)"],
    ]
    for row, seeds in zip(rows, (ett, hourly), strict=True):
        row += [percent(seeds, "coverage", digits=1), seconds(seeds[:1])]
    naive, linear = (
        figure(ett[:1], name, "test", digits=3) for name in ("seasonal_naive", "linear_autoregression")
    )
    return f"""## Forecasting

`seqjax forecast --data ETTh1.csv --horizon 96 --split 8640 2880 2880` scores all seven columns of Zhou et al. (2021)
over every test window. The seasonal naive forecast has an MSE of {naive} there, and the linear autoregression {linear}.

The 414 hourly series of M4 (Makridakis et al. 2018) are one long table, with `--id id --horizon 48`. Their figures are
those of `forecast.csv` against the competition's test values. Seconds are those of seed 0.

{table(["data", "seqjax", "published", "in the 80% intervals, %", "seconds"], rows)}"""


def cloze(runs):
    seeds = runs("cloze")
    rows = [[name, percent(seeds, name, "test", digits=1)] for name in ("forward", "bidirectional")]
    return f"""## Cloze

`seqjax cloze`, in {seconds(seeds)} seconds: masked characters guessed right.

{table(["LSTM", "accuracy, %"], rows)}"""


SECTIONS = {
    section.__name__: section
    for section in (music, shrinking, text, waveform, speech, protein, tag, entities, forecast, cloze)
}


def page(runs):
    introduction = f"""# Results

Test figures of the [tasks](tasks.md), written by `python -m benchmarks.results`. Settings, epochs and models were
chosen on validation data. A figure with ± is the mean and standard deviation over seeds 0, 1 and 2; a command that
takes over two minutes ran with seed 0 alone. Seconds are for the whole command, compilation included, and hold for
this processor only: on two partly busy AMD Zen 3 cores, the best text preset took 22 minutes.

Measured on: {machine()}.
"""
    return "\n".join([introduction, *(section(runs) for section in SECTIONS.values())])
