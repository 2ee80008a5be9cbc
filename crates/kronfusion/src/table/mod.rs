//! A table of Parquet files that keeps the shapes of tensors and reads them from their pages.

mod cursor;
mod part;
mod prune;
mod queue;
mod remote;
mod scan;
mod schema;
mod share;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::arrow::datatypes::{FieldRef, SchemaRef};
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, plan_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use itertools::Itertools;
use kronfusion_arrow::Tag;
use kronfusion_udfs::execution::OrFail;
use part::Part;
pub use scan::{Sizes, TensorScanExec, batch_rows};
pub use schema::{ROW_NUMBER, numbered};
pub use share::Share;

pub use self::cursor::Reading;
use crate::store::{Address, Object};

/// Reads Parquet files, folders, globs or URLs with the fast scan, through the context's object stores.
pub async fn read_parquet(ctx: &SessionContext, inputs: &[impl AsRef<str>]) -> Result<DataFrame> {
    ctx.read_table(Arc::new(ParquetTable::open(&ctx.runtime_env(), inputs).await?))
}

/// A column as some files have it, once they are known to agree on it.
pub(crate) async fn stored_field(objects: Vec<Object>, column: &str) -> Result<Option<FieldRef>> {
    let parts =
        part::read_all(objects.into_iter().map(|object| (object, String::new())).collect(), false).await?;
    let (united, faults) = schema::unite(&parts);
    // A stock scan gives the values as they are stored, so all parts must store them alike.
    let fields = parts
        .iter()
        .filter(|part| part.rows() > 0)
        .filter_map(|part| part.metadata.schema().fields().find(column));
    let fields = fields.map(|(_, field)| field).collect_vec();
    faults.check([column])?;
    let tags: Vec<_> = fields.iter().map(|field| Tag::of(field)).try_collect().or_fail()?;
    tags.iter().tuple_windows().try_for_each(|(a, b)| a.expect(b)).or_fail()?;
    let as_stored = fields.first().copied().filter(|field| kronfusion_arrow::settled(field).is_some());
    Ok(as_stored.or(united.fields().find(column).map(|(_, field)| field)).cloned())
}

/// Parquet files as they were when the table was opened.
///
/// Tensor columns keep their tags, and parts whose labels are in other orders are aligned. Hive partitions become columns. Batches are
/// capped in bytes, and row groups are streamed and shared among all partitions of a scan.
#[derive(Clone)]
pub struct ParquetTable {
    name: String,
    schema: SchemaRef,
    parts: Arc<[Part]>,
    faults: Arc<schema::Faults>,
    /// The column that numbers the rows, if there is one.
    row_numbers: Option<usize>,
}

impl ParquetTable {
    /// Lists the inputs and reads their footers.
    pub async fn open(runtime: &RuntimeEnv, inputs: &[impl AsRef<str>]) -> Result<Self> {
        let inputs = inputs.iter().map(|input| input.as_ref().to_owned()).collect_vec();
        let name = match &inputs[..] {
            [] => return plan_err!("no input was given"),
            [input] => input.clone(),
            [first, others @ ..] => format!("{first} and {} more", others.len()),
        };
        let parts = part::discover(runtime, &inputs).await?;
        let (schema, faults) = schema::unite(&parts);
        Ok(Self {
            name,
            schema: schema.into(),
            parts: parts.into(),
            faults: faults.into(),
            row_numbers: None,
        })
    }

    /// Adds a column that counts the rows through all files, by which a result can be put in their order.
    #[doc(hidden)]
    pub fn with_row_numbers(self) -> Self {
        Self { row_numbers: Some(self.schema.fields().len()), schema: numbered(&self.schema), ..self }
    }

    /// Where its files are.
    pub(crate) fn addresses(&self) -> Vec<Address> {
        self.parts.iter().map(|part| part.object.address()).collect()
    }

    /// Each column on which its files disagree, with the error that reading it gives.
    pub(crate) fn faults(&self) -> &[(String, kronfusion_core::Error)] {
        &self.faults.0
    }

    /// The number of files.
    pub fn files(&self) -> usize {
        self.parts.len()
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.parts.iter().map(Part::rows).fold(0, usize::saturating_add)
    }

    /// The size of the files.
    pub fn stored_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.object.size()).sum()
    }
}

/// The inputs, as messages name them.
impl fmt::Display for ParquetTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl fmt::Debug for ParquetTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ParquetTable({self})")
    }
}

#[async_trait]
impl TableProvider for ParquetTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    /// The scan applies filters itself. A filter above it would gather tensors into large batches.
    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = |filter: &&Expr| {
            let subquery = filter.exists(|expr| {
                Ok(matches!(expr, Expr::ScalarSubquery(_) | Expr::InSubquery(_) | Expr::Exists(_)))
            })?;
            Ok(if subquery || filter.is_volatile() {
                TableProviderFilterPushDown::Unsupported
            } else {
                TableProviderFilterPushDown::Exact
            })
        };
        filters.iter().map(support).collect()
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let output = projection.cloned().unwrap_or_else(|| (0..self.schema.fields().len()).collect());
        let filtered =
            filters.iter().flat_map(Expr::column_refs).map(|column| self.schema.index_of(column.name()));
        let columns: Vec<usize> = output
            .iter()
            .copied()
            .map(Ok)
            .chain(filtered)
            .process_results(|all| all.sorted().dedup().collect())?;
        let schema = Arc::new(self.schema.project(&columns)?);
        self.faults.check(schema.fields().iter().map(|field| field.name().as_str()))?;
        let compile = |filter: Expr| -> Result<Arc<dyn PhysicalExpr>> {
            let filter = datafusion::logical_expr::expr_rewriter::unnormalize_col(filter);
            state.create_physical_expr(filter, &DFSchema::try_from(Arc::clone(&schema))?)
        };
        let place = |column: &usize| columns.binary_search(column).ok();
        let reading = Reading {
            filter: conjunction(filters.iter().cloned()).map(compile).transpose()?,
            output: output.iter().filter_map(place).collect(),
            row_numbers: self.row_numbers.as_ref().and_then(place),
            schema,
        };
        Ok(Arc::new(TensorScanExec::new(&self.name, &self.parts, reading, state.config())?))
    }
}
