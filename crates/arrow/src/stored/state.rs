//! What the stages of a flip-flop send each other. It never outlives a query, so it is no stored format.

use bytes::Bytes;
use itertools::Itertools;
use kronfusion_core::{Moments, SampleState, Samples, Tracer, Width, flatten};

use super::{Members, Record, Stored};
use crate::Result;

/// The most bytes in one view. One sample may take several.
const VIEW: usize = 1 << 30;

impl Stored for SampleState {
    const NAME: &str = "a partial flip-flop";
    const MARKS: &[&str] = &["kept"];

    fn write(members: Members<'_, Self>) -> Members<'_, Self> {
        let views = |samples: &Samples| {
            let bytes = samples.bytes();
            (0..bytes.len())
                .step_by(VIEW)
                .map(|start| bytes.slice(start..bytes.len().min(start + VIEW)))
                .collect_vec()
        };
        members
            .axes(|state| &state.axes)
            .add("n", |state| Some(state.n as i64))
            .add("rounding", |state| Some(state.rounding))
            .add("halvings", |state| Some(i64::from(state.halvings)))
            .add("kept", |state| Some(state.kept.iter().map(views).collect_vec()))
            .add("wide", |state| {
                Some(state.kept.iter().map(|samples| samples.width() == Width::F64).collect_vec())
            })
            .add("mean", |state| Some(state.moments.as_ref()?.mean.clone()))
            .add("spread", |state| Some(state.moments.as_ref()?.spread.clone()))
    }

    fn read(record: &Record<'_>) -> Result<Self> {
        let axes = record.axes()?;
        let samples = |(mut views, wide): (Vec<Bytes>, bool)| {
            let bytes = if views.len() == 1 { views.remove(0) } else { views.concat().into() };
            Samples::from_bytes(axes.shape().clone(), if wide { Width::F64 } else { Width::F32 }, bytes)
        };
        let rounding = record.required("rounding")?;
        let kept = record
            .required::<Vec<_>>("kept")?
            .into_iter()
            .zip(record.required::<Vec<_>>("wide")?)
            .map(samples);
        Ok(Self {
            n: record.count("n")?,
            dropped: 0,
            halvings: record.count("halvings")? as u32,
            kept: kept.map_ok(|samples| samples.with_rounding(rounding)).try_collect()?,
            moments: record
                .optional("mean")?
                .zip(record.optional("spread")?)
                .map(|(mean, spread)| Moments { mean, spread }),
            rounding,
            axes,
        })
    }
}

impl Stored for Tracer {
    const NAME: &str = "a request for partial traces";
    const MARKS: &[&str] = &["roots"];

    fn write(members: Members<'_, Self>) -> Members<'_, Self> {
        members
            .add("shape", |tracer| Some(tracer.shape.sizes().iter().map(|&d| d as i64).collect_vec()))
            .add("centring", |tracer| tracer.centring.as_ref().map(ToString::to_string))
            .add("roots", |tracer| {
                Some(tracer.roots.iter().map(|root| flatten(&root.transpose().to_owned())).collect_vec())
            })
    }

    fn read(record: &Record<'_>) -> Result<Self> {
        Ok(Self {
            shape: record.axes()?.shape().clone(),
            centring: record.optional::<String>("centring")?.map(|text| text.parse()).transpose()?,
            roots: record.matrices("roots")?,
        })
    }
}
