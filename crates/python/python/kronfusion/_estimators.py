"""The estimators, in the manner of scikit-learn."""

import json
import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from kronfusion import _inputs, _native
from kronfusion._inputs import Labels, Place, Reading, Running, Samples
from kronfusion._sql import sql

Array = NDArray[np.float64]
Mean = Literal["cell", "grand", "zero"] | int | Sequence[int] | None
Missing = Literal["error", "drop", "em"] | None
Tails = float | Literal["auto"] | None
Transform = Literal["none", "standardize", "normal_scores"] | None


class Estimator(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """What all estimators share. Modes and indices count from 0.

    Samples are an array of shape (n, d_1, …, d_L), an Arrow table or stream, or Parquet paths, globs or URLs.

    Parameters
    ----------
    mean : the mean to subtract: that of each "cell", one "grand" mean, "zero", or the modes whose indices each get
        their own. By default "cell", and "grand" for one sample.
    missing : "drop" skips the samples that have a NaN or a null cell, and gives them NaN as their scores.
    tol : the largest residual that counts as converged.
    max_iterations : stop there, converged or not.
    """

    _method: ClassVar[str]
    _stored: pa.RecordBatch
    # Whoever labelled the samples of the fit by hand knows their order, and needs no warning about it.
    _labelled_by_hand: bool = False
    mean: Mean
    missing: Missing
    # An estimator that release 0.1.0 pickled has none of these of its own.
    missing_value: float | None = None
    tails: Tails = None
    _transform: Transform = None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters. That named `transform` is kept apart from the method of the same name."""
        return dict(super().get_params(deep)) | {"transform": self._transform}

    def set_params(self, **params: Any) -> Self:
        """Changes parameters."""
        self._transform = params.pop("transform", self._transform)
        super().set_params(**params)
        return self

    def fit(
        self,
        X: Samples,
        y: object = None,
        *,
        labels: Labels | None = None,
        names: Sequence[str] | None = None,
        **options: Unpack[Reading],
    ) -> Self:
        """Fits the samples, or raises ValueError with the reason why they have no estimate. `y` is not used.

        `labels` has one list per mode, and `names` names the modes of an array.
        """
        settings = self.get_params() | {"mean": _counted_from_one(self.mean), "labels": _inputs.texts(labels)}
        settings = {"edges" if name == "n_edges" else name: value for name, value in settings.items()}
        with _inputs.session(options, Reading) as session:
            model = session.fit(_inputs.source(X, names), _inputs.layout(options), self._method, _json(settings))
        self._keep(model)
        self._labelled_by_hand = labels is not None
        if self.n_dropped_:
            warnings.warn(f"samples with a NaN or a null cell were dropped: {self.n_dropped_}", stacklevel=2)
        for note in self._field("notes").as_py():
            warnings.warn(note, stacklevel=2)
        if not self.converged_:
            warnings.warn(f"max_iterations was reached at residual {self.residual_}", ConvergenceWarning, stacklevel=2)
        return self

    def score_samples(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The log-likelihood of each sample. Its indices are matched to the model's by their labels, or by `labels`."""
        return self._apply(X, labels, options, "log_likelihood")

    def score(self, X: Samples, y: object = None, *, labels: Labels | None = None, **options: Unpack[Reading]) -> float:
        """The mean log-likelihood of the samples. `y` is not used."""
        return float(np.nanmean(self._apply(X, labels, options, "log_likelihood")))

    def transform(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The samples whitened by the symmetric root of the precision, in shape (n, d_1, …, d_L)."""
        return self._apply(X, labels, options, "whitened").reshape(-1, *self.shape_)

    def impute(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The samples with each missing cell at its mean, given the others, in shape (n, d_1, …, d_L)."""
        return self._apply(X, labels, options, "filled").reshape(-1, *self.shape_)

    def fit_transform(self, X: Samples, y: object = None, **options: Any) -> Array:
        """Fits the samples, and whitens them."""
        # A stream can be read only once, and its source remembers it.
        source: Any = _inputs.source(X, options.pop("names", None))
        return self.fit(source, **options).transform(source, **options)

    def sample(self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None) -> Array:
        """Draws samples from the model."""
        seeds = check_random_state(random_state).randint(2**63, size=n_samples, dtype=np.uint64)
        return self._model().sample(seeds.tolist()).reshape(-1, *self.shape_)

    def edges(self, mode: int | str | None = None) -> pa.Table:
        """Each edge of one mode or of all, strongest first: mode, i, j, source, target and partial_correlation."""
        names = self._field("mode_names").as_py() or []
        mode = names.index(mode) if mode in names else mode
        if mode is not None and mode not in range(len(self.shape_)):
            raise ValueError(f"mode is from 0 to {len(self.shape_) - 1}, not {mode!r}")
        call = "edges(model)" if mode is None else f"edges(model, {int(mode) + 1})"
        edges = pa.Table.from_struct_array(sql(f"SELECT {call} FROM m", {"m": self})[0][0].values)
        for at, name in enumerate(("mode", "i", "j")):
            edges = edges.set_column(at, name, pa.array(edges[name].to_numpy() - 1))
        return edges

    def save(self, path: Place, *, overwrite: bool = False) -> None:
        """Writes the model file that the command line writes."""
        with _inputs.session({}) as session:
            session.write(_inputs.source(self.model_), _inputs.place(path), overwrite)

    @classmethod
    def load(cls, path: Place, *, where: str | None = None, **options: Unpack[Running]) -> Self:
        """Reads a model file. `where` is a condition in SQL that picks one group, such as "site = 'north'"."""
        with _inputs.session(options) as session:
            model = session.load(_inputs.place(path), where)
        stored = pa.record_batch(model.stored())[0][0]
        named = {kind._method: kind for kind in (FlipFlop, TeraLasso, Gemini, Tlasso)}
        estimator = named.get(stored["method"].as_py(), TeraLasso if stored["kind"].as_py() == "sum" else FlipFlop)()
        if not isinstance(estimator, cls):
            raise ValueError(f"{path} has a {type(estimator).__name__} model; read it with kronfusion.load")
        names = ("penalty", "rho", "shrinkage", "tails", "transform")
        settings = {name: stored[name].as_py() for name in names if stored[name].is_valid}
        settings |= {"missing": "em"} if stored["missing_cells"].is_valid else {}
        mean = stored["centring"].as_py()
        settings["mean"] = [int(mode) - 1 for mode in mean.split(",")] if mean and mean[0].isdigit() else mean
        estimator.set_params(**{name: value for name, value in settings.items() if name in estimator.get_params()})
        estimator._keep(model)
        return estimator

    def report(self, path: Place, *, title: str | None = None, overwrite: bool = False) -> None:
        """Writes the page that `kronfusion report` writes."""
        with _inputs.session({}) as session:
            page = self._model().report(title or type(self).__name__, True)
            session.write_text(page, _inputs.place(path), overwrite)

    @property
    def model_(self) -> pa.Table:
        """The model as it is stored, with the whole account of the fit."""
        check_is_fitted(self)
        return pa.table(self._stored)

    @property
    def precisions_(self) -> list[Array]:
        """The factor of each mode. The precision is their Kronecker product, or for TeraLasso their Kronecker sum."""
        factors = zip(self._field("precision"), self.shape_, strict=True)
        return [factor.values.to_numpy().reshape(size, size) for factor, size in factors]

    @cached_property
    def covariances_(self) -> list[Array]:
        """The inverse of each factor. For TeraLasso, whose covariance has none, the mode Grams that it expects."""
        matrices = zip(self._model().covariances(), self.shape_, strict=True)
        return [matrix.reshape(size, size) for matrix, size in matrices]

    @property
    def mean_(self) -> Array:
        """The mean, in the shape of a sample."""
        mean = self._field("mean").values.to_numpy()
        return np.broadcast_to(mean.reshape(self.shape_) if mean.size > 1 else mean, self.shape_)

    @property
    def shape_(self) -> tuple[int, ...]:
        """The shape of a sample."""
        return tuple(self._field("shape").as_py())

    @property
    def n_samples_(self) -> int:
        """The number of samples that were used."""
        return int(self._field("n").as_py())

    @property
    def n_dropped_(self) -> int:
        """The number of samples that `missing="drop"` left out."""
        return int(self._field("dropped").as_py() or 0)

    @property
    def n_iter_(self) -> int:
        """The iterations of the solver."""
        return int(self._field("iterations").as_py())

    @property
    def converged_(self) -> bool:
        """Whether the residual of this very model is within `tol`."""
        return bool(self._field("converged").as_py())

    @property
    def residual_(self) -> float:
        """How far the model is from its optimality conditions."""
        residual = self._field("residual")
        return float(residual.as_py()) if residual.is_valid else math.nan

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_stored")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array, tags.input_tags.allow_nan = True, self.missing in ("drop", "em")
        return tags

    def _repr_html_inner(self) -> str:
        fitted = self.__sklearn_is_fitted__()
        return self._model().report(repr(self), False) if fitted else str(super()._repr_html_inner())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}

    def _keep(self, model: _native.Model) -> None:
        self._stored = pa.record_batch(model.stored())
        self.__dict__.pop("covariances_", None)

    def _field(self, name: str) -> pa.Scalar:
        return self.model_[0][0][name]

    def _model(self) -> _native.Model:
        return _native.Model(self.model_[0].chunk(0))

    def _apply(self, samples: Samples, labels: Labels | None, options: Reading, wanted: str) -> Array:
        given = {"missing": self.missing, "missing_value": self.missing_value, "labels": _inputs.texts(labels)}
        model, settings = self._model(), _json(given | ({"missing": "em"} if wanted == "filled" else {}))
        with _inputs.session(options, Reading) as session:
            values, note = session.score(_inputs.source(samples), _inputs.layout(options), model, wanted, settings)
        if note and not self._labelled_by_hand:
            warnings.warn(note, stacklevel=3)
        return values


class FlipFlop(Estimator):
    """The maximum-likelihood tensor normal model, whose precision is a Kronecker product.

    Parameters
    ----------
    shrinkage : the weight, from 0 to 1, of the cell variances in the scatter. Any above 0 gives an estimate.
    updates : "cyclic" or "greedy" follows a published algorithm step for step.

    The others are those of `Estimator`.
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
        updates: Literal["cyclic", "greedy"] | None = None,
    ) -> None:
        self.shrinkage, self.mean, self.missing = shrinkage, mean, missing
        self.tol, self.max_iterations, self.updates = tol, max_iterations, updates
        self.missing_value, self.tails, self._transform = missing_value, tails, transform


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
    ) -> None:
        """By default BIC chooses the graph, and the edges are not shrunk: that is the `penalty` "count".

        `n_edges` asks for so many edges instead, and `rho` is the size of any other penalty, by default the lasso.
        Both are one number for all modes, or one for each. The other parameters are those of `Estimator`.
        """
        self.rho, self.n_edges, self.mean, self.missing = rho, n_edges, mean, missing
        self.penalty, self.tol, self.max_iterations = penalty, tol, max_iterations
        self.missing_value, self.tails, self._transform = missing_value, tails, transform

    @property
    def rho_(self) -> list[float]:
        """The size of the penalty in each mode; empty where edges were counted."""
        return list(self._field("rho").as_py() or [])


class TeraLasso(_Sparse):
    """A sparse model whose precision is a Kronecker sum. `rho` is in the units of the samples' variance."""

    _method = "teralasso"


class Gemini(_Sparse):
    """A sparse Kronecker product model, from one scan. `rho` is on the scale of correlations."""

    _method = "gemini"

    @classmethod
    def _get_param_names(cls) -> list[str]:
        return [name for name in super()._get_param_names() if name != "tails"]


class Tlasso(_Sparse):
    """A sparse Kronecker product model that whitens the other modes in turn. `rho` is on the scale of correlations."""

    _method = "tlasso"


load = Estimator.load

# Pickles and documentation name the public place.
for _kind in (Estimator, FlipFlop, TeraLasso, Gemini, Tlasso):
    _kind.__module__ = "kronfusion"


def _counted_from_one(mean: Mean) -> object:
    if mean is None or (isinstance(mean, str) and mean.isalpha()):
        return mean
    modes = np.atleast_1d(mean)
    if modes.dtype.kind not in "iu" or modes.min() < 0:
        raise ValueError(f"mean is 'cell', 'grand', 'zero' or a list of modes from 0, not {mean!r}")
    return modes + 1


def _json(settings: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, and as text they fail the check of their option."""
    text = json.dumps(settings, default=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value))
    return json.dumps(json.loads(text, parse_constant=str))
