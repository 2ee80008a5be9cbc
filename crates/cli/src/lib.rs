//! The kronfusion command line: arguments in, text out.

mod arguments;
mod commands;
mod print;
mod progress;
mod values;

use std::ffi::OsString;
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arguments::{Arguments, Command};
use clap::Parser;
use datafusion::error::{DataFusionError, Result};
use kronfusion::Settings;
pub use values::parse_size;

/// How a command ended, short of failing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Done = 0,
    SomeGroupsHaveProblems = 3,
}

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;

/// Runs a command line, whose first word is the program, and returns its exit status.
///
/// This sets the size of rayon's global pool and the panic hook, so it is for a process of its own.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(words) {
        Ok(arguments) => arguments,
        Err(error) => {
            _ = error.print();
            return if error.use_stderr() { WRONG_USAGE } else { 0 };
        }
    };
    // A decoder's panic on a damaged file is caught and reported as that. Any other ends up below.
    std::panic::set_hook(Box::new(|_| {}));
    let outcome = catch_unwind(AssertUnwindSafe(|| start(&arguments))).unwrap_or_else(|panic| {
        let message =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(DataFusionError::Internal(message.unwrap_or("a panic").into()))
    });
    let error = match outcome {
        Ok(outcome) => return outcome as u8,
        Err(error) => error,
    };
    let status = match error.find_root() {
        DataFusionError::IoError(error) if error.kind() == ErrorKind::BrokenPipe => return 0,
        DataFusionError::Configuration(_) => WRONG_USAGE,
        _ => FAILED,
    };
    eprintln!("error: {}", print::visible(&kronfusion::frontend::cause(&error)));
    status
}

fn start(arguments: &Arguments) -> Result<Outcome> {
    let mut settings = Settings::default();
    (settings.threads, settings.memory_limit) =
        (arguments.running.threads.map(usize::from), arguments.running.memory_limit);
    settings.anonymous = arguments.running.anonymous;
    if settings.memory_limit.is_some() {
        return_memory_promptly();
    }
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = settings.threads {
        runtime.worker_threads(threads);
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build_global()
            .map_err(|error| DataFusionError::External(error.into()))?;
    }
    let runtime = runtime.enable_all().build()?;
    let outcome = runtime.block_on(async {
        let (mut reporter, stop) =
            (progress::Reporter::new(&settings.progress, arguments.running.quiet), stop_signal()?);
        let (ctx, running) = (settings.session(), &arguments.running);
        let cluster = arguments.command.workers().map(|flags| commands::worker::attach(&ctx, flags)).transpose()?;
        let serving = matches!(arguments.command, Command::Worker(_));
        let command = async {
            match &arguments.command {
                Command::Fit(fit) => commands::estimate::fit(&ctx, fit, running).await,
                Command::Grams(grams) => commands::estimate::grams(&ctx, grams, running).await,
                Command::Score(score) => commands::score::run(&ctx, score, running).await,
                Command::Sql(sql) => commands::sql::run(&ctx, sql, running).await,
                Command::Inspect(source) => commands::inspect::run(&ctx, source).await,
                Command::Simulate(simulate) => commands::simulate::run(&ctx, simulate, running).await,
                Command::Report(report) => commands::report::run(&ctx, report, running).await,
                Command::Worker(worker) => commands::worker::run(&ctx, worker, running).await,
            }
        };
        // Dropping the command cancels its query and removes what it had begun to write.
        let outcome = tokio::select! {
            biased;
            () = stop => if serving { Ok(Outcome::Done) } else { Err(DataFusionError::Execution("cancelled".into())) },
            outcome = command => outcome,
            never = reporter.follow(), if !serving => match never {},
        };
        if let Some(cluster) = cluster.filter(|_| outcome.is_ok()) {
            progress::suspend(|| commands::worker::account(&cluster, running.quiet));
        }
        reporter.finish(outcome.is_ok() && !serving && !matches!(arguments.command, Command::Inspect(_)));
        outcome
    });
    runtime.shutdown_background();
    outcome
}

/// mimalloc keeps freed memory for a second, in which a job of many groups can free more than its whole limit.
#[allow(unsafe_code)]
fn return_memory_promptly() {
    /// `mi_option_purge_delay` of mimalloc.h, in milliseconds. The bindings have no name for it.
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: setting an option is not thread-safe, and no other thread has been started.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, 10) }
}

/// Waits for Ctrl-C or SIGTERM, which are caught from this call on.
#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    /// Caught, a file size limit fails the write instead of killing the process.
    const SIGXFSZ: i32 = 25;
    drop(signal(SignalKind::from_raw(SIGXFSZ))?);
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
