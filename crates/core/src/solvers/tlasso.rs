//! Tlasso (Sun, Wang, Liu and Cheng, "Non-convex statistical optimization for sparse tensor graphical model"): the
//! flip-flop with a sparse factor in place of each inverse.

use std::sync::Arc;

use itertools::Itertools;

use super::em::{self, Expected};
use super::flip_flop::{FlipFlop, Iterate, Sampled, Update, diagonal_roots, diverged};
use super::graph::{Criterion, ModeGraph, differs_much};
use super::sparse::{self, Choice, Factors, Family};
use super::teralasso::Problem;
use crate::inference::{Gauge, worth_of};
use crate::linalg::{self, Matrix};
use crate::model::whitener;
use crate::options::Sparsity;
use crate::{Axes, Error, Job, Kind, Model, Options, PathPoint, Penalty, Result};

/// The other modes will move a factor again, so it is solved only to this share of the largest residual.
const STEP_ACCURACY: f64 = 0.02;
/// Below this residual the mode Grams move by less than their sampling error, and a penalty can be chosen.
const SETTLED: f64 = 1e-2;
/// How often the penalties for a number of edges are sought again, as those of the other modes change them.
const SEARCHES: usize = 6;
/// Steps are extrapolated below this residual, where the iteration is nearly linear, down to this multiple of `tol`.
const LINEAR: f64 = 0.1;
const NEARLY_DONE: f64 = 3.0;
/// Graphs are chosen from factors of this accuracy, so that neither `tol` nor the order of the rows changes them.
const CHOICE_ACCURACY: f64 = 1e-4;
/// On real data a few edges near their price come and go for ever, and more sweeps than this predict no better.
const CHOOSING_SWEEPS: usize = 4;
/// Up to so many samples are all measured for their worth, so that their graph is the same in any units.
pub(crate) const MEASURED_WHOLE: u64 = 8192;

/// Makes each factor a sparse estimate from its mode's correlations.
#[derive(Debug, Clone)]
pub(crate) struct Sparse {
    axes: Axes,
    /// With their exact zeros.
    factors: Vec<Matrix>,
    rule: Rule,
    tol: f64,
    /// Whether it extrapolates its own steps.
    extrapolates: bool,
}

#[derive(Debug, Clone)]
enum Rule {
    /// The minimum under a penalty of these sizes.
    Penalised(Penalty, Vec<f64>),
    /// The maximum of the likelihood on a graph, which is chosen first.
    Choosing(Vec<ModeGraph>),
    /// The same on the graphs as they stand.
    Chosen(Vec<ModeGraph>),
}

/// Iterates to the tolerance, under the penalty that the options ask for.
pub(crate) async fn solve(
    solver: &mut FlipFlop<'_>,
    sampled: &Sampled,
    options: &Options,
    gauge: &Gauge,
) -> Result<(Iterate<Sparse>, Choice)> {
    let factors = solver.first_roots().iter().map(whitener::square).collect();
    let update = Sparse {
        axes: sampled.axes.clone(),
        factors,
        rule: Rule::Chosen(Vec::new()),
        tol: options.tol,
        extrapolates: true,
    };
    match options.penalty() {
        Penalty::Count => counted(solver, update, sampled, options, gauge).await,
        _ => penalised(solver, update, sampled, options, &gauge.job).await,
    }
}

