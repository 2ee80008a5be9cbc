//! Newton's method under a weighted lasso, with the signs of each step settled by pivoting.

use itertools::{Itertools, izip};

use super::Squared;
use crate::kernel::{axpy, dot};
use crate::linalg::{self, Matrix};
use crate::solvers::sparse::Penalised;
use crate::solvers::teralasso::concave::{FIRST_ACCURACY, unbounded};
use crate::solvers::teralasso::hessian::{Hessian, Support};
use crate::solvers::teralasso::restricted::Restricted;
use crate::solvers::teralasso::{FORBIDDEN, Point, Solution, least_subgradient};
use crate::{Error, Job, Lease, Part, Penalty, Result, message};

/// Most problems take under twenty steps. SCAD and MCP converge linearly, and can take some hundreds.
const MOST_STEPS: usize = 1000;
const MOST_HALVINGS: i32 = 30;
/// The share of the gain that the slope promises which a step must bring.
const ARMIJO: f64 = 0.01;
/// Below this share of the objective a gain is mostly rounding, and the residual judges a step.
const ROUNDING: f64 = 1e-9;
/// How often a step is solved for again with other entries held at zero. Under ten mostly settle them.
const PIVOTS: usize = 15;
/// Up to so many coordinates, a Cholesky factor costs less than conjugate gradients.
const FEW: usize = 300;
/// Those give way to it after so many iterations, as the problem is then ill-conditioned.
const PATIENCE: usize = 120;

/// The Hessian on the coordinates that may move.
enum Equations<'a> {
    Dense(Matrix, #[expect(dead_code, reason = "it holds the memory")] Lease),
    Iterative {
        of_determinant: Restricted<'a>,
        problem: &'a Squared,
        free: &'a [usize],
        diagonal: Vec<f64>,
        error: f64,
    },
}

impl Equations<'_> {
    fn apply(&self, step: &[f64]) -> Vec<f64> {
        match self {
            Self::Dense(matrix, _) => (0..step.len()).map(|at| dot(matrix.col_as_slice(at), step)).collect(),
            Self::Iterative { of_determinant, problem, free, .. } => {
                let mut whole = vec![0.0; problem.scales.len()];
                izip!(*free, step).for_each(|(&at, &step)| whole[at] = step);
                let whole = problem.quadratic(&whole);
                izip!(of_determinant.apply(step), *free).map(|(image, &at)| image + whole[at]).collect()
            }
        }
    }

    /// Solves for the coordinates that are `open`, and gives 0 for the others.
    fn solve(&self, mut side: Vec<f64>, open: &[bool]) -> Option<Vec<f64>> {
        let masked = |values: Vec<f64>| {
            izip!(values, open).map(|(value, &open)| if open { value } else { 0.0 }).collect_vec()
        };
        match self {
            Self::Dense(matrix, _) => {
                let places = open.iter().positions(|&open| open).collect_vec();
                // Shifts between the modes have no curvature.
                let root = [1e-13, 1e-9].into_iter().find_map(|ridge| {
                    let mut part = linalg::submatrix(matrix, &places);
                    (0..places.len()).for_each(|at| part[(at, at)] *= 1.0 + ridge);
                    linalg::cholesky(part)
                })?;
                let mut part = places.iter().map(|&at| side[at]).collect_vec();
                linalg::solve_cholesky(&root, &mut part);
                izip!(places, part).for_each(|(at, value)| side[at] = value);
                Some(masked(side))
            }
            Self::Iterative { diagonal, error, .. } => {
                let precondition =
                    |left: &[f64]| izip!(left, diagonal).map(|(left, entry)| left / entry).collect_vec();
                let side = masked(side);
                let goal = error * error * dot(&side, &precondition(&side));
                let is_small = |left: &[f64], _| dot(left, &precondition(left)) <= goal;
                let (step, steps) = linalg::conjugate_gradients(
                    side,
                    |step| masked(self.apply(step)),
                    precondition,
                    is_small,
                    PATIENCE,
                );
                steps.map(|_| step)
            }
        }
    }

    /// A step from `x` that descends the `slopes` and changes no sign. A sign of 0 is that of a coordinate without a kink.
    ///
    /// This is block principal pivoting. `None` where conjugate gradients cannot settle the signs.
    fn step(&self, x: &[f64], slopes: &[f64], signs: &[f64]) -> Option<Vec<f64>> {
        let (mut open, mut step, mut best) = (vec![true; x.len()], vec![0.0; x.len()], None);
        let left =
            |step: &[f64]| izip!(slopes, self.apply(step)).map(|(slope, pull)| -slope - pull).collect_vec();
        for _ in 0..PIVOTS {
            // Correcting the last step lets the accuracy of rough solves add up.
            axpy(1.0, &self.solve(left(&step), &open)?, &mut step);
            let pulls = left(&step);
            let crossing = (0..x.len()).filter(|&at| (x[at] + step[at]) * signs[at] < 0.0).collect_vec();
            let released = (0..x.len()).filter(|&at| !open[at] && pulls[at] * signs[at] > 0.0).collect_vec();
            if crossing.is_empty() && released.is_empty() {
                return Some(step);
            }
            crossing.into_iter().for_each(|at| (open[at], step[at]) = (false, -x[at]));
            released.into_iter().for_each(|at| open[at] = true);
            let gain = (dot(&left(&step), &step) - dot(slopes, &step)) / 2.0;
            if gain > best.as_ref().map_or(0.0, |(most, _)| *most) {
                best = Some((gain, step.clone()));
            }
        }
        best.map(|(_, step)| step).or_else(|| self.is_exact().then(|| self.cautious(x, slopes, signs)))
    }

    fn is_exact(&self) -> bool {
        matches!(self, Self::Dense(..))
    }

    /// The best step down the slopes themselves, which descends even where pivoting goes round in circles.
    fn cautious(&self, x: &[f64], slopes: &[f64], signs: &[f64]) -> Vec<f64> {
        let length = dot(slopes, slopes) / dot(slopes, &self.apply(slopes));
        let step = |(x, slope, sign): (&f64, &f64, &f64)| {
            if (x - length * slope) * sign < 0.0 { -x } else { -length * slope }
        };
        izip!(x, slopes, signs).map(step).collect()
    }
}

