//! Running a job without the GIL, until it ends or Ctrl-C is pressed.

use std::sync::LazyLock;
use std::time::Duration;

use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use kronfusion::frontend::Words;
use kronfusion_core::Wording;
use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

/// How often to look for a signal.
const TICK: Duration = Duration::from_millis(50);

/// The process that started the threads, and the threads. A solver may block one for each partition, so there is
/// one more, on which a job can be cancelled.
static RUNTIME: LazyLock<(u32, std::io::Result<Runtime>)> = LazyLock::new(|| {
    let runtime =
        Builder::new_multi_thread().worker_threads(rayon::current_num_threads() + 1).enable_all().build();
    (std::process::id(), runtime)
});

pub fn exception(error: DataFusionError) -> PyErr {
    worded(error, &Words::KEYWORDS)
}

pub fn worded(error: DataFusionError, wording: &dyn Wording) -> PyErr {
    let message = kronfusion::frontend::cause(&error, wording);
    match error.find_root() {
        DataFusionError::ResourcesExhausted(_) => PyMemoryError::new_err(message),
        DataFusionError::Internal(_) | DataFusionError::ExecutionJoin(_) => PyRuntimeError::new_err(message),
        _ => PyValueError::new_err(message),
    }
}

/// Waits for a job. An exception from a signal handler drops it, which cancels its query.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    job: impl Future<Output = Result<T>> + Send + 'static,
) -> PyResult<T> {
    let runtime = match &*RUNTIME {
        (owner, _) if *owner != std::process::id() => {
            return Err(PyRuntimeError::new_err(
                "kronfusion's threads did not survive the fork of this process; use multiprocessing.get_context('spawn')",
            ));
        }
        (_, runtime) => runtime.as_ref().map_err(|error| PyRuntimeError::new_err(error.to_string()))?,
    };
    // Not a timer of the runtime, as those stand still while all its threads compute.
    let (sender, mut receiver) = std::sync::mpsc::channel();
    let _task = {
        let _context = runtime.enter();
        SpawnedTask::spawn(async move { _ = sender.send(SpawnedTask::spawn(job).await) })
    };
    loop {
        let waiting = &mut receiver;
        match py.detach(move || waiting.recv_timeout(TICK)) {
            Ok(Ok(outcome)) => return outcome.map_err(exception),
            Ok(Err(error)) => return Err(exception(DataFusionError::ExecutionJoin(error.into()))),
            Err(_) => py.check_signals()?,
        }
    }
}

/// The same for a computation of core, which runs to its end.
pub fn compute<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> kronfusion_core::Result<T> + Send + 'static,
) -> PyResult<T> {
    run(py, async move {
        let outcome = SpawnedTask::spawn_blocking(work).await;
        outcome
            .map_err(|error| DataFusionError::ExecutionJoin(error.into()))?
            .map_err(kronfusion_udfs::execution::to_datafusion)
    })
}