/// Chooses each mode's graph in turn until they have settled, and then maximises the likelihood on them.
async fn counted(
    solver: &mut FlipFlop<'_>,
    mut update: Sparse,
    sampled @ Sampled { axes, n, centring, .. }: &Sampled,
    options: &Options,
    gauge @ Gauge { job, .. }: &Gauge,
) -> Result<(Iterate<Sparse>, Choice)> {
    let (sizes, values) = (axes.shape().sizes(), *n as f64 * axes.shape().cells() as f64);
    let criteria =
        |options: &Options| Criterion::of_modes(axes.shape(), *n, centring, &vec![1.0; sizes.len()], options);
    let mut graphs = sizes
        .iter()
        .zip(&criteria(options)?)
        .map(|(&d, criterion)| ModeGraph::empty(d, criterion.clone()))
        .collect_vec();
    let roots = diagonal_roots(axes.shape(), &sampled.variances);
    (update.rule, update.factors) =
        (Rule::Choosing(graphs.clone()), roots.iter().map(whitener::square).collect());
    let mut iterate = solver.begin(update, Some(roots)).await?;
    let point = |iterate: &Iterate<Sparse>, graphs: &[ModeGraph]| {
        let edges = graphs.iter().map(ModeGraph::edges).collect_vec();
        PathPoint { rho: Vec::new(), score: values * iterate.objective(), edges }
    };
    // The smallest mode is the best known before the others are whitened.
    let modes = (0..sizes.len()).sorted_by_key(|&mode| sizes[mode]).collect_vec();
    let (mut path, mut settled, mut effects) = (Vec::new(), 0, None);
    let steps = (CHOOSING_SWEEPS * modes.len()).min(options.max_iterations.unwrap_or(usize::MAX));
    for (step, &mode) in (1..).zip(modes.iter().cycle().take(steps)) {
        solver.measure(&mut iterate, mode).await?;
        path.extend(path.is_empty().then(|| point(&iterate, &graphs)));
        let before = iterate.update.factors[mode].clone();
        iterate.step(&[mode], job)?;
        graphs[mode] = iterate.update.graphs()[mode].clone();
        path.push(point(&iterate, &graphs));
        job.report_edges(graphs.iter().map(ModeGraph::edges).sum())?;
        let changed = differs_much(&before, &iterate.update.factors[mode]);
        settled = if changed || iterate.steps() <= modes.len() { 0 } else { settled + 1 };
        // By now the other modes are white enough that what is left of the variance is the samples' own.
        if step == (if modes.len() == 1 { 1 } else { 2 * modes.len() }) && options.chooses_by_count() {
            let model = Model::new(
                Kind::Product,
                axes.clone(),
                sampled.kept.centre.to_vec(),
                iterate.update.factors.clone(),
            )?;
            effects = gauge.effects(&model, MEASURED_WHOLE).await?;
            if let Some(worth) = effects.as_deref().and_then(worth_of) {
                let criteria = criteria(&Options { worth: Some(worth), ..options.clone() })?;
                graphs.iter_mut().zip(criteria).for_each(|(graph, criterion)| graph.criterion = criterion);
                (iterate.update.rule, settled) = (Rule::Choosing(graphs.clone()), 0);
                continue;
            }
        }
        if settled == modes.len() || modes.len() == 1 {
            break;
        }
    }
    iterate.update.rule = Rule::Chosen(graphs.clone());
    solver.converge(&mut iterate, options.tol).await?;
    path.pop();
    path.push(point(&iterate, &graphs));
    let (baseline, criteria) =
        (path[0].score, graphs.iter().map(|graph| graph.criterion.clone()).collect_vec());
    path.iter_mut().for_each(|point| point.score += Criterion::total(&criteria, &point.edges) - baseline);
    Ok((
        iterate,
        Choice { rho: Vec::new(), path, effects, note: graphs.into_iter().find_map(|graph| graph.note) },
    ))
}

async fn penalised(
    solver: &mut FlipFlop<'_>,
    mut update: Sparse,
    &Sampled { ref axes, n, .. }: &Sampled,
    options: &Options,
    job: &Job,
) -> Result<(Iterate<Sparse>, Choice)> {
    let shape = axes.shape();
    let (rho, searches, wanted) = match &options.sparsity {
        Sparsity::Rho(rho) => (rho.expand("rho", shape)?, 0, Vec::new()),
        Sparsity::Chosen => (sparse::unit_penalties(shape, n), 1, Vec::new()),
        Sparsity::Edges(edges) => (
            sparse::unit_penalties(shape, n),
            SEARCHES,
            sparse::reachable(&edges.expand("edges", shape)?, shape),
        ),
    };
    let mut choice = Choice { rho: rho.clone(), ..Choice::default() };
    // A concave penalty starts from the lasso's solution, as it has other stationary points near the empty graph.
    update.rule = Rule::Penalised(Penalty::Lasso, rho);
    let (mut iterate, penalty) = (solver.begin(update, None).await?, options.penalty());
    let is_final = searches == 0 && penalty == Penalty::Lasso;
    solver.converge(&mut iterate, if is_final { options.tol } else { options.tol.max(SETTLED) }).await?;
    for _ in 0..searches.max(usize::from(!is_final)) {
        if searches > 0 {
            let (grams, independence) = (solver.mode_grams(&mut iterate).await?, vec![1.0; shape.order()]);
            choice = Family::of_correlations(axes, n, &grams, &independence, penalty)?
                .choose(&options.unlimited(), job)?
                .0;
        }
        iterate.update.rule = Rule::Penalised(penalty, choice.rho.clone());
        iterate.forget();
        solver.converge(&mut iterate, options.tol).await?;
        let mut counts = iterate.update.factors.iter().map(linalg::edge_count).zip(&wanted);
        if counts.all(|(edges, &wanted)| sparse::near(edges, wanted)) {
            break;
        }
    }
    Ok((iterate, choice))
}

