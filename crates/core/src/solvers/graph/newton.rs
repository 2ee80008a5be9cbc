//! Newton's method for the maximum of a likelihood on a graph.

use std::sync::Arc;

use faer::Mat;
use itertools::{Itertools, izip};

use crate::kernel::add_sandwich;
use crate::kernel::dot;
use crate::linalg::{self, Matrix, per_mode};
use crate::solvers::teralasso::hessian::{MOST_DENSE, Support};
use crate::solvers::teralasso::restricted::{GROUP, add_sandwiches};
use crate::solvers::teralasso::{Problem, split};
use crate::{Job, Lease, Result};

/// Most fits take under ten steps. A sum model of samples with one dominant pattern can take a hundred.
pub(super) const MOST_STEPS: usize = 300;
const MOST_HALVINGS: i32 = 30;
/// The share of the gain that the slope promises which a step must bring.
const ARMIJO: f64 = 0.1;
/// Below this gain the objective is mostly rounding, and the residual judges a step.
const ROUNDING: f64 = 1e-11;

/// Factors on a graph, with the objective of [`Problem`] and its derivatives there.
pub(super) struct Trial<Curvature> {
    pub factors: Vec<Matrix>,
    pub objective: f64,
    /// S_k − W_k.
    pub gradient: Vec<Matrix>,
    /// Its largest entry on the graph, on the correlation scale.
    pub residual: f64,
    pub curvature: Curvature,
}

/// A way to evaluate a problem.
pub(super) trait Likelihood {
    type Curvature;

    /// `None` unless the precision is positive definite.
    fn evaluate(&self, graph: &Support, factors: Vec<Matrix>) -> Result<Option<Trial<Self::Curvature>>>;

    /// Solves the Newton equations, with about this relative `error`.
    fn step(trial: &Trial<Self::Curvature>, equations: Equations<'_>, error: f64) -> Vec<f64>;
}

/// The largest of some entries on a graph, on the correlation scale.
pub(super) fn largest(problem: &Problem, graph: &Support, entry: impl Fn(usize, usize, usize) -> f64) -> f64 {
    let scaled =
        graph.iter().map(|(k, i, j)| entry(k, i, j).abs() * problem.scales[k][i] * problem.scales[k][j]);
    linalg::greatest(scaled.map(|size| if size.is_nan() { f64::INFINITY } else { size }))
}

/// When Newton's method stops.
#[derive(Debug, Clone, Copy)]
pub(super) enum Goal {
    /// At this residual, or after so many steps.
    Residual(f64, Option<usize>),
    /// After a step that had less than this left to gain in the objective, or after so many.
    Gain(f64, usize),
}

/// Descends from `trial` until the goal is reached, or no step helps. Also returns the steps.
pub(super) fn descend<L: Likelihood>(
    likelihood: &L,
    graph: &Support,
    mut trial: Trial<L::Curvature>,
    goal: Goal,
    factorised: &mut Factorised,
    job: &Job,
) -> Result<(Trial<L::Curvature>, usize)> {
    /// Far from the maximum a rough step does as well as an exact one. Near it, this many digits a step are enough.
    const ERRORS: (f64, f64) = (1e-3, 0.2);
    let (tol, limit, least_gain) = match goal {
        Goal::Residual(tol, limit) => (tol, limit.unwrap_or(MOST_STEPS), 0.0),
        Goal::Gain(gain, limit) => (f64::EPSILON.powf(0.75), limit, gain),
    };
    let (mut steps, mut error, mut longest) = (0, ERRORS.1, 1.0);
    while trial.residual > tol && steps < limit {
        job.check()?;
        let slope = graph.gather(&trial.gradient);
        let step = L::step(&trial, Equations { graph, slope: &slope, factorised, job }, error);
        // A step is seldom much longer than the last, and each that is tried costs an evaluation.
        let (decrement, mut next) = (dot(&slope, &step), None);
        for length in (0..MOST_HALVINGS).map(|halvings| longest * 0.5f64.powi(halvings)) {
            let moved =
                graph.iter().zip(&step).map(|((k, i, j), step)| trial.factors[k][(i, j)] - length * step);
            let is_better = |next: &Trial<_>| match decrement > ROUNDING * (1.0 + trial.objective.abs()) {
                true => next.objective < trial.objective - ARMIJO * length * decrement,
                false => next.residual < trial.residual,
            };
            next = likelihood.evaluate(graph, graph.scatter(&moved.collect_vec()))?.filter(is_better);
            if next.is_some() {
                longest = f64::min(4.0 * length, 1.0);
                break;
            }
        }
        let Some(next) = next else { break };
        (trial, steps, error) = (next, steps + 1, (3.0 * decrement.sqrt()).clamp(ERRORS.0, ERRORS.1));
        if decrement / 2.0 < least_gain {
            break;
        }
    }
    Ok((trial, steps))
}

/// The Cholesky factor of each mode's block of a recent Hessian, where conjugate gradients needed one.
#[derive(Debug, Clone, Default)]
pub(super) struct Factorised(Vec<Option<Arc<(Matrix, Lease)>>>);

/// The Cholesky factor of one mode's Hessian on some entries, which maps Δ to Σ_r V_r Δ V_r.
pub(super) fn hessian_root(sandwiches: &[Matrix], entries: &[(usize, usize)]) -> Option<Matrix> {
    /// Shares of the diagonal to add, in turn, where rounding makes the Hessian indefinite.
    const RIDGES: [f64; 3] = [1e-14, 1e-11, 1e-7];
    RIDGES.into_iter().find_map(|ridge| {
        let mut block = Mat::zeros(entries.len(), entries.len());
        sandwiches.chunks(GROUP).for_each(|group| add_sandwiches(group, entries, block.as_mut()));
        (0..entries.len()).for_each(|e| block[(e, e)] *= 1.0 + ridge);
        linalg::cholesky(block)
    })
}

/// H u = g, on the entries of a graph.
pub(super) struct Equations<'a> {
    pub graph: &'a Support,
    slope: &'a [f64],
    factorised: &'a mut Factorised,
    job: &'a Job,
}

