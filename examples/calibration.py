"""Measures how often the tests are wrong, on seeded samples whose truth is known, and prints the tables of the manual.

    python examples/calibration.py KRONFUSION [--quick]

Needs NumPy and PyArrow. It fails if a rate is outside what the manual promises.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

Array = NDArray[np.float64]
BINARY, QUICK = sys.argv[1], "--quick" in sys.argv
RANDOM = np.random.default_rng(0)
SHAPE, N = (20, 15), 200


def chains(n: int, shape: tuple[int, ...] = SHAPE, lag: float = 0.5, noise: Array | None = None) -> Array:
    """Samples in which each index depends on its neighbours alone."""
    x = RANDOM.standard_normal((n, *shape)) if noise is None else noise
    for axis, d in enumerate(shape, start=1):
        root = np.linalg.cholesky(lag ** np.abs(np.subtract.outer(np.arange(d), np.arange(d))))
        x = np.moveaxis(np.tensordot(root, x, (1, axis)), 0, axis)
    return x


def heavy(n: int, shape: tuple[int, ...] = SHAPE) -> Array:
    return chains(n, shape) / np.sqrt(RANDOM.chisquare(4, (n, *[1] * len(shape))) / 4)


def subjects(count: int, shape: tuple[int, ...] = SHAPE) -> Array:
    return chains(N, shape) + 0.7 * chains(count, shape)[np.arange(N) % count]


def scaled_fibres() -> Array:
    return chains(N, noise=RANDOM.standard_normal((N, *SHAPE)) * RANDOM.lognormal(0, 0.6, (N, 1, SHAPE[1])))


def query(select: str, draw: Callable[[], Array], units: int, repeats: int) -> list[dict[str, Any]]:
    """Runs SQL on the table `samples(repeat, unit, side, x)`. Each sample is a unit if `units` is 0."""
    x = np.stack([draw() for _ in range(repeats)])
    repeat, row = np.divmod(np.arange(repeats * x.shape[1]), x.shape[1])
    unit, tensors = row % (units or len(row)), np.ascontiguousarray(x.reshape(-1, *x.shape[2:]))
    columns = {"repeat": repeat, "unit": unit, "side": row * 2 // x.shape[1]}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/samples.parquet"
        pq.write_table(pa.table(columns | {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)}), path)
        select = select.replace("[unit]", ", unit" if units else "")
        command = [BINARY, "sql", select, "--table", f"samples={path}", "--format", "json", "--quiet"]
        lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    return [json.loads(line) for line in lines]


def rates(call: str, passes: str, draw: Callable[[], Array], units: int) -> tuple[float, float, float]:
    """Over repeats and modes: the mean share of false edges, the share of true ones found, and how often any is."""
    select = f"""SELECT count(*) FILTER ({passes} AND e['j'] = e['i'] + 1) AS hits, count(*) FILTER ({passes}) AS found
        FROM (SELECT repeat, unnest({call}) AS e FROM samples GROUP BY repeat) GROUP BY repeat, e['mode']"""
    repeats = 15 if QUICK else 200
    hits, found = np.array([[row["hits"], row["found"]] for row in query(select, draw, units, repeats)]).T
    return np.mean((found - hits) / np.maximum(found, 1)), hits.sum() / repeats / (sum(SHAPE) - 2), np.mean(found > 0)


def check_edges() -> bool:
    settings: dict[str, tuple[Callable[[], Array], int]] = {
        "Gaussian": (lambda: chains(N), 0),
        "t with 4 degrees of freedom": (lambda: heavy(N), 0),
        "20 subjects with their own means": (lambda: subjects(20), 20),
        "8 such subjects": (lambda: subjects(8), 8),
        "a random scale for each fibre": (scaled_fibres, 0),
    }
    print("| samples | false discoveries | power | any false difference | false edges of `tlasso` |")
    print("| --- " * 5 + "|")
    holds = True
    for at, (name, (draw, units)) in enumerate(settings.items()):
        false, power, _ = rates("edge_tests(x[unit])", "WHERE e['q_value'] <= 0.05", draw, units)
        differing = rates("edge_differences(x, side[unit])", "WHERE e['q_value'] <= 0.05", draw, units)[2]
        extra = rates("edges(tlasso(x[unit]))", "WHERE true", draw, units)[0]
        print(f"| {name} | {false:.3f} | {power:.3f} | {differing:.3f} | {extra:.3f} |", flush=True)
        holds &= false <= 0.10 and power >= 0.85 and (extra <= 0.15 or at > 2)
    return holds


def check_separability() -> bool:
    # The samples, their units, and the least and the most that may be rejected.
    settings: dict[str, tuple[Callable[[], Array], int, float, float]] = {
        "Gaussian, 200 of 4x5": (lambda: chains(N, (4, 5)), 0, 0.03, 0.08),
        "Gaussian, 200 of 20x15": (lambda: chains(N), 0, 0.03, 0.08),
        "Gaussian, 20 of 20x40": (lambda: chains(20, (20, 40)), 0, 0.03, 0.08),
        "Gaussian, 30 of 6x8x10": (lambda: chains(30, (6, 8, 10)), 0, 0.03, 0.08),
        "t with 4 degrees of freedom, 200 of 10x8": (lambda: heavy(N, (10, 8)), 0, 0.0, 0.10),
        "20 subjects, 200 of 10x8": (lambda: subjects(20, (10, 8)), 20, 0.0, 0.10),
        "two Kronecker terms, 200 of 20x15": (lambda: chains(N) + chains(N, lag=-0.5), 0, 0.95, 1.0),
    }
    print("\n| samples | rejected at 0.05 | mean misfit |\n" + "| --- " * 3 + "|")
    holds, repeats = True, 100 if QUICK else 1000
    for name, (draw, units, least, most) in settings.items():
        select = "SELECT separability(x[unit]) AS test FROM samples GROUP BY repeat"
        tests = [row["test"] for row in query(select, draw, units, repeats)]
        rejected = np.mean([test["p_value"] <= 0.05 for test in tests])
        print(f"| {name} | {rejected:.3f} | {np.mean([test['misfit'] for test in tests]):.2f} |", flush=True)
        # A hundred repeats know a rate near 0.05 only to this.
        slack = 0.05 if QUICK else 0.0
        holds &= bool(least - slack <= rejected <= most + slack)
    return holds


if __name__ == "__main__":
    sys.exit(0 if all([check_edges(), check_separability()]) else "a rate is outside its bounds")
