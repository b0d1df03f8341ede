import copy
import dataclasses
import itertools
import pickle
import threading
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastslope as fs
from tests import oracle
from tests.interrupts import interrupted_at
from tests.samples import HARD, hard, hostile


def trend_of(running, device, index=()):
    return oracle.on_host(running.trend(), device, index)


@pytest.mark.parametrize("discard", [0, 0.1])
@pytest.mark.parametrize("window", [None, 7, 330, 530])
@pytest.mark.parametrize("name", HARD)
def test_is_accurate_at_every_step(device, name, window, discard):
    y = hard(name, 900)
    running = fs.RunningTrend(window, quantile_discard=discard, device=device)
    checked = {1, 2, 3, 256, 257, 900, 300 + (window or 1), 301 + (window or 0), *range(880, 884)}
    for end, value in enumerate(y, 1):
        running.push(value)
        if end in checked:
            exact = oracle.fit(y[:end][-(window or end) :], discard)
            oracle.assert_trend(trend_of(running, device), exact)
        elif device.kind == "cpu":
            running.trend()  # so that the indexes are repaired rather than rebuilt


operations = st.lists(
    st.one_of(
        hostile, st.lists(hostile, max_size=70), st.sampled_from(["reset", "load", "pickle"])
    ),
    max_size=25,
)


def replay(make, operations, device):
    """Yields the object and the values that it has seen, after each operation."""
    running, seen = make(), []
    for operation in operations:
        if operation == "reset":
            running.reset()
            seen = []
        elif operation == "load":
            state, running = running.state_dict(), make()
            running.load_state_dict(state)
        elif operation == "pickle":
            running = pickle.loads(pickle.dumps(running))
        elif isinstance(operation, list):
            running.extend(device.put(operation, float))
            seen += operation
        else:
            running.push(operation)
            seen.append(operation)
        yield running, seen[-(running.window or len(seen)) :]


@given(operations, st.sampled_from([None, 3, 8, 70]), st.sampled_from([0, 0.1, 0.6]))
def test_trend_under_mixed_operations(device, operations, window, discard):
    def make():
        return fs.RunningTrend(window, quantile_discard=discard, device=device)

    for running, seen in replay(make, operations, device):
        oracle.assert_trend(trend_of(running, device), oracle.fit(seen, discard))


@given(operations, st.sampled_from([None, 1, 2, 8, 70]), st.floats(0, 1))
def test_quantile_under_mixed_operations(device, operations, window, q):
    def make():
        return fs.RunningQuantile(q, window, device=device)

    for running, seen in replay(make, operations, device):
        np.testing.assert_equal(device.get(running.value), oracle.quantile(seen, q))


def test_every_tiny_stream():
    for y in itertools.product([0.0, 1.0, 2.0, np.nan], repeat=6):
        running = fs.RunningQuantile(0.5, 4)
        for end, value in enumerate(y, 1):
            running.push(value)
            np.testing.assert_equal(running.value, oracle.quantile(y[:end][-4:], 0.5))


def test_large_values_and_a_reset_leave_no_trace(device):
    running = fs.RunningTrend(3, device=device)
    running.extend(device.put([1e17, 1, 2, 3]))
    assert trend_of(running, device).slope == 1
    running.reset()
    assert trend_of(running, device) == oracle.fit([])
    running = fs.RunningTrend(4, device=device)
    running.extend(device.put([3, 1e-8, 0, 0, 0, 0]))
    assert trend_of(running, device) == fs.Trend(4, 0, 0, 0, 0, 0, 0.5, 0.5)


