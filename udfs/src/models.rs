//! Models as arguments, without a copy or a factorisation for each row.
//!
//! DataFusion copies a struct for every row of a join, and for every row that an aggregate sees. So planning
//! wraps such an argument in [`Pack`], which sinks below the join and turns the model into one byte view.
//! Its first bytes are a digest, by which a [`ModelCache`] finds the model again.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StructArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::ipc::reader::StreamReader;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{ScalarValue, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ExpressionPlacement, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use kronfusion_arrow::stored::{Column, Stored};
use kronfusion_core::{Fit, Model};

const DIGEST: usize = 16;

/// Whether an argument of this type can be a model.
pub(crate) fn is_model(data_type: &DataType) -> bool {
    Fit::is(data_type) || matches!(data_type, DataType::BinaryView | DataType::Null)
}

/// The model of one row, or the cause of its problem as an error.
pub(crate) fn decode(array: &ArrayRef, row: usize) -> Result<Option<Model>> {
    let fit = match array.as_binary_view_opt() {
        Some(packed) if packed.is_valid(row) => return unpack(packed.value(row)).map(Some),
        // The row of a malformed model is no row of the samples.
        _ => Fit::from_row(array, row).map_err(|error| exec_datafusion_err!("{error}"))?,
    };
    fit.map(|fit| fit.model.map_err(|problem| exec_datafusion_err!("the model has a problem: {problem}")))
        .transpose()
}

pub(crate) fn unpack(packed: &[u8]) -> Result<Model> {
    let batch =
        packed.get(DIGEST..).and_then(|stream| StreamReader::try_new(stream, None).ok()?.next()?.ok());
    let model = batch
        .filter(|batch| (batch.num_rows(), batch.num_columns()) == (1, 1))
        .map(|batch| decode(batch.column(0), 0));
    model.transpose()?.flatten().map_or_else(|| exec_err!("expected a model, but got bytes"), Ok)
}

/// One row of an argument as a packed model.
pub(crate) fn pack(array: &ArrayRef, row: usize) -> Result<Option<Bytes>> {
    if array.data_type().is_null() || array.is_null(row) {
        return Ok(None);
    }
    if let Some(mut packed) = Bytes::values(&array.slice(row, 1)) {
        return Ok(packed.pop());
    }
    let batch = RecordBatch::try_from_iter([("model", array.slice(row, 1))])?;
    let mut writer = StreamWriter::try_new(vec![0; DIGEST], batch.schema_ref())?;
    writer.write(&batch)?;
    let mut packed = writer.into_inner()?;
    let halves = [0u8, 1]
        .map(|half| BuildHasherDefault::<DefaultHasher>::default().hash_one((half, &packed)).to_le_bytes());
    packed[..DIGEST].copy_from_slice(halves.as_flattened());
    Ok(Some(packed.into()))
}

/// What tells one packed model from another.
pub(crate) fn digest(packed: &[u8]) -> u128 {
    u128::from_le_bytes(packed.first_chunk().copied().unwrap_or_default())
}

/// The function that packs models.
#[derive(Debug)]
pub(crate) struct Pack {
    signature: Signature,
    /// A subquery gives the same value for every batch.
    last: Mutex<Option<(Arc<StructArray>, Option<Bytes>)>>,
}

impl Pack {
    pub fn udf() -> ScalarUDF {
        Self { signature: Signature::any(1, Volatility::Immutable), last: Mutex::default() }.into()
    }
}

impl PartialEq for Pack {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Pack {}

impl std::hash::Hash for Pack {
    fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
}

impl ScalarUDFImpl for Pack {
    fn name(&self) -> &str {
        "pack_model"
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::BinaryView)
    }

