//! Batches on their way between stages.
//!
//! arrow-flight 59 announces a `LargeList` as a `List`, and so garbles it. A stage therefore sends plain lists, and
//! whoever receives them casts them back.

use std::sync::Arc;

use datafusion::arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use datafusion::common::tree_node::{Transformed, TransformedResult, TreeNode, TreeNodeRecursion};
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion_distributed::NetworkBoundaryExt;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future};
use itertools::Itertools;
use kronfusion::execution::{Behaviour, Wrapper};

use crate::Plan;

pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The schema that a stage sends in place of this one.
pub fn as_sent(schema: &Schema) -> SchemaRef {
    fn narrow(field: &FieldRef) -> FieldRef {
        let data_type = match field.data_type() {
            DataType::List(item) | DataType::LargeList(item) => DataType::List(narrow(item)),
            DataType::FixedSizeList(item, size) => DataType::FixedSizeList(narrow(item), *size),
            DataType::Map(entry, sorted) => DataType::Map(narrow(entry), *sorted),
            DataType::Struct(members) => DataType::Struct(members.iter().map(narrow).collect()),
            _ => return Arc::clone(field),
        };
        Arc::new(field.as_ref().clone().with_data_type(data_type))
    }
    Arc::new(Schema::new(schema.fields().iter().map(narrow).collect_vec()))
}

pub fn cast_to(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns =
        batch.columns().iter().zip(schema.fields()).map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(Arc::clone(schema), columns.try_collect()?, &options)?)
}

/// A stage that casts back what other stages send it.
pub fn receiving(stage: Plan) -> Result<Plan> {
    let restore = Adapted(|batches, schema| {
        batches.and_then(move |batch| future::ready(cast_to(&batch, &schema))).boxed()
    });
    let receive = |node: Plan| match node.is_network_boundary() {
        true => Ok(Transformed::new(Wrapper::around(node, restore), true, TreeNodeRecursion::Jump)),
        false => Ok(Transformed::no(node)),
    };
    stage.transform_down(receive).data()
}

/// Passes each partition of its input through a function.
#[derive(Debug, Clone, Copy)]
pub struct Adapted(pub fn(Batches, SchemaRef) -> Batches);

impl Behaviour for Adapted {
    const NAME: &str = "ReceiveExec";

    fn fresh(&self) -> Self {
        *self
    }

    fn execute(
        &self,
        input: &Plan,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches = self.0(input.execute(partition, context)?.boxed(), input.schema());
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), batches)))
    }
}
