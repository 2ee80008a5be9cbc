//! Raw little-endian values, and the contents of `.npy` files.

use arrow::array::{ArrayRef, AsArray};
use arrow::buffer::MutableBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use itertools::Itertools;
use kronfusion_core::{Part, Samples, Shape, ensure, message};

use super::{Emit, Found};
use crate::{Error, Npy, Result, numbers};

pub(super) fn read(array: &ArrayRef, dtype: Option<&DataType>, emit: Emit<'_>) -> Result<()> {
    let array = if matches!(array.data_type(), DataType::FixedSizeBinary(_)) {
        cast(array, &DataType::LargeBinary)?
    } else {
        array.clone()
    };
    let rows = cast(&array, &DataType::BinaryView)?;
    let rows = rows.as_binary_view().iter().flatten().collect_vec();
    let mut first = 0;
    while let Some(bytes) = rows.get(first) {
        let encoding = encoding(bytes, dtype).map_err(|error| error.at(first))?;
        let (header, values) = bytes.split_at(encoding.header_bytes);
        // Rows mostly have the very same header, which is slow to parse.
        let is_alike = |other: &&&[u8]| {
            other.len() == bytes.len()
                && other.starts_with(header)
                && other.starts_with(Npy::MAGIC) == bytes.starts_with(Npy::MAGIC)
        };
        let alike = rows[first..].iter().take_while(is_alike).collect_vec();
        let mut buffer = MutableBuffer::new(alike.len() * values.len());
        alike.iter().for_each(|bytes| buffer.extend_from_slice(&bytes[header.len()..]));
        emit(Found::Samples(first, decode(&encoding, buffer).map_err(|error| error.at(first))?))?;
        first += alike.len();
    }
    Ok(())
}

fn encoding(bytes: &[u8], dtype: Option<&DataType>) -> Result<Npy> {
    match (bytes.starts_with(Npy::MAGIC), dtype) {
        (true, _) => Npy::parse(bytes)
            .and_then(|npy| npy.expect_bytes((bytes.len() - npy.header_bytes) as u64).map(|()| npy)),
        (_, None) => Err(Error::input(message![
            "a sample's bytes are not a .npy file";
            "for raw values give ", Part::setting("dtype"), " and ", Part::setting("shape"),
            ", or in SQL use tensor(x, [3, 4], {dtype: 'f32'})"
        ])),
        (_, Some(dtype)) => {
            let (size, len) = (dtype.primitive_width().unwrap_or(1), bytes.len());
            ensure!(
                len > 0 && len.is_multiple_of(size),
                Input,
                "a sample has {len} bytes, which are not whole values of {dtype}"
            );
            let sizes = vec![(len / size) as u64];
            Ok(Npy { dtype: dtype.clone(), big_endian: false, sizes, column_major: false, header_bytes: 0 })
        }
    }
}

fn decode(encoding: &Npy, buffer: MutableBuffer) -> Result<Samples> {
    let (values, sizes) = (encoding.values(buffer)?, encoding.sizes.iter().copied());
    if !encoding.column_major {
        return numbers::samples(&values, Shape::new(sizes)?);
    }
    let stored = numbers::samples(&values, Shape::new(sizes.rev())?)?;
    Ok(stored.transposed(&(0..encoding.sizes.len()).rev().collect_vec())?)
}
