"""The examples of the manual, and the output that it shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anndata
import mne
import numpy as np
import pandas as pd
import pytest
import xarray
from conftest import draw

REPOSITORY = Path(__file__).parents[3]


def readers_objects():
    """What the recipes take the reader to have."""
    subjects = np.arange(200) % 20
    trials, info = draw((5, 12), 200), mne.create_info(["Fz", "Cz", "Pz", "O1", "O2"], 100.0, "eeg")
    metadata = pd.DataFrame({"subject": subjects, "group": subjects < 10})
    cells, genes = (pd.DataFrame(index=[f"{name}{at}" for at in range(size)]) for name, size in (("c", 60), ("g", 40)))
    counts = np.random.default_rng(0).poisson(np.exp(draw((60, 40), 1)[0] / 2)).astype(float)
    grid = np.where(np.arange(20).reshape(4, 5) % 3, draw((6, 4, 5), 90), np.nan)
    days = {"day": pd.date_range("2020-01-01", periods=90), "hour": range(6), "lat": range(4), "lon": range(5)}
    return {
        "epochs": mne.EpochsArray(trials, info, metadata=metadata, verbose=False),
        "adata": anndata.AnnData(counts, cells, genes),
        "temperature": xarray.DataArray(grid, days),
    }


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/tutorial.md", "docs/recipes.md"])
def test_the_examples_run_and_print_what_is_shown(page, capsys):
    Path("examples").symlink_to(REPOSITORY / "examples")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    names, printed = readers_objects(), ""
    path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    for language, code in blocks:
        if language == "python":
            exec(code, names)
            printed = capsys.readouterr().out
        elif language == "sh" and code.startswith(("kronfusion", "mkdir")):
            run = subprocess.run(["sh", "-ec", code], env=os.environ | path, capture_output=True, text=True)
            assert run.returncode == 0, run.stderr
            printed = run.stdout
        elif language == "text" and page.startswith("docs"):
            assert set(code.splitlines()) <= set(printed.splitlines()), printed
    assert any(language == "python" for language, _ in blocks)
