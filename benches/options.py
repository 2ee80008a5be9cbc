"""What gaps, tails, errors and tests cost beside a plain fit."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import inputs
from harness import Bench, baseline, compared, header, row
from inputs import Workload
from speed import describe
from tensors import Array

WORKLOADS = [
    Workload("options-small", (6, 11), 50_000, "mixed"),
    Workload("options-cube", (13, 17, 11), 8000, "product"),
    Workload("options-matrix", (48, 150), 2000, "mixed"),
]


def seconds(bench: Bench, samples: Array, *flags: object) -> float:
    pq.write_table(pa.table({"x": inputs.tensor_column(samples)}), bench.data / "options.parquet", row_group_size=500)
    return bench.ours("fit", bench.data / "options.parquet", *flags)


def options(bench: Bench) -> None:
    names = ["`tails` on 2% of outliers", "two slices missing from a third", "`normal_scores`", "`test`", "`compare`"]
    header("Times over that of a plain fit", "samples", "plain, in seconds", *names)
    for workload in WORKLOADS:
        path, samples = workload.file(bench.data), workload.draw()
        loud, holed = samples.copy(), samples.copy()
        loud[::50] += 30 * samples.std() * np.random.default_rng(0).normal(size=loud[::50].shape)
        holed[::3, :2] = np.nan
        plain = seconds(bench, samples)
        times = [
            seconds(bench, loud, "--tails", "auto"),
            seconds(bench, holed, "--missing", "em"),
            bench.ours("fit", path, "--transform", "normal_scores"),
            bench.ours("test", path),
            bench.ours("compare", path),
        ]
        row(describe(workload), f"{plain:.3g}", *(f"{time / plain:.1f}x" for time in times))

    header("Seconds to the MLE of 2,000 samples of 8x12 with scattered gaps", "missing", "NumPy", "ours", "ratio")
    for share in (0.05, 0.2):
        samples = Workload("gaps", (8, 12), 2000, "mixed").draw()
        samples[np.random.default_rng(0).random(samples.shape) < share] = np.nan
        ours = seconds(bench, samples, "--missing", "em")
        row(f"{share:.0%}", *compared(ours, baseline("with_gaps", bench.data / "options.parquet")))
