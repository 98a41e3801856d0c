"""`seqjax forecast`: learn from a table of time series, or forecast one with a saved model."""

import hashlib
from typing import Any

import numpy as np
from flax import nnx

from seqjax.data import Table, read_series, replacing
from seqjax.tasks.curves import Measures
from seqjax.tasks.driver import Task
from seqjax.tasks.forecast import baselines, outputs
from seqjax.tasks.forecast.model import Forecaster, Interval
from seqjax.tasks.forecast.options import Options
from seqjax.tasks.forecast.scores import Scores, baseline_scores, calibrate, model_scores
from seqjax.tasks.forecast.splits import Data, prepare
from seqjax.tasks.forecast.training import learn, learn_on, settings_for
from seqjax.tasks.forecast.windows import Windows
from seqjax.tasks.options import saved_model
from seqjax.tasks.runs import Run
from seqjax.tasks.terminal import note, show
from seqjax.train import load_model, save_model

FORECAST, PICTURE = "forecast.csv", "forecast.png"
FEWEST_KNOWN = 4  # values in a window, for its intervals to mean anything


class Forecast(Task[Options, Data, Forecaster]):
    name, model_class, outputs = "forecast", Forecaster, (FORECAST, PICTURE)

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.table = read_table(options) if options.data else None
        self.needs_folder = self.table is not None

    def read(self) -> Data:
        assert self.table
        data = prepare(self.table, self.options)
        lookback = data.training.sizes.lookback
        note(f"The season is {data.season}. The model reads {lookback} steps, in segments of {data.segment}.")
        return data

    def fingerprint(self, data: Data) -> object:
        digest = hashlib.sha256(b"".join(series.values.tobytes() for series in data.table.series))
        return [digest.hexdigest(), data.ends.tolist(), data.table.targets, data.season, self.options.horizon]

    def train(self, data: Data, folder: Run) -> Forecaster:
        options, settings = self.options, settings_for(data, self.options)
        model = Forecaster(**settings, rngs=nnx.Rngs(options.seed))
        history = learn(model, settings, data, options, folder)
        calibrate(model, data.validation)
        save_model(folder.path / "tested.npz", model, settings)
        folder.record(**compare(model, data), season=data.season, history=history)
        folder.keep("tested")
        if options.split is None:
            calibrate(model, data.held_out())
            learn_on(model, settings, data, history["best_epoch"], options, folder)
        show(f"model     {folder.path / 'model.npz'}")
        return model

    def measures(self, model: Forecaster) -> Measures:
        return Measures("absolute and pinball loss, in interval widths", "MAE, standardised")

    def use(self, model: Forecaster, folder: Run) -> None:
        if self.table is None:
            return
        interval = forecast_table(model, self.table, self.options.horizon or model.horizon)
        with replacing(folder.path / FORECAST) as file:
            outputs.write_forecast(self.table, interval, file)
        with replacing(folder.path / PICTURE) as file:
            outputs.draw_forecast(self.table, interval, model.coverage, file)
        show(f"forecast  {folder.path / FORECAST}", f"picture   {folder.path / PICTURE}")


def read_table(options: Options) -> Table:
    """With `--model`, the columns are by default those that it learnt from."""
    assert options.data
    model = load_model(saved_model(options.model), Forecaster) if options.model else None
    table = read_series(
        options.data,
        time=options.time or (model.time if model else None),
        targets=options.target or (model.targets if model else ()),
        id=options.id or (model.id if model else None),
        date_format=options.date_format,
        decimal=options.decimal,
    )
    outputs.header(table)  # it refuses names that clash
    if model:
        _check_fit(model, table, options.horizon)
    note(describe(table))
    return table


def _check_fit(model: Forecaster, table: Table, horizon: int | None) -> None:
    if horizon and horizon > model.horizon:
        raise ValueError(f"--horizon may be up to the model's {model.horizon}, got {horizon}. Train another.")
    if len(table.targets) != len(model.targets):
        raise ValueError(
            f"--target needs a column for each of the model's {model.targets}, got {table.targets}."
        )
    if table.targets != model.targets and set(table.targets) == set(model.targets):
        raise ValueError(f"--target must be in the model's order, {model.targets}, got {table.targets}.")
    if str(table.clock) != model.step:
        note(f"Warning: the model learnt from steps of {model.step}, got steps of {table.clock}.")


def describe(table: Table) -> str:
    """What was read, so that a wrong guess shows."""
    values = np.concatenate([series.values for series in table.series])
    time = "the order of the rows" if table.time is None else repr(table.time)
    times = np.array(
        [min(each.times[0] for each in table.series), max(each.times[-1] for each in table.series)]
    )
    first, last = outputs.spelt(times, table.is_utc)
    return (
        f"Read {len(table.series):,} series of {', '.join(table.targets):.200}. "
        f"Time is {time}, from {first} to {last} in steps of {table.clock}. "
        f"{np.isnan(values).sum():,} of {values.size:,} values are missing."
    )


def compare(model: Forecaster, data: Data) -> dict[str, Any]:
    """Score the model and the baselines, print the scores, and give them for `metrics.json`."""
    predictors = {
        "seasonal_naive": baselines.seasonal_naive(data.season),
        "linear_autoregression": baselines.autoregression(data.training, data.validation, data.season),
    }

    def scores(windows: Windows) -> dict[str, Scores]:
        others = {name: baseline_scores(predict, windows) for name, predict in predictors.items()}
        return {"model": model_scores(model, windows), **others}

    validation, test = scores(data.validation), scores(data.test) if data.test else {}
    title, shown = ("test", test) if test else ("validation", validation)
    count = len(data.test or data.validation)
    show(f"{f'{count:,} {title} windows':26}{'MSE':>8}{'MAE':>8}  in the {model.coverage}% intervals")
    for name, each in shown.items():
        coverage = f"  {each['coverage']:.1%}" if "coverage" in each else ""
        show(f"{name.replace('_', ' '):26}{each['mse']:8.3f}{each['mae']:8.3f}{coverage}")
    if (best := min(validation, key=lambda name: validation[name]["mae"])) != "model":
        note(f"Warning: in validation, the {best.replace('_', ' ')} had a lower MAE than the model.")

    def figures(name: str) -> dict[str, float | None]:
        tested = test.get(name, dict.fromkeys(validation[name]))
        return {"test": tested.pop("mse"), **tested, "validation": validation[name]["mse"]}

    return {**figures("model"), "windows": len(data.test), **{name: figures(name) for name in predictors}}


def forecast_table(model: Forecaster, table: Table, horizon: int) -> Interval:
    """`[series, horizon, targets]`. A target that is never negative in the table is not forecast to be."""
    histories = [series.values for series in table.series]
    counts = np.array([np.sum(~np.isnan(values[-model.lookback :]), 0) for values in histories])
    for is_short, result in (
        (counts == 0, "no forecast"),
        ((counts > 0) & (counts < FEWEST_KNOWN), "a poor forecast"),
    ):
        if is_short.any():
            row, column = np.argwhere(is_short)[0]
            first = " of ".join(filter(None, [table.targets[column], table.series[row].name]))
            note(f"Warning: {result}, for want of recent values: {first} ({is_short.sum():,} in all).")
    floor = np.where(np.any(np.concatenate(histories) < 0, 0), -np.inf, 0)
    return Interval(*(np.maximum(part[:, :horizon], floor) for part in model.forecast(histories)))
