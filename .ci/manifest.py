"""Run a manifest of files from real Parquet writers through the command line.

    python layouts.py KRONFUSION FOLDER

Each case in FOLDER/manifest.json must give the mode Grams of its `truth`, or fail with its `error` words.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq


def fault(binary: str, folder: Path, case: dict[str, Any], output: Path) -> str | None:
    """What is wrong with the outcome of one case, if anything."""
    command = [binary, "grams", str(folder / case["path"]), *case["args"], "--output", str(output)]
    run = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    if "error" in case:
        named = all(word.lower() in run.stderr.lower() for word in case["error"])
        return None if run.returncode == 1 and named and not output.exists() else f"{run.returncode}: {run.stderr}"
    if run.returncode != 0:
        return run.stderr
    samples = np.load(folder / case["truth"])
    stored = pq.read_table(output).column("grams")[0].as_py()
    if [stored["n"], *stored["shape"]] != list(samples.shape):
        return f"n and shape are {stored['n']} and {stored['shape']}"
    centred = samples - samples.mean(axis=0)
    for mode, found in enumerate(stored["gram"], start=1):
        fibres = np.swapaxes(centred, mode, -1).reshape(-1, samples.shape[mode])
        expected = (fibres.T @ fibres).ravel() / len(fibres)
        if not np.abs(found - expected).max() <= 1e-9 * np.abs(expected).max():
            return f"the Gram of mode {mode} differs"
    return None


def main() -> int:
    binary, folder = sys.argv[1], Path(sys.argv[2])
    cases = json.loads((folder / "manifest.json").read_text())
    failed = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, case in enumerate(cases):
            if (message := fault(binary, folder, case, Path(scratch, f"{number}.parquet"))) is not None:
                failed += 1
                print(f"{case['path']}: {message.strip()}")
    print(f"layouts: {len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
