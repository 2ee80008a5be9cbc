//! Handing out row groups as workers ask for them.
//!
//! The engine's feed sends whatever its provider yields, and has no way back. So a scan rings a bell when it wants
//! more, and a second task on the same worker streams the rings to the provider.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use datafusion::arrow::array::{ArrayRef, NullArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{ExecutionPlanProperties, displayable};
use datafusion_distributed::{WorkUnitFeed, WorkUnitFeedProvider};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kronfusion::execution::{Behaviour, Share, TensorScanExec, Wrapper};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use uuid::Uuid;

use crate::Plan;
use crate::codec::malformed;
use crate::driver::Attempt;

/// A hand is a task's part of what is left, divided by this. A task holds two, so one at a tenth of the others'
/// speed is still done with its first before they are done with the rest.
const HANDS: u64 = 16;
/// Fewer stored bytes are not worth a round trip.
const SMALLEST_HAND: u64 = 1 << 20;

/// Some row groups for one task.
#[derive(prost::Message)]
pub struct Hand {
    #[prost(bytes, tag = 1)]
    share: Vec<u8>,
    /// What to ring for more. The last hand has none, so a feed that was cut short does not look whole.
    #[prost(bytes, optional, tag = 2)]
    bell: Option<Vec<u8>>,
}

/// The row groups of one scan, on the driver.
#[derive(Debug)]
struct Deck {
    scan: TensorScanExec,
    /// The stored bytes before each row group, and after the last.
    offsets: Vec<u64>,
    next: usize,
    /// The bytes that each task has been dealt.
    taken: Vec<u64>,
}

impl Deck {
    /// The next share of a task, its stored bytes, and whether the task may ask again.
    fn deal(&mut self, task: usize) -> (Share, u64, bool) {
        let (start, end, tasks) = (self.next, self.offsets.len() - 1, self.taken.len() as u64);
        let (dealt, all) = (self.offsets[start], self.offsets[end]);
        let goal = ((all - dealt) / (HANDS * tasks)).max(SMALLEST_HAND.min(all / tasks));
        let cut =
            (self.offsets.partition_point(|&offset| offset <= dealt + goal) - 1).max(start + 1).min(end);
        let (bytes, own) = (self.offsets[cut] - dealt, self.taken[task]);
        // At its pace so far, a slow task would still be at its two hands when the others had read the rest.
        let late = 2.0 * bytes as f64 * dealt as f64 > (all - dealt) as f64 * own as f64;
        if late && own > 0 && self.taken.iter().any(|&other| other > 3 * own) {
            return (self.scan.share(start..start), 0, false);
        }
        (self.next, self.taken[task]) = (cut, own + bytes);
        (self.scan.share(start..cut), bytes, cut < end)
    }
}

#[derive(Debug, Clone)]
pub struct Dealer {
    feed: Vec<u8>,
    partitions: usize,
    deck: Arc<Mutex<Deck>>,
}

impl WorkUnitFeedProvider for Dealer {
    type WorkUnit = Hand;

    /// The partitions of a task share one queue, so only the first is fed. The engine calls this for every task
    /// before it polls any feed, so each has a hand before another has two.
    fn feed(&self, partition: usize, context: Arc<TaskContext>) -> Result<BoxStream<'static, Result<Hand>>> {
        let attempt = context.session_config().get_extension::<Attempt>();
        let Some(attempt) = attempt.filter(|_| partition.is_multiple_of(self.partitions)) else {
            return Ok(stream::empty().boxed());
        };
        let (Self { feed, deck, .. }, task, bell) =
            (self.clone(), partition / self.partitions, Uuid::new_v4());
        let first = deck.lock().deal(task);
        let hands = async move {
            let seat = attempt.seat(&feed, task).await;
            let asks = if first.2 { seat.asks(bell, context) } else { stream::empty().boxed() };
            let hands = stream::iter([Ok(first)]).chain(asks.map_ok(move |_| deck.lock().deal(task)));
            hands.map(move |hand| {
                let (share, bytes, more) = hand?;
                seat.count_read(bytes);
                Ok(Hand {
                    share: postcard::to_allocvec(&share).map_err(malformed)?,
                    bell: more.then(|| bell.into()),
                })
            })
        };
        Ok(stream::once(hands).flatten().boxed())
    }
}

