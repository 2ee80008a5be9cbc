"""The objects of other libraries, and their own exports, give the model of the plain array."""

import doctest
import subprocess
import sys

import anndata
import dask.array
import h5py
import mne
import networkx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray
import zarr
from conftest import assert_same_model, draw, run
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline

import kronfusion
from kronfusion import FlipFlop, Gemini, TeraLasso, Tlasso

CHANNELS = ["Fz", "Cz", "O1", "A2"]


def labels(model):
    stored = model.model_["model"][0]
    return stored["mode_names"].as_py(), stored["labels"].as_py()


def suggested(path):
    """Runs the first command that inspect suggests."""
    command = next(line for line in run("inspect", path).splitlines() if line.startswith("  kronfusion fit"))
    subprocess.run(f"{sys.executable} -m {command} -q --overwrite -o m.parquet", shell=True, check=True)
    return kronfusion.load("m.parquet")


def test_mne_epochs_and_their_export(x):
    info = mne.create_info([*CHANNELS, "STI"], 100.0, ["eeg"] * 4 + ["stim"])
    events = np.column_stack([np.arange(300) * 10, np.zeros(300, int), 1 + np.arange(300) % 2])
    data = np.concatenate([x, np.zeros((300, 1, 5))], axis=1)
    epochs = mne.EpochsArray(data, info, events, event_id={"1": 1, "2": 2}, verbose=False)
    model = FlipFlop().fit(epochs)
    assert_same_model(model, FlipFlop().fit(x))
    assert labels(model) == (["channel", "time"], [CHANNELS, ["0.0", "0.01", "0.02", "0.03", "0.04"]])
    assert kronfusion.edge_differences(epochs, "condition").num_rows == 6 + 10

    frame, expected = epochs.pick("eeg").to_data_frame(), FlipFlop().fit(1e6 * x.transpose(0, 2, 1))
    frame.to_parquet("eeg.parquet")
    frame.to_csv("eeg.csv")
    indexed = epochs.to_data_frame(index=["epoch", "time"]).drop(columns="condition")
    for found in (suggested("eeg.parquet"), suggested("eeg.csv"), FlipFlop().fit(indexed)):
        np.testing.assert_allclose(found.partial_correlations_[1], expected.partial_correlations_[1], atol=1e-5)
        assert labels(found)[1][1] == CHANNELS


def test_an_xarray_with_a_mask_and_its_export():
    x = draw((3, 4, 2), 200)
    land = np.arange(12).reshape(3, 4) % 5 != 0
    coordinates = {"day": np.arange(200), "lat": [50.0, 50.5, 51.0], "lon": [0, 1, 2, 3], "hour": [0, 12]}
    grid = xarray.DataArray(np.where(land[:, :, None], x, np.nan), coordinates, name="t2m")
    expected = FlipFlop().fit(x[:, land])
    with pytest.raises(ValueError, match="join"):
        FlipFlop(missing="em").fit(grid)
    grid.to_dataframe().reset_index().dropna().to_parquet("land.parquet")
    for found in (
        FlipFlop().fit(grid, join=["lat", "lon"]),
        FlipFlop().fit(grid.transpose("lat", "lon", "day", "hour").chunk(day=50), sample="day", join=[0, 1]),
        FlipFlop().fit("land.parquet", sample="day", modes="lat,lon,hour", value="t2m", join="lat,lon"),
    ):
        assert_same_model(found, expected)
        assert labels(found)[0] == ["lat_lon", "hour"] and labels(found)[1][0][:2] == ["50.0,1", "50.0,2"]
        np.testing.assert_allclose(found.score_samples(grid), expected.score_samples(x[:, land]), rtol=1e-5)


