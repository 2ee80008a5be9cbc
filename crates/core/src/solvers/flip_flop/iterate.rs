//! One product model on the way to the estimate, and what is known of its partial traces.

use itertools::Itertools;

use super::traces::Traces;
use crate::linalg::{self, Matrix};
use crate::{Job, Result, Width, model};

/// How one mode's factor follows from its partial trace, with the other factors held.
pub(crate) trait Update: Clone + Send + Sync {
    /// Whether a step is the exact maximum of the likelihood over its factor. The likelihood can then judge an
    /// extrapolation, and the step leaves the mean square of the whitened samples as it was.
    const IS_EXACT: bool;

    /// The partial trace that the update works on, given that of the samples.
    fn adjust(&self, _mode: usize, trace: &Matrix, _roots: &[Matrix]) -> Matrix {
        trace.clone()
    }

    /// How far one mode is from its optimality conditions. The `trace` has a mean diagonal of 1.
    fn residual(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<f64>;

    /// Replaces one mode's root, and returns its residual after. No mode's residual is known to be above `largest`.
    fn apply(
        &mut self,
        mode: usize,
        trace: &Matrix,
        root: &mut Matrix,
        largest: f64,
        job: &Job,
    ) -> Result<f64>;

    /// The factors Θ_k, with any exact zeros.
    fn factors(&self, roots: &[Matrix]) -> Vec<Matrix>;
}

/// The model (Θ_1 ⊗ … ⊗ Θ_L) / `scale`, for Θ_k = A_kᵀ A_k with lower-triangular roots A_k.
#[derive(Debug, Clone)]
pub(crate) struct Iterate<U> {
    pub update: U,
    pub roots: Vec<Matrix>,
    /// The mean square of the whitened samples.
    pub scale: f64,
    /// The partial traces G_k over `scale`, and the residuals, of the modes that were measured at these roots.
    pub traces: Vec<Option<Matrix>>,
    residuals: Vec<Option<f64>>,
    /// How each of those was measured.
    widths: Vec<Width>,
    /// The largest residual that was known before each step.
    pub history: Vec<f64>,
}

impl<U: Update> Iterate<U> {
    pub fn new(update: U, roots: Vec<Matrix>) -> Self {
        let (traces, residuals) = (vec![None; roots.len()], vec![None; roots.len()]);
        Self {
            widths: vec![Width::F64; roots.len()],
            update,
            roots,
            scale: 1.0,
            traces,
            residuals,
            history: Vec::new(),
        }
    }

    pub fn order(&self) -> usize {
        self.roots.len()
    }

    pub fn steps(&self) -> usize {
        self.history.len()
    }

    /// The largest residual that is known.
    pub fn residual(&self) -> f64 {
        linalg::greatest(self.residuals.iter().flatten().copied())
    }

    /// The modes whose residuals are not known.
    pub fn unmeasured(&self) -> Vec<usize> {
        self.residuals.iter().positions(Option::is_none).collect()
    }

    /// The mode that was measured to be furthest from its conditions.
    pub fn worst_mode(&self) -> usize {
        let residual = |mode: usize| self.traces[mode].as_ref().and(self.residuals[mode]).unwrap_or(-1.0);
        (0..self.order()).max_by(|&a, &b| residual(a).total_cmp(&residual(b))).unwrap_or(0)
    }

    /// By what factor the last sweep cut the residual.
    pub fn rate(&self) -> f64 {
        let mut sweeps =
            self.history.rchunks_exact(self.order()).map(|sweep| linalg::greatest(sweep.to_vec()));
        sweeps.next_tuple().map_or(0.0, |(last, before)| last / before)
    }

    /// −2 log-likelihood / (n p), up to a constant.
    pub fn objective(&self) -> f64 {
        self.scale.ln() - self.roots.iter().map(model::log_scale).sum::<f64>()
    }

    /// Gets the partial traces of those `modes` that lack theirs.
    pub async fn measure(&mut self, samples: &mut Traces, modes: &[usize]) -> Result<()> {
        self.measure_in(Width::F64, samples, modes).await
    }

    /// The same in `f32`, if that is asked for and gives sound traces.
    pub async fn measure_in(&mut self, width: Width, samples: &mut Traces, modes: &[usize]) -> Result<()> {
        let modes = modes.iter().copied().filter(|&mode| self.traces[mode].is_none()).collect_vec();
        if modes.is_empty() { Ok(()) } else { self.pass(width, samples, &modes).await.map(drop) }
    }

    /// Records the partial traces of some modes, and returns them as the samples gave them.
    pub async fn pass(
        &mut self,
        width: Width,
        samples: &mut Traces,
        modes: &[usize],
    ) -> Result<Vec<(usize, Matrix)>> {
        let (traces, width) =
            match (width == Width::F32).then(|| samples.roughly_at(&self.roots, modes)).flatten() {
                Some(traces) => (traces, Width::F32),
                None => (samples.at(&self.roots, modes).await?, Width::F64),
            };
        self.record(&traces)?;
        modes.iter().for_each(|&mode| self.widths[mode] = width);
        Ok(traces)
    }

    /// Gets the partial traces of all modes.
    pub async fn measure_all(&mut self, samples: &mut Traces) -> Result<()> {
        self.measure(samples, &(0..self.order()).collect_vec()).await
    }

    /// Takes the partial traces of some modes, at these roots.
    pub fn record(&mut self, traces: &[(usize, Matrix)]) -> Result<()> {
        for (mode, trace) in traces {
            let mut trace = self.update.adjust(*mode, trace, &self.roots);
            self.scale = linalg::mean_diagonal(&trace);
            trace *= faer::Scale(self.scale.recip());
            self.residuals[*mode] = Some(self.update.residual(*mode, &trace, &self.roots[*mode])?);
            (self.traces[*mode], self.widths[*mode]) = (Some(trace), Width::F64);
        }
        Ok(())
    }

    /// Updates these modes, all from the traces that are known now.
    pub fn step(&mut self, modes: &[usize], job: &Job) -> Result<()> {
        let (largest, unknown) = (self.residual(), vec![None; self.order()]);
        let traces = std::mem::replace(&mut self.traces, unknown);
        self.residuals.fill(None);
        self.history.push(largest);
        for (mode, trace) in modes.iter().filter_map(|&mode| Some((mode, traces[mode].as_ref()?))) {
            let residual = self.update.apply(mode, trace, &mut self.roots[mode], largest, job)?;
            // The scale is then known too, or else the next trace of another mode will tell it.
            let known = modes.len() == 1 && (U::IS_EXACT || self.order() > 1);
            self.residuals[mode] = known.then_some(residual);
        }
        Ok(())
    }

    /// Forgets what was measured, after a change to the roots or to the update.
    pub fn forget(&mut self) {
        self.traces.fill(None);
        self.residuals.fill(None);
    }

    /// Forgets what was measured in `f32`.
    pub fn forget_rough(&mut self) {
        for mode in self.widths.iter().positions(|&width| width == Width::F32) {
            (self.traces[mode], self.residuals[mode]) = (None, None);
        }
    }

    /// Goes back to an earlier model. The steps since still count.
    pub fn restore(&mut self, earlier: Self) {
        *self = Self { history: std::mem::take(&mut self.history), ..earlier };
    }
}
