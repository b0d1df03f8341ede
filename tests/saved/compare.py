"""Compares trees of plain data."""

import numpy as np


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert set(map(str, found)) == set(map(str, expected))
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, float | np.ndarray):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)
    else:
        assert found == expected
