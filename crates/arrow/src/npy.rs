//! The `.npy` format of NumPy, for arrays of plain numbers. Objects are never unpickled.

use std::panic::{AssertUnwindSafe, catch_unwind};

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::DataType;
use kronfusion_core::ensure;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use crate::{Error, Result, numbers};

/// How the values of an array are laid out.
#[derive(Debug, Clone, PartialEq)]
pub struct Npy {
    /// Their type.
    pub dtype: DataType,
    /// Whether their first byte is the most significant.
    pub big_endian: bool,
    /// The logical shape.
    pub sizes: Vec<u64>,
    /// Whether the first index runs fastest.
    pub column_major: bool,
    /// The bytes before the first value.
    pub header_bytes: usize,
}

impl Npy {
    /// What every file begins with.
    pub const MAGIC: &[u8] = b"\x93NUMPY";
    /// NumPy's own reader refuses a longer header.
    pub const MOST_HEADER_BYTES: usize = 10_000;

    /// Reads the header at the start of some bytes.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let head = &bytes[..bytes.len().min(Self::MOST_HEADER_BYTES)];
        let mut rest =
            &head[..head.iter().skip(12).position(|&byte| byte == b'\n').map_or(head.len(), |end| end + 13)];
        // The parser takes a time that is exponential in the depth of brackets. Plain numbers have one pair in another.
        let brackets = rest.iter().skip(12).filter(|byte| b"([{".contains(byte)).count();
        ensure!(brackets <= 2, Input, "a .npy array has records, not plain real numbers");
        let length = rest.len();
        // In a debug build, npyz panics if the product of the sizes overflows.
        let header = catch_unwind(AssertUnwindSafe(|| NpyHeader::from_reader(&mut rest).ok()));
        let header = header.ok().flatten().ok_or_else(|| Error::input("a .npy header is malformed"))?;
        let plain = if let DType::Plain(plain) = header.dtype() { Some(plain) } else { None };
        let dtype = plain.as_ref().and_then(|plain| match plain.type_char() {
            TypeChar::Bool => Some(DataType::UInt8),
            kind => {
                numbers::parse_dtype(&format!("{}{}", kind.to_str(), plain.size_field().saturating_mul(8)))
                    .ok()
            }
        });
        let Some(dtype) = dtype else {
            return Err(Error::input(format!(
                "a .npy array has dtype {:.20}, not plain real numbers",
                header.dtype().descr()
            )));
        };
        Ok(Self {
            dtype,
            big_endian: plain.is_some_and(|plain| plain.endianness() == Endianness::Big),
            sizes: header.shape().to_vec(),
            column_major: header.order() == Order::Fortran,
            header_bytes: length - rest.len(),
        })
    }

    /// The bytes of one value.
    pub fn value_bytes(&self) -> usize {
        self.dtype.primitive_width().unwrap_or(1)
    }

    /// Fails unless the values take exactly so many bytes.
    pub fn expect_bytes(&self, has: u64) -> Result<()> {
        let needs =
            self.sizes.iter().fold(self.value_bytes() as u64, |bytes, &size| bytes.saturating_mul(size));
        ensure!(
            has == needs,
            Input,
            "a .npy array of shape {:?} has {has} bytes of values, not {needs}",
            self.sizes
        );
        Ok(())
    }

    /// Some values, in the order in which they are stored.
    pub fn values(&self, mut buffer: MutableBuffer) -> Result<ArrayRef> {
        if self.big_endian != cfg!(target_endian = "big") {
            buffer.chunks_exact_mut(self.value_bytes()).for_each(<[u8]>::reverse);
        }
        let data = ArrayData::builder(self.dtype.clone()).len(buffer.len() / self.value_bytes());
        Ok(make_array(data.add_buffer(buffer.into()).build()?))
    }
}
