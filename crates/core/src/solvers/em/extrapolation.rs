//! Anderson acceleration of EM. It mixes the factors themselves, so that a graph's zeros stay exact.

use itertools::Itertools;

use crate::linalg::{self, Matrix};
use crate::solvers::anderson::Anderson;
use crate::{Job, Kind, Lease, Model, Result, Shape, grid};

/// The steps that it goes by if there is room for them, and if there is not.
const MEMORY: (usize, usize) = (12, 2);
/// Above this residual the iteration is far from linear.
const LINEAR: f64 = 0.3;
/// The residual of a slow iteration rises and falls. A mix that multiplies the least so far by this is undone.
const WORSE: f64 = 5.0;

pub(super) struct Extrapolation {
    memory: usize,
    history: Option<History>,
    /// The plain step, while a mix stands in its place.
    plain: Option<Model>,
    _lease: Option<Lease>,
}

struct History {
    anderson: Anderson,
    /// The first model, in whose metric steps are measured: the inverses of its roots, and those roots.
    inverses: Vec<Matrix>,
    roots: Vec<Matrix>,
    least: f64,
}

fn lower(matrix: &Matrix) -> impl Iterator<Item = f64> {
    (0..matrix.ncols()).flat_map(|j| matrix.col_as_slice(j)[j..].iter().copied())
}

/// Whether two models have the same graph, without which a mix of them would have the edges of both.
fn have_same_graph(a: &[Matrix], b: &[Matrix]) -> bool {
    a.iter().flat_map(lower).zip(b.iter().flat_map(lower)).all(|(a, b)| (a == 0.0) == (b == 0.0))
}

impl History {
    fn new(model: &Model, memory: usize, least: f64) -> Result<Self> {
        let mut factors = model.dense_factors();
        if model.kind() != Kind::Product {
            // A change in one factor of a sum counts against all that the others add to its diagonal.
            let means = factors.iter().map(linalg::mean_diagonal).collect_vec();
            let least = |own: f64| (means.iter().sum::<f64>() - own) / model.shape().cells() as f64;
            factors
                .iter_mut()
                .zip(&means)
                .for_each(|(factor, &own)| linalg::shift_diagonal(factor, least(own)));
        }
        let roots =
            Model::new(model.kind(), model.axes().clone(), vec![0.0], factors)?.roots()?.roots().to_vec();
        Ok(Self {
            anderson: Anderson::new(memory),
            inverses: roots.iter().map(linalg::invert_lower).collect(),
            roots,
            least,
        })
    }

    /// A step, in coordinates that are free of units.
    fn measure(&self, from: &Model, to: &Model, (before, after): (&[Matrix], &[Matrix])) -> Vec<f64> {
        let (shape, mut step) = (from.shape(), Vec::new());
        for (before, after, inverse) in itertools::izip!(before, after, &self.inverses) {
            let weight = (inverse.nrows() as f64).sqrt().recip();
            step.extend(
                lower(&linalg::congruence(inverse.transpose(), &(after - before)))
                    .map(|entry| weight * entry),
            );
        }
        let shift =
            to.mean().iter().zip(from.mean()).map(|(to, from)| (to - from) / (shape.cells() as f64).sqrt());
        let shift = shift.cycle().take(shape.cells()).collect_vec();
        match from.kind() {
            Kind::Product => step.extend(grid::multiply_modes(shape, shift, &self.roots)),
            Kind::Sylvester => step.extend(grid::multiply_sum(shape, &shift, before)),
            Kind::Sum => {
                for (mode, root) in self.roots.iter().enumerate() {
                    step.extend(grid::multiply_mode(&shift, root.as_ref(), shape.stride(mode)));
                }
            }
        }
        step
    }
}

impl Extrapolation {
    pub fn new(shape: &Shape, job: &Job) -> Self {
        let step = shape.factor_entries().saturating_add((shape.order() + 1) * shape.cells());
        let lease = job.try_lease(step.saturating_mul(MEMORY.0 * size_of::<f64>()));
        Self {
            memory: if lease.is_some() { MEMORY.0 } else { MEMORY.1 },
            history: None,
            plain: None,
            _lease: lease,
        }
    }

    /// The plain step, if the mix that stood in its place has this `residual` and must be undone.
    pub fn retreat(&mut self, residual: f64) -> Option<Model> {
        let plain = self.plain.take()?;
        self.history.take_if(|history| residual > WORSE * history.least).map(|_| plain)
    }

    /// The model to go on from after a step. `residual` is that of `from`, or `None` if the steps before were of another kind.
    pub fn next(&mut self, from: &Model, to: Model, residual: Option<f64>) -> Result<Model> {
        let (before, after) = (from.dense_factors(), to.dense_factors());
        let Some(residual) =
            residual.filter(|&residual| residual < LINEAR && have_same_graph(&before, &after))
        else {
            self.history = None;
            return Ok(to);
        };
        let history = match &mut self.history {
            Some(history) => history,
            none => none.insert(History::new(from, self.memory, residual)?),
        };
        history.least = history.least.min(residual);
        let image = after.iter().flat_map(lower).chain(to.mean().iter().copied()).collect();
        let step = history.measure(from, &to, (&before, &after));
        let mut mixed = history.anderson.next(image, step).into_iter();
        if !history.anderson.extrapolated() {
            return Ok(to);
        }
        let mut factors = after;
        for factor in &mut factors {
            (0..factor.ncols()).for_each(|j| {
                factor.col_as_slice_mut(j)[j..]
                    .iter_mut()
                    .zip(&mut mixed)
                    .for_each(|(entry, value)| *entry = value)
            });
            linalg::mirror(factor.as_mut());
        }
        match Model::new(to.kind(), to.axes().clone(), mixed.collect(), factors).and_then(Model::normalised) {
            Ok(mix) => mix.with_tails(self.plain.insert(to).tails()),
            Err(_) => {
                self.history = None;
                Ok(to)
            }
        }
    }
}
