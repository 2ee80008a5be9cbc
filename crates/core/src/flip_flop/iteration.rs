//! The flip-flop iteration. It asks for partial traces, and does not care where they come from.

use itertools::Itertools;

use super::existence::{CURES, Noise};
use super::extrapolation::Extrapolation;
use super::rule::Rule;
use super::source::{Corrected, Held, Source};
use crate::linalg::{self, Matrix};
use crate::{Axes, Error, Job, Result, model};

/// Which modes an iteration updates.
#[derive(Debug, Clone)]
pub(super) enum Schedule {
    /// Each in turn.
    Cyclic,
    /// The one with the largest residual.
    Greedy,
    /// Each in turn, extrapolating after every sweep.
    Sweeps,
    /// All at once, for when a pass costs more than its arithmetic. A subsample tells how they move each other.
    Leaps(Option<Held>),
}

/// When an iteration ends.
#[derive(Debug, Clone, Copy)]
pub(super) struct Limits {
    pub tol: f64,
    pub iterations: usize,
}

/// A model to return to if a bold step makes things worse.
#[derive(Debug)]
struct Fallback {
    roots: Vec<Matrix>,
    traces: Vec<Option<Matrix>>,
    objective: f64,
    residual: f64,
}

/// Iterates Θ_k ← A_kᵀ G_k⁻¹ A_k on triangular roots A_k, where Θ_k = A_kᵀ A_k and G_k is the partial trace.
#[derive(Debug)]
pub(super) struct Iteration {
    axes: Axes,
    pub rule: Rule,
    schedule: Schedule,
    limits: Limits,
    pub roots: Vec<Matrix>,
    /// The mean square of the whitened samples. The model is (Θ_1 ⊗ … ⊗ Θ_L) / `scale`.
    pub scale: f64,
    pub iterations: usize,
    /// The residual that each update found.
    history: Vec<f64>,
    /// At the current roots, and over `scale`.
    traces: Vec<Option<Matrix>>,
    residuals: Vec<Option<f64>>,
    /// The mode that a sweep starts with, and the one whose turn it is.
    first: usize,
    next: usize,
    /// A test to run on the first partial traces, and the roots to go on from after it.
    opening: Option<(Option<Noise>, Option<Vec<Matrix>>)>,
    /// Whether any sweep has gained little.
    slow: bool,
    extrapolation: Option<Extrapolation>,
    fallback: Option<Fallback>,
}

impl Iteration {
    pub fn new(axes: &Axes, rule: Rule, schedule: Schedule, limits: Limits, roots: Vec<Matrix>) -> Self {
        let (traces, residuals) = (vec![None; roots.len()], vec![None; roots.len()]);
        // The largest mode is the least well known, so the others gain most from its going first.
        let largest =
            axes.shape().sizes().iter().position_max().filter(|_| matches!(schedule, Schedule::Sweeps));
        let first = largest.unwrap_or(0);
        Self {
            axes: axes.clone(),
            rule,
            schedule,
            limits,
            roots,
            scale: 1.0,
            iterations: 0,
            history: Vec::new(),
            traces,
            residuals,
            first,
            next: first,
            opening: None,
            slow: false,
            extrapolation: None,
            fallback: None,
        }
    }

    /// Tests the first partial traces against `noise`. Then goes on from `start`, or updates all modes at once.
    pub fn opening(self, noise: Option<Noise>, start: Option<Vec<Matrix>>) -> Self {
        Self { opening: Some((noise, start)), ..self }
    }

    /// Iterates to the end on samples in memory.
    pub fn run(&mut self, source: &mut dyn Source, job: &Job) -> Result<()> {
        loop {
            let modes = self.wanted();
            if self.absorb(&modes, source.traces(&self.roots, &modes), job)? {
                return Ok(());
            }
        }
    }

    /// The modes whose partial traces are needed next.
    fn wanted(&self) -> Vec<usize> {
        let in_turn = matches!(self.schedule, Schedule::Cyclic | Schedule::Sweeps);
        if self.choosing() && self.traces[self.next].is_some() {
            self.traces.iter().positions(Option::is_none).collect()
        } else if in_turn && self.opening.is_none() && self.traces[self.next].is_none() && !self.exhausted() {
            vec![self.next]
        } else if in_turn {
            self.residuals.iter().positions(Option::is_none).collect()
        } else {
            (0..self.roots.len()).collect()
        }
    }

    fn exhausted(&self) -> bool {
        self.iterations >= self.limits.iterations
    }

    fn choosing(&self) -> bool {
        matches!(&self.rule, Rule::Lasso(lasso) if lasso.choices_left > 0) && !self.exhausted()
    }

    /// The largest residual known at the current roots.
    pub fn residual(&self) -> f64 {
        linalg::greatest(self.residuals.iter().flatten().copied())
    }

    /// By what factor the last sweep cut the residual.
    pub fn rate(&self) -> f64 {
        let mut sweeps =
            self.history.rchunks_exact(self.roots.len()).map(|sweep| linalg::greatest(sweep.iter().copied()));
        sweeps.next_tuple().map_or(0.0, |(last, before)| last / before)
    }

