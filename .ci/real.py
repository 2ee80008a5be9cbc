"""Fits real samples with every estimator, and holds the default graph's predictions to the dense model's."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

# The samples that each set holds out: whole subjects, where it has them.
HELD_OUT = {
    "covid_serology": "row_number() OVER () % 4 = 0",
    "era5_temperature": "row_number() OVER () % 4 = 0",
    "eeg_alcoholism": "dense_rank() OVER (ORDER BY subject) % 4 = 0",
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


def main(binary: str, folder: Path) -> None:
    for name, methods in (OTHERS | {name: ["gemini", "teralasso"] for name in HELD_OUT}).items():
        for method in methods:
            fit = f"SELECT {method}(x, {{missing: 'drop'}}) AS m FROM '{folder / name}.parquet'"
            account = query(binary, f"SELECT m['converged'] AS converged, m['problem'] AS problem FROM ({fit})")
            if not account["converged"]:
                sys.exit(f"{method} on {name}: {account}")
    for name, held_out in HELD_OUT.items():
        scores = query(
            binary,
            f"""WITH split AS (SELECT x, {held_out} AS test FROM '{folder / name}.parquet'),
                fits AS (SELECT flip_flop(x) AS dense, tlasso(x) AS sparse FROM split WHERE NOT test)
            SELECT avg(log_likelihood(x, dense) / cardinality(x)) AS dense,
                avg(log_likelihood(x, sparse) / cardinality(x)) AS sparse
            FROM split, fits WHERE test""",
        )
        print(name, scores)
        if not scores["sparse"] >= scores["dense"] - MOST_LOSS:
            sys.exit(f"tlasso predicts {name} worse than flip_flop")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
