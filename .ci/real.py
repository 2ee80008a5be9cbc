"""Fits real samples with every estimator, and holds the default graph's predictions to the dense model's."""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

# What each set is cut into four folds by: whole subjects, where it has them.
HELD_OUT = {
    "covid_serology": "row_number() OVER ()",
    "era5_temperature": "row_number() OVER ()",
    "eeg_alcoholism": "dense_rank() OVER (ORDER BY subject)",
}
# In log-likelihood per cell.
MOST_LOSS = 0.02
OTHERS = {
    "il2_response": ["flip_flop", "tlasso", "gemini", "teralasso"],
    "darwin_handwriting": ["tlasso", "gemini"],
    "indian_pines": ["tlasso", "gemini"],
    "pbmc": ["gemini"],
}


def query(binary: str, text: str) -> Any:
    command = [binary, "sql", "--quiet", "--format", "json", text]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def gain(binary: str, path: Path, held_out: str) -> float:
    text = f"""WITH split AS (SELECT x, {held_out} AS test FROM '{path}'),
        fits AS (SELECT flip_flop(x) AS dense, tlasso(x) AS sparse FROM split WHERE NOT test)
        SELECT avg((log_likelihood(x, sparse) - log_likelihood(x, dense)) / cardinality(x)) AS gain
        FROM split, fits WHERE test"""
    return float(query(binary, text)["gain"])


def main(binary: str, folder: Path) -> None:
    for name, methods in (OTHERS | {name: ["gemini", "teralasso", "sylvester"] for name in HELD_OUT}).items():
        for method in methods:
            fit = f"SELECT {method}(x, {{missing: 'drop'}}) AS m FROM '{folder / name}.parquet'"
            account = query(binary, f"SELECT m['converged'] AS converged, m['problem'] AS problem FROM ({fit})")
            if not account["converged"]:
                sys.exit(f"{method} on {name}: {account}")
    for name, place in HELD_OUT.items():
        gains = [gain(binary, folder / f"{name}.parquet", f"{place} % 4 = {fold}") for fold in range(4)]
        print(f"{name}: tlasso gains", ", ".join(f"{gain:.3f}" for gain in gains), "a cell over flip_flop")
        # The median, as one subject with artefacts can outweigh all others.
        if not statistics.median(gains) >= -MOST_LOSS:
            sys.exit(f"tlasso predicts {name} worse than flip_flop")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
