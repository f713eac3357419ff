"""How stresses get their roles and reach one daily calendar."""

import numpy as np
import pandas as pd
import pytest

from torch_dfo.studies.aquifer.options import InputFiles
from torch_dfo.studies.aquifer.reading.columns import read_columns
from torch_dfo.studies.aquifer.simulation import alignment, features, roles
from torch_dfo.studies.settings import StudyError

DAYS = pd.date_range("2001-01-01", "2001-12-31")


def make_series(values, start="2001-01-01", freq="D", **options):
    return pd.Series(values, pd.date_range(start, periods=len(values), freq=freq, **options), float)


def align(series, is_total=False, is_pumping=False, utc_offset=None):
    daily, notes = alignment.align_stresses(
        {"x": series}, ["x"] * is_total, ["x"] * is_pumping, utc_offset
    )
    return daily["x"], notes[-1]


@pytest.fixture
def read(tmp_path):
    def read_stress(content):
        (tmp_path / "x.csv").write_text(content)
        files = InputFiles(inputs=[tmp_path / "x.csv"])
        (series,) = read_columns(files, keep_times=True).inputs.values()
        return series

    return read_stress


@pytest.mark.parametrize(
    ("is_total", "expected", "verb"),
    [(True, [276, 852], "summed"), (False, [11.5, 35.5], "averaged")],
)
def test_hourly_values_become_daily(is_total, expected, verb):
    daily, note = align(make_series(range(48), freq="h"), is_total)
    assert daily.tolist() == expected
    assert f"24 values a day, {verb}" in note


@pytest.mark.parametrize(
    "dates",
    ["2001-01-01 2001-02-01", "2001-01-31 2001-02-28", "2001-01 2001-02", "Jan-2001 Feb-2001"],
)
def test_a_monthly_value_covers_its_calendar_month(read, dates):
    series = read("month,x\n{},62\n{},84\n".format(*dates.split()))
    assert align(series, is_total=True)[0].to_dict() == dict(
        zip(DAYS, [2] * 31 + [3] * 28, strict=False)
    )
    assert align(series)[0].tolist() == [62] * 31 + [84] * 28


def test_columns_of_year_and_month_are_monthly_dates(read):
    assert read("Year,Month,x\n2001,1,5\n2001,2,6\n").to_dict() == {DAYS[0]: 5, DAYS[31]: 6}


def test_the_spacing_may_change_within_a_series():
    series = pd.concat([make_series([31, 56, 93], freq="MS"), make_series([4] * 9, "2001-04-01")])
    assert align(series, is_total=True)[0].tolist() == [1] * 31 + [2] * 28 + [3] * 31 + [4] * 9


def test_a_daily_value_after_a_gap_of_a_month_is_no_monthly_total():
    series = make_series([2] * 150).drop(DAYS[59:89])
    assert align(series, is_total=True)[0].tolist() == [2] * 150


def test_a_weekly_total_covers_the_days_up_to_it():
    daily, _ = align(make_series([7, 14, 21], "2001-01-07", "7D"), is_total=True)
    assert daily.to_dict() == dict(zip(DAYS, np.repeat([1, 2, 3], 7), strict=False))


@pytest.mark.parametrize(
    "time", ["T09:00", "T00:00:00+02:00", " 23:30-06:00", " 24:00", " 8:00 PM", "T08:00Z"]
)
def test_a_daily_value_keeps_the_date_as_written(read, time):
    series = read("time,x\n" + "".join(f"{day:%F}{time},{day.day}\n" for day in DAYS[:3]))
    assert align(series, utc_offset=10)[0].to_dict() == {day: day.day for day in DAYS[:3]}


def test_hourly_values_are_converted_to_the_reference_offset(read):
    local = make_series(np.repeat([1, 2, 3], 24), freq="h", tz="Etc/GMT-10")
    series = read(local.tz_convert("UTC").to_csv(header=["x"]))
    daily, note = align(series, is_total=True, utc_offset=alignment.find_utc_offset([local]))
    assert daily.to_dict() == dict(zip(DAYS, [24, 48, 72], strict=False))
    assert "from UTC to UTC+10:00" in note