impl Sparse {
    fn graphs(&self) -> &[ModeGraph] {
        match &self.rule {
            Rule::Penalised(..) => &[],
            Rule::Choosing(graphs) | Rule::Chosen(graphs) => graphs,
        }
    }

    /// The correlations of one mode, the current factor on its scale, and the standard deviations.
    fn problem(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<(Problem, Matrix, Vec<f64>)> {
        let (problem, deviations) =
            Problem::of_correlations(&self.axes, mode, &whitener::unwhitened(trace, root))?;
        let mut factor = linalg::scaled(&self.factors[mode], &deviations);
        // Its overall scale belongs to no mode. The inverse of the right one has a unit diagonal.
        let inverse = linalg::invert_lower(root);
        let variances = inverse
            .row_iter()
            .zip(&deviations)
            .map(|(row, deviation)| row.squared_norm_l2() / deviation.powi(2));
        factor *= faer::Scale(linalg::mean(&variances.collect_vec()));
        Ok((problem, factor, deviations))
    }
}

impl Update for Sparse {
    const IS_EXACT: bool = false;

    fn residual(&self, mode: usize, trace: &Matrix, root: &Matrix) -> Result<f64> {
        let (problem, factor, _) = self.problem(mode, trace, root)?;
        match &self.rule {
            Rule::Penalised(penalty, rho) => {
                let factors = vec![factor];
                Ok(problem.tangent(*penalty, &rho[mode..], &factors).evaluate(factors)?.residual)
            }
            Rule::Choosing(graphs) | Rule::Chosen(graphs) => graphs[mode].residual(&problem, factor),
        }
    }

    fn apply(
        &mut self,
        mode: usize,
        trace: &Matrix,
        root: &mut Matrix,
        largest: f64,
        job: &Job,
    ) -> Result<f64> {
        let (problem, factor, deviations) = self.problem(mode, trace, root)?;
        let tol = (STEP_ACCURACY * largest.min(1.0)).max(self.tol / 4.0);
        let Factors { factors, residual, .. } = match &mut self.rule {
            Rule::Penalised(penalty, rho) => {
                let found =
                    problem.solve_penalised((*penalty, &rho[mode..]), Some(vec![factor]), tol, None, job)?;
                Factors {
                    factors: found.point.factors,
                    residual: found.point.residual,
                    iterations: found.iterations,
                }
            }
            Rule::Choosing(graphs) => {
                // Correlation that is left in the other modes passes for many weak edges in this one.
                let rough = graphs.len() > 1 && !graphs[mode].is_chosen;
                graphs[mode].choose((&problem, &deviations), rough, CHOICE_ACCURACY, None, job)?
            }
            Rule::Chosen(graphs) => {
                let mut found = match graphs[mode].refit(&problem, factor.clone(), tol, None, job) {
                    // This graph had a maximum when it was chosen, so it is the iteration that has run away.
                    Err(Error::NoEstimate(_)) if graphs.len() > 1 => Err(diverged::<Self>(&self.axes, mode)),
                    found => found,
                }?;
                // With two modes the second factor follows from the first, so that one's steps tell where both go.
                if self.extrapolates
                    && (graphs.len(), mode) == (2, 0)
                    && (NEARLY_DONE * self.tol..LINEAR).contains(&largest)
                {
                    graphs[mode].extrapolate(&problem, &factor, &mut found, &deviations)?;
                }
                found
            }
        };
        let scales = deviations.iter().map(|deviation| deviation.recip()).collect_vec();
        self.factors[mode] = linalg::scaled(&factors[0], &scales);
        *root = whitener::root(&self.factors[mode]).ok_or_else(|| diverged::<Self>(&self.axes, mode))?;
        Ok(residual)
    }