def test_after_1e8_values_in_flat_memory(rng):
    block, repeats = 1e9 + rng.normal(size=10_000), 10_000
    whole, recent = fs.RunningTrend(), fs.RunningTrend(500, quantile_discard=0.1)
    hundred = np.tile(block, 100)
    for repeat in range(repeats // 100):
        for running in (whole, recent):
            running.extend(hundred)
            running.trend()
        if repeat == 0:
            tracemalloc.start()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 100_000

    n = len(block) * repeats
    _, _, _, sy, sxy, syy = map(sum, zip(*map(oracle.terms, range(len(block)), block), strict=True))
    sxy = sxy * repeats + sy * len(block) * Fraction(repeats * (repeats - 1), 2)
    sx, sxx = n * (n - 1) // 2, (n - 1) * n * (2 * n - 1) // 6
    exact = oracle.from_sums(n, sx, sxx, sy * repeats, sxy, syy * repeats)
    oracle.assert_trend(whole.trend(), exact)
    oracle.assert_trend(recent.trend(), oracle.fit(block[-500:], 0.1))


@pytest.mark.parametrize("options", [{}, {"window": 40}, {"window": 40, "quantile_discard": 0.2}])
@pytest.mark.parametrize("series", [1, 5])
def test_many_series(device, rng, options, series):
    ys = rng.normal(size=(100, series)).astype(np.float32)
    ys[::7, 0] = np.nan
    running = fs.RunningTrend(**options, series=series, device=device)
    medians = fs.RunningQuantile(0.5, running.window, series=series, device=device)
    for each in (running, medians):
        each.extend(device.put(ys[:60]))
        for row in ys[60:]:
            each.push(device.put(row))
    for column in range(series):
        y = ys[-options.get("window", 100) :, column]
        exact = oracle.fit(y, running.quantile_discard)
        oracle.assert_trend(trend_of(running, device, column), exact)
        assert device.get(medians.value)[column] == oracle.quantile(y, 0.5)


@pytest.mark.parametrize("name", ["offset", "steep", "gaps"])
@pytest.mark.parametrize("split", [0, 1, 256, 700, 1000])
def test_merge(device, name, split):
    y = hard(name, 1100)
    earlier, later = fs.RunningTrend(device=device), fs.RunningTrend(device=device)
    earlier.extend(device.put(y[:split]))
    later.extend(device.put(y[split:1000]))
    assert earlier.merge(later) is earlier
    earlier.extend(device.put(y[1000:]))
    oracle.assert_trend(trend_of(earlier, device), oracle.fit(y))
    oracle.assert_trend(trend_of(later, device), oracle.fit(y[split:1000]))


@pytest.mark.parametrize("name", ["noise", "a tenth tied", "two levels"])
@pytest.mark.parametrize("window", [None, 600])
@pytest.mark.parametrize("discard", [0, 0.1])
def test_resuming_is_bit_identical(device, name, window, discard):
    straight = fs.RunningTrend(window, quantile_discard=discard, device=device)
    resumed = copy.copy(straight)
    for chunk in hard(name, 1400).reshape(-1, 7 if device.kind == "cpu" else 70):
        resumed = copy.deepcopy(resumed)
        for running in (straight, resumed):
            running.extend(device.put(chunk))
        assert trend_of(resumed, device) == trend_of(straight, device)


@pytest.mark.parametrize("window", [None, 50, 3000])
def test_push_and_extend_give_the_same_bits(rng, window):
    y, pushed, extended = rng.normal(size=14_000), fs.RunningTrend(window), fs.RunningTrend(window)
    for value in y.tolist():
        pushed.push(value)
        pushed.trend()
    extended.extend(y[:5])
    extended.extend(y[5:])
    assert pushed.trend() == extended.trend()


@pytest.mark.parametrize("window", [None, 500])
def test_two_threads_share_one_object(rng, window):
    running, y = fs.RunningTrend(window, quantile_discard=0.1), rng.normal(size=3000)

    def work():
        for value in y.tolist():
            running.push(value)
            running.trend()

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    values = running.state_dict()["values"][0]
    assert running.state_dict()["count"] == 2 * len(y)
    oracle.assert_trend(running.trend(), oracle.fit(values, 0.1))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: fs.RunningTrend(2), "window"),
        (lambda: fs.RunningTrend(10**12), "window"),
        (lambda: fs.RunningTrend(series=10**12), "series"),
        (lambda: fs.RunningTrend(10**6, series=10**6), r"window \* series"),
        (lambda: fs.RunningTrend(quantile_discard=1), "quantile_discard"),
        (lambda: fs.RunningTrend(correlated=True), "correlated"),
        (lambda: fs.RunningTrend(device="tpu"), "device"),
        (lambda: fs.RunningQuantile(-0.1), "q"),
        (lambda: fs.RunningTrend().merge(fs.RunningTrend(5)), "merge"),
        (lambda: fs.RunningTrend().merge(fs.RunningTrend(series=2)), "later"),
    ],
)
def test_bad_arguments(make, name):
    with pytest.raises(ValueError, match=f"^{name} "):
        make()


