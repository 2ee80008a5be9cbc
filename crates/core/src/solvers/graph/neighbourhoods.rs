//! Choosing the graph of one mode by a stepwise regression of each index on the others.

use itertools::{Itertools, izip};
use rayon::prelude::*;

use super::criterion::{Criterion, LEAST_PRICE};
use crate::kernel::axpy;
use crate::linalg::Matrix;
use crate::solvers::teralasso::hessian::Support;
use crate::{Job, Result};

/// A neighbour is dropped below this share of the price. The gap keeps a search from going in circles.
const DROP: f64 = 0.7;
/// An index of whose variance less than this is left is a linear function of its neighbours. The likelihood then has
/// no maximum, or one that rounding hides.
const DEPENDENT: f64 = 1e-7;
/// The price depends on the number of edges. The regressions are run again if they assumed one this far off.
const PRICE_RATIO: f64 = 1.25;
const PRICINGS: usize = 3;

/// The pairs of indices of one mode, ranked.
#[derive(Debug)]
pub(super) struct Ranking {
    size: usize,
    /// Each pair (i, j), i > j, that could be chosen, with the deviance that its edge saves, best first.
    pairs: Vec<(f64, usize, usize)>,
    /// How many of them are chosen.
    pub chosen: usize,
    /// The pairs whose edge would complete a linear dependence.
    pub dependent: Vec<(usize, usize)>,
}

impl Ranking {
    pub fn new(correlations: &Matrix, criterion: &Criterion, job: &Job) -> Result<Self> {
        let (mut price, mut pricings) = (criterion.price(correlations.nrows()), 1);
        loop {
            let ranking = Self::at(price, correlations, criterion, job)?;
            let next = match (criterion.wanted, ranking.chosen.checked_sub(1)) {
                (_, None) => price,
                (Some(_), Some(last)) => (ranking.pairs[last].0 * price).sqrt().max(LEAST_PRICE),
                (None, _) => criterion.price(ranking.chosen).min(price),
            };
            if pricings == PRICINGS || (price / PRICE_RATIO..price * PRICE_RATIO).contains(&next) {
                return Ok(ranking);
            }
            (price, pricings) = (next, pricings + 1);
        }
    }

    fn at(price: f64, correlations: &Matrix, criterion: &Criterion, job: &Job) -> Result<Self> {
        /// Fewer regressions than this are done before another thread has woken.
        const PER_THREAD: usize = 16;
        let size = correlations.nrows();
        let regress =
            |index| job.check().map(|()| Regression::new(correlations, index, criterion.fibres).gains(price));
        let gains: Vec<_> =
            (0..size).into_par_iter().with_min_len(PER_THREAD).map(regress).collect::<Result<_>>()?;
        let all = (0..size).tuple_combinations().map(|(j, i)| (gains[i][j].midpoint(gains[j][i]), i, j));
        let dependent =
            all.clone().filter(|pair| pair.0 == f64::NEG_INFINITY).map(|(_, i, j)| (i, j)).collect();
        let mut pairs = all.filter(|pair| criterion.wanted.is_some() || pair.0 > LEAST_PRICE).collect_vec();
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        Ok(Self { size, chosen: criterion.count(pairs.iter().map(|pair| pair.0)), pairs, dependent })
    }

    /// Cuts the choice to a graph that is quick to fit, and enough to start from.
    pub fn keep_few(&mut self) {
        const EDGES_PER_INDEX: usize = 3;
        self.chosen = self.chosen.min(EDGES_PER_INDEX * self.size);
    }

    /// The diagonal and the chosen edges, column by column.
    pub fn graph(&self) -> Support {
        let edges = self.pairs[..self.chosen].iter().map(|&(_, i, j)| (i, j));
        let entries = edges.chain((0..self.size).map(|i| (i, i))).sorted_by_key(|&(i, j)| (j, i)).collect();
        Support { sizes: vec![self.size], entries: vec![entries] }
    }
}

/// The regressions of all indices on the neighbours of one, kept up by Beaton's sweep operator.
struct Regression<'a> {
    correlations: &'a Matrix,
    index: usize,
    fibres: f64,
    neighbours: Vec<usize>,
    /// For each neighbour, its coefficient in the regression of each index.
    coefficients: Vec<Vec<f64>>,
    /// The inverse of the neighbours' correlations.
    inverse: Vec<Vec<f64>>,
    /// The variance of each index's residual, and its covariance with that of `index`.
    variances: Vec<f64>,
    covariances: Vec<f64>,
}

