//! `edges`.

use std::sync::LazyLock;

use datafusion::arrow::array::ArrayRef;
use datafusion::error::Result;
use itertools::Itertools;
use kronfusion_arrow::stored::Members;
use kronfusion_core::{Edge, Model};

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
    returns: |_| result(to_array(&[]).data_type().clone()),
    invoke,
};

/// An edge with the labels of its ends.
type Labelled = (Edge, String, String);

fn invoke(call: &Call<'_>) -> Result<ArrayRef> {
    let labelled = |model: &Model, mode: Option<usize>| {
        let label =
            |edge: Edge| (edge, model.axes().label(edge.mode, edge.i), model.axes().label(edge.mode, edge.j));
        model.edges(mode, usize::MAX).into_iter().map(label).collect()
    };
    let lists = match call.args.args.len() {
        1 => {
            (0..call.rows()).map(|row| Ok(call.model(0, row)?.map(|model| labelled(&model, None)))).collect()
        }
        _ => call.per_mode(|model, mode| Ok(labelled(model, Some(mode)))),
    };
    Ok(to_array(&lists?))
}

fn to_array(lists: &[Option<Vec<Labelled>>]) -> ArrayRef {
    Members::list(&lists.iter().map(Option::as_deref).collect_vec(), |members: Members<'_, Labelled>| {
        members
            .add("mode", |(edge, ..)| Some(edge.mode as i64 + 1))
            .add("i", |(edge, ..)| Some(edge.i as i64 + 1))
            .add("j", |(edge, ..)| Some(edge.j as i64 + 1))
            .add("source", |(_, source, _)| Some(source.clone()))
            .add("target", |(_, _, target)| Some(target.clone()))
            .add("partial_correlation", |(edge, ..)| Some(edge.partial_correlation))
    })
}
