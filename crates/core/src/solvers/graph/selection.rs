//! Dempster's covariance selection: the maximum-likelihood factor of one mode on a graph.

use faer::Mat;
use itertools::Itertools;

use super::criterion::{Criterion, usable_independence};
use super::neighbourhoods::Ranking;
use super::newton::{Equations, Factorised, Goal, Likelihood, Trial, descend, largest};
use crate::kernel::add_sandwich;
use crate::kernel::dot;
use crate::linalg::{self, Matrix};
use crate::reference::with_common_signal;
use crate::solvers::anderson::Anderson;
use crate::solvers::sparse::{Choice, Factors};
use crate::solvers::teralasso::Problem;
use crate::solvers::teralasso::hessian::Support;
use crate::{Error, Grams, Job, Message, Options, Part, PathPoint, Result, message};

/// The likelihood of one mode's correlations, which a Cholesky factor is enough for.
struct OneMode<'a>(&'a Problem);

impl Likelihood for OneMode<'_> {
    /// W, the inverse of the factor.
    type Curvature = Matrix;

    fn evaluate(&self, graph: &Support, factors: Vec<Matrix>) -> Result<Option<Trial<Matrix>>> {
        let Self(problem) = self;
        let (correlations, d) = (&problem.grams()[0], factors[0].nrows() as f64);
        let Some(root) = linalg::cholesky(factors[0].clone()) else { return Ok(None) };
        let covariance = linalg::invert_cholesky(&root);
        let objective = (linalg::inner(correlations, &factors[0]) - 2.0 * linalg::log_det_lower(&root)) / d;
        // The overall scale of a product model's factor belongs to no mode.
        let scale = linalg::mean_diagonal(&covariance);
        let residual = largest(problem, graph, |_, i, j| correlations[(i, j)] - covariance[(i, j)] / scale);
        let gradient = vec![correlations - &covariance];
        Ok(Some(Trial { factors, objective, gradient, residual, curvature: covariance }))
    }

    fn step(trial: &Trial<Matrix>, equations: Equations<'_>, error: f64) -> Vec<f64> {
        let (graph, covariance) = (equations.graph, &trial.curvature);
        let apply = |step: &[f64]| {
            let mut image = vec![0.0; step.len()];
            add_sandwich(covariance, &graph.entries[0], step, &mut image);
            image.iter_mut().zip(graph.iter()).for_each(|(value, (k, i, j))| *value *= graph.weight(k, i, j));
            image
        };
        equations.solve(apply, (1, |_| std::slice::from_ref(covariance)), &trial.factors, error)
    }
}

/// A factor on a graph that needs no iteration, and is the best one if the graph is a band or a tree in order.
///
/// It is that of regressing each index on a clique of its earlier neighbours.
pub(super) fn by_cliques(gram: &Matrix, entries: &[(usize, usize)]) -> Matrix {
    let d = gram.nrows();
    let (mut earlier, mut factor) = (vec![Vec::new(); d], Mat::zeros(d, d));
    entries.iter().filter(|(i, j)| i != j).for_each(|&(i, j)| earlier[i].push(j));
    for (i, neighbours) in earlier.iter().enumerate() {
        let strength = |j: usize| gram[(i, j)].powi(2) / gram[(j, j)];
        let mut clique = Vec::<usize>::new();
        for &j in neighbours.iter().sorted_by(|&&a, &&b| strength(b).total_cmp(&strength(a))) {
            if clique.iter().all(|&k| earlier[j.max(k)].binary_search(&j.min(k)).is_ok()) {
                clique.push(j);
            }
        }
        clique.push(i);
        let Some(root) = linalg::cholesky(linalg::submatrix(gram, &clique)) else {
            factor[(i, i)] += gram[(i, i)].recip();
            continue;
        };
        let mut column = clique.iter().map(|&j| f64::from(j == i)).collect_vec();
        linalg::solve_cholesky(&root, &mut column);
        for ((&a, x), (&b, y)) in clique.iter().zip(&column).cartesian_product(clique.iter().zip(&column)) {
            factor[(a, b)] += x * y / column[clique.len() - 1];
        }
    }
    factor
}

