"""Ten times the work against the time and memory that it takes, and input that is past a limit."""

import json
import resource
import subprocess
import time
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


def tenfold(bench: Bench) -> None:
    header(f"Ten times the work, in {LIMIT}", "more", "from", "seconds", "and ten times", "ratio", "MB resident")
    model = bench.data / "model.parquet"
    bench.once("fit", write(bench, 20_000, files=500), "--output", model)
    cases: list[tuple[str, int, list[object], list[Path]]] = [
        ("samples", 200_000, ["fit"], [write(bench, 200_000 * k, row_groups=5 * k) for k in (1, 10)]),
        ("groups", 2_000, ["fit", "--group-by", "g"], [write(bench, 60_000 * k, 2000 * k, 1, k) for k in (1, 10)]),
        ("files", 500, ["fit"], [write(bench, 20_000 * k, files=500 * k) for k in (1, 10)]),
        ("row groups", 2_000, ["fit"], [write(bench, 20_000 * k, row_groups=2000 * k) for k in (1, 10)]),
        (
            "scored rows",
            200_000,
            ["score", "--model", model],
            [write(bench, 200_000 * k, row_groups=5 * k) for k in (1, 10)],
        ),
    ]
    for name, start, (command, *flags), folders in cases:
        few, many = (bench.ours(command, folder, *flags, "--memory-limit", LIMIT) for folder in folders)
        memory = bench.watched(command, folders[1], *flags, "--memory-limit", LIMIT)[1]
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
