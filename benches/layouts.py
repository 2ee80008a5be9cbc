"""The same samples in each layout."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, baseline, header, require_grams, row
from tensors import centred, mode_grams

SHAPE, N = (6, 8, 10), 40_000


def layouts(bench: Bench) -> None:
    samples = inputs.Workload("layouts", SHAPE, N, "product").draw()
    expected, flat = mode_grams(centred(samples)), samples.reshape(N, -1)

    def lists(sizes: tuple[int, ...]) -> pa.Array:
        column = pa.array(flat.ravel())
        for size in reversed(sizes):
            column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size, dtype=np.int32), column)
        return column

    indices = dict(zip(["trial", "i", "j", "k"], np.indices(samples.shape, dtype=np.int32).reshape(4, -1), strict=True))
    long = pa.table(indices | {"value": flat.ravel()})
    shape, by_cell = ",".join(map(str, SHAPE)), ["--sample", "trial", "--modes", "i,j,k", "--value", "value"]
    tables = {
        "tensor column": (pa.table({"x": inputs.tensor_column(samples)}), []),
        "nested lists": (pa.table({"x": lists(SHAPE)}), []),
        "flat lists": (pa.table({"x": lists(flat.shape[1:])}), ["--shape", shape]),
        "raw bytes": (pa.table({"x": [sample.tobytes() for sample in flat]}), ["--shape", shape, "--dtype", "f32"]),
        "wide table": (pa.table({f"c{at}": c for at, c in enumerate(flat.T)}), ["--columns", "c*", "--shape", shape]),
        "long table": (long, by_cell),
        "long table, shuffled": (long.take(np.random.default_rng(0).permutation(len(long))), by_cell),
    }
    header(f"Seconds to the Grams of {N:,} samples of {shape.replace(',', 'x')}", "layout", "ours", "Polars and NumPy")
    path = bench.data / "layout.parquet"
    for name, (table, flags) in tables.items():
        pq.write_table(table, path, row_group_size=len(table) // 5)
        seconds = bench.ours("grams", path, *flags)
        require_grams(bench.result("grams")["matrices"], expected, name)
        row(name, f"{seconds:.3g}", f"{baseline('reshaped', path, shape):.3g}" if "table" in name else "")
