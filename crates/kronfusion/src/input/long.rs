//! Long tables: a row for each cell, with any values as its indices.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::{cast, concat};
use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::arrow::util::display::array_value_to_string;
use datafusion::common::exec_err;
use datafusion::error::{DataFusionError, Result};
use datafusion::logical_expr::{Expr, lit};
use datafusion::prelude::{DataFrame, ident};
use futures::future::try_join_all;
use itertools::Itertools;
use kronfusion_arrow::{Hints, is_number};
use kronfusion_core::{Axes, Message, Missing, Part, Shape, message};
use kronfusion_udfs::execution::{self, OrFail, fail};
use kronfusion_udfs::expr_fn;
use serde_json::json;

use super::{Input, Selected, Spread, Table, choice};

/// The most values in an index column. No solver could take a mode of this size.
const MOST_INDICES: usize = 1 << 20;

/// The three settings that describe a long table.
pub(super) fn settings() -> Message {
    message![Part::setting("sample"), ", ", Part::setting("modes"), " and ", Part::setting("value")]
}

/// `columns` has the names of the sample's, of the modes' and of the value's.
pub(super) async fn select(
    frame: DataFrame,
    table: &Table,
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
        return fail(
            DataFusionError::Plan,
            message![format!("column \"{name}\" is named twice in ")].and(settings()),
        );
    }
    if !is_number(value.data_type()) {
        let cause = format!("{table}, column \"{}\": its type is {}, but ", value.name(), value.data_type());
        return fail(DataFusionError::Plan, message![cause, Part::setting("value"), " takes numbers"]);
    }
    if input.hints != Hints::default() {
        let [shape, order, dtype] = ["shape", "order", "dtype"].map(Part::setting);
        let cause = "a long table takes its shape from its index columns";
        return fail(
            DataFusionError::Plan,
            message![cause; "leave out ", shape, ", ", order, " and ", dtype],
        );
    }

    let levels = try_join_all(modes.iter().map(|mode| levels(frame.clone(), table, mode.name()))).await?;
    let shape = Shape::new(levels.iter().map(Array::len)).or_fail()?;
    let text =
        |levels: &ArrayRef| (0..levels.len()).map(|at| array_value_to_string(levels, at)).try_collect();
    let (names, labels): (_, Vec<Vec<String>>) =
        (modes.iter().map(|mode| mode.name().clone()).collect_vec(), levels.iter().map(text).try_collect()?);
    let indices = modes.iter().zip(&levels).map(|(mode, levels)| index_of(mode, levels)).try_collect()?;

    // Samples of different groups may have the same name.
    let group_by = keys.iter().chain(samples.iter().map(|field| field.name())).unique().map(ident).collect();
    let checked = execution::finite(ident(value.name()), input.missing != Missing::Error);
    let axes = Axes::from(shape.clone()).with_names(Some(names.clone().into()));
    let axes = axes.and_then(|axes| axes.with_labels(Some(labels.clone().into()))).or_fail()?;
    let cells = execution::labelled_tensor_agg(
        checked,
        indices,
        shape.sizes(),
        Some(&axes),
        (input.missing != Missing::Error).then_some(f64::NAN),
    );
    Ok(Selected {
        frame: frame.aggregate(group_by, vec![cells.alias(value.name())])?,
        samples: expr_fn::tensor(
            ident(value.name()),
            shape.sizes(),
            json!({ "names": names, "labels": labels }),
        ),
        keys: keys.iter().map(ident).collect(),
        sources: vec![value.name().clone()],
        spread: Spread::over(names.into_iter().zip(levels).collect(), vec![value.name().clone()], Some(axes)),
    })
}

/// The values of an index column, ascending.
async fn levels(frame: DataFrame, table: &Table, name: &str) -> Result<ArrayRef> {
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
            let cause = format!("{table}, column \"{name}\": an index is null");
            fail(
                DataFusionError::Execution,
                message![cause; "filter such rows out with ", Part::setting("where")],
            )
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
    Ok(execution::index_of(ident(mode.name()), Arc::clone(levels)))
}
