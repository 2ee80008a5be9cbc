//! `teralasso_path`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use itertools::Itertools;
use kronfusion_arrow::stored::Members;
use kronfusion_core::{Fit, Method, teralasso_path};

use crate::arguments::Doc;
use crate::estimator::{ModelArgument, Spec};

const DOC: Doc = Doc {
    syntax: "teralasso_path(x or grams [, options])",
    description: "A list of `{rho, edges, score, model}`, one for each penalty that `teralasso` would try, \
                  from the empty graph on. The score is a BIC, so lower is better. Options: `tol`, `mean`, \
                  `missing`, `labels`.",
    example: "SELECT p['edges'], p['score'] FROM (SELECT unnest(teralasso_path(x)) AS p FROM trials)",
};

pub(crate) static SPEC: Spec = Spec {
    method: Method::TeraLassoPath,
    model: ModelArgument::None,
    doc: LazyLock::new(|| DOC.build()),
    returns: || to_array(&[]).data_type().clone(),
    evaluate: |groups| {
        Ok(to_array(&groups.with_grams(|grams, options, job| teralasso_path(&grams, options, job))?))
    },
};

fn to_array(paths: &[Option<Vec<Fit>>]) -> ArrayRef {
    Members::list(&paths.iter().map(Option::as_deref).collect_vec(), |members: Members<'_, Fit>| {
        members
            .add("rho", |fit| fit.rho.clone())
            .add("edges", |fit| Some(fit.path.first()?.edges.iter().map(|&edges| edges as i64).collect_vec()))
            .add("score", |fit| Some(fit.path.first()?.score))
            .add_whole("model")
    })
}
