//! Plots as SVG. They are drawn at twice their size, because the library places points on whole pixels.

mod axis;
mod chart;
mod timeline;

use plotters::coord::Shift;
use plotters::prelude::*;

pub use self::axis::Unit;
pub use self::chart::{Chart, Line};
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
/// Large enough for a plot that is one column of a paper wide.
const FONT: (&str, u32) = ("sans-serif", 50);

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
