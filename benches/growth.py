"""Ten times the work against the time and memory that it takes, and input that is past a limit."""

import json
import resource
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, header, require, row
from inputs import Workload

LIMIT = "256M"


def write(bench: Bench, n: int, groups: int = 1, files: int = 1, row_groups: int = 1) -> Path:
    """A folder of n samples of 9x11."""
    folder = bench.data / f"growth-{n}-{groups}-{files}-{row_groups}"
    if not folder.exists():
        folder.mkdir()
        x = inputs.tensor_column(np.tile(Workload("growth", (9, 11), 20_000, "mixed").draw(), (n // 20_000, 1, 1)))
        table, rows = pa.table({"g": np.arange(n) * groups // n, "x": x}), n // files
        for part in range(files):
            pq.write_table(
                table.slice(part * rows, rows), folder / f"{part}.parquet", row_group_size=rows // row_groups
            )
    return folder


def wide(bench: Bench, columns: int) -> list[object]:
    """The words for 500 samples with a column for each cell."""
    x, path = np.random.default_rng(0).standard_normal((columns, 500), np.float32), bench.data / f"{columns}.parquet"
    pq.write_table(pa.table({f"c{index}": values for index, values in enumerate(x)}), path)
    return [path, "--columns", "c*", "--shape", f"{columns // 200},20,10"]


def mingled(bench: Bench, groups: int) -> list[object]:
    """The words for groups of 30 samples of 4x5 in no order, and for their models."""
    random, path, models = np.random.default_rng(0), bench.data / f"mingled-{groups}", bench.data / f"models-{groups}"
    x = inputs.tensor_column(random.standard_normal((30 * groups, 4, 5), np.float32))
    pq.write_table(pa.table({"g": random.permutation(30 * groups) % groups, "x": x}), path)
    bench.once("fit", path, "--group-by", "g", "--output", models)
    return [path, "--model", models]


def tenfold(bench: Bench) -> None:
    header(f"Ten times the work, in {LIMIT}", "more", "from", "seconds", "and ten times", "ratio", "MB resident")
    model = bench.data / "model.parquet"
    bench.once("fit", write(bench, 20_000, files=500), "--output", model)
    cases: list[tuple[str, int, Callable[[int], list[object]]]] = [
        ("samples", 200_000, lambda n: ["fit", write(bench, n, row_groups=n // 40_000)]),
        ("groups", 2_000, lambda n: ["fit", write(bench, 30 * n, n, 1, n // 2000), "--group-by", "g"]),
        ("files", 500, lambda n: ["fit", write(bench, 40 * n, files=n)]),
        ("row groups", 2_000, lambda n: ["fit", write(bench, 10 * n, row_groups=n)]),
        ("columns", 2_000, lambda n: ["grams", *wide(bench, n)]),
        ("scored rows", 200_000, lambda n: ["score", write(bench, n, row_groups=n // 40_000), "--model", model]),
        ("scored groups", 2_000, lambda n: ["score", *mingled(bench, n)]),
    ]
    for name, start, words in cases:
        small, large = ([*words(n), "--memory-limit", LIMIT] for n in (start, 10 * start))
        few, many, memory = bench.ours(*small), bench.ours(*large), bench.watched(*large)[1]
        row(name, f"{start:,}", f"{few:.3g}", f"{many:.3g}", f"{many / few:.1f}x", f"{memory:.0f}")


def tagged(bench: Bench, name: str, shape: list[int], metadata: dict[str, str] | None = None) -> Path:
    """A file whose tag claims a shape, and whose one row is short."""
    tag = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": json.dumps(shape)}
    field = pa.field("x", pa.large_list(pa.float32()), metadata=tag | (metadata or {}))
    pq.write_table(pa.table([[[1.0]]], schema=pa.schema([field])), bench.data / name)
    return bench.data / name


def refusals(bench: Bench) -> None:
    header("Past a limit, with 1 GB of memory and 10 seconds", "input", "seconds", "message")
    inputs_past = {
        "33 modes": tagged(bench, "order.parquet", [1] * 33),
        "2^32 cells": tagged(bench, "cells.parquet", [2**8] * 4),
        "a mode of 1,000,000": tagged(bench, "mode.parquet", [10**6, 2]),
        "a footer of 280 MB": tagged(bench, "footer.parquet", [1], {"note": "x" * 210 * 10**6}),
    }

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

    for name, path in inputs_past.items():
        command, began = [str(bench.binary), "fit", str(path)], time.perf_counter()
        run = subprocess.run(command, capture_output=True, text=True, timeout=10, preexec_fn=cap)
        require(run.returncode == 1, f"the refusal of {name}: {run.stderr}")
        row(name, f"{time.perf_counter() - began:.2g}", run.stderr.replace(f"{bench.data}/", "").strip()[:120])


def growth(bench: Bench) -> None:
    tenfold(bench)
    refusals(bench)
