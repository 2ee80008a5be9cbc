"""Reproduces the rates of two papers with the command line, and plots them beside the predictions.

    python examples/papers.py KRONFUSION PLOT.png [--quick]

Needs NumPy, PyArrow and Matplotlib. It fails if a measured slope is not the predicted one.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
BINARY, PLOT, QUICK = sys.argv[1], Path(sys.argv[2]), "--quick" in sys.argv
REPEATS = 3 if QUICK else 10
RANDOM = np.random.default_rng(0)


def query(sql: str, samples: Array, factors: list[Array]) -> dict[str, Array]:
    """Runs SQL on `samples(repeat, x)`, split into REPEATS sets, and `truth(f1, f2, ...)`. Gives the columns."""
    repeats = np.arange(len(samples)) % REPEATS
    tables = {
        "samples": pa.table({"repeat": repeats, "x": pa.FixedShapeTensorArray.from_numpy_ndarray(samples)}),
        "truth": pa.table({f"f{mode}": [factor.tolist()] for mode, factor in enumerate(factors, start=1)}),
    }
    with tempfile.TemporaryDirectory() as folder:
        command = [BINARY, "sql", sql, "--format", "json", "--quiet"]
        for name, table in tables.items():
            pq.write_table(table, f"{folder}/{name}.parquet")
            command += ["--table", f"{name}={folder}/{name}.parquet"]
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    rows: list[dict[str, Any]] = [json.loads(line) for line in lines]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def multiply(matrices: list[Array], samples: Array) -> Array:
    for axis, matrix in enumerate(matrices, start=1):
        samples = np.moveaxis(np.tensordot(matrix, samples, (1, axis)), 0, axis)
    return np.ascontiguousarray(samples)


def rate(axes: Axes, x: ArrayLike, y: ArrayLike, label: str, predicted: float, bound: bool = False) -> None:
    """Plots a curve with a line of the predicted slope. They must agree, or the curve fall faster than a `bound`."""
    slope = np.polyfit(np.log(x), np.log(y), 1)[0]
    (curve,) = axes.loglog(x, y, "o-", markersize=4, label=f"{label}: slope {slope:+.2f}")
    line = np.power(x, predicted)
    axes.loglog(x, line * np.exp(np.mean(np.log(y / line))), ":", color=curve.get_color())
    print(f"{axes.get_title()}, {label}: slope {slope:+.3f}, predicted {predicted:+.3f}")
    if (slope > predicted) if bound else (abs(slope - predicted) > 0.12):
        sys.exit("that is not the predicted rate")


def tensor_normal(n: int, condition: float) -> tuple[Array, list[Array]]:
    """Samples of 8x12, and precision factors of this condition number with random eigenvectors."""
    roots = [np.linalg.qr(RANDOM.normal(size=(d, d))).Q * np.geomspace(1, condition, d) ** -0.5 for d in (8, 12)]
    inverses = [np.linalg.inv(root) for root in roots]
    return multiply(roots, RANDOM.normal(size=(n * REPEATS, 8, 12))), [inverse.T @ inverse for inverse in inverses]


def maximum_likelihood(fisher_rao: Axes, thompson: Axes, convergence: Axes) -> None:
    """Franks, Oliveira, Ramachandran and Walter: errors fall as n^-1/2 at any condition number."""
    sql = """SELECT avg(fisher_rao(model, t)) AS fisher_rao, avg(thompson(model, t)) AS thompson
             FROM (SELECT flip_flop(x, {mean: 'zero'}) AS model FROM samples GROUP BY repeat),
                  (SELECT product_model(f1, f2) AS t FROM truth)"""
    counts = [16, 512] if QUICK else [16, 64, 256, 1024, 4096]
    fisher_rao.set(title="MLE, Fisher-Rao error", xlabel="n")
    thompson.set(title="MLE, Thompson error", xlabel="n")
    for condition in (1, 1e4, 1e8):
        results = [query(sql, *tensor_normal(n, condition)) for n in counts]
        for axes, name in ((fisher_rao, "fisher_rao"), (thompson, "thompson")):
            rate(axes, counts, [result[name][0] for result in results], f"condition {condition:.0e}", -0.5)

    convergence.set(title="Flip-flop converges linearly", xlabel="step", ylabel="residual")
    steps = range(2, 11)
    options = (f"{{updates: 'cyclic', tol: 1e-14, max_iterations: {step}}}" for step in steps)
    residuals = ", ".join(f"flip_flop(x, {option})['residual']" for option in options)
    for n in (4, 8, 32):
        found = query(f"SELECT [{residuals}] AS r FROM samples WHERE repeat = 0", *tensor_normal(n, 1e4))["r"][0]
        convergence.semilogy(steps, found, "o-", markersize=4, label=f"n = {n}")
        if np.corrcoef(steps, np.log(found))[0, 1] > -0.98:
            sys.exit("the convergence is not linear")


def teralasso(frobenius: Axes, operator: Axes, order: int, sizes: list[int]) -> None:
    """Zhou and Greenewald: the errors from one sample of a cube with O(d) edges a mode."""
    for axes, norm in ((frobenius, "Frobenius"), (operator, "operator")):
        axes.set(title=f"TeraLasso, order {order}, {norm}", xlabel="p", ylabel="relative error / sqrt(log p)")
    noises: dict[str, Callable[[tuple[int, ...]], Array]] = {
        "Gaussian": lambda shape: RANDOM.normal(size=shape),
        "random signs": lambda shape: RANDOM.choice([-1.0, 1.0], size=shape),
        "uniform": lambda shape: RANDOM.uniform(-(3**0.5), 3**0.5, size=shape),
    }
    cells = np.power(sizes, order, dtype=float)
    for name, noise in noises.items():
        errors = []
        for d, p in zip(sizes, cells, strict=True):
            chain = np.identity(d) - 0.45 * (np.eye(d, k=1) + np.eye(d, k=-1))
            values, vectors = np.linalg.eigh(chain)
            grid = reduce(np.add.outer, [values] * order)
            samples = multiply(
                [vectors] * order, multiply([vectors.T] * order, noise((REPEATS, *grid.shape))) / grid**0.5
            )
            rho = 0.7 * np.mean(1 / grid) * np.sqrt(np.log(p) * d / p)
            truth = ", ".join(["f1"] * order)
            sql = f"""SELECT avg(relative_error(model, t, 'frobenius')) AS frobenius,
                             avg(relative_error(model, t, 'operator')) AS operator
                      FROM (SELECT teralasso(x, {{rho: {rho}, mean: 'zero'}}) AS model FROM samples GROUP BY repeat),
                           (SELECT sum_model({truth}) AS t FROM truth)"""
            errors.append(np.concatenate([*query(sql, samples, [chain]).values()]) / np.sqrt(np.log(p)))
        # With m = p / d fibres a mode, these are the rate sqrt(1 / m) and the bound sqrt(d / m).
        rate(frobenius, cells, np.array(errors)[:, 0], name, (1 / order - 1) / 2)
        rate(operator, cells, np.array(errors)[:, 1], name, 1 / order - 1 / 2, bound=True)


if __name__ == "__main__":
    figure = Figure(figsize=(12, 10), layout="constrained")
    top, *rest = figure.subplots(3, 3)
    maximum_likelihood(*top)
    cubes = {2: [32, 64, 128, 256, 512], 3: [16, 24, 40, 64, 100], 4: [8, 12, 18, 26, 36]}
    for frobenius, operator, (order, sizes) in zip(*rest, cubes.items(), strict=True):
        teralasso(frobenius, operator, order, sizes[1::2] if QUICK else sizes)
    for panel in figure.axes:
        panel.legend(frameon=False, fontsize=9)
    figure.savefig(PLOT, dpi=100)
