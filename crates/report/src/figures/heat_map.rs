//! All partial correlations of a mode.

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use plotters::prelude::*;
use plotters::style::text_anchor::HPos;

use super::{Canvas, Drawn, GREY, Mode, SIDE, font, svg, width};
use crate::arrangement::LABELLED;

/// The most cells along a side. A browser would blur smaller ones away.
const CELLS: usize = 280;
const LEGEND: i32 = 74;

pub fn heat_map(mode: &Mode<'_>) -> Drawn<String> {
    let (order, size) = (&mode.arrangement.order, mode.arrangement.order.len());
    let pixels = if (33..=LABELLED).contains(&size) { 8.0 } else { 12.0 };
    let ticks = match &mode.arrangement.communities {
        _ if size <= LABELLED => (0..size).collect_vec(),
        None => (0..size).step_by(size.div_ceil(32)).collect(),
        // Each community is named by its hub, as far as there is room.
        Some(communities) => {
            let hubs = (0..size).dedup_by(|&a, &b| communities[order[a]] == communities[order[b]]);
            hubs.coalesce(|a, b| if b - a <= size / 36 { Ok(a) } else { Err((a, b)) }).collect()
        }
    };
    let labels = ticks.into_iter().map(|at| (at, mode.label(order[at]))).collect_vec();
    let margin = 16 + labels.iter().map(|(_, label)| width(label, pixels)).max().unwrap_or(0);
    let (top, side) = (10, SIDE - margin - 10);
    let along = |at: f64| (at / size as f64 * f64::from(side)).round() as i32;
    let figure = svg(SIDE + LEGEND, SIDE, |canvas| {
        let right = font(pixels, HPos::Right);
        for (at, label) in &labels {
            let offset = along(*at as f64 + 0.5);
            canvas.draw_text(label, &right, (margin - 12, top + offset))?;
            canvas.draw_text(
                label,
                &right.transform(FontTransform::Rotate270),
                (margin + offset, top + side + 12),
            )?;
        }
        if mode.arrangement.communities.is_some() {
            for (colour, run) in &(0..size).chunk_by(|&at| mode.community_colour(order[at])) {
                let (first, last) = run.minmax().into_option().unwrap_or_default();
                let (from, to, bottom) = (along(first as f64), along(last as f64 + 1.0), top + side);
                canvas.draw(&Rectangle::new(
                    [(margin - 8, top + from), (margin - 2, top + to)],
                    colour.filled(),
                ))?;
                canvas.draw(&Rectangle::new(
                    [(margin + from, bottom + 2), (margin + to, bottom + 8)],
                    colour.filled(),
                ))?;
            }
        }
        canvas.draw(&Rectangle::new([(margin - 1, top - 1), (margin + side + 1, top + side + 1)], GREY))?;
        legend(canvas, mode, top, side)
    })?;
    // plotters would write an element for each cell.
    let image = format!(
        r#"<image x="{margin}" y="{top}" width="{side}" height="{side}" style="image-rendering:pixelated" href="data:image/png;base64,{}"/></svg>"#,
        BASE64_STANDARD.encode(cells(mode)?)
    );
    Ok(figure.replace("</svg>", &image))
}

/// A PNG in which each pixel is the strongest value of its block of indices.
fn cells(mode: &Mode<'_>) -> Drawn<Vec<u8>> {
    let size = mode.arrangement.order.len();
    let (side, mut block) = (size.min(CELLS), vec![0; mode.arrangement.places.len()]);
    mode.arrangement.order.iter().enumerate().for_each(|(at, &index)| block[index] = at * side / size);
    let mut values = vec![None; side * side];
    for edge in mode.edges.iter().rev() {
        let (a, b, value) = (block[edge.i], block[edge.j], Some(edge.partial_correlation));
        (values[a * side + b], values[b * side + a]) = (value, value);
    }
    let pixel = |(at, value): (usize, &Option<f64>)| {
        let diagonal = at % (side + 1) == 0 && value.is_none();
        let RGBColor(r, g, b) =
            if diagonal { RGBColor(222, 226, 231) } else { mode.colour(value.unwrap_or(0.0)) };
        [r, g, b]
    };
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, side as u32, side as u32);
    encoder.set_color(png::ColorType::Rgb);
    encoder.write_header()?.write_image_data(&values.iter().enumerate().flat_map(pixel).collect_vec())?;
    Ok(bytes)
}

fn legend(canvas: &Canvas<'_>, mode: &Mode<'_>, top: i32, side: i32) -> Drawn<()> {
    const BANDS: i32 = 60;
    let (left, top) = (SIDE + 4, top + side / 2 - 2 * BANDS);
    let value = |band: f64| mode.strongest * (1.0 - 2.0 * band / f64::from(BANDS));
    for band in 0..BANDS {
        let corners = [(left, top + 4 * band), (left + 14, top + (4 * band + 5).min(4 * BANDS))];
        canvas.draw(&Rectangle::new(corners, mode.colour(value(f64::from(band) + 0.5)).filled()))?;
    }
    canvas.draw(&Rectangle::new([(left, top), (left + 14, top + 4 * BANDS)], GREY))?;
    for band in (0..=BANDS).step_by(15) {
        let text = if 2 * band == BANDS { "0".into() } else { format!("{:+.2}", value(band.into())) };
        canvas.draw_text(&text.replace('-', "−"), &font(12.0, HPos::Left), (left + 20, top + 4 * band))?;
    }
    Ok(())
}
