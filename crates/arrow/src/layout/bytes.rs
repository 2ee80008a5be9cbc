//! Raw little-endian values, and the contents of `.npy` files.

use arrow::array::{ArrayData, ArrayRef, AsArray, make_array};
use arrow::buffer::MutableBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use itertools::Itertools;
use kronfusion_core::{Part, Samples, Shape, ensure, message};

use super::{Emit, Found};
use crate::{Error, Result, numbers};

/// How the values of one row are laid out.
#[derive(Debug, Clone, PartialEq)]
struct Encoding {
    dtype: DataType,
    big_endian: bool,
    /// The logical shape.
    shape: Shape,
    column_major: bool,
}

pub(super) fn read(array: &ArrayRef, dtype: Option<&DataType>, emit: Emit<'_>) -> Result<()> {
    let array = if matches!(array.data_type(), DataType::FixedSizeBinary(_)) {
        cast(array, &DataType::LargeBinary)?
    } else {
        array.clone()
    };
    let rows = cast(&array, &DataType::BinaryView)?;
    let parse = |(row, bytes)| {
        split(bytes, dtype).map(|(encoding, values)| (row, encoding, values)).map_err(|error| error.at(row))
    };
    let rows: Vec<_> = rows.as_binary_view().iter().flatten().enumerate().map(parse).try_collect()?;
    for alike in rows.chunk_by(|a, b| a.1 == b.1) {
        let (first, encoding, values) = &alike[0];
        let mut buffer = MutableBuffer::new(alike.len() * values.len());
        alike.iter().for_each(|(_, _, values)| buffer.extend_from_slice(values));
        emit(Found::Samples(*first, encoding.decode(buffer)?))?;
    }
    Ok(())
}

fn split<'a>(bytes: &'a [u8], dtype: Option<&DataType>) -> Result<(Encoding, &'a [u8])> {
    match (parse_npy(bytes), dtype) {
        (Ok(parsed), _) => Ok(parsed),
        (Err(error), _) if bytes.starts_with(MAGIC) => Err(error),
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
            let shape = Shape::new([len / size])?;
            Ok((Encoding { dtype: dtype.clone(), big_endian: false, shape, column_major: false }, bytes))
        }
    }
}

const MAGIC: &[u8] = b"\x93NUMPY";

/// Splits a `.npy` file of plain numbers into what its header says and its values. Objects are never unpickled.
fn parse_npy(bytes: &[u8]) -> Result<(Encoding, &[u8])> {
    let malformed = || Error::input("a sample has a malformed .npy header");
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        _ => return Err(malformed()),
    };
    let (header, values) = rest.split_at_checked(length).ok_or_else(malformed)?;
    let header = str::from_utf8(header).map_err(|_| malformed())?;
    // The header is a Python dictionary, such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }.
    let after = |key: &str| Some(header.split_once(key)?.1.split_once(':')?.1.trim_start());
    let fields = || {
        let descr = after("descr")?.split(['\'', '"']).nth(1)?;
        let sizes = after("shape")?
            .strip_prefix('(')?
            .split_once(')')?
            .0
            .split(',')
            .map(str::trim)
            .filter(|size| !size.is_empty());
        let sizes: Vec<i64> = sizes
            .take(kronfusion_core::MAX_ORDER + 1)
            .map(|size| size.parse().ok())
            .collect::<Option<_>>()?;
        Some((descr, after("fortran_order")?.starts_with("True"), sizes))
    };
    let (descr, column_major, sizes) = fields().ok_or_else(malformed)?;
    let dtype = match descr.as_bytes() {
        [_, b'b', b'1'] => Some(DataType::UInt8),
        [_, kind, size @ b'1'..=b'8'] => {
            numbers::parse_dtype(&format!("{}{}", char::from(*kind), 8 * (size - b'0'))).ok()
        }
        _ => None,
    };
    let dtype = dtype.ok_or_else(|| {
        Error::input(format!("a .npy sample has dtype '{descr:.20}', not plain real numbers"))
    })?;
    let shape = Shape::new(sizes)?;
    let (has, needs) = (values.len(), shape.cells() * dtype.primitive_width().unwrap_or(1));
    ensure!(has == needs, Input, "a .npy sample of shape {shape} has {has} bytes of values, not {needs}");
    Ok((Encoding { dtype, big_endian: descr.starts_with('>'), shape, column_major }, values))
}

impl Encoding {
    fn decode(&self, mut buffer: MutableBuffer) -> Result<Samples> {
        let size = self.dtype.primitive_width().unwrap_or(1);
        if self.big_endian != cfg!(target_endian = "big") {
            buffer.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        let values = make_array(
            ArrayData::builder(self.dtype.clone())
                .len(buffer.len() / size)
                .add_buffer(buffer.into())
                .build()?,
        );
        if !self.column_major {
            return numbers::samples(&values, self.shape.clone());
        }
        let stored = numbers::samples(&values, Shape::new(self.shape.sizes().iter().rev().copied())?)?;
        Ok(stored.transposed(&(0..self.shape.order()).rev().collect_vec())?)
    }
}
