//! Choosing the penalty: by score on a path, or for a number of edges.

use itertools::{Itertools, izip};

use super::Factors;
use super::family::{Family, Solved};
use crate::linalg;
use crate::options::Sparsity;
use crate::{Error, Job, Message, Options, Part, PathPoint, Result, Shape, message};

/// The path ends at this multiple of the unit penalty, below which edges are mostly sampling error.
const LEAST_MULTIPLE: f64 = 0.5;
/// The path ends past this many edges per index. Denser graphs are slow to fit and tell a reader little.
const MOST_EDGES_PER_INDEX: usize = 10;

/// How a graph was arrived at.
#[derive(Debug, Clone, Default)]
pub(crate) struct Choice {
    /// The design effects, if they were measured for the choice.
    pub effects: Option<Vec<f64>>,
    /// The penalties in users' units, unless edges were counted.
    pub rho: Vec<f64>,
    pub path: Vec<PathPoint>,
    pub note: Option<Message>,
}

/// The numbers of edges wanted, cut to what each mode can have.
pub(crate) fn reachable(wanted: &[usize], shape: &Shape) -> Vec<usize> {
    wanted.iter().zip(shape.sizes()).map(|(&wanted, d)| wanted.min(d * (d - 1) / 2)).collect()
}

/// Whether a number of edges is within 15% of what was wanted.
pub(crate) fn near(edges: usize, wanted: usize) -> bool {
    edges.abs_diff(wanted) * 100 <= 15 * wanted
}

type Visitor<'a> = &'a mut dyn FnMut(&PathPoint, &Solved) -> Result<()>;

impl Family {
    /// Solves at the penalty that the options ask for.
    pub fn choose(&self, options: &Options, job: &Job) -> Result<(Choice, Factors)> {
        let (tol, limit) = (options.tol, options.max_iterations);
        let (choice, near) = match &options.sparsity {
            Sparsity::Rho(rho) => {
                (Choice { effects: None, rho: rho.expand("rho", &self.shape)?, ..Choice::default() }, None)
            }
            Sparsity::Chosen => self.walk(tol, None, job).map(|(choice, solved)| (choice, Some(solved)))?,
            Sparsity::Edges(edges) => {
                let wanted = reachable(&edges.expand("edges", &self.shape)?, &self.shape);
                self.seek(&wanted, tol, job).map(|(choice, solved)| (choice, Some(solved)))?
            }
        };
        let rho = choice.rho.iter().map(|rho| rho / self.variance).collect_vec();
        let mut solved = self.solve(&rho, near.as_ref(), tol, limit, job)?;
        if limit.is_none() {
            solved.iterations += near.map_or(0, |near| near.iterations);
        }
        Ok((choice, solved.estimate()))
    }

    fn in_users_units(&self, rho: &[f64]) -> Vec<f64> {
        rho.iter().map(|rho| rho * self.variance).collect()
    }

    /// Walks from the empty graph towards denser ones, and returns the one whose refit has the least BIC.
    ///
    /// The penalised fit's own likelihood would favour the empty graph, as shrinkage costs it more than false
    /// edges do. Points are solved to `tol` if there is a `visitor`, and otherwise just enough to score them.
    pub fn walk(&self, tol: f64, mut visitor: Option<Visitor<'_>>, job: &Job) -> Result<(Choice, Solved)> {
        // The BIC charges each edge the logarithm of the number of fibres that inform it.
        let edge_costs = (0..self.shape.order())
            .map(|mode| (self.n as f64 * self.shape.fibres(mode) as f64).ln().max(2.0))
            .collect_vec();
        let edge_cost = linalg::mean(&edge_costs);
        let most_edges = MOST_EDGES_PER_INDEX * self.shape.sizes().iter().sum::<usize>();
        let empty =
            self.strengths().zip(&self.units).map(|(strengths, unit)| linalg::greatest(strengths) / unit);
        let mut multiple = (1.000_001 * linalg::greatest(empty)).max(LEAST_MULTIPLE);
        let mut path = Vec::<PathPoint>::new();
        let (mut last, mut refitted, mut best, mut baseline) =
            (None::<Solved>, None, None::<(usize, Solved)>, None);
        let cut_short = loop {
            let rho = self.units.iter().map(|unit| multiple * unit).collect_vec();
            let rough = (0.1 * linalg::least(&self.units)).max(tol);
            let scored =
                (self.solve(&rho, last.as_ref(), if visitor.is_some() { tol } else { rough }, None, job))
                    .and_then(|solved| {
                        Ok((self.refit(&solved, refitted.as_ref(), rough, &job.quiet())?, solved))
                    });
            let ((refit, deviance), solved) = match scored {
                Err(Error::NoEstimate(_)) if best.is_some() => {
                    break Some("a denser one could not be fitted");
                }
                outcome => outcome?,
            };
            let (edges, total) = (solved.edges(), solved.edges().iter().sum::<usize>());
            let score = deviance - *baseline.get_or_insert(deviance)
                + izip!(&edges, &edge_costs).map(|(&edges, cost)| edges as f64 * cost).sum::<f64>();
            let gain = path.last().map(|last| {
                (last.score - score) / edge_cost / total.abs_diff(last.edges.iter().sum()).max(1) as f64
            });
            path.push(PathPoint { rho: self.in_users_units(&rho), edges, score });
            visitor.iter_mut().try_for_each(|visit| visit(&path[path.len() - 1], &solved))?;

            // Of two penalties with the same graph, the smaller shrinks it less.
            let (leader, _) = match best.take() {
                Some((leader, kept)) if path[leader].score + 1.0 < score => best.insert((leader, kept)),
                _ => best.insert((path.len() - 1, solved.clone())),
            };
            let (behind, leader_edges) =
                (path.len() - 1 - *leader, path[*leader].edges.iter().sum::<usize>());
            // On correlated data the graph may shrink for a while, and the score then improve again.
            if behind >= 3 && total > leader_edges
                || behind >= 1 && multiple < 1.5 && total > leader_edges + leader_edges / 4 + 5
            {
                break None;
            }
            if total > most_edges {
                break Some("a denser one would be hard to read");
            }
            if multiple <= LEAST_MULTIPLE {
                break gain
                    .is_some_and(|gain| gain > 0.1)
                    .then_some("smaller penalties are within the sampling error");
            }
            // Far above the sampling error, new edges pay for themselves many times over and steps can be long.
            let long = multiple > 3.0 && gain.is_none_or(|gain| gain > 5.0 || gain.abs() < 1e-3);
            multiple = (multiple * if long { 0.55 } else { 0.78 }).max(LEAST_MULTIPLE);
            (last, refitted) = (Some(solved), Some(refit));
        };
        let (leader, solved) =
            best.ok_or_else(|| Error::NoEstimate("the path of penalties is empty".into()))?;
        let note = cut_short.filter(|_| leader + 1 == path.len()).map(|reason| {
            message![
                format!("the score favoured ever denser graphs, and the path ended here because {reason}");
                "set ", Part::setting("edges"), " or ", Part::setting("rho"), " for another graph"
            ]
        });
        Ok((Choice { effects: None, rho: path[leader].rho.clone(), path, note }, solved))
    }

