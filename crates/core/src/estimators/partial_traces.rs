//! `partial_traces`.

use super::{Estimator, Keys, ModelArgument, Reads, Steps};
use crate::options::table::{LABELS, MEAN, MISSING, MISSING_VALUE};

pub(super) static ESTIMATOR: Estimator = Estimator {
    name: "partial_traces",
    summary: "The mode Grams of the samples after whitening by a product model",
    description: "Each mode of the centred samples is multiplied by the symmetric root of the model's factor. The \
                  results are all the identity at the maximum-likelihood model. `mean` defaults to the one that the \
                  model was fitted with. A row whose model is NULL is skipped.",
    example: "SELECT partial_traces(x, (SELECT model FROM fitted))['gram'][1] FROM trials",
    options: &[&MEAN, &MISSING, &MISSING_VALUE, &LABELS],
    keys: Keys::None,
    model: ModelArgument::Whitening,
    reads: Reads::Grams,
    bytes: super::tensor_grams::statistics_bytes,
    steps: Steps::Statistics,
};
