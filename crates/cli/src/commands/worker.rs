//! `worker`, and the other commands' connection to workers.

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use indicatif::DecimalBytes;
use kronfusion_cluster::{Cluster, Token, Usage, Worker};
use kronfusion_report::summary::plural;

use crate::arguments::{self, Running};
use crate::values::read_text;
use crate::{Outcome, print};

pub async fn run(ctx: &SessionContext, flags: &arguments::Worker, running: &Running) -> Result<Outcome> {
    let mut worker = Worker::new(ctx.clone(), Token::from_env()?, &flags.allow)?;
    if let Some((certificates, key)) = flags.tls_cert.as_ref().zip(flags.tls_key.as_ref()) {
        worker = worker.with_tls(read_text(certificates)?, read_text(key)?);
    }
    if !running.quiet {
        worker = worker.with_log(|line| print::note(line));
    }
    let listening = worker.listen(&flags.listen)?;
    print::text(format!("listening on {}\n", listening.url()))?;
    listening.serve().await.map(|()| Outcome::Done)
}

/// Says what each worker did for a job that is done, or if `quiet` only which of them failed.
pub fn account(cluster: &Cluster, quiet: bool) {
    for Usage { url, tasks, bytes_read, bytes_sent, bytes_received, fault, .. } in cluster.usage() {
        if let Some(fault) = fault {
            print::note(format!("warning: the others took over from worker {url}: {fault}"));
        }
        if !quiet {
            let [read, sent, received] =
                [bytes_read, bytes_sent, bytes_received].map(|bytes| DecimalBytes(bytes as u64));
            let tasks = plural(tasks, "task");
            print::note(format!(
                "worker {url}: read {read} in {tasks}, was sent {sent}, returned {received}"
            ));
        }
    }
}
