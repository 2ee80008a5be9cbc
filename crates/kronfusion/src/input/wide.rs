//! A table with a column for each cell, or with many other columns.
//!
//! DataFusion finds a column by a search through all names, so a logical plan that names each of 20,000 takes a
//! minute. Here the columns are stacked in the physical plan, which refers to them by position.

use std::collections::HashSet;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{internal_datafusion_err, plan_datafusion_err, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::error::{DataFusionError, Result};
use datafusion::functions::core::r#struct;
use datafusion::logical_expr::{
    Expr, LogicalPlan, LogicalPlanBuilder, ScalarUDF, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::prelude::DataFrame;
use glob::Pattern;
use itertools::Itertools;
use kronfusion_arrow::{Layout, is_number};
use kronfusion_udfs::execution::{fail, planned_function};

use super::{Table, choice};
use crate::sources::{is_unnamed, stray};
use crate::table::ROW_NUMBER;

/// The name of the column that [`bundle`] adds.
pub(crate) const BUNDLE: &str = "kronfusion bundle";

/// A table with one more column at its end, which is a function of some of the others.
#[derive(Debug)]
pub(super) struct Stacked {
    table: Arc<dyn TableProvider>,
    /// Ascending.
    cells: Vec<usize>,
    function: Arc<ScalarUDF>,
    schema: SchemaRef,
}

/// Adds a struct of some `columns`, in their order in the table, to a frame that reads one table.
pub(crate) fn bundle(frame: DataFrame, columns: &HashSet<&String>) -> Result<DataFrame> {
    let (state, plan) = frame.into_parts();
    let add = |node| {
        let LogicalPlan::TableScan(scan) = node else { return node.recompute_schema().map(Transformed::yes) };
        let table = source_as_provider(&scan.source)?;
        let cells =
            table.schema().fields().iter().positions(|field| columns.contains(field.name())).collect();
        let source = provider_as_source(Arc::new(Stacked::with(table, cells, r#struct(), BUNDLE.into())?));
        LogicalPlanBuilder::scan(scan.table_name, source, None)?.build().map(Transformed::yes)
    };
    Ok(DataFrame::new(state, plan.transform_up(add)?.data))
}

impl Stacked {
    /// Stacks the columns that match a list of globs, but for the `keys`.
    pub fn new(table: &Table, globs: &[String], keys: &[String]) -> Result<Self> {
        let (schema, all) = (table.schema(), globs.join(","));
        let stored: HashSet<_> = schema.fields().iter().map(|field| field.name()).collect();
        let (names, globs): (HashSet<_>, HashSet<_>) = globs.iter().partition(|glob| stored.contains(glob));
        if let Some(name) = globs.iter().filter(|glob| Pattern::escape(glob) == ***glob).min() {
            return plan_err!("no column of {table} matches '{name}'; {}", choice::list_columns(table));
        }
        let patterns: Vec<_> = (globs.into_iter().map(|glob| Pattern::new(glob)).try_collect())
            .map_err(|error| plan_datafusion_err!("'{all}' is no list of globs: {error}"))?;
        // A wildcard passes over text and times, but not over numbers that a stray value has turned into text.
        let is_cell = |field: &FieldRef| {
            let could_be = is_number(field.data_type())
                || Layout::could_hold(field.data_type())
                || stray(field).is_some();
            let is_matched = || {
                could_be
                    && field.name() != ROW_NUMBER
                    && !is_unnamed(field)
                    && patterns.iter().any(|glob| glob.matches(field.name()))
            };
            !keys.contains(field.name()) && (names.contains(field.name()) || is_matched())
        };
        let cells = schema.fields().iter().positions(is_cell).collect_vec();
        if let Some(stray) = cells.iter().find_map(|&at| stray(schema.field(at))) {
            return fail(DataFusionError::Plan, stray.after(format!("{table}, ")));
        }
        let Some((&first, &last)) = cells.first().zip(cells.last()) else {
            return plan_err!("no column of {table} matches '{all}'; {}", choice::list_columns(table));
        };
        let mut name = format!("{} to {}", schema.field(first).name(), schema.field(last).name());
        while schema.column_with_name(&name).is_some() {
            name.push('*');
        }
        let function =
            planned_function("tensor_stack").ok_or_else(|| internal_datafusion_err!("no tensor_stack"))?;
        Self::with(Arc::clone(&table.provider), cells, function.into(), name)
    }

    fn with(
        table: Arc<dyn TableProvider>,
        cells: Vec<usize>,
        function: Arc<ScalarUDF>,
        name: String,
    ) -> Result<Self> {
        let schema = table.schema();
        let last = stack(&function, &schema, cells.iter().copied())?.return_field(&schema)?;
        let fields = schema.fields().iter().cloned().chain([last.as_ref().clone().with_name(name).into()]);
        let schema = Arc::new(Schema::new_with_metadata(fields.collect_vec(), schema.metadata().clone()));
        Ok(Self { table, cells, function, schema })
    }

    /// The names of the columns that are stacked, and then that of their stack.
    pub fn names(&self) -> Vec<String> {
        let columns = self.cells.iter().copied().chain([self.schema.fields().len() - 1]);
        columns.map(|at| self.schema.field(at).name().clone()).collect()
    }
}

fn column(schema: &Schema, at: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(schema.field(at).name(), at))
}

fn stack(
    function: &Arc<ScalarUDF>,
    schema: &Schema,
    columns: impl Iterator<Item = usize>,
) -> Result<Arc<dyn PhysicalExpr>> {
    let (columns, options) = (columns.map(|at| column(schema, at)).collect(), Arc::new(ConfigOptions::new()));
    Ok(Arc::new(ScalarFunctionExpr::try_new(Arc::clone(function), columns, schema, options)?))
}

#[async_trait]
impl TableProvider for Stacked {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        self.table.table_type()
    }

    /// Filters are on the table's own columns, as nobody else knows of the stack.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        self.table.supports_filters_pushdown(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let last = self.schema.fields().len() - 1;
        let wanted = projection.cloned().unwrap_or_else(|| (0..=last).collect());
        let needs = |at: &usize| if *at == last { self.cells.clone() } else { vec![*at] };
        let read = wanted.iter().flat_map(needs).sorted().dedup().collect_vec();
        let scan = self.table.scan(state, Some(&read), filters, limit).await?;
        let (schema, place) = (scan.schema(), |at: &usize| read.partition_point(|other| other < at));
        let output = |at: &usize| {
            let values = if *at == last {
                stack(&self.function, &schema, self.cells.iter().map(place))?
            } else {
                column(&schema, place(at))
            };
            Ok((values, self.schema.field(*at).name().clone()))
        };
        Ok(Arc::new(ProjectionExec::try_new(wanted.iter().map(output).collect::<Result<Vec<_>>>()?, scan)?))
    }
}
