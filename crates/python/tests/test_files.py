"""Files and folders as other writers leave them."""

import decimal
import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kronfusion


def write(name, table, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), name, **options)


def column(query):
    return kronfusion.sql(query)[0].to_pylist()


def tagged(values, metadata):
    return pa.table([values], pa.schema([pa.field("x", values.type, metadata=metadata)]))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1.234e-17]), pa.array([decimal.Decimal("2.50")])),
        (pa.array([0.5], pa.float32()).cast(pa.float16()), pa.array([70001], pa.int32())),
    ],
)
def test_uniting_types_keeps_every_value(first, second):
    write("t/a.parquet", {"v": first})
    write("t/b.parquet", {"v": second})
    assert column("SELECT v FROM 't' ORDER BY v") == [float(first[0].as_py()), float(second[0].as_py())]


def test_nested_lists_with_other_labels_do_not_merge():
    for name, channels in (("a", ["Fz", "Cz"]), ("b", ["Cz", "Fz"])):
        write(
            f"t/{name}.parquet", tagged(pa.array([[[1.0], [2.0]]]), {"kronfusion:labels": json.dumps([channels, [0]])})
        )
    with pytest.raises(ValueError, match="labels are in different orders"):
        column("SELECT tensor_grams(x) FROM 't'")


def test_a_pickle_in_one_tag_leaves_the_others():
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3], permutation=[1, 0])
    x = pa.ExtensionArray.from_storage(kind, pa.array([range(6)], kind.storage_type))
    schema = pa.schema([("x", kind), pa.field("other", pa.int8(), metadata={"pickle": b"\x80\x04\xff"})])
    write("t.parquet", pa.table([x, [1]], schema))
    assert column("SELECT tensor_grams(x)['shape'] FROM 't.parquet'") == [[3, 2]]


def test_lists_of_tensors_and_views_of_lists():
    kind = pa.fixed_shape_tensor(pa.float64(), [2, 3])
    inner = pa.ExtensionArray.from_storage(kind, pa.array([range(6)] * 2, kind.storage_type))
    write(
        "t.parquet",
        {"x": pa.ListArray.from_arrays([0, 2], inner), "v": pa.array([[1.0, 2.0]], pa.list_view(pa.float64()))},
    )
    with pytest.raises(ValueError, match="list of tensors"):
        column("SELECT tensor_grams(x) FROM 't.parquet'")
    assert column("SELECT tensor_grams(tensor(v, [2]))['n'] FROM 't.parquet'") == [1]


def test_an_absent_count_of_nulls_prunes_nothing():
    write("t.parquet", {"g": [1, None, 2, None]}, store_schema=False, write_page_index=False)
    # In Thrift's compact form: null_count = 2 becomes distinct_count, and max_value is one field nearer.
    head, found, tail = Path("t.parquet").read_bytes().rpartition(b"\x16\x04\x28\x08")
    Path("t.parquet").write_bytes(head + b"\x26\x04\x18\x08" + tail)
    assert found and not pq.read_metadata("t.parquet").row_group(0).column(0).statistics.has_null_count
    assert column("SELECT count(*) FROM 't.parquet' WHERE g IS NULL") == [2]


def test_what_a_folder_or_a_glob_takes():
    for name, value in {"z[1]/a": 1, "z1/a": 2, "z1/k=/b": 3, "lake/delta/a": 4, "lake/plain/a": 5}.items():
        write(f"{name}.parquet", {"v": [value]})
    for name in ("z1/Icon\r", "z1/participants", "lake/delta/_delta_log/0.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("not Parquet")
    os.symlink("..", "z[1]/loop")
    assert column("SELECT v FROM 'z[1]/*.parquet'") == [1]
    assert column("SELECT v FROM 'z1' WHERE k IS NULL ORDER BY v") == [2, 3]
    assert column("SELECT v FROM 'lake/p*/*.parquet'") == [5]
    for name in ("lake/delta/*.parquet", "lake/**/*.parquet"):
        with pytest.raises(ValueError, match="Delta"):
            column(f"SELECT v FROM '{name}'")
    os.symlink("unfetched", "lake/plain/b.parquet")
    with pytest.raises(ValueError, match="link to nothing"):
        column("SELECT v FROM 'lake/plain'")
