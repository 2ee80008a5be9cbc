//! `worker`, and the other commands' connection to workers.

use std::io::Write;

use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use indicatif::DecimalBytes;
use kronfusion_cluster::{Cluster, Token, Usage, Worker};
use kronfusion_report::summary::plural;

use crate::arguments::{self, Running, Workers};
use crate::values::read_text;
use crate::{Outcome, print};

pub async fn run(ctx: &SessionContext, flags: &arguments::Worker, running: &Running) -> Result<Outcome> {
    let mut worker = Worker::new(ctx.clone(), Token::from_env()?, &flags.allow)?;
    if let Some((certificates, key)) = flags.tls_cert.as_ref().zip(flags.tls_key.as_ref()) {
        worker = worker.with_tls(read_text(certificates)?, read_text(key)?);
    }
    if !running.quiet {
        // A log that has gone away must not fail the task.
        worker = worker.with_log(|line| _ = writeln!(std::io::stderr(), "{}", print::visible(line)));
    }
    let listening = worker.listen(&flags.listen)?;
    print::text(format!("listening on {}\n", listening.url()))?;
    listening.serve().await.map(|()| Outcome::Done)
}

/// Runs the scans of a context on the workers.
pub fn attach(ctx: &SessionContext, flags: &Workers) -> Result<Cluster> {
    let mut cluster = Cluster::at(&flags.urls, Token::from_env()?)?;
    if let Some(authority) = &flags.tls_ca {
        cluster = cluster.with_authority(read_text(authority)?);
    }
    cluster.attach(ctx);
    Ok(cluster)
}

/// Says what each worker did for a job that is done, or if `quiet` only which of them failed.
pub fn account(cluster: &Cluster, quiet: bool) {
    for Usage { url, tasks, bytes_read, bytes_sent, bytes_received, fault, .. } in cluster.usage() {
        if let Some(fault) = fault {
            eprintln!("warning: the others took over from worker {url}: {}", print::visible(&fault));
        }
        if !quiet {
            let [read, sent, received] =
                [bytes_read, bytes_sent, bytes_received].map(|bytes| DecimalBytes(bytes as u64));
            eprintln!(
                "worker {url}: read {read} in {}, was sent {sent}, returned {received}",
                plural(tasks, "task")
            );
        }
    }
}
