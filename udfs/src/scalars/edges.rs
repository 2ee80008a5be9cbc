//! `edges`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::error::Result;
use kronfusion_arrow::stored::edge_lists;
use kronfusion_core::Model;

use crate::arguments::Doc;
use crate::scalar::{Call, Spec, Takes, result};

const DOC: Doc = Doc {
    syntax: "edges(model [, mode])",
    description: "The nonzero partial correlations of one mode or of all, strongest first: a list of \
                  `{mode, i, j, source, target, partial_correlation}` with i < j. `source` and `target` \
                  are the labels of i and j, or else their numbers.",
    example: "SELECT e['source'], e['target'] FROM (SELECT unnest(edges(model, 1)) AS e FROM fitted) LIMIT 3",
};

pub(crate) static SPEC: Spec = Spec {
    name: "edges",
    doc: LazyLock::new(|| DOC.build()),
    takes: &[Takes::Model, Takes::Integer],
    arity: 1..=2,
    returns: |_| result(edge_lists(&[]).data_type().clone()),
    invoke,
};

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let labelled = |model: &Model, mode: Option<usize>| (model.axes().clone(), model.edges(mode, usize::MAX));
    let lists = match call.args.args.len() {
        1 => {
            (0..call.rows()).map(|row| Ok(call.model(0, row)?.map(|model| labelled(&model, None)))).collect()
        }
        _ => call.per_mode(|model, mode| Ok(labelled(model, Some(mode)))),
    };
    Ok(edge_lists(&lists?))
}