/// What to say of the pairs that got no edge because it would be infinitely strong.
pub(super) fn dependence(problem: &Problem, mode: usize, pairs: &[(usize, usize)]) -> Option<Message> {
    let indices = pairs.iter().flat_map(|&(i, j)| [i, j]).sorted().dedup().collect_vec();
    (!indices.is_empty()).then(|| message![
        problem.describe(mode, &indices), " are linear functions of their neighbours, so some edges among them would \
        be infinitely strong and are left out";
        "leave out any index that is a copy or a total of others"
    ])
}

/// The graph of one mode of a product model.
#[derive(Debug, Clone)]
pub(crate) struct ModeGraph {
    pub criterion: Criterion,
    graph: Support,
    factorised: Factorised,
    pub note: Option<Message>,
    pub is_chosen: bool,
    /// The scales that steps are measured in, those steps, and the squared length of the last.
    history: Option<(Vec<f64>, Anderson, f64)>,
}

impl ModeGraph {
    pub fn empty(size: usize, criterion: Criterion) -> Self {
        let graph = Support::new(&[size], |_, _, _| false);
        Self {
            criterion,
            graph,
            factorised: Factorised::default(),
            note: None,
            is_chosen: false,
            history: None,
        }
    }

    pub fn edges(&self) -> usize {
        self.graph.edges()[0]
    }

