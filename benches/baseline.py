"""The same jobs in PyArrow and NumPy, in f64, on every core.

    python baseline.py JOB FILE [ARGUMENT]

Prints the seconds that the job took, without the start of the interpreter.
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import sklearn.covariance
from threadpoolctl import threadpool_limits

from tensors import (
    Array,
    apply,
    apply_all,
    centred,
    expected_grams,
    fibre_sum,
    identity_distance,
    lasso_residual,
    mode_grams,
    sylvester_terms,
)

TOL = 1e-6
POOL = ThreadPoolExecutor(len(os.sched_getaffinity(0)))


def chunks(path: str, row_group: int) -> Iterator[Array]:
    """The samples of a row group, a megabyte or so at a time."""
    reader = pq.ParquetFile(path)
    rows = -(-(2**18) // reader.schema_arrow.field("x").type.storage_type.list_size)
    for batch in reader.iter_batches(batch_size=rows, row_groups=[row_group], columns=["x"], use_threads=False):
        yield batch["x"].to_numpy_ndarray()


def row_groups(path: str) -> range:
    return range(pq.read_metadata(path).num_row_groups)


def grams(path: str) -> list[Array]:
    """One pass, with sums about the first sample."""
    n = pq.read_metadata(path).num_rows
    if n == 1:
        return mode_grams(centred(next(chunks(path, 0))))
    origin = next(pq.ParquetFile(path).iter_batches(batch_size=1))["x"].to_numpy_ndarray().astype(float)
    sizes = origin.shape[1:]

    def scan(row_group: int) -> list[Array]:
        sums = [np.zeros(sizes), *(np.zeros((d, d)) for d in sizes)]
        for chunk in chunks(path, row_group):
            shifted = chunk - origin
            sums[0] += shifted.sum(axis=0)
            for mode in range(len(sizes)):
                sums[mode + 1] += fibre_sum(shifted, mode)
        return sums

    with threadpool_limits(1):
        cells, *products = map(sum, zip(*POOL.map(scan, row_groups(path)), strict=True))
    drift = mode_grams(np.asarray(cells)[None] / n)
    return [np.asarray(total) * d / (n * origin.size) - s for total, d, s in zip(products, sizes, drift, strict=True)]


def flip_flop(path: str) -> list[Array]:
    """Cyclic flip-flop on chunks in memory."""
    groups = POOL.map(lambda group: list(chunks(path, group)), row_groups(path))
    return flip_flop_of([chunk for group in groups for chunk in group])


def flip_flop_of(held: list[Array]) -> list[Array]:
    n = sum(len(chunk) for chunk in held)
    mean = np.add.reduce(list(POOL.map(lambda chunk: chunk.sum(axis=0, dtype=float), held))) / n
    centre = mean if n > 1 else mean.mean()
    held = list(POOL.map(lambda chunk: chunk - centre, held))
    with threadpool_limits(1 if len(held) > 1 else None):
        return whiten_in_turn(held, POOL.map)


def whiten_in_turn(held: list[Array], each: Callable[..., Iterator[Array]] = map) -> list[Array]:
    """Whitens centred chunks in place, one mode a step, until all modes but the last one updated are white."""
    sizes, values = held[0].shape[1:], sum(chunk.size for chunk in held)
    roots, residuals = [np.identity(d) for d in sizes], list[float]()
    update = roots[-1]

    def visit(at: int) -> Array:
        if residuals:
            held[at] = apply(update, held[at], (mode - 1) % len(sizes))
        return fibre_sum(held[at], mode)

    while len(residuals) < len(sizes) or max(residuals[len(residuals) + 1 - len(sizes) :], default=0) > TOL:
        mode = len(residuals) % len(sizes)
        gram = np.asarray(sum(each(visit, range(len(held))))) * (sizes[mode] / values)
        update = np.linalg.inv(np.linalg.cholesky(gram))
        roots[mode] = update @ roots[mode]
        residuals.append(identity_distance(gram))
    return [root.T @ root for root in roots]


def load(path: str) -> Array:
    return np.asarray(pq.read_table(path)["x"].combine_chunks().to_numpy_ndarray())


def inner(a: list[Array], b: list[Array]) -> float:
    return sum(float(np.vdot(x, y)) / len(x) for x, y in zip(a, b, strict=True))


def teralasso(path: str, penalties: str) -> list[Array]:
    """TG-ISTA, the published method. The mean is zero."""
    s = mode_grams(load(path).astype(float, copy=False))
    return proximal_gradient(lambda x: (inner(s, x), s), s, penalties)


def sylvester(path: str, penalties: str) -> list[Array]:
    samples = load(path).astype(float, copy=False)
    scales = [np.sqrt(np.abs(gram)) for gram in mode_grams(samples)]
    return proximal_gradient(lambda x: sylvester_terms(x, samples), scales, penalties)


def proximal_gradient(
    misfit: Callable[[list[Array]], tuple[float, list[Array]]], s: list[Array], penalties: str
) -> list[Array]:
    """Minimises misfit - log det + penalty by alternating Barzilai-Borwein steps. Residuals have the scale of `s`."""
    rho = [float(value) for value in penalties.split(",")]
    modes, variance = range(len(s)), float(s[0].trace()) / len(s[0])

    def direction(gradient: list[Array]) -> list[Array]:
        """All modes share the trace, so each takes its part of that component."""
        shared = [g.copy() for g in gradient]
        for g in shared:
            g.flat[:: len(g) + 1] -= (1 - 1 / len(s)) * g.trace() / len(g)
        return shared

    def threshold(matrix: Array, size: float) -> Array:
        excess = matrix.clip(-size, size)
        excess.flat[:: len(excess) + 1] = 0
        return matrix - excess  # type: ignore[no-any-return]

    def assess(x: list[Array]) -> tuple[float, list[Array]]:
        if (expected := expected_grams(x)) is None:
            return np.inf, []
        penalty = sum(rho[k] * (np.abs(x[k]).sum() - np.abs(x[k].diagonal()).sum()) / len(x[k]) for k in modes)
        value, slopes = misfit(x)
        return value + penalty - expected[1], [slopes[k] - expected[0][k] for k in modes]

    x, length, long_step = [np.identity(len(gram)) / (len(s) * variance) for gram in s], variance**-2, True
    objective, gradient = assess(x)
    while max(lasso_residual(x[k], gradient[k], s[k], rho[k]) for k in modes) > TOL:
        descent = direction(gradient)
        trial = [threshold(x[k] - length * descent[k], length * rho[k]) for k in modes]
        step, (reached, slope) = [trial[k] - x[k] for k in modes], assess(trial)
        if reached > objective - 1e-4 * inner(step, step) / length + 1e-14:
            length /= 2
            continue
        turn = [slope[k] - gradient[k] for k in modes]
        bend = inner(step, turn)
        length = inner(step, step) / bend if long_step else bend / inner(turn, direction(turn))
        x, objective, gradient, long_step = trial, reached, slope, not long_step
    return x


def graphical_lasso(path: str, rho: str) -> None:
    # Its tolerance is on the duality gap. These settings just reach a residual of 1e-6 on the benchmark.
    precision = sklearn.covariance.graphical_lasso(mode_grams(load(path))[0], float(rho), tol=1e-5, enet_tol=1e-7)[1]
    np.save(f"{path}.npy", precision)


def groups(path: str) -> list[list[Array]]:
    """A loop over the groups of the column `g`, leaving out those without an estimate."""
    table = pq.read_table(path).sort_by("g")
    samples, keys = table["x"].combine_chunks().to_numpy_ndarray(), table["g"].to_numpy()
    models = []
    for members in np.split(samples, np.flatnonzero(np.diff(keys)) + 1):
        try:
            models.append(whiten_in_turn([centred(members)]))
        except np.linalg.LinAlgError:
            continue
    return models


def score(path: str, model_path: str) -> None:
    model = pq.read_table(model_path)["model"][0].as_py()
    roots = [
        np.linalg.cholesky(np.reshape(f, (d, d)), upper=True)
        for f, d in zip(model["precision"], model["shape"], strict=True)
    ]
    mean = np.reshape(model["mean"], model["shape"])
    peak = mean.size * (sum(np.log(root.diagonal()).mean() for root in roots) - np.log(2 * np.pi) / 2)

    def squares(row_group: int) -> Array:
        white = (apply_all(roots, chunk - mean).reshape(len(chunk), -1) for chunk in chunks(path, row_group))
        return np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in white])

    with threadpool_limits(1):
        squared = np.concatenate(list(POOL.map(squares, row_groups(path))))
    pq.write_table(pa.table({"log_likelihood": peak - squared / 2, "mahalanobis": np.sqrt(squared)}), f"{path}.scores")


def reshaped(path: str, shape: str) -> list[Array]:
    """The Grams of a table with cells in its rows or its columns, which Polars turns into an array first."""
    frame = pl.read_csv(path) if path.endswith(".csv") else pl.read_parquet(path)
    keys = [name for name in frame.columns if name in ("trial", "i", "j", "k")]
    cells = (frame.sort(keys).drop(keys) if keys else frame).to_numpy(order="c")
    return mode_grams(centred(cells.reshape(-1, *map(int, shape.split(",")))))


def filled(path: str, shape: str) -> list[Array]:
    frame, matrix = pl.read_parquet(path), np.zeros(tuple(map(int, shape.split(","))))
    matrix[frame["i"], frame["j"]] = frame["value"]
    return mode_grams(centred(matrix[None]))


def masked(path: str, _: str) -> list[Array]:
    samples = load(path)
    return mode_grams(centred(samples[:, ~np.isnan(samples).all(axis=(0, 3))]))


def with_gaps(path: str) -> list[Array]:
    """Expectation-maximisation for matrices, with a loop over the samples."""
    samples = load(path).astype(float)
    (n, rows, columns), mean = samples.shape, np.nanmean(samples, axis=0).ravel()
    flat, factors = samples.reshape(n, -1), [np.identity(rows), np.identity(columns)]
    while True:
        precision, done, spread = np.kron(*factors), np.nan_to_num(flat - mean), np.zeros((len(mean), len(mean)))
        for sample, gaps in zip(done, map(np.flatnonzero, np.isnan(flat)), strict=True):
            covariance = np.linalg.inv(precision[np.ix_(gaps, gaps)])
            sample[gaps] = -covariance @ (precision[gaps] @ sample)
            spread[np.ix_(gaps, gaps)] += covariance
        shift, residual = done.mean(axis=0), 0.0
        scatter = ((done.T @ done + spread) / n - np.outer(shift, shift)).reshape(rows, columns, rows, columns)
        for mode, contraction in enumerate(("iajb,ab->ij", "aibj,ab->ij")):
            gram = np.einsum(contraction, scatter, factors[1 - mode]) / len(factors[1 - mode])
            root = np.linalg.cholesky(factors[mode])
            residual, factors[mode] = max(residual, identity_distance(root.T @ gram @ root)), np.linalg.inv(gram)
        mean = mean + shift
        if residual <= TOL:
            return factors


if __name__ == "__main__":
    job, began = globals()[sys.argv[1]], time.perf_counter()
    job(*sys.argv[2:])
    print(time.perf_counter() - began)
