//! The search for the graph of a sum model: rounds that add edges, refit, drop edges and refit.

use itertools::Itertools;

use super::barrier::{Barrier, Spectral};
use super::criterion::{Criterion, usable_independence};
use super::moves::Moves;
use super::neighbourhoods::Ranking;
use super::newton::{Factorised, Goal, MOST_STEPS, Trial, descend, hessian_root};
use super::selection::{by_cliques, dependence};
use crate::linalg::{self, Matrix, per_mode};
use crate::reference::with_common_signal;
use crate::solvers::sparse::{Choice, Factors};
use crate::solvers::teralasso::Problem;
use crate::solvers::teralasso::hessian::Support;
use crate::{Axes, Error, Grams, Job, Message, Options, Part, PathPoint, Result, ensure, message};

/// The weights of the barrier, in turn. The first rounds are taken on the way down.
const BARRIERS: [f64; 3] = [1.0, 0.1, 0.01];
/// Under a barrier, a refit stops after a step that had less than this share of its weight left to gain.
const CENTRED: f64 = 0.03;
/// Without one, it stops at this much deviance, which is far below any edge's price.
const DEVIANCE_LEFT: f64 = 1.0;
/// A refit that Newton's method has not finished in so many steps is caught at the boundary, and needs the barrier.
const PATIENCE: usize = 6;
/// The search ends with a round that gains less than this share of the price of all edges.
const LEAST_GAIN: f64 = 0.01;
const MOST_ROUNDS: usize = 12;
/// Where a sum model is far from the truth, every round finds more edges, and costs more than the last. None that
/// changes much is begun after this many multiply-adds, which take about a second.
const EFFORT: f64 = 2e10;
/// No round at all is begun after this many.
const MOST_EFFORT: f64 = 4.0 * EFFORT;
/// The share of the edges that a round may add without counting as much.
const FEW_EDGES: f64 = 0.1;

/// A graph with a model on it.
struct Candidate {
    graph: Support,
    trial: Trial<Spectral>,
}

/// What settled the number of edges.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Ending {
    Score,
    Wanted,
    Effort,
    Rounding,
}

struct Search<'a> {
    problem: &'a Problem,
    criteria: Vec<Criterion>,
    /// n p, by which the objective becomes a deviance.
    values: f64,
    /// The pairs of each mode that get no edge.
    dependent: Vec<Vec<(usize, usize)>>,
    iterations: usize,
    effort: f64,
    ending: Ending,
    job: &'a Job,
}

/// Where a search begins.
#[derive(Debug, Clone)]
pub(crate) struct Outset {
    pub first: Support,
    pub criteria: Vec<Criterion>,
    /// The pairs of each mode that get no edge, and what to say of them.
    pub dependent: Vec<Vec<(usize, usize)>>,
    pub note: Option<Message>,
    /// The modes from whose indices a common signal has been subtracted.
    referenced: Vec<usize>,
}

impl Outset {
    /// Fails if the search has used edges to explain such a reference, so that an index follows from its neighbours.
    pub fn check(&self, axes: &Axes, factors: &[Matrix]) -> Result<()> {
        for &mode in self.referenced.iter().filter(|&&mode| self.criteria[mode].wanted.is_none()) {
            let degrees = linalg::edges(&factors[mode]).flat_map(<[usize; 2]>::from).counts();
            let has_hub = degrees.values().any(|&degree| 3 * degree >= 2 * factors[mode].nrows());
            ensure!(!has_hub && self.dependent[mode].is_empty(), NoEstimate, [
                "the indices of ", axes.mode(mode), " have a common reference, which this model would explain by false edges";
                "use ", Part::Estimator("tlasso".into()), ", or the samples as they were before the reference"
            ]);
        }
        Ok(())
    }
}

