//! Field metadata, as lines of an extension name, its metadata and labels, on a column of twelve values.
#![no_main]

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, ListArray};
use arrow::datatypes::{Field, Float32Type};
use kronfusion_arrow::{Hints, Layout};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let keys =
        ["ARROW:extension:name", "ARROW:extension:metadata", "kronfusion:labels", "kronfusion:rounding"];
    let metadata = keys.iter().zip(text.lines()).map(|(&key, value)| (key.into(), value.into())).collect();
    let column: ArrayRef =
        Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>([Some([Some(1.0); 12])]));
    let field = Field::new("x", column.data_type().clone(), true).with_metadata(metadata);
    if let Ok(tensors) = Layout::new(&field, Hints::default()).and_then(|layout| layout.read(&column)) {
        assert_eq!(tensors.runs[0].samples.to_f64(), [1.0; 12]);
    }
});
