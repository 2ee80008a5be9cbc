//! The `grams` struct.

use itertools::Itertools;
use kronfusion_core::{Grams, flatten};

use super::{Members, Record, Stored};
use crate::Result;

impl Stored for Grams {
    const NAME: &str = "statistics from tensor_grams";
    const MARKS: &[&str] = &["shape", "n", "mean", "gram"];

    fn write(members: Members<'_, Self>) -> Members<'_, Self> {
        members
            .axes(|grams| &grams.axes)
            .add("n", |grams| Some(grams.n as i64))
            .add("dropped", |grams| Some(grams.dropped as i64))
            .add("centring", |grams| Some(grams.centring.to_string()))
            .add("mean", |grams| Some(grams.mean.clone()))
            .add("gram", |grams| Some(grams.grams.iter().map(flatten).collect_vec()))
            .add("index_offsets", |grams| {
                Some(grams.index_offsets.clone()).filter(|offsets| !offsets.is_empty())
            })
    }

    fn read(record: &Record<'_>) -> Result<Self> {
        let grams = Self {
            axes: record.axes()?,
            n: record.count("n")?,
            dropped: record.count("dropped")?,
            centring: record.required::<String>("centring")?.parse()?,
            mean: record.required("mean")?,
            grams: record.matrices("gram")?,
            index_offsets: record.optional("index_offsets")?.unwrap_or_default(),
        };
        grams.validate()?;
        Ok(grams)
    }
}
