//! The state of one group, and how it becomes a result.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::arrow::array::ArrayRef;
use datafusion::arrow::datatypes::FieldRef;
use datafusion::common::exec_err;
use datafusion::error::Result;
use kronfusion_arrow::stored::Stored;
use kronfusion_core::{
    self as core, Axes, Centring, Error, Fit, GramAccumulator, Grams, Job, Method, Model, Options,
    SampleAccumulator, Shape, Stage, ensure,
};
use rayon::prelude::*;

use super::{ModelArgument, SampleReader, Spec};
use crate::error::OrFail;
use crate::models::{self, ModelCache};
use crate::run::{Run, machine_memory};

/// The `problem` of a row that the plan will finish with more scans, before its ticket.
pub(super) const UNFINISHED: &str = "unfinished estimate ";
const NO_RESCAN: &str = "these samples need more than one scan, which a window cannot make; use GROUP BY, \
                         in a context from kronfusion::register";

/// One call of an aggregate in a query.
#[derive(Debug)]
pub(crate) struct Call {
    pub spec: &'static Spec,
    pub options: Options,
    pub job: Job,
    pub(super) field: FieldRef,
    /// `None` if the input is stored statistics.
    pub(super) reader: Option<SampleReader>,
    pub(super) model_at: Option<usize>,
    run: Option<Arc<Run>>,
    models: ModelCache,
}

impl Call {
    pub(super) fn new(
        spec: &'static Spec,
        field: &FieldRef,
        model_at: Option<usize>,
        options: Options,
        run: Option<Arc<Run>>,
    ) -> Result<Self> {
        let reader =
            (!Grams::is(field.data_type())).then(|| SampleReader::new(field, options.missing)).transpose()?;
        let job = run.as_ref().map(Run::job).unwrap_or_default();
        let call = Self {
            spec,
            options,
            job,
            field: Arc::clone(field),
            reader,
            model_at,
            run,
            models: ModelCache::default(),
        };
        call.reader
            .iter()
            .filter_map(SampleReader::axes)
            .try_for_each(|axes| call.admit(axes.shape()))
            .or_fail()?;
        Ok(call)
    }

    /// Fails before any work if the options do not suit the shape, or the shape the memory.
    fn admit(&self, shape: &Shape) -> core::Result<()> {
        self.options.check(shape).map_err(|error| Error::Option(error.to_string()))?;
        let bytes = match self.spec.method {
            // The sums, the Grams and their Arrow arrays.
            Method::Grams | Method::PartialTraces => GramAccumulator::bytes_for(shape).saturating_mul(3),
            Method::FlipFlop => SampleAccumulator::solver_bytes(shape),
            _ => core::sparse_solver_bytes(shape).saturating_add(GramAccumulator::bytes_for(shape)),
        };
        if bytes > self.run.as_ref().map_or_else(machine_memory, |run| run.limit()) {
            return Err(Error::out_of_memory(&format!("{} on shape {shape}", self.spec.method), bytes));
        }
        self.run.iter().for_each(|run| run.expect_solver(bytes));
        Ok(())
    }
}

#[derive(Debug, Clone)]
pub(super) enum Summary {
    Grams(Box<GramAccumulator>),
    Samples(Box<SampleAccumulator>),
}

#[derive(Debug, Clone, Default)]
pub(super) struct Group {
    /// `None` until there is a sample.
    pub summary: Option<Summary>,
    pub dropped: u64,
    /// The model argument, packed, and the model itself.
    pub model: Option<(Bytes, Arc<Model>)>,
    /// The mean that the stored statistics of this group were asked for.
    pub stored_mean: Option<Centring>,
}

impl Group {
    pub fn bytes(&self) -> usize {
        match &self.summary {
            Some(Summary::Grams(grams)) => grams.bytes(),
            Some(Summary::Samples(samples)) => samples.bytes(),
            None => 0,
        }
    }

    /// Takes the model argument from a row of the group.
    pub fn set_model(&mut self, call: &Call, models: &ArrayRef, row: usize) -> Result<()> {
        let Some(packed) = models::pack(models, row)? else { return Ok(()) };
        match &self.model {
            None => self.model = Some((packed.clone(), call.models.unpack(&packed)?)),
            Some((bytes, _)) if models::digest(bytes) == models::digest(&packed) => {}
            // The same model may be packed with other padding.
            Some((_, known)) => {
                let other = call.models.unpack(&packed)?;
                if (known.factors(), known.mean()) != (other.factors(), other.mean()) {
                    let method = call.spec.method;
                    return exec_err!(
                        "{method} was given two models in one group; add the model's key to GROUP BY"
                    );
                }
            }
        }
        Ok(())
    }