    /// Finds penalties that give about the wanted number of edges in each mode.
    fn seek(&self, wanted: &[usize], tol: f64, job: &Job) -> Result<(Choice, Solved)> {
        let mut searches = self
            .strengths()
            .zip(wanted)
            .map(|(strengths, &wanted)| Bracket::new(strengths, wanted))
            .collect_vec();
        let (mut last, mut best) = (None, None::<(f64, Vec<f64>, Solved)>);
        for _ in 0..40 {
            let rho = searches.iter().map(|search| search.rho).collect_vec();
            let solved = match self.solve(&rho, last.as_ref(), tol, None, job) {
                Err(Error::NoEstimate(_)) if best.is_some() => break,
                outcome => outcome?,
            };
            let edges = solved.edges();
            let miss = linalg::greatest(
                izip!(&edges, wanted)
                    .map(|(&edges, &wanted)| edges.abs_diff(wanted) as f64 / wanted.max(1) as f64),
            );
            if best.as_ref().is_none_or(|best| miss < best.0) {
                best = Some((miss, rho, solved.clone()));
            }
            if miss <= 0.1 {
                break;
            }
            searches.iter_mut().zip(edges).for_each(|(search, edges)| search.observe(edges));
            last = Some(solved);
        }
        let (_, rho, solved) = best.ok_or_else(|| Error::NoEstimate("no penalty was tried".into()))?;
        let edges = solved.edges();
        let missed = !izip!(&edges, wanted).all(|(&edges, &wanted)| near(edges, wanted));
        let note = missed.then(|| {
            format!("no penalty was found for {wanted:?} edges; the nearest gives {edges:?}").into()
        });
        Ok((Choice { effects: None, rho: self.in_users_units(&rho), path: Vec::new(), note }, solved))
    }
}

/// A search for one mode's penalty, in the logarithms of the penalty and of the number of edges.
struct Bracket {
    wanted: usize,
    rho: f64,
    /// The latest (log ρ, log edges) with too many edges, and with too few.
    dense: Option<(f64, f64)>,
    sparse: Option<(f64, f64)>,
}

impl Bracket {
    /// Starts from the threshold that leaves as many entries of the Gram as edges are wanted.
    fn new(mut strengths: Vec<f64>, wanted: usize) -> Self {
        strengths.sort_unstable_by(|a, b| b.total_cmp(a));
        // No edges at all should stay so when the Gram moves a little, as Tlasso's does.
        let margin = if wanted == 0 { 1.1 } else { 1.000_001 };
        let rho = strengths
            .get(wanted)
            .map_or_else(|| strengths.last().map_or(1.0, |least| least / 2.0), |rho| margin * rho);
        Self { wanted, rho, dense: None, sparse: None }
    }

    fn observe(&mut self, edges: usize) {
        if edges.abs_diff(self.wanted) * 10 <= self.wanted {
            return;
        }
        let log = |edges: usize| (edges as f64 + 0.5).ln();
        let (here, goal) = ((self.rho.ln(), log(edges)), log(self.wanted));
        let (same, other) = if edges > self.wanted {
            (&mut self.dense, &mut self.sparse)
        } else {
            (&mut self.sparse, &mut self.dense)
        };
        let before = same.replace(here);
        // The other modes move this one, so a bracket that has closed on nothing is out of date.
        other.take_if(|(at, _)| (*at - here.0).abs() < 1e-5);
        let step = match *other {
            Some((at, count)) => (at - here.0) * ((goal - here.1) / (count - here.1)).clamp(0.2, 0.8),
            None => {
                let slope = before.map_or(1.5, |(at, count)| ((count - here.1) / (here.0 - at)).max(0.1));
                ((here.1 - goal) / slope).clamp(-1.0, 1.0)
            }
        };
        self.rho *= step.exp();
    }
}
