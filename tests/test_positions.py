"""Uneven positions, dates and times, and predictions."""

import copy
import dataclasses
import pickle
import warnings
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest

import fastslope as fs
from fastslope._control.events import event_state, saved_event
from tests import oracle
from tests.samples import HARD, hard

START = datetime(2024, 3, 30, 12)
SECONDS = np.array([0, 1, 3, 4, 9, 11, 12]) * 86_400
DATES = [START + timedelta(seconds=int(second)) for second in SECONDS]
TIMES = {
    "datetimes": DATES,
    "dates": [each.date() for each in DATES],
    "zones": [
        each.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=hour)))
        for hour, each in enumerate(DATES)
    ],
    "timedeltas": [each - START for each in DATES],
    "datetime64": np.array(DATES, "M8[ns]"),
    "days": np.array(DATES, "M8[D]"),
    "timedelta64": SECONDS.astype("m8[s]").astype("m8[ms]"),
    "pandas index": pd.DatetimeIndex(DATES, tz="UTC").tz_convert("Europe/Paris"),
    "pandas series": pd.Series(DATES).dt.tz_localize("UTC"),
    "timestamps": list(pd.DatetimeIndex(DATES)),
}


@pytest.mark.parametrize("kind", TIMES)
def test_times_give_slopes_per_second(device, rng, kind):
    y, x = 5 - 1e-5 * SECONDS + rng.normal(size=7), TIMES[kind]
    trend, exact = fs.fit(device.put(y), x=x), oracle.fit(y, x=SECONDS)
    oracle.assert_slope(device.get(trend.slope), exact)
    found = [device.get(each) for each in trend.predict(list(x)[4])]
    assert found == pytest.approx(oracle.prediction(y, int(SECONDS[4]), x=SECONDS), rel=1e-12)


def test_nanoseconds_survive():
    ticks = 1_700_000_000_123_456_789 + np.arange(100)
    by_date = fs.fit(2.0 * np.arange(100), x=ticks.astype("M8[ns]"))
    assert by_date.slope == pytest.approx(2e9, rel=1e-8)
    assert fs.fit(2.0 * np.arange(100), x=ticks).predict(int(ticks[-1]) + 1) == (200, 0)


def test_the_intercept_of_dates_is_in_1970():
    trend = fs.fit([1.0, 2.0, 3.0], x=np.array([10, 11, 12], "M8[s]"))
    assert (trend.intercept, trend.predict(20)[0]) == (-9, 11)


@pytest.mark.parametrize("name", ["noise", "offset", "gaps", "steep", "vast", "1e30 inside"])
@pytest.mark.parametrize("x", [None, 1e12 + np.arange(300) ** 1.5])
def test_predictions_are_accurate(device, name, x):
    y, at = hard(name, 300), np.array([-50, 140.5, 900]) + (0 if x is None else x[0])
    trend = fs.fit(device.put(y), x=x, quantile_discard=0.1)
    for position, value, error in zip(at, *map(device.get, trend.predict(at)), strict=True):
        exact, exact_error = oracle.prediction(y, position, 0.1, x)
        assert value == pytest.approx(exact, rel=1e-15, abs=1e-5 * exact_error)
        assert error == pytest.approx(exact_error, rel=1e-6)


def test_a_rolling_fit_predicts_from_the_start_of_each_window(device):
    y = hard("gaps", 100)
    value, error = map(device.get, fs.rolling_fit(device.put(y), 30).predict(30))
    assert (value[70], error[70]) == pytest.approx(oracle.prediction(y[41:71], 30))
    assert np.isnan(value[:29]).all()


def test_a_trend_is_a_frozen_record_that_pickles_whole(rng):
    trend = fs.fit(rng.normal(size=7), x=DATES, correlated=True)
    for twin in (copy.deepcopy(trend), pickle.loads(pickle.dumps(trend))):
        assert (twin, twin.predict(START)) == (trend, trend.predict(START))
    assert b"_stats" not in pickle.dumps(trend)
    assert fs.Trend(**dataclasses.asdict(trend)) == trend
    with pytest.raises(dataclasses.FrozenInstanceError):
        trend.slope = 0


def test_a_trend_made_from_eight_fields_knows_its_line_but_not_the_error():
    value, error = fs.Trend(5, 0, 2.0, 1.0, 1.0, 0.3, 0.0, 1.0).predict(3)
    assert (value, np.isnan(error)) == (7, True)


@pytest.mark.parametrize(
    "x",
    [
        [0, 1, None],
        [0, 1, np.inf],
        [*DATES[:2], None],
        [None, *DATES[:2]],
        [*DATES[:2], pd.NaT],
        [*DATES[:2], 3],
        [*DATES[:2], timedelta(1)],
        np.array([1, 2, "NaT"], "M8[s]"),
        pd.array([1, 2, None], "Int64"),
        ["a", "b", "c"],
    ],
)
def test_bad_positions(x):
    with pytest.raises((TypeError, ValueError), match=r"\bx must"):
        fs.fit([1.0, 2.0, 3.0], x=x)


def test_a_prediction_needs_the_kind_of_x_that_was_fitted():
    with pytest.raises(TypeError, match=r"^x must be numbers"):
        fs.fit([1.0, 2.0, 3.0]).predict(START)
    with pytest.raises(TypeError, match=r"^x must be dates"):
        fs.fit([1.0, 2.0, 3.0], x=DATES[:3]).predict(timedelta(1))


def test_a_saved_event_still_predicts(rng):
    (event,) = fs.PlateauScheduler(1.0, patience=9).extend(np.arange(9) + rng.normal(size=9))
    assert saved_event(event_state(event)).trend.predict(3) == event.trend.predict(3)
    assert saved_event(dataclasses.asdict(event)) == event


