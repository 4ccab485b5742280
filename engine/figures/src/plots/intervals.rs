//! Named figures with their intervals, one below the other.

use plotters::coord::ranged1d::Ranged;
use plotters::prelude::*;

use super::axis::{Axis, Unit};
use super::legend::{MOST_LINES_OF_A_NAME, colour, marker, write};
use super::{FONT, LINE_HEIGHT, MARGIN, TICK_LENGTH, WIDTH, X_LABELS_HEIGHT, svg, text};

const BAR_HEIGHT: u32 = 64;
/// Room for half of the first and the last label.
const SIDE: u32 = 100;

/// One row of [`intervals`].
#[derive(Clone, Debug)]
pub struct Interval {
    /// Its name, which stands above its bar.
    pub label: String,
    /// Chooses its colour and marker, as for a line.
    pub style: usize,
    /// Where its marker is.
    pub value: f64,
    /// Where its bar starts.
    pub low: f64,
    /// Where it ends.
    pub high: f64,
}

/// A marker on a bar for each row whose figures are finite, over an axis with that name and unit. `None` if
/// there is no such row.
pub fn intervals((title, unit): (&str, Unit), rows: &[Interval]) -> Option<String> {
    let figures = |row: &Interval| [row.low, row.value, row.high];
    let is_finite = |row: &&Interval| figures(row).iter().all(|it| it.is_finite());
    let rows: Vec<_> = rows.iter().filter(is_finite).collect();
    let length = WIDTH - 2 * SIDE;
    let axis =
        || Axis::spanning(rows.iter().copied().flat_map(figures), unit).across(length, FONT.1);
    let name = |row: &&Interval| text::wrapped(&row.label, length, FONT.1, MOST_LINES_OF_A_NAME);
    let names: Vec<_> = rows.iter().map(name).collect();
    let height_of = |name: &Vec<String>| LINE_HEIGHT * name.len() as u32;
    let height: u32 = names.iter().map(|name| height_of(name) + BAR_HEIGHT).sum();

    let draw = |canvas: &super::Canvas| {
        let mut chart = ChartBuilder::on(canvas)
            .margin(MARGIN)
            .margin_left(SIDE)
            .margin_right(SIDE)
            .x_label_area_size(X_LABELS_HEIGHT)
            .build_cartesian_2d(axis(), 0.0..1.0)?;
        let axis = axis();
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().bold_line_style(BLACK.mix(0.1).stroke_width(2));
        mesh.set_all_tick_mark_size(TICK_LENGTH);
        mesh.axis_style(BLACK.stroke_width(2)).label_style(FONT).axis_desc_style(FONT);
        mesh.x_desc(axis.title(title, length, FONT.1)).draw()?;

        let pixels = chart.plotting_area().get_pixel_range().0;
        let mut top = MARGIN;
        for (row, name) in rows.iter().zip(&names) {
            write(canvas, name, (pixels.start, top as i32))?;
            top += height_of(name) + BAR_HEIGHT;
            let middle = (top - BAR_HEIGHT * 2 / 3) as i32;
            let [low, value, high] =
                figures(row).map(|it| axis.map(&it, (pixels.start, pixels.end - 1)));
            let bar = [(low, middle - 9), (high, middle + 9)];
            canvas.draw(&Rectangle::new(bar, colour(row.style).mix(0.4).filled()))?;
            marker(canvas, row.style, (value, middle))?;
        }
        Ok(())
    };
    (!rows.is_empty()).then(|| svg(height + X_LABELS_HEIGHT + 2 * MARGIN, draw))
}
