//! The scalar functions, one a file.

pub(crate) mod cells;
pub(crate) mod edges;
pub(crate) mod fisher_rao;
pub(crate) mod impute;
pub(crate) mod kl_divergence;
pub(crate) mod log_likelihood;
pub(crate) mod mahalanobis;
pub(crate) mod mode_covariance;
pub(crate) mod precision_factor;
pub(crate) mod product_model;
pub(crate) mod relative_error;
pub(crate) mod sample_tensor;
pub(crate) mod scores;
pub(crate) mod select;
pub(crate) mod sum_model;
pub(crate) mod sylvester_model;
pub(crate) mod tensor;
pub(crate) mod tensor_stack;
pub(crate) mod thompson;
pub(crate) mod whiten;

pub(crate) static ALL: [&crate::scalar::Spec; 17] = [
    &tensor::SPEC,
    &tensor_stack::SPEC,
    &product_model::SPEC,
    &sum_model::SPEC,
    &sylvester_model::SPEC,
    &precision_factor::SPEC,
    &mode_covariance::SPEC,
    &edges::SPEC,
    &log_likelihood::SPEC,
    &mahalanobis::SPEC,
    &whiten::SPEC,
    &impute::SPEC,
    &sample_tensor::SPEC,
    &fisher_rao::SPEC,
    &thompson::SPEC,
    &kl_divergence::SPEC,
    &relative_error::SPEC,
];
