"""`read_series`."""

import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from seqjax.data import LeftOutWarning, read_series

pytestmark = pytest.mark.filterwarnings("error")
NAN = np.nan


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "table.csv").write_text(text, encoding="utf-8", newline="")
        return read_series(tmp_path / "table.csv", **options)

    return read


def at(times):
    return "when,y\n" + "".join(f"{time},{index}\n" for index, time in enumerate(times))


def test_unsorted_rows_with_gaps_become_series_of_their_own_lengths(read):
    text = "shop,t,a,b\n007,4,4,n/a\nNA,9,9,90\n007,1,1,\nNA,8,inf,80\n007,2,2,#DIV/0!\n"
    table = read(text, id="Shop")
    assert (table.id, table.time, table.targets) == ("shop", "t", ("a", "b"))
    first, second = table.series
    assert (first.name, second.name) == ("007", "NA")
    assert_array_equal(first.times, [1, 2, 3, 4])
    assert_array_equal(first.has_row, [True, True, False, True])
    assert_array_equal(first.values, [[1, NAN], [2, NAN], [NAN, NAN], [4, NAN]])
    assert_array_equal(second.values, [[NAN, 80], [9, 90]])


@pytest.mark.parametrize(
    "text",
    [
        'day,y\n2024-01-13,"1,234.5"\n2024-01-14,-2e0\n',
        "\ufeffsep=;\r\nday ; y;\r\n13.01.2024; 1.234,5;\r\n\r\n14.01.2024;\N{MINUS SIGN}2;\r\n;;\r\n",
        "# Exported today\ny\tday\n1\N{NO-BREAK SPACE}234,5\t1/13/24\n-2\t1/14/24",
        ",day,y\n0,13 Jan 2024,1234.5\n1,14 Jan 2024,-2\n",
        '"date"|"y"\n"20240113"|"1234.50"\n"20240114"|"-2"\n',
    ],
    ids=["commas", "semicolons", "tabs", "an index", "bars"],
)
def test_tables_are_read_as_spreadsheets_save_them(read, text):
    (series,) = read(text).series
    assert_array_equal(series.times, np.array(["2024-01-13", "2024-01-14"], "datetime64[D]"))
    assert_array_equal(series.values, [[1234.5], [-2]])


WORKING_DAYS = [day for day in pd.bdate_range("2024-01-01", "2024-01-26") if day.day != 10]
MONTHS_FIRST = [f"{month}/1/{year}" for year in (2022, 2023) for month in range(1, 13)]


@pytest.mark.parametrize(
    ("times", "step", "season", "gaps", "following"),
    [
        (["2024-01-01 22:00", "2024-01-01T23:00:00", "2024-01-02 01:00"], "1 hour", 24, 1, "2024-01-02T02"),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"], "1 hour", 24, 0, "2024-03-31T02"),
        (["2024-03-31T00:00+01:00", "2024-04-01T00:00+02:00"], "1 day", 7, 0, "2024-04-02"),
        (WORKING_DAYS, "1 day of Mon Tue Wed Thu Fri", 5, 1, "2024-01-29"),
        (pd.date_range("2024-01-03", periods=9, freq="28D"), "4 weeks", 13, 0, "2024-09-11"),
        (["2023-11-30", "2023-12-31", "2024-02-29"], "1 month", 12, 1, "2024-03-31"),
        (MONTHS_FIRST, "1 month", 12, 0, "2024-01-01"),
        (["Nov-23", "Dec-23", "Jan-24"], "1 month", 12, 0, "2024-02-01"),
        (["2023-Q3", "2023-Q4", "2024-Q1"], "3 months", 4, 0, "2024-04-01"),
        (["2021-07-01", "2022-07-01", "2023-07-01"], "1 year", None, 0, "2024-07-01"),
        ([10, 15, 25, 30], "5", None, 1, 35),
        ([0.25, 0.5, 1.0], "0.25", None, 1, 1.25),
    ],
)
def test_the_clock_goes_on_as_the_times_do(read, times, step, season, gaps, following):
    table = read(at(times), time="when")
    (series,), clock = table.series, table.clock
    assert (str(clock), clock.season, np.isnan(series.values).sum()) == (step, season, gaps)
    assert_array_equal(series.values[series.has_row, 0], range(len(times)))
    assert clock.times(series.times[-1], np.array([1]))[0] == np.array(following, series.times.dtype)


