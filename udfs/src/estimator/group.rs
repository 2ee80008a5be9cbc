//! The state of one group, and how it becomes a result.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, StructArray};
use datafusion::arrow::buffer::NullBuffer;
use datafusion::arrow::datatypes::Field;
use datafusion::common::exec_err;
use datafusion::error::Result;
use kronfusion_arrow::stored::{self, Column};
use kronfusion_core::{
    self as core, Accumulator, Axes, Centring, Error, Estimation, Gaps, Grams, Model, Outcome, Part, Step,
    ensure, message,
};

use super::Aggregation;
use crate::error::OrFail;
use crate::models;

#[derive(Debug, Clone, Default)]
pub(super) struct Group {
    /// `None` until there is a complete sample.
    first_pass: Option<Box<Accumulator>>,
    gaps: Gaps,
    /// The model argument, packed, and the model itself.
    model: Option<(Bytes, Arc<Model>)>,
    /// The mean that the stored statistics of this group were asked for.
    stored_mean: Option<Centring>,
}

/// How a group ends in its aggregate.
pub(super) enum Ending {
    Done(Option<Outcome>),
    /// It needs more passes, which the plan will run.
    Unfinished(Group),
}

impl Group {
    pub fn bytes(&self) -> usize {
        self.first_pass.as_ref().map_or(0, |pass| pass.bytes()) + self.gaps.bytes()
    }

    /// Takes the model argument from a row of the group.
    pub fn set_model(&mut self, call: &Aggregation, models: &ArrayRef, row: usize) -> Result<()> {
        let Some(packed) = models::pack(models, row)? else { return Ok(()) };
        match &self.model {
            None => self.model = Some((packed.clone(), call.models.unpack(&packed)?)),
            Some((bytes, _)) if models::digest(bytes) == models::digest(&packed) => {}
            // The same model may be packed with other padding.
            Some((_, known)) => {
                let other = call.models.unpack(&packed)?;
                if (known.factors(), known.mean()) != (other.factors(), other.mean()) {
                    let method = call.estimate.method;
                    return exec_err!(
                        "{method} was given two models in one group; add the model's key to GROUP BY"
                    );
                }
            }
        }
        Ok(())
    }

    /// The accumulator for samples with these axes.
    pub fn accumulator(&mut self, call: &Aggregation, axes: &Axes) -> core::Result<&mut Accumulator> {
        let pass = match self.first_pass.take() {
            Some(pass) => pass,
            None => {
                call.admit(axes.shape())?;
                self.gaps.forget_cells();
                let model = self.model.as_ref().map(|(_, model)| &**model);
                call.estimate
                    .first_pass(axes, model, self.stored_mean.clone())?
                    .accumulator(&call.estimate.job)
                    .into()
            }
        };
        Ok(self.first_pass.insert(pass))
    }

    /// Counts incomplete samples. Their gaps are kept for as long as they may have to explain an empty result.
    pub fn drop_samples(&mut self, call: &Aggregation, run: &kronfusion_arrow::Run) -> core::Result<()> {
        match self.first_pass {
            Some(_) => self.gaps.count(run.rows.len() as u64),
            None => self.gaps.record(&call.estimate.options.label(&run.axes)?, &run.samples),
        }
        Ok(())
    }

    pub fn drop_row(&mut self) {
        self.gaps.count(1);
    }

    /// Merges stored statistics.
    pub fn push_statistics(&mut self, call: &Aggregation, mut part: Grams) -> core::Result<()> {
        self.expect_mean(call, part.asked())?;
        self.gaps.count(std::mem::take(&mut part.dropped));
        part.axes = call.estimate.options.label(&part.axes)?;
        self.accumulator(call, &part.axes.clone())?.push_statistics(part)
    }

