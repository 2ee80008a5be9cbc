//! The arguments of a scalar function, for one batch.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, UInt64Array};
use datafusion::arrow::compute::{cast, take};
use datafusion::arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use itertools::Itertools;
use kronfusion_arrow::{Error, Hints, Layout, Run, Tensors, tensor};
use kronfusion_core::{Kind, Matrix, Missing, Model, Options, Samples, Score, Width, ensure, square_matrix};

use crate::arguments;
use crate::error::OrFail;
use crate::models::{self, ModelCache};

pub(crate) struct Call<'a> {
    pub args: &'a ScalarFunctionArgs,
    pub models: &'a ModelCache,
}

impl Call<'_> {
    pub fn rows(&self) -> usize {
        self.args.number_rows
    }

    pub fn field(&self, at: usize) -> &Field {
        &self.args.arg_fields[at]
    }

    pub fn array(&self, at: usize) -> Result<ArrayRef> {
        self.args.args[at].to_array(self.rows())
    }

    pub fn integers(&self, at: usize) -> Result<Int64Array> {
        Ok(cast(&self.array(at)?, &DataType::Int64)?.as_primitive::<Int64Type>().clone())
    }

    /// The model of a row. A matrix stands for the product model that has it as its one factor.
    pub fn model(&self, at: usize, row: usize) -> Result<Option<Arc<Model>>> {
        if models::is_model(self.field(at).data_type()) {
            return self.models.get(&self.args.args[at], row);
        }
        let model = |matrix| Model::from_factors(Kind::Product, vec![matrix]).map(Arc::new);
        self.matrix(at, row)?.map(model).transpose().or_fail()
    }

    /// The square matrix of a row: a list of rows, or a tensor.
    pub fn matrix(&self, at: usize, row: usize) -> Result<Option<Matrix>> {
        let array = match &self.args.args[at] {
            ColumnarValue::Array(array) => array.slice(row, 1),
            ColumnarValue::Scalar(value) => value.to_array()?,
        };
        let read = || {
            let mut tensors = Layout::new(self.field(at), Hints::default())?.read(&array)?;
            tensors.keep_usable(Missing::Error)?;
            let Some(run) = tensors.runs.pop() else { return Ok(None) };
            let shape = run.samples.shape();
            ensure!(
                matches!(shape.sizes(), [rows, columns] if rows == columns),
                Input,
                "its shape is {shape}"
            );
            Ok::<_, Error>(square_matrix(&run.samples.to_f64()))
        };
        let explain = |error: Error| {
            let place = format!("argument {} must be a square matrix, as a list of rows: ", at + 1);
            error.into_cause().map(|message| message.after(place))
        };
        if array.data_type().is_null() { Ok(None) } else { read().map_err(explain).or_fail() }
    }

    /// `each(model, mode)` for every row, with the mode in the second argument.
    pub fn per_mode<T>(
        &self,
        each: impl Fn(&Model, usize) -> kronfusion_core::Result<T>,
    ) -> Result<Vec<Option<T>>> {
        let one = |(row, mode): (usize, Option<i64>)| {
            self.model(0, row)?
                .zip(mode)
                .map(|(model, mode)| each(&model, model.shape().mode(mode)?))
                .transpose()
                .or_fail()
        };
        self.integers(1)?.iter().enumerate().map(one).collect()
    }

    /// `each(a, b, row)` for the models in the first two arguments of every row.
    pub fn per_pair<T>(
        &self,
        each: impl Fn(&Model, &Model, usize) -> kronfusion_core::Result<Option<T>>,
    ) -> Result<Vec<Option<T>>> {
        let one = |row: usize| {
            self.model(0, row)?
                .zip(self.model(1, row)?)
                .map_or(Ok(None), |(a, b)| each(&a, &b, row))
                .or_fail()
        };
        (0..self.rows()).map(one).collect()
    }

    /// The options after a model.
    pub fn options(&self) -> Result<Options> {
        match self.args.args.get(2) {
            None => Ok(Options::default()),
            Some(ColumnarValue::Scalar(options)) => {
                Options::of_scores(&arguments::options(options)?).or_fail()
            }
            Some(ColumnarValue::Array(_)) => plan_err!("options must be constant"),
        }
    }

    /// The rows of each model in an argument.
    pub fn rows_by_model(&self, at: usize) -> Result<Vec<(Arc<Model>, Vec<usize>)>> {
        let ColumnarValue::Array(array) = &self.args.args[at] else {
            return Ok(self
                .model(at, 0)?
                .map(|model| (model, (0..self.rows()).collect()))
                .into_iter()
                .collect());
        };
        let (views, mut places, mut found) =
            (array.as_binary_view_opt(), HashMap::new(), Vec::<(Arc<Model>, Vec<usize>)>::new());
        for row in (0..self.rows()).filter(|&row| array.is_valid(row)) {
            let key = views.map_or(row as u128, |packed| models::digest(packed.value(row)));
            let place = *places.entry(key).or_insert(found.len());
            match found.get_mut(place) {
                Some((_, rows)) => rows.push(row),
                None => found.extend(self.model(at, row)?.map(|model| (model, vec![row]))),
            }
        }
        Ok(found)
    }

    /// Calls `each(model, samples, the run they are of)` for the samples in the first argument that have a model in
    /// the second. The samples are in the order of the model's indices, and the run in its own.
    ///
    /// Unless `missing` says what to do with incomplete samples, the options do, or else the models.
    pub fn score(
        &self,
        missing: Option<Missing>,
        mut each: impl FnMut(&Model, &Samples, &Run) -> kronfusion_core::Result<()>,
    ) -> Result<()> {
        let (field, models) = (self.field(0), self.rows_by_model(1)?);
        if models.is_empty() || field.data_type().is_null() {
            return Ok(());
        }
        let (array, options, layout) =
            (self.array(0)?, self.options()?, Layout::new(field, Hints::default()).in_column(field)?);
        // Flat values can only mean their model's shape.
        for ((shape, takes_gaps), models) in
            models.iter().into_group_map_by(|(model, _)| (model.shape(), model.takes_gaps()))
        {
            let pairs = models.iter().flat_map(|(model, rows)| rows.iter().map(move |&row| (row, model)));
            let (rows, model_of): (Vec<_>, Vec<_>) = match models[..] {
                [(model, rows)] => (rows.clone(), vec![model; rows.len()]),
                _ => pairs.sorted_by_key(|&(row, _)| row).unzip(),
            };
            let mut visit = || {
                let chosen =
                    || take(&array, &rows.iter().map(|&row| row as u64).collect::<UInt64Array>(), None);
                let array = if rows.len() == array.len() { Arc::clone(&array) } else { chosen()? };
                let mut tensors =
                    layout.clone().or_shape(shape).read(&array)?.without(options.missing_value())?;
                tensors.keep_usable(missing.unwrap_or(options.missing_under(takes_gaps)))?;
                for run in tensors.runs {
                    let (axes, model_at) = (options.label(&run.axes)?, |at: &usize| model_of[run.rows[*at]]);
                    let places =
                        (0..run.rows.len()).sorted_by_key(|at| Arc::as_ptr(model_at(at))).collect_vec();
                    for places in places.chunk_by(|a, b| Arc::ptr_eq(model_at(a), model_at(b))) {
                        let (model, mut own) =
                            (model_at(&places[0]), Run { axes: axes.clone(), ..run.take(places) });
                        let first = own.rows[0];
                        own.rows.iter_mut().for_each(|row| *row = rows[*row]);
                        let samples = axes.alignment_to_model(model.axes()).and_then(|alignment| {
                            alignment.map_or_else(
                                || Ok(own.samples.clone()),
                                |alignment| alignment.samples(&own.samples),
                            )
                        });
                        samples
                            .and_then(|samples| each(model, &samples, &own))
                            .map_err(|error| Error::from(error).at(first))?;
                    }
                }
                Ok(())
            };
            visit().map_err(|error: Error| error.map_row(|row| rows[row])).in_column(field)?;
        }
        Ok(())
    }

    /// The score of each sample.
    pub fn scores(&self) -> Result<Vec<Option<Score>>> {
        let mut scores = vec![None; self.rows()];
        self.score(None, |model, samples, run| {
            run.rows.iter().zip(model.scores(samples)?).for_each(|(&row, score)| scores[row] = Some(score));
            Ok(())
        })?;
        Ok(scores)
    }

    /// A tensor of `cells(model, samples)` for each sample, in the order of its own indices.
    pub fn per_sample(
        &self,
        missing: Option<Missing>,
        cells: fn(&Model, &Samples) -> kronfusion_core::Result<Vec<f64>>,
    ) -> Result<ArrayRef> {
        let mut results = Tensors::default();
        self.score(missing, |model, samples, run| {
            let values = cells(model, samples)?;
            let values =
                run.axes.alignment(model.axes())?.map(|alignment| alignment.undo(&values)).unwrap_or(values);
            results
                .runs
                .push(Run { samples: Samples::new(run.axes.shape().clone(), values)?, ..run.clone() });
            Ok(())
        })?;
        self.tensors(&results).or_fail()
    }

    /// The tensor column that the function promised.
    pub fn tensors(&self, tensors: &Tensors) -> kronfusion_arrow::Result<ArrayRef> {
        let layout = Layout::new(&self.args.return_field, Hints::default())?;
        tensor::array(tensors, self.rows(), layout.axes()?.as_ref().map(|axes| axes.shape()), layout.width())
    }
}

/// Values in a model's shape, as the given rows of a result.
pub(crate) fn rows_of(model: &Model, rows: Vec<usize>, values: Vec<f64>) -> kronfusion_core::Result<Run> {
    Ok(Run { rows, axes: model.axes().clone(), samples: Samples::new(model.shape().clone(), values)? })
}

/// The field of a tensor with the shape and labels of the first argument.
pub(crate) fn like_samples(name: &str, samples: &Field) -> Result<Field> {
    let axes = Layout::new(samples, Hints::default()).and_then(|layout| layout.axes());
    Ok(tensor::field(name, axes.ok().flatten().as_ref(), Width::F64))
}

/// One number of each score.
pub(crate) fn column_of(scores: &[Option<Score>], number: fn(Score) -> f64) -> ArrayRef {
    Arc::new(scores.iter().map(|score| score.map(number)).collect::<Float64Array>())
}
