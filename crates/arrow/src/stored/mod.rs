//! The structs that statistics and models are stored in. `docs/formats.md` describes their fields.
//!
//! Readers find fields by name and cast them, so a file still opens after a trip through another tool.

mod columns;
mod grams;
mod model;
mod outcome;
mod state;
mod tests;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use itertools::Itertools;
use kronfusion_core::{Axes, Shape, ensure};

pub use self::columns::{Column, Members, Record};
pub use self::outcome::outcomes;
pub use self::state::{read_state, states};
pub use self::tests::{edge_lists, read_pairs, read_predictions, read_tests};
use crate::{Error, Result};

/// A value that is kept as one row of a struct.
pub trait Stored: Sized {
    /// What users call it.
    const NAME: &str;
    /// The version of its format that is written. Every earlier one is read.
    const VERSION: i64 = 1;
    /// Members that tell its struct from others.
    const MARKS: &[&str];

    /// Adds a member for each field.
    fn write(members: Members<'_, Self>) -> Members<'_, Self>;

    /// Reads one row, and checks it.
    fn read(record: &Record<'_>) -> Result<Self>;

    /// The struct array of these rows.
    fn to_array(rows: &[Option<Self>]) -> ArrayRef {
        Arc::new(Self::write(Members::new(&rows.iter().map(Option::as_ref).collect_vec())).finish())
    }

    /// The type of that array.
    fn data_type() -> DataType {
        Self::to_array(&[]).data_type().clone()
    }

    /// Whether a column of this type holds such values.
    fn is(data_type: &DataType) -> bool {
        matches!(data_type, DataType::Struct(fields) if Self::MARKS.iter().all(|mark| fields.find(mark).is_some()))
    }

    /// Reads one row of an array, which is `None` if it is null.
    fn from_row(array: &ArrayRef, row: usize) -> Result<Option<Self>> {
        if array.data_type().is_null() || array.is_null(row) {
            return Ok(None);
        }
        ensure!(
            Self::is(array.data_type()),
            Input,
            "expected {}, but got a value of type {}",
            Self::NAME,
            array.data_type()
        );
        let record = Record::new(array, row);
        let version = record.optional::<i64>("version")?.unwrap_or(1);
        ensure!(
            version <= Self::VERSION,
            Input,
            "{} of format version {version} cannot be read by this release, which knows version {}; upgrade kronfusion",
            Self::NAME,
            Self::VERSION
        );
        let value = if version < 1 {
            Err(Error::input(format!("version is {version}")))
        } else {
            Self::read(&record)
        };
        value.map(Some).map_err(|error| {
            Error::input(
                error.into_cause().message().after(format!("expected {}, but it is malformed: ", Self::NAME)),
            )
            .at(row)
        })
    }
}

impl<T: Stored> Members<'_, T> {
    /// The members that say what the samples were.
    fn axes(self, axes: impl Fn(&T) -> &Axes) -> Self {
        self.add("version", |_| Some(T::VERSION))
            .add("shape", |row| Some(axes(row).shape().sizes().iter().map(|&d| d as i64).collect_vec()))
            .add("mode_names", |row| axes(row).names().map(<[_]>::to_vec))
            .add("labels", |row| axes(row).labels().map(<[_]>::to_vec))
    }
}

impl Record<'_> {
    fn axes(&self) -> Result<Axes> {
        let axes = Axes::from(Shape::new(self.required::<Vec<i64>>("shape")?)?);
        let (names, labels) =
            (self.optional::<Vec<String>>("mode_names")?, self.optional::<Vec<Vec<String>>>("labels")?);
        Ok(axes.with_names(names.map(Into::into))?.with_labels(labels.map(Into::into))?)
    }

    /// A member that counts something, which is 0 if it is absent.
    fn count(&self, name: &str) -> Result<u64> {
        let count = self.optional::<i64>(name)?.unwrap_or(0);
        u64::try_from(count).map_err(|_| Error::input(format!("{name} is {count}")))
    }

    fn matrices(&self, name: &str) -> Result<Vec<kronfusion_core::Matrix>> {
        let square = |entries: &Vec<f64>| {
            kronfusion_core::square_matrix(entries)
                .ok_or_else(|| Error::input(format!("{name} has a matrix that is not square")))
        };
        self.required::<Vec<Vec<f64>>>(name)?.iter().map(square).collect()
    }
}

/// Symmetric matrices as lists of rows, which is how SQL takes and gives them.
pub fn matrix_rows(matrices: &[Option<kronfusion_core::Matrix>]) -> ArrayRef {
    let rows = |matrix: &kronfusion_core::Matrix| {
        (0..matrix.ncols()).map(|j| matrix.col_as_slice(j).to_vec()).collect_vec()
    };
    Vec::array(matrices.iter().map(|matrix| matrix.as_ref().map(rows)).collect())
}
