"""Is this edge real, do the groups differ, and does the model fit?

Each function takes samples as `Estimator.fit` does, with its keywords. It also takes the parameters of `FlipFlop`, such
as `missing="em"`. A `unit` is what was sampled independently, such as a subject: a value for each sample, or the name
of a column. By default each sample is one.
"""

import warnings
from typing import Any

import pyarrow as pa

from kronfusion import _inputs, _native
from kronfusion._inputs import Key, KronfusionWarning, Place, Reading, Samples


def _result(method: str, samples: Samples, group: Key, unit: Key, given: dict[str, Any]) -> pa.Scalar:
    reading: Any = {name: given.pop(name) for name in given.keys() & Reading.__annotations__.keys()}
    options = _inputs.options_in_sql(given, given.get("labels"))
    return _inputs.estimate(method, _inputs.prepare(samples, reading, group, unit), options, reading)[0]


def _tests(result: pa.Scalar) -> pa.Table:
    table = _inputs.counted_from_zero(result.values)
    if table["errors_from"][:1].to_pylist() == ["model"]:
        message = "with fewer than 8 units the errors are the model's, which on real samples are often far too small"
        warnings.warn(message, KronfusionWarning, stacklevel=3)
    return table


def edge_tests(X: Samples, *, unit: Key = None, **options: Any) -> pa.Table:
    """Tests whether each partial correlation is zero.

    Returns a row for each pair of indices in each mode, with its `partial_correlation`, `standard_error`, `p_value` and
    `q_value`. Of the pairs with a q-value of at most 0.05, expect about 5% to be false.

    >>> x = np.random.default_rng(0).normal(size=(200, 3, 4)).cumsum(axis=1)
    >>> [(row["i"], row["j"]) for row in kronfusion.edge_tests(x).to_pylist() if row["q_value"] <= 0.01]
    [(0, 1), (1, 2)]
    """
    return _tests(_result("edge_tests", X, None, unit, options))


def edge_differences(X: Samples, group: Key, *, unit: Key = None, **options: Any) -> pa.Table:
    """Tests whether each partial correlation is the same in two groups. A unit may be in both.

    Returns the rows of `edge_tests`, with a `difference`: the group that sorts last, less the other.

    >>> x = np.random.default_rng(0).normal(size=(200, 3, 4))
    >>> min(kronfusion.edge_differences(x, np.arange(200) % 2)["q_value"].to_pylist()) > 0.01
    True
    """
    if group is None:
        raise ValueError("group is a value for each sample, or the name of a column")
    return _tests(_result("edge_differences", X, group, unit, options))


def separability(X: Samples, *, unit: Key = None, **options: Any) -> dict[str, Any]:
    """Tests whether the covariance is a Kronecker product.

    Returns the `p_value`, and the `misfit`: the relative size of what no product explains.

    >>> kronfusion.separability(np.random.default_rng(0).normal(size=(200, 3, 4)))["misfit"] < 0.2
    True
    """
    return dict(_result("separability", X, None, unit, options).as_py())


def compare_models(X: Samples, *, unit: Key = None, **options: Any) -> pa.Table:
    """Measures how well each estimator, and two plain baselines, predict units that they have not seen.

    Returns a row for each, best first, with its `log_likelihood` per cell and the `standard_error` of that.

    >>> x = np.random.default_rng(0).normal(size=(200, 3, 4)).cumsum(axis=1)
    >>> kronfusion.compare_models(x)["method"][-1].as_py()
    'independent cells'
    """
    return pa.Table.from_struct_array(_result("compare_models", X, None, unit, options).values)


def as_stored(tests: pa.Table) -> pa.RecordBatch:
    """Tests as SQL counts them."""
    columns = {name: tests[name].combine_chunks() for name in tests.column_names}
    return pa.record_batch(columns | {name: pa.array(tests[name].to_numpy() + 1) for name in ("mode", "i", "j")})


def report_tests(tests: pa.Table, path: Place, *, title: str = "Tests", overwrite: bool = False) -> None:
    """Writes a page that draws the edges or the differences that pass."""
    with _inputs.session({}) as session:
        session.write_text(_native.report_tests(title, as_stored(tests)), _inputs.place(path), overwrite)
