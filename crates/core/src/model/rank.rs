//! Product models whose factors are singular. Such a model is a distribution on the subspace that they span.

use itertools::{Itertools, izip};

use super::{Kind, Model};
use crate::linalg::{self, Eigen, Matrix};
use crate::{Result, Shape, ensure, grid};

impl Model {
    /// The same model, whose factors have these ranks.
    pub fn with_ranks(mut self, ranks: &[usize]) -> Result<Self> {
        let sizes = self.shape().sizes();
        let fits = |(rank, size): (&usize, &usize)| {
            rank == size || self.kind == Kind::Product && (1..*size).contains(rank)
        };
        ensure!(
            ranks.len() == sizes.len() && ranks.iter().zip(sizes).all(fits),
            Input,
            "ranks does not fit shape {}",
            self.shape()
        );
        self.factors.iter_mut().zip(ranks).for_each(|(factor, &rank)| factor.rank = rank);
        Ok(Self {
            whitener: Default::default(),
            eigen: Default::default(),
            volume: Default::default(),
            ..self
        })
    }

    /// The rank of each factor.
    pub fn ranks(&self) -> Vec<usize> {
        self.factors.iter().map(|factor| factor.rank).collect()
    }

    /// The number of directions in which a sample can vary.
    pub(crate) fn dimension(&self) -> usize {
        self.factors.iter().map(|factor| factor.rank).product()
    }

    pub(crate) fn has_full_rank(&self) -> bool {
        self.dimension() == self.shape().cells()
    }

    /// For each mode of a product model, a square B with B Bᵀ the inverse of the factor in its subspace.
    pub(super) fn covariance_roots(&self) -> Result<Vec<Matrix>> {
        if self.has_full_rank() {
            return Ok(self.roots()?.roots().iter().map(linalg::invert_lower).collect());
        }
        let root = |Eigen { values, vectors }: &Eigen| {
            linalg::congruence(
                vectors.as_ref(),
                &linalg::from_diagonal(&values.iter().map(|x| x.sqrt().recip()).collect_vec()),
            )
        };
        Ok(self.eigen()?.iter().map(root).collect())
    }

    /// Two models of full rank in the coordinates of the subspace that these share, unless they have full rank already.
    pub(super) fn in_common_subspace(&self, other: &Self) -> Result<Option<(Self, Self)>> {
        /// The squared sines of the angles between two subspaces that count as one add up to less than this.
        const APART: f64 = 1e-6;
        if self.has_full_rank() && other.has_full_rank() {
            return Ok(None);
        }
        let other = &*self.comparable(other)?;
        let is_same = |(ours, theirs): (&Eigen, &Eigen)| {
            let cosines = linalg::product(ours.vectors.transpose(), theirs.vectors.as_ref());
            ours.values.len() as f64 - cosines.squared_norm_l2() < APART
        };
        ensure!(
            self.ranks() == other.ranks() && self.eigen()?.iter().zip(other.eigen()?).all(is_same),
            Input,
            [format!(
                "models of ranks {:?} and {:?} lie in different subspaces, so they are infinitely far apart",
                self.ranks(),
                other.ranks()
            ); "compare their edges instead"]
        );
        let (bases, shape) = (
            self.eigen()?.iter().map(|eigen| eigen.vectors.transpose()).collect_vec(),
            Shape::new(self.ranks())?,
        );
        let within = |model: &Self| {
            let mut mean = model.mean.iter().copied().cycle().take(model.shape().cells()).collect_vec();
            for (mode, basis) in bases.iter().enumerate() {
                mean = grid::multiply_mode(&mean, *basis, model.shape().stride(mode));
            }
            let factors = izip!(&bases, &model.factors)
                .map(|(basis, factor)| linalg::congruence(*basis, &factor.dense()));
            Self::new(Kind::Product, shape.clone().into(), mean, factors.collect())
        };
        Ok(Some((within(self)?, within(other)?)))
    }
}
