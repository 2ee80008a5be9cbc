"""From what users pass to what the native module takes."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from kronfusion import _arrays
from kronfusion._arrays import Labels, listed, texts
from kronfusion._native import Session, Source

Place = str | os.PathLike[str]
# A value for each sample, or the name of a column or a coordinate that has one.
Key = str | ArrayLike | None
Mean = Literal["cell", "grand", "zero"] | str | int | Sequence[int | str] | None

# The settings that say how a table holds its samples, and those that say which of their cells are wanted.
LAYOUT = ("column", "columns", "sample", "modes", "value", "fill", "window", "step", "shape", "order", "dtype")
DIALECT = ("delimiter", "skip_rows", "header", "decimal_comma")
PICKS = ("names", "omit", "keep", "join")


class KronfusionWarning(UserWarning):
    """Something that the reader of a result should know, such as that samples were dropped."""


KronfusionWarning.__module__ = "kronfusion"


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
    fill: float
    window: int
    step: int
    names: Sequence[str] | None
    omit: Mapping[str | int, object]
    keep: Mapping[str | int, object]
    join: str | Sequence[str | int]
    where: str
    delimiter: str
    skip_rows: int
    header: bool
    decimal_comma: bool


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
        warnings.warn(f"the others took over from worker {url}: {fault}", RuntimeWarning, stacklevel=5)


def place(path: Place) -> str:
    """No shell has expanded ~ for us."""
    return os.path.expanduser(path)


def to_json(settings: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, and as text they fail the check of their option."""

    def plain(value: Any) -> object:
        return (
            value.tolist()
            if hasattr(value, "tolist")
            else list(value)
            if isinstance(value, range | set)
            else str(value)
        )

    return json.dumps(json.loads(json.dumps(settings, default=plain), parse_constant=str))


def options_in_sql(options: Mapping[str, Any], labels: Labels | None) -> str:
    """Modes count from 1 there."""
    given = {"edges" if name == "n_edges" else name: value for name, value in options.items()}
    if not isinstance(mean := given.get("mean"), str | None):
        modes = [mean] if np.ndim(mean) == 0 else list(mean)
        if not all(isinstance(mode, str) or (isinstance(mode, int | np.integer) and mode >= 0) for mode in modes):
            raise ValueError(f"mean is 'cell', 'grand', 'zero' or a list of modes from 0, not {mean!r}")
        given["mean"] = [mode if isinstance(mode, str) else mode + 1 for mode in modes]
    elif mean and mean[0].isdigit():
        raise ValueError(f"mean is 'cell', 'grand', 'zero' or a list of modes from 0, not {mean!r}")
    return to_json(given | {"labels": texts(labels)})


@dataclass
class Prepared:
    """Samples as a job takes them."""

    source: Source
    settings: dict[str, Any]
    # The columns of the groups to compare, and of the units.
    keys: tuple[str | None, str | None] = (None, None)


def is_table(samples: object) -> bool:
    # An xarray exports Arrow too, as a long table.
    exports_rows = hasattr(samples, "__arrow_c_stream__") and not hasattr(samples, "coords")
    return exports_rows or isinstance(samples, pa.Array) or bool(_paths(samples))


def _paths(samples: object) -> list[str]:
    paths: Sequence[Any] = samples if isinstance(samples, list | tuple) else [samples]
    return [place(path) for path in paths] if all(isinstance(path, str | os.PathLike) for path in paths) else []


def prepare(samples: Any, options: Mapping[str, Any], group: Key = None, unit: Key = None) -> Prepared:
    if isinstance(samples, Prepared):
        return samples
    settings = {name: value for name, value in options.items() if name not in Running.__annotations__}
    roles = {"group": group, "unit": unit}
    given = {role: key for role, key in roles.items() if not isinstance(key, str | None)}
    group, unit = (role if role in given else key for role, key in roles.items())
    assert isinstance(group, str | None) and isinstance(unit, str | None)
    if is_table(samples):
        return Prepared(_table(samples, settings, given, [group, unit]), settings, (group, unit))
    array = _arrays.named(samples, settings)
    for name in {group, unit} - {None, *given}:
        if name not in array.columns:
            known = "".join(f"'{other}' or " for other in array.columns)
            raise ValueError(f"these samples have nothing named '{name}'; give {known}a value for each sample")
        given[str(name)] = array.columns[str(name)]
    given |= {name: values for name, values in array.columns.items() if str(name) in settings.get("where", "")}
    array = replace(array, names=settings.pop("names", None) or array.names)
    return Prepared(_arrays.source(array, given), settings, (group, unit))


def source(samples: object) -> Source:
    """A table or an array as it is."""
    return _table(samples, None, {}, []) if is_table(samples) else prepare(samples, {}).source


def _table(table: Any, settings: dict[str, Any] | None, given: Mapping[str, Any], keys: list[str | None]) -> Source:
    if paths := _paths(table):
        if given:
            raise ValueError(f"for files, {min(given)} is the name of a column")
        return Source.paths(paths)
    table = pa.table({"x": table}) if isinstance(table, pa.Array | pa.ChunkedArray) else table
    table = table.to_frame() if hasattr(table, "to_frame") else table
    if hasattr(table, "iloc"):
        table = _of_pandas(table, settings, keys)
    for name, values in given.items():
        table = pa.table(table).append_column(name, pa.array(np.asarray(values)))
    return Source.stream(pa.RecordBatchReader.from_stream(table))


def _of_pandas(frame: Any, settings: dict[str, Any] | None, keys: list[str | None]) -> pa.Table:
    """The levels of the index become columns only where they are named, lest one pass for a cell.

    With no layout, a frame of numbers has its cells in its columns. The first level of an index of several then tells
    the samples apart, and the others are modes.
    """
    levels = [
        name or ("index" if frame.index.nlevels == 1 else f"level_{at}") for at, name in enumerate(frame.index.names)
    ]
    if settings is not None and all(dtype.kind in "biuf" for dtype in frame.dtypes):
        if len(levels) > 1 and not settings.keys() & set(LAYOUT):
            settings |= {"sample": levels[:1], "modes": levels[1:]}
        if not settings.keys() & {"column", "columns", "value"}:
            settings["columns"] = "*"
    used = [*keys, *(name for key in ("sample", "modes") for name in listed((settings or {}).get(key) or []))]
    table = pa.Table.from_pandas(frame.rename(columns=str), preserve_index=False)
    for at, name in enumerate(levels):
        if name not in table.column_names and (name in used or (settings is None and frame.index.names[at])):
            table = table.append_column(name, pa.array(frame.index.get_level_values(at)))
    return table


def estimate(method: str, samples: Prepared, options: str, running: Running) -> pa.ChunkedArray:
    """The result of an estimator, as a column of one row."""
    with session(running, Reading) as opened:
        return pa.table(opened.estimate(samples.source, to_json(samples.settings), method, options, samples.keys))[0]


def counted_from_zero(rows: pa.Array) -> pa.Table:
    """Edges or their tests as a table."""
    table = pa.Table.from_struct_array(rows)
    for at, name in enumerate(("mode", "i", "j")):
        table = table.set_column(at, name, pa.array(table[name].to_numpy() - 1))
    return table
