//! What one scan of the samples can accumulate.
//!
//! A pass takes samples in any order and in any number of parts, whose states merge. Whoever drives it sees only a
//! [`Request`], an [`Accumulator`] and a [`State`], so a new pass is one file and one line of the list below.

mod accumulator;
mod digest;
mod expectation;
mod fill;
mod gaps;
mod grams;
mod influence;
mod likelihood;
mod moments;
mod ranks;
mod reservoir;
mod samples;
mod scans;
mod sketch;
mod split;
mod survey;
mod traces;

use std::fmt::Debug;

pub use accumulator::{Accumulator, Request, State};
pub(crate) use digest::Digest;
pub(crate) use expectation::{ExpectationPass, ExpectationRequest, ExpectationState};
pub use gaps::Gaps;
pub(crate) use gaps::{leave_out, name_cells};
pub use grams::GramAccumulator;
pub(crate) use grams::GramsRequest;
pub(crate) use influence::{Influence, InfluencePass, InfluenceRequest};
pub(crate) use likelihood::{Likelihood, LikelihoodPass, LikelihoodRequest};
pub(crate) use moments::Moments;
pub(crate) use ranks::{RankCounts, ValueSample};
pub(crate) use reservoir::Reservoir;
pub(crate) use samples::SampleAccumulator;
pub(crate) use scans::{Scans, View, at_once};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub(crate) use sketch::Sketch;
pub(crate) use split::{Split, SplitRequest};
pub(crate) use survey::{Cells, Survey};
pub(crate) use traces::{TraceAccumulator, TracesRequest};

use crate::{Axes, Job, Result, Samples, Shape, bail};

/// One way to sum up samples.
pub(crate) trait Pass: Debug + Clone + Sized + Send {
    /// Whether its samples may have a NaN.
    const TAKES_GAPS: bool = false;

    /// What an estimator says when it asks for this pass.
    type Request: Serialize + DeserializeOwned + Sync;
    /// What one part sends to another, apart from any samples.
    type State: Serialize + DeserializeOwned + Send;

    fn open(axes: &Axes, request: &Self::Request, job: &Job) -> Result<Self>;

    /// About the bytes of a state. Samples that take fewer are sent as they are.
    fn state_bytes(shape: &Shape, request: &Self::Request) -> usize;

    /// Adds samples of the right shape.
    fn push(&mut self, samples: &Samples) -> Result<()>;

    /// The state, and the samples that go with it.
    fn state(self) -> Result<(Self::State, Vec<Samples>)>;

    fn merge(&mut self, state: Self::State, samples: Vec<Samples>) -> Result<()>;

    /// The bytes that it holds and that its job has not granted.
    fn bytes(&self) -> usize;

    /// Whether it is known already that this pass, as a first one, will not be enough.
    fn needs_more_passes(&self) -> bool {
        false
    }
}

/// A pass of the list, which can be told from the others.
pub(crate) trait Listed: Pass {
    fn request(request: Self::Request) -> AnyRequest;

    fn from_any(pass: AnyPass) -> Result<Self>;
}

macro_rules! passes {
    ($($name:ident: $pass:ty,)+) => {
        #[derive(Debug, Clone, Serialize, Deserialize)]
        pub(crate) enum AnyRequest { $($name(<$pass as Pass>::Request),)+ }

        #[derive(Debug, Clone)]
        pub(crate) enum AnyPass { $($name(Box<$pass>),)+ }

        #[derive(Serialize, Deserialize)]
        pub(crate) enum AnyState { $($name(Box<<$pass as Pass>::State>),)+ }

        impl AnyRequest {
            fn open(&self, axes: &Axes, job: &Job) -> Result<AnyPass> {
                match self { $(Self::$name(request) => Ok(AnyPass::$name(<$pass>::open(axes, request, job)?.into())),)+ }
            }

            fn takes_gaps(&self) -> bool {
                match self { $(Self::$name(_) => <$pass>::TAKES_GAPS,)+ }
            }

            fn state_bytes(&self, shape: &Shape) -> usize {
                match self { $(Self::$name(request) => <$pass>::state_bytes(shape, request),)+ }
            }
        }

        impl AnyPass {
            fn push(&mut self, samples: &Samples) -> Result<()> {
                match self { $(Self::$name(pass) => Pass::push(&mut **pass, samples),)+ }
            }

            fn state(self) -> Result<(AnyState, Vec<Samples>)> {
                match self {
                    $(Self::$name(pass) => Pass::state(*pass).map(|(state, kept)| (AnyState::$name(state.into()), kept)),)+
                }
            }

            fn merge(&mut self, state: AnyState, samples: Vec<Samples>) -> Result<()> {
                match (self, state) {
                    $((Self::$name(pass), AnyState::$name(state)) => Pass::merge(&mut **pass, *state, samples),)+
                    _ => bail!(Input, "a partial result is of another pass"),
                }
            }

            fn bytes(&self) -> usize {
                match self { $(Self::$name(pass) => size_of::<$pass>() + Pass::bytes(&**pass),)+ }
            }

            fn needs_more_passes(&self) -> bool {
                match self { $(Self::$name(pass) => pass.needs_more_passes(),)+ }
            }
        }

        $(impl Listed for $pass {
            fn request(request: Self::Request) -> AnyRequest {
                AnyRequest::$name(request)
            }

            fn from_any(pass: AnyPass) -> Result<Self> {
                let AnyPass::$name(pass) = pass else { bail!(Input, "an estimator was given another pass than it asked for") };
                Ok(*pass)
            }
        })+
    };
}

passes! {
    Grams: GramAccumulator,
    Samples: SampleAccumulator,
    Traces: TraceAccumulator,
    Survey: Survey,
    Values: ValueSample,
    Ranks: RankCounts,
    Expectation: ExpectationPass,
    Sketch: Sketch,
    Influence: InfluencePass,
    Likelihood: LikelihoodPass,
    Split: Split,
}
