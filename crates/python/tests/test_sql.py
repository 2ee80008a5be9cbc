"""SQL here, and in the datafusion package."""

import datafusion
import numpy as np
import pyarrow as pa
import pytest

import kronfusion
from kronfusion import FlipFlop


def test_sql_takes_paths_arrays_tables_and_estimators(x):
    kronfusion.write_parquet(x, "x.parquet", keys={"id": pa.chunked_array([range(9), range(9, 300)])})
    fitted = FlipFlop().fit(x)
    white = kronfusion.sql("SELECT whiten(x, (SELECT model FROM m)) AS w FROM 'x.parquet' ORDER BY id", {"m": fitted})
    np.testing.assert_allclose(white["w"].combine_chunks().to_numpy_ndarray(), fitted.transform(x))

    tables = {"a": x[:100], "B": pa.table({"id": [1, 2]}), "c": "x.parquet"}
    query = "CREATE VIEW v AS SELECT x FROM c JOIN b USING (id) UNION ALL SELECT x FROM a; SELECT count(x) AS n FROM v"
    assert kronfusion.sql(query, tables).to_pylist() == [{"n": 102}]
    for query, says in [("SELEKT", "Expected"), ("COPY (SELECT 1) TO 'x.parquet'", "exists already")]:
        with pytest.raises(ValueError, match=says):
            kronfusion.sql(query)


def test_the_datafusion_package_gives_the_same_results(x):
    kronfusion.write_parquet(x, "x.parquet", keys={"id": range(300), "site": np.arange(300) % 3})
    ctx = datafusion.SessionContext()
    kronfusion.register(ctx)
    ctx.register_parquet("t", "x.parquet", skip_metadata=False)
    models = "WITH m AS (SELECT site, flip_flop(x, {tol: 1e-10}) AS model FROM t GROUP BY site)"
    one = "(SELECT model FROM m WHERE site = 1)"
    for query in [
        "SELECT teralasso(x, {rho: [0.1, 0.2], mean: 'grand'})['precision'][2] FROM t",
        "SELECT gemini(g, {rho: 0.1})['precision'][1] FROM (SELECT tensor_grams(x) AS g FROM t GROUP BY site)",
        "SELECT tlasso(tensor(x, [2, 2, 5]), {rho: 0.1})['precision'][3] FROM t",
        f"{models} SELECT precision_factor(model, 2) FROM m ORDER BY site",
        f"{models} SELECT mahalanobis(x, model, {{missing: 'drop'}}) FROM t JOIN m USING (site) ORDER BY id",
        f"{models} SELECT log_likelihood(x, {one}) FROM t ORDER BY id",
        f"{models} SELECT partial_traces(x, {one})['gram'][1] FROM t",
        f"{models} SELECT thompson(model, {one}), cardinality(edges(model, 1)) FROM m ORDER BY site",
        f"{models} SELECT tensor_grams(sample_tensor({one}, id))['gram'][1] FROM t",
        "SELECT tensor_agg(CAST(id AS DOUBLE), [id + 1], [300])['data'] FROM t",
    ]:
        found, expected = ctx.sql(query).to_arrow_table(), kronfusion.sql(query, {"t": "x.parquet"})
        for ours, theirs in zip(expected.columns, found.columns, strict=True):
            np.testing.assert_allclose(theirs.to_pylist(), ours.to_pylist(), atol=1e-5, err_msg=query)

    packed = ctx.sql(f"{models} SELECT avg(mahalanobis(x, (SELECT pack_model(model) FROM m WHERE site = 1))) FROM t")
    plain = ctx.sql(f"{models} SELECT avg(mahalanobis(x, {one})) FROM t")
    assert packed.to_arrow_table()[0][0].as_py() == pytest.approx(plain.to_arrow_table()[0][0].as_py())
    for query, says in [
        ("SELECT flip_flop(x, {tol: -1}) FROM t", "tol is"),
        (f"{models} SELECT partial_traces(x, model) FROM t JOIN m USING (site)", "two models in one group"),
    ]:
        with pytest.raises(Exception, match=says):
            ctx.sql(query).collect()


def test_another_version_of_datafusion_is_refused(monkeypatch):
    monkeypatch.setattr(datafusion, "__version__", "54.1.0")
    with pytest.raises(ImportError, match=r"version 54\.1\.0.*needs version 55"):
        kronfusion.register(datafusion.SessionContext())
