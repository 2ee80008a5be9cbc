//! The kronfusion command line: arguments in, text out.

mod arguments;
mod commands;
mod options;
mod print;
mod progress;
mod samples;
mod values;

use std::ffi::OsString;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use arguments::{Arguments, Command};
use datafusion::error::{DataFusionError, Result};
use kronfusion::Settings;
use kronfusion::frontend::Words;
use kronfusion_cluster::Cluster;

/// How a command ended, short of failing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Done = 0,
    SomeGroupsHaveNoModel = 3,
}

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
/// How long a job that is told to stop may take to remove what it had begun to write.
const GRACE: Duration = Duration::from_secs(1);

/// Runs a command line, whose first word is the program, and returns its exit status.
///
/// This sets the size of rayon's global pool and the panic hook, so it is for a process of its own.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::read(words) {
        Ok(arguments) => arguments,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { WRONG_USAGE } else { 0 };
        }
    };
    let words =
        if matches!(arguments.command, Command::Sql(_)) { Words::FLAGS.in_sql() } else { Words::FLAGS };
    // A decoder's panic on a damaged file is caught and reported as that. Any other ends up below.
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(|| start(arguments.into(), words))).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(DataFusionError::Internal(message.unwrap_or("a panic").into()))
    });
    let error = match outcome {
        Ok(outcome) => return outcome as u8,
        Err(error) => error,
    };
    print::note(format!("error: {}", kronfusion::frontend::cause(&error, &words)));
    if matches!(error.find_root(), DataFusionError::Configuration(_)) { WRONG_USAGE } else { FAILED }
}

fn start(arguments: Arc<Arguments>, words: Words) -> Result<Outcome> {
    let mut settings = Settings::default();
    (settings.threads, settings.memory_limit) =
        (arguments.running.threads.map(usize::from), arguments.running.memory_limit);
    (settings.anonymous, settings.words) = (arguments.running.anonymous, words);
    let has_groups = may_have_many_groups(&arguments.command);
    settings.memory_limit.into_iter().for_each(|limit| return_memory_promptly(limit, has_groups));
    if let Some(threads) = settings.threads {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads);
        pool.build_global().map_err(|error| DataFusionError::External(error.into()))?;
    }
    // A solver may block a thread for each partition, so one more keeps timers and signals going.
    let threads = rayon::current_num_threads().max(settings.threads.unwrap_or(0)) + 1;
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (mut reporter, stop) = (progress::Reporter::new(&settings.progress, arguments.running.quiet), stop_signal()?);
        let (ctx, running) = (settings.session(), &arguments.running);
        let attach = |flags: &arguments::Workers| {
            let authority = flags.tls_ca.as_deref().map(values::read_text).transpose()?;
            Cluster::attach_from_env(&ctx, &flags.urls, authority.map(String::into_bytes))
        };
        let cluster = arguments.command.workers().map(attach).transpose()?;
        let serving = matches!(arguments.command, Command::Worker(_));
        let mut command = tokio::spawn(commands::run(ctx.clone(), Arc::clone(&arguments), words));
        let outcome = tokio::select! {
            biased;
            () = stop => {
                command.abort();
                _ = tokio::time::timeout(GRACE, &mut command).await;
                if serving { Ok(Outcome::Done) } else { Err(DataFusionError::Execution("cancelled".into())) }
            }
            outcome = &mut command => outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())),
            never = reporter.follow(), if !serving => match never {},
        };
        if let Some(cluster) = cluster.filter(|_| outcome.is_ok()) {
            commands::worker::account(&cluster, running.quiet);
        }
        reporter.finish(outcome.is_ok() && !serving && !matches!(arguments.command, Command::Inspect(_)));
        outcome
    });
    runtime.shutdown_background();
    outcome
}

fn may_have_many_groups(command: &Command) -> bool {
    /// A file of this size holds at most a few thousand models.
    const FEW_MODELS: u64 = 1 << 20;
    match command {
        Command::Fit(fit) => !fit.group_by.is_empty(),
        Command::Score(score) | Command::Impute(score) => {
            !std::fs::metadata(&score.model).is_ok_and(|file| file.is_file() && file.len() <= FEW_MODELS)
        }
        _ => false,
    }
}

/// mimalloc keeps freed memory for a second, in which a job of many groups can free more than its whole limit.
#[allow(unsafe_code)]
fn return_memory_promptly(limit: usize, has_groups: bool) {
    /// `mi_option_purge_delay` of mimalloc.h, in milliseconds. The bindings have no name for it.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    /// Above this limit, what the allocator holds on to is small beside it, and speed matters more.
    const TIGHT: usize = 2 << 30;
    /// Below this one, a job can free as much as the limit within a millisecond. A job of many groups can at any size.
    const SMALL: usize = 128 << 20;
    // SAFETY: setting an option is not thread-safe, and no other thread has been started.
    unsafe {
        libmimalloc_sys::mi_option_set(
            PURGE_DELAY,
            if limit < SMALL || has_groups && limit < TIGHT {
                0
            } else if limit < TIGHT {
                1
            } else {
                10
            },
        )
    }
    // Arrow reserves far more than it fills when it takes rows of lists, and a huge page counts whole once touched.
    #[cfg(target_os = "linux")]
    if limit < TIGHT {
        // SAFETY: this sets a flag of the process, and reads no memory.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1u64, 0u64, 0u64, 0u64) };
    }
}

/// Waits for Ctrl-C or SIGTERM, which are caught from this call on.
#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    // Caught, a file size limit fails the write instead of killing the process.
    drop(signal(SignalKind::from_raw(libc::SIGXFSZ))?);
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
