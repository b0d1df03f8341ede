"""DataFrames, columns with gaps, and the choice of axis."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fastslope as fs

pl = pytest.importorskip("polars")

NAMES = ["a", "b", "c", "d"]
FUNCTIONS = {
    "fit": lambda y, **axis: fs.fit(y, **axis).slope,
    "n": lambda y, **axis: fs.fit(y, **axis).n,
    "below": lambda y, **axis: fs.fit(y, **axis).probability_slope_below(-0.01),
    "predict": lambda y, **axis: fs.fit(y, **axis).predict(3)[1],
    "pickled": lambda y, **axis: pickle.loads(pickle.dumps(fs.rolling_fit(y, 3, **axis))).sigma,
    "count": fs.count_steps_without_decrease,
    "probability": fs.probability_that_sequence_is_increasing,
    "rolling_slope": lambda y, **axis: fs.rolling_slope(y, 3, **axis),
    "rolling_quantile": lambda y, **axis: fs.rolling_quantile(y, 3, 0.5, **axis),
}


@pytest.fixture
def runs(rng):
    return rng.normal(size=(1000, 4)) - 0.01 * np.arange(1000)[:, None]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_frame_is_fitted_down_its_columns_and_keeps_its_labels(runs, name):
    function, frame = FUNCTIONS[name], pd.DataFrame(runs, np.arange(1000) * 5, NAMES)
    expected = function(runs, axis=0)
    if expected.ndim == 1:
        pd.testing.assert_series_equal(function(frame), pd.Series(expected, NAMES))
        pd.testing.assert_series_equal(function(frame.T, axis=1), pd.Series(expected, NAMES))
    else:
        pd.testing.assert_frame_equal(function(frame), pd.DataFrame(expected, frame.index, NAMES))
    found = function(pl.DataFrame(runs, NAMES))
    assert found.columns == NAMES
    np.testing.assert_array_equal(found.to_numpy(), np.atleast_2d(expected))


@pytest.mark.parametrize("library", [pd, pl])
def test_x_may_name_a_column(library):
    frame = library.DataFrame({"at": np.array([0, 2, 6], "M8[s]").astype("M8[ms]"), "y": [6, 4, 0]})
    assert fs.fit(frame, x="at").slope.to_numpy().ravel().tolist() == [-1]
    with pytest.raises(TypeError, match="y's column 'at' must"):
        fs.fit(frame)
    with pytest.raises(ValueError, match=r"^x must .* 'step'"):
        fs.fit(frame, x="step")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_column_vector_needs_an_axis(runs, name):
    with pytest.raises(ValueError, match=r"\(1000, 1\).*axis=0"):
        FUNCTIONS[name](runs[:, :1])
    assert len(FUNCTIONS[name](runs[:, :1], axis=-1)) == 1000


GAP = [4, None, 2, 1]


@pytest.mark.parametrize(
    "y",
    [
        [4.0, None, 2.0, 1.0],
        [4, pd.NA, 2, 1],
        *(pd.Series(GAP, dtype=dtype) for dtype in ("Float64", "Int32", object)),
        pd.array(GAP, "Float32"),
        pd.DataFrame({"y": GAP}, dtype="Float64"),
        pl.Series(GAP),
        pl.DataFrame({"y": GAP}),
    ],
)
def test_a_gap_is_left_out(y):
    trend = fs.fit(y)
    found = [np.asarray(field).item() for field in (trend.n, trend.nonfinite, trend.slope)]
    assert found == [3, 1, pytest.approx(-1)]


def test_a_gap_in_an_arrow_column_is_left_out():
    arrow = pytest.importorskip("pyarrow")
    for y in (arrow.array(GAP), arrow.chunked_array([GAP]), pd.Series(GAP, dtype="int8[pyarrow]")):
        assert fs.fit(y) == fs.fit(GAP)


def test_x_may_be_polars_times_in_a_zone():
    x = pl.Series(np.array([0, 2000, 6000], "M8[ms]")).dt.replace_time_zone("Asia/Tokyo")
    assert fs.fit([6, 4, 0], x=x).slope == -1


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("rows", [3, 3000])
def test_a_column_of_dates_is_not_fitted_as_numbers(library, rows):
    frame = library.DataFrame({"day": np.arange(rows).astype("M8[ms]"), "loss": np.ones(rows)})
    with pytest.raises(TypeError, match="column 'day'"):
        fs.fit(frame)