    fn factors(&self, _: &[Matrix]) -> Vec<Matrix> {
        self.factors.clone()
    }
}

/// The same estimator, on statistics that change with the model.
#[derive(Debug, Clone)]
pub(crate) struct Expecting {
    options: Arc<Options>,
    /// `None` until a graph or a penalty has been chosen.
    rule: Option<Rule>,
    pub choice: Choice,
    /// The factors at the last choice, and −log det Ω / p at the first.
    before: Vec<Matrix>,
    baseline: Option<f64>,
}

impl Expecting {
    pub fn new(options: &Arc<Options>) -> Self {
        Self {
            options: Arc::clone(options),
            rule: None,
            choice: Choice::default(),
            before: Vec::new(),
            baseline: None,
        }
    }
}

impl em::Rule for Expecting {
    type Update = Sparse;

    fn reconsider(&mut self, model: &Model, expected: &Expected, job: &Job) -> Result<()> {
        let (axes, shape, penalty, is_first) =
            (model.axes(), model.shape(), self.options.penalty(), self.rule.is_none());
        let independence = vec![1.0; shape.order()];
        self.before = model.dense_factors();
        if penalty == Penalty::Count {
            let criteria =
                Criterion::of_modes(shape, expected.n, &expected.centring, &independence, &self.options)?;
            let (edges, loss) = (model.edge_counts(), -model.mean_log_eigenvalue()?);
            let gain = expected.n as f64 * shape.cells() as f64 * (loss - *self.baseline.get_or_insert(loss));
            self.choice.path.push(PathPoint {
                rho: Vec::new(),
                score: gain + Criterion::total(&criteria, &edges),
                edges,
            });
            let mut graphs = shape
                .sizes()
                .iter()
                .zip(criteria)
                .map(|(&d, criterion)| ModeGraph::empty(d, criterion))
                .collect_vec();
            graphs.iter_mut().for_each(|graph| graph.is_chosen = !is_first);
            self.rule = Some(Rule::Choosing(graphs));
            return Ok(());
        }
        match &self.options.sparsity {
            Sparsity::Rho(rho) => self.choice.rho = rho.expand("rho", shape)?,
            _ if is_first => self.choice.rho = sparse::unit_penalties(shape, expected.n),
            _ => {
                let roots = model.roots()?.roots().iter().enumerate();
                let grams =
                    roots.map(|(mode, root)| whitener::unwhitened(&expected.gram(mode), root)).collect_vec();
                let family = Family::of_correlations(axes, expected.n, &grams, &independence, penalty)?;
                self.choice = family.choose(&self.options.unlimited(), job)?.0;
            }
        }
        // A concave penalty starts from the lasso's solution.
        self.rule =
            Some(Rule::Penalised(if is_first { Penalty::Lasso } else { penalty }, self.choice.rho.clone()));
        Ok(())
    }

    fn update(&self, model: &Model, _: &Expected) -> Result<Sparse> {
        let rule = self
            .rule
            .clone()
            .unwrap_or_else(|| Rule::Penalised(Penalty::Lasso, vec![0.0; model.shape().order()]));
        // Extrapolation works on the difference of two steps, so each must be well within the tolerance.
        let tol = STEP_ACCURACY * self.options.tol;
        Ok(Sparse {
            axes: model.axes().clone(),
            factors: model.dense_factors(),
            rule,
            tol,
            extrapolates: false,
        })
    }

    fn conclude(&mut self, Sparse { factors, rule, .. }: Sparse) -> bool {
        let before = std::mem::take(&mut self.before);
        let is_first = before.iter().all(|factor| linalg::edge_count(factor) == 0)
            && self.baseline.is_none_or(|_| self.choice.path.len() == 1);
        self.rule = Some(match rule {
            Rule::Choosing(graphs) => {
                self.choice.note = graphs.iter().find_map(|graph| graph.note.clone());
                Rule::Chosen(graphs)
            }
            other => other,
        });
        is_first || before.iter().zip(&factors).any(|(before, after)| differs_much(before, after))
    }
}
