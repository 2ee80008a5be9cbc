//! The bytes of a row group, for readers that take a page at a time.
//!
//! A local file is read where the page is wanted. An object is fetched in windows, ahead of the reader for as
//! long as a shared budget lasts, so that requests overlap with computing and a huge row group is never whole.

use parking_lot::{Mutex, MutexGuard};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use datafusion::common::runtime::SpawnedTask;
use datafusion::error::{DataFusionError, Result};
use itertools::Itertools;
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, Length};
use tokio::runtime::Handle;

use crate::store::Object;

/// The size of a request.
const WINDOW: u64 = 4 << 20;
/// Column chunks and gaps below this size are not worth a request of their own.
const SMALL: u64 = 256 << 10;

enum Content {
    Absent,
    Coming(SpawnedTask<Result<Bytes>>),
    Here(Bytes),
}

struct Window {
    range: Range<u64>,
    /// The windows of the same column chunk before this one, which its reader has finished with.
    earlier: usize,
    content: Mutex<Content>,
}

impl Window {
    fn content(&self) -> MutexGuard<'_, Content> {
        self.content.lock()
    }

    fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }
}

/// Some column chunks of an object.
pub(super) struct Remote {
    object: Object,
    windows: Vec<Window>,
    /// The windows that have not been asked for, last needed first.
    unrequested: Mutex<Vec<usize>>,
    /// The bytes that all row groups of a scan have asked for and not let go.
    held: Arc<AtomicU64>,
    runtime: Handle,
    /// Why a request failed.
    fault: OnceLock<Arc<DataFusionError>>,
}

impl Remote {
    pub fn new(object: Object, chunks: impl Iterator<Item = Range<u64>>, held: Arc<AtomicU64>) -> Self {
        let joined = chunks.sorted_by_key(|chunk| chunk.start).coalesce(|a, b| {
            let near = b.start <= a.end + SMALL && b.end.saturating_sub(a.start) <= WINDOW;
            if near || b.start < a.end { Ok(a.start..a.end.max(b.end)) } else { Err((a, b)) }
        });
        let (mut windows, mut shares) = (Vec::new(), Vec::new());
        for chunk in joined {
            for (earlier, start) in chunk.clone().step_by(WINDOW as usize).enumerate() {
                windows.push(Window {
                    range: start..chunk.end.min(start + WINDOW),
                    earlier,
                    content: Mutex::new(Content::Absent),
                });
                shares.push((start - chunk.start) as f64 / (chunk.end - chunk.start) as f64);
            }
        }
        // All columns are read in step, so a window is needed when its share of its chunk has been read.
        let unrequested =
            (0..windows.len()).sorted_by(|&a, &b| shares[a].total_cmp(&shares[b])).rev().collect();
        Self {
            object,
            windows,
            unrequested: Mutex::new(unrequested),
            held,
            runtime: Handle::current(),
            fault: OnceLock::new(),
        }
    }

    /// The fault of the store that a reader has met, if any.
    pub fn fault(&self) -> Option<DataFusionError> {
        self.fault.get().cloned().map(DataFusionError::Shared)
    }

    /// Asks for the next window. Returns whether there was one.
    pub fn read_ahead(&self) -> bool {
        let next = self.unrequested.lock().pop();
        // A window that is locked is being waited for, and so was asked for.
        next.inspect(|&at| {
            self.windows[at].content.try_lock().iter_mut().for_each(|content| self.request(at, content))
        })
        .is_some()
    }

    fn request(&self, at: usize, content: &mut Content) {
        if matches!(content, Content::Absent) {
            let (object, range, _runtime) =
                (self.object.clone(), self.windows[at].range.clone(), self.runtime.enter());
            self.held.fetch_add(self.windows[at].bytes(), Relaxed);
            *content = Content::Coming(SpawnedTask::spawn(async move { object.read(range).await }));
        }
    }

    fn release(&self, window: &Window) {
        if !matches!(std::mem::replace(&mut *window.content(), Content::Absent), Content::Absent) {
            self.held.fetch_sub(window.bytes(), Relaxed);
        }
    }

    /// The bytes from `start` to the end of its window. This blocks, so it must not run on an async worker.
    fn from(&self, start: u64) -> Result<Bytes, ParquetError> {
        let at = self.windows.partition_point(|window| window.range.end <= start);
        let window = self.windows.get(at).filter(|window| window.range.contains(&start));
        let window =
            window.ok_or_else(|| ParquetError::EOF("a page runs past the end of its column".into()))?;
        // A page header may straddle two windows, so the one just before stays.
        self.windows[at - window.earlier..at]
            .iter()
            .rev()
            .skip(1)
            .take(2)
            .for_each(|window| self.release(window));
        let mut content = window.content();
        if matches!(*content, Content::Absent) {
            self.unrequested.lock().retain(|&other| other != at);
        }
        self.request(at, &mut content);
        if let Content::Coming(task) = &mut *content {
            let fetched = self.runtime.block_on(task).map_err(|error| ParquetError::External(error.into()));
            *content = Content::Here(Bytes::new());
            *content = Content::Here(fetched?.map_err(|error| {
                ParquetError::General(self.fault.get_or_init(|| error.into()).to_string())
            })?);
        }
        match &*content {
            Content::Here(bytes) if !bytes.is_empty() => {
                Ok(bytes.slice((start - window.range.start) as usize..))
            }
            _ => Err(ParquetError::General("an earlier read failed".into())),
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.windows.iter().for_each(|window| self.release(window));
    }
}

/// Where the pages of a row group come from.
#[derive(Clone)]
pub(super) enum Pages {
    Local(Arc<File>),
    Remote(Arc<Remote>),
}

impl Length for Pages {
    fn len(&self) -> u64 {
        match self {
            Self::Local(file) => file.len(),
            Self::Remote(remote) => remote.object.size(),
        }
    }
}

impl ChunkReader for Pages {
    type T = Box<dyn Read>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        Ok(match self {
            Self::Local(file) => Box::new(file.get_read(start)?),
            Self::Remote(remote) => {
                Box::new(Following { bytes: remote.from(start)?, remote: Arc::clone(remote), at: start })
            }
        })
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let remote = match self {
            Self::Local(file) => return file.get_bytes(start, length),
            Self::Remote(_) if length == 0 => return Ok(Bytes::new()),
            Self::Remote(remote) => remote,
        };
        let first = remote.from(start)?;
        if first.len() >= length {
            return Ok(first.slice(..length));
        }
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let more = remote.from(start + bytes.len() as u64)?;
            bytes.extend_from_slice(&more[..more.len().min(length - bytes.len())]);
        }
        Ok(bytes.into())
    }
}

/// Reads on from one window into the next.
struct Following {
    remote: Arc<Remote>,
    at: u64,
    bytes: Bytes,
}

impl Read for Following {
    fn read(&mut self, out: &mut [u8]) -> std::io::Result<usize> {
        if self.bytes.is_empty() {
            self.bytes = self.remote.from(self.at)?;
        }
        let length = out.len().min(self.bytes.len());
        self.bytes.copy_to_slice(&mut out[..length]);
        self.at += length as u64;
        Ok(length)
    }
}
