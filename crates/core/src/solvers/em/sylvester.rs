//! The maximisation step of a Sylvester model, which also chooses the working set of the next pass.
//!
//! Complete Gaussian samples take the same steps. Their statistics do not change with the model, but its set does.

use std::sync::Arc;

use itertools::{Itertools, izip};

use super::sum::Charges;
use super::{Expected, Maximiser};
use crate::linalg::{self, Matrix};
use crate::options::Sparsity;
use crate::solvers::graph::{self, Criterion, Outset};
use crate::solvers::sparse::{Choice, Family, Penalised};
use crate::solvers::sylvester::Squared;
use crate::solvers::teralasso::hessian::{MOST_DENSE, Support};
use crate::solvers::teralasso::{Point, Problem};
use crate::{Grams, Job, Kind, Model, Options, Part, PathPoint, Penalty, Result, ensure, message};

/// The most entries of a working set. Its blocks then take up to half a gigabyte.
const MOST_ENTRIES: usize = 2 * MOST_DENSE;
/// A set gains at most so many pairs an index in a pass, or as many as the graph has edges.
const GROWTH: usize = 3;
/// Pairs whose gradient is this share of their penalty join a set too, which mostly saves a pass.
const NEARLY: f64 = 0.8;
/// A penalty is chosen so many times: on the pairs that are strongest in the empty model, and then in its own.
const CHOICES: usize = 3;
/// The search for a graph ends with a round that gains less than this share of the price of all edges.
const LEAST_GAIN: f64 = 0.01;
const MOST_ROUNDS: usize = 10;
/// It also ends at so many entries, beyond which a round takes several seconds.
const MOST_SEARCHED: usize = 2500;
/// Graphs are chosen from fits of this accuracy, and of at most so many steps.
const ROUGH: (f64, usize) = (1e-4, 60);

#[derive(Debug, Clone)]
pub(crate) struct Sylvester {
    options: Arc<Options>,
    pub choice: Choice,
    /// The entries of the next pass. `None` for those of the model itself.
    set: Option<Support>,
    /// How often a graph or a penalty has been chosen, and whether that is over.
    rounds: usize,
    is_settled: bool,
    outset: Option<Outset>,
    /// The objective of the best model without edges.
    baseline: f64,
    /// The gradient at the last model in units of the samples' deviation, and its residual.
    gradients: Vec<Matrix>,
    residual: f64,
}

fn graph_of(factors: &[Matrix]) -> Support {
    Support::new(&factors.iter().map(Matrix::nrows).collect_vec(), |k, i, j| factors[k][(i, j)] != 0.0)
}

impl Sylvester {
    pub fn new(options: &Arc<Options>) -> Self {
        let (choice, gradients) = Default::default();
        Self {
            options: Arc::clone(options),
            choice,
            set: None,
            rounds: 0,
            is_settled: false,
            outset: None,
            baseline: 0.0,
            gradients,
            residual: f64::INFINITY,
        }
    }

