//! What each argument of an estimator is for.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use kronfusion_core::{Keys, Method, ModelArgument};

use crate::models;

/// The place of each argument that follows the samples.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Roles {
    pub group: Option<usize>,
    pub unit: Option<usize>,
    pub model: Option<usize>,
    pub options: Option<usize>,
}

impl Roles {
    /// Each argument comes with its type, and with whether it is a constant, if that is known yet.
    ///
    /// A key is never a constant. So text is a unit in a column, and the options as planning leaves them otherwise.
    pub fn of<'a>(
        method: Method,
        arguments: impl Iterator<Item = (&'a DataType, Option<bool>)>,
    ) -> Result<Self> {
        let (estimator, mut roles, mut rest) = (method.estimator(), Self::default(), arguments.enumerate());
        let mut is_sound = rest.next().is_some();
        for (at, (data_type, is_constant)) in rest {
            let is_key = is_constant != Some(true) && !data_type.is_nested();
            let is_text = matches!(data_type, DataType::Utf8View | DataType::Utf8);
            let role = match estimator.keys {
                _ if roles.options.is_some() => None,
                Keys::GroupAndUnit if roles.group.is_none() => is_key.then_some(&mut roles.group),
                _ if estimator.model != ModelArgument::None
                    && roles.model.is_none()
                    && models::is_model(data_type) =>
                {
                    Some(&mut roles.model)
                }
                Keys::Unit | Keys::GroupAndUnit if is_key && roles.unit.is_none() => Some(&mut roles.unit),
                _ => (is_text || matches!(data_type, DataType::Struct(_))).then_some(&mut roles.options),
            };
            is_sound &= role.map(|role| *role = Some(at)).is_some();
        }
        let lacks_model = estimator.model == ModelArgument::Whitening && roles.model.is_none();
        if !is_sound || lacks_model || estimator.keys == Keys::GroupAndUnit && roles.group.is_none() {
            let (syntax, valid) = (estimator.syntax(), method.options().join(", "));
            let keys = if estimator.keys == Keys::None {
                ""
            } else {
                "a key is a column that is not constant, and "
            };
            return plan_err!(
                "the call is {syntax}, where {keys}the options are one struct with any of {valid}"
            );
        }
        Ok(roles)
    }
}