def test_anndata_sparse_matrices_and_their_exports():
    counts = np.random.default_rng(0).poisson(np.exp(draw((30, 12), 1)[0] / 2)).astype(float)
    cells, genes = [f"cell{at:02}" for at in range(30)], [f"G{at:02}" for at in range(12)]
    data = anndata.AnnData(scipy.sparse.csr_matrix(counts), pd.DataFrame(index=cells), pd.DataFrame(index=genes))
    expected, frame = Gemini(0.2).fit(counts[None]), data.to_df().rename_axis("cell")
    frame.to_csv("matrix.csv")
    frame.rename_axis(columns="gene").stack().rename("count").loc[lambda own: own > 0].reset_index().to_csv("long.csv")
    for found in (
        Gemini(0.2).fit(data),
        Gemini(0.2).fit(frame, modes="cell"),
        Gemini(0.2).fit("matrix.csv", modes="cell", columns="*"),
        Gemini(0.2).fit("long.csv", modes="cell,gene", value="count", fill=0),
    ):
        assert_same_model(found, expected)
        assert labels(found)[1] == [cells, genes]
    assert "--modes cell,gene --value count --fill 0" in run("inspect", "long.csv")
    assert "--modes cell --columns" in run("inspect", "matrix.csv")
    assert_same_model(Gemini(0.2).fit(scipy.sparse.coo_array(counts)), Gemini(0.2).fit(counts))


def test_arrays_on_disk_are_read_in_blocks():
    x = draw((40, 30), 8000).astype(np.float32)
    expected = FlipFlop().fit(x)
    np.save("x.npy", x)
    stored = zarr.create_array("x.zarr", shape=x.shape, chunks=(700, 40, 30), dtype="f4")
    stored[:] = x
    with h5py.File("x.h5", "w") as file:
        lazy = xarray.DataArray(dask.array.from_array(x, (900, 10, 30)))
        for array in (np.load("x.npy", mmap_mode="r"), stored, file.create_dataset("x", data=x), lazy, "x.npy"):
            found = FlipFlop().fit(array, memory_limit="32M")
            assert_same_model(found, expected)
            assert found.model_["model"][0]["passes"].as_py() > 1
        np.testing.assert_allclose(expected.score_samples(stored), expected.score_samples(x))


def test_graphs_open_in_networkx_with_every_node(x):
    odd = ["=1+1", "<b>&", 'a"b', "é"]
    model = Tlasso(n_edges=[1, 2]).fit(x, labels=[odd, range(10, 15)])
    model.save("m.parquet")
    run("edges", "m.parquet", "--mode", 1, "-o", "g.graphml")
    (edge,) = model.edges(0).to_pylist()
    for graph in (networkx.read_graphml("g.graphml"), model.to_networkx(0)):
        assert list(graph) == odd and graph.number_of_edges() == 1
        assert graph[edge["source"]][edge["target"]]["partial_correlation"] == edge["partial_correlation"]
    assert (len(model.to_networkx()), model.to_networkx().number_of_edges()) == (9, 3)


def test_a_frame_is_cross_validated_with_the_layout_of_its_fit(x):
    frame = pd.DataFrame(x.reshape(300, 20)).add_prefix("c").assign(subject=np.arange(300) % 10)
    found = cross_val_score(FlipFlop(), frame, params={"columns": "c*", "shape": "4,5"})
    np.testing.assert_allclose(found, cross_val_score(FlipFlop(), x))


def test_the_habits_of_scikit_learn(x):
    for model in (FlipFlop(transform="standardize").fit(x), TeraLasso().fit(x)):
        white = model.transform(x)
        np.testing.assert_allclose(model.inverse_transform(white), x, atol=1e-9)
        np.testing.assert_allclose(model.mahalanobis(x), (white**2).sum(axis=(1, 2)))
        for edge in model.edges().to_pylist():
            found = model.partial_correlations_[edge["mode"]][edge["j"], edge["i"]]
            assert found == pytest.approx(edge["partial_correlation"])
    pipeline = make_pipeline(FlipFlop(flatten=True), LogisticRegression()).fit(x, x[:, 0, 0] > x[:, 0, 0].mean())
    assert pipeline[0].n_features_in_ == pipeline[1].n_features_in_ == len(pipeline[0].get_feature_names_out()) == 20
    best = [GridSearchCV(Tlasso(), {"rho": [0.01, 0.1, 1]}).fit(unit * x).best_params_ for unit in (1, 1e-6)]
    assert best[0] == best[1] == {"rho": 0.01}


@pytest.mark.parametrize("part", ["_estimators", "_inference"])
def test_the_examples_in_docstrings(part):
    module = __import__(f"kronfusion.{part}", fromlist=["_"])
    for name in kronfusion.__all__:
        if getattr(module, name, None) is getattr(kronfusion, name):
            example = doctest.DocTestParser().get_doctest(
                getattr(module, name).__doc__, {"np": np, "kronfusion": kronfusion}, name, None, 0
            )
            assert doctest.DocTestRunner().run(example).failed == 0
