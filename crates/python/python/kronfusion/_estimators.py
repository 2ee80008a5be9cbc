"""The estimators, in the manner of scikit-learn."""

from collections.abc import Sequence
from typing import Literal

from kronfusion._estimator import Estimator, Missing, Tails, Transform
from kronfusion._inputs import Mean


class FlipFlop(Estimator):
    """The maximum-likelihood tensor normal model, whose precision is a Kronecker product.

    Parameters
    ----------
    shrinkage : float or "auto", default 0
        The weight, from 0 to 1, of the cell variances in the scatter. Any above 0 gives an estimate.
    updates : "cyclic" or "greedy", optional
        Follows a published algorithm step for step.
    mean, missing, missing_value, tails, transform, tol, max_iterations, flatten
        As `Estimator` has them.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 3, 4)).cumsum(axis=1)
    >>> kronfusion.FlipFlop().fit(x).partial_correlations_[0][0, 1].round(1).item()
    0.5
    """

    _method = "flip_flop"

    def __init__(
        self,
        shrinkage: float | Literal["auto"] = 0.0,
        *,
        mean: Mean = None,
        missing: Missing = "error",
        missing_value: float | None = None,
        tails: Tails = None,
        transform: Transform = None,
        tol: float = 1e-6,
        max_iterations: int | None = None,
        flatten: bool = False,
        updates: Literal["cyclic", "greedy"] | None = None,
    ) -> None:
        self.shrinkage, self.mean, self.missing = shrinkage, mean, missing
        self.tol, self.max_iterations, self.updates = tol, max_iterations, updates
        self.missing_value, self.tails, self._transform, self.flatten = missing_value, tails, transform, flatten


class _Sparse(Estimator):
    # An estimator that release 0.1.0 pickled has none of its own.
    penalty: str | None = None

    def __init__(
        self,
        rho: float | Sequence[float] | None = None,
        *,
        n_edges: int | Sequence[int] | None = None,
        penalty: Literal["count", "lasso", "scad", "mcp"] | None = None,
        mean: Mean = None,
        missing: Missing = "error",
        missing_value: float | None = None,
        tails: Tails = None,
        transform: Transform = None,
        tol: float = 1e-6,
        max_iterations: int | None = None,
        flatten: bool = False,
    ) -> None:
        self.rho, self.n_edges, self.mean, self.missing = rho, n_edges, mean, missing
        self.penalty, self.tol, self.max_iterations = penalty, tol, max_iterations
        self.missing_value, self.tails, self._transform, self.flatten = missing_value, tails, transform, flatten

    @property
    def rho_(self) -> list[float]:
        """The size of the penalty in each mode; empty where edges were counted."""
        return list(self._field("rho").as_py() or [])


class TeraLasso(_Sparse):
    """A sparse model whose precision is a Kronecker sum.

    Parameters
    ----------
    rho : float or one for each mode, optional
        The size of the penalty, in the units of the samples' variance.
        By default BIC chooses the graph, and no edge is shrunk.
    n_edges : int or one for each mode, optional
        Asks for so many edges instead.
    penalty : "count", "lasso", "scad" or "mcp", optional
        By default the count, or with `rho` the lasso.
    mean, missing, missing_value, tails, transform, tol, max_iterations, flatten
        As `Estimator` has them.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 3, 4)).cumsum(axis=1)
    >>> sorted(kronfusion.TeraLasso(n_edges=[2, 0]).fit(x).edges()["j"].to_pylist())
    [1, 2]
    """

    _method = "teralasso"


class Sylvester(_Sparse):
    """A sparse model whose precision is the square of a Kronecker sum.

    Parameters
    ----------
    rho : float or one for each mode, optional
        The size of the penalty, in the units of the samples' standard deviation.
        By default BIC chooses the graph, and no edge is shrunk.
    n_edges : int or one for each mode, optional
        Asks for so many edges instead.
    penalty : "count", "lasso", "scad" or "mcp", optional
        By default the count, or with `rho` the lasso.
    mean, missing, missing_value, tails, transform, tol, max_iterations, flatten
        As `Estimator` has them.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 3, 4)).cumsum(axis=1)
    >>> sorted(kronfusion.Sylvester(n_edges=[2, 0]).fit(x).edges()["j"].to_pylist())
    [1, 2]
    """

    _method = "sylvester"


class Gemini(_Sparse):
    """A sparse Kronecker product model, from one scan.

    Parameters
    ----------
    rho : float or one for each mode, optional
        The size of the penalty, on the scale of correlations.
        By default BIC chooses the graph, and no edge is shrunk.
    n_edges : int or one for each mode, optional
        Asks for so many edges instead.
    penalty : "count", "lasso", "scad" or "mcp", optional
        By default the count, or with `rho` the lasso.
    mean, missing, missing_value, transform, tol, max_iterations, flatten
        As `Estimator` has them.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 3, 4)).cumsum(axis=1)
    >>> sorted(kronfusion.Gemini(n_edges=[2, 0]).fit(x).edges()["j"].to_pylist())
    [1, 2]
    """

    _method = "gemini"

    def __init__(
        self,
        rho: float | Sequence[float] | None = None,
        *,
        n_edges: int | Sequence[int] | None = None,
        penalty: Literal["count", "lasso", "scad", "mcp"] | None = None,
        mean: Mean = None,
        missing: Literal["error", "drop"] | None = "error",
        missing_value: float | None = None,
        transform: Transform = None,
        tol: float = 1e-6,
        max_iterations: int | None = None,
        flatten: bool = False,
    ) -> None:
        self.rho, self.n_edges, self.mean, self.missing = rho, n_edges, mean, missing
        self.penalty, self.tol, self.max_iterations = penalty, tol, max_iterations
        self.missing_value, self._transform, self.flatten = missing_value, transform, flatten


class Tlasso(_Sparse):
    """A sparse Kronecker product model that whitens the other modes in turn.

    Parameters
    ----------
    rho : float or one for each mode, optional
        The size of the penalty, on the scale of correlations.
        By default BIC chooses the graph, and no edge is shrunk.
    n_edges : int or one for each mode, optional
        Asks for so many edges instead.
    penalty : "count", "lasso", "scad" or "mcp", optional
        By default the count, or with `rho` the lasso.
    mean, missing, missing_value, tails, transform, tol, max_iterations, flatten
        As `Estimator` has them.

    Examples
    --------
    >>> x = np.random.default_rng(0).normal(size=(500, 3, 4)).cumsum(axis=1)
    >>> sorted(kronfusion.Tlasso(n_edges=[2, 0]).fit(x).edges()["j"].to_pylist())
    [1, 2]
    """

    _method = "tlasso"


load = Estimator.load

# Pickles and documentation name the public place.
for _kind in (Estimator, FlipFlop, TeraLasso, Sylvester, Gemini, Tlasso):
    _kind.__module__ = "kronfusion"
