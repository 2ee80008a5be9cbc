//! The arguments of a scalar function, for one batch.

use std::collections::HashMap;
use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, Int64Type};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs};
use itertools::Itertools;
use kronfusion_arrow::stored::Column;
use kronfusion_arrow::{Error, Hints, Layout, Run, Tensors, tensor};
use kronfusion_core::{Kind, Matrix, Method, Missing, Model, Options, Samples, ensure, square_matrix};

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
            let Some(run) = Layout::new(self.field(at), Hints::default())?
                .read(&array)?
                .finite(Missing::Error)?
                .runs
                .pop()
            else {
                return Ok(None);
            };
            let shape = run.samples.shape();
            ensure!(
                matches!(shape.sizes(), [rows, columns] if rows == columns),
                Input,
                "its shape is {shape}"
            );
            Ok::<_, Error>(square_matrix(&run.samples.to_f64()))
        };
        let explain = |error| {
            kronfusion_core::Error::Input(format!(
                "argument {} must be a square matrix, as a list of rows: {error}",
                at + 1
            ))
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

    /// What the options after a model say about incomplete samples.
    fn missing(&self) -> Result<Missing> {
        match self.args.args.get(2) {
            None => Ok(Missing::Error),
            Some(ColumnarValue::Scalar(options)) => missing(options),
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

    /// Calls `each(model, samples, their rows)` for the samples in the first argument, by the model in the second.
    pub fn score(
        &self,
        mut each: impl FnMut(&Model, &Samples, &[usize]) -> kronfusion_core::Result<()>,
    ) -> Result<()> {
        let (field, models) = (self.field(0), self.rows_by_model(1)?);
        let Some((first, _)) = models.first().filter(|_| !field.data_type().is_null()) else { return Ok(()) };
        let mut model_of = vec![None; self.rows()];
        models
            .iter()
            .enumerate()
            .for_each(|(model, (_, rows))| rows.iter().for_each(|&row| model_of[row] = Some(model)));
        let (array, missing) = (self.array(0)?, self.missing()?);
        let mut visit = || {
            // Flat values can only mean the model's shape.
            let layout = Layout::new(field, Hints::default())?.or_shape(first.shape());
            for run in layout.read(&array)?.finite(missing)?.runs {
                let places = (0..run.rows.len())
                    .filter_map(|at| Some((model_of[run.rows[at]]?, at)))
                    .sorted()
                    .collect_vec();
                for places in places.chunk_by(|a, b| a.0 == b.0) {
                    let (model, places) =
                        (&models[places[0].0].0, places.iter().map(|&(_, at)| at).collect_vec());
                    let samples = if places.len() == run.rows.len() {
                        run.samples.clone()
                    } else {
                        run.samples.take(&places)
                    };
                    let rows = places.iter().map(|&at| run.rows[at]).collect_vec();
                    run.axes.expect_cells_of(model.axes())?;
                    each(model, &samples, &rows).map_err(|error| Error::from(error).at(rows[0]))?;
                }
            }
            Ok::<_, Error>(())
        };
        visit().in_column(field)
    }

    /// `number(squared distance, model)` for each sample.
    pub fn per_distance(
        &self,
        number: impl Fn(f64, &Model) -> kronfusion_core::Result<f64>,
    ) -> Result<ArrayRef> {
        let mut numbers = vec![None; self.rows()];
        self.score(|model, samples, rows| {
            for (&row, squared) in rows.iter().zip(model.squared_distances(samples)?) {
                numbers[row] = Some(number(squared, model)?);
            }
            Ok(())
        })?;
        Ok(f64::array(numbers))
    }

    /// The tensor column that the function promised.
    pub fn tensors(&self, tensors: &Tensors) -> kronfusion_arrow::Result<ArrayRef> {
        let layout = Layout::new(&self.args.return_field, Hints::default())?;
        tensor::array(tensors, self.rows(), layout.axes()?.as_ref().map(|axes| axes.shape()), layout.width())
    }
}

fn missing(options: &ScalarValue) -> Result<Missing> {
    let options = arguments::options(options)?;
    if let Some(unknown) = options.keys().find(|name| !name.eq_ignore_ascii_case("missing")) {
        return plan_err!("there is no option '{unknown}'; the valid option is missing");
    }
    Ok(Options::parse(Method::Grams, &options).or_fail()?.missing)
}

/// Values in a model's shape, as the given rows of a result.
pub(crate) fn rows_of(model: &Model, rows: Vec<usize>, values: Vec<f64>) -> kronfusion_core::Result<Run> {
    Ok(Run { rows, axes: model.axes().clone(), samples: Samples::new(model.shape().clone(), values)? })
}
