//! Recovering the tags that DataFusion's own Parquet scan drops.
//!
//! By default it skips field metadata, and with it the shape of a tensor. Turning that off would change how
//! a user's other tables open. So where an estimator reads such a column as it is stored, its tag is read from
//! the footers of the same files, which must all agree on it.

use std::sync::{Arc, OnceLock};

use datafusion::arrow::datatypes::FieldRef;
use datafusion::datasource::physical_plan::{FileScanConfig, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{TryStreamExt, stream};
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout};
use tokio::sync::OnceCell;

use super::wrapper::Behaviour;
use crate::store::Object;
use crate::table;

/// A column of a stock scan, and the place for its field as the files have it.
#[derive(Debug, Clone)]
pub(super) struct Untagged {
    scan: FileScanConfig,
    column: String,
    pub field: Arc<OnceLock<FieldRef>>,
}

impl Untagged {
    /// The samples of a call, if they lack a shape and come unchanged from a stock Parquet scan.
    pub fn of(call: &AggregateFunctionExpr, input: &Arc<dyn ExecutionPlan>) -> Option<Self> {
        let samples = call.expressions().into_iter().next()?;
        let field = samples.return_field(&input.schema()).ok()?;
        Layout::new(&field, Hints::default()).ok().filter(Layout::lacks_shape)?;
        Self::trace(input, column(&samples)?.index())
    }

    fn trace(node: &Arc<dyn ExecutionPlan>, index: usize) -> Option<Self> {
        if let Some(source) = node.downcast_ref::<DataSourceExec>() {
            let (scan, _) = source.downcast_to_file_source::<ParquetSource>()?;
            let column = column(&scan.file_source().projection()?.as_ref().get(index)?.expr)?.name().into();
            return Some(Self { scan: scan.clone(), column, field: Arc::default() });
        }
        let [input] = node.children()[..] else { return None };
        let index = match (node.downcast_ref::<ProjectionExec>(), node.downcast_ref::<FilterExec>()) {
            (Some(projection), _) => column(&projection.expr()[index].expr)?.index(),
            (_, Some(filter)) => filter.projection().as_ref().map_or(index, |kept| kept[index]),
            _ => Some(index).filter(|_| node.schema() == input.schema())?,
        };
        Self::trace(input, index)
    }

    async fn recover(&self, context: &TaskContext) -> Result<()> {
        let store = context.runtime_env().object_store(&self.scan.object_store_url)?;
        let files = self
            .scan
            .file_groups
            .iter()
            .flat_map(|group| group.iter())
            .map(|file| &file.object_meta)
            .unique_by(|meta| &meta.location);
        let objects =
            files.map(|meta| Object::listed(self.scan.object_store_url.as_str(), &store, meta)).collect();
        if let Some(field) = table::stored_field(objects, &self.column).await? {
            _ = self.field.set(field);
        }
        Ok(())
    }
}

fn column(expr: &Arc<dyn PhysicalExpr>) -> Option<&Column> {
    expr.downcast_ref()
}

/// Recovers the tags of some columns before its input starts.
#[derive(Debug, Clone)]
pub(super) struct Tags {
    columns: Arc<[Untagged]>,
    recovered: Arc<OnceCell<()>>,
}

impl Tags {
    pub fn new(columns: Vec<Untagged>) -> Self {
        Self { columns: columns.into(), recovered: Arc::default() }
    }
}

impl Behaviour for Tags {
    const NAME: &str = "TensorTagsExec";

    fn describe(&self) -> String {
        format!("columns=[{}]", self.columns.iter().map(|untagged| &untagged.column).join(", "))
    }

    fn fresh(&self) -> Self {
        self.clone()
    }

    fn execute(
        &self,
        input: &Arc<dyn ExecutionPlan>,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (tags, node) = (self.clone(), Arc::clone(input));
        let batches = stream::once(async move {
            let recover = || async {
                for untagged in tags.columns.iter() {
                    untagged.recover(&context).await?;
                }
                Ok::<_, DataFusionError>(())
            };
            tags.recovered.get_or_try_init(recover).await?;
            node.execute(partition, context)
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches.try_flatten())))
    }
}
