//! What a report shows, and how much of it.

use std::collections::HashMap;

use askama::Template;
use itertools::Itertools;
use kronfusion_core::{Edge, Error, Fit, PairTest, Pairs, Result, ensure};

use crate::arrangement::Arrangement;
use crate::figures::{self, Drawn, Mode};
use crate::summary::{self, plural};
use crate::verdicts;

/// The rows of a table of edges.
const LISTED_EDGES: usize = 12;

/// The colour scale reaches at least this far, so that a mode of mere noise looks faint.
const FAINT: f64 = 0.1;

/// One model of a report.
#[derive(Debug, Clone)]
pub struct Group {
    /// Its key, as in `site = north`. Empty if it is the only one.
    pub key: String,
    /// The model.
    pub fit: Fit,
    /// The tests by which to mark its edges.
    pub tests: Option<Pairs>,
}

/// The figures and tables of some models.
#[derive(Template)]
#[template(path = "view.html")]
pub struct Report {
    title: String,
    sections: Vec<Section>,
    left_out: usize,
    caution: Option<String>,
}

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    report: &'a Report,
}

struct Section {
    key: String,
    facts: Vec<String>,
    notes: Vec<String>,
    modes: Vec<ModeSection>,
    path: Option<String>,
    /// Whether that is a search for a graph, and no path of penalties.
    is_search: bool,
}

struct ModeSection {
    name: String,
    facts: String,
    /// The heat map and the graph, unless there is no edge.
    figures: Option<(String, String)>,
    /// What the figures show.
    quantity: &'static str,
    /// Whether the graph has edges that have not passed their test.
    has_failures: bool,
    grouped: bool,
    /// The indices that the heat map leaves out.
    unlinked: usize,
    drawn: String,
    strongest: Vec<Row>,
}

struct Row {
    source: String,
    target: String,
    value: f64,
    /// Of the strongest, in percent.
    share: f64,
    /// Its q-value as text, and whether it passes.
    test: Option<(String, bool)>,
}

fn undrawn(error: impl std::fmt::Display) -> Error {
    Error::Input(format!("a figure failed: {error}").into())
}

impl Report {
    /// Draws the edges or the differences that pass their tests.
    pub fn of_tests(title: &str, pairs: &Pairs) -> Result<Self> {
        let of_mode = |(mode, &size): (usize, &usize)| {
            let (facts, passing) = verdicts::passing(pairs, mode);
            let edges = &passing
                .iter()
                .map(|test| Edge { mode, i: test.i, j: test.j, partial_correlation: test.estimate })
                .collect_vec();
            let mut linked = vec![false; size];
            edges.iter().for_each(|edge| (linked[edge.i], linked[edge.j]) = (true, true));
            let arrangement = &Arrangement::of(&edges[..edges.len().min(drawn_edges(size))], &linked);
            let strongest = edges.first().map_or(FAINT, |edge| edge.partial_correlation.abs().max(FAINT));
            let view = Mode {
                axes: &pairs.axes,
                mode,
                edges,
                arrangement,
                strongest,
                tests: Some(by_pair(pairs, mode)),
            };
            let section = mode_section(facts, &view)?;
            Ok(if pairs.are_differences {
                ModeSection { quantity: "Differences of partial correlations", ..section }
            } else {
                section
            })
        };
        let modes = pairs
            .axes
            .shape()
            .sizes()
            .iter()
            .enumerate()
            .map(of_mode)
            .collect::<Drawn<_>>()
            .map_err(undrawn)?;
        let facts = vec![verdicts::basis(pairs), "only the pairs that pass are drawn".into()];
        let section =
            Section { key: String::new(), facts, notes: Vec::new(), modes, path: None, is_search: false };
        Ok(Self { title: title.into(), sections: vec![section], left_out: 0, caution: None })
    }

    /// The most groups that a report should be given. A browser takes long over more.
    pub const GROUPS: usize = 40;

    /// Draws the `groups`, and says that `left_out` more exist.
    pub fn new(title: &str, groups: &[Group], left_out: usize) -> Result<Self> {
        for Group { fit, tests, .. } in groups {
            let is_same =
                |pairs: &Pairs| !pairs.are_differences && matches!(pairs.axes.alignment(&fit.axes), Ok(None));
            ensure!(
                tests.iter().all(is_same),
                Input,
                "these are not the tests of this model's edges; draw them by themselves"
            );
        }
        let sections = sections(groups).map_err(undrawn)?;
        let caution = summary::unequal_penalties(
            &groups.iter().filter_map(|group| group.fit.rho.clone()).collect_vec(),
        );
        Ok(Self { title: title.into(), sections, left_out, caution })
    }

