//! The `model` struct.

use itertools::Itertools;
use kronfusion_core::{Fit, Model, PathPoint, Penalty, Quantiles, Transform, ensure, flatten};

use super::{Members, Record, Stored};
use crate::{Error, Result};

fn transform(fit: &Fit) -> Option<&Transform> {
    fit.model.as_ref().ok()?.transform()
}

fn quantiles(fit: &Fit) -> Option<(&[usize], &[Quantiles])> {
    let Transform::NormalScores { sets, quantiles } = transform(fit)? else { return None };
    Some((sets, quantiles))
}

fn read_transform(record: &Record<'_>) -> Result<Option<Transform>> {
    Ok(match record.optional::<String>("transform")?.as_deref() {
        None => None,
        Some("standardize") => Some(Transform::Standardize { scales: record.required("scales")? }),
        Some("normal_scores") => {
            let sets = record
                .required::<Vec<i64>>("quantile_sets")?
                .into_iter()
                .map(|set| set.wrapping_sub(1) as usize);
            let (values, scores): (Vec<_>, Vec<_>) =
                (record.required("quantiles")?, record.required("quantile_scores")?);
            let quantiles =
                values.into_iter().zip(scores).map(|(values, scores)| Quantiles { values, scores });
            Some(Transform::NormalScores { sets: sets.collect(), quantiles: quantiles.collect() })
        }
        Some(other) => return Err(Error::input(format!("transform is '{other}'"))),
    })
}

impl Stored for Fit {
    const NAME: &str = "a model";
    const VERSION: i64 = 2;
    const MARKS: &[&str] = &["kind", "shape", "precision"];

    fn write(members: Members<'_, Self>) -> Members<'_, Self> {
        members
            .axes(|fit| &fit.axes)
            .add("kind", |fit| Some(fit.kind.to_string()))
            .add("method", |fit| Some(fit.method.clone()))
            .add("n", |fit| Some(fit.n as i64))
            .add("dropped", |fit| Some(fit.dropped as i64))
            .add("centring", |fit| fit.centring.as_ref().map(ToString::to_string))
            .add("mean", |fit| Some(fit.model.as_ref().ok()?.mean().to_vec()))
            .add("precision", |fit| {
                Some(
                    fit.model
                        .as_ref()
                        .ok()?
                        .factors()
                        .iter()
                        .map(|factor| flatten(&factor.dense()))
                        .collect_vec(),
                )
            })
            .add("rho", |fit| fit.rho.clone())
            .add("shrinkage", |fit| fit.shrinkage)
            .add("converged", |fit| Some(fit.converged))
            .add("residual", |fit| fit.residual)
            .add("iterations", |fit| Some(fit.iterations as i64))
            .add("passes", |fit| Some(fit.passes as i64))
            .add("problem", |fit| fit.model.as_ref().err().cloned())
            .add("notes", |fit| Some(fit.notes.clone()))
            .add_list("path", |fit| &fit.path, PathPoint::write)
            .add("penalty", |fit| fit.penalty.map(|penalty| penalty.name().to_owned()))
            .add("ranks", |fit| {
                Some(fit.model.as_ref().ok()?.ranks().into_iter().map(|rank| rank as i64).collect_vec())
            })
            .add("tails", |fit| fit.model.as_ref().ok()?.tails())
            .add("transform", |fit| Some(transform(fit)?.name().to_owned()))
            .add("scales", |fit| match transform(fit)? {
                Transform::Standardize { scales } => Some(scales.clone()),
                Transform::NormalScores { .. } => None,
            })
            .add("quantile_sets", |fit| {
                Some(quantiles(fit)?.0.iter().map(|&set| set as i64 + 1).collect_vec())
            })
            .add("quantiles", |fit| {
                Some(quantiles(fit)?.1.iter().map(|set| set.values.clone()).collect_vec())
            })
            .add("quantile_scores", |fit| {
                Some(quantiles(fit)?.1.iter().map(|set| set.scores.clone()).collect_vec())
            })
            .add("missing_cells", |fit| fit.missing_cells.map(|cells| cells as i64))
            .add("errors", |fit| fit.errors.clone())
            .add("unit", |fit| fit.unit.clone())
            .add("units", |fit| fit.units.map(|units| units as i64))
    }

    fn read(record: &Record<'_>) -> Result<Self> {
        let missing_cells =
            record.optional::<i64>("missing_cells")?.map(|_| record.count("missing_cells")).transpose()?;
        let (axes, kind) = (record.axes()?, record.required::<String>("kind")?.parse()?);
        let centring = record.optional::<String>("centring")?.map(|text| text.parse()).transpose()?;
        let model = match record.optional("problem")? {
            Some(problem) => Err(problem),
            None => {
                let model =
                    Model::new(kind, axes.clone(), record.required("mean")?, record.matrices("precision")?)?;
                let ranks = record
                    .optional::<Vec<i64>>("ranks")?
                    .map(|ranks| ranks.into_iter().map(|rank| rank as usize).collect());
                let ranks = ranks.unwrap_or_else(|| model.ranks());
                let model = model
                    .with_centring(centring.clone())
                    .taking_gaps(missing_cells.is_some())
                    .with_ranks(&ranks)?;
                Ok(model
                    .with_tails(record.optional("tails")?)?
                    .with_transform(read_transform(record)?.map(Into::into))?)
            }
        };
        let per_mode = |name: &str| {
            let values: Option<Vec<f64>> = record.optional(name)?;
            ensure!(
                values.iter().all(|values| values.len() == axes.shape().order()),
                Input,
                "{name} does not fit shape {}",
                axes.shape()
            );
            Ok::<_, Error>(values)
        };
        let (rho, errors) = (per_mode("rho")?, per_mode("errors")?);
        let named =
            |name: String| Penalty::named(&name).ok_or_else(|| Error::input(format!("penalty is '{name}'")));
        // Version 1 had only the lasso.
        let penalty =
            record.optional("penalty")?.map(named).transpose()?.or(rho.as_ref().map(|_| Penalty::Lasso));
        Ok(Self {
            penalty,
            missing_cells,
            errors,
            unit: record.optional("unit")?,
            units: Some(record.count("units")?).filter(|&units| units > 0),
            method: record.optional("method")?.unwrap_or_default(),
            n: record.count("n")?,
            dropped: record.count("dropped")?,
            centring,
            shrinkage: record.optional("shrinkage")?,
            converged: record.optional("converged")?.unwrap_or(false),
            residual: record.optional("residual")?,
            iterations: record.count("iterations")?,
            passes: record.count("passes")?,
            path: record.records("path").iter().map(PathPoint::read).try_collect()?,
            notes: record.optional("notes")?.unwrap_or_default(),
            kind,
            axes,
            rho,
            model,
        })
    }
}

impl Stored for PathPoint {
    const NAME: &str = "a point of a path";
    const MARKS: &[&str] = &["rho", "edges", "score"];

    fn write(members: Members<'_, Self>) -> Members<'_, Self> {
        members
            .add("rho", |point| Some(point.rho.clone()).filter(|rho| !rho.is_empty()))
            .add("edges", |point| Some(point.edges.iter().map(|&edges| edges as i64).collect_vec()))
            .add("score", |point| Some(point.score))
    }

    fn read(record: &Record<'_>) -> Result<Self> {
        let edges =
            record.required::<Vec<i64>>("edges")?.into_iter().map(|edges| edges.max(0) as usize).collect();
        Ok(Self { rho: record.optional("rho")?.unwrap_or_default(), edges, score: record.required("score")? })
    }
}
