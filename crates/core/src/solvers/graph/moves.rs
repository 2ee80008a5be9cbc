//! Which edges one mode of a sum or Sylvester model should gain, by Rao's score test, and lose, by Wald's.
//!
//! Both are stepwise selections on the quadratic model of the likelihood, so each test allows for the moves before it.

use std::collections::HashSet;

use faer::Mat;
use itertools::Itertools;

use super::criterion::{Criterion, LEAST_PRICE};
use crate::kernel::{axpy, dot};
use crate::linalg::{self, Matrix};
use crate::solvers::teralasso::hessian::{Support, multiplicity};

type Entry = (usize, usize);

/// The most entries whose Hessian is factorised. Past it, each edge is tested as in the complete graph.
const MOST_EXACT: usize = 2500;
/// The fewest pairs that are tested exactly in a round. A larger mode has one for each index.
const FEWEST_CANDIDATES: usize = 200;

/// One mode of a model that is the best on its graph.
pub(crate) struct Moves<'a> {
    pub factor: &'a Matrix,
    /// The factor's eigenvectors, and the gradient of the deviance over the mode's fibres.
    pub vectors: &'a Matrix,
    pub gradient: &'a Matrix,
    /// The Hessian in that basis is about this, entry by entry.
    pub multiplier: &'a Matrix,
    /// The Cholesky factor of the mode's Hessian on some entries.
    pub root: &'a dyn Fn(&[Entry]) -> Option<Matrix>,
    pub entries: &'a [Entry],
    pub criterion: &'a Criterion,
}

fn candidates(size: usize) -> usize {
    size.max(FEWEST_CANDIDATES).min(size * (size - 1) / 2)
}

impl Moves<'_> {
    /// The memory for the moves of all modes: two matrices of the entries in each.
    pub fn bytes(graph: &Support) -> usize {
        let entries =
            graph.counts().into_iter().zip(&graph.sizes).map(|(count, &size)| count + candidates(size));
        entries.map(|entries| 2 * entries.min(MOST_EXACT).pow(2) * size_of::<f64>()).sum()
    }

    fn size(&self) -> usize {
        self.multiplier.nrows()
    }

    fn edges(&self) -> usize {
        self.entries.len() - self.size()
    }

    /// What turns a gain in the objective's quadratic model, times two, into deviance.
    fn deviance_scale(&self) -> f64 {
        self.criterion.fibres * self.size() as f64 / 2.0
    }

    fn slope(&self, (i, j): Entry) -> f64 {
        self.gradient[(i, j)] * multiplicity(i, j) / self.size() as f64
    }

    fn root(&self, entries: &[Entry]) -> Option<Matrix> {
        (entries.len() <= MOST_EXACT).then(|| (self.root)(entries))?
    }

    /// About the sampling variance of each entry in the complete graph, where the Hessian is diagonal in the eigenbasis.
    fn variances(&self) -> Matrix {
        let squares = faer::zip!(self.vectors).map(|faer::unzip!(u)| u * u);
        linalg::congruence(
            squares.as_ref(),
            &faer::zip!(self.multiplier).map(|faer::unzip!(m)| (m * self.criterion.fibres).recip()),
        )
    }

    /// The pairs without an edge that are most likely to gain by one, each with a rough gain, best first.
    fn candidates(&self, barred: &[Entry]) -> Vec<(f64, Entry)> {
        let (vectors, gradient) = (self.vectors, self.gradient);
        let rotated = linalg::congruence(vectors.transpose(), gradient);
        let step = linalg::congruence(
            vectors.as_ref(),
            &faer::zip!(&rotated, self.multiplier).map(|faer::unzip!(g, m)| g / m),
        );
        let (variances, taken): (_, HashSet<_>) =
            (self.variances(), self.entries.iter().chain(barred).collect());
        let gain = |(j, i)| (step[(i, j)].powi(2) / variances[(i, j)], (i, j));
        let pairs = (0..self.size())
            .tuple_combinations()
            .map(gain)
            .filter(|(gain, pair)| *gain > 0.0 && !taken.contains(pair));
        pairs.k_largest_by(candidates(self.size()), |a, b| a.0.total_cmp(&b.0)).collect()
    }

    /// The entries, with the edges that would pay for themselves.
    pub fn with_additions(&self, barred: &[Entry]) -> Vec<Entry> {
        let (rough, known) = (self.candidates(barred), self.entries.len());
        // With more neighbours than a quarter of the fibres, the likelihood may have no maximum.
        let most = (self.size() as f64 * self.criterion.fibres / 8.0) as usize;
        let pays = |added: usize, gain: f64| match self.criterion.wanted {
            // These compete with the weakest edges for their places.
            Some(wanted) => added < wanted.div_ceil(4) && gain > LEAST_PRICE,
            None => self.edges() + added < most && gain > self.criterion.price(self.edges() + added + 1),
        };
        let all = self.entries.iter().copied().chain(rough.iter().map(|&(_, pair)| pair)).collect_vec();
        let chosen = match self.root(&all) {
            Some(root) => {
                let corner = root.submatrix(known, known, rough.len(), rough.len());
                // The slope at each candidate once the edges that there are have made their own Newton step.
                let mut slopes = Mat::from_fn(all.len(), 1, |at, _| self.slope(all[at]));
                root.solve_lower_triangular_in_place(slopes.as_mut());
                let slopes = (corner * slopes.subrows(known, rough.len())).col_as_slice(0).to_vec();
                let schur = linalg::symmetric_product(corner, corner.transpose());
                stepwise(&schur, slopes, 1.0, |added, gain| pays(added, self.deviance_scale() * gain))
            }
            None => (0..rough.len()).take_while(|&at| pays(at, rough[at].0)).collect(),
        };
        let added = chosen.into_iter().map(|at| rough[at].1);
        self.entries.iter().copied().chain(added).sorted_by_key(|&(i, j)| (j, i)).collect()
    }

    /// The entries without the edges that do not pay for themselves, and about the best values for them.
    pub fn after_removals(&self) -> (Vec<Entry>, Vec<f64>) {
        let mut values = self.entries.iter().map(|&entry| self.factor[entry]).collect_vec();
        let goes = |removed: usize, loss: f64| match self.criterion.wanted {
            Some(wanted) => self.edges() > wanted + removed,
            None => as_deviance(loss, self.criterion.fibres) < self.criterion.price(self.edges() - removed),
        };
        let inverse = self.root(self.entries).map(|root| linalg::invert_lower(&root));
        let variances = match &inverse {
            Some(inverse) => {
                linalg::squared_column_norms(inverse).iter().map(|v| v / self.deviance_scale()).collect_vec()
            }
            None => {
                let variances = self.variances();
                self.entries.iter().map(|&entry| variances[entry]).collect()
            }
        };
        let loss = |at: usize| values[at].powi(2) / variances[at];
        let edges = self
            .entries
            .iter()
            .positions(|(i, j)| i != j)
            .sorted_by(|&a, &b| loss(a).total_cmp(&loss(b)))
            .collect_vec();
        let weak = (0..edges.len()).take_while(|&rank| goes(rank, loss(edges[rank]))).count();
        let mut gone = edges[..weak].to_vec();
        if let Some(inverse) = inverse.filter(|_| weak > 0) {
            // An edge that only stands in for another grows strong once that has gone, and the next in line may go.
            let columns =
                |of: &[usize]| Mat::from_fn(inverse.nrows(), of.len(), |row, at| inverse[(row, of[at])]);
            let covariance =
                |columns: &Matrix| linalg::symmetric_product(columns.transpose(), columns.as_ref());
            let doubtful = &edges[..edges.len().min(2 * weak)];
            let sizes = doubtful.iter().map(|&at| values[at]).collect();
            let chosen = stepwise(&covariance(&columns(doubtful)), sizes, -1.0, |removed, loss| {
                goes(removed, self.deviance_scale() * loss)
            });
            gone = chosen.into_iter().map(|at| doubtful[at]).collect();
            // The other entries make up for them, as a regression on them would.
            let (columns, mut weights) = (columns(&gone), gone.iter().map(|&at| values[at]).collect_vec());
            if let Some(root) = linalg::cholesky(covariance(&columns)) {
                linalg::solve_cholesky(&root, &mut weights);
                let mut shift = vec![0.0; values.len()];
                weights
                    .iter()
                    .enumerate()
                    .for_each(|(at, &weight)| axpy(weight, columns.col_as_slice(at), &mut shift));
                values
                    .iter_mut()
                    .enumerate()
                    .for_each(|(at, value)| *value -= dot(inverse.col_as_slice(at), &shift));
            }
        }
        let gone: HashSet<_> = gone.into_iter().collect();
        self.entries
            .iter()
            .copied()
            .zip(values)
            .enumerate()
            .filter(|(at, _)| !gone.contains(at))
            .map(|(_, kept)| kept)
            .unzip()
    }
}

