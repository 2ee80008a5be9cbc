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
    let place = |point: &PathPoint| {
        Some((point.rho.first()?.log10(), point.score, point.edges.iter().sum::<usize>()))
    };
    let points =
        fit.path.iter().filter_map(place).filter(|(x, y, _)| x.is_finite() && y.is_finite()).collect_vec();
    let points = points.into_iter().sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
    let chosen = fit.rho.iter().flatten().next().map_or(0.0, |rho| rho.log10());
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
            .x_labels(6)
            .y_labels(6)
            .x_label_formatter(&|x| significant(10f64.powf(*x), 2))
            .y_label_formatter(&|y| significant(*y, 3).replace('-', "−"))
            .x_desc("penalty of mode 1")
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