@pytest.mark.parametrize("series", [None, 2])
@pytest.mark.parametrize("bad", ["1.5", None, 2j, [[1.0, 2.0, 3.0]], [1.0, "x"], np.ones((2, 3))])
def test_bad_values_change_nothing(series, bad):
    running = fs.RunningTrend(5, series=series)
    for method in (running.push, running.extend):
        with pytest.raises((TypeError, ValueError), match=r"^ys? must"):
            method(bad)
    assert running.state_dict()["count"] == 0


@pytest.mark.parametrize(
    "options", [{}, {"window": 40}, {"quantile_discard": 0.1}, {"window": 40, "correlated": True}]
)
@pytest.mark.parametrize("series", [None, 2])
def test_fields_are_those_of_the_trend(device, rng, options, series):
    running = fs.RunningTrend(**options, series=series, device=device)
    for size in (0, 2, 50, 1):
        running.extend(device.put(rng.normal(size=(size, 2) if series else size)))
        trend = running.trend()
        for name in ("slope", "stderr", "p_decreasing", "p_increasing"):
            found, expected = (device.get(getattr(each, name)) for each in (running, trend))
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize("window", [None, 10, 100, 600])
def test_every_read_agrees_with_the_rolling_fit(name, window):
    y, running = hard(name, 1300), fs.RunningTrend(window)
    trends = fs.rolling_fit(np.append(np.full(0 if window else 1300, np.nan), y), window or 1300)
    found = np.array([running.push(value) or (running.slope, running.stderr) for value in y])[600:]
    slopes, errors = trends.slope[-700:], trends.stderr[-700:]
    np.testing.assert_allclose(found[:, 1], errors, rtol=2e-6)
    assert not (abs(found[:, 0] - slopes) > 2e-6 * errors + 8 * np.spacing(abs(slopes))).any()


@pytest.mark.parametrize(
    "change",
    [
        lambda running: running.push(1.0, 64),
        lambda running: running.extend(np.ones(300), np.arange(64, 364)),
        lambda running: running.reset(),
    ],
)
@pytest.mark.parametrize("options", [{}, {"window": 9}, {"quantile_discard": 0.1}])
def test_ctrl_c_leaves_a_change_whole_or_undone(rng, options, change):
    before = fs.RunningTrend(**options)
    before.extend(rng.normal(size=64), np.arange(64))
    after = copy.copy(before)
    change(after)
    for line in itertools.count():
        running = copy.copy(before)
        if not interrupted_at(line, lambda running=running: change(running)):
            break
        assert copy.copy(running).trend() in (before.trend(), after.trend())


def test_a_saved_method_outlasts_resets_loads_and_growth(rng):
    running, y = fs.RunningQuantile(0.5), rng.normal(size=500).tolist()
    push, empty = running.push, running.state_dict()
    for forget in (running.reset, lambda: running.load_state_dict(empty)):
        forget()
        for value in y:
            push(value)
        assert running.value == oracle.quantile(y, 0.5)


@pytest.mark.parametrize("uneven", [False, True])
@pytest.mark.parametrize("window", [None, 9])
def test_many_series_give_the_bits_of_a_few(rng, window, uneven):
    ys = np.column_stack([*rng.normal(size=(140, 80)), *(hard(name, 80) for name in HARD)])
    many = fs.RunningTrend(window, series=ys.shape[1])
    columns = [0, 127, 128, *range(140, ys.shape[1])]
    pairs = [fs.RunningTrend(window, series=2) for _ in columns]
    for step, y in enumerate(ys):
        x = step**1.5 if uneven else None
        many.push(y, x)
        found = dataclasses.astuple(many.trend())
        for pair, column in zip(pairs, columns, strict=True):
            pair.push(y[[column, column]], x)
            expected = np.array(dataclasses.astuple(pair.trend()))[:, 0]
            np.testing.assert_array_equal(np.array(found)[:, column], expected)


@pytest.mark.parametrize("x", [np.nan, np.inf, -1e100])
def test_a_bad_position_is_refused_after_good_ones(x):
    running = fs.RunningTrend(5)
    for step in range(3):
        running.push(2.0 * step, step)
    with pytest.raises(ValueError, match="x must be finite"):
        running.push(1.0, x)
    assert (running.trend().n, running.slope) == (3, 2.0)