def test_irregular_rows_go_to_the_nearest_step(read):
    with pytest.warns(LeftOutWarning) as caught:
        (series,) = read(at([0, 100, 113, 310, 400, 570]), time="when").series
    assert "moved 5 of 6" in str(caught[0].message) and "averaged 1 of 6" in str(caught[1].message)
    assert_array_equal(series.times, range(-30, 571, 100))
    assert_array_equal(series.values[:, 0], [0, 1.5, NAN, 3, 4, NAN, 5])


def test_without_a_time_the_rows_are_in_order_and_text_is_named(read):
    with pytest.warns(LeftOutWarning, match="'note' \\('a'\\)"):
        table = read("y,note\n3,a\n1,b\n2,c\n")
    assert table.time is None and table.series[0].values.tolist() == [[3], [1], [2]]


def test_likely_slips_are_named(read):
    with pytest.warns(LeftOutWarning, match="'north' and 'North.' look alike"):
        assert len(read("id,t,y\nnorth,1,5\nNorth.,2,6\nnorth,3,7\n", id="id").series) == 2
    with pytest.warns(LeftOutWarning, match="'Date' is read as numbers"):
        read("Date,y\n45292,5\n45293,6\n")


def test_options_settle_what_a_file_leaves_open(read):
    table = read("day;y\n01/02/2024;1.234\n02/02/2024;987\n", date_format="%d/%m/%Y", decimal=",")
    assert str(table.clock) == "1 day" and table.series[0].values.tolist() == [[1234], [987]]


def test_parquet_keeps_its_index_types_and_zones(tmp_path):
    times = pd.date_range("2024-03-31", periods=4, freq="h", tz="Europe/Paris", name="at")
    frame = pd.DataFrame({"id": pd.Categorical([7] * 4), "y": pd.array([1, None, 3, 4], "Int64")}, times)
    (tmp_path / "a.parquet.gz").write_bytes(gzip.compress(frame.to_parquet()))
    table = read_series(tmp_path / "a.parquet.gz", id="id")
    (series,) = table.series
    assert (table.time, table.is_utc, series.name) == ("at", True, "7")
    assert series.times[0] == np.datetime64("2024-03-30T23")
    assert_array_equal(series.values[:, 0], [1, NAN, 3, 4])
    (tmp_path / "cut.parquet").write_bytes(frame.to_parquet()[:-9])
    with pytest.raises(ValueError, match="expected a whole Parquet file"):
        read_series(tmp_path / "cut.parquet")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "got an empty file"),
        ("t,y\n", "needs rows below its header"),
        ("Sales\n\nt,y\n1,2\n", "line 3.*remove any title"),
        ("Sales,,\nt,y,z\n1,2,3\n", "line 1: expected a header"),
        ("2024-01-01,5\n2024-01-02,6\n", "line 1: expected a header"),
        ("t,y,y\n1,2,3\n", "got 'y' twice"),
        ("t,y\n1,2\n\n2,3\n3,about 4\n", "line 5: 'y' must hold plain numbers, got 'about 4'"),
        ("t,y\n1,$2\n2,$3\n", "without units, got 'y' \\('\\$2'\\)"),
        ("t;y\n1;1.234\n2;987\n", "line 2: the mark in '1.234'.*--decimal"),
        (at(["01/02/2024", "02/02/2024"]), "--date-format '%m/%d/%Y' or --date-format '%d/%m/%Y'"),
        (at(["2024-01-01", "2024-01-02", "Total"]), "line 4: 'when' must hold dates in one form"),
        (at(["2024-01-01", "2024-01-02", "2204-01-03"]), "line 4: .* nearly all gaps"),
        ("t,y\n1,2\n2,3\n1,4\n2,5\n", "line 4: .* that of 2. Give --id"),
    ],
)
def test_a_bad_table_gets_its_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)
