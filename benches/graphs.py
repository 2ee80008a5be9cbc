"""How right the graph is that each sparse estimator chooses by default, beside the lasso's, and how long it takes."""

import itertools
import math
import statistics
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, header, require, row
from tensors import Array, apply_all

SEEDS = 3


def autoregression(d: int, lag: float) -> Array:
    innovations = np.identity(d) - lag * np.eye(d, k=-1)
    innovations[0, 0] = math.sqrt(1 - lag**2)
    return innovations.T @ innovations


def laplacian(d: int, edges: list[tuple[int, int]], random: np.random.Generator, negative: float = 0.0) -> Array:
    """Of condition about 100, with this share of its partial correlations below zero."""
    incidence = np.zeros((len(edges), d))
    for line, ends in zip(incidence, edges, strict=True):
        line[list(ends)] = 1, 1 if random.random() < negative else -1
    return incidence.T @ incidence + np.identity(d) / 20


def truths(random: np.random.Generator) -> dict[str, list[Array]]:
    lattice = [(i, i + 1) for i in range(49) if i % 7 < 6] + [(i, i + 7) for i in range(42)]
    stars = [(i, i // 12 * 12) for i in range(60) if i % 12]
    return {
        "chains of 0.5": [autoregression(30, 0.5), autoregression(80, 0.5)],
        "chains of 0.9 and 0.98": [autoregression(30, 0.9), autoregression(80, 0.98)],
        "grid and hubs": [laplacian(49, lattice, random), laplacian(60, stars, random)],
        "both signs": [laplacian(49, lattice, random, 0.5), laplacian(60, stars, random, 0.5)],
        "random cube": [inputs.graph("random", d, random) for d in (20, 24, 28)],
    }


def draw(factors: list[Array], method: str, n: int, random: np.random.Generator) -> Array:
    values, vectors = zip(*map(np.linalg.eigh, factors), strict=True)
    grid = reduce(np.add.outer if method in ("teralasso", "sylvester") else np.multiply.outer, values)
    grid **= 1 + (method == "sylvester")
    return apply_all(list(vectors), random.normal(size=(n, *grid.shape)) * grid**-0.5)


def f1(found: list[list[float]], truth: list[Array]) -> float:
    def linked(factors: list[Array]) -> Array:
        return np.concatenate([factor[np.triu_indices(len(factor), 1)] != 0 for factor in factors])

    ours, true = linked([np.reshape(flat, own.shape) for flat, own in zip(found, truth, strict=True)]), linked(truth)
    return float(2 * np.sum(ours * true) / (ours.sum() + true.sum()))


def graphs(bench: Bench) -> None:
    sizes, path = (1, 3, 60), bench.data / "graph.parquet"
    header("F1 of the default graph (and of the lasso's)", "method", "truth", *(f"n = {n}" for n in sizes), "slowest")
    for method, name in itertools.product(
        ("tlasso", "gemini", "teralasso", "sylvester"), truths(np.random.default_rng())
    ):
        cells, seconds = [], []
        for n in sizes:
            scores: dict[str, list[float]] = {"count": [], "lasso": []}
            for random in map(np.random.default_rng, range(SEEDS)):
                truth = truths(random)[name]
                pq.write_table(pa.table({"x": inputs.tensor_column(draw(truth, method, n, random))}), path)
                for penalty, found in scores.items():
                    flags = ["--method", method, "--penalty", penalty, "--mean", "zero", "--output", bench.output]
                    took, model = bench.once("fit", path, *flags), bench.result("model")
                    require(model["converged"], f"{method} on {name}")
                    found.append(f1(model["precision"], truth))
                    seconds += [took] * (penalty == "count")
            cells.append("{:.2f} ({:.2f})".format(*map(statistics.mean, scores.values())))
        row(method, name, *cells, f"{max(seconds):.2f} s")
