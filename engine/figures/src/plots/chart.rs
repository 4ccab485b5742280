use plotters::prelude::*;

use super::axis::{Axis, Unit};
use super::{COLOURS, Canvas, Drawn, FONT, WIDTH, svg};
use crate::format::printable;

/// A line with more points is averaged down to about this many.
const POINTS: usize = 300;
const PLOT_HEIGHT: u32 = 860;
const LEGEND_LINE: u32 = 56;
/// About how many characters of a label fit across the plot.
const LEGEND_CHARACTERS: usize = 60;

/// One line of a [`Chart`].
#[derive(Clone, Debug)]
pub struct Line {
    /// Its name in the legend.
    pub label: String,
    /// Chooses its colour and marker.
    pub style: usize,
    /// Each `[x, y, least y, greatest y]`.
    pub points: Vec<[f64; 4]>,
}

/// Lines with bands, or points alone.
pub struct Chart<'a> {
    /// The name and unit of each axis.
    pub axes: [(&'a str, Unit); 2],
    /// What it shows.
    pub lines: Vec<Line>,
    /// Whether points stand alone.
    pub is_scatter: bool,
}

impl Line {
    /// Without points that are not finite, and with at most about [`POINTS`].
    fn thinned(&self, is_scatter: bool) -> Vec<[f64; 4]> {
        let finite: Vec<_> = self
            .points
            .iter()
            .copied()
            .filter(|point| point.iter().all(|it| it.is_finite()))
            .collect();
        let mean = |run: &[[f64; 4]]| {
            [0, 1, 2, 3].map(|at| run.iter().map(|point| point[at] / run.len() as f64).sum())
        };
        finite
            .chunks(if is_scatter { 1 } else { finite.len().div_ceil(POINTS).max(1) })
            .map(mean)
            .collect()
    }
}

impl Chart<'_> {
    /// Whether it has a point to show.
    pub fn has_points(&self) -> bool {
        self.lines.iter().any(|line| !line.thinned(true).is_empty())
    }

    /// The chart, with its legend below it.
    pub fn svg(&self) -> String {
        self.svg_with_marks(&[])
    }

    /// The same for lines that were fitted to `marks`. If there are any, only they get markers.
    pub fn svg_with_marks(&self, marks: &[Line]) -> String {
        let longest = self.lines.iter().map(|line| line.label.chars().count()).max().unwrap_or(0);
        let columns = (LEGEND_CHARACTERS / (longest + 6)).clamp(1, 6);
        svg(PLOT_HEIGHT + LEGEND_LINE * self.lines.len().div_ceil(columns) as u32 + 16, |canvas| {
            let (plot, legend) = canvas.split_vertically(PLOT_HEIGHT);
            self.draw_lines(&plot, marks)?;
            for (at, line) in self.lines.iter().enumerate() {
                let x = (60 + at % columns * (WIDTH as usize - 80) / columns) as i32;
                let y = (at / columns) as i32 * LEGEND_LINE as i32 + 28;
                let stroke =
                    PathElement::new([(x, y), (x + 56, y)], colour(line.style).stroke_width(5));
                legend.draw(&stroke)?;
                marker(&legend, line.style, (x + 28, y))?;
                legend.draw(&Text::new(shortened(&line.label), (x + 70, y - 16), FONT))?;
            }
            Ok(())
        })
    }

    fn draw_lines(&self, canvas: &Canvas, marks: &[Line]) -> Drawn {
        let mut lines: Vec<_> =
            self.lines.iter().map(|line| (line.style, line.thinned(self.is_scatter))).collect();
        let marked = || marks.iter().flat_map(|line| &line.points);
        let points = || lines.iter().flat_map(|line| &line.1).chain(marked());
        let x = Axis::spanning(points().map(|point| point[0]), self.axes[0].1);
        let y = Axis::spanning(points().flat_map(|point| [point[2], point[3]]), self.axes[1].1);
        lines.iter_mut().for_each(|line| line.1.retain(|point| x.shows(point[0])));

        let titles = (x.title(self.axes[0].0), y.title(self.axes[1].0));
        let mut chart = ChartBuilder::on(canvas)
            .margin(24)
            .margin_right(100)
            .x_label_area_size(125)
            .y_label_area_size(195)
            .build_cartesian_2d(x, y)?;
        let is_wordy = matches!(self.axes[0].1, Unit::Bytes | Unit::Bandwidth);
        let mut mesh = chart.configure_mesh();
        mesh.x_labels(if is_wordy { 5 } else { 7 })
            .y_labels(8)
            .max_light_lines(0)
            .bold_line_style(BLACK.mix(0.1).stroke_width(2))
            .axis_style(BLACK.stroke_width(2));
        mesh.label_style(FONT).axis_desc_style(FONT).x_desc(titles.0).y_desc(titles.1).draw()?;
        for (style, points) in
            lines.iter().filter(|line| line.1.iter().any(|point| point[2] < point[3]))
        {
            let outline = points
                .iter()
                .map(|it| (it[0], it[2]))
                .chain(points.iter().rev().map(|it| (it[0], it[3])));
            chart.draw_series([Polygon::new(Vec::from_iter(outline), colour(*style).mix(0.2))])?;
        }
        for (style, points) in lines.iter().rev() {
            if !self.is_scatter {
                chart.draw_series(LineSeries::new(
                    points.iter().map(|it| (it[0], it[1])),
                    colour(*style).stroke_width(5),
                ))?;
            }
            if !marks.is_empty() {
                continue;
            }
            // Markers are staggered, so that lines which coincide can all be seen.
            let gap = if self.is_scatter { 1 } else { points.len().div_ceil(8).max(1) };
            for point in points.iter().skip(style % gap).step_by(gap) {
                marker(canvas, *style, chart.backend_coord(&(point[0], point[1])))?;
            }
        }
        for line in marks.iter().rev() {
            for point in &line.points {
                marker(canvas, line.style, chart.backend_coord(&(point[0], point[1])))?;
            }
        }
        Ok(())
    }
}

fn colour(style: usize) -> RGBColor {
    COLOURS[style % COLOURS.len()]
}

/// Seven colours and five shapes give 35 styles, and neighbours differ in both.
fn marker(canvas: &Canvas, style: usize, (x, y): (i32, i32)) -> Drawn {
    let corners: &[(i32, i32)] = match style % 5 {
        0 => return Ok(canvas.draw(&Circle::new((x, y), 8, colour(style).filled()))?),
        1 => &[(-7, -7), (7, -7), (7, 7), (-7, 7)],
        2 => &[(0, -11), (10, 7), (-10, 7)],
        3 => &[(0, -11), (10, 0), (0, 11), (-10, 0)],
        _ => &[(0, 11), (10, -7), (-10, -7)],
    };
    Ok(canvas.draw(&Polygon::new(
        Vec::from_iter(corners.iter().map(|(dx, dy)| (x + dx, y + dy))),
        colour(style),
    ))?)
}

/// A label that fits, with its middle left out if need be.
fn shortened(label: &str) -> String {
    let (letters, half): (Vec<_>, _) =
        (printable(label).chars().collect(), LEGEND_CHARACTERS / 2 - 4);
    if letters.len() > 2 * half + 1 {
        [&letters[..half], &['…'], &letters[letters.len() - half..]].concat().into_iter().collect()
    } else {
        letters.into_iter().collect()
    }
}
