//! Any pass, as its driver sees it.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{AnyPass, AnyRequest, AnyState, Listed, View};
use crate::kernel::Extremes;
use crate::units::{Census, Origin};
use crate::{Axes, Grams, Job, Result, Samples, Transform, Width, bail, ensure, wire};

/// A pass that an estimator asks for. It holds all that is needed to run the pass anywhere.
#[derive(Debug, Clone)]
pub struct Request {
    axes: Axes,
    pass: Arc<AnyRequest>,
    /// What is done to the samples first.
    pub(super) view: Option<Arc<View>>,
    pub(super) transform: Option<Arc<Transform>>,
}

impl Request {
    pub(crate) fn new<P: Listed>(axes: &Axes, request: P::Request) -> Self {
        Self { axes: axes.clone(), pass: Arc::new(P::request(request)), view: None, transform: None }
    }

    /// An empty accumulator for the pass, or for a part of it.
    pub fn accumulator(&self, job: &Job) -> Accumulator {
        let (request, job) = (self.clone(), job.clone());
        Accumulator {
            request,
            job,
            extremes: Extremes::default(),
            census: Census::default(),
            waiting: Vec::new(),
            waiting_bytes: 0,
            pass: None,
        }
    }

    /// About the bytes of an accumulator's state.
    pub fn state_bytes(&self) -> usize {
        self.pass.state_bytes(self.axes.shape())
    }

    /// The request as bytes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        wire::encode(&(&self.axes, &*self.pass, self.view.as_deref(), self.transform.as_deref()))
    }

    /// Reads what [`Self::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let (axes, pass, view, transform): (_, _, Option<View>, Option<Transform>) = wire::decode(bytes)?;
        Ok(Self { axes, pass: Arc::new(pass), view: view.map(Arc::new), transform: transform.map(Arc::new) })
    }
}

/// Accumulates a pass over some of the samples.
///
/// Samples wait until they take more room than the pass's sums would. So a group with a few rows in each batch
/// costs no d × d state, and the kernels get blocks worth their while.
#[derive(Debug, Clone)]
pub struct Accumulator {
    request: Request,
    job: Job,
    extremes: Extremes,
    pub(crate) census: Census,
    waiting: Vec<Samples>,
    waiting_bytes: usize,
    pass: Option<AnyPass>,
}

/// The contents of an [`Accumulator`], on their way to another. They never outlive a query.
#[derive(Debug, Clone)]
pub struct State {
    /// All but the large batches of samples.
    pub summary: Bytes,
    /// The values of those batches, which are shared and not copied.
    pub shared: Vec<Bytes>,
}

#[derive(Serialize, Deserialize)]
struct Summary {
    extremes: Extremes,
    census: Census,
    pass: Option<AnyState>,
    /// The first `waiting` are not in the pass yet, and the others go with it.
    batches: Vec<Batch>,
    waiting: usize,
}

#[derive(Serialize, Deserialize)]
struct Batch {
    width: Width,
    rounding: f64,
    origins: Option<Vec<Origin>>,
    /// Whether its values are the next of the shared ones, and not those here.
    shared: bool,
    #[serde(with = "wire::bytes")]
    values: Bytes,
}

/// Batches from this size on are shared. A smaller one is copied, as it could keep a large buffer alive.
const SHARED_BYTES: usize = 64 << 10;

impl State {
    /// The axes of the samples.
    pub fn axes(&self) -> Result<Axes> {
        wire::decode(&self.summary)
    }
}

impl Accumulator {
    /// The shape, names and labels of the samples.
    pub fn axes(&self) -> &Axes {
        &self.request.axes
    }

