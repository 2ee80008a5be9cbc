//! One execution of a scan: the row groups that its partitions share.

use parking_lot::{Mutex, MutexGuard};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::arrow::array::RecordBatch;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use itertools::Itertools;
use kronfusion_arrow::{Hints, Layout, Tag};
use kronfusion_core::Shape;
use kronfusion_udfs::Progress;
use kronfusion_udfs::execution::pool_size;

use super::cursor::{Cursor, Place, Work};
use super::scan::Sizes;
use super::share::Supply;

/// The most bytes to fetch ahead: enough to hide a tenth of a second at a gigabyte a second.
const READ_AHEAD: usize = 128 << 20;
/// The most row groups to fetch ahead, which bounds the requests in flight for small ones.
const ROW_GROUPS_AHEAD: usize = 48;

pub(super) struct Queue {
    state: Mutex<State>,
    supply: Option<Arc<Supply>>,
    held: Arc<AtomicU64>,
    read_ahead: u64,
    progress: Option<Arc<Progress>>,
    _memory: MemoryReservation,
}

#[derive(Default)]
struct State {
    waiting: VecDeque<Arc<Work>>,
    /// The next row groups, whose bytes are being fetched.
    ready: VecDeque<Arc<Cursor>>,
    open: Vec<Arc<Cursor>>,
    /// The partitions that have been executed, and the last batch of each.
    places: std::collections::HashMap<usize, Option<Place>>,
    /// The first file in which each shape of each untagged column was seen.
    shapes: Vec<(String, Shape, String)>,
}

impl Queue {
    pub fn new(
        works: &[Arc<Work>],
        supply: Option<Arc<Supply>>,
        sizes: Sizes,
        partitions: usize,
        context: &TaskContext,
    ) -> Self {
        let (limit, decoding) =
            (pool_size(&context.runtime_env()), sizes.decoding.saturating_mul(partitions));
        let read_ahead = sizes.remote.min(READ_AHEAD.min(limit / 4) as u64);
        // Operators that can spill give way to what a scan cannot do without.
        let memory = MemoryConsumer::new("TensorScanExec").register(context.memory_pool());
        memory.grow(decoding.saturating_add(read_ahead as usize).min(limit / 3));
        let progress = context.session_config().get_extension::<Progress>();
        progress
            .iter()
            .for_each(|progress| progress.begin_scan(works.iter().map(|work| work.stored_bytes).sum()));
        let state = Mutex::new(State { waiting: works.iter().cloned().collect(), ..State::default() });
        Self { state, supply, held: Arc::default(), read_ahead, progress, _memory: memory }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether this is the partition's first execution.
    pub fn join(&self, partition: usize) -> bool {
        self.state().places.insert(partition, None).is_none()
    }

    /// Claims a batch: of the partition's `own` row group, else of the next, else of the one with the most left.
    pub async fn claim(&self, own: Option<Arc<Cursor>>) -> Result<Option<Arc<Cursor>>> {
        let claimed = self.claim_at_hand(own);
        let (None, Some(supply)) = (&claimed, &self.supply) else { return Ok(claimed) };
        let mut shares = supply.shares.lock().await;
        loop {
            if let Some(cursor) = self.claim_at_hand(None) {
                return Ok(Some(cursor));
            }
            let Some(works) = shares.recv().await else {
                return supply.ending.clone().await.map(|()| None).map_err(DataFusionError::Shared);
            };
            self.state().waiting.extend(works);
        }
    }

    fn claim_at_hand(&self, own: Option<Arc<Cursor>>) -> Option<Arc<Cursor>> {
        let state = &mut *self.state();
        let cursor = own.filter(|own| own.claim()).or_else(|| {
            state.open.retain(|cursor| cursor.unclaimed() > 0);
            let next = state.ready.pop_front().or_else(|| self.next_cursor(state));
            state.open.extend(next.clone());
            next.or_else(|| state.open.iter().max_by_key(|cursor| cursor.unclaimed()).cloned())
                .filter(|cursor| cursor.claim())
        });
        self.fetch_ahead(state);
        cursor
    }

    fn next_cursor(&self, state: &mut State) -> Option<Arc<Cursor>> {
        // Reading further ahead than one share would keep row groups from faster workers.
        if state.waiting.is_empty() && state.ready.is_empty() {
            let ready =
                self.supply.as_ref().and_then(|supply| supply.shares.try_lock().ok()?.try_recv().ok());
            state.waiting.extend(ready.into_iter().flatten());
        }
        state.waiting.pop_front().map(|work| Arc::new(Cursor::new(&work, &self.held)))
    }

    fn fetch_ahead(&self, state: &mut State) {
        let read_ahead =
            |cursor: &Arc<Cursor>| cursor.remote.as_ref().is_some_and(|remote| remote.read_ahead());
        while self.held.load(Relaxed) < self.read_ahead {
            if state.open.iter().filter(|cursor| read_ahead(cursor)).count() > 0
                || state.ready.iter().any(read_ahead)
            {
                continue;
            }
            let room = state.ready.len() < ROW_GROUPS_AHEAD;
            let Some(next) = room.then(|| self.next_cursor(state)).flatten() else { return };
            state.ready.push_back(next);
        }
    }

    /// Notes a batch that a partition is about to yield.
    pub fn record(&self, partition: usize, batch: &RecordBatch, place: Place) {
        self.progress.iter().for_each(|progress| progress.advance(place.stored_bytes()));
        let columns = batch
            .schema_ref()
            .fields()
            .iter()
            .zip(batch.columns())
            .filter(|_| place.rows.start == 0 && batch.num_rows() > 0);
        let untagged = columns.filter(|(field, _)| {
            Layout::could_hold(field.data_type())
                && Tag::of(field).is_ok_and(|tag| tag.stored_shape.is_none())
        });
        let shapes = untagged.filter_map(|(field, column)| {
            let run =
                Layout::new(field, Hints::default()).ok()?.read(&column.slice(0, 1)).ok()?.runs.pop()?;
            Some((field.name().clone(), run.axes.shape().clone(), place.file().to_owned()))
        });
        let (shapes, state) = (shapes.collect_vec(), &mut *self.state());
        for seen in shapes {
            if state.shapes.len() < 100
                && !state.shapes.iter().any(|known| (&known.0, &known.1) == (&seen.0, &seen.1))
            {
                state.shapes.push(seen);
            }
        }
        state.places.insert(partition, Some(place));
    }

    pub fn place(&self, partition: usize) -> Option<Place> {
        self.state().places.get(&partition)?.clone()
    }

    /// Which file has which shape, for the columns that were seen to have several.
    pub fn differing_shapes(&self) -> Vec<String> {
        let shapes = &self.state().shapes;
        let differing =
            shapes.iter().filter(|(column, ..)| shapes.iter().filter(|other| other.0 == *column).count() > 1);
        differing.take(4).map(|(_, shape, file)| format!("{file} has {shape}")).collect()
    }
}