impl<'a> Regression<'a> {
    fn new(correlations: &'a Matrix, index: usize, fibres: f64) -> Self {
        let (variances, covariances) =
            (vec![1.0; correlations.nrows()], correlations.col_as_slice(index).to_vec());
        let (neighbours, coefficients, inverse) = Default::default();
        Self { correlations, index, fibres, neighbours, coefficients, inverse, variances, covariances }
    }

    /// The deviance that an edge to each index saves, given the other neighbours; −∞ if it would be infinite.
    fn gains(mut self, price: f64) -> Vec<f64> {
        let size = self.variances.len();
        let mut barred = vec![false; size];
        // A regression on more than half of its fibres would mostly fit their noise.
        let most = ((self.fibres / 2.0) as usize).max(2);
        for _ in 0..4 * size {
            let losses = (0..self.neighbours.len()).map(|at| (at, self.loss(at)));
            if let Some((at, _)) =
                losses.min_by(|a, b| a.1.total_cmp(&b.1)).filter(|weakest| weakest.1 < DROP * price)
            {
                self.remove(at);
                continue;
            }
            let explained = (0..size).map(|j| (j, if barred[j] { 0.0 } else { self.explained(j) }));
            match explained.max_by(|a, b| a.1.total_cmp(&b.1)) {
                Some((j, explained)) if self.variances[self.index] - explained < DEPENDENT => {
                    barred[j] = true
                }
                Some((j, _)) if !barred[j] && self.neighbours.len() < most && self.gain(j) > price => {
                    self.add(j)
                }
                _ => break,
            }
        }
        let mut gains =
            (0..size).map(|j| if barred[j] { f64::NEG_INFINITY } else { self.gain(j) }).collect_vec();
        self.neighbours.iter().enumerate().for_each(|(at, &j)| gains[j] = self.loss(at));
        gains
    }

    /// The variance that one more neighbour would explain.
    fn explained(&self, j: usize) -> f64 {
        if j == self.index || self.variances[j] < DEPENDENT {
            0.0
        } else {
            self.covariances[j].powi(2) / self.variances[j]
        }
    }

    /// Bartlett's correction makes this χ² for a false edge, even with few fibres.
    fn deviance(&self, others: usize, ratio: f64) -> f64 {
        (self.fibres - others as f64 - 1.5).max(self.fibres / 4.0) * ratio.ln()
    }

    fn gain(&self, j: usize) -> f64 {
        let variance = self.variances[self.index];
        self.deviance(self.neighbours.len(), variance / (variance - self.explained(j)).max(DEPENDENT))
    }

    fn loss(&self, at: usize) -> f64 {
        let explained = self.coefficients[at][self.index].powi(2) / self.inverse[at][at];
        self.deviance(self.neighbours.len() - 1, 1.0 + explained / self.variances[self.index])
    }

    /// Adds `weight` times the outer product of `shares` to the residuals' covariance.
    fn update_residuals(&mut self, shares: &[f64], weight: f64) {
        axpy(weight * shares[self.index], shares, &mut self.covariances);
        self.variances
            .iter_mut()
            .zip(shares)
            .for_each(|(variance, share)| *variance += weight * share * share);
    }

    fn add(&mut self, j: usize) {
        let (mut row, variance) = (self.correlations.col_as_slice(j).to_vec(), self.variances[j]);
        for (&neighbour, coefficients) in self.neighbours.iter().zip(&self.coefficients) {
            axpy(-self.correlations[(neighbour, j)], coefficients, &mut row);
        }
        row.iter_mut().for_each(|entry| *entry /= variance);
        self.update_residuals(&row, -variance);
        let own = self.coefficients.iter().map(|coefficients| coefficients[j]).chain([-1.0]).collect_vec();
        self.coefficients.iter_mut().zip(&own).for_each(|(coefficients, own)| axpy(-own, &row, coefficients));
        self.inverse.push(vec![0.0; own.len() - 1]);
        for (inverse, weight) in self.inverse.iter_mut().zip(&own) {
            inverse.push(0.0);
            axpy(weight / variance, &own, inverse);
        }
        self.coefficients.push(row);
        self.neighbours.push(j);
    }

    fn remove(&mut self, at: usize) {
        self.neighbours.remove(at);
        let (row, column) = (self.coefficients.remove(at), self.inverse.remove(at));
        self.update_residuals(&row, column[at].recip());
        for (coefficients, inverse) in izip!(&mut self.coefficients, &mut self.inverse) {
            let weight = -inverse[at] / column[at];
            axpy(weight, &row, coefficients);
            axpy(weight, &column, inverse);
            inverse.remove(at);
        }
    }
}
