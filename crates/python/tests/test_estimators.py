"""The estimators against dense algebra, and inside scikit-learn."""

import json
import pickle
import subprocess

import numpy as np
import pytest
from conftest import assert_same_model, command, draw, run
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import kronfusion
from kronfusion import FlipFlop, Gemini, TeraLasso, Tlasso

ALL = [FlipFlop(), TeraLasso(rho=0.05), Gemini(n_edges=4), Tlasso(rho=[0.05, 0.1])]


def dense(estimator):
    a, b = estimator.precisions_
    if isinstance(estimator, TeraLasso):
        return np.kron(a, np.eye(len(b))) + np.kron(np.eye(len(a)), b)
    return np.kron(a, b)


@pytest.mark.parametrize("estimator", ALL, ids=repr)
def test_results_are_those_of_the_dense_gaussian(estimator, x):
    fitted = clone(estimator).fit(x)
    precision, flat = dense(fitted), (x - fitted.mean_).reshape(len(x), -1)
    assert fitted.converged_ and fitted.residual_ <= 1e-6 and (fitted.n_samples_, fitted.shape_) == (300, (4, 5))
    np.testing.assert_allclose(fitted.mean_, x.mean(axis=0))

    covariance = np.linalg.inv(precision)
    expected = multivariate_normal(cov=covariance).logpdf(flat)
    np.testing.assert_allclose(fitted.score_samples(x), expected)
    assert fitted.score(x) == pytest.approx(expected.mean())

    values, vectors = np.linalg.eigh(precision)
    np.testing.assert_allclose(fitted.transform(x).reshape(flat.shape), flat @ (vectors * values**0.5) @ vectors.T)

    if isinstance(fitted, TeraLasso):
        np.testing.assert_allclose(
            fitted.covariances_[0], np.einsum("ikjk", covariance.reshape(4, 5, 4, 5)) / 5, atol=1e-9
        )
    else:
        np.testing.assert_allclose(np.kron(*fitted.covariances_), covariance, atol=1e-9)

    drawn = fitted.sample(40_000, random_state=1)
    assert np.abs(np.cov(drawn.reshape(len(drawn), -1).T) - covariance).max() < 0.06
    np.testing.assert_array_equal(fitted.sample(3, random_state=1), fitted.sample(3, random_state=1))


def test_flip_flop_solves_the_likelihood_equations(x):
    white = FlipFlop(tol=1e-10).fit_transform(x)
    np.testing.assert_allclose(np.einsum("nik,njk", white, white) / (300 * 5), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(np.einsum("nki,nkj", white, white) / (300 * 4), np.eye(5), atol=1e-9)


def test_modes_and_indices_count_from_zero(x):
    fitted = FlipFlop(mean=[1]).fit(x, labels=[None, range(10, 15)], names=["row", "column"])
    assert fitted.edges("column") == fitted.edges(1) and set(fitted.edges(0)["source"].to_pylist()) == set("123")
    np.testing.assert_allclose(fitted.mean_[2], x.mean(axis=(0, 1)))
    edges, factor = fitted.edges(1).to_pylist(), fitted.precisions_[1]
    assert len(edges) == 10 and len(fitted.edges()) == 16
    for edge in edges:
        i, j = edge["i"], edge["j"]
        assert (edge["mode"], edge["source"], edge["target"]) == (1, str(10 + i), str(10 + j))
        assert edge["partial_correlation"] == pytest.approx(-factor[i, j] / (factor[i, i] * factor[j, j]) ** 0.5)
    assert len(TeraLasso(rho=100).fit(x).edges()) == 0


@pytest.mark.parametrize("estimator", ALL, ids=repr)
def test_cloning_pickling_and_refitting(estimator, x):
    fitted = clone(estimator).fit(x)
    assert clone(fitted).get_params() == estimator.get_params()
    with pytest.raises(NotFittedError):
        clone(fitted).score(x)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).score_samples(x), fitted.score_samples(x))
    assert len(fitted.covariances_[0]) == 4
    assert len(fitted.fit(x[:, :3]).covariances_[0]) == 3


def test_grid_search_and_pipelines(x):
    search = GridSearchCV(TeraLasso(), {"rho": np.array([5.0, 0.01, 1.0])}, cv=3, n_jobs=2, error_score="raise").fit(x)
    assert search.best_params_ == {"rho": 0.01} and search.best_estimator_.rho_ == [0.01, 0.01]
    pipeline = make_pipeline(FunctionTransformer(np.negative), FlipFlop())
    assert pipeline.fit(x).score(x) == pytest.approx(FlipFlop().fit(x).score(x))


