"""SQL, here or in a context of the datafusion package, and Parquet files to run it on."""

import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import pyarrow as pa
from numpy.typing import ArrayLike

from kronfusion import _arrays, _inputs, _native
from kronfusion._arrays import Labels
from kronfusion._inputs import Place, Running, Samples

if TYPE_CHECKING:
    from datafusion import SessionContext

    from kronfusion._estimator import Estimator


def sql(
    query: str,
    tables: "Mapping[str, Samples | Estimator] | None" = None,
    *,
    overwrite: bool = False,
    **options: Unpack[Running],
) -> pa.Table:
    """Runs statements, in which FROM 'path' reads a file, and returns the result of the last.

    `tables` gives names to anything that `fit` takes. An array has the column x, and a fitted estimator the column
    model. A COPY replaces nothing without `overwrite`. The query can read whatever this process can.
    """
    sources = {
        name: _inputs.source(table.model_ if hasattr(type(table), "model_") else table)  # type: ignore[union-attr]
        for name, table in (tables or {}).items()
    }
    with _inputs.session(options) as session:
        return pa.table(session.sql(query, sources, overwrite))


def write_parquet(
    array: ArrayLike,
    path: Place,
    *,
    column: str = "x",
    names: Sequence[str] | None = None,
    labels: Labels | None = None,
    keys: Mapping[str, ArrayLike] | None = None,
    overwrite: bool = False,
) -> None:
    """Writes samples of shape (n, d_1, …, d_L) to a file or a URL, as an arrow.fixed_shape_tensor column.

    `names` has one name per mode and `labels` one list per mode. `keys` are other columns, such as the subject.
    """
    own = _arrays.named(array, {})
    samples = _arrays.source(_arrays.Named(own.values, names or own.names, labels or own.labels), keys, column)
    with _inputs.session({}) as session:
        session.write(samples, _inputs.place(path), overwrite)


def register(ctx: "SessionContext") -> None:
    """Adds the SQL functions to a context of the datafusion package."""
    needed = _native.DATAFUSION_VERSION.split(".")[0]
    cure = f"kronfusion.register needs version {needed} of datafusion: pip install 'kronfusion[datafusion]'"
    try:
        import datafusion
    except ImportError as error:
        raise ImportError(cure) from error
    # Nothing in the FFI checks this, and the layouts of another major version would crash the process.
    if datafusion.__version__.split(".")[0] != needed:
        raise ImportError(f"datafusion is version {datafusion.__version__}, but {cure}")
    if not isinstance(ctx, datafusion.SessionContext):
        raise ValueError(f"kronfusion.register takes a datafusion.SessionContext, not a {type(ctx).__name__}")
    scalars, aggregates = _native.functions()
    for capsule in scalars:
        ctx.register_udf(datafusion.udf(_exporting("__datafusion_scalar_udf__", capsule)))
    for capsule in aggregates:
        ctx.register_udaf(datafusion.udaf(_exporting("__datafusion_aggregate_udf__", capsule)))


def _exporting(method: str, capsule: object) -> Any:
    return types.SimpleNamespace(**{method: lambda: capsule})
