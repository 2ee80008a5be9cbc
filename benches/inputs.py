"""Seeded samples, written as PyArrow writes them by default."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tensors import Array, apply_all, sum_grid


@dataclass(frozen=True)
class Workload:
    """`source` is `product`, `mixed` (two products, so not separable), or the graph of a sum model."""

    name: str
    shape: tuple[int, ...]
    n: int
    source: str
    dtype: str = "float32"
    codec: str = "snappy"
    # The precision is this power of the Kronecker sum.
    power: int = 1

    def draw(self) -> Array:
        random = np.random.default_rng(1)
        if self.source in ("chain", "random"):
            return sum_model_samples([graph(self.source, d, random) for d in self.shape], self.n, random, self.power)
        samples = 3 + sum(product_noise(self.shape, self.n, random) for _ in range(1 + (self.source == "mixed")))
        return np.asarray(np.rint(samples * 4000) if self.dtype == "int16" else samples, dtype=self.dtype)

    def file(self, folder: Path) -> Path:
        path = folder / f"{self.name}.parquet"
        if not path.exists():
            samples = self.draw()
            rows = max(1, 2**24 // samples[0].nbytes)
            pq.write_table(pa.table({"x": tensor_column(samples)}), path, row_group_size=rows, compression=self.codec)
        return path


def product_noise(shape: tuple[int, ...], n: int, random: np.random.Generator) -> Array:
    """A tensor normal whose factors have random eigenvectors and condition number 1000."""
    roots = [np.linalg.qr(random.normal(size=(d, d))).Q * np.geomspace(1e-3, 1, d) ** 0.5 for d in shape]
    return apply_all(roots, random.normal(size=(n, *shape)))


def graph(kind: str, d: int, random: np.random.Generator) -> Array:
    """The precision of an autoregression with coefficient 0.9, or a shifted Laplacian of d random edges."""
    if kind == "chain":
        innovations = np.identity(d) - 0.9 * np.eye(d, k=-1)
        innovations[0, 0] = math.sqrt(1 - 0.81)
        return innovations.T @ innovations
    incidence = np.zeros((d, d))
    for row in incidence:
        row[random.choice(d, size=2, replace=False)] = math.sqrt(random.uniform(0.2, 0.4)) * np.array([1, -1])
    return incidence.T @ incidence + np.identity(d) / 4


def sum_model_samples(factors: list[Array], n: int, random: np.random.Generator, power: int = 1) -> Array:
    values, vectors = zip(*map(np.linalg.eigh, factors), strict=True)
    grid = sum_grid(list(values))
    return apply_all(list(vectors), random.normal(size=(n, *grid.shape)) * grid ** (-power / 2))


def penalties(samples: Array, power: int = 1) -> list[float]:
    """0.7 sqrt(log p / (n m_k)) times the variance of centred samples, or their deviation for a power of 2."""
    unit: float = 0.7 * np.mean(np.square(samples)) ** (1 / power) * math.sqrt(math.log(samples[0].size) / samples.size)
    return [float(unit) * math.sqrt(d) for d in samples.shape[1:]]


def tensor_column(samples: Array) -> pa.Array:
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(samples))


def read(path: Path | str) -> Array:
    return np.concatenate([chunk.to_numpy_ndarray() for chunk in pq.read_table(path, columns=["x"])["x"].chunks])


SCANS = [
    Workload("tiny", (4, 6), 2_000_000, "product"),
    Workload("cube", (16, 16, 16), 12_000, "product"),
    Workload("cube-mixed", (12, 16, 20), 6_000, "mixed"),
    Workload("eeg", (64, 256), 3_000, "product"),
    Workload("eeg-mixed", (32, 128), 6_000, "mixed"),
    Workload("order4", (8, 8, 12, 24), 2_000, "product"),
    Workload("single", (256, 256, 256), 1, "product"),
]
VARIETY = [
    Workload("odd-small", (5, 7), 1_000_000, "product"),
    Workload("odd-matrix", (61, 200), 2_500, "product"),
    Workload("odd-cube", (14, 18, 15), 9_000, "mixed"),
    Workload("cube-f64", (16, 16, 16), 6_000, "product", "float64"),
    Workload("cube-i16", (16, 16, 16), 6_000, "product", "int16"),
    Workload("cube-zstd", (16, 16, 16), 6_000, "product", codec="zstd"),
]
SOLVES = [
    Workload("random-200", (200, 200), 1, "random"),
    Workload("random-1000", (1000, 1000), 5, "random"),
    Workload("chain-200", (200, 200), 10, "chain"),
    Workload("chain-500", (500, 300), 3, "chain"),
    Workload("random-cube", (100, 100, 100), 1, "random"),
    Workload("chain-order4", (40, 40, 40, 40), 1, "chain"),
]
SQUARES = [
    Workload("squared-random", (100, 150), 20, "random", power=2),
    Workload("squared-chain", (40, 100), 200, "chain", power=2),
    Workload("squared-many", (16, 24), 20_000, "chain", power=2),
    Workload("squared-cube", (30, 30, 30), 30, "random", power=2),
    Workload("squared-order4", (10, 12, 14, 16), 50, "chain", power=2),
]
