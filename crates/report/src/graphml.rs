//! A model's graph for networkx, igraph, Gephi and Cytoscape.

use askama::Template;
use itertools::Itertools;
use kronfusion_core::Model;

/// The graph of one mode or of all, with a node for every index. It displays as GraphML.
#[derive(Debug, Template)]
#[template(path = "graph.xml")]
pub struct GraphMl {
    nodes: Vec<Node>,
    /// The places of an edge's ends among the nodes, and its partial correlation.
    edges: Vec<(usize, usize, f64)>,
}

#[derive(Debug)]
struct Node {
    id: String,
    label: String,
    mode: String,
    index: usize,
}

/// XML has no way to write most control characters, and would turn the others into spaces in an attribute.
fn legal(text: String) -> String {
    text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}")
}

impl GraphMl {
    /// A node goes by its label. If two have the same, all go by their mode and their label, or failing that their number.
    pub fn new(model: &Model, only: Option<usize>) -> Self {
        let (axes, mut nodes, mut edges) = (model.axes(), Vec::new(), Vec::new());
        for (mode, &size) in
            axes.shape().sizes().iter().enumerate().filter(|(mode, _)| only.is_none_or(|only| only == *mode))
        {
            let (first, name) = (
                nodes.len(),
                legal(axes.names().map_or_else(|| (mode + 1).to_string(), |names| names[mode].clone())),
            );
            nodes.extend((0..size).map(|at| Node {
                id: String::new(),
                label: legal(axes.label(mode, at)),
                mode: name.clone(),
                index: at + 1,
            }));
            edges.extend(
                model
                    .edges(Some(mode), usize::MAX)
                    .iter()
                    .map(|edge| (first + edge.i, first + edge.j, edge.partial_correlation)),
            );
        }
        type Naming = fn((usize, &Node)) -> String;
        let ways: [Naming; 3] = [
            |(_, node)| node.label.clone(),
            |(_, node)| format!("{}:{}", node.mode, node.label),
            |(at, _)| (at + 1).to_string(),
        ];
        let ids = ways
            .into_iter()
            .map(|way| nodes.iter().enumerate().map(way).collect_vec())
            .find(|ids| ids.iter().all_unique());
        nodes.iter_mut().zip(ids.into_iter().flatten()).for_each(|(node, id)| node.id = id);
        Self { nodes, edges }
    }
}
