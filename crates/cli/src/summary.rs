//! Results in words.

use itertools::Itertools;
use kronfusion::{Axes, Centring, Fit, Grams, Model};

/// The edges shown of each mode.
const EDGES: usize = 5;

pub fn plural(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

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

pub fn grams(grams: &Grams) -> String {
    let samples = samples(&grams.axes, grams.n, grams.dropped, Some(&grams.centring));
    format!("mode Grams: {samples}, variance {}\n", significant(grams.variance()))
}

pub fn fit(fit: &Fit) -> String {
    let samples = samples(&fit.axes, fit.n, fit.dropped, fit.centring.as_ref());
    let mut lines = vec![format!("{} ({} model): {samples}", fit.method, fit.kind)];
    match &fit.model {
        Err(problem) => lines.push(format!("problem: {problem}")),
        Ok(model) => {
            lines.push(format!(
                "{}: residual {:.1e} after {} and {}",
                if fit.converged { "converged" } else { "not converged" },
                fit.residual.unwrap_or(f64::NAN),
                plural(fit.iterations, "iteration"),
                plural(fit.passes, "scan")
            ));
            let chosen = if fit.path.is_empty() {
                String::new()
            } else {
                format!(", the best by BIC of {} on a path", fit.path.len())
            };
            lines.extend(
                fit.rho
                    .iter()
                    .map(|rho| format!("rho {}{chosen}", rho.iter().copied().map(significant).join(","))),
            );
            lines.extend(
                fit.shrinkage.filter(|&weight| weight > 0.0).map(|weight| format!("shrinkage {weight}")),
            );
            lines.extend((0..fit.axes.shape().order()).flat_map(|k| mode(fit, model, k)));
        }
    }
    lines.extend(fit.notes.iter().map(|note| format!("\nnote: {note}")));
    lines.join("\n") + "\n"
}

fn mode(fit: &Fit, model: &Model, mode: usize) -> Vec<String> {
    let (axes, edges) = (&fit.axes, model.edges(Some(mode), EDGES));
    let size = axes.shape().sizes()[mode];
    let mut facts = vec![if size == 1 { "1 index".into() } else { format!("{size} indices") }];
    facts.extend(fit.rho.is_some().then(|| plural(model.edge_counts()[mode], "edge")));
    facts
        .extend(fit.expected_errors().map(|errors| format!("expected Fisher-Rao error {:.2}", errors[mode])));
    let ends = edges
        .iter()
        .map(|edge| format!("{} -- {}", axes.label(mode, edge.i), axes.label(mode, edge.j)))
        .collect_vec();
    let width = ends.iter().map(|ends| ends.chars().count()).max().unwrap_or(0);
    let strongest = if edges.is_empty() { "" } else { "; strongest partial correlations:" };
    let lines = ends
        .iter()
        .zip(&edges)
        .map(|(ends, edge)| format!("  {ends:width$}  {:+.3}", edge.partial_correlation));
    [format!("\n{}: {}{strongest}", axes.describe_mode(mode), facts.join(", "))]
        .into_iter()
        .chain(lines)
        .collect()
}

/// Four significant digits.
fn significant(value: f64) -> String {
    let scientific = format!("{value:.3e}");
    if value == 0.0 || (1e-4..1e6).contains(&value) {
        scientific.parse().unwrap_or(value).to_string()
    } else {
        scientific
    }
}
