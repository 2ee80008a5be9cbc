//! Tests of each partial correlation, or of its difference between two groups, by the jackknife.
//!
//! Each fold of units is left out of a mode's partial trace in turn, with the other modes whitened by the model of all
//! samples. The variance of Fisher's z over the folds gives Student's t, and for two groups Welch's.

use std::sync::Arc;

use itertools::{Itertools, izip};
use rayon::prelude::*;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::Gauge;
use super::gauge::{fibres, trace};
use crate::passes::{ExpectationPass, ExpectationRequest, Influence, Split, SplitRequest};
use crate::units::{Dealing, FEWEST_UNITS};
use crate::{Axes, Centring, Error, Matrix, Model, Part, Result, ensure, linalg, message};

/// The test of one pair of indices i < j of a mode, all counted from 0.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct PairTest {
    /// The mode.
    pub mode: usize,
    /// The lower index.
    pub i: usize,
    /// The higher index.
    pub j: usize,
    /// Their partial correlation; or for two groups, that of the greater key less the other's.
    pub estimate: f64,
    /// Its standard error.
    pub standard_error: f64,
    /// The chance of an estimate so far from 0, if the truth is 0.
    pub p_value: f64,
    /// The least false discovery rate, within the mode, at which the pair passes.
    pub q_value: f64,
}

/// The tests of some pairs.
#[derive(Debug, Clone)]
pub struct Pairs {
    /// The shape, names and labels of the samples.
    pub axes: Axes,
    /// By mode, and then by i and j.
    pub tests: Vec<PairTest>,
    /// Whether they are of differences between two groups.
    pub are_differences: bool,
    /// Whether their errors come from leaving units out, and not from the model.
    pub are_measured: bool,
}

impl PairTest {
    /// The false discovery rate at which summaries and reports let a pair pass.
    pub const LEVEL: f64 = 0.05;

    /// Whether it passes at that rate.
    pub fn passes(&self) -> bool {
        self.q_value <= Self::LEVEL
    }
}

/// Tests all pairs of all modes.
pub(crate) async fn test_pairs(
    gauge: &Gauge,
    model: &Model,
    centring: &Centring,
    shrinkage: f64,
) -> Result<Pairs> {
    let (sides, model) = (gauge.census.side_hashes(), Arc::new(model.clone()));
    let counts = if sides.len() == 1 {
        vec![gauge.units()]
    } else {
        sides.iter().map(|&side| gauge.census.count(Some(side))).collect()
    };
    let is_measured = counts.iter().all(|&count| count >= FEWEST_UNITS);
    let (models, pooled) = if sides.len() == 1 {
        (vec![Arc::clone(&model)], None)
    } else {
        own_means(gauge, &model, centring).await?
    };
    let dealing =
        if is_measured { gauge.deal(gauge.most_folds()).await? } else { Dealing::new(Vec::new(), 1) };
    let (folds, _lease) = gauge.by_fold(models, dealing).await?;
    let total = |folds: &Vec<Option<Influence>>| {
        let mut total = Influence::default();
        folds.iter().flatten().for_each(|fold| total.add(fold));
        total
    };
    let (totals, mut tests) = (folds.iter().map(total).collect_vec(), Vec::new());
    for mode in 0..model.shape().order() {
        let gram = pooled.as_ref().map_or_else(|| totals[0].gram(mode), |pooled| pooled[mode].clone());
        let share =
            (1.0 - shrinkage) * model.shape().fibres(mode) as f64 / fibres(&model, mode) / gauge.n as f64;
        let (size, mut rest) = (share * trace(&gram), faer::Scale(-share) * gram);
        linalg::shift_diagonal(&mut rest, 1.0);
        let refit = Refit {
            model: &model,
            mode,
            rest,
            size,
            units: &counts,
            spent: centring.is_per_cell(model.shape()).into(),
        };
        tests.extend(refit.test(&totals, Some(&folds[..]).filter(|_| is_measured), gauge)?);
    }
    Ok(Pairs { axes: gauge.axes.clone(), tests, are_differences: sides.len() > 1, are_measured: is_measured })
}