    fn charges(&self, deviation: f64) -> Charges<'_> {
        // Until there is a penalty, the model is the one without edges.
        let penalty = if self.choice.rho.is_empty() { Penalty::Count } else { self.options.penalty() };
        Charges { penalty, rho: &self.choice.rho, unit: deviation }
    }

    /// The graph with the pairs whose gradient is largest, of those in which it passes a `bar` for their mode.
    fn widened(&self, graph: Support, per_index: usize, bar: impl Fn(usize) -> f64) -> Result<Support> {
        let of_mode = |(mode, (entries, gradient)): (usize, (Vec<_>, &Matrix))| {
            let (d, size) = (gradient.nrows(), |at: &(usize, usize)| gradient[*at].abs());
            let is_new =
                |&(i, j): &(usize, usize)| entries.binary_search_by_key(&(j, i), |&(i, j)| (j, i)).is_err();
            let pairs = (0..d)
                .tuple_combinations()
                .map(|(j, i)| (i, j))
                .filter(|at| size(at) > bar(mode))
                .filter(is_new);
            let joining = pairs
                .k_largest_by((per_index * d).max(entries.len()), |a, b| size(a).total_cmp(&size(b)))
                .collect_vec();
            entries.into_iter().chain(joining).sorted_by_key(|&(i, j)| (j, i)).collect()
        };
        let set = Support {
            entries: izip!(graph.entries, &self.gradients).enumerate().map(of_mode).collect(),
            ..graph
        };
        ensure!(set.counts().iter().sum::<usize>() <= MOST_ENTRIES, NoEstimate, [
            format!("a Sylvester model may try at most {MOST_ENTRIES} indices and edges, and this one needs more");
            "raise ", Part::setting("rho"), ", or ask for fewer ", Part::setting("edges")
        ]);
        Ok(set)
    }

    /// One step under a lasso, SCAD or MCP.
    fn penalised(
        &mut self,
        problem: Arc<Squared>,
        grams: &Grams,
        start: Vec<Matrix>,
        tol: f64,
        job: &Job,
    ) -> Result<Vec<Matrix>> {
        /// A penalty is chosen among so many pairs an index.
        const WIDE: usize = 8;
        let (deviation, penalty, graph) = (grams.variance().sqrt(), self.options.penalty(), graph_of(&start));
        if let (Sparsity::Rho(rho), true) = (&self.options.sparsity, self.choice.rho.is_empty()) {
            self.choice.rho = rho.expand("rho", grams.shape())?;
        }
        let is_given = matches!(self.options.sparsity, Sparsity::Rho(_));
        let rho = self.choice.rho.iter().map(|rho| rho / deviation).collect_vec();
        if !is_given && !self.is_settled {
            if self.set.take().is_none() {
                self.set = Some(self.widened(graph, WIDE, |_| 0.0)?);
                return Ok(start);
            }
            let family = Family::of_one(problem, (grams, Kind::Sylvester.power()), penalty);
            let (choice, found) = family.choose(&self.options.roughly(ROUGH.0), job)?;
            (self.choice, self.rounds) = (choice, self.rounds + 1);
            self.is_settled = self.rounds == CHOICES
                || !izip!(&start, &found.factors).any(|(a, b)| graph::differs_much(a, b));
            return Ok(found.factors);
        }
        // A concave penalty starts from the lasso's solution.
        let now = if self.is_settled { penalty } else { Penalty::Lasso };
        let is_widened = self.set.take().is_some();
        let fresh = self.widened(graph.clone(), GROWTH, |mode| NEARLY * rho[mode])?;
        let is_in_set = |&(k, i, j): &(usize, usize, usize)| {
            problem.set.entries[k].binary_search_by_key(&(j, i), |&(i, j)| (j, i)).is_ok()
        };
        let lacks_edges =
            fresh.iter().any(|at @ (k, i, j)| self.gradients[k][(i, j)].abs() > rho[k] && !is_in_set(&at));
        self.is_settled |=
            penalty == Penalty::Lasso || is_widened && !lacks_edges && self.residual < super::SETTLED;
        let found = problem.minimise((now, &rho), Some(start), tol, None, job)?.point.factors;
        // The gradient is of the model before this step, so it is stale if the step was long. It still tells the likely pairs.
        let set = self.widened(graph_of(&found), GROWTH, |mode| NEARLY * rho[mode])?;
        self.set = Some(set);
        Ok(found)
    }

    /// The BIC, less that of the model without edges.
    fn score(&self, point: &Point, criteria: &[Criterion]) -> f64 {
        let values = criteria[0].all_fibres() * point.factors[0].nrows() as f64;
        2.0 * values * (point.objective - self.baseline)
            + Criterion::total(criteria, &graph_of(&point.factors).edges())
    }

    /// One step under the count. A round takes two: one finds the edges to try, and one fits those and drops the weak.
    fn counted(
        &mut self,
        problem: &Squared,
        grams: &Grams,
        start: Vec<Matrix>,
        tol: f64,
        job: &Job,
    ) -> Result<Vec<Matrix>> {
        let fit = |start: Vec<Matrix>, graph: &Support, tol: f64| {
            let edges = graph.scatter(&vec![1.0; graph.counts().iter().sum()]);
            problem.refit(start, &edges, tol, ROUGH.1, job)
        };
        self.outset.iter().try_for_each(|outset| outset.check(&grams.axes, &start))?;
        let graph = graph_of(&start);
        let before = fit(start, &graph, if self.is_settled { tol } else { ROUGH.0 })?;
        let Some(Outset { criteria, dependent, .. }) = self.outset.clone() else {
            let outset = graph::outset(
                grams,
                &Problem::new(&grams.axes, 0, &grams.grams, grams.variance())?,
                &self.options,
                job,
            )?;
            (self.set, self.choice.note, self.baseline) =
                (Some(outset.first.clone()), outset.note.clone(), before.objective);
            self.choice.path.push(PathPoint { rho: Vec::new(), edges: graph.edges(), score: 0.0 });
            self.outset = Some(outset);
            return Ok(before.factors);
        };
        if self.is_settled {
            return Ok(before.factors);
        }
        let Some(mut tried) = self.set.take() else {
            let entries = problem.moves((&before, &self.gradients), &graph, &criteria, |moves, mode| {
                moves.with_additions(&dependent[mode])
            });
            self.set = Some(Support { entries, ..graph.clone() }).filter(|grown| *grown != graph);
            self.is_settled = self.set.is_none();
            return Ok(before.factors);
        };
        let mut after = fit(before.factors.clone(), &tried, ROUGH.0)?;
        // Each refit can show more edges to be weak.
        for _ in 0..CHOICES {
            let (entries, values): (Vec<_>, Vec<_>) = problem
                .moves((&after, &after.gradient), &tried, &criteria, |moves, _| moves.after_removals())
                .into_iter()
                .unzip();
            if entries == tried.entries {
                break;
            }
            tried.entries = entries;
            after = fit(tried.scatter(&values.concat()), &tried, ROUGH.0)?;
        }
        self.rounds += 1;
        let gain = self.score(&before, &criteria) - self.score(&after, &criteria);
        let (is_first, is_large) = (self.rounds == 1, tried.counts().iter().sum::<usize>() > MOST_SEARCHED);
        let is_gaining = gain >= LEAST_GAIN * Criterion::total(&criteria, &tried.edges()) || is_first;
        self.is_settled = !is_gaining || is_large || self.rounds == MOST_ROUNDS;
        if self.is_settled && is_gaining && criteria[0].wanted.is_none() && self.choice.note.is_none() {
            self.choice.note = Some(message![
                "the search was ended while BIC still favoured more edges, as it does where a model suits the samples poorly";
                "see which model predicts best with ", Part::Estimator("compare_models".into()), ", or set ", Part::setting("edges")
            ]);
        }
        if gain <= 0.0 && !(is_first && criteria[0].wanted.is_some()) {
            return Ok(before.factors);
        }
        self.choice.path.push(PathPoint {
            rho: Vec::new(),
            edges: tried.edges(),
            score: self.score(&after, &criteria),
        });
        job.report_edges(tried.edges().iter().sum())?;
        Ok(if self.is_settled { fit(after.factors, &tried, tol)? } else { after }.factors)
    }
}