def test_a_change_of_daylight_saving_time_loses_no_rain(read):
    hourly = make_series(np.arange(73), "2001-10-27", "h", tz="Europe/Amsterdam")
    expected = hourly.groupby(hourly.index.date).sum().tolist()
    assert align(hourly, is_total=True)[0].tolist() == expected
    for written in (hourly, hourly.tz_localize(None)):
        series = alignment.validate_series(read(written.to_csv(header=["x"])), "x")
        assert align(series, is_total=True)[0].tolist() == expected


def test_knmi_hours_run_from_1_to_24(read):
    rows = [f"260,2001010{day},{hour},{day}" for day in (1, 2) for hour in range(1, 25)]
    assert align(read("\n".join(["# STN,YYYYMMDD,HH,RH", *rows])), True)[0].tolist() == [24, 48]


def test_gaps_are_filled_by_the_kind_of_stress_and_reported():
    series = make_series(range(62)).drop(DAYS[[3, *range(40, 50)]])
    january, february = series["2001-01"].mean(), series["2001-02"].mean()
    state, note = align(series)
    assert state.iloc[[3, 45]].tolist() == [3, february]
    assert "interpolated: 1; missing days set to the calendar month's mean: 10" in note
    assert align(series, is_total=True)[0].iloc[[3, 45]].tolist() == [january, february]
    assert align(series, is_pumping=True)[0].tolist() == list(range(62))
    with pytest.raises(StudyError, match="no value on 41 of 62 days"):
        align(series.drop(DAYS[5:35]))


def test_stresses_that_share_no_day_are_named():
    stresses = {"rain": make_series([1, 2]), "pump": make_series([1, 2], "2005-01-01")}
    with pytest.raises(StudyError, match="'rain' ends on 2001-01-02, and 'pump' starts on 2005"):
        alignment.align_stresses(stresses, (), (), None)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["tx", "tg", "rr", "pp", "et"], ("rr", "et", "tg", ())),
        (["PRCP (in)", "TMAX (F)", "Stage_m"], ("PRCP (in)", None, "TMAX (F)", ())),
        (["pumping_m3", "rain:value", "EV24"], ("rain:value", "EV24", None, ("pumping_m3",))),
    ],
)
def test_roles_follow_the_names(labels, expected):
    found = roles.assign_roles(dict.fromkeys(labels, make_series([0, 1])), {}, (), (), ())
    assert (found.precipitation, found.evaporation, found.temperature, found.pumping) == expected


def test_humidity_is_no_rain_and_units_tell_totals_from_rates():
    stresses = dict.fromkeys(
        ["evap (mm/d)", "pump A (m3)", "pump B (m3/d)", "x"], make_series([0, 1])
    )
    found = roles.assign_roles(stresses | {"RH": make_series([60, 90])}, {}, (), ["X"], ())
    assert (found.precipitation, found.totals) == (None, ("pump A (m3)", "x"))


@pytest.mark.parametrize(("factor", "offset"), [(1, 0), (1.8, 32), (1, 273.15), (10, 0)])
@pytest.mark.parametrize(("mean", "amplitude"), [(0, 17), (10, 9), (27, 4)])
def test_the_unit_of_temperature_is_inferred(factor, offset, mean, amplitude):
    celsius = make_series(mean + amplitude * np.sin(np.arange(365) / 58))
    _, found_offset, found_factor = roles.infer_celsius_conversion(
        "t", (factor * celsius.round(1) + offset).round(2)
    )
    assert (found_offset, found_factor) == pytest.approx((offset, 1 / factor))


def test_snow_is_stored_until_it_melts():
    precipitation, celsius = make_series([1, 4, 3, 0, 0, 1]), make_series([5, -5, -5, 2, 2, 2])
    melt = features.compute_snowmelt(precipitation, celsius, threshold=0, melt_factor=1.5)
    assert melt.tolist() == [1, 0, 0, 3, 3, 2]