/// `problem` is that of the Grams.
pub(crate) fn outset(grams: &Grams, problem: &Problem, options: &Options, job: &Job) -> Result<Outset> {
    let shape = grams.shape();
    let criteria = |shares: &[f64]| Criterion::of_modes(shape, grams.n, &grams.centring, shares, options);
    // The graphs that each Gram gives by itself are a start from which few rounds are needed.
    let rank = |(mode, criterion): (usize, &Criterion)| {
        let mut ranking =
            Ranking::new(&linalg::scaled(&problem.grams()[mode], &problem.scales[mode]), criterion, job)?;
        if criterion.wanted.is_none() {
            ranking.keep_few();
        }
        Ok::<_, Error>(ranking)
    };
    // A start should be generous, so the fibres count as more independent than they are.
    let shares = usable_independence(grams).iter().map(|share| share.sqrt()).collect_vec();
    let rankings: Vec<_> = criteria(&shares)?.iter().enumerate().map(rank).try_collect()?;
    let entries = rankings.iter().flat_map(|ranking| ranking.graph().entries).collect();
    let (first, criteria) = (
        Support { sizes: shape.sizes().to_vec(), entries },
        criteria(&vec![1.0; shape.order()])?.into_iter().map(Criterion::of_a_sum).collect_vec(),
    );
    let note =
        rankings.iter().enumerate().find_map(|(mode, ranking)| dependence(problem, mode, &ranking.dependent));
    let is_referenced = |(gram, scales): (&Matrix, &Vec<f64>)| {
        let deviations = scales.iter().map(|scale| scale.recip()).collect_vec();
        with_common_signal(&linalg::scaled(gram, scales), &deviations).is_some()
    };
    let referenced = problem.grams().iter().zip(&problem.scales).positions(is_referenced).collect();
    let dependent = rankings.into_iter().map(|ranking| ranking.dependent).collect();
    Ok(Outset { first, criteria, dependent, note, referenced })
}

/// Chooses the graph, and fits the model on it.
pub(crate) fn search(grams: &Grams, options: &Options, job: &Job) -> Result<(Choice, Factors)> {
    let (shape, problem) = (grams.shape(), &Problem::new(&grams.axes, 0, &grams.grams, grams.variance())?);
    let outset = outset(grams, problem, options, job)?;
    let Outset { first, criteria, dependent, note, .. } = outset.clone();
    let values = criteria[0].all_fibres() * shape.sizes()[0] as f64;
    let ending = if criteria[0].wanted.is_some() { Ending::Wanted } else { Ending::Score };
    let mut search = Search { problem, criteria, values, dependent, iterations: 0, effort: 0.0, ending, job };
    // Entering the pool once saves waking it for every matrix product.
    let (path, factors) = rayon::scope(|_| search.run(first, options))?;
    outset.check(&grams.axes, &factors.factors)?;
    let cause = match search.ending {
        Ending::Score | Ending::Wanted => None,
        Ending::Effort => Some("the search was ended while BIC still favoured many more edges"),
        Ending::Rounding => Some("BIC favoured more edges than 64-bit floats can fit"),
    };
    let unfinished = cause.map(|cause| {
        message![
            cause, ", as it does where a sum model suits the samples poorly";
            "compare it with ", Part::Estimator("tlasso".into()), " on held-out samples, or set ", Part::setting("edges")
        ]
    });
    Ok((Choice { rho: Vec::new(), path, effects: None, note: note.or(unfinished) }, factors))
}

/// The best factors on the graph of `start`, which are on the scale of the Grams over their variance.
pub(crate) fn refit(grams: &Grams, start: Vec<Matrix>, tol: f64, job: &Job) -> Result<Vec<Matrix>> {
    let (shape, problem) = (grams.shape(), &Problem::new(&grams.axes, 0, &grams.grams, grams.variance())?);
    let (values, job, ending) = (grams.n as f64 * shape.cells() as f64, &job.quiet(), Ending::Wanted);
    let (criteria, dependent, iterations, effort) = Default::default();
    let mut search = Search { problem, criteria, values, dependent, iterations, effort, ending, job };
    let graph = Support::new(shape.sizes(), |k, i, j| start[k][(i, j)] != 0.0);
    rayon::scope(|_| {
        let Candidate { graph, trial } = search.refit_near(graph, start, 0.0)?;
        let goal = Goal::Residual(tol, Some(PATIENCE));
        Ok(descend(&Barrier(problem, 0.0), &graph, trial, goal, &mut Factorised::default(), job)?.0.factors)
    })
}

