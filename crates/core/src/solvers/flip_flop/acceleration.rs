//! Anderson acceleration of the flip-flop, and the safeguard that undoes a move which made things worse.

use faer::Mat;

use super::iterate::{Iterate, Update};
use crate::kernel::axpy;
use crate::linalg::{self, Matrix};
use crate::model;
use crate::solvers::anderson::Anderson;

/// Above this residual the iteration is far from linear, and its history says little of where it is going.
const LINEAR_RESIDUAL: f64 = 0.3;
/// Sweeps that each leave less of the residual than this are done before an extrapolation could pay.
const QUICK_RATE: f64 = 0.05;
/// Within this multiple of the tolerance one plain sweep ends the iteration, and an extrapolation costs a step.
const NEARLY_DONE: f64 = 3.0;
/// The rounding of the objective, below which only the residual can tell two models apart.
const OBJECTIVE_ROUNDING: f64 = 1e-10;
/// The steps that an extrapolation goes by. More gained nothing on real data.
const MEMORY: usize = 6;

/// Extrapolates an iteration, and remembers the model to go back to.
pub(super) struct Acceleration<U> {
    /// The mode that a sweep starts with, if sweeps are extrapolated.
    first: Option<usize>,
    /// Whether any sweep has gained little.
    slow: bool,
    extrapolation: Option<Extrapolation>,
    checkpoint: Option<Iterate<U>>,
}

impl<U: Update> Acceleration<U> {
    /// One that leaves single steps as they are.
    pub fn none() -> Self {
        Self { first: None, slow: false, extrapolation: None, checkpoint: None }
    }

    pub fn of_sweeps(first: usize) -> Self {
        Self { first: Some(first), ..Self::none() }
    }

    /// Extrapolates if a sweep has just ended, which is when the `next` mode is the first.
    pub fn after_step(&mut self, iterate: &mut Iterate<U>, next: usize, tol: f64) {
        let residual = iterate.history[iterate.steps() - 1];
        if !U::IS_EXACT || self.first != Some(next) || iterate.order() == 1 || residual > LINEAR_RESIDUAL {
            return;
        }
        self.slow |= iterate.rate() > QUICK_RATE;
        let Some(extrapolation) = &mut self.extrapolation else {
            // The next step replaces the first mode's root, whatever that is.
            self.extrapolation = Some(Extrapolation::new(&iterate.roots, self.first));
            return;
        };
        if let Some(roots) = extrapolation.next(&iterate.roots, self.slow && residual > NEARLY_DONE * tol) {
            self.checkpoint = Some(iterate.clone());
            iterate.roots = roots;
            iterate.forget();
        }
    }

    /// Remembers a model whose every mode is about to move, which unlike a step in one mode may not descend.
    pub fn before_pass_step(&mut self, iterate: &Iterate<U>) {
        let near = U::IS_EXACT && iterate.residual() < LINEAR_RESIDUAL;
        let earlier = self.extrapolation.take();
        self.extrapolation =
            near.then(|| earlier.unwrap_or_else(|| Extrapolation::new(&iterate.roots, None)));
        self.checkpoint = Some(iterate.clone());
    }

    pub fn after_pass_step(&mut self, iterate: &mut Iterate<U>) {
        if let Some(roots) =
            self.extrapolation.as_mut().and_then(|history| history.next(&iterate.roots, true))
        {
            iterate.roots = roots;
            iterate.forget();
        }
    }

    /// Whether the last bold move made things worse, in which case it is undone if the likelihood can tell.
    ///
    /// An extrapolation of sweeps counts on the `next` step, so the gain of that step is counted too.
    pub fn retreats(&mut self, iterate: &mut Iterate<U>, next: Option<usize>) -> bool {
        let Some(checkpoint) = self.checkpoint.take() else { return false };
        let trace = next.and_then(|mode| iterate.traces[mode].clone());
        let gain = trace.and_then(linalg::cholesky).map_or(0.0, |root| model::log_scale(&root));
        let likelier =
            U::IS_EXACT && iterate.objective() + gain <= checkpoint.objective() + OBJECTIVE_ROUNDING;
        if (likelier || iterate.residual() < checkpoint.residual()) && iterate.scale.is_normal() {
            return false;
        }
        self.extrapolation = None;
        if U::IS_EXACT {
            iterate.restore(checkpoint);
        }
        true
    }
}

/// Extrapolates in coordinates that are free of units and of scale: the entries of A_k R_k⁻¹ for fixed roots
/// R_k, divided by their geometric mean diagonal, with logarithms on the diagonal to keep it positive.
#[derive(Debug)]
struct Extrapolation {
    /// Each mode that is extrapolated, with R_k and its inverse.
    references: Vec<(usize, Matrix, Matrix)>,
    /// Where the current step started.
    point: Vec<f64>,
    anderson: Anderson,
}

impl Extrapolation {
    /// Starts from these roots, of which one may be `left_out`.
    pub fn new(roots: &[Matrix], left_out: Option<usize>) -> Self {
        let modes = roots.iter().enumerate().filter(|&(mode, _)| Some(mode) != left_out);
        let point = vec![0.0; modes.clone().map(|(_, root)| root.nrows() * (root.nrows() + 1) / 2).sum()];
        let references = modes.map(|(mode, root)| (mode, root.clone(), linalg::invert_lower(root))).collect();
        Self { references, point, anderson: Anderson::new(MEMORY) }
    }

    /// Takes the roots after a plain step. If better ones are `wanted`, returns them once there is a history to go by.
    pub fn next(&mut self, stepped: &[Matrix], wanted: bool) -> Option<Vec<Matrix>> {
        let image = self.coordinates(stepped);
        let mut residual = image.clone();
        axpy(-1.0, &self.point, &mut residual);
        let better = self.anderson.next(image.clone(), residual);
        self.point = if wanted { better } else { image };
        (wanted && self.anderson.extrapolated()).then(|| self.roots(stepped.to_vec()))
    }

    fn coordinates(&self, roots: &[Matrix]) -> Vec<f64> {
        let mut coordinates = Vec::with_capacity(self.point.len());
        for (mode, _, inverse) in &self.references {
            let root = &roots[*mode];
            let (relative, d) = (linalg::product(root.as_ref(), inverse.as_ref()), root.nrows());
            let (scale, weight) =
                ((-linalg::log_det_lower(&relative) / d as f64).exp(), (d as f64).sqrt().recip());
            for j in 0..d {
                coordinates.push(weight * (scale * relative[(j, j)]).ln());
                coordinates
                    .extend(relative.col_as_slice(j)[j + 1..].iter().map(|entry| weight * scale * entry));
            }
        }
        coordinates
    }

    fn roots(&self, mut roots: Vec<Matrix>) -> Vec<Matrix> {
        let mut coordinates = self.point.iter();
        for (mode, reference, _) in &self.references {
            let d = reference.nrows();
            let mut relative = Mat::zeros(d, d);
            for j in 0..d {
                let below = relative.col_as_slice_mut(j)[j..].iter_mut();
                below.zip(coordinates.by_ref()).for_each(|(entry, value)| *entry = value * (d as f64).sqrt());
                relative[(j, j)] = f64::exp(relative[(j, j)]);
            }
            roots[*mode] = linalg::product(relative.as_ref(), reference.as_ref());
        }
        roots
    }
}
