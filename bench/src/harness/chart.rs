//! Results as SVG: for each case, the median time against size, beside the floor and the peers.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::table::time;
use crate::size::format_size;

const PANEL_PIXELS: (u32, u32) = (440, 330);
const CAPTION_PIXELS: u32 = 26;
const COLUMNS: usize = 2;
const FONT: &str = "sans-serif";
/// For a case's contenders in order. People with colour blindness can tell them apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(120, 120, 120),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

/// Bytes and nanoseconds, in order of size.
type Points = Vec<(f64, f64)>;

/// The figures so far, by case and then by contender.
#[derive(Debug, Default)]
pub(super) struct Chart(Vec<(String, Vec<(String, Points)>)>);

impl Chart {
    pub(super) fn add(&mut self, case: &str, contender: &str, bytes: usize, ns: f64) {
        let points = entry(entry(&mut self.0, case), contender);
        // A logarithmic axis has no zero.
        points.push((bytes.max(1) as f64, ns.max(0.01)));
        points.sort_by(|a, b| a.0.total_cmp(&b.0));
    }

    pub(super) fn svg(&self, caption: &str) -> Result<String> {
        let (columns, rows) = (self.0.len().min(COLUMNS), self.0.len().div_ceil(COLUMNS));
        let pixels = (PANEL_PIXELS.0 * COLUMNS as u32, PANEL_PIXELS.1 * rows as u32 + CAPTION_PIXELS);
        let mut text = String::new();
        {
            let page = SVGBackend::with_string(&mut text, pixels).into_drawing_area();
            page.fill(&WHITE)?;
            let (panels, footer) = page.split_vertically(pixels.1 - CAPTION_PIXELS);
            footer.draw_text(caption, &(FONT, 14).into_font().color(&COLOURS[1]), (12, 6))?;
            for ((case, contenders), area) in self.0.iter().zip(panels.split_evenly((rows, columns))) {
                draw_case(&area, case, contenders)?;
            }
            page.present()?;
        }
        Ok(text)
    }
}

/// The value under `name`, in a list that keeps the order of first mention.
fn entry<'a, T: Default>(list: &'a mut Vec<(String, T)>, name: &str) -> &'a mut T {
    let index = list.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
        list.push((name.into(), T::default()));
        list.len() - 1
    });
    &mut list[index].1
}

fn with_margins(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    values.clone().fold(f64::INFINITY, f64::min) / 2.0..values.fold(0.0, f64::max) * 2.0
}

fn draw_case(area: &DrawingArea<SVGBackend<'_>, Shift>, case: &str, contenders: &[(String, Points)]) -> Result<()> {
    let all = contenders.iter().flat_map(|(_, points)| points);
    let mut sizes: Vec<_> = contenders[0].1.iter().map(|&(bytes, _)| bytes).collect();
    sizes.dedup();
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{case}: median time"), (FONT, 19))
        .margin(14)
        .x_label_area_size(22)
        .y_label_area_size(52)
        .build_cartesian_2d(
            with_margins(all.clone().map(|&(bytes, _)| bytes)).log_scale().with_key_points(sizes),
            with_margins(all.map(|&(_, ns)| ns)).log_scale(),
        )?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .label_style((FONT, 14))
        .x_label_formatter(&|&bytes| format_size(bytes as usize))
        .y_label_formatter(&|&ns| time(ns))
        .draw()?;
    for ((name, points), &colour) in contenders.iter().zip(COLOURS.iter().cycle()) {
        let label = if let [(_, ns)] = points[..] { format!("{name}: {}", time(ns)) } else { name.clone() };
        chart
            .draw_series(LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2)).point_size(3))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], colour.stroke_width(2)));
    }
    let corner = SeriesLabelPosition::UpperLeft;
    Ok(chart.configure_series_labels().position(corner).label_font((FONT, 15)).draw()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_contender_and_point_is_drawn_and_names_stay_text() {
        let mut chart = Chart::default();
        for (bytes, ns) in [(1 << 20, 9e4), (64, 300.0)] {
            chart.add("copy", "spinlane", bytes, ns);
            chart.add("copy", "a<b", bytes, 2.0 * ns);
        }
        chart.add("wake", "spinlane", 0, 0.0);
        let svg = chart.svg("R&D").unwrap();
        for text in ["copy: median", "wake: median", "a&lt;b", "R&amp;D", "64 B", "1 MiB", "spinlane: 0.01 ns"] {
            assert!(svg.contains(text), "{text} is not in {svg}");
        }
        assert_eq!(svg.matches("<circle").count(), 5);
    }
}
