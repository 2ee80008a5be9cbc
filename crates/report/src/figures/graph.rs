//! The strongest edges of a mode, between its labelled indices.

use itertools::Itertools;
use kronfusion_core::Edge;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Drawn, Mode, SIDE, font, svg, width};
use crate::arrangement::{Point, on_ring, strengths};

type Pixel = (i32, i32);

/// The width of all labels of a large graph together. More would hide the edges.
const LABELS_WIDTH: i32 = 3300;

/// Draws `edges`, which are the first of the mode's.
pub fn graph(mode: &Mode<'_>, edges: &[Edge]) -> Drawn<String> {
    let (places, ring) = (&mode.arrangement.places, mode.arrangement.communities.is_none());
    let shown = (0..places.len()).filter(|&index| places[index].is_some()).collect_vec();
    let (pixels, dot) = match shown.len() {
        ..=24 => (15.0, 8.0),
        25..=100 => (12.0, 6.5),
        101..=400 => (12.0, 3.5),
        _ => (11.0, 2.5),
    };
    let widest = shown.iter().map(|&index| width(&mode.label(index), pixels)).max().unwrap_or(0);
    let radius = (SIDE / 2 - if ring { 38 + widest.min(120) } else { 26 }) as f32;
    let pixel =
        |[x, y]: Point| (SIDE / 2 + (x * radius).round() as i32, SIDE / 2 - (y * radius).round() as i32);
    let at = |index: usize| pixel(places[index].unwrap_or_default());
    let strengths = strengths(places.len(), edges);
    let greatest = strengths.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let size = |index: usize| (dot * (0.6 + 0.7 * (strengths[index] / greatest).sqrt())).round() as i32;

    svg(SIDE, SIDE, |canvas| {
        for edge in edges.iter().rev() {
            let depth = edge.partial_correlation.abs() / mode.strongest;
            let colour = if mode.fails(edge) {
                super::GREY
            } else {
                mode.colour((0.8 * mode.strongest).copysign(edge.partial_correlation))
            };
            let style =
                colour.mix(0.1 + 0.85 * depth.sqrt()).stroke_width((0.6 + depth * dot * 0.8).round() as u32);
            let line = if ring {
                chord(edge, places.len()).map(pixel).collect()
            } else {
                vec![at(edge.i), at(edge.j)]
            };
            canvas.draw(&PathElement::new(line, style))?;
        }
        for &index in &shown {
            let size = size(index)
                .min(if ring { (3.0 * radius) as i32 / places.len() as i32 } else { i32::MAX })
                .max(1);
            canvas.draw(&Circle::new(at(index), size + 1, WHITE.filled()))?;
            canvas.draw(&Circle::new(at(index), size, mode.community_colour(index).filled()))?;
        }
        let wanted = match &mode.arrangement.communities {
            None => shown.iter().copied().step_by(shown.len().div_ceil(32)).collect_vec(),
            // The best connected of each community, wherever there is still room.
            Some(communities) => {
                let each =
                    if shown.len() > 100 { (360 / widest.max(60)).max(1) as usize } else { usize::MAX };
                let hubs = shown.iter().copied().sorted_by(|&a, &b| strengths[b].total_cmp(&strengths[a]));
                let mut counts = vec![0; places.len()];
                hubs.filter(|&index| {
                    counts[communities[index]] += 1;
                    counts[communities[index]] <= each
                })
                .collect()
            }
        };
        let (mut taken, most) =
            (Vec::new(), if shown.len() > 100 { (LABELS_WIDTH / widest.max(50)) as usize } else { 100 });
        for index in wanted {
            let (label, (x, y)) = (mode.label(index), at(index));
            let half = (width(&label, pixels) / 2 + 2, pixels as i32 / 2 + 1);
            let (dx, dy) = (half.0 + size(index) + 1, half.1 + size(index) + 1);
            let sides = match places[index].filter(|_| ring) {
                Some([u, v]) => vec![(x + (u * (dx + 8) as f32) as i32, y - (v * (dy + 8) as f32) as i32)],
                None => vec![(x + dx, y), (x - dx, y), (x, y - dy), (x, y + dy)],
            };
            let inside = |&(x, y): &Pixel| x.min(SIDE - x) >= half.0 && y.min(SIDE - y) >= half.1;
            let free = |&(x, y): &Pixel| {
                let clear = |&((u, v), other): &(Pixel, Pixel)| {
                    (x - u).abs() >= half.0 + other.0 || (y - v).abs() >= half.1 + other.1
                };
                taken.iter().all(clear)
            };
            let covered = |&(x, y): &Pixel| {
                shown
                    .iter()
                    .map(|&other| at(other))
                    .filter(|(u, v)| (x - u).abs() < half.0 + 3 && (y - v).abs() < half.1 + 3)
                    .count()
            };
            if let Some(place) = sides.into_iter().filter(inside).filter(free).min_by_key(covered) {
                canvas.draw_text(&label, &font(pixels, HPos::Center), place)?;
                taken.push((place, half));
            }
            if taken.len() >= most {
                break;
            }
        }
        Ok(())
    })
}

/// A curve between two places on the ring, which bows in far enough to show even between neighbours.
fn chord(edge: &Edge, size: usize) -> impl Iterator<Item = Point> {
    let [from, to] = [edge.i, edge.j].map(|index| index as f32 / size as f32);
    let (span, middle) = match to - from {
        span if span <= 0.5 => (span, from.midpoint(to)),
        span => (1.0 - span, from.midpoint(to) + 0.5),
    };
    let (a, b, control) =
        (on_ring(from), on_ring(to), on_ring(middle).map(|x| x * (1.0 - (2.0 * span).powf(0.4))));
    (0..=16).map(|step| step as f32 / 16.0).map(move |t| {
        [0, 1].map(|axis| {
            (1.0 - t) * (1.0 - t) * a[axis] + 2.0 * t * (1.0 - t) * control[axis] + t * t * b[axis]
        })
    })
}
