//! The one place where a column becomes samples.
//!
//! The Arrow type gives one of a few storage [forms](Form). The writer's [`Tag`] and the user's [`Hints`] add
//! the shape and the order of the cells.

mod bytes;
mod lists;
mod sparse;
mod tensors;

use std::fmt;
use std::str::FromStr;

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::datatypes::{DataType, Field};
use itertools::Itertools;
use kronfusion_core::{Axes, Labels, Part, Samples, Shape, Width, bail, ensure};

pub(crate) use self::lists::{Lists, list_sizes};
pub use self::tensors::{Run, Tensors, incomplete};
use crate::{Error, Result, Tag, numbers};

/// The order of the cells in a flat list or in raw bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    /// Row-major: the last index changes fastest.
    #[default]
    C,
    /// Column-major: the first index changes fastest.
    F,
}

/// A stored shape, and the order in which to take its axes.
type Transposition = (Shape, Vec<usize>);

impl FromStr for Order {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "C" | "c" => Ok(Self::C),
            "F" | "f" => Ok(Self::F),
            _ => bail!(Option, "order is 'C' (row-major) or 'F' (column-major), not '{text}'"),
        }
    }
}

/// What a user knows about a column that its file does not say.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Hints {
    /// The shape of a sample.
    pub shape: Option<Shape>,
    /// The order of flat values.
    pub order: Order,
    /// The type of raw little-endian bytes.
    pub dtype: Option<DataType>,
}

/// How a column holds its values.
#[derive(Debug, Clone, PartialEq)]
enum Form {
    /// Lists of numbers, nested to this depth.
    Lists(usize),
    /// A struct of flat `data` and its `shape`.
    Shaped,
    /// Raw values, or `.npy` files.
    Bytes,
    /// A struct of `values` and their flat `indices`.
    Sparse,
    /// The same with a `shape` in each row.
    ShapedSparse,
    /// Spark's `VectorUDT`.
    SparkVector,
    /// Spark's `MatrixUDT`.
    SparkMatrix,
}

impl Form {
    /// The form of a type, and the type of its cells where it tells.
    fn of(data_type: &DataType) -> Option<(Self, Option<DataType>)> {
        let cells = |data_type: &DataType| {
            let (sizes, cells) = list_sizes(data_type);
            (!sizes.is_empty() && numbers::is_number(cells)).then(|| (sizes.len(), cells.clone()))
        };
        match data_type {
            DataType::Binary
            | DataType::LargeBinary
            | DataType::BinaryView
            | DataType::FixedSizeBinary(_) => Some((Self::Bytes, None)),
            DataType::Struct(fields) => {
                let forms: [(Self, &[&str]); 5] = [
                    (Self::Shaped, &["data", "shape"]),
                    (
                        Self::SparkMatrix,
                        &["values", "type", "numRows", "numCols", "colPtrs", "rowIndices", "isTransposed"],
                    ),
                    (Self::SparkVector, &["values", "type", "size", "indices"]),
                    (Self::ShapedSparse, &["values", "indices", "shape"]),
                    (Self::Sparse, &["values", "indices"]),
                ];
                let (form, members) = forms
                    .into_iter()
                    .find(|(_, members)| members.iter().all(|name| fields.find(name).is_some()))?;
                let (_, cells) =
                    cells(fields.find(members[0])?.1.data_type()).filter(|&(depth, _)| depth == 1)?;
                Some((form, Some(cells)))
            }
            other => cells(other).map(|(depth, cells)| (Self::Lists(depth), Some(cells))),
        }
    }
}

/// Reads the samples of a column.
#[derive(Debug, Clone)]
pub struct Layout {
    form: Form,
    cells: Option<DataType>,
    tag: Tag,
    hints: Hints,
    /// The stored shape, where the tag or the type fixes it.
    stored_shape: Option<Shape>,
}

impl Layout {
    /// Whether a column of this type could hold tensors.
    pub fn could_hold(data_type: &DataType) -> bool {
        Form::of(data_type).is_some()
    }

    /// The layout of a field.
    pub fn new(field: &Field, hints: Hints) -> Result<Self> {
        let (form, cells) = Form::of(field.data_type()).ok_or_else(|| {
            Error::input(format!(
                "its type is {}, which holds no tensors; samples are tensors, lists of numbers, bytes, or Spark vectors or matrices",
                field.data_type()
            ))
        })?;
        ensure!(
            form == Form::Bytes || hints.dtype.is_none(),
            Input,
            "dtype is only for raw bytes; leave it out"
        );
        let tag = Tag::of(field)?;
        if let DataType::List(item) | DataType::LargeList(item) | DataType::FixedSizeList(item, _) =
            field.data_type()
        {
            let inner = Tag::of(item)?;
            let flattened =
                inner.stored_shape.is_some_and(|shape| shape.order() > 1) && hints.shape.is_none();
            ensure!(
                !flattened && inner.permutation.is_none(),
                Input,
                "each row is a list of tensors; make each a sample with unnest in SQL, or store a row as one tensor"
            );
        }
        let fixed: Option<Vec<_>> = list_sizes(field.data_type()).0.into_iter().collect();
        let stored_shape = match (&tag.stored_shape, fixed) {
            (Some(shape), _) => Some(shape.clone()),
            (None, Some(sizes)) if sizes.len() > 1 => Some(Shape::new(sizes)?),
            _ => None,
        };
        let layout = Self { cells: cells.or(hints.dtype.clone()), form, tag, hints, stored_shape };
        layout.axes()?;
        Ok(layout)
    }

