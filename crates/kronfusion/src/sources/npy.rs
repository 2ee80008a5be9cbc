//! `.npy` files, whose first axis counts the samples.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, RecordBatch};
use datafusion::arrow::buffer::MutableBuffer;
use datafusion::arrow::datatypes::Schema;
use datafusion::common::{exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::execution::runtime_env::RuntimeEnv;
use itertools::Itertools;
use kronfusion_arrow::{Npy, Strided};
use kronfusion_core::Shape;
use kronfusion_udfs::execution::OrFail;
use parking_lot::Mutex;

use super::kept::{blocking, read_at};
use super::{Kept, Memory};
use crate::store::Object;

/// A remote file is fetched, and a column-major one is turned, in blocks of this size.
const BLOCK_BYTES: usize = 8 << 20;

struct Array {
    npy: Npy,
    rows: usize,
    shape: Shape,
    object: Object,
    /// The copy of a remote file. Each read of a local one opens it anew, so that threads need not take turns.
    copy: Option<Mutex<File>>,
}

impl Array {
    /// An array of exactly the shape `whole` is one sample.
    async fn open(object: Object, whole: Option<&Shape>) -> Result<Self> {
        let blame = |error: kronfusion_arrow::Error| exec_datafusion_err!("{}: {error}", object.name());
        let head = object.read(0..object.size().min(Npy::MOST_HEADER_BYTES as u64)).await?;
        let npy = Npy::parse(&head).map_err(blame)?;
        npy.expect_bytes(object.size() - npy.header_bytes as u64).map_err(blame)?;
        let (rows, shape) = match (Shape::new(npy.sizes.iter().copied()), &npy.sizes[..]) {
            (Ok(shape), _) if Some(&shape) == whole => (1, shape),
            (_, [rows, sizes @ ..]) if !sizes.is_empty() => {
                (*rows as usize, Shape::new(sizes.iter().copied()).map_err(|error| blame(error.into()))?)
            }
            (_, sizes) => {
                return exec_err!(
                    "{}: an array of samples has shape (n, d_1, …, d_L), not {sizes:?}",
                    object.name()
                );
            }
        };
        let mut copy = (!object.is_local()).then(tempfile::tempfile).transpose()?;
        if let Some(copy) = &mut copy {
            for start in (0..object.size()).step_by(BLOCK_BYTES) {
                copy.write_all(&object.read(start..object.size().min(start + BLOCK_BYTES as u64)).await?)?;
            }
        }
        Ok(Self { npy, rows, shape, object, copy: copy.map(Mutex::new) })
    }

    fn row_bytes(&self) -> usize {
        self.shape.cells() * self.npy.value_bytes()
    }

    fn samples(&self, rows: Range<usize>) -> Result<Strided> {
        let (size, shape) = (self.npy.value_bytes(), &self.shape);
        let mut bytes = MutableBuffer::from_len_zeroed(rows.len() * self.row_bytes());
        let (first, run) = if self.npy.column_major {
            (rows.start * size, rows.len() * size)
        } else {
            (rows.start * self.row_bytes(), bytes.len())
        };
        let run = if rows.len() == self.rows { bytes.len() } else { run };
        let mut read = |file: &mut File| {
            let starts = (self.npy.header_bytes + first..).step_by((self.rows * size).max(1));
            bytes
                .chunks_mut(run.max(1))
                .zip(starts)
                .try_for_each(|(bytes, start)| read_at(file, start as u64, bytes))
        };
        match &self.copy {
            Some(copy) => read(&mut copy.lock())?,
            None => read(&mut self.object.open_local()?)?,
        }
        let strides = match self.npy.column_major {
            true => [1, rows.len()]
                .into_iter()
                .chain(shape.sizes().iter().copied())
                .scan(1, |stride, size| {
                    *stride *= size;
                    Some(*stride)
                })
                .take(shape.order() + 1)
                .collect_vec(),
            false => {
                [shape.cells()].into_iter().chain((0..shape.order()).map(|mode| shape.stride(mode))).collect()
            }
        };
        self.npy
            .values(bytes)
            .and_then(|values| Strided::new(values, rows.len(), shape.clone().into(), &strides))
            .or_fail()
    }

    fn read(&self, rows: Range<usize>) -> Result<ArrayRef> {
        self.samples(rows.clone())?.read(0..rows.len()).or_fail()
    }
}

/// The samples of some files in turn, as the column `x`.
pub(super) async fn open(
    name: &str,
    objects: Vec<Object>,
    whole: Option<&Shape>,
    runtime: &RuntimeEnv,
) -> Result<Memory> {
    let (mut arrays, mut chunks) = (Vec::<Array>::new(), Vec::<Range<usize>>::new());
    for object in objects {
        let (array, start) = (Array::open(object, whole).await?, chunks.last().map_or(0, |last| last.end));
        if let Some(first) = arrays
            .first()
            .filter(|first| (&first.shape, &first.npy.dtype) != (&array.shape, &array.npy.dtype))
        {
            let [ours, theirs] = [&array, first].map(|array| {
                format!("{} has {} samples of shape {}", array.object.name(), array.npy.dtype, array.shape)
            });
            return exec_err!("{ours}, but {theirs}; save them alike");
        }
        chunks.push(start..start + array.rows);
        arrays.push(array);
    }
    let (schema, row_bytes) =
        (Arc::new(Schema::new(vec![arrays[0].samples(0..0)?.field("x")])), arrays[0].row_bytes());
    if arrays.iter().any(|array| array.npy.column_major) {
        // Each cell of such samples takes a read of its own, so they are turned once and kept.
        let mut kept = Kept::new(schema, runtime);
        let turn = move || {
            for (array, start) in arrays.iter().flat_map(|array| {
                (0..array.rows).step_by(BLOCK_BYTES.div_ceil(row_bytes)).map(move |start| (array, start))
            }) {
                let block = array.read(start..array.rows.min(start + BLOCK_BYTES.div_ceil(row_bytes)))?;
                kept.push(RecordBatch::try_new(Arc::clone(&kept.schema), vec![block])?)?;
            }
            Ok(kept)
        };
        return Memory::of_kept(name, blocking(turn).await?);
    }
    Ok(Memory::new(name, schema, chunks.clone(), row_bytes, move |rows| {
        let at = chunks.partition_point(|chunk| chunk.end <= rows.start);
        Ok(vec![arrays[at].read(rows.start - chunks[at].start..rows.end - chunks[at].start)?])
    }))
}
