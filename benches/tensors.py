"""Tensor algebra in NumPy. Arrays of samples have shape (n, d_1, ..., d_L), and modes count from 0."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def apply(matrix: Array, samples: Array, mode: int) -> Array:
    """The samples with each fibre of a mode multiplied by a matrix."""
    size, stride = samples.shape[mode + 1], math.prod(samples.shape[mode + 2 :])
    flat = samples.reshape(-1, size) @ matrix.T if stride == 1 else np.matmul(matrix, samples.reshape(-1, size, stride))
    return flat.reshape(samples.shape)


def apply_all(matrices: list[Array], samples: Array) -> Array:
    for mode, matrix in enumerate(matrices):
        samples = apply(matrix, samples, mode)
    return samples


def fibre_sum(samples: Array, mode: int) -> Array:
    """The sum of the outer products of a mode's fibres."""
    unfolded = samples.swapaxes(mode + 1, -1).reshape(-1, samples.shape[mode + 1])
    return np.dot(unfolded.T, unfolded)  # type: ignore[no-any-return]


def mode_grams(samples: Array) -> list[Array]:
    return [fibre_sum(samples, mode) * (size / samples.size) for mode, size in enumerate(samples.shape[1:])]


def centred(samples: Array) -> Array:
    """In f64, less the cell means, or less the grand mean if there is one sample."""
    return samples - samples.mean(axis=0 if len(samples) > 1 else None, dtype=np.float64)  # type: ignore[no-any-return]


def sum_grid(vectors: list[Array]) -> Array:
    """The eigenvalues of a Kronecker sum, as a tensor."""
    return np.asarray(sum(np.ix_(*vectors)))


def expected_grams(factors: list[Array]) -> tuple[list[Array], float] | None:
    """The mode Grams and the mean log eigenvalue of a sum model, unless it is not positive definite."""
    values, vectors = zip(*map(np.linalg.eigh, factors), strict=True)
    if sum(value[0] for value in values) <= 0:
        return None
    grid = sum_grid(list(values))
    variances, modes = np.reciprocal(grid), set(range(grid.ndim))
    marginals = [variances.mean(axis=tuple(modes - {mode})) for mode in range(grid.ndim)]
    return [(u * w) @ u.T for u, w in zip(vectors, marginals, strict=True)], float(np.log(grid).mean())


def lasso_residual(factor: Array, gradient: Array, gram: Array, rho: float) -> float:
    """The largest entry of a mode's least subgradient, on the correlation scale."""
    least = np.where(factor == 0, gradient - gradient.clip(-rho, rho), gradient + np.copysign(rho, factor))
    least.flat[:: len(least) + 1] = gradient.diagonal()
    scales = gram.diagonal() ** -0.5
    return float((np.abs(least) * scales * scales[:, None]).max())


def sum_residual(factors: list[Array], grams: list[Array], rho: list[float]) -> float:
    if (expected := expected_grams(factors)) is None:
        return math.inf
    return max(lasso_residual(f, s - w, s, r) for f, s, w, r in zip(factors, grams, expected[0], rho, strict=True))


def sylvester_terms(factors: list[Array], samples: Array) -> tuple[float, list[Array]]:
    """Half the mean square of A x, and its gradient in each factor."""
    images = np.asarray(sum(apply(factor, samples, mode) for mode, factor in enumerate(factors)))
    gradients = []
    for mode, factor in enumerate(factors):
        ours, theirs = (values.swapaxes(mode + 1, -1).reshape(-1, len(factor)) for values in (samples, images))
        products = ours.T @ theirs
        gradients.append((products + products.T) * (len(factor) / samples.size / 2))
    return float(np.vdot(images, images)) / samples.size / 2, gradients


def sylvester_residual(factors: list[Array], samples: Array, rho: list[float]) -> float:
    if (expected := expected_grams(factors)) is None:
        return math.inf
    terms = zip(factors, sylvester_terms(factors, samples)[1], expected[0], mode_grams(samples), rho, strict=True)
    return max(lasso_residual(f, g - w, np.sqrt(np.abs(s)), r) for f, g, w, s, r in terms)


def product_residual(factors: list[Array], samples: Array) -> float:
    """The flip-flop residual on centred samples."""
    white = apply_all([np.linalg.cholesky(factor, upper=True) for factor in factors], samples)
    return max(identity_distance(gram) for gram in mode_grams(white))


def identity_distance(gram: Array) -> float:
    return float(np.linalg.norm(gram - np.identity(len(gram)))) / math.sqrt(len(gram))
