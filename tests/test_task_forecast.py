"""`seqjax forecast`."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from seqjax.__main__ import main
from seqjax.data import read_series
from seqjax.tasks.forecast import Forecaster, Options, baselines, training
from seqjax.tasks.forecast.scores import baseline_scores
from seqjax.tasks.forecast.seasons import season_of
from seqjax.tasks.forecast.splits import prepare
from seqjax.train import load_model

TINY = {"embedding_size": 16, "hidden_size": 16, "dropout": 0.0}
WEEK = np.array([0, 1, 2, 3, 6, 9, -4.0])
DAYS = pd.date_range("2022-01-01", periods=607)
SHOPS = {"north": (0, 600, 1.0), "south": (150, 600, 1000.0), "closed": (0, 500, 0.01)}  # first, end, scale


def expected_sales(steps, scale):
    return scale * (20 + WEEK[steps % 7])


def sales():
    """Unsorted, with gaps and empty cells. The noise has a deviation of half the scale."""
    rng, shops = np.random.default_rng(0), []
    for shop, (first, end, scale) in SHOPS.items():
        steps = np.arange(first, end)
        sold = expected_sales(steps, scale) + rng.normal(0, scale / 2, len(steps))
        sold[rng.random(len(steps)) < 0.03] = np.nan
        is_kept = (rng.random(len(steps)) > 0.03) | (steps == end - 1)
        shops.append(pd.DataFrame({"shop": shop, "day": DAYS[steps], "sold": sold})[is_kept])
    return pd.concat(shops).sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forecast")
    sales().to_csv(folder / "sales.csv.gz", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(training, "SIZES", TINY)
        patch.setitem(training.PRESETS, "quick", [training.Effort(1, 10)] * 2)
        assert (
            main(["forecast", "--data", "sales.csv.gz", "--id", "shop", "--horizon", "7", "--out", "run"])
            == 0
        )
    return folder / "run"


def test_each_series_is_forecast_from_its_own_end_in_its_own_units(run):
    written = pd.read_csv(run / "forecast.csv", parse_dates=["day"])
    assert list(written) == ["shop", "day", "sold", "sold_lower", "sold_upper"] and len(written) == 21
    for shop, (_, end, scale) in SHOPS.items():
        rows = written[written.shop == shop]
        assert list(rows.day) == list(DAYS[end : end + 7])
        assert_allclose(rows.sold, expected_sales(np.arange(end, end + 7), scale), atol=0.6 * scale)
        assert_allclose(rows.sold_upper - rows.sold_lower, 1.28 * scale, rtol=0.4)  # 80% of the noise
    assert (run / "forecast.png").read_bytes().startswith(b"\x89PNG")
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["test"] < 0.8 * metrics["seasonal_naive"]["test"] and 0.72 < metrics["coverage"] < 0.88


def test_the_figures_are_those_of_a_loop_over_every_test_window(run):
    frame, model = sales(), load_model(run / "tested.npz", Forecaster)
    learnt, validated = (np.sort(frame.day)[round(share * len(frame)) - 1] for share in (0.7, 0.8))
    histories, futures = [], []
    for _, rows in frame.groupby("shop"):
        sold = rows.set_index("day").sold.sort_index().asfreq("D")
        values = ((sold - sold[:learnt].mean()) / sold[:learnt].std(ddof=0)).to_numpy()[:, None]
        for origin in range(len(sold[:validated]), len(sold) - 6):
            histories.append(values[:origin])
            futures.append(values[origin : origin + 7])
    errors = model.forecast(histories).forecast - np.array(futures)
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["windows"] == len(futures)
    assert_allclose([metrics["test"], metrics["mae"]], [np.nanmean(errors**2), np.nanmean(abs(errors))], 1e-4)


def test_a_saved_model_forecasts_again(run, tmp_path, capsys):
    sales().to_parquet(tmp_path / "sales.parquet")
    command = ["forecast", "--model", str(run), "--data", str(tmp_path / "sales.parquet"), "--horizon"]
    assert main([*command, "3", "--out", str(tmp_path / "again")]) == 0
    before, again = (pd.read_csv(folder / "forecast.csv") for folder in (run, tmp_path / "again"))
    pd.testing.assert_frame_equal(again, before.groupby("shop").head(3).reset_index(drop=True))
    assert main([*command, "8"]) == 1 and "up to the model's 7" in capsys.readouterr().err


def test_a_forecast_follows_its_history_in_level_and_scale(run):
    history = np.random.default_rng(0).normal(size=(40, 1))
    histories = [history, 1e9 + 3 * history, np.full((9, 1), 5.0), np.full((9, 1), np.nan)]
    for plain, moved, constant, unknown in load_model(run / "model.npz", Forecaster).forecast(histories):
        assert_allclose(moved - 1e9, 3 * plain, atol=1e-3)
        assert (constant == 5).all() and np.isnan(unknown).all()


def test_an_exported_model_gives_the_models_intervals(run, tmp_path):
    pytest.importorskip("jax2onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = load_model(run / "model.npz", Forecaster)
    model.to_onnx(tmp_path / "model.onnx")
    history = np.random.default_rng(1).normal(5, 2, (4, model.lookback)).astype(np.float32)
    history[0, :-3] = history[1, -2:] = history[2, ::3] = np.nan
    feed = {"history": history, "columns": np.zeros(4, np.int32)}
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["forecast", "lower", "upper"], feed)
    assert_allclose(exported, model.predict(**feed), atol=1e-3)


def prepared(frame, path, **options):
    frame.to_parquet(path / "table.parquet")
    return prepare(read_series(path / "table.parquet", id=options.get("id")), Options(**options))


@pytest.mark.parametrize(
    ("first_changed", "unchanged"), [(400, ["training"]), (480, ["training", "validation"])]
)
def test_no_later_row_of_any_series_reaches_a_window(tmp_path, first_changed, unchanged):
    frame, options = sales(), {"id": "shop", "horizon": 7, "split": (400, 80, 100)}
    changed = frame.assign(sold=frame.sold.where(frame.day < DAYS[first_changed], 1e6))
    before, after = prepared(frame, tmp_path, **options), prepared(changed, tmp_path, **options)
    for name in "training", "validation", "test":
        windows = [np.hstack(getattr(data, name).take(slice(None))[:2]) for data in (before, after)]
        assert np.array_equal(*windows, equal_nan=True) == (name in unchanged)


def test_the_baselines_are_exact_where_their_assumptions_hold(tmp_path):
    steps = np.arange(400)
    frame = pd.DataFrame({"t": steps, "y": WEEK[steps % 7] + steps / 100})
    data = prepared(frame, tmp_path, horizon=10, split=(300, 40, 50))
    assert (data.season, len(data.test)) == (7, 41)
    lateness = np.array([7] * 7 + [14] * 3) / 100 / frame.y[:300].std(ddof=0)
    naive = baseline_scores(baselines.seasonal_naive(7), data.test)
    assert_allclose([naive["mse"], naive["mae"]], [np.mean(lateness**2), lateness.mean()], 1e-3)
    linear = baseline_scores(baselines.autoregression(data.training, data.validation, 7), data.test)
    assert linear["mse"] < naive["mse"] / 20


def test_a_season_is_found_in_noise_and_not_in_a_random_walk():
    rng, steps = np.random.default_rng(0), np.arange(600)[:, None]
    noise = rng.normal(size=steps.shape)
    series = [noise + 2 * np.sin(steps * np.pi / 12) + steps / 50, noise, noise.cumsum(0), 0 * noise]
    assert_array_equal([season_of([each], 300) for each in series], [24, 1, 1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give --data FILE and --horizon"),
        ("--horizon 0", "--horizon must be at least 1"),
        ("--horizon 40", "needs 42 steps for training, got 30"),
        ("--horizon 2 --split 40 10 10", "the table's 50 rows, got 60"),
        ("--horizon 2 --target z", "--target must name a column, got 'z'"),
        ("--horizon 2 --season 30", "--season must fit twice"),
        ("--horizon 2 --target y y_lower", "two columns named 'y_lower'"),
    ],
)
def test_bad_input_leaves_nothing_behind(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"y": range(50), "y_lower": 1}).to_csv("a.csv", index=False)
    targets = "" if "--target" in options else "--target y"
    assert main(f"forecast --data a.csv --out run {options} {targets}".split()) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
