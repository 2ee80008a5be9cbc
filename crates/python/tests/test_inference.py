"""Errors and tests, against a jackknife in NumPy."""

import numpy as np
import pandas as pd
import pytest
from conftest import draw
from scipy import stats

import kronfusion


def fisher_z(x, other):
    """Of the first mode's partial correlations, with the second mode whitened."""
    precision = np.linalg.inv(np.einsum("nia,ab,njb->ij", x, other, x))
    scales = np.sqrt(np.diag(precision))
    return np.arctanh((-precision / np.outer(scales, scales))[np.triu_indices(len(scales), 1)])


def test_edge_tests_are_the_jackknife_of_units(x):
    unit, other = np.arange(300) % 12, kronfusion.FlipFlop(mean="zero", tol=1e-10).fit(x).precisions_[1]
    found = kronfusion.edge_tests(x, unit=unit, mean="zero", tol=1e-10).to_pandas().query("mode == 0")
    z, without = fisher_z(x, other), np.array([fisher_z(x[unit != left], other) for left in range(12)])
    error = np.sqrt(11 * without.var(axis=0))
    np.testing.assert_allclose(found["partial_correlation"], np.tanh(z), atol=1e-8)
    np.testing.assert_allclose(found["standard_error"], error / np.cosh(z) ** 2, rtol=1e-6)
    np.testing.assert_allclose(found["p_value"], 2 * stats.t(11).sf(np.abs(z) / error), rtol=1e-5)
    np.testing.assert_allclose(found["q_value"], stats.false_discovery_control(found["p_value"]))


@pytest.mark.parametrize("unit", [np.arange(400) % 20, np.arange(400) // 20, None], ids=["paired", "apart", "samples"])
def test_a_true_difference_is_found_and_a_difference_of_means_is_not(unit):
    x = np.random.default_rng(0).normal(size=(400, 5, 12))
    x[200:, 1] += 0.5 * x[200:, 0]
    x[200:] += 3 * np.random.default_rng(1).normal(size=(5, 1))
    tests = kronfusion.edge_differences(x, np.repeat(["before", "later"], 200), unit=unit)
    (found,) = tests.to_pandas().query("q_value < 0.01").itertuples()
    assert (found.mode, found.i, found.j) == (0, 0, 1) and found.difference == pytest.approx(0.447, abs=0.08)
    kronfusion.report_tests(tests, "page.html")
    assert "1 of 10 pairs differ" in open_page()


def open_page():
    with open("page.html") as page:
        return page.read()


def test_measured_errors_match_the_spread_of_repeated_fits():
    def fit(seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=(300, 6, 8)) + random.normal(size=(15, 6, 8)).repeat(20, axis=0)
        return kronfusion.FlipFlop().fit(x, unit=np.arange(300) // 20)

    fits = [fit(seed) for seed in range(20)]
    logs = np.log([np.linalg.eigvalsh(fit.precisions_[0]) for fit in fits])
    true = np.sqrt(np.mean(((logs - logs.mean(axis=1, keepdims=True)) ** 2).sum(axis=1) / 2))
    assert np.mean([fit.errors_[0] for fit in fits]) == pytest.approx(true, rel=0.15)


def test_few_units_are_said_to_be_few_and_bad_ones_are_named(x):
    with pytest.warns(kronfusion.KronfusionWarning, match="fewer than 8 units"):
        tests = kronfusion.edge_tests(x, unit=np.arange(300) % 3)
    model = kronfusion.Tlasso().fit(x, unit=np.arange(300) % 3)
    assert model.errors_ is None
    model.report("page.html", tests=tests)
    assert "✓" in open_page()
    for attempt, says in [
        (lambda: kronfusion.edge_tests(x, unit=np.zeros(300)), "one unit"),
        (lambda: kronfusion.edge_differences(x, np.arange(300) < 9, unit=np.arange(300) // 9), "group true is of one"),
        (lambda: kronfusion.edge_differences(x, np.arange(300) % 3), "at least three"),
        (lambda: kronfusion.separability(x, unit=np.array([None] + ["a"] * 299)), "unit of a sample is NULL"),
    ]:
        with pytest.raises(ValueError, match=says):
            attempt()


def test_the_comparison_finds_the_family_of_the_samples():
    random = np.random.default_rng(0)
    tangled = (random.normal(size=(600, 12)) @ random.normal(size=(12, 12))).reshape(600, 3, 4)
    assert kronfusion.compare_models(tangled)["method"][0].as_py() == "full covariance"
    assert kronfusion.separability(tangled)["p_value"] < 1e-6
    rows = pd.DataFrame(kronfusion.compare_models(draw((6, 8), 100)).to_pylist()).set_index("method")
    assert "flip_flop" in rows.index[0] and rows.loc["full covariance", "loss"] > 0.02
