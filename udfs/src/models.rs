//! Models as arguments, without a copy or a factorisation for each row.
//!
//! DataFusion copies a struct for every row of a join, and for every row that an aggregate sees. So planning
//! wraps such an argument in [`Pack`], which sinks below the join and turns the model into one byte view.
//! Its first bytes are a digest, by which a [`ModelCache`] finds the model again.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, StructArray};
use datafusion::arrow::datatypes::{DataType, Field};
use datafusion::common::{ScalarValue, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ExpressionPlacement, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use kronfusion_arrow::stored::{Column, Stored};
use kronfusion_core::{Fit, Model};
use parking_lot::Mutex;

use crate::error::OrFail;

const DIGEST: usize = 16;
/// What follows the digest: a model, or the problem of a fit that has none.
const MODEL: u8 = 0;
const PROBLEM: u8 = 1;

/// Whether an argument of this type can be a model.
pub fn is_model(data_type: &DataType) -> bool {
    Fit::is(data_type)
        || matches!(data_type, DataType::BinaryView | DataType::Null)
        || *data_type == shared_type()
}

fn shared_field() -> Field {
    Field::new("packed", DataType::BinaryView, true)
}

fn shared_type() -> DataType {
    DataType::Struct(vec![shared_field()].into())
}

/// A packed model for a scalar subquery to give. DataFusion copies bytes for each batch, but shares a struct.
pub fn shared_model(packed: ArrayRef) -> ArrayRef {
    Arc::new(StructArray::from(vec![(Arc::new(shared_field()), packed)]))
}

fn unshared(array: &ArrayRef) -> &ArrayRef {
    if *array.data_type() == shared_type() { array.as_struct().column(0) } else { array }
}

fn fit(array: &ArrayRef, row: usize) -> Result<Option<Fit>> {
    // The row of a malformed model is no row of the samples.
    Fit::from_row(array, row).map_err(kronfusion_arrow::Error::into_cause).or_fail()
}

fn has_problem(problem: &str) -> datafusion::error::DataFusionError {
    exec_datafusion_err!("the model has a problem: {problem}")
}

/// The model of one row, or the cause of its problem as an error.
fn decode(array: &ArrayRef, row: usize) -> Result<Option<Model>> {
    match unshared(array).as_binary_view_opt() {
        Some(packed) if packed.is_valid(row) => unpack(packed.value(row)).map(Some),
        _ => fit(array, row)?.map(|fit| fit.model.map_err(|problem| has_problem(&problem))).transpose(),
    }
}

fn unpack(packed: &[u8]) -> Result<Model> {
    match packed.get(DIGEST..) {
        Some([MODEL, model @ ..]) => {
            Model::decode(model).or_else(|_| exec_err!("expected a model, but got bytes"))
        }
        Some([PROBLEM, problem @ ..]) => Err(has_problem(&String::from_utf8_lossy(problem))),
        _ => exec_err!("expected a model, but got bytes"),
    }
}

/// A model, or the problem of a fit, as the bytes that every function takes in its place.
pub fn pack_model(model: Result<Model, String>) -> Result<Bytes> {
    let (kind, mut packed) = match model {
        Ok(model) => (MODEL, model.encode().or_fail()?),
        Err(problem) => (PROBLEM, problem.into_bytes()),
    };
    let halves =
        [0u8, 1].map(|half| BuildHasherDefault::<DefaultHasher>::default().hash_one((half, &packed)));
    packed.reserve_exact(DIGEST + 1);
    packed.splice(..0, halves.into_iter().flat_map(u64::to_le_bytes).chain([kind]));
    Ok(packed.into())
}

/// One row of an argument as a packed model.
pub(crate) fn pack(array: &ArrayRef, row: usize) -> Result<Option<Bytes>> {
    if array.data_type().is_null() || array.is_null(row) {
        return Ok(None);
    }
    if let Some(mut packed) = Bytes::values(&unshared(array).slice(row, 1)) {
        return Ok(packed.pop());
    }
    fit(array, row)?.map(|fit| pack_model(fit.model)).transpose()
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
            let mut last = self.last.lock();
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
    /// The bytes of models past which some are forgotten.
    const CAPACITY: usize = 64 << 20;
    /// Threads wait for one of them to unpack a model of more bytes than this, so as not to hold a copy each.
    const LARGE: usize = 1 << 20;

    /// The model of a packed argument.
    pub fn unpack(&self, packed: &[u8]) -> Result<Arc<Model>> {
        let digest = digest(packed);
        let known = self.0.lock();
        if let Some(model) = known.packed.get(&digest) {
            return Ok(Arc::clone(model));
        }
        let held = Some(known).filter(|_| packed.len() > Self::LARGE);
        let model = Arc::new(unpack(packed)?);
        let mut known = held.unwrap_or_else(|| self.0.lock());
        let mut quarter = digest % 4;
        while known.bytes > Self::CAPACITY {
            // Rows may come in any order, so forgetting all, or the oldest, could mean that none is ever found.
            known.packed.retain(|other, _| other % 4 != quarter);
            quarter = (quarter + 1) % 4;
            known.bytes = known.packed.values().map(|model| model.bytes()).sum();
        }
        known.bytes += model.bytes();
        Ok(Arc::clone(known.packed.entry(digest).or_insert(model)))
    }

    /// The model of one row of an argument.
    pub fn get(&self, argument: &ColumnarValue, row: usize) -> Result<Option<Arc<Model>>> {
        match argument {
            ColumnarValue::Scalar(ScalarValue::Struct(constant)) => {
                let constants = &mut self.0.lock().constants;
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