    fn placement(&self, arguments: &[ExpressionPlacement]) -> ExpressionPlacement {
        match arguments {
            [ExpressionPlacement::Column | ExpressionPlacement::MoveTowardsLeafNodes] => {
                ExpressionPlacement::MoveTowardsLeafNodes
            }
            _ => ExpressionPlacement::KeepInPlace,
        }
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if let ColumnarValue::Scalar(ScalarValue::Struct(model)) = &call.args[0] {
            let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
            let packed = match last.take().filter(|(known, _)| Arc::ptr_eq(known, model)) {
                Some((_, packed)) => packed,
                None => pack(&(Arc::clone(model) as _), 0)?,
            };
            *last = Some((Arc::clone(model), packed.clone()));
            return Ok(ColumnarValue::Array(repeat(packed, call.number_rows)));
        }
        let models = call.args[0].to_array(call.number_rows)?;
        Ok(ColumnarValue::Array(Bytes::array(
            (0..models.len()).map(|row| pack(&models, row)).collect::<Result<_>>()?,
        )))
    }
}

/// One view, many times.
fn repeat(packed: Option<Bytes>, rows: usize) -> ArrayRef {
    let one = Bytes::array(vec![packed]);
    let first = datafusion::arrow::array::UInt32Array::from_value(0, rows);
    datafusion::arrow::compute::take(&one, &first, None).unwrap_or(one)
}

/// The models that one call of a function has met, with their factorisations.
#[derive(Debug, Default)]
pub(crate) struct ModelCache(Mutex<Known>);

#[derive(Debug, Default)]
struct Known {
    packed: HashMap<u128, Arc<Model>>,
    bytes: usize,
    constants: Vec<(Arc<StructArray>, Arc<Model>)>,
}

impl ModelCache {
    /// The bytes of models past which some are forgotten. Factorisations take about twice as much more.
    const CAPACITY: usize = 64 << 20;

    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The model of a packed argument.
    pub fn unpack(&self, packed: &[u8]) -> Result<Arc<Model>> {
        let digest = digest(packed);
        if let Some(model) = self.known().packed.get(&digest) {
            return Ok(Arc::clone(model));
        }
        let model = Arc::new(unpack(packed)?);
        let mut known = self.known();
        let mut quarter = digest % 4;
        while known.bytes > Self::CAPACITY {
            // Rows may come in any order, so forgetting all, or the oldest, could mean that none is ever found.
            known.packed.retain(|other, _| other % 4 != quarter);
            quarter = (quarter + 1) % 4;
            known.bytes = known.packed.values().map(|model| bytes_of(model)).sum();
        }
        known.bytes += bytes_of(&model);
        Ok(Arc::clone(known.packed.entry(digest).or_insert(model)))
    }

    /// The model of one row of an argument.
    pub fn get(&self, argument: &ColumnarValue, row: usize) -> Result<Option<Arc<Model>>> {
        match argument {
            ColumnarValue::Scalar(ScalarValue::Struct(constant)) => {
                let constants = &mut self.known().constants;
                if let Some((_, model)) = constants.iter().find(|(known, _)| Arc::ptr_eq(known, constant)) {
                    return Ok(Some(Arc::clone(model)));
                }
                let model = decode(&(Arc::clone(constant) as _), 0)?.map(Arc::new);
                // A call has at most two model arguments.
                constants.truncate(1);
                constants.splice(..0, model.iter().map(|model| (Arc::clone(constant), Arc::clone(model))));
                Ok(model)
            }
            ColumnarValue::Scalar(ScalarValue::BinaryView(Some(packed))) => self.unpack(packed).map(Some),
            ColumnarValue::Scalar(other) => Ok(decode(&other.to_array()?, 0)?.map(Arc::new)),
            ColumnarValue::Array(array) => match array.as_binary_view_opt() {
                Some(packed) if packed.is_valid(row) => self.unpack(packed.value(row)).map(Some),
                _ => Ok(decode(array, row)?.map(Arc::new)),
            },
        }
    }
}

/// About what a model holds, with a label for each index.
fn bytes_of(model: &Model) -> usize {
    let factors: usize = model.shape().sizes().iter().map(|d| d * (d + 6)).sum();
    size_of::<Model>() + size_of::<f64>() * (factors + model.mean().len())
}
