//! Which parts of a plan are given to the engine.
//!
//! The loop over passes, subqueries, files of models and the last step of whatever ends in one partition stay on the
//! driver. Each largest part below those becomes one distributed query.

use std::sync::Arc;

use datafusion::common::tree_node::TreeNode;
use datafusion::config::ConfigOptions;
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::error::Result;
use datafusion::physical_expr::OrderingRequirements;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::HashJoinExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::union::UnionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::work_table::WorkTableExec;
use datafusion::physical_plan::{ExecutionPlanProperties, Partitioning, replace_children_if_necessary};
use datafusion::prelude::SessionConfig;
use datafusion_distributed::{DistributedCodec, DistributedExec};
use datafusion_proto::physical_plan::PhysicalExtensionCodec;
use kronfusion::execution::{
    Pass, TensorScanExec, Wrapper, has_tensors, holds_left, is_binding, partitioned_as,
};
use kronfusion::{Fit, Stored};

use super::query::Workers;
use crate::Plan;
use crate::expressions::Converter;
use crate::links::Links;

/// The rule, with the configuration of its session.
#[derive(Debug, Clone)]
pub struct OnWorkers(pub SessionConfig);

impl PhysicalOptimizerRule for OnWorkers {
    fn name(&self) -> &str {
        "kronfusion_on_workers"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        if !has_tensors(&plan)? {
            return Ok(plan);
        }
        // A session with the engine's planner leaves this root alone. Any other it would distribute a second time.
        Ok(Arc::new(DistributedExec::new(Arc::new(CoalescePartitionsExec::new(self.place(&plan)?)))))
    }
}

fn is_spread(node: &Plan) -> bool {
    node.output_partitioning().partition_count() > 1
}

/// The input of a node that does no more than merge its partitions, or else the node.
pub fn unmerged(node: &Plan) -> &Plan {
    let merge = node.downcast_ref::<CoalescePartitionsExec>().filter(|_| node.fetch().is_none());
    merge.map_or(node, CoalescePartitionsExec::input)
}

impl OnWorkers {
    pub fn place(&self, node: &Plan) -> Result<Plan> {
        if self.can_move(node) {
            return Ok(Wrapper::around(Arc::clone(node), Workers::new(self.clone(), node)));
        }
        let input = |(planned, required): (&Plan, Option<OrderingRequirements>)| {
            let mut rows = self.place(planned)?;
            if !rows.is::<Wrapper<Workers>>() || Arc::ptr_eq(&rows, planned) {
                return Ok(rows);
            }
            // Each partition of a union is in the order of its constants, which is lost when they are merged.
            if let Some(order) = required.map(OrderingRequirements::into_single)
                && !rows.equivalence_properties().ordering_satisfy_requirement(order.clone())?
            {
                rows = Arc::new(SortExec::new(order.into(), rows));
            }
            // A join further up may count on the partitions.
            let is_hashed = matches!(node.output_partitioning(), Partitioning::Hash(..));
            if is_hashed && !node.is::<RepartitionExec>() { partitioned_as(planned, rows) } else { Ok(rows) }
        };
        let inputs = node.children().into_iter().zip(node.required_input_ordering()).map(input);
        replace_children_if_necessary(Arc::clone(node), inputs.collect::<Result<_>>()?)
    }

    /// Whether workers can run all of a plan, but for the held sides of its joins.
    pub fn can_move(&self, node: &Plan) -> bool {
        // datafusion-proto keeps 32 bits of a limit.
        let skipped = node.downcast_ref().map(GlobalLimitExec::skip);
        if node.fetch().into_iter().chain(skipped).any(|rows| u32::try_from(rows).is_err()) {
            return false;
        }
        // One partition is in an order that something relies on, and must stay one.
        let follows = |input: &Plan| self.can_move(input) && is_spread(input) == is_spread(node);
        match node.children()[..] {
            [] => self.can_read(node),
            [input] if node.is::<Wrapper<Pass>>() => self.can_move(input),
            // A shuffle keeps no order.
            [input] if node.is::<RepartitionExec>() => {
                node.output_ordering().is_none() && follows(unmerged(input))
            }
            [left, right] if holds_left(node) => {
                follows(right) && left.exists(|node| Ok(node.is::<WorkTableExec>())).is_ok_and(|found| !found)
            }
            ref inputs => {
                let known = is_binding(node)
                    || node.is::<ProjectionExec>()
                    || node.is::<FilterExec>()
                    || node.is::<UnnestExec>()
                    || node.is::<UnionExec>()
                    || node.is::<LocalLimitExec>()
                    || node.is::<GlobalLimitExec>()
                    || node.is::<AggregateExec>()
                    || node.is::<SortExec>()
                    || node.is::<HashJoinExec>();
                known && inputs.iter().copied().all(follows)
            }
        }
    }

    fn can_read(&self, leaf: &Plan) -> bool {
        if let Some(scan) = leaf.downcast_ref::<TensorScanExec>() {
            // Files of models are small, and often lie where only the driver can read them.
            return !scan
                .stored_schemas()
                .any(|schema| schema.fields().iter().any(|field| Fit::is(field.data_type())));
        }
        // Our own workers read only what `--allow` has admitted. An embedder's read its files and its own leaves.
        let has_codec = || {
            let codec = DistributedCodec::new_combined_with_user(&self.0);
            codec.try_encode(Arc::clone(leaf), &mut Vec::new(), &Converter::default()).is_ok()
        };
        let is_files = leaf
            .downcast_ref::<DataSourceExec>()
            .is_some_and(|scan| scan.data_source().is::<FileScanConfig>());
        self.0.get_extension::<Links>().is_none() && is_spread(leaf) && (is_files || has_codec())
    }
}
