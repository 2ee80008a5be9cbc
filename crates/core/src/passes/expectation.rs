//! The expectation step: the statistics that the samples would have if their gaps and their weights were known.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Pass;
use crate::kernel::{self, Offset, Sums, Traversal};
use crate::model::{Completed, Crossed, Spread};
use crate::samples::with_values;
use crate::solvers::em::Distances;
use crate::solvers::flip_flop::Subspace;
use crate::{Axes, Job, Kind, Matrix, Model, Result, Samples, Shape, linalg, wire};

/// So many values are completed at a time. They stay in the second cache, and samples share the work on their gaps.
const BLOCK: usize = 1 << 16;

/// The model at which expectations are wanted.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ExpectationRequest {
    #[serde(with = "wire::model")]
    pub model: Arc<Model>,
    /// Where the samples lie, if the model is of their coordinates there.
    pub subspace: Option<Subspace>,
    /// Whether any sample has a gap.
    pub gaps: bool,
    /// Whether to sum up the distances of the samples, the squares of their cells, and whether to keep the samples.
    pub distances: bool,
    pub variances: bool,
    pub keep: bool,
    /// Whether a product model's Grams and distances may be worked out in `f32`.
    pub is_rough: bool,
    /// The entries of a Sylvester model's factors that its next step may move.
    pub working: Vec<Vec<(usize, usize)>>,
}

/// Sums over samples that are centred on the model's mean, completed, and multiplied by the roots of their weights.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct ExpectationState {
    pub n: u64,
    /// Of the weights, and the largest.
    pub weight: f64,
    pub heaviest: f64,
    /// Of the weighted cells.
    #[serde(with = "wire::floats")]
    pub cells: Vec<f64>,
    /// Of the mode Grams, which for a product model are whitened, and for a Sylvester model of its [`Crossed`] matrices.
    #[serde(with = "wire::matrices")]
    pub grams: Vec<Matrix>,
    /// The same for the conditional covariances, or nothing if no sample has a gap.
    #[serde(with = "wire::matrices")]
    pub spreads: Vec<Matrix>,
    /// Of the squared cells, and then of their conditional variances.
    #[serde(with = "wire::floats")]
    pub squares: Vec<f64>,
    pub distances: Distances,
}

#[derive(Debug, Clone)]
pub(crate) struct ExpectationPass {
    request: ExpectationRequest,
    traversal: Arc<Traversal>,
    rough: Option<Arc<Traversal<f32>>>,
    sums: Sums,
    crossed: Option<Crossed>,
    spread: Spread,
    state: ExpectationState,
    kept: Vec<Samples>,
}

impl ExpectationPass {
    fn push_block(&mut self, samples: &Samples) -> Result<()> {
        let (ExpectationRequest { model, gaps, distances, keep, variances, .. }, state) =
            (&self.request, &mut self.state);
        let (shape, p, mean) = (model.shape(), model.shape().cells(), Offset::of(model.mean()));
        let is_complete = !gaps || samples.is_finite();
        // A product model's kernels find the distances on their way to the Grams, and weigh by them.
        let at_once = is_complete && model.kind() == Kind::Product;
        let completed = (!at_once || *keep || *variances)
            .then(|| model.complete(samples, Some(&mut self.spread)))
            .transpose()?;
        let stream = |samples: &Samples, offset, sums: &mut Sums| match &self.rough {
            Some(rough) => rough.stream(std::slice::from_ref(samples), offset, sums),
            None => self.traversal.stream(std::slice::from_ref(samples), offset, sums),
        };
        let squared = match &completed {
            _ if at_once => {
                (self.sums.norms, self.sums.tails) = (distances.then(Vec::new), model.tails());
                stream(samples, mean, &mut self.sums);
                self.sums.tails = None;
                self.sums.norms.take().unwrap_or_default()
            }
            _ if !distances => Vec::new(),
            Some(Completed { values, .. }) if !is_complete => {
                model.quadratic(&Samples::new(shape.clone(), values.clone())?, Offset::Level(0.0))?
            }
            _ => model.quadratic(samples, mean)?,
        };
        let cells = |row: usize| completed.as_ref().map_or(p, |completed| completed.observed[row]);
        squared.iter().enumerate().for_each(|(row, &squared)| state.distances.add(cells(row), squared));
        let weight =
            |row: usize| model.tails().map_or(1.0, |nu| kernel::t_weight(nu, cells(row), squared[row]));
        let weights = (0..samples.len()).map(weight).collect::<Vec<_>>();
        state.weight += weights.iter().sum::<f64>();
        state.heaviest = weights.iter().copied().fold(state.heaviest, f64::max);
        let Some(Completed { mut values, .. }) = completed else {
            with_values!(samples, |values| kernel::add_weighted(
                values,
                model.mean(),
                &weights,
                &mut state.cells
            ));
            return Ok(());
        };
        kernel::add_weighted(&values, &[0.0], &weights, &mut state.cells);
        kernel::vectorised!(for (sample, root) in
            values.chunks_exact_mut(p).zip(weights.iter().map(|weight| weight.sqrt()))
        {
            sample.iter_mut().for_each(|x| *x *= root);
            state.squares.iter_mut().zip(&*sample).for_each(|(sum, x)| *sum += x * x);
        });
        self.crossed.iter_mut().for_each(|crossed| crossed.add(&values));
        let weighted = Samples::new(shape.clone(), values)?;
        if !at_once {
            stream(&weighted, Offset::Level(0.0), &mut self.sums);
        }
        // Folds go by the hashes of the samples as they were read, which no rounding of the model changes.
        self.kept.extend(keep.then(|| weighted.with_origins(Some(samples.origins().into_owned()))));
        Ok(())
    }
}