    /// Takes partial traces at the current roots, and moves on. Returns whether the iteration has ended.
    pub fn absorb(&mut self, modes: &[usize], raw: Vec<Matrix>, job: &Job) -> Result<bool> {
        let opening = self.opening.take();
        if let Some((Some(noise), _)) = &opening {
            noise.check(&self.axes, &raw)?;
        }
        if let Some((_, Some(start))) = opening {
            self.roots = start;
            return Ok(false);
        }
        for (&mode, raw) in modes.iter().zip(&raw) {
            let mut trace = self.rule.prepare(mode, raw, &self.roots);
            self.scale = linalg::mean_diagonal(&trace);
            trace *= faer::Scale(self.scale.recip());
            self.residuals[mode] = Some(self.rule.residual(mode, &trace, &self.roots[mode])?);
            self.traces[mode] = Some(trace);
        }
        job.report(self.residual())?;
        if self.choosing() && self.residual() <= self.rule.choose_below(self.limits.tol) {
            if self.traces.iter().any(Option::is_none) {
                return Ok(false);
            }
            self.choose_penalty(job)?;
        }
        let settled = self.residual() <= self.limits.tol;
        if settled || self.exhausted() {
            return Ok(self.residuals.iter().all(Option::is_some));
        }
        self.step(&raw, opening.is_some(), job)?;
        Ok(self.residuals.iter().all(Option::is_some)
            && (self.residual() <= self.limits.tol && !self.choosing() || self.exhausted()))
    }

    fn choose_penalty(&mut self, job: &Job) -> Result<()> {
        let traces = self.traces.iter().flatten().cloned().collect_vec();
        if let Rule::Lasso(lasso) = &mut self.rule
            && lasso.choose(&traces, &self.roots, job)?
        {
            self.residuals.fill(Some(1.0));
            self.fallback = None;
        }
        Ok(())
    }

    fn step(&mut self, raw: &[Matrix], opening: bool, job: &Job) -> Result<()> {
        self.history.push(self.residual());
        self.iterations += 1;
        if let Some(fallback) = self.fallback.take().filter(|fallback| self.worse_than(fallback)) {
            self.extrapolation = None;
            if matches!(self.rule, Rule::Inverse(_)) {
                (self.roots, self.traces) = (fallback.roots, fallback.traces);
            }
            // A step in one mode always descends.
            let Some(mode) = self.worst_mode()? else {
                self.forget();
                return Ok(());
            };
            return self.update(mode, job);
        }
        match self.schedule.clone() {
            _ if opening && self.roots.len() > 1 => self.leap(None, raw, job),
            Schedule::Leaps(subsample) => self.leap_with_care(subsample, raw, job),
            Schedule::Greedy => self.worst_mode()?.map_or(Ok(()), |mode| self.update(mode, job)),
            Schedule::Cyclic => self.update(self.next, job),
            Schedule::Sweeps => self.update(self.next, job).map(|()| self.extrapolate_sweep()),
        }
    }

    fn worst_mode(&self) -> Result<Option<usize>> {
        let known = self.traces.iter().enumerate().filter_map(|(mode, trace)| Some((mode, trace.as_ref()?)));
        let residuals =
            known.map(|(mode, trace)| Ok((mode, self.rule.residual(mode, trace, &self.roots[mode])?)));
        Ok(residuals
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .map(|(mode, _)| mode))
    }

    fn forget(&mut self) {
        self.traces.fill(None);
        self.residuals.fill(None);
    }

    fn update(&mut self, mode: usize, job: &Job) -> Result<()> {
        let (trace, before) = (self.traces[mode].take(), self.residual());
        self.forget();
        if let Some(trace) = trace {
            let residual =
                self.rule.update(&self.axes, mode, (&trace, before), &mut self.roots[mode], job)?;
            // Only the inverse leaves the mean square as it was, and so the model known without another pass.
            let known = matches!(self.rule, Rule::Inverse(_)) || self.roots.len() > 1;
            self.residuals[mode] = known.then_some(residual);
            self.next = (mode + 1) % self.roots.len();
        }
        Ok(())
    }

    /// −2 log-likelihood / (n p), up to a constant.
    fn objective(&self) -> f64 {
        self.scale.ln() - self.roots.iter().map(model::log_scale).sum::<f64>()
    }

    fn worse_than(&self, fallback: &Fallback) -> bool {
        // Near the end the objective moves by less than its rounding, so the residual has a say too.
        let lower = matches!(self.rule, Rule::Inverse(_))
            && self.objective() + self.coming_gain() <= fallback.objective + 1e-10;
        !(lower || self.residual() < fallback.residual) || !self.scale.is_normal()
    }

    /// How the next step of a sweep will change the objective. An extrapolation counts on that step.
    fn coming_gain(&self) -> f64 {
        let trace = self.traces[self.next].as_ref().filter(|_| matches!(self.schedule, Schedule::Sweeps));
        trace.cloned().and_then(linalg::cholesky).map_or(0.0, |root| model::log_scale(&root))
    }

