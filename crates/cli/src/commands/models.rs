//! A model file beside the samples that it is for.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, BooleanArray, Float64Array, RecordBatch};
use datafusion::arrow::compute::filter_record_batch;
use datafusion::common::{JoinType, exec_datafusion_err, exec_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, Operator, binary_expr, scalar_subquery};
use datafusion::prelude::{DataFrame, SessionContext, ident, lit};
use itertools::Itertools;
use kronfusion::frontend::ModelFile;

/// Names that no user's column has.
const MODEL: &str = "kronfusion model";
const PEAK: &str = "kronfusion peak";

/// One model, or one for each value of the file's other columns.
pub struct Models {
    /// The keys, if there are several models.
    pub keys: Vec<String>,
    /// The groups that have no model because of a problem.
    pub problems: usize,
    /// The keys, the model and its peak log density, for the groups that have one.
    table: RecordBatch,
}

impl Models {
    pub async fn read(ctx: &SessionContext, path: &str) -> Result<Self> {
        let file = ModelFile::read(ctx, path, None).await?;
        let rows = file.models.len();
        let keys = file.keys.project(&(0..file.keys.num_columns()).filter(|_| rows > 1).collect_vec())?;
        let (mut peaks, mut problem) = (Vec::new(), None);
        for row in 0..rows {
            let fit = file.fit(row)?;
            problem = problem.or_else(|| fit.as_ref()?.model.as_ref().err().cloned());
            let peak = fit.and_then(|fit| fit.model.ok()).map(|model| model.peak_log_density()).transpose();
            peaks.push(peak.map_err(|error| exec_datafusion_err!("{path}: {error}"))?);
        }
        if peaks.iter().all(Option::is_none) {
            return exec_err!(
                "{path}: it has no model{}",
                problem.map(|problem| format!(", only the problem that {problem}")).unwrap_or_default()
            );
        }
        if rows > 1
            && (keys.num_columns() == 0 || ctx.read_batch(keys.clone())?.distinct()?.count().await? < rows)
        {
            return exec_err!("{path}: it has several models, and its other columns do not tell them apart");
        }
        let usable: BooleanArray = peaks.iter().map(|peak| Some(peak.is_some())).collect();
        let key_columns = (0..).map(key_name).zip(keys.columns().iter().cloned());
        let own: [(String, ArrayRef); 2] =
            [(MODEL.into(), file.models), (PEAK.into(), Arc::new(Float64Array::from(peaks)))];
        let table = filter_record_batch(&RecordBatch::try_from_iter(key_columns.chain(own))?, &usable)?;
        let keys = keys.schema_ref().fields().iter().map(|field| field.name().clone()).collect();
        Ok(Self { keys, problems: usable.false_count(), table })
    }

    /// The samples with their models: the frame, the model of a row, and its peak log density.
    pub fn attach(
        &self,
        ctx: &SessionContext,
        samples: DataFrame,
        keys: &[Expr],
    ) -> Result<(DataFrame, Expr, Expr)> {
        let models = ctx.read_batch(self.table.clone())?;
        if self.keys.is_empty() {
            let peak = datafusion::common::ScalarValue::try_from_array(&self.table[PEAK], 0)?;
            return Ok((
                samples,
                scalar_subquery(Arc::new(models.select([ident(MODEL)])?.into_unoptimized_plan())),
                lit(peak),
            ));
        }
        let same = keys.iter().enumerate().map(|(number, key)| {
            binary_expr(ident(key_name(number)), Operator::IsNotDistinctFrom, key.clone())
        });
        Ok((models.join_on(samples, JoinType::Right, same)?, ident(MODEL), ident(PEAK)))
    }
}

fn key_name(number: usize) -> String {
    format!("kronfusion key {number}")
}
