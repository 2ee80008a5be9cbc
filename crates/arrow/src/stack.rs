//! Wide tables: several columns as the first mode of one tensor.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{Field, FieldRef};
use itertools::Itertools;
use kronfusion_core::{Axes, Real, Samples, Shape, Width, ensure};

use crate::{Error, Hints, Layout, Result, Run, Tensors, numbers, tensor};

/// Reads columns of numbers as a vector, or columns of tensors as a tensor with one more mode.
#[derive(Debug)]
pub struct Stack {
    fields: Vec<FieldRef>,
    /// Empty if the columns are numbers.
    layouts: Vec<Layout>,
}

impl Stack {
    /// The stack of at least one column.
    pub fn new(fields: &[FieldRef]) -> Result<Self> {
        let layout = |field: &FieldRef| {
            Layout::new(field, Hints::default()).map_err(|error| error.in_column(field.name()))
        };
        let (numbers, others): (Vec<_>, Vec<_>) =
            fields.iter().partition(|field| numbers::is_number(field.data_type()));
        if let (Some(number), Some(other)) = (numbers.first(), others.first()) {
            let (number, name, data_type) = (number.name(), other.name(), other.data_type());
            return Err(Error::input(format!(
                "column \"{number}\" has numbers, but column \"{name}\" has {data_type}; choose columns of one kind"
            )));
        }
        Ok(Self { fields: fields.to_vec(), layouts: others.into_iter().map(layout).try_collect()? })
    }

    fn width(&self) -> Width {
        let narrow = match &self.layouts[..] {
            [] => self.fields.iter().all(|field| numbers::width(field.data_type()) == Width::F32),
            layouts => layouts.iter().all(|layout| layout.width() == Width::F32),
        };
        if narrow { Width::F32 } else { Width::F64 }
    }

    /// The field of the result.
    pub fn field(&self) -> Result<Field> {
        let shapes: Vec<_> =
            self.layouts.iter().map(Layout::axes).map_ok(|axes| Some(axes?.shape().clone())).try_collect()?;
        let axes = match shapes.first() {
            Some(None) => None,
            inner => Some(Axes::from(self.shape(inner.and_then(Option::as_ref))?)),
        };
        let roundings = self.layouts.iter().filter_map(Layout::rounding);
        let roundings = roundings.chain(self.fields.iter().map(|field| numbers::rounding(field.data_type())));
        let name = self
            .fields
            .iter()
            .map(|field| field.name())
            .enumerate()
            .filter(|&(at, _)| at == 0 || at + 1 == self.fields.len());
        let field = tensor::field(&name.map(|(_, name)| name).join(" to "), axes.as_ref(), self.width());
        Ok(tensor::with_rounding(field, roundings.reduce(f64::max)))
    }

    fn shape(&self, inner: Option<&Shape>) -> Result<Shape> {
        Ok(Shape::new([self.fields.len()].iter().chain(inner.map_or(&[][..], Shape::sizes)).copied())?)
    }

    /// Reads one array for each column. A row is null where all of them are, and a hole where some are.
    pub fn read(&self, columns: &[ArrayRef]) -> Result<Tensors> {
        let rows = columns.first().map_or(0, Array::len);
        let nulls = |row: usize| columns.iter().filter(|column| column.is_null(row)).count();
        let nullable = columns.iter().any(|column| column.null_count() > 0);
        let mut present =
            (0..rows).map(|row| if nullable { nulls(row) < columns.len() } else { true }).collect_vec();
        let mut holes = (0..rows).filter(|&row| nullable && present[row] && nulls(row) > 0).collect_vec();

        let (mut parts, mut inner) = (Vec::new(), None::<Shape>);
        for (at, column) in columns.iter().enumerate() {
            let Some(layout) = self.layouts.get(at) else {
                parts.push(vec![(Vec::new(), numbers::samples(column, Shape::new([1])?)?)]);
                continue;
            };
            let tensors = layout.read(column).map_err(|error| error.in_column(self.fields[at].name()))?;
            for run in &tensors.runs {
                let agrees =
                    inner.get_or_insert_with(|| run.samples.shape().clone()).expect(run.samples.shape());
                agrees
                    .map_err(|error| Error::from(error).at(run.rows[0]).in_column(self.fields[at].name()))?;
            }
            holes.extend(tensors.holes);
            parts.push(tensors.runs.into_iter().map(|run| (run.rows, run.samples)).collect());
        }
        holes = holes.into_iter().sorted().dedup().collect();
        holes.iter().for_each(|&row| present[row] = false);
        let whole = present.iter().positions(|&present| present).collect_vec();
        if whole.is_empty() {
            return Ok(Tensors { runs: Vec::new(), holes });
        }
        let shape = self.shape(inner.as_ref())?;
        ensure!(
            rows.saturating_mul(shape.cells()) <= kronfusion_core::MAX_CELLS,
            Input,
            "a batch of shape {shape} is too large"
        );
        let all = match self.width() {
            Width::F32 => interleave(&parts, &shape, rows, |samples| {
                bytemuck::cast_slice::<u8, f32>(samples.bytes()).into()
            }),
            Width::F64 => interleave(&parts, &shape, rows, |samples| samples.to_f64().into()),
        }?;
        let samples = if whole.len() == rows { all } else { all.take(&whole) };
        Ok(Tensors { runs: vec![Run { rows: whole, axes: shape.into(), samples }], holes })
    }
}

/// For each column, its runs with their rows. No rows stand for all of them.
type Parts = [Vec<(Vec<usize>, Samples)>];

fn interleave<T: Real>(
    parts: &Parts,
    shape: &Shape,
    rows: usize,
    values: impl Fn(&Samples) -> std::borrow::Cow<'_, [T]>,
) -> Result<Samples> {
    let (p, size) = (shape.cells(), shape.fibres(0));
    let mut stacked = vec![T::zeroed(); rows * p];
    // A few columns at a time fill whole cache lines.
    for (group, columns) in parts.chunks(16).enumerate() {
        let runs = columns
            .iter()
            .enumerate()
            .flat_map(|(at, runs)| runs.iter().map(move |run| ((16 * group + at) * size, run)));
        let (numbers, tensors): (Vec<_>, Vec<_>) =
            runs.map(|(at, (rows, samples))| (at, rows, values(samples))).partition(|run| run.1.is_empty());
        for (row, sample) in stacked.chunks_mut(p).enumerate().filter(|_| !numbers.is_empty()) {
            numbers.iter().for_each(|(at, _, values)| sample[*at] = values[row]);
        }
        for (at, rows, values) in &tensors {
            rows.iter()
                .zip(values.chunks(size))
                .for_each(|(row, part)| stacked[row * p + at..][..size].copy_from_slice(part));
        }
    }
    Ok(Samples::new(shape.clone(), stacked)?)
}
