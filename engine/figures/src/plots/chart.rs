use plotters::prelude::*;

use super::axis::{Axis, Tick, Unit};
use super::legend::{Legend, colour, marker};
use super::{Canvas, Drawn, FONT, LINE_HEIGHT, MARGIN, TICK_LENGTH, WIDTH, X_LABELS_HEIGHT, svg};

/// A line with more points is averaged down to about this many.
const POINTS: usize = 300;
const PLOT_HEIGHT: u32 = 900;
const STROKE: u32 = 5;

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
    pub axes: [(&'a str, Unit<'a>); 2],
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
        self.drawn(&self.lines, marks)
    }

    /// Some of its lines, under any names and styles, on the axes of the whole chart.
    pub fn panel(&self, lines: &[Line]) -> String {
        self.drawn(lines, &[])
    }

    fn drawn(&self, lines: &[Line], marks: &[Line]) -> String {
        let legend = Legend::of(lines);
        svg(PLOT_HEIGHT + legend.height(), |canvas| {
            let (plot, below) = canvas.split_vertically(PLOT_HEIGHT);
            self.draw_lines(&plot, lines, marks)?;
            legend.draw(&below)
        })
    }

    fn draw_lines(&self, canvas: &Canvas, lines: &[Line], marks: &[Line]) -> Drawn {
        let [(x_name, x_unit), (y_name, y_unit)] = self.axes;
        let marked = marks.iter().flat_map(|line| line.points.iter().copied());
        let all: Vec<_> =
            self.lines.iter().flat_map(|it| it.thinned(self.is_scatter)).chain(marked).collect();
        let x = || Axis::spanning(all.iter().map(|point| point[0]), x_unit);
        let bare = x();
        let is_shown = |point: &[f64; 4]| bare.shows(point[0]);
        let heights = all.iter().filter(|it| is_shown(it)).flat_map(|it| [it[2], it[3]]);
        let mut lines: Vec<_> =
            lines.iter().map(|line| (line.style, line.thinned(self.is_scatter))).collect();
        lines.iter_mut().for_each(|line| line.1.retain(is_shown));

        let height = PLOT_HEIGHT - 2 * MARGIN - X_LABELS_HEIGHT;
        let y = Axis::spanning(heights, y_unit).upright(height, FONT.1);
        let left = LINE_HEIGHT + y.label_width(FONT.1) + 2 * TICK_LENGTH;
        // The last label may stand on the end of the axis. A named one has its room within the axis.
        let overhang = match x_unit {
            Unit::Marked(ticks) if Tick::all_fit(ticks) => 0,
            _ => x().across(WIDTH, FONT.1).label_width(FONT.1) / 2,
        };
        let right = overhang.max(MARGIN);
        let width = WIDTH.saturating_sub(MARGIN + left + right);
        let x = x().across(width, FONT.1);

        let x_title = x.title(x_name, width, FONT.1);
        let y_title = y.title(y_name, height, FONT.1);
        let mut chart = ChartBuilder::on(canvas)
            .margin(MARGIN)
            .margin_right(right)
            .x_label_area_size(X_LABELS_HEIGHT)
            .y_label_area_size(left)
            .build_cartesian_2d(x, y)?;
        let mut mesh = chart.configure_mesh();
        mesh.set_all_tick_mark_size(TICK_LENGTH);
        mesh.bold_line_style(BLACK.mix(0.1).stroke_width(2)).axis_style(BLACK.stroke_width(2));
        mesh.label_style(FONT).axis_desc_style(FONT).x_desc(x_title).y_desc(y_title).draw()?;
        for (style, points) in
            lines.iter().filter(|line| line.1.iter().any(|point| point[2] < point[3]))
        {
            let outline = points
                .iter()
                .map(|it| (it[0], it[2]))
                .chain(points.iter().rev().map(|it| (it[0], it[3])));
            chart.draw_series([Polygon::new(Vec::from_iter(outline), colour(*style).mix(0.2))])?;
        }
        let pixels = |points: &[[f64; 4]]| {
            Vec::from_iter(points.iter().map(|it| chart.backend_coord(&(it[0], it[1]))))
        };
        let courses: Vec<_> = lines.iter().map(|line| pixels(&line.1)).collect();
        for (place, (style, points)) in lines.iter().enumerate().rev() {
            if !self.is_scatter {
                // A line that others would hide is wider, and shows on both sides of them.
                let above = courses[..place].iter().filter(|it| **it == courses[place]).count();
                chart.draw_series(LineSeries::new(
                    points.iter().map(|it| (it[0], it[1])),
                    colour(*style).stroke_width(STROKE * (1 + 2 * above.min(3) as u32)),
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
