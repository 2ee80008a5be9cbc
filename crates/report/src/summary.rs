//! Results in words.

use itertools::Itertools;
use kronfusion_core::{Axes, Centring, Fit, Grams, MOST_COUNTED_UNITS, Model, Penalty};

pub use crate::verdicts::{predictions, tests};

/// The edges shown of each mode.
pub(crate) const EDGES: usize = 5;

/// What to tell the reader of several fits, if their `penalties` differ.
pub fn unequal_penalties(penalties: &[Vec<f64>]) -> Option<String> {
    let largest = |mode: usize| {
        penalties.iter().filter_map(|rho| rho.get(mode)).fold(0.0, |most, &rho| f64::max(most, rho))
    };
    (!penalties.iter().all_equal()).then(|| {
        let shared = (0..penalties[0].len()).map(|mode| significant(largest(mode), 3)).join(",");
        format!("each group has its own penalty, which shrinks its edges differently; to compare groups, give all the same, such as --rho {shared}")
    })
}

/// A count and its noun.
pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A shape, with the names of its modes.
pub fn shape(axes: &Axes) -> String {
    let names = axes.names().map(|names| format!(" ({})", names.join(" x "))).unwrap_or_default();
    format!("{}{names}", axes.shape())
}

fn samples(axes: &Axes, n: u64, dropped: u64, centring: Option<&Centring>) -> String {
    let dropped = if dropped > 0 { format!(" ({dropped} dropped as incomplete)") } else { String::new() };
    let mean = match centring {
        Some(modes @ Centring::Modes(_)) => format!(", a mean per index of mode {modes}"),
        Some(centring) => format!(", {centring} mean"),
        None => String::new(),
    };
    format!("shape {}, n = {n}{dropped}{mean}", shape(axes))
}

/// A line about statistics.
pub fn grams(grams: &Grams) -> String {
    let samples = samples(&grams.axes, grams.n, grams.dropped, Some(&grams.centring));
    format!("mode Grams: {samples}, variance {}\n", significant(grams.variance(), 4))
}

/// The account of a fit, and the strongest edges of each mode.
pub fn fit(fit: &Fit) -> String {
    let mut lines = account(fit);
    if let Ok(model) = &fit.model {
        lines.extend((0..fit.axes.shape().order()).flat_map(|k| mode(fit, model, k)));
    }
    lines.extend(fit.notes.iter().map(|note| format!("\nnote: {note}")));
    lines.join("\n") + "\n"
}

/// What was fitted, and how that went.
pub(crate) fn account(fit: &Fit) -> Vec<String> {
    let method = format!("{} ({} model)", fit.method, fit.kind);
    let samples = samples(&fit.axes, fit.n, fit.dropped, fit.centring.as_ref());
    let outcome = match (&fit.model, fit.residual) {
        (Err(problem), _) => return vec![format!("{method}: {samples}"), format!("problem: {problem}")],
        (_, None) => return vec![format!("{method}: shape {}", shape(&fit.axes))],
        (_, Some(residual)) => format!(
            "{}: residual {residual:.1e} after {} and {}",
            if fit.converged { "converged" } else { "not converged" },
            plural(fit.iterations, "iteration"),
            plural(fit.passes, "scan")
        ),
    };
    let mut lines = vec![format!("{method}: {samples}"), outcome];
    lines.extend(fit.penalty.map(|penalty| choice(fit, penalty)));
    lines.extend(fit.shrinkage.filter(|&weight| weight > 0.0).map(|weight| format!("shrinkage {weight}")));
    lines.extend(fit.missing_cells.filter(|&cells| cells > 0).map(|cells| {
        let share = 100.0 * cells as f64 / fit.n as f64 / fit.axes.shape().cells() as f64;
        format!(
            "{} missing ({}%), so the likelihood is that of the others",
            plural(cells, "cell"),
            significant(share, 2)
        )
    }));
    let model = fit.model.as_ref().ok();
    lines.extend(model.and_then(Model::tails).map(|nu| format!("tails: a t with {nu} degrees of freedom")));
    lines
        .extend(model.and_then(Model::transform).map(|transform| format!("transform: {}", transform.name())));
    lines.extend(units(fit));
    lines
}