    /// The accumulator for samples with these axes, or `None` if a NULL model makes the result NULL.
    pub fn summary(&mut self, call: &Call, axes: &Axes) -> core::Result<Option<&mut Summary>> {
        if self.summary.is_none() {
            call.admit(axes.shape())?;
            self.model.iter().try_for_each(|(_, model)| axes.expect_cells_of(model.axes()))?;
            let (axes, mean) = (axes.clone(), call.options.mean.clone());
            self.summary = match (call.spec.model, &self.model) {
                _ if call.spec.needs_samples() => {
                    Some(Summary::Samples(SampleAccumulator::new(axes, &call.job).into()))
                }
                (ModelArgument::Whitening, None) => None,
                (_, Some((_, model))) => {
                    let mean = mean.or_else(|| model.centring().cloned());
                    Some(Summary::Grams(GramAccumulator::whitened(axes, mean, model.whitener()?)?.into()))
                }
                _ => Some(Summary::Grams(
                    GramAccumulator::new(axes, mean.or(self.stored_mean.clone()))?.into(),
                )),
            };
        }
        Ok(self.summary.as_mut())
    }

    /// Merges stored statistics or a partial state, which was made with the `asked` mean.
    pub fn merge_grams(&mut self, call: &Call, mut part: Grams, asked: Option<Centring>) -> core::Result<()> {
        if self.summary.is_none() {
            self.stored_mean.clone_from(&asked);
        }
        let name = |mean: &Option<Centring>| mean.clone().unwrap_or(Centring::Cell);
        ensure!(
            call.options.mean.is_some() || self.stored_mean == asked,
            Input,
            "statistics stored with mean '{}' and with mean '{}' do not merge unless the mean option says which to use",
            name(&self.stored_mean),
            name(&asked)
        );
        self.dropped = self.dropped.saturating_add(std::mem::take(&mut part.dropped));
        if let Some(labels) = &call.options.labels {
            part.axes = part.axes.with_labels(Some(Arc::clone(labels)))?;
        }
        match self.summary(call, &part.axes.clone())? {
            Some(Summary::Grams(grams)) => grams.merge(part),
            _ => Ok(()),
        }
    }
}

/// Groups that have seen all their rows.
pub(crate) struct Finished<'a> {
    pub call: &'a Call,
    pub(super) groups: Vec<Group>,
}

impl Finished<'_> {
    fn map<T: Send>(
        self,
        finish: impl Fn(Summary, u64, Option<&Model>) -> core::Result<Option<T>> + Sync,
    ) -> Result<Vec<Option<T>>> {
        let one = |Group { summary, dropped, model, .. }| {
            self.call.job.check()?;
            summary.map_or(Ok(None), |summary| {
                finish(summary, dropped, model.as_ref().map(|(_, model)| &**model))
            })
        };
        let parallel =
            self.groups.len() > 1 && self.call.run.as_ref().is_none_or(|run| run.fits_parallel_solvers());
        let results: core::Result<_> = if parallel {
            self.groups.into_par_iter().map(one).collect()
        } else {
            self.groups.into_iter().map(one).collect()
        };
        results.or_fail()
    }

    /// A result from the statistics of each group that has samples.
    pub fn with_grams<T: Send>(
        self,
        solve: impl Fn(Grams, &Options, &Job) -> core::Result<T> + Sync,
    ) -> Result<Vec<Option<T>>> {
        let Call { options, job, .. } = self.call;
        self.map(|summary, dropped, _| {
            let Summary::Grams(accumulator) = summary else { return Ok(None) };
            let Some(grams) = accumulator.finish()? else { return Ok(None) };
            let axes = grams.axes.clone().with_labels(options.labels.clone())?;
            solve(Grams { axes, dropped, ..grams }, options, job).map(Some)
        })
    }

    /// The statistics of each group.
    pub fn statistics(self) -> Result<ArrayRef> {
        Ok(Grams::to_array(&self.with_grams(|grams, _, _| Ok(grams))?))
    }

    /// The model of each group, by an estimator that keeps samples.
    pub fn iterate(self) -> Result<ArrayRef> {
        let Call { spec, options, job, run, .. } = self.call;
        Ok(Fit::to_array(&self.map(|summary, dropped, start| {
            let Summary::Samples(mut accumulator) = summary else { return Ok(None) };
            accumulator.count_dropped(dropped);
            Ok(accumulator.solve(spec.method, options, start, job)?.map(|stage| match stage {
                Stage::Done(fit) => *fit,
                Stage::Scan(scans) => {
                    let so_far = scans.so_far().clone();
                    let problem = run
                        .as_ref()
                        .map_or_else(|| NO_RESCAN.into(), |run| format!("{UNFINISHED}{}", run.defer(scans)));
                    Fit { model: Err(problem), ..so_far }
                }
            }))
        })?))
    }
}