impl Pass for ExpectationPass {
    const TAKES_GAPS: bool = true;
    type Request = ExpectationRequest;
    type State = ExpectationState;

    fn open(_: &Axes, request: &ExpectationRequest, _: &Job) -> Result<Self> {
        let (model, shape) = (&request.model, request.model.shape());
        let traversal = match model.kind() {
            Kind::Product => Arc::clone(model.roots()?.traversal()),
            Kind::Sum | Kind::Sylvester => Arc::new(Traversal::plain(shape)),
        };
        let roots = request.is_rough.then(|| model.roots()).transpose()?;
        let rough = roots.map(|whitener| Arc::new(Traversal::of(shape, whitener.roots().iter().map(Some))));
        let state = ExpectationState {
            cells: vec![0.0; shape.cells()],
            squares: vec![0.0; if request.variances { 2 * shape.cells() } else { 0 }],
            ..ExpectationState::default()
        };
        let (sums, mut spread) =
            (Sums::of_modes(shape, |_| true, false), Spread::new(model, request.variances)?);
        let crossed =
            (model.kind() == Kind::Sylvester).then(|| Crossed::new(model, &request.working)).transpose()?;
        spread.crossed = crossed.as_ref().filter(|_| request.gaps).cloned();
        Ok(Self {
            request: request.clone(),
            traversal,
            rough,
            crossed,
            sums,
            spread,
            state,
            kept: Vec::new(),
        })
    }

    fn state_bytes(shape: &Shape, request: &ExpectationRequest) -> usize {
        shape
            .factor_entries()
            .saturating_add(if request.working.is_empty() {
                0
            } else {
                Crossed::entries(shape, &request.working)
            })
            .saturating_mul(2)
            .saturating_add(3 * shape.cells())
            .saturating_mul(size_of::<f64>())
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        self.state.n += samples.len() as u64;
        let rows = BLOCK
            .div_ceil(samples.shape().cells())
            .next_multiple_of(kernel::block_samples_in::<f32>(samples.shape()));
        let rows = if self.crossed.is_some() { Crossed::block_samples(samples.shape()) } else { rows };
        samples.chunks(rows).try_for_each(|block| match &self.request.subspace {
            Some(subspace) => self.push_block(&subspace.project(&block, &subspace.centre)?),
            None => self.push_block(&block),
        })
    }

    fn state(self) -> Result<(ExpectationState, Vec<Samples>)> {
        let (model, mut state) = (&self.request.model, self.state);
        let whole = |grams: Vec<Matrix>, crossed: Option<Crossed>| {
            grams.into_iter().chain(crossed.into_iter().flat_map(Crossed::finish)).collect()
        };
        if self.spread.has_gaps() {
            linalg::add_all(whole(self.spread.grams(model)?, self.spread.crossed), &mut state.spreads);
        }
        linalg::add_all(whole(self.sums.grams(model.shape(), 1.0), self.crossed), &mut state.grams);
        state
            .squares
            .iter_mut()
            .skip(model.shape().cells())
            .zip(self.spread.variances)
            .for_each(|(sum, own)| *sum += own);
        Ok((state, self.kept))
    }

    fn merge(&mut self, part: ExpectationState, kept: Vec<Samples>) -> Result<()> {
        let state = &mut self.state;
        (state.n, state.weight, state.heaviest) =
            (state.n + part.n, state.weight + part.weight, state.heaviest.max(part.heaviest));
        kernel::axpy(1.0, &part.cells, &mut state.cells);
        kernel::axpy(1.0, &part.squares, &mut state.squares);
        linalg::add_all(part.grams, &mut state.grams);
        linalg::add_all(part.spreads, &mut state.spreads);
        state.distances.merge(part.distances);
        self.kept.extend(kept);
        Ok(())
    }

    fn bytes(&self) -> usize {
        2 * Self::state_bytes(self.request.model.shape(), &self.request)
    }
}