/// What was taken for a unit, where that matters.
fn units(fit: &Fit) -> Option<String> {
    let Some(count) = fit.units else {
        return fit
            .errors
            .as_ref()
            .map(|_| "units: none were named, so the errors assume that the samples are independent".into());
    };
    let (name, more) = (
        fit.unit.as_deref().unwrap_or("the unit"),
        if count == MOST_COUNTED_UNITS { " or more" } else { "" },
    );
    let few = if count < 8 {
        "; errors need 8 to be measured, so any are the model's, and may be far too small"
    } else {
        ""
    };
    Some(format!("units: {count}{more} by {name}{few}"))
}

/// How the graph of a sparse model was chosen.
fn choice(fit: &Fit, penalty: Penalty) -> String {
    let rho = fit.rho.iter().flatten().map(|&rho| significant(rho, 4)).join(",");
    match (penalty, fit.path.len()) {
        (Penalty::Count, 0) => {
            "graph: the strongest edges, as many as were asked for; they are not shrunk".into()
        }
        (Penalty::Count, _) => {
            "graph: chosen by BIC, in a search that adds and drops edges; they are not shrunk".into()
        }
        (_, 0) => format!("graph: {} at rho {rho}", penalty.name()),
        (_, tried) => format!("graph: {} at rho {rho}, the best by BIC of {tried} on a path", penalty.name()),
    }
}

pub(crate) fn mode_facts(fit: &Fit, model: &Model, mode: usize) -> String {
    let size = fit.axes.shape().sizes()[mode];
    let mut facts = vec![if size == 1 { "1 index".into() } else { format!("{size} indices") }];
    let rank = model.factors()[mode].rank();
    facts.extend(
        (rank < size).then(|| format!("fitted in the subspace of rank {rank} that the samples fill")),
    );
    if fit.penalty.is_some() {
        let alone = model.factors()[mode].linked().iter().filter(|&&linked| !linked).count();
        facts.push(plural(model.edge_counts()[mode], "edge"));
        facts.push(match alone {
            0 => "no isolated index".into(),
            1 => "1 isolated index".into(),
            _ => format!("{alone} isolated indices"),
        });
    }
    facts.extend(match &fit.errors {
        Some(errors) => {
            Some(format!("Fisher-Rao error {} from leaving units out", significant(errors[mode], 2)))
        }
        None => fit
            .expected_errors()
            .map(|errors| format!("Fisher-Rao error {:.2} under the model", errors[mode])),
    });
    facts.join(", ")
}

fn mode(fit: &Fit, model: &Model, mode: usize) -> Vec<String> {
    let edges = model.edges(Some(mode), EDGES);
    let rows = edges.iter().map(|edge| (edge.i, edge.j, format!("{:+.3}", edge.partial_correlation)));
    listed(&fit.axes, mode, (mode_facts(fit, model, mode), "strongest partial correlations"), rows.collect())
}

/// A heading for a mode, and a line for each of some pairs of its indices.
pub(crate) fn listed(
    axes: &Axes,
    mode: usize,
    (facts, title): (String, &str),
    rows: Vec<(usize, usize, String)>,
) -> Vec<String> {
    let ends = rows
        .iter()
        .map(|&(i, j, _)| format!("{} -- {}", axes.label(mode, i), axes.label(mode, j)))
        .collect_vec();
    let width = ends.iter().map(|ends| ends.chars().count()).max().unwrap_or(0);
    let title = if rows.is_empty() { String::new() } else { format!("; {title}:") };
    let lines = ends.iter().zip(&rows).map(|(ends, (.., figures))| format!("  {ends:width$}  {figures}"));
    [format!("\n{}: {facts}{title}", axes.mode(mode).worded(&kronfusion_core::Plain))]
        .into_iter()
        .chain(lines)
        .collect()
}

/// A number to so many significant digits.
pub(crate) fn significant(value: f64, digits: usize) -> String {
    let scientific = format!("{value:.*e}", digits - 1);
    if value == 0.0 || (1e-4..1e6).contains(&value.abs()) {
        scientific.parse().unwrap_or(value).to_string()
    } else {
        scientific
    }
}
