//! The threads that serve connections.
//!
//! Each end tells a busy peer from a hung one by its answers to pings, so those must never wait for a kernel.

use std::sync::LazyLock;
use std::time::Duration;

use datafusion::common::exec_datafusion_err;
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use tokio::runtime::{Builder, Runtime};

/// How long a connection may be silent before it is pinged.
pub const PING: Duration = Duration::from_secs(2);
/// How long a peer may take to connect, or to answer a ping.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 8));
        Builder::new_multi_thread().worker_threads(threads).thread_name("network").enable_all().build()
    });
    RUNTIME.as_ref().map_err(|error| exec_datafusion_err!("no thread could be started: {error}"))
}

/// Runs a future on those threads, until it ends or this one is dropped.
pub async fn run<T: Send + 'static>(future: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    let task = {
        let _context = runtime()?.enter();
        SpawnedTask::spawn(future)
    };
    task.await.map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
}

/// The innermost cause of an error, which for a connection is the only telling one.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}
