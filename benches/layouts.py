"""The same samples in each layout, beside reshaping with Polars."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, baseline, compared, header, require_grams, row
from tensors import Array, centred, mode_grams

SHAPE, N = (6, 8, 10), 40_000
# Of the tables that have a column for each channel.
EPOCHS = inputs.Workload("epochs", (250, 32), 2400, "product")


def long_table(samples: Array) -> pa.Table:
    keys = zip(
        ["trial", "i", "j", "k"], np.indices(samples.shape, dtype=np.int32).reshape(samples.ndim, -1), strict=False
    )
    return pa.table(dict(keys) | {"value": samples.ravel()})


def columns(matrix: Array) -> dict[str, Array]:
    return {f"c{at:04}": column for at, column in enumerate(matrix.T)}


def one_row_each(samples: Array) -> dict[str, tuple[pa.Table, str]]:
    flat, shape = samples.reshape(N, -1), "--shape " + ",".join(map(str, SHAPE))

    def lists(sizes: tuple[int, ...]) -> pa.Array:
        column = pa.array(flat.ravel())
        for size in reversed(sizes):
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
        return column

    return {
        "tensor column": (pa.table({"x": inputs.tensor_column(samples)}), ""),
        "nested lists": (pa.table({"x": lists(SHAPE)}), ""),
        "flat lists": (pa.table({"x": lists(flat.shape[1:])}), shape),
        "raw bytes": (pa.table({"x": [sample.tobytes() for sample in flat]}), f"{shape} --dtype f32"),
    }


def measure(bench: Bench, name: str, table: pa.Table, flags: str, samples: Array, job: str = "") -> None:
    path = bench.data / ("layout.csv" if "CSV" in name else "layout.parquet")
    if "CSV" in name:
        pl.DataFrame(table.cast(pa.schema((field.name, pa.float64()) for field in table.schema))).write_csv(path)
    else:
        pq.write_table(table, path, row_group_size=max(1000, len(table) // 5))
    seconds, shape = bench.ours("grams", path, *flags.split()), ",".join(map(str, samples.shape[1:]))
    require_grams(bench.result("grams")["matrices"], mode_grams(centred(samples)), name)
    times = compared(seconds, baseline(job, path, shape)) if job else ["", f"{seconds:.3g}", ""]
    row(name, f"{len(samples):,} of {shape.replace(',', 'x')}", *times)


def layouts(bench: Bench) -> None:
    header("Seconds to the Grams", "layout", "samples", "Polars and NumPy", "ours", "ratio")
    samples, random = inputs.Workload("layouts", SHAPE, N, "product").draw(), np.random.default_rng(0)
    np.save(bench.data / "layout.npy", samples)
    row("`.npy`", f"{N:,} of 6x8x10", "", f"{bench.ours('grams', bench.data / 'layout.npy'):.3g}", "")
    for name, (table, flags) in one_row_each(samples).items():
        measure(bench, name, table, flags, samples)
    wide = pa.table(columns(samples.reshape(N, -1)))
    measure(bench, "a column for each cell", wide, "--columns c* --shape 6,8,10", samples, "reshaped")
    long, by_cell = long_table(samples), "--sample trial --modes i,j,k --value value"
    measure(bench, "a row for each cell", long, by_cell, samples, "reshaped")
    measure(bench, "the same, shuffled", long.take(random.permutation(len(long))), by_cell, samples, "reshaped")

    land = random.random(SHAPE[:2]) < 0.6
    grid = pa.table({"x": inputs.tensor_column(np.where(land[:, :, None], samples, np.float32("nan")))})
    measure(bench, "a mask", grid, "--join 1,2", samples[:, land], "masked")

    epochs = EPOCHS.draw()
    cells, time = columns(epochs.reshape(-1, EPOCHS.shape[1])), np.arange(EPOCHS.n * EPOCHS.shape[0])
    channels = pa.table({"trial": time // EPOCHS.shape[0], "i": time % EPOCHS.shape[0]} | cells)
    for name in ("a column for each channel", "the same as CSV"):
        measure(bench, name, channels, "--sample trial --modes i --columns c*", epochs, "reshaped")
    measure(bench, "windows", pa.table({"i": time} | cells), "--modes i --columns c* --window 250", epochs, "reshaped")

    counts = random.poisson(0.1, (1, 2000, 1000)).astype(np.float32)
    matrix = pa.table({"i": np.arange(2000)} | columns(counts[0]))
    measure(bench, "one matrix", matrix, "--modes i --columns c* --mean grand", counts, "reshaped")
    sparse = long_table(counts).filter(pa.array(counts.ravel() > 0)).drop_columns("trial")
    measure(
        bench, "cells without their zeros", sparse, "--modes i,j --value value --fill 0 --mean grand", counts, "filled"
    )
