"""Workers on this machine: how the time falls with their number, and what crosses the network."""

import re
import subprocess

import inputs
from harness import Bench, header, require, require_grams, row
from inputs import Workload
from speed import TOL, describe
from tensors import centred, mode_grams, product_residual

UNITS = {"B": 1e-6, "kB": 1e-3, "MB": 1.0, "GB": 1e3}


def account(bench: Bench, *words: object) -> list[list[float]]:
    """The megabytes that each worker read, was sent and returned."""
    command = [str(word) for word in (bench.binary, *words, "--overwrite", "--output", bench.output)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    amounts = (re.findall(r"([\d.]+) ([kMG]?B)\b", line) for line in lines if line.startswith("worker "))
    return [[float(number) * UNITS[unit] for number, unit in found] for found in amounts]


def scaling(bench: Bench, urls: list[str]) -> None:
    header("Seconds to Grams on one-thread workers", "input", "one", "two", "ratio", "MB a second a worker")
    for workload in (inputs.SCANS[0], inputs.SCANS[1], inputs.SCANS[3]):
        paths = [workload.file(bench.data)] * 10
        one, two = (bench.ours("grams", *paths, "--workers", ",".join(urls[:count])) for count in (1, 2))
        require_grams(bench.result("grams")["matrices"], mode_grams(centred(inputs.read(paths[0]))), workload.name)
        rate = 10 * paths[0].stat().st_size / 1e6 / one
        row(f"10 x {describe(workload)}", f"{one:.3g}", f"{two:.3g}", f"{one / two:.2f}x", f"{rate:.0f}")


def traffic(bench: Bench, urls: list[str]) -> None:
    header("Megabytes between the driver and its workers", "job", "workers", "read a scan", "scans", "out", "back")
    mixed, wide = inputs.SCANS[4], Workload("wide", (4000, 3), 1500, "product")
    jobs = [("grams", mixed, 1, 3), ("grams", mixed, 10, 3), ("grams", wide, 1, 3), ("fit", wide, 1, 3)]
    jobs += [("fit", mixed, 1, 1), ("fit", mixed, 1, 3), ("fit", mixed, 10, 3), ("fit", mixed, 10, 16)]
    for command, workload, copies, count in jobs:
        path = workload.file(bench.data)
        amounts = account(bench, command, *[path] * copies, "--workers", ",".join(urls[:count]))
        require(len(amounts) == count and all(read > 0 for read, _, _ in amounts), "every worker reads a share")
        result = bench.result("model" if command == "fit" else "grams")
        if command == "fit":
            require(product_residual(result["matrices"], centred(inputs.read(path))) <= TOL, "the MLE on workers")
        scans, (read, out, back) = result.get("passes", 1), map(sum, zip(*amounts, strict=True))
        row(
            f"{command}, {copies} x {describe(workload)}",
            count,
            f"{read / scans:.0f}",
            scans,
            f"{out:.3g}",
            f"{back:.3g}",
        )


def cluster(bench: Bench) -> None:
    with bench.workers(16, "--threads", 1) as urls:
        scaling(bench, urls)
        traffic(bench, urls)
