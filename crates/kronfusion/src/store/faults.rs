//! Retrying what object_store does not, and saying in one line why a request failed.

use std::error::Error as _;
use std::io;
use std::time::{Duration, Instant};

use datafusion::common::{DataFusionError, exec_datafusion_err};
use itertools::Itertools;
use kronfusion_core::{Message, Part, message};
use kronfusion_udfs::Failure;
use object_store::Error;
use tokio::time::error::Elapsed;

/// How long a server may send nothing.
const SILENCE: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 8;

/// Whether an error is that there is no way from this machine to a store.
pub fn is_unreachable(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::IoError(error) if error.kind() == io::ErrorKind::HostUnreachable)
}

/// Why a redirect was not followed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct RefusedRedirect(pub String);

/// The refusal to replace what is at `place`.
pub(super) fn exists(place: &str) -> DataFusionError {
    let cause = format!("{place}: it exists already");
    failure(message![cause; "choose another name, or replace it with ", Part::set("overwrite", true)])
}

fn failure(message: Message) -> DataFusionError {
    Failure::carry(DataFusionError::Execution, kronfusion_core::Error::Input(message))
}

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

/// Repeats a request whose connection broke or went silent.
///
/// object_store retries statuses and most faults before a reply begins, but not a reset, a cut listing, or a
/// conditional write.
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
    if causes(error).any(|cause| cause.is::<RefusedRedirect>()) {
        return None;
    }
    // S3 answers an upload that went silent with status 400.
    if code(error) == "RequestTimeout" {
        return Some(Connection::Broken);
    }
    causes(error).find_map(|cause| {
        #[cfg(feature = "clouds")]
        if let Some(error) = cause.downcast_ref::<object_store::client::HttpError>() {
            let never = error.kind() == object_store::client::HttpErrorKind::Connect;
            return Some(if never { Connection::NeverMade } else { Connection::Broken });
        }
        cause.is::<Elapsed>().then_some(Connection::Broken)
    })
}

/// The code in a cloud's reply, or nothing. object_store gives the reply only as text.
fn code(error: &Error) -> String {
    let text = error.to_string();
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<')).map(|(code, _)| code);
    code.filter(|code| code.chars().all(char::is_alphanumeric)).unwrap_or_default().into()
}

pub(super) fn is_denied(error: &Error) -> bool {
    // A listing does not classify its statuses.
    matches!(error, Error::PermissionDenied { .. } | Error::Unauthenticated { .. })
        || ["401 Unauthorized", "403 Forbidden"].iter().any(|status| error.to_string().contains(status))
}

/// The cause of a failure at `place`. Replies and URLs may hold keys and tokens, so they are never quoted whole.
pub(super) fn explain(place: &str, error: &Error) -> DataFusionError {
    let (text, code) = (error.to_string(), code(error));
    let code = code.as_str();
    let public = |cause: String, cure: &str| {
        let cause = format!("{place}: {cause}");
        failure(message![cause; cure, ", or use ", Part::set("anonymous", true), " for a public bucket"])
    };
    let cause: String = match error {
        _ if ["NoSuchBucket", "ContainerNotFound"].contains(&code) => "the bucket does not exist".into(),
        Error::NotFound { .. } => "it does not exist".into(),
        Error::AlreadyExists { .. } => return exists(place),
        Error::Precondition { .. } => "it was replaced while the job was running; run the job again".into(),
        _ if text.contains("incorrectly configured region") => {
            "the bucket is in another region; set AWS_REGION to it".into()
        }
        _ if is_denied(error) => {
            let code = if code.is_empty() { String::new() } else { format!(" ({code})") };
            return public(format!("access was denied{code}"), "check the credentials in the environment");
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
                    return public("no credentials were found".into(), "set them in the environment");
                }
                Some(_) => {
                    let cause = format!("{place}: the server could not be reached ({line})");
                    return io::Error::new(io::ErrorKind::HostUnreachable, cause).into();
                }
                None => line.into(),
            }
        }
    };
    exec_datafusion_err!("{place}: {cause}")
}
