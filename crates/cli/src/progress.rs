//! Progress on standard error: a bar on a terminal, and plain lines otherwise.

use std::convert::Infallible;
use std::io::{IsTerminal, Write};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use kronfusion::Progress;

const TICK: Duration = Duration::from_millis(200);
/// The longest that a log goes without a line.
const LOG_EVERY: Duration = Duration::from_secs(5);

static BAR: OnceLock<ProgressBar> = OnceLock::new();

/// Runs something that prints, with the bar out of its way.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    match BAR.get() {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

pub struct Reporter {
    progress: Arc<Progress>,
    quiet: bool,
    start: Instant,
}

impl Reporter {
    pub fn new(progress: &Arc<Progress>, quiet: bool) -> Self {
        Self { progress: Arc::clone(progress), quiet, start: Instant::now() }
    }

    /// Reports until it is dropped.
    pub async fn follow(&mut self) -> Infallible {
        let (mut logged_scan, mut logged_at) = (0, self.start);
        loop {
            tokio::time::sleep(TICK).await;
            let (scan, (read, total)) = (self.progress.scans(), self.progress.bytes());
            if self.quiet || scan == 0 {
                continue;
            }
            let residual = self
                .progress
                .residual()
                .map(|residual| format!(", residual {residual:.1e}"))
                .unwrap_or_default();
            let edges = self.progress.edges().map(|edges| format!(", {edges} edges")).unwrap_or_default();
            let state =
                format!("scan {scan}: {} of {}{edges}{residual}", DecimalBytes(read), DecimalBytes(total));
            if std::io::stderr().is_terminal() {
                let style = || {
                    ProgressStyle::with_template("{elapsed:>4} [{bar:24}] {msg}")
                        .unwrap_or_else(|_| ProgressStyle::default_bar())
                };
                let bar =
                    BAR.get_or_init(|| ProgressBar::no_length().with_style(style().progress_chars("=> ")));
                bar.set_length(total);
                bar.set_position(read);
                bar.set_message(state);
            } else if scan > logged_scan || logged_at.elapsed() >= LOG_EVERY {
                _ = writeln!(std::io::stderr(), "{:.1} s: {state}", self.start.elapsed().as_secs_f64());
                (logged_scan, logged_at) = (scan, Instant::now());
            }
        }
    }

    /// Clears the bar, and says how long a job took if it `succeeded`.
    pub fn finish(self, succeeded: bool) {
        BAR.get().into_iter().for_each(ProgressBar::finish_and_clear);
        if succeeded && !self.quiet {
            _ = writeln!(std::io::stderr(), "done in {:.2} s", self.start.elapsed().as_secs_f64());
        }
    }
}
