"""The hourly series of the M4 competition, which are published one a row."""

import pandas as pd

from seqjax.data import dataset_files


def read_long(part):
    wide = pd.read_csv(dataset_files("m4-hourly")[part], index_col=0)
    wide = wide.set_axis(range(1, wide.shape[1] + 1), axis=1).rename_axis(index="id", columns="t")
    return wide.stack().dropna().rename("y").reset_index()


def write_long_table(path):
    read_long("train").to_csv(path, index=False)


def scores(path):
    """The sMAPE of a forecast.csv, and the share of the test values within its intervals."""
    forecast, test = pd.read_csv(path), read_long("test")
    assert forecast.id.equals(test.id)
    errors = 200 * abs(forecast.y - test.y) / (abs(forecast.y) + abs(test.y))
    return {"smape": errors.mean(), "coverage": test.y.between(forecast.y_lower, forecast.y_upper).mean()}