impl Squared {
    /// The objective under the penalty of each coordinate, and the least subgradient.
    fn assess(&self, point: &Point, rho: &[f64]) -> (f64, Vec<f64>) {
        let (x, gradient) = (self.coordinates(&point.factors), self.set.gather(&point.gradient));
        let charges: f64 = izip!(&x, rho).map(|(x, rho)| rho * x.abs()).sum();
        (
            point.objective + charges,
            izip!(x, gradient, rho).map(|(x, g, &rho)| least_subgradient(x, g, rho)).collect(),
        )
    }

    fn residual(&self, least: &[f64]) -> f64 {
        linalg::greatest(
            izip!(least, &self.scales)
                .map(|(least, scale)| if least.is_nan() { f64::INFINITY } else { least.abs() * scale }),
        )
    }

    /// The step of each coordinate, by conjugate gradients until those have failed once and left `is_stiff` set.
    fn direction(
        &self,
        point: &Point,
        (least, rho): (&[f64], &[f64]),
        is_stiff: &mut bool,
        job: &Job,
    ) -> Result<Option<Vec<f64>>> {
        let (x, entries) = (self.coordinates(&point.factors), self.set.iter().collect_vec());
        let is_in = |at: &usize| x[*at] != 0.0 || rho[*at] == 0.0;
        // Strong correlation makes most pairs look like edges at first, so only the strongest join at a time.
        let joining = (0..x.len()).filter(|at| !is_in(at) && least[*at] != 0.0);
        let strength = |at: &usize| least[*at].abs() * self.scales[*at];
        let joining = joining
            .k_largest_by((0..x.len()).filter(is_in).count(), |a, b| strength(a).total_cmp(&strength(b)));
        let free = &(0..x.len()).filter(is_in).chain(joining).sorted().collect_vec();
        let of_mode = |mode: usize| {
            free.iter()
                .map(|&at| entries[at])
                .filter(|entry| entry.0 == mode)
                .map(|(_, i, j)| (i, j))
                .collect()
        };
        let support =
            Support { sizes: self.set.sizes.clone(), entries: (0..self.grams.len()).map(of_mode).collect() };
        let sign = |&at: &usize| {
            if rho[at] == 0.0 { 0.0 } else { (if x[at] == 0.0 { -least[at] } else { x[at] }).signum() }
        };
        let [own, slopes] = [&x[..], least].map(|values| free.iter().map(|&at| values[at]).collect_vec());
        let (signs, hessian) =
            (free.iter().map(sign).collect_vec(), Hessian::new(&point.eigen, &point.spectrum));
        let mut step = None;
        if !*is_stiff && free.len() > FEW {
            let error = (0.3 * self.residual(least)).clamp(1e-3, 0.03);
            let of_determinant = hessian.restrict(&support, &hessian.terms(error));
            let own_part = |(k, i, j): (usize, usize, usize)| {
                support.weight(k, i, j) * self.grams[k][(i, i)].midpoint(self.grams[k][(j, j)])
            };
            let diagonal =
                izip!(of_determinant.diagonal(), support.iter().map(own_part)).map(|(a, b)| a + b).collect();
            step = Equations::Iterative { of_determinant, problem: self, free, diagonal, error }
                .step(&own, &slopes, &signs);
            *is_stiff = step.is_none();
        }
        if step.is_none() {
            let lease = job.require(2 * free.len().pow(2) * size_of::<f64>(), || {
                "a Sylvester model with so many edges".into()
            })?;
            let mut matrix = hessian.assemble(&support, &vec![0.0; self.grams.len()]);
            self.add_hessian(free, &mut matrix);
            linalg::mirror(matrix.as_mut());
            step = Equations::Dense(matrix, lease).step(&own, &slopes, &signs);
        }
        Ok(step.map(|step| {
            let mut whole = vec![0.0; x.len()];
            izip!(free, step).for_each(|(&at, step)| whole[at] = step);
            whole
        }))
    }