/// Wald's statistic of a partial correlation r is N r² / (1 + r²), which never passes N / 2. The deviance is
/// −N log(1 − r²). The two agree unless the fibres are very few.
fn as_deviance(wald: f64, fibres: f64) -> f64 {
    let share = wald / fibres;
    if share < 0.5 { -fibres * (-share / (1.0 - share)).ln_1p() } else { f64::INFINITY }
}

/// Picks coordinates one by one while `accepts`, which is told how many have been picked and the next one's statistic.
///
/// The statistic is the square of a coordinate's value over its diagonal entry, after eliminating those before it.
/// The largest goes first if `sign` is 1, and the least if it is −1.
fn stepwise(
    matrix: &Matrix,
    mut values: Vec<f64>,
    sign: f64,
    accepts: impl Fn(usize, f64) -> bool,
) -> Vec<usize> {
    let (mut diagonal, mut picked, mut columns) =
        (linalg::diagonal(matrix), Vec::new(), Vec::<Vec<f64>>::new());
    loop {
        let open = (0..values.len())
            .filter(|&at| diagonal[at] > 0.0)
            .map(|at| (at, values[at].powi(2) / diagonal[at]));
        let next = open.max_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)));
        let Some((pivot, _)) = next.filter(|&(_, statistic)| accepts(picked.len(), statistic)) else {
            return picked;
        };
        let mut column = matrix.col_as_slice(pivot).to_vec();
        columns.iter().for_each(|earlier| axpy(-earlier[pivot], earlier, &mut column));
        let scale = diagonal[pivot].sqrt().recip();
        column.iter_mut().for_each(|entry| *entry *= scale);
        axpy(-values[pivot] * scale, &column, &mut values);
        diagonal.iter_mut().zip(&column).for_each(|(left, entry)| *left -= entry * entry);
        diagonal[pivot] = 0.0;
        picked.push(pivot);
        columns.push(column);
    }
}
