use manynode_cluster::{Activity, Timeline};
use plotters::prelude::*;

use super::axis::{Axis, Unit};
use super::{COLOURS, Canvas, Drawn, MARGIN, WIDTH, X_LABELS_HEIGHT, svg, text};

const LANE_HEIGHT: u32 = 54;
/// For the name of a node.
const LEFT: u32 = 200;
const RIGHT: u32 = 70;
const LEGEND_HEIGHT: u32 = 70;
/// A little smaller than a chart's, so that the legend takes one line.
const FONT: (&str, u32) = ("sans-serif", 50);
const LANES: usize = 8;
/// The upper panel shows about this many spans of the busiest node.
const CLOSE_UP: usize = 12;
/// The lower panel has this many slices, each split by what the node spent it on.
const SLICES: usize = 100;
/// Up to this many are drawn one by one, since slices that hold only a few would show a false pattern.
const MOST_SPANS: usize = 4 * SLICES;

type Lane = [(Activity, f64)];
/// From when to when, and the share of each activity.
type Slice = ([f64; 2], [f64; 4]);

fn colour(activity: usize) -> RGBColor {
    [COLOURS[0], COLOURS[4], RGBColor(205, 205, 205), COLOURS[6]][activity]
}

/// The first nodes' start in full, above all of the timeline in slices; `None` if it is empty.
pub fn timeline(timeline: &Timeline) -> Option<String> {
    let lanes = &timeline.lanes[..timeline.lanes.len().min(LANES)];
    let end = lanes
        .iter()
        .filter_map(|lane| Some(lane.last()?.1))
        .reduce(f64::max)
        .filter(|end| end.is_normal())?;
    let close_up =
        lanes.iter().filter_map(|lane| Some(lane.get(CLOSE_UP - 1)?.1)).fold(end, f64::min);
    let panel_height = LANE_HEIGHT * lanes.len() as u32 + X_LABELS_HEIGHT + MARGIN;
    Some(svg(LEGEND_HEIGHT + 2 * panel_height, |canvas| {
        let (legend, panels) = canvas.split_vertically(LEGEND_HEIGHT);
        let mut x = MARGIN as i32;
        for (at, activity) in Activity::ALL.into_iter().enumerate() {
            legend.draw(&Rectangle::new([(x, 14), (x + 36, 50)], colour(at).filled()))?;
            legend.draw(&Text::new(activity.name(), (x + 48, 16), FONT))?;
            x += 100 + text::width(activity.name(), FONT.1) as i32;
        }
        let (upper, lower) = panels.split_vertically(panel_height);
        panel(
            &upper,
            "the start",
            close_up,
            lanes.iter().map(|lane| spans(lane, close_up)).collect(),
        )?;
        let whole = |lane: &Vec<_>| {
            if lane.len() <= MOST_SPANS { spans(lane, end) } else { slices(lane, end) }
        };
        panel(&lower, "all that was recorded", end, lanes.iter().map(whole).collect())
    }))
}

fn spans(lane: &Lane, until: f64) -> Vec<Slice> {
    let starts = [0.0].into_iter().chain(lane.iter().map(|span| span.1));
    let whole = |(start, &(activity, end)): (f64, &(Activity, f64))| {
        ([start, end.min(until)], Activity::ALL.map(|it| f64::from(it == activity)))
    };
    starts.zip(lane).take_while(|(start, _)| *start < until).map(whole).collect()
}

fn slices(lane: &Lane, end: f64) -> Vec<Slice> {
    let width = end / SLICES as f64;
    let mut slices: Vec<Slice> =
        (0..SLICES).map(|at| ([at, at + 1].map(|it| it as f64 * width), [0.0; 4])).collect();
    for ([start, end], activity) in spans(lane, end) {
        for (edges, shares) in
            slices.iter_mut().skip((start / width) as usize).take_while(|slice| slice.0[0] < end)
        {
            let overlap = (end.min(edges[1]) - start.max(edges[0])) / width;
            shares.iter_mut().zip(activity).for_each(|(share, is_it)| *share += is_it * overlap);
        }
    }
    slices
}

fn panel(canvas: &Canvas, name: &str, end: f64, lanes: Vec<Vec<Slice>>) -> Drawn {
    let length = WIDTH - LEFT - RIGHT;
    let time = Axis::spanning([end].into_iter(), Unit::Seconds).across(length, FONT.1);
    let count = lanes.len() as f64;
    let title = time.title(&format!("{name}: simulated time"), length, FONT.1);
    let mut chart = ChartBuilder::on(canvas)
        .margin_left(LEFT)
        .margin_right(RIGHT)
        .margin_bottom(MARGIN)
        .x_label_area_size(X_LABELS_HEIGHT)
        .build_cartesian_2d(time, 0.0..count)?;
    let mut mesh = chart.configure_mesh();
    mesh.disable_mesh()
        .disable_y_axis()
        .label_style(FONT)
        .axis_desc_style(FONT)
        .x_desc(title)
        .draw()?;
    for (node, slices) in lanes.iter().enumerate() {
        let floor = count - 1.0 - node as f64 + 0.1;
        let corner = (MARGIN as i32, 12 + LANE_HEIGHT as i32 * node as i32);
        canvas.draw(&Text::new(format!("node {node}"), corner, FONT))?;
        for ([start, end], shares) in slices {
            let mut bottom = floor;
            for (activity, share) in shares.iter().enumerate().filter(|(_, share)| **share > 0.01) {
                let corners = [(*start, bottom + 0.8 * share), (*end, bottom)];
                chart.draw_series([Rectangle::new(corners, colour(activity).filled())])?;
                bottom += 0.8 * share;
            }
        }
    }
    Ok(())
}