impl Equations<'_> {
    /// Solves by conjugate gradients, given the product with H, and for each mode its V_r and a rough inverse Θ ⊗ Θ.
    ///
    /// That inverse is exact for a complete graph, and good for any that is well conditioned. Where it is not, the
    /// Hessian is factorised as soon as the iterations have cost as much, and then serves for later steps too.
    pub fn solve<'v>(
        self,
        apply: impl Fn(&[f64]) -> Vec<f64>,
        (terms, sandwiches): (usize, impl Fn(usize) -> &'v [Matrix] + Sync),
        inverses: &[Matrix],
        error: f64,
    ) -> Vec<f64> {
        /// How many times as fast a factorisation does its arithmetic as an iteration does.
        const BLOCKED: f64 = 8.0;
        const ITERATIONS: (usize, usize) = (15, 2000);
        let Self { graph, slope, factorised, job } = self;
        let counts = graph.counts();
        let iterate = |roots: &Factorised, limit: usize| {
            let precondition = |residual: &[f64]| {
                let parts = split(residual, &counts);
                let of_mode = |k: usize| {
                    let (mut image, entries) = (parts[k].to_vec(), &graph.entries[k]);
                    match roots.0.get(k).and_then(Option::as_deref) {
                        Some((root, _)) => linalg::solve_cholesky(root, &mut image),
                        None => {
                            let entry = |(r, &(i, j)): (&mut f64, &(usize, usize))| {
                                std::mem::take(r) / graph.weight(k, i, j)
                            };
                            add_sandwich(
                                &inverses[k],
                                entries,
                                &image.iter_mut().zip(entries).map(entry).collect_vec(),
                                &mut image,
                            );
                        }
                    }
                    image
                };
                per_mode(&graph.sizes, of_mode).concat()
            };
            linalg::conjugate_gradients(
                slope.to_vec(),
                &apply,
                precondition,
                |_, left| left <= error * error,
                limit,
            )
        };
        let (mut factorising, mut iterating) = (0.0, 0.0);
        for (k, &count, &d) in izip!(0.., &counts, &graph.sizes) {
            let (count, d) = (count as f64, d as f64);
            factorising +=
                count.powi(3) / 6.0 / BLOCKED + 4.0 * count * count * terms.next_multiple_of(GROUP) as f64;
            iterating += 3.0 * (terms + 1) as f64 * count * d;
            iterating +=
                if factorised.0.get(k).is_some_and(Option::is_some) { 3.0 * count * count } else { 0.0 };
        }
        let (step, steps) =
            iterate(factorised, ((factorising / iterating) as usize).clamp(ITERATIONS.0, ITERATIONS.1));
        if steps.is_some() {
            return step;
        }
        factorised.0.clear();
        factorised.0 = per_mode(&counts, |k| {
            let lease =
                job.try_lease(counts[k].pow(2) * size_of::<f64>()).filter(|_| counts[k] <= MOST_DENSE)?;
            Some(Arc::new((hessian_root(sandwiches(k), &graph.entries[k])?, lease)))
        });
        let whole = factorised.0.iter().all(Option::is_some);
        iterate(factorised, if whole { 10 * ITERATIONS.0 } else { ITERATIONS.1 }).0
    }
}
