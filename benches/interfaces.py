"""Every feature through every interface, and Python on arrays that are in memory."""

import json
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import baseline as numpy_baseline
import inputs
import kronfusion
from harness import Bench, baseline, best, header, require, row, timed
from inputs import Workload
from speed import TOL, describe
from tensors import centred, product_residual

SIZES = {
    "small": Workload("fresh-small", (7, 9), 900, "mixed"),
    "large": Workload("fresh-large", (23, 19, 13), 21_000, "mixed"),
}
GROUPS = 30


@dataclass(frozen=True)
class Feature:
    """`function` is its name in SQL, and `numpy` that of the baseline's job, if it has one."""

    function: str
    words: list[object]
    python: Callable[[], object]
    options: dict[str, object] = field(default_factory=dict)
    numpy: list[object] = field(default_factory=list)


def library(bench: Bench, *words: object) -> float:
    command = [str(word) for word in (bench.binary.with_name("examples") / "timed", *words)]
    return best(lambda: float(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout))


def with_groups(bench: Bench, workload: Workload) -> Path:
    path = bench.data / f"{workload.name}-groups.parquet"
    if not path.exists():
        table = pq.read_table(workload.file(bench.data))
        keys = pa.array(np.arange(workload.n) * GROUPS // workload.n)
        pq.write_table(table.append_column("g", keys), path, row_group_size=len(table["x"].chunks[0]))
    return path


def features(path: Path, model: Path) -> dict[str, Feature]:
    fitted, rho = kronfusion.load(model), inputs.penalties(centred(inputs.read(path)))
    flag = ",".join(map(repr, rho))
    return {
        "Grams": Feature(
            "tensor_grams", ["grams"], lambda: kronfusion.sql(f"SELECT tensor_grams(x) FROM '{path}'"), {}, ["grams"]
        ),
        "flip-flop": Feature("flip_flop", ["fit"], lambda: kronfusion.FlipFlop().fit(path), {}, ["flip_flop"]),
        "TeraLasso": Feature(
            "teralasso",
            ["fit", "--method", "teralasso", "--rho", flag],
            lambda: kronfusion.TeraLasso(rho).fit(path),
            {"rho": rho},
        ),
        "Gemini": Feature("gemini", ["fit", "--method", "gemini"], lambda: kronfusion.Gemini().fit(path)),
        "Tlasso": Feature(
            "tlasso",
            ["fit", "--method", "tlasso", "--rho", 0.05],
            lambda: kronfusion.Tlasso(0.05).fit(path),
            {"rho": 0.05},
        ),
        "Sylvester": Feature(
            "sylvester",
            ["fit", "--method", "sylvester", "--edges", 10],
            lambda: kronfusion.Sylvester(n_edges=10).fit(path),
            {"edges": 10},
        ),
        "tails": Feature(
            "flip_flop", ["fit", "--tails", 5], lambda: kronfusion.FlipFlop(tails=5).fit(path), {"tails": 5}
        ),
        "normal scores": Feature(
            "flip_flop",
            ["fit", "--transform", "normal_scores"],
            lambda: kronfusion.FlipFlop(transform="normal_scores").fit(path),
            {"transform": "normal_scores"},
        ),
        "tests": Feature("edge_tests", ["test"], lambda: kronfusion.edge_tests(path)),
        f"{GROUPS} groups": Feature(
            "groups",
            ["fit", "--group-by", "g"],
            lambda: kronfusion.sql(f"SELECT g, flip_flop(x) FROM '{path}' GROUP BY g"),
            numpy=["groups"],
        ),
        "scores": Feature(
            "log_likelihood", ["score", "--model", model], lambda: fitted.score_samples(path), {}, ["score", model]
        ),
        "whitening": Feature("whiten", [], lambda: fitted.transform(path)),
    }


def query(feature: Feature, path: Path, model: Path) -> str:
    options = json.dumps(feature.options)
    if feature.function == "groups":
        return f"SELECT g, flip_flop(x) FROM '{path}' GROUP BY g"
    if feature.function == "whiten":
        # Printing or storing so many values would be most of the time.
        return f"SELECT count(whiten(x, (SELECT model FROM '{model}'))) FROM '{path}'"
    if feature.function == "log_likelihood":
        return f"SELECT log_likelihood(x, (SELECT model FROM '{model}')) FROM '{path}'"
    return f"SELECT {feature.function}(x, '{options}') FROM '{path}'"


def interfaces(bench: Bench) -> None:
    names = ["SQL", "command", "Rust", "Python", "cluster"]
    header("Seconds through each interface", "feature", "input", "NumPy", *names, "worst over best")
    with bench.workers(2, "--threads", 1) as urls:
        for size, workload in SIZES.items():
            path, model = with_groups(bench, workload), bench.data / "model.parquet"
            bench.once("fit", path, "--output", model)
            for name, feature in features(path, model).items():
                sql = ["sql", f"COPY ({query(feature, path, model)}) TO '{bench.output}'"]
                command = [feature.words[0], path, *feature.words[1:]] if feature.words else sql
                times = [
                    bench.ours(*sql),
                    bench.ours(*command),
                    library(bench, feature.function, path, json.dumps(feature.options), model),
                    timed(feature.python),
                    bench.ours(*command, "--workers", ",".join(urls)),
                ]
                theirs = f"{baseline(feature.numpy[0], path, *feature.numpy[1:]):.3g}" if feature.numpy else ""
                row(name, size, theirs, *(f"{seconds:.3g}" for seconds in times), f"{max(times) / min(times):.2f}x")


def extra_memory(path: Path, order: str) -> float:
    """The megabytes by which a fit raises the peak of a process that holds the array."""
    script = f"""
import numpy, kronfusion
x, estimator = numpy.load({str(path)!r}), kronfusion.FlipFlop()
assert x.flags["{order}"]
estimator.fit(x[:50, :3, :3].copy())
print(open("/proc/self/status").read())
estimator.fit(x)
print(open("/proc/self/status").read())
"""
    status = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    before, after = map(int, re.findall(r"VmHWM:\s*(\d+)", status))
    return (after - before) / 1024


def arrays(bench: Bench) -> None:
    names = [
        "NumPy",
        "Rust",
        "Python",
        "over Rust",
        "ratio to NumPy",
        "column-major",
        "extra MB, row- and column-major",
    ]
    header("Seconds to the MLE of an array in memory", "workload", *names)
    for workload in (*inputs.SCANS[:6], SIZES["large"]):
        path, copy = workload.file(bench.data), bench.data / "array.npy"
        x, estimator = inputs.read(path), kronfusion.FlipFlop()
        chunks, columns = np.array_split(x, -(-x.size // 2**18)), np.asfortranarray(x)
        rust, theirs = library(bench, "in_memory", path, "{}"), timed(partial(numpy_baseline.flip_flop_of, chunks))
        ours, transposing = timed(partial(estimator.fit, x)), timed(partial(estimator.fit, columns))
        require(product_residual(estimator.precisions_, centred(x)) <= TOL, f"the MLE of {workload.name}")
        extra = []
        for order, array in (("C", x), ("F", columns)):
            np.save(copy, array)
            extra.append(f"{extra_memory(copy, order):.0f}")
        times = (f"{seconds:.3g}" for seconds in (theirs, rust, ours))
        ratios = f"{ours / rust:.2f}x", f"{theirs / ours:.1f}x"
        row(describe(workload), *times, *ratios, f"{transposing:.3g}", f"{' and '.join(extra)} of {x.nbytes >> 20}")