    /// A whole HTML document. The report's own text is an element, for a notebook.
    pub fn page(&self) -> String {
        Page { report: self }.to_string()
    }
}

/// How many edges a graph can show and stay legible.
fn drawn_edges(size: usize) -> usize {
    (5 * size / 2).clamp(66, 2500)
}

fn sections(groups: &[Group]) -> Drawn<Vec<Section>> {
    let section = |Group { key, fit, .. }: &Group| {
        let (key, facts, notes) = (key.clone(), summary::account(fit), fit.notes.clone());
        Ok(Section {
            key,
            facts,
            notes,
            modes: Vec::new(),
            path: figures::path(fit)?,
            is_search: fit.rho.is_none(),
        })
    };
    let mut sections = groups.iter().map(section).collect::<Drawn<Vec<_>>>()?;
    let models =
        groups.iter().enumerate().filter_map(|(at, group)| Some((at, group.fit.model.as_ref().ok()?)));
    for (sizes, alike) in models.into_group_map_by(|(_, model)| model.shape().sizes()) {
        for (mode, &size) in sizes.iter().enumerate() {
            let drawn =
                alike.iter().flat_map(|(_, model)| model.edges(Some(mode), drawn_edges(size))).collect_vec();
            let strongest = drawn.iter().map(|edge| edge.partial_correlation.abs()).fold(FAINT, f64::max);
            let linked = alike.iter().map(|(_, model)| model.factors()[mode].linked()).collect_vec();
            let linked = |index: usize| linked.iter().any(|linked| linked[index]);
            let arrangement = &Arrangement::of(&drawn, &(0..size).map(linked).collect_vec());
            for &(at, model) in &alike {
                let edges = &model.edges(Some(mode), usize::MAX);
                let (Group { fit, tests, .. }, axes) = (&groups[at], model.axes());
                let view = Mode {
                    axes,
                    mode,
                    edges,
                    arrangement,
                    strongest,
                    tests: tests.as_ref().map(|pairs| by_pair(pairs, mode)),
                };
                let passing = tests.iter().map(|pairs| verdicts::passing(pairs, mode).0);
                let facts = [summary::mode_facts(fit, model, mode)].into_iter().chain(passing).join(", ");
                sections[at].modes.push(mode_section(facts, &view)?);
            }
        }
    }
    Ok(sections)
}

fn by_pair(pairs: &Pairs, mode: usize) -> HashMap<(usize, usize), &PairTest> {
    pairs.tests.iter().filter(|test| test.mode == mode).map(|test| ((test.i, test.j), test)).collect()
}

fn mode_section(facts: String, view: &Mode<'_>) -> Drawn<ModeSection> {
    let Mode { axes, mode, edges, .. } = *view;
    let drawn = &edges[..edges.len().min(drawn_edges(axes.shape().sizes()[mode]))];
    let row = |edge: &Edge| Row {
        source: axes.label(mode, edge.i),
        target: axes.label(mode, edge.j),
        value: edge.partial_correlation,
        share: 100.0 * edge.partial_correlation.abs() / view.strongest,
        test: view
            .tests
            .as_ref()
            .and_then(|tests| tests.get(&(edge.i, edge.j)))
            .map(|test| (summary::significant(test.q_value, 2), test.passes())),
    };
    Ok(ModeSection {
        name: axes.names().map_or_else(|| format!("Mode {}", mode + 1), |names| names[mode].clone()),
        facts,
        quantity: "Partial correlations",
        has_failures: drawn.iter().any(|edge| view.fails(edge)),
        figures: if edges.is_empty() {
            None
        } else {
            Some((figures::heat_map(view)?, figures::graph(view, drawn)?))
        },
        grouped: view.arrangement.communities.is_some(),
        unlinked: axes.shape().sizes()[mode] - view.arrangement.order.len(),
        drawn: match drawn.len() == edges.len() {
            true => format!("The graph: {}", plural(edges.len(), "edge")),
            false => format!("The {} strongest of {} edges", drawn.len(), edges.len()),
        },
        strongest: edges.iter().take(LISTED_EDGES).map(row).collect(),
    })
}
