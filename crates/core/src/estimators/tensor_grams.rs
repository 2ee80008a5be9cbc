//! `tensor_grams`.

use super::{Estimator, Keys, ModelArgument, Reads, Steps};
use crate::options::table::{LABELS, MEAN, MISSING, MISSING_VALUE};
use crate::{GramAccumulator, Shape};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "tensor_grams",
    summary: "The mode Grams of the samples",
    description: "These small statistics can be stored, merged, and fitted by `teralasso` and `gemini`. Given \
                  statistics, it merges them, with the result of one scan of all their rows.",
    example: "SELECT site, tensor_grams(x)['n'] AS n FROM trials GROUP BY site",
    options: &[&MEAN, &MISSING, &MISSING_VALUE, &LABELS],
    keys: Keys::None,
    model: ModelArgument::None,
    reads: Reads::Grams,
    bytes: statistics_bytes,
    steps: Steps::Statistics,
};

/// The sums, the Grams and the copy of them that is returned.
pub(super) fn statistics_bytes(shape: &Shape) -> usize {
    GramAccumulator::bytes_for(shape).saturating_mul(3)
}
