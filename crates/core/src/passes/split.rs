//! Another pass, run apart for each fold of the units and each group.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::{AnyPass, AnyRequest, AnyState, Listed, Pass};
use crate::units::{Dealing, Origin};
use crate::{Axes, Job, Result, Samples, Shape, ensure};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SplitRequest {
    dealing: Dealing,
    /// The hash of each group, and a pass for it that keeps no samples.
    sides: Vec<(u64, AnyRequest)>,
}

impl SplitRequest {
    pub fn new<P: Listed>(dealing: Dealing, sides: impl IntoIterator<Item = (u64, P::Request)>) -> Self {
        Self {
            dealing,
            sides: sides.into_iter().map(|(side, request)| (side, P::request(request))).collect(),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Split {
    request: SplitRequest,
    axes: Axes,
    job: Job,
    /// The folds of the first group, and then those of the second. A part is opened by its first sample.
    parts: Vec<Option<AnyPass>>,
}

impl Split {
    fn part(&mut self, at: usize) -> Result<&mut AnyPass> {
        let (part, request) = (&mut self.parts[at], &self.request.sides[at / self.request.dealing.folds].1);
        let pass = part.take().map_or_else(|| request.open(&self.axes, &self.job), Ok)?;
        Ok(part.insert(pass))
    }

    /// For each group, the state of each fold that has samples.
    pub fn states<P: Listed>(self) -> Result<Vec<Vec<Option<P::State>>>> {
        let state = |part: Option<AnyPass>| part.map(|part| Ok(P::from_any(part)?.state()?.0)).transpose();
        let sides = self.parts.into_iter().chunks(self.request.dealing.folds);
        sides.into_iter().map(|folds| folds.map(state).collect()).collect()
    }
}

impl Pass for Split {
    const TAKES_GAPS: bool = true;
    type Request = SplitRequest;
    type State = Vec<Option<AnyState>>;

    fn open(axes: &Axes, request: &SplitRequest, job: &Job) -> Result<Self> {
        let parts = vec![None; request.sides.len() * request.dealing.folds];
        Ok(Self { request: request.clone(), axes: axes.clone(), job: job.clone(), parts })
    }

    fn state_bytes(shape: &Shape, request: &SplitRequest) -> usize {
        request
            .sides
            .iter()
            .map(|(_, pass)| pass.state_bytes(shape).saturating_mul(request.dealing.folds))
            .sum()
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        let SplitRequest { dealing, sides } = &self.request;
        let part = |origin: &Origin| {
            sides.iter().position(|(side, _)| *side == origin.side).unwrap_or(0) * dealing.folds
                + dealing.fold(origin.unit)
        };
        let mut rows = vec![Vec::new(); self.parts.len()];
        samples.origins().iter().enumerate().for_each(|(row, origin)| rows[part(origin)].push(row));
        let mut used = rows.iter().enumerate().filter(|(_, rows)| !rows.is_empty());
        used.try_for_each(|(at, rows)| self.part(at)?.push(&samples.take(rows)))
    }

    fn state(self) -> Result<(Self::State, Vec<Samples>)> {
        let state = |part: Option<AnyPass>| part.map(|part| Ok(part.state()?.0)).transpose();
        Ok((self.parts.into_iter().map(state).collect::<Result<_>>()?, Vec::new()))
    }

    fn merge(&mut self, states: Self::State, _: Vec<Samples>) -> Result<()> {
        ensure!(states.len() == self.parts.len(), Input, "a partial result has other folds");
        let mut used = states.into_iter().enumerate().filter_map(|(at, state)| Some((at, state?)));
        used.try_for_each(|(at, state)| self.part(at)?.merge(state, Vec::new()))
    }

    fn bytes(&self) -> usize {
        self.parts.iter().flatten().map(AnyPass::bytes).sum()
    }
}
