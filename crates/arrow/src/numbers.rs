//! Arrays of any numeric type as sample values.

use arrow::array::{Array, ArrayRef, AsArray, Float32Array, Float64Array};
use arrow::buffer::Buffer;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Float32Type, Float64Type, Int8Type, Int16Type, Int32Type, UInt8Type,
    UInt16Type, UInt32Type,
};
use bytes::Bytes;
use kronfusion_core::{Samples, Shape, Width};

use crate::{Error, Result};

/// Whether values of this type can be the cells of a tensor.
pub fn is_number(data_type: &DataType) -> bool {
    data_type.is_numeric() || *data_type == DataType::Boolean
}

/// The type with a name such as `f32`, `float32` or `i16`.
pub fn parse_dtype(name: &str) -> Result<DataType> {
    use DataType::*;
    let short = name.to_ascii_lowercase().replace("float", "f").replace("uint", "u").replace("int", "i");
    let names = ["f16", "f32", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64"];
    let types = [Float16, Float32, Float64, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64];
    let found = names.iter().zip(types).find_map(|(known, data_type)| (*known == short).then_some(data_type));
    found.ok_or_else(|| {
        kronfusion_core::Error::Option(format!("dtype is one of {}, not '{name}'", names.join(", ")).into())
            .into()
    })
}

/// The narrower width that holds every value of a type.
pub(crate) fn width(data_type: &DataType) -> Width {
    use DataType::*;
    match data_type {
        Boolean | Int8 | UInt8 | Int16 | UInt16 | Float16 | Float32 => Width::F32,
        _ => Width::F64,
    }
}

/// The relative error of storing a value as this type.
pub(crate) fn rounding(data_type: &DataType) -> f64 {
    match data_type {
        DataType::Float16 => 0.5f64.powi(11),
        DataType::Float32 => Width::F32.rounding(),
        _ => Width::F64.rounding(),
    }
}

/// The values as whole samples, without a copy if they are floats. A null becomes NaN.
pub(crate) fn samples(values: &ArrayRef, shape: Shape) -> Result<Samples> {
    fn convert<T: ArrowPrimitiveType, U: From<T::Native> + arrow::datatypes::ArrowNativeType>(
        values: &dyn Array,
    ) -> Buffer {
        Buffer::from_vec(values.as_primitive::<T>().values().iter().map(|&value| U::from(value)).collect())
    }
    fn with_nan<T: ArrowPrimitiveType>(values: &dyn Array, nan: T::Native) -> Result<Buffer> {
        let values = arrow::compute::cast(values, &T::DATA_TYPE)?;
        Ok(Buffer::from_vec(values.as_primitive::<T>().iter().map(|value| value.unwrap_or(nan)).collect()))
    }
    let (data_type, width) = (values.data_type(), width(values.data_type()));
    // Arrow's casts check every value for overflow, which these conversions cannot have.
    let buffer = match data_type {
        _ if values.null_count() > 0 && is_number(data_type) => match width {
            Width::F32 => with_nan::<Float32Type>(values, f32::NAN)?,
            Width::F64 => with_nan::<Float64Type>(values, f64::NAN)?,
        },
        DataType::Int8 => convert::<Int8Type, f32>(values),
        DataType::UInt8 => convert::<UInt8Type, f32>(values),
        DataType::Int16 => convert::<Int16Type, f32>(values),
        DataType::UInt16 => convert::<UInt16Type, f32>(values),
        DataType::Int32 => convert::<Int32Type, f64>(values),
        DataType::UInt32 => convert::<UInt32Type, f64>(values),
        other if !is_number(other) => {
            return Err(Error::input(format!("the cells are of type {other}, not numbers")));
        }
        _ if width == Width::F32 => arrow::compute::cast(values, &DataType::Float32)?
            .as_primitive::<Float32Type>()
            .values()
            .inner()
            .clone(),
        _ => arrow::compute::cast(values, &DataType::Float64)?
            .as_primitive::<Float64Type>()
            .values()
            .inner()
            .clone(),
    };
    Ok(Samples::from_bytes(shape, width, share(buffer))?.with_rounding(rounding(data_type)))
}

/// The same memory, as core takes it.
pub(crate) fn share(buffer: Buffer) -> Bytes {
    struct Owner(Buffer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Owner(buffer))
}

/// All values of some samples, without a copy.
pub(crate) fn values(samples: &Samples) -> ArrayRef {
    let buffer = if samples.is_empty() {
        Buffer::from_vec(Vec::<f64>::new())
    } else {
        Buffer::from(samples.bytes().clone())
    };
    match samples.width() {
        Width::F32 => std::sync::Arc::new(Float32Array::new(buffer.into(), None)),
        Width::F64 => std::sync::Arc::new(Float64Array::new(buffer.into(), None)),
    }
}