/// The model about each group's own mean, and the sums of the whitened Grams about the mean of both.
async fn own_means(
    gauge: &Gauge,
    model: &Arc<Model>,
    centring: &Centring,
) -> Result<(Vec<Arc<Model>>, Option<Vec<Matrix>>)> {
    let (gaps, order) = (gauge.observed < 1.0, model.shape().order());
    let (distances, variances, keep) = (model.tails().is_some(), false, false);
    let request = ExpectationRequest {
        model: Arc::clone(model),
        subspace: None,
        gaps,
        distances,
        variances,
        keep,
        is_rough: false,
        working: Vec::new(),
    };
    let sides = gauge.census.side_hashes().into_iter().map(|side| (side, request.clone()));
    let request = SplitRequest::new::<ExpectationPass>(Dealing::new(Vec::new(), 1), sides);
    let states = gauge.scans.run::<Split>(&gauge.axes, request).await?.states::<ExpectationPass>()?;
    let states = states.into_iter().flatten().flatten().collect_vec();
    ensure!(states.len() == 2, Input, "a second scan of the input gave other groups than the first");
    let moved =
        states.iter().map(|state| {
            let shift =
                centring.fit(model.shape(), &state.cells.iter().map(|sum| sum / state.weight).collect_vec());
            Arc::new(Model::clone(model).moved_to(
                izip!(shift, model.mean().iter().cycle()).map(|(shift, mean)| mean + shift).collect(),
            ))
        });
    let gram = |mode: usize| {
        states
            .iter()
            .flat_map(|state| [state.grams.get(mode), state.spreads.get(mode)])
            .flatten()
            .cloned()
            .reduce(|a, b| a + b)
    };
    Ok((moved.collect(), (0..order).map(gram).collect()))
}

/// One mode's factor as a function of some samples' whitened Gram.
struct Refit<'a> {
    model: &'a Model,
    mode: usize,
    /// The part of the identity that does not come from the samples: shrinkage, and what lies outside a subspace.
    rest: Matrix,
    /// The trace of the part that does.
    size: f64,
    /// The units of each group, and how many of them its mean has used up.
    units: &'a [u64],
    spent: f64,
}

/// The folds that have samples of the same groups: their count, and for each pair the sum of their effects and squares.
#[derive(Clone, Default)]
struct Stratum {
    folds: f64,
    sums: Vec<(f64, f64)>,
}

