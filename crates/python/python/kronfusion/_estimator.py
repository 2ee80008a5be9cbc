"""What all estimators share."""

import itertools
import math
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from kronfusion import _inputs, _native
from kronfusion._arrays import Labels, texts
from kronfusion._inference import as_stored
from kronfusion._inputs import DIALECT, LAYOUT, PICKS, Key, KronfusionWarning, Mean, Place, Reading, Running, Samples
from kronfusion._sql import sql

if TYPE_CHECKING:
    import networkx

Array = NDArray[np.float64]
Missing = Literal["error", "drop", "em"] | None
Tails = float | Literal["auto"] | None
Transform = Literal["none", "standardize", "normal_scores"] | None


_CLASSES: dict[str, type["Estimator"]] = {}


class Estimator(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """What all estimators share. Modes and indices count from 0.

    Samples are an array of shape (n, d_1, …, d_L) in memory or on disk; an xarray, MNE Epochs or AnnData; a table of
    pandas, Polars or any library that exports Arrow; or paths, globs or URLs.

    Parameters
    ----------
    mean : "cell", "grand", "zero" or a list of modes, optional
        The mean to subtract: that of each cell, one for all, none, or one for each index of those modes. By default
        "cell", and "grand" for one sample.
    missing : "error", "drop" or "em", default "error"
        "drop" skips the samples that have a missing cell, and gives them NaN as their scores.
        "em" uses their other cells.
    missing_value : float, optional
        A code, such as -9999, that stands for a missing cell as a NaN does.
    tails : float or "auto", optional
        Fits a t with these degrees of freedom, in which outlying samples count for less.
    transform : "none", "standardize" or "normal_scores", optional
        What to do first to the cells that share a mean. Read it back with `get_params`, as the method has its name.
    tol : float, default 1e-6
        The largest residual that counts as converged.
    max_iterations : int, optional
        Stops there, converged or not.
    flatten : bool, default False
        Makes `transform` give a flat row for each sample, as the next step of a `Pipeline` needs.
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
    flatten: bool = False
    _transform: Transform = None
    # The settings of the samples that were fitted, which new samples have too unless they come with their own.
    _settings: tuple[tuple[str, Any], ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "_method"):
            _CLASSES.setdefault(cls._method, cls)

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
        unit: Key = None,
        labels: Labels | None = None,
        **options: Unpack[Reading],
    ) -> Self:
        """Fits the samples, or raises ValueError with the reason why they have no estimate.

        Parameters
        ----------
        X : the samples
        y : not used
        unit : a value for each sample, or the name of a column, optional
            What was sampled independently, such as a subject. The errors and the choice of a graph then count those.
        labels : one list for each mode, optional
        **options
            The command line's flags for an input, such as `names`, `sample`, `modes`, `columns`, `omit` and `where`.
        """
        parameters = {name: value for name, value in self.get_params().items() if name != "flatten"}
        samples = _inputs.prepare(X, options, unit=unit)
        result = _inputs.estimate(self._method, samples, _inputs.options_in_sql(parameters, labels), options)
        self._keep(_native.Model(result.chunk(0)))
        self._labelled_by_hand = labels is not None
        kept = {name: value for name, value in options.items() if name in (*LAYOUT, *DIALECT, *PICKS)}
        self._settings = (*kept.items(), *([("labels", texts(labels))] if kept.keys() & PICKS[1:] else []))
        notes = [f"samples with a NaN or a null cell were dropped: {self.n_dropped_}"] if self.n_dropped_ else []
        for note in notes + self._field("notes").as_py():
            warnings.warn(note, KronfusionWarning, stacklevel=2)
        if not self.converged_:
            warnings.warn(f"max_iterations was reached at residual {self.residual_}", ConvergenceWarning, stacklevel=2)
        return self

    def score_samples(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The log-likelihood of each sample. Its indices are matched to the model's by their labels, or by `labels`."""
        return self._apply(X, labels, options, "log_likelihood")

    def score(self, X: Samples, y: object = None, *, labels: Labels | None = None, **options: Unpack[Reading]) -> float:
        """The mean log-likelihood of the samples. `y` is not used."""
        return float(np.nanmean(self._apply(X, labels, options, "log_likelihood")))

    def mahalanobis(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The squared Mahalanobis distance of each sample from the mean, as scikit-learn's covariances give it."""
        return self._apply(X, labels, options, "mahalanobis") ** 2

    def impute(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The samples with each missing cell at its mean, given the others, in shape (n, d_1, …, d_L)."""
        return self._apply(X, labels, options, "filled").reshape(-1, *self.shape_)

    def transform(self, X: Samples, *, labels: Labels | None = None, **options: Unpack[Reading]) -> Array:
        """The samples whitened by the symmetric root of the precision, in shape (n, d_1, …, d_L) or flat."""
        shape = (self.n_features_in_,) if self.flatten else self.shape_
        return self._apply(X, labels, options, "whitened").reshape(-1, *shape)

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The samples that `transform` turns into these, which may be flat."""
        white = np.asarray(X, dtype=np.float64)
        if white.shape[1:] not in (self.shape_, (self.n_features_in_,)):
            raise ValueError(f"the samples have shape {white.shape[1:]}, but the model has shape {self.shape_}")
        return self._model().unwhiten(white.ravel()).reshape(-1, *self.shape_)

    def fit_transform(self, X: Samples, y: object = None, **options: Any) -> Array:
        """Fits the samples, and whitens them."""
        unit, labels = options.pop("unit", None), options.pop("labels", None)
        # A stream can be read only once, and its source remembers it.
        samples: Any = _inputs.prepare(X, options, unit=unit)
        return self.fit(samples, labels=labels, **options).transform(samples, labels=labels, **options)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[Any]:
        """A name for each cell of a flat sample: the labels of its indices, with commas between."""
        labels = self._field("labels").as_py() or [range(size) for size in self.shape_]
        return np.array([",".join(map(str, cell)) for cell in itertools.product(*labels)], dtype=object)

    def sample(self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None) -> Array:
        """Draws samples from the model."""
        seeds = check_random_state(random_state).randint(2**63, size=n_samples, dtype=np.uint64)
        return self._model().sample(seeds.tolist()).reshape(-1, *self.shape_)

    def edges(self, mode: int | str | None = None) -> pa.Table:
        """Each edge of one mode or of all, strongest first: mode, i, j, source, target and partial_correlation."""
        call = "edges(model)" if (number := self._mode(mode)) is None else f"edges(model, {number + 1})"
        return _inputs.counted_from_zero(sql(f"SELECT {call} FROM m", {"m": self})[0][0].values)

    def to_networkx(self, mode: int | str | None = None) -> "networkx.Graph[str]":
        """The graph of one mode or of all, with every index as a node. An edge's `weight` has no sign."""
        import networkx

        graph: networkx.Graph[str] = networkx.Graph(networkx.parse_graphml(self._model().graphml(self._mode(mode))))
        networkx.set_node_attributes(graph, {node: index - 1 for node, index in graph.nodes(data="index")}, "index")
        return graph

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
        # A model that was given, and not fitted, goes to the estimator of its kind.
        by_kind = {"product": "flip_flop", "sum": "teralasso", "sylvester": "sylvester"}
        estimator = _CLASSES.get(stored["method"].as_py(), _CLASSES[by_kind[stored["kind"].as_py()]])()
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

    def report(
        self, path: Place, *, tests: pa.Table | None = None, title: str | None = None, overwrite: bool = False
    ) -> None:
        """Writes the page that `kronfusion report` writes. It marks the edges that pass the `tests` of `edge_tests`."""
        with _inputs.session({}) as session:
            page = self._model().report(title or type(self).__name__, True, None if tests is None else as_stored(tests))
            session.write_text(page, _inputs.place(path), overwrite)

    @property
    def model_(self) -> pa.Table:
        """The model as it is stored, with the whole account of the fit."""
        check_is_fitted(self)
        return pa.table(self._stored)

    @property
    def precisions_(self) -> list[Array]:
        """The factor of each mode. The precision is their Kronecker product, their Kronecker sum, or its square."""
        factors = zip(self._field("precision"), self.shape_, strict=True)
        return [factor.values.to_numpy().reshape(size, size) for factor, size in factors]

    @property
    def partial_correlations_(self) -> list[Array]:
        """For each mode, the correlation of each two indices given all other cells, with ones on the diagonal."""
        factors, is_product = self.precisions_, self._field("kind").as_py() == "product"
        levels = [0.0 if is_product else np.diag(factor).mean() for factor in factors]
        scales = [np.sqrt(np.diag(factor) + sum(levels) - own) for factor, own in zip(factors, levels, strict=True)]
        pairs = zip(factors, scales, strict=True)
        return [np.where(np.eye(len(own)), 1.0, 0.0 - factor / np.outer(own, own)) for factor, own in pairs]

    @property
    def errors_(self) -> list[float] | None:
        """The Fisher-Rao error of each factor, from leaving units out; None for too few units, or without a product."""
        return list(errors.as_py()) if (errors := self._field("errors")).is_valid else None

    @property
    def n_features_in_(self) -> int:
        """The number of cells in a sample."""
        return math.prod(self.shape_)

    @cached_property
    def covariances_(self) -> list[Array]:
        """The inverse of each factor. For a model that is no product, the mode Grams that it expects."""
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
        tags.input_tags.sparse = True
        return tags

    def _repr_html_inner(self) -> str:
        fitted = self.__sklearn_is_fitted__()
        return self._model().report(repr(self), False, None) if fitted else str(super()._repr_html_inner())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_inner()}

    def _keep(self, model: _native.Model) -> None:
        self._stored = pa.record_batch(model.stored())
        self.__dict__.pop("covariances_", None)

    def _field(self, name: str) -> pa.Scalar:
        return self.model_[0][0][name]

    def _model(self) -> _native.Model:
        return _native.Model(self.model_[0].chunk(0))

    def _mode(self, mode: int | str | None) -> int | None:
        names = self._field("mode_names").as_py() or []
        mode = names.index(mode) if mode in names else mode
        if mode is not None and mode not in range(len(self.shape_)):
            raise ValueError(f"mode is from 0 to {len(self.shape_) - 1}, not {mode!r}")
        return None if mode is None else int(mode)

    def _apply(self, samples: Samples, labels: Labels | None, options: Reading, wanted: str) -> Array:
        missing = "em" if wanted == "filled" else self.missing
        model, own = (
            self._model(),
            _inputs.options_in_sql({"missing": missing, "missing_value": self.missing_value}, labels),
        )
        is_alike = not options.keys() & LAYOUT and (_inputs.is_table(samples) or hasattr(samples, "dims"))
        known = {name: value for name, value in self._settings if is_alike or name not in (*LAYOUT, *DIALECT)}
        prepared = _inputs.prepare(samples, known | dict(options))
        with _inputs.session(options, Reading) as session:
            try:
                values, note = session.score(prepared.source, _inputs.to_json(prepared.settings), model, wanted, own)
            except ValueError as error:
                # Samples that have tensors of their own, or that lack the omitted cells already, need no settings.
                given = {
                    name: value for name, value in prepared.settings.items() if name in options or name not in known
                }
                if given.keys() == prepared.settings.keys():
                    raise
                try:
                    values, note = session.score(prepared.source, _inputs.to_json(given), model, wanted, own)
                except ValueError:
                    raise error from None
        if note and not self._labelled_by_hand:
            warnings.warn(note, KronfusionWarning, stacklevel=3)
        return values
