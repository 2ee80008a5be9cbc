//! Wide tables: several columns as the first mode of one tensor.

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::{Field, FieldRef};
use itertools::Itertools;
use kronfusion_core::{Axes, Real, Samples, Shape, Width, ensure};

use crate::{Error, Hints, Layout, Result, Run, Tag, Tensors, numbers, tensor};

/// Reads columns of numbers as a vector, or columns of tensors as a tensor with one more mode.
#[derive(Debug)]
pub struct Stack {
    fields: Vec<FieldRef>,
    /// Empty if the columns are numbers.
    layouts: Vec<Layout>,
}

impl Stack {
    /// The stack of at least one column. Their names label the first mode.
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
        let axes = match self.layouts.first().map(Layout::axes).transpose()? {
            Some(None) => None,
            inner => Some(self.axes(inner.flatten().as_ref())?),
        };
        let roundings = self.fields.iter().map(|field| tensor::rounding(field));
        let name = self
            .fields
            .iter()
            .map(|field| field.name())
            .enumerate()
            .filter(|&(at, _)| at == 0 || at + 1 == self.fields.len());
        let mut field = tensor::field(&name.map(|(_, name)| name).join(" to "), axes.as_ref(), self.width());
        if let Some(names) = self.names().filter(|_| axes.is_none()) {
            field.set_metadata(Tag { labels: Some([names].into()), ..Tag::default() }.without_shape());
        }
        Ok(tensor::with_rounding(field, roundings.reduce(f64::max)))
    }

    /// The labels of the first mode, unless the columns have no names of their own.
    fn names(&self) -> Option<Vec<String>> {
        Some(self.fields.iter().map(|field| field.name().clone()).collect_vec())
            .filter(|names| names.iter().all_unique())
    }

    /// The axes of the result, given those of a column.
    fn axes(&self, inner: Option<&Axes>) -> Result<Axes> {
        let sizes = inner.map_or(&[][..], |inner| inner.shape().sizes());
        let axes = Axes::from(Shape::new([self.fields.len()].iter().chain(sizes).copied())?);
        let (own, others) = (self.names(), inner.and_then(Axes::labels));
        let known = own.is_some() || others.is_some();
        let others = others.map_or_else(|| vec![Vec::new(); sizes.len()], <[_]>::to_vec);
        Ok(axes.with_labels(known.then(|| [own.unwrap_or_default()].into_iter().chain(others).collect()))?)
    }

    /// Reads one array for each column. A row is null where all of them are, and has NaN where some are.
    pub fn read(&self, columns: &[ArrayRef]) -> Result<Tensors> {
        let rows = columns.first().map_or(0, Array::len);
        let nulls = |row: usize| columns.iter().filter(|column| column.is_null(row)).count();
        let nullable = columns.iter().any(|column| column.null_count() > 0);
        let mut present =
            (0..rows).map(|row| if nullable { nulls(row) < columns.len() } else { true }).collect_vec();
        let mut holes = Vec::new();

        let (mut parts, mut inner) = (Vec::new(), None::<Axes>);
        for (at, column) in columns.iter().enumerate() {
            let Some(layout) = self.layouts.get(at) else {
                parts.push(vec![(Vec::new(), numbers::samples(column, Shape::new([1])?)?)]);
                continue;
            };
            let name = self.fields[at].name();
            let mut tensors = layout.read(column).map_err(|error| error.in_column(name))?;
            for run in &mut tensors.runs {
                let alignment = run.axes.alignment(inner.get_or_insert_with(|| run.axes.clone()));
                if let Some(alignment) =
                    alignment.map_err(|error| Error::from(error).at(run.rows[0]).in_column(name))?
                {
                    run.samples = alignment.samples(&run.samples)?;
                }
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
        let axes = self.axes(inner.as_ref())?;
        let shape = axes.shape().clone();
        ensure!(
            rows.saturating_mul(shape.cells()) <= kronfusion_core::MAX_CELLS,
            Input,
            "a batch of shape {shape} is too large"
        );
        let all = match self.width() {
            Width::F32 => interleave(&parts, &shape, rows, f32::NAN, |samples| match samples.width() {
                Width::F32 => bytemuck::cast_slice::<u8, f32>(samples.bytes()).into(),
                // Sparse rows are made dense in 64 bits, whatever they were stored in.
                Width::F64 => samples.to_f64().into_iter().map(|value| value as f32).collect(),
            }),
            Width::F64 => interleave(&parts, &shape, rows, f64::NAN, |samples| samples.to_f64().into()),
        }?;
        let samples = if whole.len() == rows { all } else { all.take(&whole) };
        Ok(Tensors { runs: vec![Run { rows: whole, axes, samples }], holes })
    }
}

/// For each column, its runs with their rows. No rows stand for all of them.
type Parts = [Vec<(Vec<usize>, Samples)>];

fn interleave<T: Real>(
    parts: &Parts,
    shape: &Shape,
    rows: usize,
    absent: T,
    values: impl Fn(&Samples) -> std::borrow::Cow<'_, [T]>,
) -> Result<Samples> {
    let (p, size) = (shape.cells(), shape.fibres(0));
    let mut stacked = vec![absent; rows * p];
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
