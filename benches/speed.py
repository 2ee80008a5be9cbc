"""From Parquet to Grams, to the MLE and to TeraLasso, beside the baseline."""

import math
import subprocess
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import inputs
from harness import Bench, baseline, compared, geometric_mean, header, require, require_grams, row, timed
from inputs import Workload
from tensors import centred, mode_grams, product_residual, sum_residual, sylvester_residual

TOL = 1.05e-6
Ratios = dict[str, float]


def describe(workload: Workload) -> str:
    return f"{workload.name} ({workload.n:,} of {'x'.join(map(str, workload.shape))})"


def product_rate() -> float:
    """The multiply-adds a second of a large matrix product."""
    size = 3000
    a, b = np.random.default_rng(0).random((2, size, size))
    return size**3 / timed(lambda: a @ b)


def reading(path: Path) -> float:
    return timed(lambda: subprocess.run(["cat", path], stdout=subprocess.DEVNULL, check=True))


def scans(bench: Bench, workloads: list[Workload]) -> tuple[Ratios, Ratios]:
    rate, names = product_rate(), ["NumPy", "ours", "ratio"]
    title = (
        f"Seconds to Grams, and then to the MLE (a matrix product has {rate / 1e9:.0f} billion multiply-adds a second)"
    )
    header(title, "workload", "floor", *names, *names)
    grams: Ratios = {}
    fits: Ratios = {}
    for workload in workloads:
        path = workload.file(bench.data)
        samples = centred(inputs.read(path))
        scan = bench.ours("grams", path, *["--mean", "grand"] * (workload.n == 1)), baseline("grams", path)
        require_grams(bench.result("grams")["matrices"], mode_grams(samples), workload.name)
        fit = bench.ours("fit", path), baseline("flip_flop", path)
        require(product_residual(bench.result("model")["matrices"], samples) <= TOL, f"the MLE of {workload.name}")
        floor = reading(path) + samples.size * sum(d + 1 for d in workload.shape) / 2 / rate
        row(describe(workload), f"{floor:.3g}", *compared(*scan), *compared(*fit))
        grams[workload.name], fits[workload.name] = scan[1] / scan[0], fit[1] / fit[0]
    row("geometric mean", "", "", "", geometric_mean([*grams.values()]), "", "", geometric_mean([*fits.values()]))
    return grams, fits


def teralasso(bench: Bench, workload: Workload, job: str) -> tuple[float, float]:
    path = workload.file(bench.data)
    samples = inputs.read(path)
    rho = inputs.penalties(samples)
    flag = ",".join(map(repr, rho))
    times = bench.ours("fit", path, "--method", "teralasso", "--mean", "zero", "--rho", flag), baseline(job, path, flag)
    grams = mode_grams(samples)
    require(sum_residual(bench.result("model")["matrices"], grams, rho) <= TOL, f"TeraLasso on {workload.name}")
    reached = f"; scikit-learn, to {sum_residual([np.load(f'{path}.npy')], grams, rho):.0e}" if len(rho) == 1 else ""
    row(describe(workload) + reached, *compared(*times))
    return times


def sylvester(bench: Bench) -> None:
    header("Seconds to a Sylvester model", "workload", "NumPy", "ours", "ratio", "scans beyond memory")
    ratios = []
    for workload in inputs.SQUARES:
        path = workload.file(bench.data)
        samples = inputs.read(path)
        rho = inputs.penalties(samples, workload.power)
        flag = ",".join(map(repr, rho))
        ours = bench.ours("fit", path, "--method", "sylvester", "--mean", "zero", "--rho", flag)
        model, theirs = bench.result("model"), baseline("sylvester", path, flag)
        require(sylvester_residual(model["matrices"], samples, rho) <= TOL, f"the model of {workload.name}")
        # One scan surveys the samples, and one more than the steps checks the last.
        row(describe(workload), *compared(ours, theirs), model["iterations"] + 2)
        ratios.append(theirs / ours)
    row("geometric mean", "", "", geometric_mean(ratios), "")


def speed(bench: Bench) -> None:
    grams, fits = scans(bench, inputs.SCANS)
    header("Seconds to TeraLasso", "workload", "NumPy", "ours", "ratio")
    times = {workload.name: teralasso(bench, workload, "teralasso") for workload in inputs.SOLVES}
    solves = {name: theirs / ours for name, (ours, theirs) in times.items()}
    row("geometric mean", "", "", geometric_mean([*solves.values()]))
    teralasso(bench, Workload("order-1", (1000,), 2000, "random"), "graphical_lasso")
    chart(
        {"Parquet to Grams": grams, "Parquet to the MLE": fits, "Parquet to TeraLasso": solves},
        bench.data / "speed.png",
    )


def variety(bench: Bench) -> None:
    scans(bench, inputs.VARIETY)


def chart(jobs: dict[str, Ratios], path: Path) -> None:
    figure = Figure(figsize=(10, 2.8), layout="constrained")
    longest = math.ceil(1.2 * max(max(ratios.values()) for ratios in jobs.values()))
    for axes, (title, ratios) in zip(figure.subplots(1, len(jobs)), jobs.items(), strict=True):
        axes.bar_label(axes.barh([*ratios], [*ratios.values()], color="#3b6ea5"), fmt="%.1fx", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xlim=(0, longest), xlabel="times faster than NumPy")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is in {path}")