    fn remember(&mut self, residual: f64) {
        let (roots, traces, objective) = (self.roots.clone(), self.traces.clone(), self.objective());
        self.fallback = Some(Fallback { roots, traces, objective, residual });
    }

    /// Extrapolates at the end of a sweep.
    fn extrapolate_sweep(&mut self) {
        let residual = self.history[self.history.len() - 1];
        if self.next != self.first
            || self.roots.len() == 1
            || matches!(self.rule, Rule::Lasso(_))
            || residual > 0.3
        {
            return;
        }
        // Where plain sweeps are quick, extrapolating would only cost a step. Their history serves if they slow down.
        self.slow |= self.rate() > 0.05;
        let Some(extrapolation) = &mut self.extrapolation else {
            // The next step replaces the first mode's root, whatever that is.
            self.extrapolation = Some(Extrapolation::new(&self.roots, Some(self.first)));
            return;
        };
        if let Some(roots) = extrapolation.next(&self.roots, self.slow && residual > 3.0 * self.limits.tol) {
            self.remember(0.0);
            self.roots = roots;
            self.forget();
        }
    }

    fn leap_with_care(&mut self, subsample: Option<Held>, raw: &[Matrix], job: &Job) -> Result<()> {
        self.remember(self.residual());
        let near = self.residual() < 0.3 && matches!(self.rule, Rule::Inverse(_));
        let extrapolation = self.extrapolation.take();
        let mut extrapolation =
            near.then(|| extrapolation.unwrap_or_else(|| Extrapolation::new(&self.roots, None)));
        self.leap(subsample, raw, job)?;
        if let Some(roots) =
            extrapolation.as_mut().and_then(|extrapolation| extrapolation.next(&self.roots, true))
        {
            self.roots = roots;
        }
        self.extrapolation = extrapolation;
        Ok(())
    }

    /// Updates every mode from the traces of one pass.
    fn leap(&mut self, subsample: Option<Held>, raw: &[Matrix], job: &Job) -> Result<()> {
        if let Some(mut corrected) =
            subsample.and_then(|subsample| Corrected::new(subsample, &self.roots, raw))
        {
            let limits = Limits { tol: 0.01 * self.residual().min(1.0), iterations: 20 * self.roots.len() };
            let mut inner =
                Self::new(&self.axes, self.rule.fixed(), Schedule::Sweeps, limits, self.roots.clone());
            match inner.run(&mut corrected, &job.quiet()) {
                Ok(()) => {
                    self.rule.take_factors(inner.rule);
                    self.roots = inner.roots;
                    self.forget();
                    return Ok(());
                }
                Err(Error::NoEstimate(_)) => self.schedule = Schedule::Leaps(None),
                Err(error) => return Err(error),
            }
        }
        let before = self.residual();
        for (mode, trace) in self.traces.iter().enumerate() {
            if let Some(trace) = trace {
                self.rule.update(&self.axes, mode, (trace, before), &mut self.roots[mode], job)?;
            }
        }
        self.forget();
        Ok(())
    }

    /// For each mode, the mean of Θ\[i,i\] Θ⁻¹\[i,i\]: how much the factor magnifies rounding, whatever its units.
    pub fn conditions(&self) -> Vec<f64> {
        let condition = |root: &Matrix| {
            let inverse = linalg::invert_lower(root);
            let products = root
                .col_iter()
                .zip(inverse.row_iter())
                .map(|(a, b)| a.squared_norm_l2() * b.squared_norm_l2());
            products.sum::<f64>() / root.nrows() as f64
        };
        self.roots.iter().map(condition).collect()
    }

    /// The residual, raised to what rounding the factors to `f64` could make of it.
    ///
    /// Fails if that is above the tolerance, unless the caller `accepts_unfinished` iterates.
    pub fn verdict(&self, accepts_unfinished: bool) -> Result<f64> {
        let conditions = self.conditions();
        let blur = |(condition, root): (&f64, &Matrix)| {
            4.0 * f64::EPSILON * condition * (root.nrows() as f64).sqrt()
        };
        let blur = linalg::greatest(conditions.iter().zip(&self.roots).map(blur));
        let (residual, tol) = (self.residual().max(blur), self.limits.tol);
        if residual <= tol || accepts_unfinished && residual.is_finite() {
            return Ok(residual);
        }
        let worst =
            self.axes.describe_mode(conditions.iter().position_max_by(|a, b| a.total_cmp(b)).unwrap_or(0));
        Err(Error::NoEstimate(if blur > tol {
            format!(
                "the factor of {worst} is too ill-conditioned for a residual below {blur:.0e}; raise tol, {CURES}"
            )
        } else {
            format!(
                "the residual is still {residual:.1e} after {} iterations, so the estimate may not exist; \
                 {worst} is the worst conditioned; raise tol or max_iterations, {CURES}",
                self.iterations
            )
        }))
    }
}
