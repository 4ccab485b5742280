//! Plots as SVG. They are drawn at twice their size, because the library places points on whole pixels.

mod axis;
mod chart;
mod intervals;
mod legend;
mod text;
mod timeline;

use plotters::coord::Shift;
use plotters::prelude::*;

pub use self::axis::{HUNDREDFOLD, Tick, Unit};
pub use self::chart::{Chart, Line};
pub use self::intervals::{Interval, intervals};
pub use self::timeline::timeline;

/// Okabe and Ito's colours, which colour-blind readers can tell apart, without the pale yellow.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];
const WIDTH: u32 = 1440;
const MARGIN: u32 = 28;
/// Large enough for a plot that is as wide as a telephone, or one column of a paper.
const FONT: (&str, u32) = ("sans-serif", 56);
const LINE_HEIGHT: u32 = 62;
/// Of the labels and the title below a plot.
const X_LABELS_HEIGHT: u32 = 144;
/// A label is twice as far from its axis, which keeps those of two axes apart in their corner.
const TICK_LENGTH: u32 = 14;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Drawn = Result<(), Box<dyn std::error::Error>>;

fn svg(height: u32, draw: impl FnOnce(&Canvas) -> Drawn) -> String {
    let mut text = String::new();
    {
        let canvas = SVGBackend::with_string(&mut text, (WIDTH, height)).into_drawing_area();
        canvas
            .fill(&WHITE)
            .map_err(Into::into)
            .and_then(|()| draw(&canvas))
            .expect("memory takes all");
    }
    let size = |scale| format!("width=\"{}\" height=\"{}\"", WIDTH / scale, height / scale);
    text.replacen(&size(1), &size(2), 1)
}
