use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use arrow::datatypes::{DataType, Field, Schema};
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, Order, Result, Stack, parse_dtype};
use kronfusion_core::{Missing, Shape};
use serde_json::{Value, json};

/// Every good case holds this 2 × 3 sample.
const SAMPLE: [f64; 6] = [1.0, 0.0, 3.0, 0.0, 5.0, 6.0];

fn list(item: DataType) -> DataType {
    DataType::new_list(item, true)
}

fn record(members: &[(&str, DataType)]) -> DataType {
    DataType::Struct(
        members.iter().map(|(name, data_type)| Field::new(*name, data_type.clone(), true)).collect(),
    )
}

fn array(data_type: &DataType, rows: &Value) -> ArrayRef {
    let schema = Arc::new(Schema::new(vec![Field::new("x", data_type.clone(), true)]));
    let mut decoder = arrow::json::ReaderBuilder::new(schema).build_decoder().unwrap();
    decoder.serialize(&rows.as_array().unwrap().iter().map(|row| json!({ "x": row })).collect_vec()).unwrap();
    decoder.flush().unwrap().unwrap().column(0).clone()
}

fn field(array: &ArrayRef, tag: (&str, &str)) -> Field {
    let metadata = [("ARROW:extension:name", tag.0), ("ARROW:extension:metadata", tag.1)]
        .map(|(key, value)| (key.into(), value.into()));
    Field::new("x", array.data_type().clone(), true).with_metadata(metadata.into())
}

fn shaped(order: Order) -> Hints {
    Hints { shape: Some(Shape::new([2, 3]).unwrap()), order, dtype: None }
}

/// The shape, row and values of each sample.
fn read(array: &ArrayRef, tag: (&str, &str), hints: Hints) -> Result<Vec<(String, usize, Vec<f64>)>> {
    let mut tensors = Layout::new(&field(array, tag), hints)?.require_shape()?.read(array)?;
    tensors.keep_usable(Missing::Error)?;
    let samples = tensors.runs.iter().flat_map(|run| (0..run.rows.len()).map(move |at| (run, at)));
    Ok(samples
        .map(|(run, at)| (run.axes.shape().to_string(), run.rows[at], run.samples.slice(at..at + 1).to_f64()))
        .collect())
}

const NONE: (&str, &str) = ("", "");

fn npy(descr: &str, fortran: &str, shape: &str, values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    b"\x93NUMPY\x01\x00"
        .iter()
        .copied()
        .chain((header.len() as u16).to_le_bytes())
        .chain(header.bytes())
        .chain(values)
        .collect()
}

