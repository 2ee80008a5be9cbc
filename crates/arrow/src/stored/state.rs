//! The state of any pass, as a column. It never outlives a query, so it is no stored format.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray};
use arrow::buffer::{Buffer, OffsetBuffer};
use bytes::Bytes;
use itertools::Itertools;
use kronfusion_core::State;

use super::{Members, Record};
use crate::Result;
use crate::numbers::share;

/// The most bytes in one view. One batch of samples may take several.
const VIEW: usize = 1 << 30;

/// The array of these states.
pub fn states(rows: &[Option<State>]) -> ArrayRef {
    let views = |bytes: &Bytes| {
        (0..bytes.len())
            .step_by(VIEW)
            .map(|start| bytes.slice(start..bytes.len().min(start + VIEW)))
            .collect_vec()
    };
    let summaries = match rows {
        [Some(only)] => {
            let offsets = OffsetBuffer::from_lengths([only.summary.len()]);
            LargeBinaryArray::new(offsets, Buffer::from(only.summary.clone()), None)
        }
        _ => rows.iter().map(|row| row.as_ref().map(|state| &state.summary[..])).collect(),
    };
    let rows = rows.iter().map(Option::as_ref).collect_vec();
    let members = Members::new(&rows).add_array("summary", Arc::new(summaries));
    Arc::new(members.add("shared", |state| Some(state.shared.iter().map(views).collect_vec())).finish())
}

/// One row of such an array. Nothing is copied.
pub fn read_state(array: &ArrayRef, row: usize) -> Result<Option<State>> {
    if array.is_null(row) {
        return Ok(None);
    }
    let summaries = array.as_struct().column(0).as_binary::<i64>();
    let (start, length) = (summaries.value_offsets()[row] as usize, summaries.value_length(row) as usize);
    let whole =
        |mut views: Vec<Bytes>| if views.len() == 1 { views.remove(0) } else { views.concat().into() };
    Ok(Some(State {
        summary: share(summaries.values().slice_with_length(start, length)),
        shared: Record::new(array, row).required::<Vec<_>>("shared")?.into_iter().map(whole).collect(),
    }))
}
