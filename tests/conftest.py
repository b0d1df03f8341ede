from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

pytest_plugins = ["tests.cuda.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def logs():
    """The folder of real training logs, which is not part of the project."""
    folder = Path(__file__).parents[2] / "shared" / "logs"
    if not folder.is_dir():
        pytest.skip("there is no ../shared/logs folder")
    return folder


@pytest.fixture(scope="session")
def curves(logs):
    with np.load(logs / "curves.npz") as archive:
        return dict(archive)