    /// Whether the values are flat, and nothing says what shape they have.
    pub fn lacks_shape(&self) -> bool {
        let flat = matches!(self.form, Form::Lists(1) | Form::Sparse | Form::SparkVector)
            || self.hints.dtype.is_some();
        flat && self.stored_shape.is_none() && self.hints.shape.is_none()
    }

    /// Fails if the layout [lacks a shape](Self::lacks_shape).
    pub fn require_shape(&self) -> Result<&Self> {
        ensure!(
            !self.lacks_shape(),
            Input,
            [
                "its values are flat and have no shape";
                "give one with ", Part::setting("shape"), ", or in SQL with tensor(x, [3, 4])"
            ]
        );
        Ok(self)
    }

    /// The same layout, with this shape if it lacks one.
    pub fn or_shape(mut self, shape: &Shape) -> Self {
        if self.lacks_shape() {
            self.hints.shape = Some(shape.clone());
        }
        self
    }

    /// The shape, names and labels, if they are known before any row is read.
    pub fn axes(&self) -> Result<Option<Axes>> {
        match (&self.stored_shape, &self.hints.shape) {
            (Some(stored), _) => Ok(Some(self.arrange(stored)?.0)),
            (None, Some(shape)) => {
                // Columns of lists that were stacked are labelled before the length of the lists is known.
                let labels = self.tag.labels.as_ref().and_then(|labels| {
                    let d = labels.first()?.len();
                    regrouped(labels, &Shape::new([d, shape.cells().checked_div(d)?]).ok()?, shape)
                });
                Ok(Some(Axes::from(shape.clone()).with_labels(labels)?))
            }
            (None, None) => Ok(None),
        }
    }

    /// Whether it takes the tag to tell which cell a value belongs to. An expression may drop a tag.
    pub fn leans_on_tag(&self) -> bool {
        self.tag.permutation.is_some() || self.tag.index_steps
    }

    /// The width that holds every value.
    pub fn width(&self) -> Width {
        self.cells.as_ref().map_or(Width::F64, numbers::width)
    }

    /// The relative rounding error of the values, where it is known before any row is read.
    pub fn rounding(&self) -> Option<f64> {
        self.tag.rounding.or(self.cells.as_ref().map(numbers::rounding))
    }