impl Maximiser for Sylvester {
    const KIND: Kind = Kind::Sylvester;

    fn working_set(&self, model: &Model) -> Vec<Vec<(usize, usize)>> {
        let own = graph_of(&model.dense_factors()).entries;
        let Some(set) = &self.set else { return own };
        // An extrapolation that was undone may have left the model with other edges.
        izip!(own, &set.entries)
            .map(|(own, set)| {
                own.into_iter().merge_by(set.clone(), |a, b| (a.1, a.0) <= (b.1, b.0)).dedup().collect()
            })
            .collect()
    }

    fn is_settled(&self) -> Option<bool> {
        Some(self.is_settled)
    }

    fn residual(&mut self, model: &Model, expected: &Expected) -> Result<f64> {
        let grams = expected.grams(model);
        Problem::check_variances(&grams)?;
        let deviation = grams.variance().sqrt();
        let deviations = grams
            .grams
            .iter()
            .map(|gram| linalg::diagonal(gram).iter().map(|variance| variance.sqrt()).collect())
            .collect_vec();
        let gradients = izip!(model.inverse_traces()?, expected.crossed(model))
            .map(|(fitted, products)| products - fitted)
            .collect_vec();
        let mut charges = self.charges(deviation);
        if !self.is_settled && charges.penalty != Penalty::Count {
            charges.penalty = Penalty::Lasso;
        }
        self.residual = charges.residual(model, &gradients, &deviations);
        self.gradients =
            gradients.into_iter().map(|gradient| faer::Scale(deviation.recip()) * gradient).collect();
        Ok(self.residual)
    }

    /// The penalty grows with the root of the precision's scale, and this is its tangent.
    fn balance(&self, model: &Model, expected: &Expected) -> (f64, f64) {
        let half = self.charges(linalg::mean_diagonal(&expected.gram(0)).sqrt()).total(model) / 2.0;
        (1.0 - half, half)
    }

    fn maximise(
        &mut self,
        model: &Model,
        expected: Expected,
        _: bool,
        job: &Job,
    ) -> Result<(Vec<Matrix>, bool)> {
        let (grams, shape, was_settled) = (expected.grams(model), model.shape(), self.is_settled);
        let set = Support { sizes: shape.sizes().to_vec(), entries: self.working_set(model) };
        let problem = Squared::new(&grams, set, expected.crossed(model).skip(shape.order()));
        let scaled = |factors: Vec<Matrix>, by: f64| {
            factors.into_iter().map(|factor| faer::Scale(by) * factor).collect_vec()
        };
        let (deviation, is_plain) = (grams.variance().sqrt(), !self.options.needs_expectations());
        let (start, tol) = (
            scaled(model.dense_factors(), deviation),
            self.options.tol / if is_plain { 10.0 } else { 100.0 },
        );
        let found = rayon::scope(|_| match self.options.penalty() {
            Penalty::Count => self.counted(&problem, &grams, start, tol, job),
            // While the set is still growing, a rough solution tells as much.
            _ => self.penalised(
                problem.into(),
                &grams,
                start,
                tol.max(ROUGH.0 * self.residual.min(1.0).powi(4)),
                job,
            ),
        })?;
        Ok((scaled(found, deviation.recip()), is_plain || !was_settled))
    }
}
