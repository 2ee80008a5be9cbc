//! The penalties that were tried, and their scores.

use itertools::Itertools;
use kronfusion_core::{Fit, PathPoint};
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Drawn, GREY, INK, font, svg};
use crate::summary::significant;

const CHOSEN: RGBColor = RGBColor(190, 40, 50);

/// `None` unless there is a path.
pub fn path(fit: &Fit) -> Drawn<Option<String>> {
    // A search has no penalties, and goes by its steps. Its last graph is the one that was chosen.
    let is_search = fit.rho.is_none();
    let place = |(step, point): (usize, &PathPoint)| {
        (
            point.rho.first().map_or(step as f64, |rho| rho.log10()),
            point.score,
            point.edges.iter().sum::<usize>(),
        )
    };
    let points = fit.path.iter().enumerate().map(place).filter(|(x, y, _)| x.is_finite() && y.is_finite());
    let points = points.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
    let chosen = fit.rho.iter().flatten().next().map_or(fit.path.len() as f64, |rho| rho.log10());
    let Some(&best) = points.iter().min_by(|a, b| (a.0 - chosen).abs().total_cmp(&(b.0 - chosen).abs()))
    else {
        return Ok(None);
    };
    let range = |values: Vec<f64>, room: f64| {
        let (low, high) = values.into_iter().minmax().into_option().unwrap_or_default();
        let room = room * if high > low { high - low } else { 1.0 + low.abs() };
        low - room..high + room
    };
    let (xs, ys) = points.iter().map(|&(x, y, _)| (x, y)).unzip();
    let figure = svg(720, 340, |canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin(10)
            .x_label_area_size(46)
            .y_label_area_size(92)
            .build_cartesian_2d(range(xs, 0.07), range(ys, 0.14))?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(GREY.mix(0.25))
            .axis_style(GREY)
            .label_style(font(12.0, HPos::Center))
            .x_labels(if is_search { points.len() + 1 } else { 6 })
            .y_labels(6)
            .x_label_formatter(&|&x| match is_search {
                true if (x - x.round()).abs() < 1e-6 => format!("{}", x.round().abs()),
                true => String::new(),
                false => significant(10f64.powf(x), 2),
            })
            .y_label_formatter(&|y| significant(*y, 3).replace('-', "−"))
            .x_desc(if is_search { "step of the search" } else { "penalty of mode 1" })
            .y_desc("BIC, less that of the empty graph")
            .draw()?;
        chart.draw_series(LineSeries::new(points.iter().map(|&(x, y, _)| (x, y)), INK.stroke_width(2)))?;
        chart.draw_series(points.iter().map(|&point| {
            let (size, colour) = if point == best { (7, CHOSEN) } else { (4, INK) };
            EmptyElement::at((point.0, point.1))
                + Circle::new((0, 0), size, colour.filled())
                + Text::new(point.2.to_string(), (0, -17), font(11.0, HPos::Center))
        }))?;
        Ok(())
    });
    figure.map(Some)
}