    /// Reads every row that is not null.
    pub fn read(&self, array: &ArrayRef) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        let rows = array
            .logical_nulls()
            .map_or_else(|| (0..array.len()).collect_vec(), |valid| valid.valid_indices().collect());
        let array = match array.logical_nulls().filter(|valid| valid.null_count() > 0) {
            Some(valid) => arrow::compute::filter(array, &BooleanArray::new(valid.into_inner(), None))?,
            None => array.clone(),
        };
        let mut emit = |found: Found| {
            match found {
                Found::Hole(row) => tensors.holes.push(rows[row]),
                Found::Samples(first, stored) => {
                    let rows = rows[first..first + stored.len()].to_vec();
                    let (axes, samples) = self.interpret(stored).map_err(|error| error.at(first))?;
                    tensors.runs.push(Run { rows, axes, samples });
                }
            }
            Ok(())
        };
        let flat_shape = self.stored_shape.as_ref().or(self.hints.shape.as_ref());
        let outcome = match self.form {
            _ if array.is_empty() => Ok(()),
            Form::Lists(_) => lists::read(&array, &mut emit),
            Form::Shaped => lists::read_shaped(&array, &mut emit),
            Form::Bytes => bytes::read(&array, self.hints.dtype.as_ref(), &mut emit),
            Form::Sparse | Form::ShapedSparse => {
                sparse::read_indexed(&array, flat_shape, self.tag.index_steps, &mut emit)
            }
            Form::SparkVector => sparse::read_vectors(&array, flat_shape, &mut emit),
            Form::SparkMatrix => sparse::read_matrices(&array, &mut emit),
        };
        outcome.map_err(|error| error.map_row(|row| rows[row]))?;
        Ok(tensors)
    }

    /// Samples as a form found them, in their logical shape.
    fn interpret(&self, found: Samples) -> Result<(Axes, Samples)> {
        let stored = self.stored_shape.as_ref().unwrap_or(found.shape());
        check_fit(found.shape(), stored, |_, _| false)?;
        let (axes, transposition) = self.arrange(stored)?;
        let rounding = self.tag.rounding.unwrap_or(found.rounding());
        let samples = match transposition {
            Some((stored, modes)) => found.reshaped(stored)?.transposed(&modes)?,
            None => found,
        };
        let samples = samples.reshaped(axes.shape().clone())?.with_rounding(rounding);
        Ok((axes, samples))
    }

    /// The axes of samples that are stored in this shape, and the transposition that leads there.
    fn arrange(&self, stored: &Shape) -> Result<(Axes, Option<Transposition>)> {
        let order = self.tag.permutation.as_ref().map_or(stored.order(), Vec::len);
        ensure!(
            order == stored.order(),
            Input,
            "a sample has shape {stored}, but the tag permutes {order} modes"
        );
        let own = Shape::new(self.tag.logical(stored.sizes()))?;
        let mut transposition = self.tag.permutation.clone().map(|modes| (stored.clone(), modes));
        let shape = self.hints.shape.as_ref().unwrap_or(&own);
        check_fit(&own, shape, only_regroups)?;
        if self.hints.order == Order::F {
            ensure!(
                own.order() == 1,
                Input,
                "order F is only for flat values, but these have shape {own}; leave it out"
            );
            transposition =
                Some((Shape::new(shape.sizes().iter().rev().copied())?, (0..shape.order()).rev().collect()));
        }
        let mut axes = Axes::from(shape.clone());
        if *shape == own {
            axes = axes.with_names(self.tag.names.clone())?;
        }
        let axes =
            axes.with_labels(self.tag.labels.as_ref().and_then(|labels| regrouped(labels, &own, shape)))?;
        Ok((axes, transposition))
    }
}

/// Fails unless values of shape `found` are flat and as many as `wanted` has cells, the same shape, or `akin`.
fn check_fit(found: &Shape, wanted: &Shape, akin: impl Fn(&Shape, &Shape) -> bool) -> Result<()> {
    let (values, cells) = (found.cells(), wanted.cells());
    ensure!(
        found.order() > 1 || values == cells,
        Input,
        "a sample has {values} values, but shape {wanted} has {cells} cells"
    );
    ensure!(
        found.order() == 1 || found == wanted || akin(found, wanted),
        ShapesDiffer,
        "shapes differ: a sample has shape {found}, not {wanted}"
    );
    Ok(())
}

/// The labels of those modes of shape `from` that are still whole modes when it is read as shape `to`, if any are.
fn regrouped(labels: &Labels, from: &Shape, to: &Shape) -> Option<Labels> {
    if labels.iter().map(Vec::len).eq(to.sizes().iter().copied()) || from == to && labels.len() > 1 {
        return Some(labels.clone());
    }
    let of_mode = |mode: usize| {
        let same =
            |&old: &usize| (from.sizes()[old], from.stride(old)) == (to.sizes()[mode], to.stride(mode));
        (0..from.order()).find(same).and_then(|old| labels.get(old)).cloned().unwrap_or_default()
    };
    Some((0..to.order()).map(of_mode).collect::<Labels>())
        .filter(|kept| kept.iter().any(|mode| !mode.is_empty()))
}

/// Whether one shape only splits modes of the other. 3x20 may be read as 3x4x5, but 3x4 never as 4x3.
fn only_regroups(a: &Shape, b: &Shape) -> bool {
    let cuts = |shape: &Shape| (0..shape.order()).map(|mode| shape.stride(mode)).collect_vec();
    let within = |a: &Shape, b: &Shape| cuts(a).iter().all(|cut| *cut == b.cells() || cuts(b).contains(cut));
    a.cells() == b.cells() && (within(a, b) || within(b, a))
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.form {
            Form::Lists(_) if self.tag.stored_shape.is_some() => "tagged tensor",
            Form::Lists(1) => "flat list",
            Form::Lists(_) => "nested lists",
            Form::Shaped => "variable-shape tensor",
            Form::Bytes => "bytes",
            Form::Sparse | Form::ShapedSparse => "sparse tensor",
            Form::SparkVector => "Spark vector",
            Form::SparkMatrix => "Spark matrix",
        })?;
        self.cells.iter().try_for_each(|cells| write!(f, " of {cells}"))
    }
}

/// What a form finds in an array without null rows.
enum Found {
    /// Consecutive rows from this one on, in the shape they are stored in.
    Samples(usize, Samples),
    /// A row with a null cell.
    Hole(usize),
}

/// Receives what a form finds, in the order of the rows.
type Emit<'a> = &'a mut dyn FnMut(Found) -> Result<()>;
