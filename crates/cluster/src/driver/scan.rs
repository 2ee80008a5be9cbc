//! One execution of a stage: a share for each worker, and the share of a lost worker for the others.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder};
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use itertools::Itertools;
use kronfusion::Progress;
use kronfusion::execution::scans;
use kronfusion_core::{Part, message};
use kronfusion_udfs::execution::{fail, memory_limit};

use super::attempt;
use super::link::Link;
use super::spool::Spool;
use crate::task::{Order, SETTINGS};
use crate::{codec, network};

pub struct Scan {
    stage: Arc<dyn ExecutionPlan>,
    encoded: Bytes,
    /// The stored bytes before each row group of the stage's scans, and after the last.
    offsets: Vec<u64>,
    links: Vec<Arc<Link>>,
    context: Arc<TaskContext>,
    metrics: ExecutionPlanMetricsSet,
}

impl Scan {
    /// The results of all shares, in the order of their rows.
    pub async fn run(
        links: Vec<Arc<Link>>,
        stage: Arc<dyn ExecutionPlan>,
        context: Arc<TaskContext>,
        metrics: ExecutionPlanMetricsSet,
    ) -> Result<Vec<Spool>> {
        let mut offsets = vec![0];
        for bytes in scans(&stage).into_iter().flat_map(|scan| scan.row_group_bytes()) {
            // A row group of which no column is read still has rows to count.
            offsets.push(offsets[offsets.len() - 1] + bytes.max(1));
        }
        let (encoded, all) = (codec::encode(&stage)?, 0..offsets.len() - 1);
        let scan = Arc::new(Self { stage, encoded, offsets, links, context, metrics });
        scan.progress().iter().for_each(|progress| progress.begin_scan(scan.bytes(&all)));
        network::run(async move {
            let rested = !scan.links.iter().all(|link| link.is_resting());
            try_join_all(
                scan.links.iter().filter(|link| !(rested && link.is_resting())).map(|link| link.greet()),
            )
            .await?;
            Arc::clone(&scan).spread(all, scan.links.clone()).await
        })
        .await
    }

    fn progress(&self) -> Option<Arc<Progress>> {
        self.context.session_config().get_extension()
    }

    fn bytes(&self, range: &Range<usize>) -> u64 {
        self.offsets[range.end] - self.offsets[range.start]
    }

    /// Reads some row groups on those of the `links` that are up.
    fn spread(
        self: Arc<Self>,
        range: Range<usize>,
        mut links: Vec<Arc<Link>>,
    ) -> BoxFuture<'static, Result<Vec<Spool>>> {
        async move {
            links.retain(|link| !link.is_down());
            if links.is_empty() {
                return self.none_left();
            }
            // A table with few row groups goes to the workers that have done least.
            links.sort_by_cached_key(|link| link.usage().tasks);
            let tasks = self.split(range, links.len()).into_iter().enumerate().map(|(at, share)| {
                let (scan, mut others) = (Arc::clone(&self), links.clone());
                network::run(async move {
                    match scan.read(&others.remove(at), &share).await? {
                        Some(spool) => Ok(vec![spool]),
                        None => scan.spread(share, others).await,
                    }
                })
            });
            Ok(try_join_all(tasks.collect_vec()).await?.into_iter().flatten().collect())
        }
        .boxed()
    }

    /// At most `parts` runs of row groups, of about equal bytes. None is empty, unless the whole range is.
    fn split(&self, Range { mut start, end }: Range<usize>, parts: usize) -> Vec<Range<usize>> {
        let parts = parts.min(end - start).max(1);
        let share = |left: usize| {
            let goal = self.offsets[start] + self.bytes(&(start..end)) / left as u64;
            let cuts = start + 1..=end + 1 - left;
            let beyond = |&cut: &usize| {
                cut == *cuts.end() || self.offsets[cut].midpoint(self.offsets[cut + 1]) >= goal
            };
            let cut = cuts.clone().find(beyond).unwrap_or(end);
            std::mem::replace(&mut start, cut)..cut
        };
        (1..=parts).rev().map(share).collect()
    }

    /// The result of a share, or `None` if the worker was lost.
    async fn read(&self, link: &Arc<Link>, share: &Range<usize>) -> Result<Option<Spool>> {
        let most_bytes = memory_limit(&self.context) / 8 / self.links.len();
        let mut spool = Spool::new(most_bytes, &self.context);
        let Some(read) = attempt::run(link, self.order(share)?, &mut spool).await? else {
            return Ok(None);
        };
        MetricBuilder::new(&self.metrics)
            .global_counter(format!("bytes_read@{}", link.usage().url))
            .add(read);
        self.progress().iter().for_each(|progress| progress.advance(self.bytes(share)));
        Ok(Some(spool))
    }

    fn order(&self, share: &Range<usize>) -> Result<Order> {
        let mut before = 0;
        let shares = scans(&self.stage).into_iter().map(|scan| {
            let count = scan.row_group_bytes().count();
            let own = |at: usize| at.saturating_sub(before).min(count);
            let range = own(share.start)..own(share.end);
            before += count;
            scan.share(range)
        });
        let entries = self.context.session_config().options().entries().into_iter();
        let settings: HashMap<_, _> = entries
            .filter(|entry| SETTINGS.contains(&&*entry.key))
            .filter_map(|entry| Some((entry.key, entry.value?)))
            .collect();
        Ok(Order {
            stage: self.encoded.clone(),
            shares: serde_json::to_string(&shares.collect_vec())
                .map_err(|error| DataFusionError::External(error.into()))?,
            fraction: self.bytes(share) as f64 / self.offsets[self.offsets.len() - 1].max(1) as f64,
            settings,
        })
    }

    fn none_left<T>(&self) -> Result<T> {
        let faults = self.links.iter().map(|link| link.usage());
        let faults =
            faults.map(|usage| format!("\n  {}: {}", usage.url, usage.fault.unwrap_or_default())).join("");
        fail(
            DataFusionError::Execution,
            message![
                "no worker is left";
                "check that they run, that their URLs have https:// where they have TLS, and that ",
                Part::setting("tls_ca"), format!(" has the authority of their certificates{faults}")
            ],
        )
    }
}
