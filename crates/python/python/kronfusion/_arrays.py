"""Arrays of any library, with their names. None of those libraries is imported: each is known by what it has."""

import math
import mmap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from kronfusion._native import Source

Labels = Iterable[Iterable[object] | None]

# An array that is not in memory is read whole up to this size, and beyond it in blocks of the second.
SMALL_BYTES, BLOCK_BYTES = 32 << 20, 4 << 20
# Storage that is compressed in chunks is read a chunk at a time, up to this size.
MOST_CHUNK_BYTES = 128 << 20


def listed(names: str | Iterable[Any]) -> list[Any]:
    return names.split(",") if isinstance(names, str) else list(names)


def texts(labels: Labels | None) -> list[list[str]] | None:
    if labels is None:
        return None
    modes = [[] if mode is None else mode for mode in labels]
    if any(isinstance(mode, str) or not isinstance(mode, Iterable) for mode in modes):
        raise ValueError('labels is one list of labels per mode, such as [["Cz", "Pz"], ["early", "late"]]')
    return [[str(label) for label in mode] for mode in modes]


@dataclass
class Named:
    """Samples along the first axis of anything that can be sliced, and columns that may describe them."""

    values: Any
    names: Sequence[str] | None = None
    labels: Labels | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)


def named(samples: Any, settings: dict[str, Any]) -> Named:
    """Takes from the `settings` those that say how an xarray holds its samples."""
    if hasattr(samples, "dims") and hasattr(samples, "coords"):
        return _of_xarray(samples, settings)
    if hasattr(samples, "obs_names") and hasattr(samples, "var_names"):
        return Named(_dense(samples.X[:])[None], ["cell", "gene"], [samples.obs_names, samples.var_names])
    if hasattr(samples, "ch_names") and hasattr(samples, "events"):
        kinds = zip(samples.ch_names, samples.get_channel_types(), strict=True)
        channels = [name for name, kind in kinds if kind != "stim" and name not in samples.info["bads"]]
        values, events = samples.get_data(picks=channels), {code: name for name, code in samples.event_id.items()}
        columns = {"condition": [events[code] for code in samples.events[:, 2]]}
        columns |= {} if samples.metadata is None else dict(samples.metadata.items())
        return Named(values, ["channel", "time"], [channels, samples.times], columns)
    if hasattr(samples, "ch_names"):
        raise ValueError("a continuous recording is not samples; cut it up first, as mne.make_fixed_length_epochs does")
    return Named(samples.tocsr() if hasattr(samples, "tocsr") else samples)


def _of_xarray(data: Any, settings: dict[str, Any]) -> Named:
    value = settings.pop("value", None)
    if hasattr(data, "data_vars"):
        names = listed(value or data.data_vars)
        data = data[names[0]] if len(names) == 1 else data[names].to_dataarray().transpose(..., "variable")
    sample, modes = (None if (own := settings.pop(key, None)) is None else listed(own) for key in ("sample", "modes"))
    if unknown := {*(sample or []), *(modes or [])} - set(data.dims):
        raise ValueError(f"there is no dimension '{min(unknown)}'; the dimensions are {', '.join(data.dims)}")
    if sample is None:
        sample = list(data.dims[:1]) if modes is None else [name for name in data.dims if name not in modes]
    modes = [name for name in data.dims if name not in sample] if modes is None else modes
    if len(sample) != 1:
        data, sample = (data.stack(_sample=sample) if sample else data.expand_dims("_sample")), ["_sample"]
    data = data.transpose(*sample, *modes)
    labels = [data[name].to_index() if name in data.coords else None for name in modes]
    columns = {name: own.values for name, own in data.coords.items() if list(own.dims) == sample}
    return Named(data, [str(name) for name in modes], labels, columns)


def _dense(values: Any) -> NDArray[Any]:
    dense: NDArray[Any] = np.asanyarray(values.toarray() if hasattr(values, "toarray") else values)
    return dense


def source(samples: Named, keys: Mapping[str, ArrayLike] | None = None, column: str = "x") -> Source:
    """The samples with the columns `keys`. A large array that is not NumPy's own is read a block at a time."""
    values = samples.values if hasattr(samples.values, "shape") else np.asarray(samples.values)
    table = pa.table({name: np.asarray(key) for name, key in (keys or {}).items()})
    if keys and values.shape and (table.num_rows != values.shape[0] or column in keys):
        raise ValueError(
            f"each key needs one value for each of the {values.shape[0]} samples, and a name other than '{column}'"
        )
    names, labels = None if samples.names is None else listed(samples.names), texts(samples.labels)

    def view(block: Any, start: int = 0) -> Source:
        x = _numbers(_dense(block), type(samples.values).__name__)
        own = table.slice(start, len(x)).combine_chunks().to_batches()[0] if keys and len(x) else None
        strides = [step // x.itemsize for step in x.strides]
        span = 1 + sum((size - 1) * step for size, step in zip(x.shape, strides, strict=True)) if x.size else 0
        flat = pa.array(np.lib.stride_tricks.as_strided(x, (span,), (x.itemsize,), writeable=False))
        return Source.array(flat, x.shape, strides, column, names, labels, own)

    size = math.prod(values.shape) * np.dtype(getattr(values, "dtype", float)).itemsize
    if size <= SMALL_BYTES or (isinstance(values, np.ndarray) and not isinstance(values, np.memmap)):
        return view(values)
    rows, chunks = values.shape[0], getattr(values, "chunks", None)
    chunk = int(np.max(chunks[0])) if chunks else 1
    chunk = chunk if chunk * size // rows <= MOST_CHUNK_BYTES else max(1, MOST_CHUNK_BYTES * rows // size)
    block = chunk * max(1, BLOCK_BYTES * rows // size // chunk)
    return Source.blocks(lambda start, stop: view(_block(values, start, stop), start), rows, block)


def _block(values: Any, start: int, stop: int) -> Any:
    if not isinstance(values, np.memmap):
        return values[start:stop]
    block, owner = np.array(values[start:stop]), values.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # Pages that were read would stay in this process's memory. Those of a private map may hold changes.
    if isinstance(owner, mmap.mmap) and values.mode != "c" and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)
    return block


def _numbers(x: NDArray[Any], kind: str) -> NDArray[Any]:
    """Only what Arrow has no view of is copied: booleans, masks, reversed or swapped bytes."""
    if x.dtype.kind == "O" and x.ndim:
        x = x.astype(np.float64)
    if x.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported; pass real numbers, such as the real and imaginary parts as a mode"
        )
    if x.dtype.kind not in "biuf":
        raise ValueError(
            f"this {kind} has cells of type {x.dtype}; samples are an array of real numbers, "
            "an Arrow table or stream, or paths"
        )
    if x.ndim < 2:
        raise ValueError(
            f"an array of samples has shape (n, d_1, …, d_L), not {x.shape}. Reshape your data: one sample is x[None]"
        )
    if isinstance(x, np.ma.MaskedArray):
        x = np.ma.filled(x.astype(np.result_type(x.dtype, np.float32)), np.nan)
    dtype = np.dtype(np.uint8 if x.dtype.kind == "b" else f"{x.dtype.kind}{min(x.itemsize, 8)}")
    is_plain = x.dtype == dtype and x.flags.aligned and all(step >= 0 and step % x.itemsize == 0 for step in x.strides)
    return x if is_plain else np.array(x, dtype, order="C")
