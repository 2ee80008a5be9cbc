//! The figures, each one SVG element.

mod graph;
mod heat_map;
mod path;

use std::collections::HashMap;
use std::error::Error;

pub use graph::graph;
pub use heat_map::heat_map;
use kronfusion_core::{Axes, Edge, PairTest};
pub use path::path;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::arrangement::Arrangement;

pub type Drawn<T> = Result<T, Box<dyn Error + Send + Sync>>;
type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const INK: RGBColor = RGBColor(40, 48, 60);
const GREY: RGBColor = RGBColor(160, 168, 178);
/// The side of a square figure.
const SIDE: i32 = 640;

/// One mode of one model.
pub struct Mode<'a> {
    pub axes: &'a Axes,
    pub mode: usize,
    /// Strongest first.
    pub edges: &'a [Edge],
    pub arrangement: &'a Arrangement,
    /// The test of each pair, if there are any.
    pub tests: Option<HashMap<(usize, usize), &'a PairTest>>,
    /// The partial correlation that has the deepest colour.
    pub strongest: f64,
}

impl Mode<'_> {
    /// Whether there are tests, and this edge has not passed its own.
    pub fn fails(&self, edge: &Edge) -> bool {
        self.tests
            .as_ref()
            .is_some_and(|tests| !tests.get(&(edge.i, edge.j)).is_some_and(|test| test.passes()))
    }

    fn label(&self, index: usize) -> String {
        const CHARS: usize = 16;
        let label = self.axes.label(self.mode, index);
        if label.chars().count() <= CHARS {
            label
        } else {
            label.chars().take(CHARS - 1).chain(['…']).collect()
        }
    }

    /// White at zero, red above and blue below. Weak values get more than their share, so that they show.
    fn colour(&self, value: f64) -> RGBColor {
        let depth = (value.abs() / self.strongest).min(1.0).powf(0.7);
        let colour = colorous::RED_BLUE.eval_continuous(0.5 - 0.46 * depth.copysign(value));
        // The scale's own middle is grey.
        let whitened = |level: u8| level + (f64::from(255 - level) * (1.0 - 8.0 * depth).max(0.0)) as u8;
        RGBColor(whitened(colour.r), whitened(colour.g), whitened(colour.b))
    }

    /// Small communities share grey.
    fn community_colour(&self, index: usize) -> RGBColor {
        // Blue and red are taken by the edges.
        const PALETTE: [usize; 8] = [3, 1, 6, 4, 5, 8, 7, 0];
        let Some(communities) = &self.arrangement.communities else { return INK };
        let several = communities.iter().filter(|&&other| other == communities[index]).nth(2).is_some();
        let colour = PALETTE.get(communities[index]).filter(|_| several).map(|&at| colorous::TABLEAU10[at]);
        colour.map_or(GREY, |colour| RGBColor(colour.r, colour.g, colour.b))
    }
}

fn svg(width: i32, height: i32, draw: impl FnOnce(&Canvas<'_>) -> Drawn<()>) -> Drawn<String> {
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, (width as u32, height as u32)).into_drawing_area();
        draw(&canvas)?;
        canvas.present()?;
    }
    Ok(text)
}

/// Text whose letters are `pixels` high, centred vertically on its place.
fn font(pixels: f32, side: HPos) -> TextStyle<'static> {
    // plotters sizes a font by its line.
    ("sans-serif", f64::from(pixels) * 1.24).into_font().color(&INK).pos(Pos::new(side, VPos::Center))
}

/// About how wide a label is.
fn width(label: &str, pixels: f32) -> i32 {
    let ems = |c: char| {
        if !c.is_ascii() {
            1.0
        } else if c.is_ascii_uppercase() {
            0.7
        } else {
            0.57
        }
    };
    (label.chars().map(ems).sum::<f32>() * pixels) as i32
}
