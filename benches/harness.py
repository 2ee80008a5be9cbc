"""Timing whole processes, checking their answers, and printing tables."""

import math
import os
import re
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from tensors import Array

# A run that takes less than this many seconds is repeated, and the best counts.
REPEAT_BELOW = 3.0
# The baseline is stopped here, and the ratio is then a lower bound.
PATIENCE = 120.0


@dataclass(frozen=True)
class Bench:
    binary: Path
    data: Path

    @contextmanager
    def workers(self, count: int, *flags: object) -> Iterator[dict[str, int]]:
        """The URL and the process id of each of some workers on loopback."""
        os.environ.setdefault("KRONFUSION_TOKEN", secrets.token_hex())
        command = [
            str(word) for word in (self.binary, "worker", "--listen", 0, "--quiet", *flags, "--allow", self.data)
        ]
        with ExitStack() as stack:
            urls: dict[str, int] = {}
            for _ in range(count):
                worker = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
                stack.callback(worker.terminate)
                urls |= {worker.stdout.readline().split()[-1]: worker.pid} if worker.stdout else {}
            yield urls

    @property
    def output(self) -> Path:
        return self.data / "result.parquet"

    def once(self, *words: object, status: int = 0) -> float:
        """The seconds of one command."""
        command = [str(word) for word in (self.binary, *words, "--quiet", "--overwrite")]
        began = time.perf_counter()
        run = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False)
        require(run.returncode == status, f"{command}: {run.stderr}")
        return time.perf_counter() - began

    def watched(self, *words: object) -> tuple[float, float]:
        """The seconds and the peak resident megabytes of a long command that writes `output`."""
        command = [str(word) for word in (self.binary, *words, "--quiet", "--overwrite", "--output", self.output)]
        began, peak = time.perf_counter(), 0.0
        # The usage that wait() reports would include this process, from before the child's exec.
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *(int(size) / 1024 for size in re.findall(r"VmHWM:\s*(\d+)", status))])
                time.sleep(0.01)
        require(process.returncode == 0, str(command))
        return time.perf_counter() - began, peak

    def ours(self, *words: object, status: int = 0) -> float:
        """The seconds of a command that writes `output`."""
        words = words if words[0] == "sql" else (*words, "--output", self.output)
        return best(lambda: self.once(*words, status=status))

    def result(self, name: str) -> dict[str, Any]:
        """The first row of `output`, with its matrices under `matrices`."""
        row: dict[str, Any] = pq.read_table(self.output)[name][0].as_py()
        row["matrices"] = [np.reshape(m, (-1, math.isqrt(len(m)))) for m in row.get("gram") or row["precision"]]
        return row


def best(seconds: Callable[[], float]) -> float:
    first = seconds()
    return min([first] + [seconds() for _ in range(4 * (first < REPEAT_BELOW))])


def timed(job: Callable[[], object]) -> float:
    """The seconds of a job in this process."""

    def once() -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    return best(once)


def baseline(*words: object) -> float:
    """The seconds of a job of baseline.py, or PATIENCE."""
    command = [sys.executable, str(Path(__file__).with_name("baseline.py")), *map(str, words)]

    def once() -> float:
        try:
            return float(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=PATIENCE + 3).stdout)
        except subprocess.TimeoutExpired:
            return PATIENCE

    first = min(once(), PATIENCE)
    return min([first] + [once() for _ in range(2 * (first < REPEAT_BELOW))])


def require(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"check failed: {what}")


def require_grams(found: list[Array], expected: list[Array], name: str) -> None:
    for a, b in zip(found, expected, strict=True):
        require(np.abs(a - b).max() <= 1e-9 * np.abs(b).max(), f"the Grams of {name}")


def compared(ours: float, theirs: float) -> list[str]:
    """Both times and their ratio, as cells of a table."""
    over = "over " * (theirs >= PATIENCE)
    return [f"{over}{theirs:.3g}", f"{ours:.3g}", f"{over}{theirs / ours:.1f}x"]


def geometric_mean(ratios: list[float]) -> str:
    return f"**{statistics.geometric_mean(ratios):.1f}x**"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *names: str) -> None:
    print(f"\n### {title}\n")
    row(*names)
    row(*["---"] * len(names))
