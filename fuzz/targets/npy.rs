//! The bytes of a `.npy` sample. They can never give more values than they have bytes.
#![no_main]

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray};
use arrow::datatypes::{DataType, Field};
use kronfusion_arrow::{Hints, Layout};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let column: ArrayRef = Arc::new(BinaryArray::from_iter_values([bytes]));
    let layout = Layout::new(&Field::new("x", DataType::Binary, true), Hints::default()).unwrap();
    if let Ok(tensors) = layout.read(&column) {
        assert!(tensors.runs[0].samples.shape().cells() <= bytes.len());
    }
});