/// Our scan as a distributed leaf.
#[derive(Debug, Clone)]
pub struct Fed(pub WorkUnitFeed<Dealer>);

impl Fed {
    pub fn node(plan: &Plan, tasks: usize) -> Option<Plan> {
        let (scan, mut offsets) = (plan.downcast_ref::<TensorScanExec>()?.clone(), vec![0]);
        // A row group of which no column is read still has rows to count.
        scan.row_group_bytes().for_each(|bytes| offsets.push(offsets[offsets.len() - 1] + bytes.max(1)));
        let deck = Arc::new(Mutex::new(Deck { scan, offsets, next: 0, taken: vec![0; tasks] }));
        let partitions = plan.output_partitioning().partition_count();
        let mut feed = WorkUnitFeed::new(Dealer { feed: Vec::new(), partitions, deck });
        feed.inner_mut()?.feed = feed.to_proto().id;
        Some(Wrapper::around(Arc::clone(plan), Self(feed)))
    }

    pub fn scan(node: &Wrapper<Self>) -> Result<&TensorScanExec> {
        node.input.downcast_ref().ok_or(()).map_err(malformed)
    }

    /// On a worker, the shares of this scan. It asks for one only when it is polled.
    pub fn shares(&self, context: &Arc<TaskContext>) -> Result<BoxStream<'static, Result<Share>>> {
        let next = |(mut hands, more, ringing): (
            BoxStream<'static, Result<Hand>>,
            bool,
            Option<Arc<Semaphore>>,
        )| async move {
            if !more {
                return Ok(None);
            }
            ringing.iter().for_each(|bell| bell.add_permits(1));
            let hand = hands.try_next().await?.ok_or_else(|| exec_datafusion_err!("the driver has gone"))?;
            let ringing = hand.bell.map(Uuid::try_from).transpose().map_err(malformed)?.map(bell);
            Ok(Some((
                postcard::from_bytes(&hand.share).map_err(malformed)?,
                (hands, ringing.is_some(), ringing),
            )))
        };
        Ok(stream::try_unfold((self.0.feed(0, Arc::clone(context))?, true, None), next).boxed())
    }
}

impl Behaviour for Fed {
    const NAME: &str = "RowGroupFeedExec";
    const LEAF: bool = true;

    fn describe(&self) -> String {
        self.0
            .inner()
            .iter()
            .map(|dealer| displayable(&dealer.deck.lock().scan).one_line().to_string())
            .join("")
            .trim()
            .into()
    }

    fn fresh(&self) -> Self {
        self.clone()
    }
}

/// The bell that a scan and its second task share, whichever starts first.
fn bell(id: Uuid) -> Arc<Semaphore> {
    static BELLS: LazyLock<Mutex<HashMap<Uuid, Weak<Semaphore>>>> = LazyLock::new(Mutex::default);
    let mut bells = BELLS.lock();
    bells.retain(|_, bell| bell.strong_count() > 0);
    let bell = bells.get(&id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(Semaphore::new(0)));
    bells.insert(id, Arc::downgrade(&bell));
    bell
}

/// The second task. It gives a batch for each ring of this bell.
#[derive(Debug, Clone, Copy)]
pub struct Asks(pub Uuid);

impl Asks {
    pub fn node(bell: Uuid) -> Plan {
        let schema = Schema::new(vec![Field::new("ring", DataType::Null, true)]);
        Wrapper::around(Arc::new(EmptyExec::new(schema.into())), Self(bell))
    }
}

impl Behaviour for Asks {
    const NAME: &str = "RowGroupAsksExec";
    const LEAF: bool = true;

    fn fresh(&self) -> Self {
        *self
    }

    fn execute(&self, input: &Plan, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let ring = RecordBatch::try_new(input.schema(), vec![Arc::new(NullArray::new(1)) as ArrayRef])?;
        let rings = stream::unfold((bell(self.0), ring), |(bell, ring)| async move {
            bell.acquire().await.ok()?.forget();
            Some((Ok(ring.clone()), (bell, ring)))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(input.schema(), rings)))
    }
}
