//! The price of an edge.

use itertools::Itertools;

use crate::options::Sparsity;
use crate::solvers::sparse::reachable;
use crate::{Centring, Grams, Matrix, Options, Result, Shape};

/// The extended BIC of Chen and Chen for one mode: K log N + 2γ log C(P, K), for K of P edges and N fibres.
///
/// The second term pays for choosing among so many graphs. It makes the first edges dear, so that noise gives almost
/// none, and fades as a graph fills.
#[derive(Debug, Clone)]
pub(crate) struct Criterion {
    /// N: the number of independent fibres.
    pub(super) fibres: f64,
    /// The share of them that heavy tails and repeated units have left.
    worth: f64,
    pairs: usize,
    /// 2γ.
    choice: f64,
    /// The number of edges, if it is not BIC's to choose.
    pub wanted: Option<usize>,
}

/// 2γ. Foygel and Drton recommend γ = ½ for graphs.
const CHOICE: f64 = 1.0;
/// The same for a sum model, whose edges the other modes dilute. With few samples this finds more of them.
const SUM_CHOICE: f64 = 0.7;
/// What is added to that for the first edge, and in falling shares for the next. They decide whether the mode has a
/// graph at all, and cost a true graph little.
const FIRST_CHOICE: f64 = 2.0;
/// Akaike's price, below which an edge makes predictions worse.
pub(super) const LEAST_PRICE: f64 = 2.0;

impl Criterion {
    /// One for each mode. `independence` is the share of each mode's fibres that count as independent.
    pub fn of_modes(
        shape: &Shape,
        n: u64,
        centring: &Centring,
        independence: &[f64],
        options: &Options,
    ) -> Result<Vec<Self>> {
        let wanted = match &options.sparsity {
            Sparsity::Edges(edges) => Some(reachable(&edges.expand("edges", shape)?, shape)),
            Sparsity::Chosen | Sparsity::Rho(_) => None,
        };
        let free = n.saturating_sub(centring.is_per_cell(shape).into()).max(1) as f64;
        let worth = |mode: usize| options.worth.as_ref().map_or(1.0, |worth| worth[mode]);
        let of_mode = |(mode, d): (usize, &usize)| Self {
            fibres: free * shape.fibres(mode) as f64 * independence[mode] * worth(mode),
            worth: worth(mode),
            pairs: d * (d - 1) / 2,
            choice: CHOICE,
            wanted: wanted.as_ref().map(|wanted| wanted[mode]),
        };
        Ok(shape.sizes().iter().enumerate().map(of_mode).collect())
    }

    /// The fibres whose deviance [`Self::total`] is in.
    pub fn all_fibres(&self) -> f64 {
        self.fibres / self.worth
    }

    /// The same for a mode of a sum model.
    pub(super) fn of_a_sum(self) -> Self {
        Self { choice: SUM_CHOICE, ..self }
    }

    /// What the last of so many edges must lower the deviance by.
    pub(super) fn price(&self, edges: usize) -> f64 {
        let choices = (self.pairs + 1).saturating_sub(edges) as f64 / edges.max(1) as f64;
        let weight = self.choice + FIRST_CHOICE / edges.max(1) as f64;
        self.fibres.ln().max(LEAST_PRICE) + weight * choices.ln().max(0.0)
    }

    /// The price of all the edges of some modes, in the deviance of all their fibres.
    pub fn total(criteria: &[Self], edges: &[usize]) -> f64 {
        criteria
            .iter()
            .zip(edges)
            .flat_map(|(criterion, &edges)| (1..=edges).map(|edge| criterion.price(edge) / criterion.worth))
            .sum()
    }

    /// How many edges to keep, given their gains in descending order.
    pub(super) fn count(&self, gains: impl Iterator<Item = f64>) -> usize {
        let (mut profit, mut best) = (0.0, (0.0, 0));
        for (edges, gain) in (1..).zip(gains.take_while(|&gain| gain > LEAST_PRICE)) {
            profit += gain - self.price(edges);
            best = if profit > best.0 { (profit, edges) } else { best };
        }
        self.wanted.unwrap_or(best.1)
    }
}

/// For each mode Gram, what share of its fibres are worth an independent one, given the correlations of the others.
pub(crate) fn independence(grams: &Grams) -> Vec<f64> {
    let shape = grams.shape();
    let inflation = |(mode, gram): (usize, &Matrix)| {
        let (d, fibres) = (gram.nrows() as f64, grams.n as f64 * shape.fibres(mode) as f64);
        // Sampling alone adds about d / fibres to this ratio.
        ((gram.norm_l2() / grams.variance()).powi(2) / d - d / fibres).max(1.0)
    };
    let inflations = grams.grams.iter().enumerate().map(inflation).collect_vec();
    inflations.iter().map(|own| own / inflations.iter().product::<f64>()).collect()
}

/// The same, but never so little that a mode could have no edge, as one dominant pattern would make it.
pub(super) fn usable_independence(grams: &Grams) -> Vec<f64> {
    /// With fewer, even a correlation of 0.5 could not pay for its edge.
    const FEWEST_FIBRES: f64 = 30.0;
    let least = |mode: usize| (FEWEST_FIBRES / (grams.n as f64 * grams.shape().fibres(mode) as f64)).min(1.0);
    independence(grams).iter().enumerate().map(|(mode, share)| share.max(least(mode))).collect()
}
