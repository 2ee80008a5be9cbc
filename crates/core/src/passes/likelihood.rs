//! How well a model predicts some samples.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::samples::with_values;
use crate::{Axes, Job, Model, Real, Result, Samples, Shape, wire};

/// The model that scores. It may be of the samples as flat vectors.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct LikelihoodRequest(#[serde(with = "wire::model")] pub Arc<Model>);

/// The log-likelihood of some samples, and how many cells they have.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Likelihood {
    pub log: f64,
    pub cells: f64,
}

#[derive(Debug, Clone)]
pub(crate) struct LikelihoodPass(Arc<Model>, Likelihood);

impl Pass for LikelihoodPass {
    const TAKES_GAPS: bool = true;
    type Request = LikelihoodRequest;
    type State = Likelihood;

    fn open(_: &Axes, request: &LikelihoodRequest, _: &Job) -> Result<Self> {
        Ok(Self(Arc::clone(&request.0), Likelihood::default()))
    }

    fn state_bytes(_: &Shape, _: &LikelihoodRequest) -> usize {
        size_of::<Likelihood>()
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        let scores = self.0.scores(&samples.clone().reshaped(self.0.shape().clone())?)?;
        let cells = with_values!(samples, |values| values.iter().filter(|x| x.finite()).count());
        self.merge(
            Likelihood { log: scores.iter().map(|score| score.log_likelihood).sum(), cells: cells as f64 },
            Vec::new(),
        )
    }

    fn state(self) -> Result<(Likelihood, Vec<Samples>)> {
        Ok((self.1, Vec::new()))
    }

    fn merge(&mut self, part: Likelihood, _: Vec<Samples>) -> Result<()> {
        self.1 = Likelihood { log: self.1.log + part.log, cells: self.1.cells + part.cells };
        Ok(())
    }

    fn bytes(&self) -> usize {
        0
    }
}
