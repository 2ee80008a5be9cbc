//! Where the indices of a mode go in its figures. All groups share this, so that their figures can be compared.

use std::f32::consts::TAU;

use itertools::Itertools;
use kronfusion_core::Edge;
use rayon::prelude::*;

use crate::communities::{self, Tie};

pub type Point = [f32; 2];

/// Up to this many indices are drawn on a ring, and stay in their order.
const FEW: usize = 12;

/// Up to this many indices all have their label on the heat map. Of more, those without an edge are left out.
pub const LABELLED: usize = 64;

pub struct Arrangement {
    /// The indices as the heat map lists them: by community and best connected first, or else all in turn.
    pub order: Vec<usize>,
    /// The community of each index, unless the indices are few or form a sequence, as times do.
    pub communities: Option<Vec<usize>>,
    /// Within the square from −1 to 1. An index without edges has a place only on a ring.
    pub places: Vec<Option<Point>>,
}

impl Arrangement {
    /// From the edges that are drawn, and whether each index has any edge at all.
    pub fn of(edges: &[Edge], linked: &[bool]) -> Self {
        let size = linked.len();
        let weights = edges.iter().map(|edge| ((edge.i, edge.j), edge.partial_correlation.abs()));
        let ties = weights.into_grouping_map().sum().into_iter().sorted_by_key(|&(ends, _)| ends);
        let ties = ties.map(|((i, j), weight)| (i, j, weight)).collect_vec();
        let reaching = |reach: usize| {
            ties.iter().filter(|(i, j, _)| j - i <= reach).map(|tie| tie.2 * tie.2).sum::<f64>()
        };
        if size <= FEW || reaching((size / 32).max(2)) >= 0.7 * reaching(size) {
            let places = (0..size).map(|index| Some(on_ring(index as f32 / size as f32))).collect();
            return Self { order: (0..size).collect(), communities: None, places };
        }
        let communities = communities::find(size, &ties);
        let strengths = strengths(size, edges);
        let order = (0..size).filter(|&index| linked[index] || size <= LABELLED);
        let order = order
            .sorted_by(|&a, &b| strengths[b].total_cmp(&strengths[a]))
            .sorted_by_key(|&index| communities[index])
            .collect_vec();
        Self { places: by_forces(&order, &communities, &ties), order, communities: Some(communities) }
    }
}

/// The sum of the sizes of each index's edges.
pub fn strengths(size: usize, edges: &[Edge]) -> Vec<f64> {
    let mut strengths = vec![0.0; size];
    for edge in edges {
        [edge.i, edge.j].iter().for_each(|&end| strengths[end] += edge.partial_correlation.abs());
    }
    strengths
}

/// Clockwise from the top.
pub fn on_ring(turn: f32) -> Point {
    [(turn * TAU).sin(), (turn * TAU).cos()]
}

/// Nodes repel each other, and edges pull by their weight (Fruchterman and Reingold, 1991).
fn by_forces(order: &[usize], communities: &[usize], ties: &[Tie]) -> Vec<Option<Point>> {
    const STEPS: usize = 300;
    let (mut slots, mut count) = (vec![None; communities.len()], 0);
    ties.iter().for_each(|&(i, j, _)| (slots[i], slots[j]) = (Some(0), Some(0)));
    for &index in order {
        slots[index].iter_mut().for_each(|slot| (*slot, count) = (count, count + 1));
    }
    let mean = ties.iter().map(|tie| tie.2).sum::<f64>() / ties.len() as f64;
    // Weaker springs between communities let those stand apart.
    let spring = |&(i, j, weight): &Tie| {
        let stiffness =
            (weight / mean).min(3.0) as f32 * if communities[i] == communities[j] { 1.0 } else { 0.35 };
        Some((slots[i]?, slots[j]?, stiffness))
    };
    let (springs, radius) = (ties.iter().filter_map(spring).collect_vec(), (count as f32).sqrt());
    let start = |slot: usize| {
        on_ring(slot as f32 / count as f32).map(|x| x * radius * (1.0 + (slot % 7) as f32 / 14.0))
    };
    let mut points = (0..count).map(start).collect_vec();
    // A few nodes all get labels, and so need room even in a tight cluster.
    let elbows = if count <= 100 { 3.0 } else { 0.1 };
    for step in 0..STEPS {
        // The pull to the centre keeps loose pieces in the picture.
        let repelled = |&[x, y]: &Point| {
            points.iter().fold([-0.6 * x, -0.6 * y], |[fx, fy], [u, v]| {
                let push = ((x - u) * (x - u) + (y - v) * (y - v) + 1e-3).recip();
                let push = push * (1.0 + elbows * push);
                [fx + (x - u) * push, fy + (y - v) * push]
            })
        };
        let mut forces: Vec<Point> = points.par_iter().with_min_len(64).map(repelled).collect();
        for &(i, j, stiffness) in &springs {
            let gap = [0, 1].map(|axis| points[j][axis] - points[i][axis]);
            for axis in 0..2 {
                let pull = gap[axis] * gap[0].hypot(gap[1]).sqrt() * stiffness;
                (forces[i][axis], forces[j][axis]) = (forces[i][axis] + pull, forces[j][axis] - pull);
            }
        }
        let heat = 0.15 * radius * (1.0 - step as f32 / STEPS as f32).powi(2);
        for (point, [fx, fy]) in points.iter_mut().zip(forces) {
            let scale = (heat / fx.hypot(fy)).min(0.3);
            *point = [point[0] + fx * scale, point[1] + fy * scale];
        }
    }
    for axis in 0..2 {
        let (low, high) = points.iter().map(|point| point[axis]).minmax().into_option().unwrap_or_default();
        points
            .iter_mut()
            .for_each(|point| point[axis] = (2.0 * point[axis] - low - high) / (high - low).max(1e-3));
    }
    slots.into_iter().map(|slot| Some(points[slot?])).collect()
}
