//! Ruling row groups out before they are read.

use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Schema};
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode};
use datafusion::datasource::physical_plan::parquet::{
    ParquetAccessPlan, ParquetFileMetrics, RowGroupAccessPlanFilter,
};
use datafusion::error::Result;
use datafusion::physical_expr::expressions::{CastExpr, Column, Literal, TryCastExpr, lit};
use datafusion::physical_expr::simplifier::PhysicalExprSimplifier;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, conjunction_opt, split_conjunction};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use itertools::Itertools;

use super::cursor::{Origin, Reading};
use super::part::Part;

/// The row groups of a part that its partition values and its statistics do not rule out.
pub(super) fn prune(part: &Part, reading: &Reading) -> Result<Vec<usize>> {
    let (schema, groups) = (part.metadata.schema(), part.metadata.metadata().row_groups());
    let Some(filter) = &reading.filter else { return Ok((0..groups.len()).collect()) };
    let (origins, mut conditions) = (reading.origins(part)?.1, Vec::new());
    for condition in split_conjunction(filter) {
        // Statistics are in the file's type, and leave out NaN, which SQL orders above every number.
        let comparable = |column: &Column| match (
            &origins[column.index()],
            reading.schema.field(column.index()).data_type(),
        ) {
            (Origin::Constant(_), _) => reading.row_numbers != Some(column.index()),
            (_, data_type) => {
                !data_type.is_floating()
                    && schema.field_with_name(column.name()).is_ok_and(|field| field.data_type() == data_type)
                    && has_sound_statistics(part, column.name())
            }
        };
        if !collect_columns(condition).iter().all(comparable) {
            continue;
        }
        let in_file = |expr: Arc<dyn PhysicalExpr>| {
            Ok(match expr.downcast_ref::<Column>().map(|column| (column.name(), &origins[column.index()])) {
                Some((_, Origin::Constant(value))) => Transformed::yes(lit(value.clone())),
                Some((name, _)) => Transformed::yes(Arc::new(Column::new_with_schema(name, schema)?) as _),
                None => Transformed::no(expr),
            })
        };
        let condition = PhysicalExprSimplifier::new(schema)
            .simplify(Arc::clone(condition).transform_up(in_file).data()?)?;
        let constant = condition.downcast_ref::<Literal>();
        if constant.is_some_and(|constant| *constant.value() != ScalarValue::Boolean(Some(true))) {
            return Ok(Vec::new());
        }
        if !condition.exists(|expr| is_disordering_cast(expr, schema))? {
            conditions.push(condition);
        }
    }
    let mut kept = RowGroupAccessPlanFilter::new(ParquetAccessPlan::new_all(groups.len()));
    if let Some(predicate) = conjunction_opt(conditions)
        .and_then(|all| PruningPredicateBuilder::new().with_file_schema(Arc::clone(schema)).build(all))
    {
        let metrics = ParquetFileMetrics::new(0, "", &ExecutionPlanMetricsSet::new());
        kept.prune_by_statistics(schema, part.metadata.parquet_schema(), groups, &predicate, &metrics);
    }
    Ok(kept.row_group_indexes().collect())
}

/// DataFusion casts the bounds of a row group as it does its values, which holds only if the cast keeps order.
fn is_disordering_cast(expr: &Arc<dyn PhysicalExpr>, schema: &Schema) -> Result<bool> {
    use DataType::{Date32, Date64, Timestamp};
    if !expr.is::<CastExpr>() && !expr.is::<TryCastExpr>() {
        return Ok(false);
    }
    Ok(!match (expr.children()[0].data_type(schema)?, expr.data_type(schema)?) {
        // Clocks go back once a year, so only the same zone on both sides keeps order.
        (Timestamp(_, from), Timestamp(_, to)) => from == to,
        (Date32 | Date64 | Timestamp(_, None), Date32 | Date64 | Timestamp(_, None)) => true,
        (from, to) => from.is_numeric() && to.is_numeric() || from.is_string() && to.is_string(),
    })
}

/// DataFusion takes an absent count of nulls for zero, and trusts old bounds, which are in the order of signed bytes.
fn has_sound_statistics(part: &Part, column: &str) -> bool {
    let leaves =
        part.metadata.parquet_schema().columns().iter().positions(|leaf| leaf.path().parts()[0] == column);
    let chunks = leaves
        .flat_map(|leaf| part.metadata.metadata().row_groups().iter().map(move |group| group.column(leaf)));
    chunks.filter_map(|chunk| chunk.statistics()).all(|statistics| {
        statistics.null_count_opt().is_some()
            && !(statistics.is_min_max_deprecated() && statistics.min_bytes_opt().is_some())
    })
}