    /// Fails unless statistics that were made with the `asked` mean go with those so far.
    fn expect_mean(&mut self, call: &Aggregation, asked: Option<Centring>) -> core::Result<()> {
        if self.first_pass.is_none() {
            self.stored_mean.clone_from(&asked);
        }
        let name = |mean: &Option<Centring>| mean.clone().unwrap_or(Centring::Cell);
        ensure!(
            call.estimate.options.mean().is_some() || self.stored_mean == asked,
            Input,
            [
                format!(
                    "statistics stored with mean '{}' and with mean '{}' do not merge",
                    name(&self.stored_mean),
                    name(&asked)
                );
                "say which to use with ", Part::setting("mean")
            ]
        );
        Ok(())
    }

    /// The column of the states of some groups.
    pub fn states(groups: Vec<Option<Self>>) -> Result<ArrayRef> {
        let valid: NullBuffer = groups.iter().map(Option::is_some).collect();
        let (mut passes, mut gaps, mut models, mut means) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for group in groups.into_iter().map(Option::unwrap_or_default) {
            passes.push(group.first_pass.map(|pass| pass.state()).transpose().or_fail()?);
            gaps.push(group.gaps.encode().or_fail()?);
            models.push(group.model.map(|(packed, _)| packed));
            means.push(group.stored_mean.map(|mean| mean.to_string()));
        }
        let members: [(_, ArrayRef); 4] = [
            ("pass", stored::states(&passes)),
            ("gaps", Arc::new(LargeBinaryArray::from_iter_values(gaps))),
            ("model", Bytes::array(models)),
            ("mean", String::array(means)),
        ];
        let fields = members
            .iter()
            .map(|(name, column)| Field::new(*name, column.data_type().clone(), true))
            .collect();
        Ok(Arc::new(StructArray::try_new(fields, members.map(|(_, column)| column).into(), Some(valid))?))
    }

    /// Merges one row of such a column.
    pub fn merge(&mut self, call: &Aggregation, states: &ArrayRef, row: usize) -> Result<()> {
        let [passes, gaps, models, means] = states.as_struct().columns() else {
            return exec_err!("a partial result is malformed");
        };
        self.set_model(call, models, row)?;
        let mut merge = || -> kronfusion_arrow::Result<()> {
            self.gaps.merge(Gaps::decode(gaps.as_binary::<i64>().value(row))?);
            let Some(state) = stored::read_state(passes, row)? else { return Ok(()) };
            let mean = means.is_valid(row).then(|| means.as_string::<i32>().value(row).parse());
            self.expect_mean(call, mean.transpose()?)?;
            Ok(self.accumulator(call, &state.axes()?)?.merge(state)?)
        };
        merge().in_column(&call.field)
    }

    pub fn start(self, call: &Aggregation) -> Option<Estimation> {
        call.estimate.start(self.first_pass.map(|pass| *pass), &self.gaps, self.model.map(|(_, model)| model))
    }

    /// Runs the estimator on the first pass. If that is not enough, the group is left to a plan that `rescans`.
    pub fn finish(self, call: &Aggregation, rescans: bool) -> core::Result<Ending> {
        if rescans && self.first_pass.as_ref().is_some_and(|pass| pass.needs_more_passes()) {
            return Ok(Ending::Unfinished(self));
        }
        // The copy shares the samples.
        let copy = (rescans && call.reader.is_some()).then(|| self.clone());
        let (Some(mut estimation), mut refusal) = (self.start(call), None) else {
            return Ok(Ending::Done(None));
        };
        loop {
            match estimation.advance(refusal)? {
                Step::Done(outcome) => return Ok(Ending::Done(Some(outcome))),
                Step::Pass(_) if copy.is_some() => {
                    return Ok(copy.map_or(Ending::Done(None), Ending::Unfinished));
                }
                Step::Pass(_) => {
                    refusal = Some(Err(Error::NoEstimate(message![
                        "these samples need more than one scan, which a window cannot make";
                        "use GROUP BY, in a context from kronfusion::register"
                    ])));
                }
            }
        }
    }
}