    /// Descends under the penalty whose slope is `slope(mode, i, j, entry)`, until `tol` or for as long as it can.
    pub fn descend(
        &self,
        start: Vec<Matrix>,
        slope: impl Fn(usize, usize, usize, f64) -> f64,
        tol: f64,
        limit: usize,
        job: &Job,
    ) -> Result<Solution> {
        let (mut point, mut is_stiff, mut iterations) = (self.evaluate(start)?, false, 0);
        loop {
            job.check()?;
            let x = self.coordinates(&point.factors);
            let weigh = |((k, i, j), &x): ((usize, usize, usize), &f64)| {
                if i == j { 0.0 } else { self.set.weight(k, i, j) * slope(k, i, j, x) }
            };
            let rho = self.set.iter().zip(&x).map(weigh).collect_vec();
            let (objective, least) = self.assess(&point, &rho);
            point.residual = self.residual(&least);
            let step = (point.residual > tol && iterations < limit)
                .then(|| self.direction(&point, (&least, &rho), &mut is_stiff, job));
            let (Some(step), mut next) = (step.transpose()?.flatten(), None) else {
                return Ok(Solution { point, iterations });
            };
            let promised = -dot(&least, &step);
            for length in
                (0..MOST_HALVINGS).map(|halvings| 0.5f64.powi(halvings)).take_while(|_| promised > 0.0)
            {
                let trial = self.evaluate(
                    self.set.scatter(&izip!(&x, &step).map(|(x, step)| x + length * step).collect_vec()),
                )?;
                let (reached, least) = self.assess(&trial, &rho);
                let is_level = (reached - objective).abs() <= ROUNDING * (1.0 + objective.abs());
                if reached < objective - ARMIJO * length * promised
                    || is_level && self.residual(&least) < point.residual
                {
                    next = Some(trial);
                    break;
                }
            }
            match next {
                Some(next) => (point, iterations) = (next, iterations + 1),
                None if !is_stiff => is_stiff = true,
                None => return Ok(Solution { point, iterations }),
            }
        }
    }

    fn identity(&self) -> Vec<Matrix> {
        self.set.sizes.iter().map(|&d| Matrix::identity(d, d)).collect()
    }
}

impl Penalised for Squared {
    fn strengths(&self) -> Vec<Vec<f64>> {
        let empty = self.descend(
            self.identity(),
            |_, _, _, _| FORBIDDEN,
            FIRST_ACCURACY,
            MOST_STEPS,
            &Job::default(),
        );
        let sizes = |gradient: &Matrix| linalg::edges(gradient).map(|at| gradient[at].abs()).collect();
        empty.map_or_else(
            |_| vec![Vec::new(); self.grams.len()],
            |empty| empty.point.gradient.iter().map(sizes).collect(),
        )
    }

    fn minimise(
        &self,
        (penalty, rho): (Penalty, &[f64]),
        start: Option<Vec<Matrix>>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solution> {
        let start = match start {
            None if penalty != Penalty::Lasso => {
                self.minimise((Penalty::Lasso, rho), None, tol.max(FIRST_ACCURACY), limit, job)?.point.factors
            }
            start => start.unwrap_or_else(|| self.identity()),
        };
        let found = self.descend(
            start,
            |k, _, _, x| penalty.slope(rho[k].min(FORBIDDEN), x.abs()),
            tol,
            limit.unwrap_or(MOST_STEPS),
            job,
        )?;
        match found.iterations {
            MOST_STEPS if penalty != Penalty::Lasso => Err(unbounded(penalty)),
            MOST_STEPS => Err(Error::NoEstimate(
                message!["no estimate was found, as the factors grow without end"; "raise ", Part::setting("rho")],
            )),
            _ => Ok(found),
        }
    }

    fn prefers(&self, earlier: &Point, point: &Point) -> bool {
        earlier.objective < point.objective
    }

    fn refit(
        &self,
        start: Vec<Matrix>,
        edges: &[Matrix],
        tol: f64,
        limit: usize,
        job: &Job,
    ) -> Result<Point> {
        Ok(self
            .descend(
                start,
                |k, i, j, _| if edges[k][(i, j)] == 0.0 { FORBIDDEN } else { 0.0 },
                tol,
                limit,
                job,
            )?
            .point)
    }
}
