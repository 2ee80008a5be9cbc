"""From what users pass to what the native module takes."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from kronfusion._native import Session, Source

Place = str | os.PathLike[str]
Labels = Iterable[Iterable[object] | None]


class Stream(Protocol):
    """A table of PyArrow, Polars, DuckDB, pandas or any other library that exports Arrow."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Samples = ArrayLike | Stream | Place | Sequence[Place]


class Running(TypedDict, total=False):
    """How to run a job. These are the command line's flags of the same names."""

    memory_limit: int | str
    anonymous: bool
    workers: str | Sequence[str]
    tls_ca: Place


class Reading(Running, total=False):
    """Also how a table holds its samples, and which of them to use."""

    column: str
    columns: str | Sequence[str]
    shape: Sequence[int]
    order: Literal["C", "F"]
    dtype: str
    sample: str | Sequence[str]
    modes: str | Sequence[str]
    value: str
    where: str


def listed(names: str | Sequence[str]) -> list[str]:
    return names.split(",") if isinstance(names, str) else list(names)


def _sizes(shape: Sequence[int]) -> list[int]:
    if (sizes := np.atleast_1d(shape)).dtype.kind not in "iu" or sizes.ndim > 1:
        raise ValueError(f"a shape is whole numbers, such as (3, 4), not {shape!r}")
    return [int(size) for size in sizes]


def layout(options: Reading) -> dict[str, object]:
    shape = options.get("shape")
    return {
        **{name: options.get(name) for name in ("column", "order", "dtype", "value")},
        "shape": None if shape is None else _sizes(shape),
        "columns": ",".join(listed(options.get("columns", []))) or None,
        "sample": listed(options.get("sample", [])),
        "modes": listed(options.get("modes", [])),
        "filter": options.get("where"),
    }


@contextmanager
def session(options: Running, valid: type[Running] = Running) -> Iterator[Session]:
    if unknown := options.keys() - valid.__annotations__.keys():
        names = ", ".join(sorted(valid.__annotations__))
        raise ValueError(f"there is no option '{min(unknown)}' here; the valid options are {names}")
    limit, workers, authority = options.get("memory_limit"), options.get("workers"), options.get("tls_ca")
    opened = Session(
        None if limit is None else str(limit),
        options.get("anonymous", False),
        None if workers is None else listed(workers),
        None if authority is None else Path(place(authority)).read_text("utf-8-sig").encode(),
    )
    yield opened
    for url, fault in opened.faults():
        warnings.warn(f"the others took over from worker {url}: {fault}", RuntimeWarning, stacklevel=4)


def place(path: Place) -> str:
    """No shell has expanded ~ for us."""
    return os.path.expanduser(path)


def texts(labels: Labels | None) -> list[list[str]] | None:
    if labels is None:
        return None
    modes = [[] if mode is None else mode for mode in labels]
    if any(isinstance(mode, str) or not isinstance(mode, Iterable) for mode in modes):
        raise ValueError('labels is one list of labels per mode, such as [["Cz", "Pz"], ["early", "late"]]')
    return [[str(label) for label in mode] for mode in modes]


def source(samples: Samples | Source, names: Sequence[str] | None = None) -> Source:
    """`names` are those of an array's modes. Any other input has its own."""
    if isinstance(samples, Source):
        return samples
    paths = samples if isinstance(samples, list | tuple) and samples else [samples]
    if isinstance(samples, pa.Array | pa.ChunkedArray):
        samples = pa.table({"x": samples})
    if hasattr(samples, "__arrow_c_stream__"):
        found = Source.stream(_reader(samples))
    elif all(isinstance(path, str | os.PathLike) for path in paths):
        found = Source.paths([place(path) for path in paths if isinstance(path, str | os.PathLike)])
    else:
        return array(samples, names=names)
    if names is not None:
        raise ValueError("names are for the modes of an array; a table has them in the dim_names of its tensors")
    return found


def _reader(table: Any) -> pa.RecordBatchReader:
    table = table.to_frame() if hasattr(table, "to_frame") else table
    if hasattr(table, "iloc"):
        # pandas would export its index as one more column, which could pass for a cell.
        table = pa.Table.from_pandas(table, preserve_index=False)
    return pa.RecordBatchReader.from_stream(table)


def array(
    samples: object,
    column: str = "x",
    names: Sequence[str] | None = None,
    labels: Labels | None = None,
    keys: Mapping[str, ArrayLike] | None = None,
) -> Source:
    """A view of the samples. Only what Arrow has no view of is copied: booleans, masks, reversed or swapped bytes."""
    x = np.asanyarray(samples)
    if x.dtype.kind not in "biuf":
        raise ValueError(
            f"this {type(samples).__name__} has cells of type {x.dtype}; samples are an array of real numbers, "
            "an Arrow table or stream, or paths"
        )
    if x.ndim < 2:
        raise ValueError(f"an array of samples has shape (n, d_1, …, d_L), not {x.shape}; for one sample, pass x[None]")
    if isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
    dtype = np.dtype(np.uint8 if x.dtype.kind == "b" else f"{x.dtype.kind}{min(x.itemsize, 8)}")
    if x.dtype != dtype or not x.flags.aligned or any(step < 0 or step % x.itemsize for step in x.strides):
        x = np.array(x, dtype, order="C")
    strides = [step // x.itemsize for step in x.strides]
    span = 1 + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True)) if x.size else 0
    values = pa.array(np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,), writeable=False))
    batch = pa.table(dict(keys)).combine_chunks().to_batches()[0] if keys and len(x) else None
    if batch is not None and (batch.num_rows != len(x) or column in batch.schema.names):
        raise ValueError(f"each key needs one value for each of the {len(x)} samples, and a name other than '{column}'")
    return Source.array(
        values, x.shape, strides, column, None if names is None else listed(names), texts(labels), batch
    )
