//! Draws a chart of grouped horizontal bars, in percent, as SVG for the reports' pages.

use anyhow::Result;
use plotters::prelude::*;

const WIDTH: u32 = 760;
const BAR_HEIGHT: usize = 8;
const FONT: &str = "sans-serif";

/// A group of bars: its name, and a share for each series.
pub type Group = (String, Vec<Option<f64>>);

pub fn bars(title: &str, series: &[(&str, RGBColor)], groups: &[Group]) -> Result<String> {
    let percents = || {
        groups
            .iter()
            .flat_map(|(_, shares)| shares)
            .flatten()
            .map(|share| 100.0 * share)
    };
    let (least, most) = (
        percents().fold(0.0, f64::min),
        percents().fold(0.1, f64::max),
    );
    // A group takes one unit, and the first is at the top.
    let middle = |index: usize| (groups.len() - index) as f64;
    let thickness = 0.8 / series.len() as f64;

    let mut svg = String::new();
    {
        let height = 100 + groups.len() * (series.len() + 1) * BAR_HEIGHT;
        let area = SVGBackend::with_string(&mut svg, (WIDTH, height as u32)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .caption(title, (FONT, 17))
            .margin(8)
            .x_label_area_size(40)
            .y_label_area_size(170)
            .build_cartesian_2d(least..most * 1.35, 0.5..middle(0) + 0.5)?;
        chart
            .configure_mesh()
            .disable_y_mesh()
            .max_light_lines(0)
            .y_labels(0)
            .x_desc("Throughput lost, in %")
            .label_style((FONT, 14))
            .draw()?;

        let style = TextStyle::from((FONT, 14));
        for (index, (name, _)) in groups.iter().enumerate() {
            let (_, y) = chart.backend_coord(&(least, middle(index)));
            area.draw_text(name, &style, (8, y - 5))?;
        }
        for (place, &(name, colour)) in series.iter().enumerate() {
            let bars = groups
                .iter()
                .enumerate()
                .filter_map(|(index, (_, shares))| {
                    let top = middle(index) + 0.4 - place as f64 * thickness;
                    let corners = [(0.0, top), (100.0 * shares[place]?, top - thickness)];
                    Some(Rectangle::new(corners, colour.filled()))
                });
            chart.draw_series(bars)?.label(name).legend(move |(x, y)| {
                Rectangle::new([(x, y - 4), (x + 14, y + 4)], colour.filled())
            });
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperRight)
            .background_style(WHITE)
            .label_font((FONT, 14))
            .draw()?;
        area.present()?;
    }
    Ok(svg)
}