#[test]
fn every_form_gives_the_same_sample_and_skips_null_rows() {
    use DataType::*;
    let (flat, by_columns) = (json!([1, 0, 3, 0, 5, 6]), json!([1, 0, 0, 5, 3, 6]));
    let variable = record(&[("data", list(Float32)), ("shape", list(UInt64))]);
    let sparse = record(&[("values", list(Float32)), ("indices", list(UInt8))]);
    let vector =
        record(&[("type", Int8), ("size", Int32), ("indices", list(Int32)), ("values", list(Float64))]);
    let matrix = record(&[
        ("type", Int8),
        ("numRows", Int32),
        ("numCols", Int32),
        ("colPtrs", list(Int32)),
        ("rowIndices", list(Int32)),
        ("values", list(Float64)),
        ("isTransposed", Boolean),
    ]);
    let spark = |kind: i8, by_rows: bool, starts: Value, indices: Value, values: Value| json!({"type": kind, "numRows": 2, "numCols": 3, "colPtrs": starts, "rowIndices": indices, "values": values, "isTransposed": by_rows});
    let daft =
        |steps: bool| json!({"datatype": {"FixedShapeSparseTensor": ["Float32", [2, 3], steps]}}).to_string();
    let (absolute, stepped, none) = (daft(false), daft(true), Hints::default);
    let cases = [
        (
            list(Float16),
            flat.clone(),
            ("arrow.fixed_shape_tensor", r#"{"shape":[2,3],"permutations":null}"#),
            none(),
        ),
        (
            list(Int16),
            by_columns.clone(),
            ("arrow.fixed_shape_tensor", r#"{"shape":[3,2],"permutation":[1,0]}"#),
            none(),
        ),
        (list(UInt32), flat.clone(), ("ray.data.arrow_tensor_v2", "[2, 3]"), none()),
        (list(Float32), flat.clone(), ("ray.data.arrow_tensor_v2", "\u{80}pickle"), shaped(Order::C)),
        (
            list(Float32),
            flat.clone(),
            ("daft.super_extension", r#"{"datatype":{"FixedShapeTensor":["Float32",[2,3]]}}"#),
            none(),
        ),
        (
            list(list(Int8)),
            json!([[1, 0, 3], [0, 5, 6]]),
            ("datasets.features.features.Array2DExtensionType", r#"[[null,3],"int8"]"#),
            none(),
        ),
        (list(Decimal128(9, 3)), by_columns.clone(), NONE, shaped(Order::F)),
        (
            variable,
            json!({"data": by_columns, "shape": [3, 2]}),
            ("arrow.variable_shape_tensor", r#"{"permutation":[1,0]}"#),
            none(),
        ),
        (
            sparse.clone(),
            json!({"values": [1, 3, 5, 6], "indices": [0, 2, 4, 5]}),
            ("daft.super_extension", &absolute),
            none(),
        ),
        (
            sparse,
            json!({"values": [1, 3, 5, 6], "indices": [0, 2, 2, 1]}),
            ("daft.super_extension", &stepped),
            none(),
        ),
        (
            vector.clone(),
            json!({"type": 0, "size": 6, "indices": [0, 2, 4, 5], "values": [1, 3, 5, 6]}),
            NONE,
            shaped(Order::C),
        ),
        (vector, json!({"type": 1, "values": flat}), NONE, shaped(Order::C)),
        (matrix.clone(), spark(1, false, Value::Null, Value::Null, by_columns.clone()), NONE, none()),
        (matrix.clone(), spark(1, true, Value::Null, Value::Null, flat.clone()), NONE, none()),
        (
            matrix.clone(),
            spark(0, false, json!([0, 1, 2, 4]), json!([0, 1, 0, 1]), json!([1, 5, 3, 6])),
            NONE,
            none(),
        ),
        (matrix, spark(0, true, json!([0, 2, 4]), json!([0, 2, 1, 2]), json!([1, 3, 5, 6])), NONE, none()),
    ];
    for (data_type, row, tag, hints) in cases {
        let found = read(&array(&data_type, &json!([row, null, row, row])).slice(1, 3), tag, hints).unwrap();
        assert_eq!(found, [1, 2].map(|row| ("2x3".into(), row, SAMPLE.to_vec())), "{row}");
    }
}

#[test]
fn a_permutation_that_is_not_its_own_inverse_follows_the_specification() {
    let stored = array(&list(DataType::Float64), &json!([(0..24).collect_vec()]));
    let tag =
        ("arrow.fixed_shape_tensor", r#"{"shape":[2,3,4],"permutation":[2,0,1],"dim_names":["a","b","c"]}"#);
    let axes = Layout::new(&field(&stored, tag), Hints::default()).unwrap().axes().unwrap().unwrap();
    assert_eq!(axes.names().unwrap(), ["c", "a", "b"]);
    let expected =
        itertools::iproduct!(0..4, 0..2, 0..3).map(|(c, a, b)| f64::from(12 * a + 4 * b + c)).collect();
    assert_eq!(read(&stored, tag, Hints::default()).unwrap(), [("4x2x3".into(), 0, expected)]);
}

#[test]
fn bytes_are_npy_files_or_raw_values() {
    let files = [
        npy("<f4", "False", "(2, 3)", SAMPLE.iter().flat_map(|&x| (x as f32).to_le_bytes())),
        npy(">i2", "False", "(2, 3)", SAMPLE.iter().flat_map(|&x| (x as i16).to_be_bytes())),
        npy("|u1", "True", "(2, 3)", [1, 0, 0, 5, 3, 6]),
    ];
    let found = read(&(Arc::new(BinaryArray::from_iter_values(files)) as _), NONE, Hints::default()).unwrap();
    assert_eq!(found, [0, 1, 2].map(|row| ("2x3".into(), row, SAMPLE.to_vec())));

    let raw: ArrayRef =
        Arc::new(BinaryArray::from_iter_values([SAMPLE.iter().flat_map(|x| x.to_le_bytes()).collect_vec()]));
    assert_eq!(
        read(&raw, NONE, Hints { dtype: parse_dtype("f64").ok(), ..shaped(Order::C) }).unwrap()[0].2,
        SAMPLE
    );
    assert!(read(&raw, NONE, Hints::default()).unwrap_err().to_string().contains("dtype"));
    for (file, cause) in [
        (npy("|O", "False", "(1,)", [0]), "not plain real numbers"),
        (npy("<f8", "False", "(6845944445032522639, 3)", [0]), ".npy"),
        (npy("<f8", "False", "(99999, 9999)", [0]), "has 1 bytes"),
    ] {
        let error = read(&(Arc::new(BinaryArray::from_iter_values([file])) as _), NONE, Hints::default())
            .unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn malformed_rows_are_refused_by_their_row() {
    let (flat, nested) = (list(DataType::Float64), list(list(DataType::Float64)));
    let (good, sparse) = (
        json!([[1, 2, 3], [4, 5, 6]]),
        record(&[("values", flat.clone()), ("indices", list(DataType::Int64))]),
    );
    let cases = [
        (&nested, json!([good, null, [[1, 2], [3, 4, 5, 6]]]), "ragged"),
        (&nested, json!([good, null, [[1, 2, 3], [4, null, 6]]]), "null cell"),
        (&nested, json!([good, null, [[1, 2, 3], [4, "NaN", 6]]]), "NaN at cell [2, 2]"),
        (&nested, json!([good, null, [[1, 2, "-inf"], [4, 5, 6]]]), "infinity (-inf) at cell [1, 3]"),
        (&nested, json!([good, null, [[1, 2], [3, 4], [5, 6]]]), "shape 3x2, not 2x3"),
        (&flat, json!([SAMPLE, null, [1, 2, 3]]), "3 values, but shape 2x3 has 6"),
        (&sparse, json!([null, null, {"values": [1], "indices": [6]}]), "outside its 6 cells"),
        (&sparse, json!([null, null, {"values": [1, 2], "indices": [3, 3]}]), "one cell twice"),
    ];
    for (data_type, rows, cause) in cases {
        let error = read(&array(data_type, &rows), NONE, shaped(Order::C)).unwrap_err();
        assert!(
            matches!(&error, kronfusion_arrow::Error::Sample { row: 2, cause: found } if found.to_string().contains(cause)),
            "{error:?}"
        );
    }
}

#[test]
fn stacked_columns_become_the_first_mode() {
    let rows = [json!([[1, 0, 3], null, null]), json!([[0, 5, 6], null, [7, 8, 9]])]
        .map(|rows| array(&list(DataType::Float32), &rows));
    let cells =
        SAMPLE.map(|cell| array(&DataType::Int64, &json!([cell as i64, null, (cell > 0.0).then_some(1)])));
    for (columns, shape) in [(&rows[..], "2x3"), (&cells[..], "6")] {
        let tensors = Stack::new(&columns.iter().map(|column| field(column, NONE).into()).collect_vec())
            .unwrap()
            .read(columns)
            .unwrap();
        let mut tensors = tensors;
        let dropped = tensors.keep_usable(Missing::Drop).unwrap();
        let run = &tensors.runs[0];
        assert_eq!(
            (run.axes.shape().to_string(), &run.rows[..], run.samples.to_f64(), &dropped.runs[0].rows[..]),
            (shape.into(), &[0][..], SAMPLE.to_vec(), &[2][..])
        );
    }
}
