"""Every kind of input gives the model of the plain array."""

import io
import os
import subprocess
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import assert_same_model, command, draw

import kronfusion
from kronfusion import FlipFlop


def tensors(x):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(x)


def unaligned(x):
    return np.frombuffer(b"_" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


VIEWS = {
    "column-major": np.asfortranarray,
    "permuted": lambda x: x.transpose(2, 0, 1).copy().transpose(1, 2, 0),
    "stepped": lambda x: np.repeat(np.repeat(x, 2, 0), 3, 2)[::2, :, 1::3],
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda x: x.astype(">f8"),
    "unaligned": unaligned,
    "long double": lambda x: x.astype(np.longdouble),
    "lists": lambda x: x.tolist(),
    "tensor array": tensors,
    "chunked table": lambda x: pa.table({"x": pa.chunked_array([tensors(x)[:7], tensors(x)[7:7], tensors(x)[7:]])}),
    "polars": lambda x: pl.DataFrame({"x": x, "unused": None}),
    "polars series": lambda x: pl.Series("x", x),
    "duckdb": lambda x: duckdb.from_arrow(pa.table({"x": x.tolist()})),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_orders_and_libraries(view, x):
    expected = FlipFlop().fit(x)
    assert_same_model(FlipFlop().fit(view(x)), expected)
    np.testing.assert_allclose(expected.transform(view(x)), expected.transform(x))


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u2", "i8", "?"])
def test_types(dtype, x):
    values = (x > 0 if dtype == "?" else 4 * x + 40).astype(dtype, order="F")
    assert_same_model(FlipFlop().fit(values), FlipFlop().fit(values.astype(float, order="C")))


def test_written_files_open_everywhere(x, tmp_path):
    labels = [["</script>", "b", "ü", "d"], list("vwxyz")]
    kronfusion.write_parquet(np.asfortranarray(x, "f4"), tmp_path / "x.parquet", names=["row", "column"], labels=labels)
    column = pq.read_table("x.parquet")["x"].combine_chunks()
    assert column.type.dim_names == ["row", "column"]
    np.testing.assert_array_equal(column.to_numpy_ndarray(), x.astype("f4"), strict=True)
    fitted = FlipFlop().fit([tmp_path / "x.parquet", "x.parquet"])
    assert fitted.model_["model"][0]["labels"].as_py() == labels and fitted.n_samples_ == 600
    assert_same_model(fitted, FlipFlop().fit(x))
    with pytest.raises(ValueError, match="exists already"):
        kronfusion.write_parquet(x, "x.parquet")


@pytest.mark.parametrize("stored", [False, True])
def test_layouts(stored, x):
    sample, i, j = np.indices(x.shape).reshape(3, -1)
    long = pa.table({"id": sample, "i": np.array(list("abcd"))[i], "j": j, "v": x.ravel()})
    expected = FlipFlop().fit(x)
    for table, options in [
        (
            pa.table({"v": [s.ravel("F") for s in x], "w": list(x[:, 0])}),
            {"column": "v", "shape": (4, 5), "order": "F"},
        ),
        (pa.table({f"c{k}": x.reshape(300, -1)[:, k] for k in range(20)}), {"columns": "c*", "shape": (4, 5)}),
        (pa.table({"b": [s.tobytes() for s in x]}), {"shape": (4, 5), "dtype": "f64"}),
        (
            long.take(np.random.default_rng(0).permutation(len(long))),
            {"sample": "id", "modes": ["i", "j"], "value": "v"},
        ),
    ]:
        pq.write_table(table, "t.parquet")
        samples = "t.parquet" if stored else table
        assert_same_model(FlipFlop().fit(samples, **options), expected)
        np.testing.assert_allclose(expected.score_samples(samples, **options), expected.score_samples(x))


def test_scores_keep_the_order_of_many_rows():
    x = draw((2, 3), 60_000)
    pq.write_table(pa.table({"id": range(len(x)), "x": tensors(x)}), "x.parquet", row_group_size=7000)
    fitted = FlipFlop().fit(x)
    expected = np.einsum("nij,ik,jl,nkl->n", x - fitted.mean_, *fitted.precisions_, x - fitted.mean_)
    np.testing.assert_allclose((fitted.transform(x) ** 2).sum(axis=(1, 2)), expected)
    np.testing.assert_allclose(fitted.score_samples("x.parquet", where="id % 3 = 1"), fitted.score_samples(x)[1::3])


def test_a_stream_beyond_the_memory_limit_is_scanned_again():
    x = draw((33, 36), 1200)
    batches = (pa.record_batch({"x": tensors(part.copy())}) for part in np.split(x, 12))
    stream = pa.RecordBatchReader.from_batches(pa.schema({"x": tensors(x).type}), batches)
    fitted = FlipFlop().fit(stream, memory_limit="8M")
    assert fitted.model_["model"][0]["passes"].as_py() > 1
    assert_same_model(fitted, FlipFlop().fit(x))


def test_missing_cells(x):
    masked = np.ma.masked_array(x, np.zeros(x.shape, bool))
    masked[3, 1, 1] = np.ma.masked
    with pytest.warns(UserWarning, match="dropped: 1"):
        fitted = FlipFlop(missing="drop").fit(masked)
    assert_same_model(fitted, FlipFlop().fit(np.delete(x, 3, 0)))
    assert np.flatnonzero(np.isnan(fitted.score_samples(masked))).tolist() == [3]
    assert np.isnan(fitted.transform(masked)).sum() == 20 and np.isfinite(fitted.score(masked))


def test_bad_input(x):
    holed, constant = np.tile(x, (40, 1, 1)), x.copy()
    holed[9000, 2, 2], constant[:, 1] = np.nan, 7
    fit, fitted = FlipFlop().fit, FlipFlop().fit(x)

    def broken():
        yield pa.record_batch({"x": tensors(x)})
        raise OSError("the source broke")

    for attempt, says in [
        (lambda: fit(holed), "row 9000 .*NaN"),
        (lambda: fit(constant), "mode 0, index 1.*shrinkage"),
        (lambda: fit(x[:0]), "no samples"),
        (lambda: fit(x[:, :0]), "shape"),
        (lambda: fit(x[:, 0, 0]), r"x\[None\]"),
        (lambda: fit(x + 1j), "real numbers"),
        (lambda: fit(None), "real numbers"),
        (lambda: fit(io.BytesIO()), "real numbers"),
        (lambda: fit("nowhere.parquet"), "does not exist"),
        (lambda: fit(pa.table({"a": ["text"]})), "no column"),
        (
            lambda: fit(pa.RecordBatchReader.from_batches(pa.schema({"x": tensors(x).type}), broken())),
            "the source broke",
        ),
        (lambda: fit(x, labels=["abcd", "vwxyz"]), "one list of labels per mode"),
        (lambda: fit(x, labels=[list("abc"), list("vwxyz")]), "labels are for shape 3x5"),
        (lambda: fit(x, colum="x"), "no option 'colum'"),
        (lambda: fit(x, shape="4x5"), "whole numbers"),
        (lambda: fit(x, value="x"), "describe no layout"),
        (lambda: fit(x, memory_limit="lots"), "256M"),
        (lambda: fitted.score(x.transpose(0, 2, 1)), "5x4.*4x5"),
        (lambda: fitted.edges(2), "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=says):
            attempt()


def test_workers(x, monkeypatch):
    monkeypatch.setenv("KRONFUSION_TOKEN", "test-token-value")
    os.mkdir("open")
    kronfusion.write_parquet(x, "open/x.parquet")
    kronfusion.write_parquet(x, "closed.parquet")
    with subprocess.Popen(command("worker", "--listen", "0", "--allow", "open"), stdout=subprocess.PIPE) as worker:
        try:
            url = worker.stdout.readline().split()[-1].decode()
            fitted = FlipFlop().fit("open", workers=[url])
            assert_same_model(fitted, FlipFlop().fit(x))
            np.testing.assert_allclose(fitted.transform("open", workers=url), fitted.transform(x))
            with pytest.raises(ValueError, match="--allow"):
                kronfusion.sql("SELECT flip_flop(x) FROM 'closed.parquet'", workers=url)
        finally:
            worker.terminate()


def script(text):
    setup = "import os, signal, threading, numpy as np, kronfusion\nx = np.random.default_rng(0).normal\n"
    return subprocess.run([sys.executable, "-c", setup + text], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("threads", ["1", "2"])
def test_other_threads_run_and_ctrl_c_stops_a_fit(threads, monkeypatch):
    monkeypatch.setenv("RAYON_NUM_THREADS", threads)
    ran = script("""
estimator, samples = kronfusion.TeraLasso(rho=1e-4, tol=1e-15), x(size=(1, 1500, 1500)).cumsum(1).cumsum(2)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    estimator.fit(samples)
except KeyboardInterrupt:
    print("stopped", kronfusion.FlipFlop().fit(x(size=(500, 2, 3))).converged_)
""")
    assert (ran.returncode, ran.stdout) == (0, "stopped True\n"), ran.stderr


def test_a_forked_child_gets_an_error_and_does_not_hang():
    ran = script("""
kronfusion.sql("SELECT 1")
if os.fork() == 0:
    kronfusion.sql("SELECT 1")
os.wait()
""")
    assert "get_context('spawn')" in ran.stderr


def test_a_frame_has_only_its_own_columns_in_their_order(x):
    frame = pd.DataFrame(x[:, 0], columns=list("abcde")).sample(frac=1, random_state=0)
    frame.to_parquet("frame.parquet")
    expected = FlipFlop().fit(frame.to_numpy())
    for samples in (frame, frame.rename_axis("id"), "frame.parquet"):
        fitted = FlipFlop().fit(samples, columns="*")
        np.testing.assert_allclose(fitted.score_samples(samples, columns="*"), expected.score_samples(frame.to_numpy()))
    assert fitted.score(frame[list("edcba")], columns="*") == pytest.approx(expected.score(frame.to_numpy()))
    relabelled = FlipFlop().fit(frame, columns="*", labels=[list("vwxyz")])
    with pytest.raises(ValueError, match="labels differ"):
        relabelled.score(frame, columns="*")
    score = relabelled.score(frame, columns="*", labels=[list("vwxyz")])
    assert score == pytest.approx(expected.score(frame.to_numpy()))


def test_a_stream_serves_both_halves_of_fit_transform(x):
    stream = pa.table({"x": tensors(x)}).to_reader()
    np.testing.assert_allclose(FlipFlop().fit_transform(stream), FlipFlop().fit_transform(x), atol=1e-5)
