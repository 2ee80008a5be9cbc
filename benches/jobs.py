"""Batch jobs: beyond memory, many groups, a slow link, scoring, and the smallest and the largest problem."""

import email.utils
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, baseline, header, require, row
from inputs import Workload
from tensors import Array, apply_all, identity_distance, mode_grams

SHAPE, N, PIECES = (20, 24, 25), 42_000, 42


def drifting() -> Iterator[Array]:
    """2 GB in pieces that move from one tensor normal to another."""
    random = np.random.default_rng(0)
    early, late = ([np.identity(d) + random.normal(size=(d, d)) / d**0.5 / 2 for d in SHAPE] for _ in range(2))
    for share in np.linspace(0, 1, PIECES):
        noise = random.normal(size=(N // PIECES, *SHAPE))
        yield ((1 - share) * apply_all(early, noise) + share * apply_all(late, noise[::-1]) + share).astype(np.float32)


def beyond_memory(bench: Bench) -> list[Path]:
    """Returns the two halves, of which the first is one row group."""
    halves = [bench.data / f"drift-{half}.parquet" for half in (0, 1)]
    if not halves[1].exists():
        tables = (pa.table({"x": inputs.tensor_column(piece)}) for piece in drifting())
        for path, rows in zip(halves, (N, 350), strict=True):
            pq.write_table(pa.concat_tables(next(tables) for _ in range(PIECES // 2)), path, row_group_size=rows)
    for copies in (10, 1):
        seconds, memory = bench.watched("fit", *halves * copies, "--memory-limit", "256M")
        model = bench.result("model")
        row(
            f"flip-flop on {2 * copies} GB in 256M",
            f"{seconds:.3g} s, {model['passes']} scans, {memory:.0f} MB resident",
        )
    roots = [np.linalg.cholesky(factor, upper=True) for factor in model["matrices"]]
    pieces = (batch["x"].to_numpy_ndarray() for path in halves for batch in pq.ParquetFile(path).iter_batches(50))
    traces = [mode_grams(apply_all(roots, piece - np.reshape(model["mean"], SHAPE))) for piece in pieces]
    residual = max(identity_distance(np.mean(mode, axis=0)) for mode in zip(*traces, strict=True))
    require(residual <= 1.05e-6, "the MLE beyond memory")
    return halves


def huge_row_group(bench: Bench) -> None:
    path, n = bench.data / "huge.parquet", 8200
    if not path.exists():
        samples = np.zeros((n // 20, 512, 512), dtype=np.int8)
        samples[:, 0, 0] = np.arange(len(samples)) % 2 * 2
        pq.write_table(pa.table({"x": pa.chunked_array([inputs.tensor_column(samples)] * 20)}), path, row_group_size=n)
    seconds, memory = bench.watched("grams", path, "--memory-limit", "512M")
    require(abs(512 * bench.result("grams")["matrices"][0].sum() - 1) < 1e-9, "the Grams of the huge row group")
    row("Grams of one row group of 2.1 billion values in 512M", f"{seconds:.3g} s, {memory:.0f} MB resident")


def many_groups(bench: Bench) -> None:
    path, samples = bench.data / "groups.parquet", Workload("groups", (4, 5), 600_000, "product").draw()
    samples[:30, 0] = 1
    pq.write_table(pa.table({"g": np.arange(len(samples)) // 30, "x": inputs.tensor_column(samples)}), path)
    ours, theirs = bench.ours("fit", path, "--group-by", "g", status=3), baseline("groups", path)
    row("20,000 groups of 30 samples of 4x5", f"{ours:.3g} s, {theirs / ours:.0f}x faster than a NumPy loop")


def slow_link(bench: Bench, path: Path) -> None:
    delay = 0.0

    class Ranges(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_HEAD(self) -> range:
            time.sleep(delay)
            size = path.stat().st_size
            first, last = map(int, self.headers.get("Range", f"bytes=0-{size - 1}").removeprefix("bytes=").split("-"))
            self.send_response_only(206 if "Range" in self.headers else 200)
            self.send_header("Content-Range", f"bytes {first}-{last}/{size}")
            self.send_header("Content-Length", str(last + 1 - first))
            self.send_header("Last-Modified", email.utils.formatdate(0, usegmt=True))
            self.end_headers()
            return range(first, last + 1)

        def do_GET(self) -> None:
            wanted = self.do_HEAD()
            with path.open("rb") as file:
                self.connection.sendfile(file, wanted.start, len(wanted))

    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Ranges) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{path.name}"
        prompt = bench.ours("grams", url)
        delay = 0.05
        delayed = bench.ours("grams", url)
        server.shutdown()
    row("Grams of 1 GB over loopback HTTP", f"{prompt:.3g} s, and {delayed:.3g} s with 50 ms added to each request")


def scoring(bench: Bench) -> None:
    for workload in (inputs.SCANS[0], inputs.SCANS[1], inputs.SCANS[4]):
        path, model = workload.file(bench.data), bench.data / "model.parquet"
        bench.once("fit", path, "--output", model)
        ours, theirs = bench.ours("score", path, "--model", model), baseline("score", path, model)
        found, expected = (
            pq.read_table(file)["log_likelihood"].to_numpy() for file in (bench.output, f"{path}.scores")
        )
        require(np.allclose(found, expected, rtol=1e-9, atol=1e-6), f"the scores of {workload.name}")
        queries = [f"(SELECT model FROM '{model}')) FROM '{path}'", f"model) FROM '{path}', '{model}'"]
        sql = [bench.ours("sql", f"COPY (SELECT log_likelihood(x, {query}) TO '{bench.output}'") for query in queries]
        result = (
            f"{ours:.3g} s, {theirs / ours:.1f}x faster than NumPy; in SQL {sql[0]:.3g} s, or {sql[1]:.3g} s by a join"
        )
        row(f"scores of {workload.name}", result)


def extremes(bench: Bench) -> None:
    seconds = bench.ours("fit", Workload("small", (6, 8), 400, "product").file(bench.data))
    row("flip-flop on 400 samples of 6x8", f"{1000 * seconds:.0f} ms")
    path = Workload("random-2000", (2000, 2000), 3, "random").file(bench.data)
    rho = ",".join(map(repr, inputs.penalties(inputs.read(path))))
    seconds, memory = bench.watched("fit", path, "--method", "teralasso", "--mean", "zero", "--rho", rho)
    row("TeraLasso on 3 samples of 2000x2000", f"{seconds:.3g} s, {memory:.0f} MB resident")


def jobs(bench: Bench) -> None:
    header("Batch jobs", "job", "result")
    slow_link(bench, beyond_memory(bench)[1])
    for job in (huge_row_group, many_groups, scoring, extremes):
        job(bench)