def test_model_files_are_those_of_the_command_line(x):
    kronfusion.write_parquet(x, "x.parquet", keys={"half": np.arange(300) // 150})
    run("fit", "x.parquet", "--method", "gemini", "--rho", "0.1", "--mean", "2", "--output", "theirs.parquet")
    theirs = kronfusion.load("theirs.parquet")
    assert isinstance(theirs, Gemini) and theirs.mean == [1]
    assert_same_model(theirs, clone(theirs).fit(x))

    ours = FlipFlop().fit(x)
    ours.save("ours.parquet")
    scores = run("score", "x.parquet", "--model", "ours.parquet", "--format", "json").splitlines()
    np.testing.assert_allclose([json.loads(row)["log_likelihood"] for row in scores], ours.score_samples(x))
    assert_same_model(FlipFlop.load("ours.parquet"), ours, 0)

    run("fit", "x.parquet", "--group-by", "half", "--output", "halves.parquet")
    assert_same_model(kronfusion.load("halves.parquet", where="half = 1"), FlipFlop().fit(x[150:]))
    for attempt, says in [
        (lambda: ours.save("ours.parquet"), "exists already"),
        (lambda: kronfusion.load("halves.parquet"), "2 models"),
        (lambda: TeraLasso.load("ours.parquet"), "has a FlipFlop model"),
        (lambda: kronfusion.load("x.parquet"), "one column of models"),
    ]:
        with pytest.raises(ValueError, match=says):
            attempt()


def test_the_command_keeps_its_exit_status():
    assert subprocess.run(command("fit"), capture_output=True).returncode == 2
    assert subprocess.run(command("fit", "nowhere.parquet"), capture_output=True).returncode == 1
    assert run("--version").split() == ["kronfusion", kronfusion.__version__]


def test_an_unfinished_fit_warns():
    with pytest.warns(ConvergenceWarning):
        assert not FlipFlop(max_iterations=1).fit(draw((30, 40), 60)).converged_


@pytest.mark.parametrize(
    ("estimator", "says"),
    [
        (FlipFlop(shrinkage=2), "shrinkage is a number from 0 to 1"),
        (FlipFlop(tol=float("nan")), "tol is a number"),
        (FlipFlop(mean=-1), "modes from 0"),
        (FlipFlop(mean="median"), "median"),
        (TeraLasso(rho=[1, 2, 3]), "one per mode"),
        (TeraLasso(rho=1, n_edges=2), "not both"),
        (Tlasso(rho=object()), "rho is a finite number"),
    ],
)
def test_bad_parameters(estimator, says, x):
    with pytest.raises(ValueError, match=says):
        estimator.fit(x)


def test_the_parameters_are_the_options_of_each_estimator():
    for kind in (kronfusion.FlipFlop, kronfusion.TeraLasso, kronfusion.Gemini, kronfusion.Tlasso):
        parameters = {name.replace("n_edges", "edges") for name in kind().get_params()}
        assert parameters - {"flatten"} | {"labels"} == set(kronfusion._native.Session.options()[kind._method])


def test_messages_are_in_the_words_of_python():
    x = np.random.default_rng(0).normal(size=(1, 12, 10, 6)) + 30 * np.arange(6)
    with pytest.warns(UserWarning, match=r"mode 2 .* mean=\[2\]"):
        kronfusion.Gemini().fit(x)
    x = np.random.default_rng(0).normal(size=(40, 3, 4))
    x[:3, 0, 0] = np.nan
    with pytest.raises(ValueError, match='missing="drop"'):
        kronfusion.FlipFlop().fit(x)
    with pytest.warns(UserWarning, match="dropped: 3"):
        assert kronfusion.FlipFlop(missing="drop").fit(x).n_dropped_ == 3


def test_samples_are_matched_to_a_model_by_their_labels(tmp_path):
    x = np.random.default_rng(0).normal(size=(50, 3, 4)) * np.array([[1], [10], [100]])
    model = kronfusion.FlipFlop().fit(x, labels=[["a", "b", "c"], None])
    flipped = model.score_samples(x[:, ::-1], labels=[["c", "b", "a"], None])
    np.testing.assert_allclose(flipped, model.score_samples(x))
    model.save(tmp_path / "model.parquet")
    with pytest.warns(UserWarning, match="from a to c"):
        kronfusion.load(tmp_path / "model.parquet").score_samples(x)
