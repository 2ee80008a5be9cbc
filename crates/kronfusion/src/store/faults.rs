//! Retrying what object_store does not, and saying in one line why a request failed.

use std::error::Error as _;
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, exec_datafusion_err};
use itertools::Itertools;
use object_store::Error;
use tokio::time::error::Elapsed;

/// How long a server may send nothing.
const SILENCE: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 8;
/// What an error says when there is no way to the store.
pub const UNREACHABLE: &str = "the server could not be reached";

/// Fails if one step of a request takes longer than a live connection would.
pub(super) async fn in_time<T>(
    step: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<T> {
    sent_in_time(0, step).await
}

/// The same for an upload, whose progress the client does not tell. The slowest link takes a megabyte a minute.
pub(super) async fn sent_in_time<T>(
    bytes: usize,
    step: impl Future<Output = object_store::Result<T>>,
) -> object_store::Result<T> {
    let silent = |elapsed| Error::Generic { store: "remote", source: Box::new(elapsed) };
    tokio::time::timeout(SILENCE * (1 + (bytes >> 20) as u32), step)
        .await
        .unwrap_or_else(|elapsed| Err(silent(elapsed)))
}

/// Repeats a read whose connection broke or went silent.
///
/// object_store retries statuses and most faults before a reply begins, but not a reset or a cut listing.
pub(super) async fn retrying<T, F: Future<Output = object_store::Result<T>>>(
    read: impl Fn() -> F,
) -> object_store::Result<T> {
    let mut attempt = 1;
    loop {
        let began = Instant::now();
        match read().await {
            Err(error) if attempt < ATTEMPTS && connection_fault(&error) == Some(Connection::Broken) => {
                tokio::time::sleep(Duration::from_millis(20 << attempt)).await;
                // A slow failure was a silence, or has been retried already.
                attempt += if began.elapsed() > Duration::from_secs(1) { ATTEMPTS / 2 } else { 1 };
            }
            outcome => return outcome,
        }
    }
}

fn causes(error: &Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(error.source(), |cause| (*cause).source())
}

#[derive(PartialEq)]
enum Connection {
    #[cfg(feature = "clouds")]
    NeverMade,
    Broken,
}

fn connection_fault(error: &Error) -> Option<Connection> {
    causes(error).find_map(|cause| {
        #[cfg(feature = "clouds")]
        if let Some(error) = cause.downcast_ref::<object_store::client::HttpError>() {
            let never = error.kind() == object_store::client::HttpErrorKind::Connect;
            return Some(if never { Connection::NeverMade } else { Connection::Broken });
        }
        cause.is::<Elapsed>().then_some(Connection::Broken)
    })
}

/// The cause of a failure at `place`. Replies and URLs may hold keys and tokens, so they are never quoted whole.
pub(super) fn explain(place: &str, error: &Error) -> DataFusionError {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
    let code = code.filter(|code| code.chars().all(char::is_alphanumeric)).unwrap_or_default();
    let refused = ["401 Unauthorized", "403 Forbidden"].iter().any(|status| text.contains(status));
    let cause = match error {
        _ if ["NoSuchBucket", "ContainerNotFound"].contains(&code) => "the bucket does not exist".into(),
        Error::NotFound { .. } => "it does not exist".into(),
        Error::AlreadyExists { .. } => super::output::EXISTS.into(),
        Error::Precondition { .. } => "it was replaced while the job was running; run the job again".into(),
        _ if text.contains("incorrectly configured region") => {
            "the bucket is in another region; set AWS_REGION to it".into()
        }
        _ if refused || matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. }) => {
            let code = if code.is_empty() { String::new() } else { format!(" ({code})") };
            format!(
                "access was denied{code}; check the credentials in the environment, or use --anonymous for a public bucket"
            )
        }
        _ => {
            let root = causes(error).last().map_or(text.clone(), ToString::to_string);
            let line = root.split(['<', '\n']).next().unwrap_or_default();
            let line = line
                .split_whitespace()
                .map(|word| word.split('?').next().unwrap_or_default())
                .chain([code])
                .join(" ");
            let line = line.trim_end_matches([' ', ':']);
            match connection_fault(error) {
                Some(_) if text.contains("169.254.169.254") || text.contains("metadata.google") => {
                    "no credentials were found; set them in the environment, or use --anonymous for a public bucket".into()
                }
                Some(_) => format!("{UNREACHABLE} ({line})"),
                None => line.into(),
            }
        }
    };
    exec_datafusion_err!("{place}: {cause}")
}