impl Refit<'_> {
    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        (0..self.rest.nrows()).tuple_combinations()
    }

    /// Fisher's z of each partial correlation.
    fn z(&self, gram: &Matrix) -> Result<Vec<f64>> {
        /// Two indices of a mode of rank 1 have a partial correlation of exactly ±1.
        const LARGEST: f64 = 1.0 - 1e-12;
        let root = linalg::cholesky(&self.rest + faer::Scale(self.size / trace(gram)) * gram).ok_or_else(|| {
            Error::NoEstimate(message![
                "the samples of one group, or those without one unit, are too few for the factor of ", self.model.axes().mode(self.mode);
                "add samples, or use ", Part::set("shrinkage", "auto")
            ])
        })?;
        let mut half = self.model.roots()?.roots()[self.mode].clone();
        faer::linalg::triangular_solve::solve_lower_triangular_in_place(
            root.as_ref(),
            half.as_mut(),
            faer::Par::Seq,
        );
        let factor = linalg::symmetric_product(half.transpose(), half.as_ref());
        let scales = linalg::diagonal(&factor).iter().map(|entry| entry.sqrt().recip()).collect_vec();
        Ok(self
            .pairs()
            .map(|(i, j)| (-factor[(j, i)] * scales[i] * scales[j]).clamp(-LARGEST, LARGEST).atanh())
            .collect())
    }

    /// For each index, the share of its information that its gaps leave.
    fn observed(&self, totals: &[Influence]) -> Result<Vec<f64>> {
        let root = &self.model.roots()?.roots()[self.mode];
        if totals.iter().all(|total| total.spreads.is_empty()) {
            return Ok(vec![1.0; root.nrows()]);
        }
        let of_scores = |gram: &dyn Fn(&Influence) -> Matrix| {
            linalg::diagonal(&linalg::congruence(
                root.transpose(),
                &totals[1..].iter().fold(gram(&totals[0]), |sum, total| sum + gram(total)),
            ))
        };
        let (seen, all) =
            (of_scores(&|total| total.grams[self.mode].clone()), of_scores(&|total| total.gram(self.mode)));
        Ok(seen.iter().zip(all).map(|(seen, all)| seen / all).collect())
    }

    /// The jackknife's variance of each z or difference, and Satterthwaite's degrees of freedom.
    fn jackknife(
        &self,
        sides: &[(Matrix, Vec<f64>)],
        folds: &[Vec<Option<Influence>>],
        gauge: &Gauge,
    ) -> Result<Vec<(f64, f64)>> {
        let count = sides[0].1.len();
        let effect = |fold: usize| {
            gauge.job.check()?;
            let (mut stratum, mut effects) = (0, vec![0.0; count]);
            for (side, ((gram, z), folds)) in sides.iter().zip(folds).enumerate() {
                let Some(own) = &folds[fold] else { continue };
                let (count, units) = (folds.iter().flatten().count() as f64, self.units[side] as f64);
                // Without a unit the mean would move too, which adds at most this much to the unit's effect.
                let weight = (1.0 - count.recip()).sqrt() * units / (units - self.spent);
                let (without, weight) =
                    (self.z(&(gram - own.gram(self.mode)))?, if side == 0 { -weight } else { weight });
                izip!(&mut effects, without, z)
                    .for_each(|(effect, without, z)| *effect += weight * (without - z));
                stratum |= 1 << side;
            }
            Ok((stratum, effects))
        };
        let mut strata = vec![Stratum::default(); 1 << sides.len()];
        for some in (0..folds[0].len()).collect_vec().chunks(2 * rayon::current_num_threads()) {
            let effects = some.par_iter().map(|&fold| effect(fold)).collect::<Result<Vec<_>>>()?;
            for (stratum, effects) in effects.into_iter().filter(|(stratum, _)| *stratum > 0) {
                let Stratum { folds, sums } = &mut strata[stratum];
                *folds += 1.0;
                sums.resize(count, (0.0, 0.0));
                sums.iter_mut().zip(effects).for_each(|(sums, x)| *sums = (sums.0 + x, sums.1 + x * x));
            }
        }
        strata.retain(|stratum| stratum.folds > 0.0);
        let of_pair = |pair: usize| {
            let (variance, noise) =
                strata.iter().fold((0.0, 0.0), |(variance, noise), Stratum { folds, sums }| {
                    // The effects of a stratum sum to nothing, but for their curvature, only if it is the only one of its groups.
                    let (sum, squares) = sums[pair];
                    let own = if strata.len() == 1 { squares - sum * sum / folds } else { squares };
                    (variance + own, noise + own * own / (folds - 1.0).max(1.0))
                });
            (variance, variance * variance / noise)
        };
        Ok((0..count).map(of_pair).collect())
    }

    fn test(
        &self,
        totals: &[Influence],
        folds: Option<&[Vec<Option<Influence>>]>,
        gauge: &Gauge,
    ) -> Result<Vec<PairTest>> {
        let side = |total: &Influence| Ok((total.gram(self.mode), self.z(&total.gram(self.mode))?));
        let (sides, observed) =
            (totals.iter().map(side).collect::<Result<Vec<_>>>()?, self.observed(totals)?);
        let measured = folds.map(|folds| self.jackknife(&sides, folds, gauge)).transpose()?;
        let rank = self.model.factors()[self.mode].rank() as f64;
        let freedom = |total: &Influence| {
            ((total.n as f64 - self.spent) * fibres(self.model, self.mode) - rank - 1.0).max(1.0)
        };
        let of_model: f64 = totals.iter().map(|total| freedom(total).recip()).sum();
        let test = |(pair, (i, j)): (usize, (usize, usize))| {
            // Completed samples follow the model in their gaps, so they move an estimate by this share of what they should.
            let share = observed[i] * observed[j];
            let (variance, freedom) =
                measured.as_ref().map_or((of_model * share, f64::INFINITY), |measured| measured[pair]);
            let (last, first) =
                (sides[sides.len() - 1].1[pair], sides[..sides.len() - 1].first().map(|side| side.1[pair]));
            let (z, estimate, slope) = match first {
                None => (last, last.tanh(), last.cosh().powi(-2)),
                Some(first) => (
                    (last - first) / share,
                    (last.tanh() - first.tanh()) / share,
                    (last.cosh() * first.cosh()).recip(),
                ),
            };
            let error = variance.sqrt() / share;
            let student = StudentsT::new(0.0, 1.0, freedom).ok().filter(|_| error > 0.0);
            let p_value = student.map_or(1.0, |student| (2.0 * student.sf(z.abs() / error)).min(1.0));
            PairTest { mode: self.mode, i, j, estimate, standard_error: error * slope, p_value, q_value: 1.0 }
        };
        let mut tests: Vec<_> = self.pairs().enumerate().collect_vec().into_par_iter().map(test).collect();
        benjamini_hochberg(&mut tests);
        Ok(tests)
    }
}

fn benjamini_hochberg(tests: &mut [PairTest]) {
    let (count, mut least) = (tests.len() as f64, 1.0);
    for (rank, test) in tests.iter_mut().sorted_by(|a, b| a.p_value.total_cmp(&b.p_value)).enumerate().rev() {
        least = f64::min(least, test.p_value * count / (rank + 1) as f64);
        test.q_value = least;
    }
}