impl Search<'_> {
    fn run(&mut self, first: Support, options: &Options) -> Result<(Vec<PathPoint>, Factors)> {
        let baseline = self.values * self.problem.objective_without_edges();
        let mut path = vec![PathPoint { rho: Vec::new(), edges: vec![0; first.sizes.len()], score: 0.0 }];
        let mut record = |search: &Self, found: &Candidate| {
            path.push(PathPoint {
                rho: Vec::new(),
                edges: found.graph.edges(),
                score: search.score(found) - baseline,
            });
        };
        let cliques =
            self.problem.grams().iter().zip(&first.entries).map(|(gram, entries)| by_cliques(gram, entries));
        let start = cliques.collect();
        let mut best = self.refit(first, start, BARRIERS[0], MOST_STEPS)?.0;
        for barrier in &BARRIERS[1..] {
            best = self.lower(best, *barrier)?;
            best = self.resolvable(best)?;
            record(self, &best);
            let grown = self.grown(&best)?;
            best = self.round(&best, grown)?.unwrap_or(best);
            best = self.resolvable(best)?;
        }
        best = self.lower(best, 0.0)?;
        record(self, &best);
        for _ in 0..MOST_ROUNDS {
            let (grown, edges) =
                (self.grown(&best)?, |graph: &Support| graph.edges().iter().sum::<usize>() as f64);
            if self.effort > EFFORT && edges(&grown) > (1.0 + FEW_EDGES) * edges(&best.graph) {
                if self.ending == Ending::Score {
                    self.ending = Ending::Effort;
                }
                break;
            }
            let Some(next) = self.round(&best, grown)?.filter(|next| self.score(next) < self.score(&best))
            else {
                break;
            };
            let gain = self.score(&best) - self.score(&next);
            best = next;
            record(self, &best);
            if gain < LEAST_GAIN * Criterion::total(&self.criteria, &best.graph.edges())
                || self.effort > MOST_EFFORT
            {
                break;
            }
        }
        loop {
            let (found, steps) = self.finish(best, options)?;
            let Trial { residual, curvature, .. } = &found.trial;
            if options.max_iterations.is_none() {
                self.problem.check_resolved(&found.trial.factors, &curvature.eigen)?;
            }
            // Whoever checks the model rounds in yet another way, so the second measure counts twice.
            let again = Barrier(self.problem, 0.0).residual_again(&found.graph, &found.trial.factors)?;
            let (doubt, edges) = (again + (again - residual).abs(), found.graph.edges());
            if doubt <= options.tol || options.max_iterations.is_some() {
                let iterations = steps + if options.max_iterations.is_some() { 0 } else { self.iterations };
                return Ok((path, Factors { factors: found.trial.factors, residual: doubt, iterations }));
            }
            if doubt <= Options::default().tol
                || self.ending == Ending::Wanted
                || edges.iter().all(|&edges| edges == 0)
            {
                let cause = format!("rounding keeps the residual on the chosen graph at {doubt:.0e}");
                return Err(Error::NoEstimate(self.problem.obstacle(&cause)));
            }
            best = self.thinned(found)?;
            record(self, &best);
        }
    }

    /// Takes all edges, for good, from the indices that their neighbours predict so well that rounding would hide the
    /// least eigenvalue of the precision. That happens where one pattern holds most of the variance.
    fn resolvable(&mut self, from: Candidate) -> Result<Candidate> {
        /// At a condition of 5e9 two eigensolvers differ by 2e-7 in the residual, and at 1e11 by 5e-6. Newton's method
        /// slows down before that, and the largest eigenvalue is a few times the largest diagonal entry.
        const MOST_CONDITION: f64 = 4e8;
        let (grams, factors) = (self.problem.grams(), &from.trial.factors);
        // The variance of such a pattern, whose inverse is the least eigenvalue. Without one this is far too large.
        let variance: f64 = grams.iter().map(Matrix::norm_l2).product();
        let is_sharp =
            |k: usize, i: usize| factors[k][(i, i)] > (MOST_CONDITION / variance).max(2.0 / grams[k][(i, i)]);
        let graph = Support::new(&from.graph.sizes, |k, i, j| {
            factors[k][(i, j)] != 0.0 && !is_sharp(k, i) && !is_sharp(k, j)
        });
        if graph == from.graph || self.ending == Ending::Wanted {
            return Ok(from);
        }
        self.ending = Ending::Rounding;
        for (k, barred) in self.dependent.iter_mut().enumerate() {
            let pairs = (0..graph.sizes[k]).tuple_combinations().map(|(j, i)| (i, j));
            barred.extend(pairs.filter(|&(i, j)| is_sharp(k, i) || is_sharp(k, j)));
        }
        // What is left of a factor without some indices is still positive definite.
        let entry = |(k, i, j): (usize, usize, usize)| {
            if is_sharp(k, i) { grams[k][(i, i)].recip() } else { factors[k][(i, j)] }
        };
        let start = graph.scatter(&graph.iter().map(entry).collect_vec());
        self.refit_near(graph, start, from.trial.curvature.barrier)
    }

    /// Each edge lets the least eigenvalue fall further, so where that is lost in rounding the weakest quarter give way.
    fn thinned(&mut self, from: Candidate) -> Result<Candidate> {
        self.criteria
            .iter_mut()
            .zip(from.graph.edges())
            .for_each(|(criterion, edges)| criterion.wanted = Some(edges * 3 / 4));
        self.ending = Ending::Rounding;
        match self.round(&from, from.graph.clone())? {
            Some(thinner) => Ok(thinner),
            None => Err(Error::NoEstimate(self.problem.obstacle("the precision is singular to rounding"))),
        }
    }

    /// Descends to the tolerance, with room for rounding. Also returns the steps.
    fn finish(&self, Candidate { graph, trial }: Candidate, options: &Options) -> Result<(Candidate, usize)> {
        let (exact, goal) =
            (Barrier(self.problem, 0.0), Goal::Residual(options.tol / 4.0, options.max_iterations));
        let (trial, steps) = descend(&exact, &graph, trial, goal, &mut Factorised::default(), self.job)?;
        Ok((Candidate { graph, trial }, steps))
    }

    /// The BIC, up to a constant.
    fn score(&self, Candidate { graph, trial }: &Candidate) -> f64 {
        self.values * trial.curvature.unbarred + Criterion::total(&self.criteria, &graph.edges())
    }

    fn grown(&self, from: &Candidate) -> Result<Support> {
        let entries = self.each_mode(from, |moves, mode| moves.with_additions(&self.dependent[mode]))?;
        Ok(Support { sizes: from.graph.sizes.clone(), entries })
    }

    /// Refits on the `grown` graph, and then on what is worth keeping of that. `None` if no edge comes or goes.
    fn round(&mut self, from: &Candidate, grown: Support) -> Result<Option<Candidate>> {
        let barrier = from.trial.curvature.barrier;
        let grown = (grown != from.graph)
            .then(|| self.refit_near(grown, from.trial.factors.clone(), barrier))
            .transpose()?;
        let from = grown.as_ref().unwrap_or(from);
        let (entries, values): (Vec<_>, Vec<_>) =
            self.each_mode(from, |moves, _| moves.after_removals())?.into_iter().unzip();
        let kept = Support { sizes: from.graph.sizes.clone(), entries };
        if kept == from.graph {
            return Ok(grown);
        }
        let start = kept.scatter(&values.concat());
        self.refit_near(kept, start, barrier).map(Some)
    }

    fn each_mode<T: Send>(
        &self,
        at: &Candidate,
        find: impl Fn(Moves<'_>, usize) -> T + Sync,
    ) -> Result<Vec<T>> {
        let (counts, hessian) = (at.graph.counts(), at.trial.curvature.hessian());
        let _lease = self.job.require(Moves::bytes(&at.graph), || "the search for a graph".into())?;
        Ok(per_mode(&counts, |mode| {
            let (entries, criterion) = (&at.graph.entries[mode][..], &self.criteria[mode]);
            let (Trial { factors, gradient, curvature, .. }, multiplier) =
                (&at.trial, &hessian.multipliers[mode]);
            let root = &|entries: &[_]| hessian_root(&curvature.sandwiches(mode, multiplier), entries);
            let (factor, vectors, gradient) =
                (&factors[mode], &curvature.eigen[mode].vectors, &gradient[mode]);
            find(Moves { factor, vectors, gradient, multiplier, root, entries, criterion }, mode)
        }))
    }

    /// The model on a graph from a start that should be near it, and by way of the barrier if it is not.
    fn refit_near(&mut self, graph: Support, start: Vec<Matrix>, barrier: f64) -> Result<Candidate> {
        match self.refit(
            graph.clone(),
            start.clone(),
            barrier,
            if barrier > 0.0 { MOST_STEPS } else { PATIENCE },
        )? {
            (found, steps) if barrier > 0.0 || steps < PATIENCE => Ok(found),
            _ => {
                let centred = self.refit(graph, start, BARRIERS[BARRIERS.len() - 1], MOST_STEPS)?.0;
                self.lower(centred, 0.0)
            }
        }
    }

    /// The model on the same graph under a lower barrier.
    fn lower(&mut self, Candidate { graph, mut trial }: Candidate, barrier: f64) -> Result<Candidate> {
        if barrier == 0.0 {
            // Below the weight that the likelihood gives its least eigenvalue, the barrier no longer matters.
            let least = graph
                .sizes
                .iter()
                .map(|&d| d as f64 / graph.sizes.iter().product::<usize>() as f64)
                .fold(1.0, f64::min);
            let next = trial.curvature.barrier * BARRIERS[1] / BARRIERS[0];
            if next > least / 2.0 {
                let lower = self.lower(Candidate { graph, trial }, next)?;
                return self.lower(lower, 0.0);
            }
            return Ok(self.refit(graph, trial.factors, 0.0, MOST_STEPS)?.0);
        }
        Barrier(self.problem, barrier).adopt(&mut trial);
        self.descend(graph, trial, barrier, MOST_STEPS).map(|(found, _)| found)
    }

    fn refit(
        &mut self,
        graph: Support,
        start: Vec<Matrix>,
        barrier: f64,
        limit: usize,
    ) -> Result<(Candidate, usize)> {
        self.job.report_edges(graph.edges().iter().sum())?;
        let start = Barrier(self.problem, barrier).inside(&graph, start)?;
        let start =
            start.ok_or_else(|| Error::NoEstimate(self.problem.obstacle("the likelihood overflows")))?;
        self.descend(graph, start, barrier, limit)
    }

    fn descend(
        &mut self,
        graph: Support,
        start: Trial<Spectral>,
        barrier: f64,
        limit: usize,
    ) -> Result<(Candidate, usize)> {
        let goal = Goal::Gain((CENTRED * barrier).max(DEVIANCE_LEFT / self.values), limit);
        let (trial, steps) = descend(
            &Barrier(self.problem, barrier),
            &graph,
            start,
            goal,
            &mut Factorised::default(),
            self.job,
        )?;
        // An eigendecomposition with the V_r, and about one factorisation of the Hessian.
        let cost = |(&d, entries): (&usize, usize)| {
            10.0 * (d as f64).powi(3) + (entries as f64).powi(3).min(1e10) / 3.0
        };
        self.effort += steps as f64 * graph.sizes.iter().zip(graph.counts()).map(cost).sum::<f64>();
        self.iterations += steps;
        Ok((Candidate { graph, trial }, steps))
    }
}
