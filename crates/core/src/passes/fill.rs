//! Telling a code for missing data, such as −9999, from a measurement.

use crate::kernel::{Extremes, SIGNS};
use crate::{Axes, Part, Result, ensure};

impl Extremes {
    /// Fails if one value, far from all others, holds most of the variance of `n` samples about their `mean`.
    pub fn check(&self, axes: &Axes, n: u64, mean: &[f64], variance: f64) -> Result<()> {
        /// In a smaller table, one value can hold half of the variance by chance.
        const LARGE_TABLE: f64 = 1000.0;
        /// The gap that sets a code apart, as a multiple of the range of all other values.
        const GAP: f64 = 3.0;
        /// Cell means can make that range wide. But no index with this many values has nine tenths of its variance
        /// in one of them, whatever its unit.
        const MANY_FIBRES: u64 = 50;
        let shape = axes.shape();
        let values = n as f64 * shape.cells() as f64;
        let fibres = (0..shape.order()).map(|mode| n.saturating_mul(shape.fibres(mode) as u64)).min();
        for (side, end) in self.0.iter().enumerate().filter(|_| values >= LARGE_TABLE) {
            let value = SIGNS[side] * end.value;
            let share =
                end.count as f64 * (value - mean[end.cell % mean.len()]).powi(2) / (values * variance);
            // Two values in all are an indicator, whose rarer one rightly holds the variance.
            let others = end.next + self.0[1 - side].value;
            let apart = end.value - end.next > GAP * others && 2.0 * end.count as f64 <= values;
            let alone = end.count == 1 && share > 0.9 && fibres >= Some(MANY_FIBRES);
            let place = if end.count == 1 { "in".into() } else { format!("{} times, as in", end.count) };
            ensure!(
                !(variance > 0.0 && others > 0.0 && share > 0.5 && (apart || alone)),
                NoEstimate,
                [
                    format!("the value {value} ({place} cell "), axes.cell(end.cell),
                    ") holds most of the variance of all samples, so it is likely a code for missing data";
                    "say so with ", Part::set("missing_value", value), " and ", Part::set("missing", "em"), ", or filter its rows out"
                ]
            );
        }
        Ok(())
    }
}
