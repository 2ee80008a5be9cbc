//! Long tables: a row for each cell, with any values as its indices.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::{cast, concat, take};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use datafusion::arrow::row::{RowConverter, SortField};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::catalog::TableProvider;
use datafusion::common::{exec_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, Expr, Volatility, create_udf, lit};
use datafusion::prelude::{DataFrame, ident};
use futures::future::try_join_all;
use itertools::Itertools;
use kronfusion_arrow::{Error, Hints, is_number};
use kronfusion_core::Shape;
use kronfusion_udfs::{expr_fn, to_datafusion};
use serde_json::json;

use super::{Input, Selected, choice};
use crate::ParquetTable;

/// The most values in an index column. No solver could take a mode of this size.
const MOST_INDICES: usize = 1 << 20;

/// `columns` has the names of the sample's, of the modes' and of the value's.
pub(super) async fn select(
    frame: DataFrame,
    table: &ParquetTable,
    input: &Input,
    columns: [&[String]; 3],
    keys: Vec<String>,
) -> Result<Selected> {
    let schema = table.schema();
    let field = |name: &String| Ok(Arc::new(schema.field_with_name(&choice::column(table, name)?)?.clone()));
    let [samples, modes, value] =
        columns.map(|names| names.iter().map(field).collect::<Result<Vec<FieldRef>>>());
    let (samples, modes, value) = (samples?, modes?, value?.remove(0));
    if let Some(name) =
        samples.iter().chain(&modes).chain([&value]).map(|field| field.name()).duplicates().next()
    {
        return plan_err!("column \"{name}\" is named twice in --sample, --modes and --value");
    }
    if !is_number(value.data_type()) {
        return plan_err!(
            "{table}, column \"{}\": its type is {}, but --value takes numbers",
            value.name(),
            value.data_type()
        );
    }
    if input.hints != Hints::default() {
        return plan_err!(
            "a long table takes its shape from its index columns; leave out --shape, --order and --dtype"
        );
    }

    let levels = try_join_all(modes.iter().map(|mode| levels(frame.clone(), table, mode.name()))).await?;
    let shape = Shape::new(levels.iter().map(Array::len)).map_err(to_datafusion)?;
    let text =
        |levels: &ArrayRef| (0..levels.len()).map(|at| array_value_to_string(levels, at)).try_collect();
    let (names, labels): (_, Vec<Vec<String>>) =
        (modes.iter().map(|mode| mode.name()).collect_vec(), levels.iter().map(text).try_collect()?);
    let indices = modes.iter().zip(&levels).map(|(mode, levels)| index_of(mode, levels)).try_collect()?;

    // Samples of different groups may have the same name.
    let group_by = keys.iter().chain(samples.iter().map(|field| field.name())).unique().map(ident).collect();
    let cells = expr_fn::tensor_agg(checked(&value, input.allow_missing), indices, shape.sizes());
    Ok(Selected {
        frame: frame.aggregate(group_by, vec![cells.alias(value.name())])?,
        samples: expr_fn::tensor(
            ident(value.name()),
            shape.sizes(),
            json!({ "names": names, "labels": labels }),
        ),
        keys: keys.iter().map(ident).collect(),
        sources: vec![value.name().clone()],
    })
}

/// The values of an index column, ascending.
async fn levels(frame: DataFrame, table: &ParquetTable, name: &str) -> Result<ArrayRef> {
    let distinct = frame.select([ident(name)])?.distinct()?.sort_by(vec![ident(name)])?;
    let batches = distinct.limit(0, Some(MOST_INDICES + 1))?.collect().await?;
    let levels = batches
        .iter()
        .map(|batch| batch.column(0).as_ref())
        .filter(|levels| !levels.is_empty())
        .collect_vec();
    if levels.is_empty() {
        return exec_err!("{table}: there are no samples");
    }
    match concat(&levels)? {
        levels if levels.len() > MOST_INDICES => {
            exec_err!("{table}, column \"{name}\": it has over {MOST_INDICES} values, too many for a mode")
        }
        levels if levels.null_count() > 0 => {
            exec_err!("{table}, column \"{name}\": an index is null; filter such rows out with --where")
        }
        levels => Ok(levels),
    }
}

/// The place of a column's value among its `levels`, from 1.
fn index_of(mode: &Field, levels: &ArrayRef) -> Result<Expr> {
    if levels.data_type().is_integer() {
        let numbers = cast(levels, &DataType::Int64)?;
        let numbers: &Int64Array = numbers.as_primitive();
        let (first, last) = (numbers.value(0), numbers.value(numbers.len() - 1));
        if numbers.null_count() == 0 && last.abs_diff(first) + 1 == numbers.len() as u64 && first > i64::MIN {
            return Ok(datafusion::prelude::cast(ident(mode.name()), DataType::Int64) - lit(first - 1));
        }
    }
    let converter = RowConverter::new(vec![SortField::new(levels.data_type().clone())])?;
    let places: HashMap<Vec<u8>, i64> = converter
        .convert_columns(&[Arc::clone(levels)])?
        .iter()
        .map(|row| row.data().to_vec())
        .zip(1..)
        .collect();
    let look_up = move |values: &ArrayRef| {
        let rows = converter.convert_columns(&[Arc::clone(values)])?;
        Ok::<ArrayRef, datafusion::error::DataFusionError>(Arc::new(
            rows.iter().map(|row| places.get(row.data()).copied()).collect::<Int64Array>(),
        ))
    };
    Ok(call(&format!("index_of_{}", mode.name()), mode, DataType::Int64, move |values| {
        // A batch has few distinct values, and Arrow finds those faster than we could look up each row.
        match cast(values, &DataType::Dictionary(DataType::Int32.into(), values.data_type().clone().into())) {
            Ok(packed) => Ok(take(
                &look_up(packed.as_any_dictionary().values())?,
                packed.as_any_dictionary().keys(),
                None,
            )?),
            Err(_) => look_up(values),
        }
    }))
}

/// The value column, checked while its file and row are still known.
fn checked(value: &Field, allow_missing: bool) -> Expr {
    let name = value.name().clone();
    call("finite", value, value.data_type().clone(), move |values| {
        let numbers = cast(values, &DataType::Float64)?;
        let numbers = numbers.as_primitive::<Float64Type>();
        let sound = numbers.null_count() == 0
            && numbers.values().iter().fold(true, |sound, value| sound & value.is_finite());
        let fault = |value: Option<f64>| match value {
            Some(value) if value.is_infinite() => {
                Some(format!("a cell is an infinity ({value}); correct it"))
            }
            Some(value) if !value.is_nan() => None,
            _ if allow_missing => None,
            _ => Some(format!(
                "a cell is {}; to skip such samples, use --missing drop",
                if value.is_some() { "NaN" } else { "null" }
            )),
        };
        match numbers
            .iter()
            .take(if sound { 0 } else { values.len() })
            .enumerate()
            .find_map(|(row, value)| Some((row, fault(value)?)))
        {
            Some((row, message)) => Err(to_datafusion(Error::Sample { row, message }.in_column(&name))),
            None => Ok(Arc::clone(values)),
        }
    })
}

fn call(
    name: &str,
    column: &Field,
    returns: DataType,
    function: impl Fn(&ArrayRef) -> Result<ArrayRef> + Send + Sync + 'static,
) -> Expr {
    let function = move |args: &[ColumnarValue]| {
        function(&ColumnarValue::values_to_arrays(args)?[0]).map(ColumnarValue::Array)
    };
    create_udf(name, vec![column.data_type().clone()], returns, Volatility::Immutable, Arc::new(function))
        .call(vec![ident(column.name())])
}
