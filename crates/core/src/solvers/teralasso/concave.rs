//! SCAD and MCP, by the local linear approximation of Zou and Li ("One-step sparse estimates in nonconcave penalized
//! likelihood models"): a series of lassos, each weighted by the penalty's slope at the last solution.

use super::problem::FORBIDDEN;
use super::{MOST_ITERATIONS, Problem, Solution};
use crate::linalg::Matrix;
use crate::{Error, Job, Part, Penalty, Result, message};

/// The a of Fan and Li's SCAD, and the γ of Zhang's MCP, as their papers recommend.
const SCAD: f64 = 3.7;
const MCP: f64 = 3.0;
/// The next weights will move a solution again, so it is found only to this share of the residual.
const STEP_ACCURACY: f64 = 0.1;
/// The first lasso is solved this far, so that the stationary point does not depend on the solver's route.
pub(crate) const FIRST_ACCURACY: f64 = 1e-4;

impl Penalty {
    /// The derivative at an entry of this size.
    pub(crate) fn slope(self, rho: f64, size: f64) -> f64 {
        match self {
            Self::Count if size == 0.0 => FORBIDDEN,
            Self::Count => 0.0,
            Self::Lasso => rho,
            Self::Scad => ((SCAD * rho - size) / (SCAD - 1.0)).clamp(0.0, rho),
            Self::Mcp => (rho - size / MCP).max(0.0),
        }
    }
}

pub(crate) fn unbounded(penalty: Penalty) -> Error {
    Error::NoEstimate(message![
        "no estimate was found: ", Part::set("penalty", penalty.name()), " leaves large edges free to grow without end \
        where samples are few, indices depend on each other, or their units differ";
        "raise ", Part::setting("rho"), ", or use ", Part::set("penalty", "lasso")
    ])
}

impl Problem {
    /// The weighted lasso that touches a penalty at these factors.
    pub fn tangent(&self, penalty: Penalty, rho: &[f64], factors: &[Matrix]) -> Self {
        self.with_penalties(|mode, i, j| penalty.slope(rho[mode].min(FORBIDDEN), factors[mode][(i, j)].abs()))
    }

    /// A stationary point under a penalty, from `start` or else from the lasso's solution.
    pub fn solve_penalised(
        &self,
        (penalty, rho): (Penalty, &[f64]),
        start: Option<Vec<Matrix>>,
        tol: f64,
        limit: Option<usize>,
        job: &Job,
    ) -> Result<Solution> {
        let mut solution = match start {
            start if penalty == Penalty::Lasso => return self.with_rho(rho).solve(start, tol, limit, job),
            Some(factors) => Solution { point: self.evaluate(factors)?, iterations: 0 },
            None => self.with_rho(rho).solve(None, tol.max(FIRST_ACCURACY), limit, job)?,
        };
        loop {
            let (Solution { mut point, iterations }, most) = (solution, limit.unwrap_or(MOST_ITERATIONS));
            let tangent = self.tangent(penalty, rho, &point.factors);
            (point.objective, point.residual) = tangent.reassess(&point);
            if point.residual <= tol || iterations >= most && limit.is_some() {
                return Ok(Solution { point, iterations });
            }
            if iterations >= most {
                return Err(unbounded(penalty));
            }
            let (goal, left) =
                ((STEP_ACCURACY * point.residual).max(tol / 2.0), limit.map(|limit| limit - iterations));
            solution = tangent.solve(Some(point.factors), goal, left, job).map_err(|error| match error {
                Error::NoEstimate(_) => unbounded(penalty),
                other => other,
            })?;
            solution.iterations = iterations + solution.iterations.max(1);
        }
    }
}
