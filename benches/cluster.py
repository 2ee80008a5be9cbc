"""Workers on this machine: how the time falls with their number, and what crosses the network."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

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


@contextmanager
def throttled(process: int) -> Iterator[None]:
    """Stops a process for 90 of every 100 milliseconds."""
    done = threading.Event()

    def throttle() -> None:
        while not done.wait(0.01):
            os.kill(process, signal.SIGSTOP)
            time.sleep(0.09)
            os.kill(process, signal.SIGCONT)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def scaling(bench: Bench, workers: dict[str, int]) -> None:
    columns = ("one", "two", "ratio", "one and a slow one", "over one", "MB a second a worker")
    header("Seconds to Grams on one-thread workers", "input", *columns)
    urls = list(workers)
    for workload in (inputs.SCANS[0], inputs.SCANS[1], inputs.SCANS[3]):
        paths = [workload.file(bench.data)] * 10
        one, two = (bench.ours("grams", *paths, "--workers", ",".join(urls[:count])) for count in (1, 2))
        with throttled(workers[urls[1]]):
            slow = bench.ours("grams", *paths, "--workers", ",".join(urls[:2]))
        require_grams(bench.result("grams")["matrices"], mode_grams(centred(inputs.read(paths[0]))), workload.name)
        rate = 10 * paths[0].stat().st_size / 1e6 / one
        times = (f"{one:.3g}", f"{two:.3g}", f"{one / two:.2f}x", f"{slow:.3g}", f"{slow / one:.2f}x")
        row(f"10 x {describe(workload)}", *times, f"{rate:.0f}")


def long_tables(bench: Bench, urls: list[str]) -> None:
    header("Grams of a shuffled long table of 16x32 samples", "rows", "alone", "on two workers", "MB back")
    layout = ("--sample", "id", "--modes", "channel,time", "--value", "v")
    for samples in (4_000, 40_000):
        path = bench.data / f"long-{samples}.parquet"
        cells = "value / 512 AS id, value % 16 AS channel, value / 16 % 32 AS time, sin(value * value % 1009) AS v"
        rows = f"SELECT {cells} FROM range({512 * samples}) ORDER BY value * 7919 % 100003"
        bench.once("sql", f"COPY ({rows}) TO '{path}' OPTIONS (max_row_group_size 250000)")
        alone, expected = bench.ours("grams", path, *layout), bench.result("grams")["matrices"]
        job = ("grams", path, *layout, "--workers", ",".join(urls[:2]))
        shared, back = bench.ours(*job), sum(returned for _, _, returned in account(bench, *job))
        require_grams(bench.result("grams")["matrices"], expected, "a long table")
        row(f"{512 * samples:,}", f"{alone:.3g}", f"{shared:.3g}", f"{back:.3g}")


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
    with bench.workers(16, "--threads", 1) as workers:
        scaling(bench, workers)
        long_tables(bench, list(workers))
        traffic(bench, list(workers))
