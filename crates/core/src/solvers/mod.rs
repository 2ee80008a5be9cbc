//! The iterations that turn statistics into factors.

mod anderson;
pub(crate) mod em;
pub(crate) mod flip_flop;
pub(crate) mod graph;
pub(crate) mod sparse;
pub(crate) mod sylvester;
pub(crate) mod teralasso;
pub(crate) mod tlasso;

use crate::Result;

/// Where in a range a function with one minimum has it, to within `width`. A tie goes to the greater point.
pub(crate) fn golden_section(
    range: std::ops::Range<f64>,
    width: f64,
    mut loss: impl FnMut(f64) -> Result<f64>,
) -> Result<f64> {
    const SHARE: f64 = 0.618_033_988_749_895;
    let (mut low, mut high) = (range.start, range.end);
    let mut at = |x: f64| loss(x).map(|loss| (x, loss));
    let (mut right, mut left) = (at(low + SHARE * (high - low))?, at(high - SHARE * (high - low))?);
    while high - low > width {
        if left.1 < right.1 {
            (high, right) = (right.0, left);
            left = at(high - SHARE * (high - low))?;
        } else {
            (low, left) = (left.0, right);
            right = at(low + SHARE * (high - low))?;
        }
    }
    Ok(if left.1 < right.1 { left.0 } else { right.0 })
}

/// A tuned number to so many digits, so that the route to it does not show in the model.
pub(crate) fn rounded(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}
