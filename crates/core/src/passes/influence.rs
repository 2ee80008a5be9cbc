//! What some samples add to the equations of a product model: their partial traces, completed and weighted.

use std::sync::Arc;

use faer::MatRef;
use itertools::{Itertools, izip};
use serde::{Deserialize, Serialize};

use super::Pass;
use crate::kernel::{self, Offset, Sums, Traversal};
use crate::model::Spread;
use crate::{Axes, Job, Matrix, Model, Result, Samples, Shape, linalg, wire};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct InfluenceRequest {
    #[serde(with = "wire::model")]
    pub model: Arc<Model>,
    /// Whether to measure each sample by itself too.
    pub of_each: bool,
}

/// Sums over the samples, whose Grams are over the fibres of one.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Influence {
    pub n: u64,
    /// Of the whitened mode Grams, and of those of the conditional covariances if there are gaps.
    #[serde(with = "wire::matrices")]
    pub grams: Vec<Matrix>,
    #[serde(with = "wire::matrices")]
    pub spreads: Vec<Matrix>,
    /// Of ‖Z Zᵀ‖² for each unfolding Z of a whitened sample, and last of ‖Z‖⁴. Empty unless they were asked for.
    pub squares: Vec<f64>,
}

impl Influence {
    pub fn add(&mut self, other: &Self) {
        self.n += other.n;
        linalg::add_all(other.grams.clone(), &mut self.grams);
        linalg::add_all(other.spreads.clone(), &mut self.spreads);
        self.squares.resize(self.squares.len().max(other.squares.len()), 0.0);
        kernel::axpy(1.0, &other.squares, &mut self.squares);
    }

    /// The expected Gram of a mode.
    pub fn gram(&self, mode: usize) -> Matrix {
        self.spreads.get(mode).map_or_else(|| self.grams[mode].clone(), |spread| &self.grams[mode] + spread)
    }
}

#[derive(Debug, Clone)]
pub(crate) struct InfluencePass {
    request: InfluenceRequest,
    sums: Sums,
    spread: Option<Spread>,
    state: Influence,
}

/// ‖Z Zᵀ‖² for the unfolding of a sample along a mode, by way of Zᵀ Z if that is smaller.
fn squared_gram(sample: &[f64], shape: &Shape, mode: usize) -> f64 {
    let (d, stride, m) = (shape.sizes()[mode], shape.stride(mode), shape.fibres(mode));
    let runs = |i: usize| sample.chunks(stride).skip(i).step_by(d);
    let moved =
        if stride == 1 || stride == m { Vec::new() } else { (0..d).flat_map(runs).collect_vec().concat() };
    let unfolding = match stride {
        1 => MatRef::from_column_major_slice(sample, d, m),
        _ => MatRef::from_row_major_slice(if moved.is_empty() { sample } else { &moved }, d, m),
    };
    let wide = if d <= m { unfolding } else { unfolding.transpose() };
    linalg::symmetric_product(wide, wide.transpose()).squared_norm_l2()
}

impl Pass for InfluencePass {
    const TAKES_GAPS: bool = true;
    type Request = InfluenceRequest;
    type State = Influence;

    fn open(axes: &Axes, request: &InfluenceRequest, _: &Job) -> Result<Self> {
        let squares = vec![0.0; if request.of_each { axes.shape().order() + 1 } else { 0 }];
        let (sums, state) =
            (Sums::of_modes(axes.shape(), |_| true, false), Influence { squares, ..Influence::default() });
        Ok(Self { request: request.clone(), sums, spread: None, state })
    }

    fn state_bytes(shape: &Shape, _: &InfluenceRequest) -> usize {
        shape.factor_entries().saturating_mul(size_of::<f64>())
    }

    fn push(&mut self, samples: &Samples) -> Result<()> {
        let (InfluenceRequest { model, of_each }, shape) = (&self.request, samples.shape());
        self.state.n += samples.len() as u64;
        if !samples.is_finite() && self.spread.is_none() {
            self.spread = Some(Spread::new(model, false)?);
        }
        if !of_each && self.spread.is_none() && model.tails().is_none() {
            let traversal = model.roots()?.traversal();
            traversal.stream(std::slice::from_ref(samples), Offset::of(model.mean()), &mut self.sums);
            return Ok(());
        }
        for block in samples.chunks(kernel::block_samples(shape)) {
            let mut white = model.weighed(&block, self.spread.as_mut())?;
            for sample in white.chunks(shape.cells()).filter(|_| *of_each) {
                // The two unfoldings of a matrix have the same singular values.
                let of_modes = match shape.order() {
                    2 => vec![squared_gram(sample, shape, 0); 2],
                    order => (0..order).map(|mode| squared_gram(sample, shape, mode)).collect(),
                };
                let squares = of_modes.into_iter().chain([kernel::dot(sample, sample).powi(2)]);
                izip!(&mut self.state.squares, squares).for_each(|(sum, square)| *sum += square);
            }
            Traversal::plain(shape).run(&mut white, &mut self.sums);
        }
        Ok(())
    }

    fn state(self) -> Result<(Influence, Vec<Samples>)> {
        let model = &self.request.model;
        let spreads = self.spread.map(|spread| spread.grams(model)).transpose()?.unwrap_or_default();
        let mut whole =
            Influence { grams: self.sums.grams(model.shape(), 1.0), spreads, ..Influence::default() };
        whole.add(&self.state);
        Ok((whole, Vec::new()))
    }

    fn merge(&mut self, part: Influence, _: Vec<Samples>) -> Result<()> {
        self.state.add(&part);
        Ok(())
    }

    fn bytes(&self) -> usize {
        2 * Self::state_bytes(self.request.model.shape(), &self.request)
    }
}
