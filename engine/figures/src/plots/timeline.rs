use manynode_cluster::{Activity, Timeline};
use plotters::prelude::*;

use super::axis::{Axis, Unit};
use super::{COLOURS, Canvas, Drawn, WIDTH, svg};

/// It has two panels, and so less room than a chart.
const FONT: (&str, u32) = ("sans-serif", 36);
/// Of the axis of a panel.
const PANEL_LENGTH: u32 = 550;
const LANES: usize = 8;
/// The left panel shows about this many spans of the busiest node.
const CLOSE_UP: usize = 12;
/// The right panel has this many slices, each split by what the node spent it on.
const SLICES: usize = 100;

type Lane = [(Activity, f64)];
/// From when to when, and the share of each activity.
type Slice = ([f64; 2], [f64; 4]);

fn colour(activity: usize) -> RGBColor {
    [COLOURS[0], COLOURS[4], RGBColor(205, 205, 205), COLOURS[6]][activity]
}

/// The first nodes' start in full, beside all of the timeline in slices; `None` if it is empty.
pub fn timeline(timeline: &Timeline) -> Option<String> {
    let lanes = &timeline.lanes[..timeline.lanes.len().min(LANES)];
    let end = lanes
        .iter()
        .filter_map(|lane| Some(lane.last()?.1))
        .reduce(f64::max)
        .filter(|end| end.is_normal())?;
    let close_up =
        lanes.iter().filter_map(|lane| Some(lane.get(CLOSE_UP - 1)?.1)).fold(end, f64::min);
    Some(svg(170 + 44 * lanes.len() as u32, |canvas| {
        let (legend, panels) = canvas.split_vertically(56);
        for (at, activity) in Activity::ALL.into_iter().enumerate() {
            let x = 130 + 300 * at as i32;
            legend.draw(&Rectangle::new([(x, 14), (x + 28, 42)], colour(at).filled()))?;
            legend.draw(&Text::new(activity.name(), (x + 40, 16), FONT))?;
        }
        let (left, right) = panels.split_horizontally(WIDTH / 2);
        panel(
            &left,
            "the start",
            close_up,
            lanes.iter().map(|lane| spans(lane, close_up)).collect(),
        )?;
        let whole =
            |lane: &Vec<_>| if lane.len() <= SLICES { spans(lane, end) } else { slices(lane, end) };
        panel(&right, "all that was recorded", end, lanes.iter().map(whole).collect())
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
    let time = Axis::spanning([end].into_iter(), Unit::Seconds).across(PANEL_LENGTH, FONT.1);
    let count = lanes.len() as f64;
    let title = time.title(&format!("{name}: simulated time"), PANEL_LENGTH + 100, FONT.1);
    let mut chart = ChartBuilder::on(canvas)
        .margin(10)
        .margin_right(36)
        .x_label_area_size(90)
        .y_label_area_size(120)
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
        canvas.draw(&Text::new(format!("node {node}"), (20, 20 + 44 * node as i32), FONT))?;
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