def spaced(kind, size):
    gaps = np.random.default_rng(1).exponential(size=size)
    return {
        "timestamps": 1.7e9 + np.cumsum(gaps),
        "bursts": np.cumsum(np.round(gaps) * 1e6 ** (gaps > 3)),
        "shuffled": np.round(100 * gaps),
    }[kind]


@pytest.mark.parametrize(("window", "discard"), [(3, 0), (25, 0), (25, 0.1), (530, 0), (530, 0.1)])
@pytest.mark.parametrize("kind", ["timestamps", "bursts", "shuffled"])
@pytest.mark.parametrize("name", ["offset", "1e17 leaves", "gaps", "steep"])
def test_rolling_and_running_fits_are_accurate(device, name, kind, window, discard):
    x = spaced(kind, window + 300)
    y = HARD[name](x - x[0], hard("noise", len(x))) if name == "steep" else hard(name, len(x))
    trends = fs.rolling_fit(device.put(y), window, device.put(x), quantile_discard=discard)
    running, start = fs.RunningTrend(window, quantile_discard=discard, device=device), 0
    for end in range(window, len(x), 99 if window > 100 else 37):
        running.extend(device.put(y[start : end - 1]), device.put(x[start : end - 1]))
        running.push(y[end - 1], x[end - 1])
        start, exact = end, oracle.fit(y[end - window : end], discard, x[end - window : end])
        oracle.assert_trend(oracle.on_host(trends, device, end - 1), exact, reach=x.max())
        oracle.assert_trend(oracle.on_host(running.trend(), device), exact, reach=x.max())


def test_each_series_may_have_positions_of_its_own(device, rng):
    y, x = rng.normal(size=(2, 40, 3))
    trends = fs.rolling_fit(device.put(y), 9, device.put(x), axis=0)
    for column in range(3):
        exact = oracle.fit(y[-9:, column], x=x[-9:, column])
        oracle.assert_trend(oracle.on_host(trends, device, (-1, column)), exact)


STREAMS = [{}, {"window": 50}, {"quantile_discard": 0.1}]


@pytest.mark.parametrize("options", STREAMS)
@pytest.mark.parametrize("kind", TIMES)
def test_streams_take_times(device, rng, kind, options):
    y, x = rng.normal(size=7), TIMES[kind]
    running = fs.RunningTrend(**options, device=device)
    running.push(y[0], next(iter(x)))
    running.extend(device.put(y[1:4]), x[1:4])
    running = pickle.loads(pickle.dumps(running))
    for value, time in zip(y[4:], x[4:], strict=True):
        running.push(value, time)
    exact = oracle.prediction(y, int(SECONDS[2]), running.quantile_discard, SECONDS)
    assert list(map(device.get, running.trend().predict(list(x)[2]))) == pytest.approx(exact)


@pytest.mark.parametrize("options", STREAMS)
def test_a_stream_with_positions_resumes_bit_for_bit(device, options):
    y, x = hard("gaps", 700), spaced("timestamps", 700)
    straight = fs.RunningTrend(**options, device=device)
    resumed = copy.copy(straight)
    for part in np.arange(700).reshape(-1, 35):
        resumed = copy.copy(resumed)
        for running in (straight, resumed):
            running.extend(device.put(y[part]), x[part])
        assert oracle.on_host(resumed.trend(), device) == oracle.on_host(straight.trend(), device)
    last = slice(-options.get("window", 700), None)
    exact = oracle.fit(y[last], straight.quantile_discard, x[last])
    oracle.assert_trend(oracle.on_host(straight.trend(), device), exact)


@pytest.mark.parametrize("split", [0, 3, 7])
def test_pieces_with_dates_merge(device, rng, split):
    y, (earlier, later) = rng.normal(size=7), (fs.RunningTrend(device=device) for _ in "ab")
    earlier.extend(device.put(y[:split]), TIMES["datetime64"][:split])
    later.extend(device.put(y[split:]), TIMES["datetime64"][split:])
    found = map(device.get, earlier.merge(later).trend().predict(START))
    assert list(found) == pytest.approx(oracle.prediction(y, 0, x=SECONDS))


@pytest.mark.parametrize("options", STREAMS)
@pytest.mark.parametrize(
    ("first", "then"),
    [(None, 1), (1, None), (1, START), (START, 2.0), (START, timedelta(1)), (START, pd.NaT),
     (1, np.nan), (1, -np.inf), (1, "2"), (1, [1, 2]), (None, np.nan)],
)  # fmt: skip
def test_a_bad_position_changes_no_stream(device, options, first, then):
    running = fs.RunningTrend(**options, device=device)
    running.push(1.0, first)
    state = running.state_dict()
    with pytest.raises((TypeError, ValueError), match=r"^x must"):
        running.push(2.0, then)
    with pytest.raises((TypeError, ValueError), match=r"^x must"):
        running.extend(device.put([2.0]), None if then is None else [then])
    np.testing.assert_equal(running.state_dict(), state)
    running.reset()
    running.extend(device.put([1.0, 3.0]), [0, 4] if first is None else None)
    assert device.get(running.slope) == (0.5 if first is None else 2)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("x", [7.5, 1e90, np.array([7.5, 1e90])])
def test_the_error_of_a_prediction_neither_overflows_nor_underflows(rng, scale, x):
    trend = fs.fit(scale * rng.normal(size=10))
    expected = np.hypot(trend.sigma / 10**0.5, trend.stderr * (x - 4.5))
    np.testing.assert_allclose(trend.predict(x)[1], expected, 1e-14)


def test_huge_positions_are_refused_without_a_warning():
    with warnings.catch_warnings(action="error"), pytest.raises(ValueError, match="x must be"):
        fs.fit([1.0, 2.0, 3.0], x=[0.0, 1.0, 1e200])
