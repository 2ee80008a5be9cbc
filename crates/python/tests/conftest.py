import os
import subprocess
import sys

import numpy as np
import pytest


def draw(shape, n, seed=0):
    """Samples with a mean, and with correlations along every mode."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(n, *shape))
    for axis in range(1, x.ndim):
        x = x + 0.6 * np.roll(x, 1, axis)
    return x + random.normal(size=shape)


@pytest.fixture
def x():
    return draw((4, 5), 300)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*words):
    program = os.path.join(os.path.dirname(sys.executable), "kronfusion")
    return [program, *map(str, words)]


def run(*words):
    return subprocess.run(command(*words), check=True, capture_output=True, text=True).stdout


def assert_same_model(a, b, tolerance=1e-5):
    for ours, theirs in zip(a.precisions_, b.precisions_, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
