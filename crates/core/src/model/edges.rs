//! The dependence graph of each mode.

use super::{Kind, Model};
use crate::linalg;

/// A dependence between two indices of one mode, all counted from 0, with i < j.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Edge {
    /// The mode.
    pub mode: usize,
    /// The lower index.
    pub i: usize,
    /// The higher index.
    pub j: usize,
    /// Their correlation, given all other cells.
    pub partial_correlation: f64,
}

impl Model {
    /// The nonzero partial correlations of one mode or of all, strongest first, and at most `limit` of them.
    ///
    /// That of i and j is −F\[i,j\] / √((F\[i,i\] + c)(F\[j,j\] + c)) for the factor F, where c is 0 in a
    /// product model and the sum of the other factors' mean diagonals in any other.
    pub fn edges(&self, mode: Option<usize>, limit: usize) -> Vec<Edge> {
        let mut edges = Vec::new();
        for (k, factor) in self.factors.iter().enumerate().filter(|&(k, _)| mode.is_none_or(|mode| mode == k))
        {
            let others = self.factors.iter().enumerate().filter(|&(l, _)| l != k);
            let c = match self.kind {
                Kind::Product => 0.0,
                Kind::Sum | Kind::Sylvester => others.map(|(_, other)| linalg::mean(&other.diagonal())).sum(),
            };
            let scales: Vec<f64> = factor.diagonal().iter().map(|entry| (entry + c).sqrt()).collect();
            edges.extend(factor.edges().map(|(i, j, entry)| Edge {
                mode: k,
                i,
                j,
                partial_correlation: -entry / scales[i] / scales[j],
            }));
        }
        let order = |a: &Edge, b: &Edge| {
            let strength = b.partial_correlation.abs().total_cmp(&a.partial_correlation.abs());
            strength.then((a.mode, a.i, a.j).cmp(&(b.mode, b.i, b.j)))
        };
        if limit < edges.len() {
            edges.select_nth_unstable_by(limit, order);
            edges.truncate(limit);
        }
        edges.sort_unstable_by(order);
        edges
    }

    /// The number of edges in each mode.
    pub fn edge_counts(&self) -> Vec<usize> {
        self.factors.iter().map(|factor| factor.edges().count()).collect()
    }
}