    /// Chooses the graph for some correlations, and returns the factor on it.
    ///
    /// A `rough` graph only has to whiten its mode for the others, and is kept to a few edges an index.
    pub fn choose(
        &mut self,
        (problem, deviations): (&Problem, &[f64]),
        rough: bool,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Factors> {
        let unreferenced = with_common_signal(&problem.grams()[0], deviations);
        let mut ranking =
            Ranking::new(unreferenced.as_ref().unwrap_or(&problem.grams()[0]), &self.criterion, job)?;
        if rough && self.criterion.wanted.is_none() {
            ranking.keep_few();
        }
        (self.note, self.is_chosen) = (dependence(problem, 0, &ranking.dependent), true);
        loop {
            (self.graph, self.factorised) = (ranking.graph(), Factorised::default());
            let start = by_cliques(&problem.grams()[0], &self.graph.entries[0]);
            let found = self.refit(problem, start, tol, limit, job);
            match found {
                // Too few fibres leave the likelihood on a dense graph without a maximum.
                Err(Error::NoEstimate(_)) if self.criterion.wanted.is_none() && ranking.chosen > 0 => {
                    ranking.chosen /= 2
                }
                outcome => return outcome,
            }
        }
    }

    /// The factor on the graph as it stands. It fails if that is out of reach, unless there is a `limit` on the steps.
    pub fn refit(
        &mut self,
        problem: &Problem,
        start: Matrix,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Factors> {
        let evaluate = |factor| OneMode(problem).evaluate(&self.graph, vec![factor]);
        let start = match evaluate(start)? {
            None => evaluate(Mat::identity(self.graph.sizes[0], self.graph.sizes[0]))?,
            start => start,
        };
        let goal = Goal::Residual(tol, limit);
        match start
            .map(|start| descend(&OneMode(problem), &self.graph, start, goal, &mut self.factorised, job))
            .transpose()?
        {
            Some((Trial { factors, residual, .. }, iterations)) if residual <= tol || limit.is_some() => {
                Ok(Factors { factors, residual, iterations })
            }
            _ => Err(Error::NoEstimate(message![
                format!("the likelihood on {} edges of ", self.edges()), problem.describe(0, &[]),
                " has no maximum that 64-bit floats can hold";
                "ask for fewer ", Part::setting("edges"), ", raise ", Part::setting("tol"), ", or set ", Part::setting("rho")
            ])),
        }
    }

    /// Replaces the factor after a step of the flip-flop by an extrapolation of the steps so far, if that is sound.
    ///
    /// Both factors are scaled by `deviations`. A combination of factors on the graph is on it too.
    pub fn extrapolate(
        &mut self,
        problem: &Problem,
        before: &Matrix,
        after: &mut Factors,
        deviations: &[f64],
    ) -> Result<()> {
        /// As for the dense flip-flop.
        const MEMORY: usize = 6;
        let (reference, anderson, last) =
            self.history.get_or_insert_with(|| (deviations.to_vec(), Anderson::new(MEMORY), f64::INFINITY));
        let units = self
            .graph
            .iter()
            .map(|(_, i, j)| reference[i] * reference[j] / (deviations[i] * deviations[j]))
            .collect_vec();
        // The overall scale belongs to no mode, so it is taken out.
        let coordinates = |factor: &Matrix| {
            let size = linalg::mean(
                &(0..factor.nrows())
                    .map(|i| (factor[(i, i)] * (reference[i] / deviations[i]).powi(2)).ln())
                    .collect_vec(),
            )
            .exp();
            (
                self.graph
                    .iter()
                    .zip(&units)
                    .map(|((_, i, j), unit)| factor[(i, j)] * unit / size)
                    .collect_vec(),
                size,
            )
        };
        let ((image, size), (point, _)) = (coordinates(&after.factors[0]), coordinates(before));
        let step = image.iter().zip(point).map(|(image, point)| image - point).collect_vec();
        let length = dot(&step, &step);
        let grew = std::mem::replace(last, length) < length;
        let better =
            anderson.next(image, step).iter().zip(&units).map(|(x, unit)| x * size / unit).collect_vec();
        match OneMode(problem).evaluate(&self.graph, self.graph.scatter(&better))? {
            Some(trial) if !grew => (after.factors, after.residual) = (trial.factors, trial.residual),
            _ => self.history = None,
        }
        Ok(())
    }

    /// How far a factor on the graph is from the best one.
    pub fn residual(&self, problem: &Problem, factor: Matrix) -> Result<f64> {
        Ok(OneMode(problem)
            .evaluate(&self.graph, vec![factor])?
            .map_or(f64::INFINITY, |trial| trial.residual))
    }
}

/// Chooses and fits each mode's graph from the correlations of its own Gram.
pub(crate) fn separately(grams: &Grams, options: &Options, job: &Job) -> Result<(Choice, Factors)> {
    let criteria =
        Criterion::of_modes(grams.shape(), grams.n, &grams.centring, &usable_independence(grams), options)?;
    let mut all = Factors { factors: Vec::new(), residual: 0.0, iterations: 0 };
    let mut choice = Choice::default();
    let (mut edges, mut deviance) = (vec![0; criteria.len()], 0.0);
    choice.path.push(PathPoint { rho: Vec::new(), edges: edges.clone(), score: 0.0 });
    for (mode, (gram, criterion)) in grams.grams.iter().zip(&criteria).enumerate() {
        let ((problem, deviations), mut graph) = (
            Problem::of_correlations(&grams.axes, mode, gram)?,
            ModeGraph::empty(gram.nrows(), criterion.clone()),
        );
        let found = graph.choose((&problem, &deviations), false, options.tol, options.max_iterations, job)?;
        let log_det =
            linalg::cholesky(found.factors[0].clone()).map_or(0.0, |root| 2.0 * linalg::log_det_lower(&root));
        (edges[mode], deviance) = (graph.edges(), deviance - criterion.all_fibres() * log_det);
        job.report_edges(edges.iter().sum())?;
        choice.path.push(PathPoint {
            rho: Vec::new(),
            edges: edges.clone(),
            score: deviance + Criterion::total(&criteria, &edges),
        });
        choice.note = choice.note.or(graph.note);
        (all.residual, all.iterations) =
            (all.residual.max(found.residual), all.iterations.max(found.iterations));
        all.factors.extend(found.factors);
    }
    Ok((choice, all))
}