    /// The bytes that it holds and that its job has not granted.
    pub fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.waiting_bytes
            + self.census.bytes()
            + self.waiting.capacity() * size_of::<Samples>()
            + self.pass.as_ref().map_or(0, AnyPass::bytes)
    }

    /// Whether it is known already that an estimator will ask for more passes after this one.
    pub fn needs_more_passes(&self) -> bool {
        self.pass.as_ref().is_some_and(AnyPass::needs_more_passes)
    }

    /// Adds samples. They may have a NaN only if the estimator was given `missing: 'em'`.
    pub fn push(&mut self, samples: &Samples) -> Result<()> {
        let seen = self.request.view.as_ref().map(|view| view.apply(samples));
        let samples = seen.as_ref().unwrap_or(samples);
        self.axes().shape().expect(samples.shape())?;
        if samples.is_empty() {
            return Ok(());
        }
        samples.stated_origins().map_or(Ok(()), |origins| self.census.note(origins))?;
        let transformed =
            self.request.transform.as_ref().map(|transform| samples.transformed(transform)).transpose()?;
        let samples = transformed.as_ref().unwrap_or(samples);
        let extremes = samples.extremes().or_else(|| {
            // The mean of the other values is at neither end of their range.
            let seen = samples.to_f64().into_iter().filter(|x| !x.is_nan()).collect::<Vec<_>>();
            let within = Some(&seen).filter(|seen| !seen.is_empty()).map(|seen| crate::mean::level(seen));
            let extremes =
                within.map_or(Some(Extremes::default()), |fill| samples.filled(&[fill]).ok()?.extremes());
            extremes.filter(|_| self.request.pass.takes_gaps())
        });
        let Some(extremes) = extremes else { bail!(Input, "the samples have a NaN or an infinity") };
        self.extremes.merge(extremes);
        self.add(samples)
    }

    fn add(&mut self, samples: &Samples) -> Result<()> {
        let bytes = samples.bytes().len();
        if self.pass.is_some() || self.waiting_bytes + bytes >= self.request.state_bytes() {
            return self.open()?.push(samples);
        }
        self.waiting_bytes += bytes;
        self.waiting.push(Samples::join(std::slice::from_ref(samples)));
        Ok(())
    }

    /// The pass, with all waiting samples in it.
    fn open(&mut self) -> Result<&mut AnyPass> {
        let pass = match self.pass.take() {
            Some(pass) => pass,
            None => self.request.pass.open(self.axes(), &self.job)?,
        };
        let waiting = self.take_waiting();
        let pass = self.pass.insert(pass);
        waiting.iter().try_for_each(|samples| pass.push(samples))?;
        Ok(pass)
    }

    fn take_waiting(&mut self) -> Vec<Samples> {
        self.waiting_bytes = 0;
        let waiting = std::mem::take(&mut self.waiting);
        let alike = waiting.chunk_by(|a, b| (a.width(), a.rounding()) == (b.width(), b.rounding()));
        alike
            .map(|batches| if let [only] = batches { only.clone() } else { Samples::join(batches) })
            .collect()
    }

    /// Adds stored statistics to a pass for mode Grams.
    pub fn push_statistics(&mut self, grams: Grams) -> Result<()> {
        let AnyPass::Grams(pass) = self.open()? else { bail!(Input, "this estimator needs the samples") };
        pass.merge(grams)
    }

    /// What another accumulator of the same request needs to [`merge`](Self::merge) this one.
    pub fn state(mut self) -> Result<State> {
        let mut samples = self.take_waiting();
        let (waiting, (pass, kept)) = (samples.len(), self.pass.map(AnyPass::state).transpose()?.unzip());
        samples.extend(kept.into_iter().flatten());
        let is_shared = |samples: &Samples| samples.bytes().len() >= SHARED_BYTES;
        let batch = |samples: &Samples| Batch {
            width: samples.width(),
            rounding: samples.rounding(),
            origins: samples.stated_origins().map(|origins| origins.each.clone()),
            shared: is_shared(samples),
            values: if is_shared(samples) { Bytes::new() } else { samples.bytes().clone() },
        };
        let summary = Summary {
            extremes: self.extremes,
            census: self.census,
            pass,
            batches: samples.iter().map(batch).collect(),
            waiting,
        };
        Ok(State {
            summary: wire::encode(&(&self.request.axes, summary))?.into(),
            shared: samples.into_iter().filter(is_shared).map(|samples| samples.bytes().clone()).collect(),
        })
    }

    /// Adds the state of another accumulator.
    pub fn merge(&mut self, state: State) -> Result<()> {
        let (axes, summary): (Axes, Summary) = wire::decode(&state.summary)?;
        // Only stored statistics can come with their indices in another order, and their pass aligns them.
        let aligned = axes.alignment(self.axes())?.is_none();
        ensure!(
            aligned || summary.batches.is_empty(),
            Input,
            "the parts have their indices in different orders"
        );
        let mut shared = state.shared.into_iter();
        let samples = |batch: Batch| {
            let values = if batch.shared { shared.next().unwrap_or_default() } else { batch.values };
            Ok(Samples::from_bytes(axes.shape().clone(), batch.width, values)?
                .with_rounding(batch.rounding)
                .with_origins(batch.origins))
        };
        let mut waiting = summary.batches.into_iter().map(samples).collect::<Result<Vec<_>>>()?;
        let kept = waiting.split_off(summary.waiting.min(waiting.len()));
        self.extremes.merge(summary.extremes);
        self.census.merge(summary.census)?;
        summary.pass.map_or(Ok(()), |pass| self.open()?.merge(pass, kept))?;
        waiting.iter().try_for_each(|samples| self.add(samples))
    }

    /// The pass itself, for the estimator that asked for it, and the ends of the range of its values.
    pub(crate) fn finish<P: Listed>(mut self) -> Result<(P, Extremes)> {
        self.open()?;
        let Some(pass) = self.pass else { bail!(Input, "a pass was lost") };
        Ok((P::from_any(pass)?, self.extremes))
    }
}
