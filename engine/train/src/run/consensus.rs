//! How far the nodes have drifted apart. It is measured on the host in `f64`, at evaluations only.

use std::ops::Range;

use manynode_base::Result;
use manynode_comm::World;
use manynode_kernels::{Rows, cut};
use rayon::prelude::*;

use crate::Evaluation;

/// The columns whose sums stay in a core's cache while the rows go by.
const STRIP: usize = 512;
/// About the values of all nodes that are looked at together.
const BLOCK: usize = 1 << 22;
/// The sums of more columns would not stay in a cache.
const WIDEST_BLOCK: usize = 1 << 15;

/// An evaluation with only the consensus distance and the correlation filled in. `is_live` has the nodes of all ranks.
pub(super) fn measure(params: &Rows, is_live: &[bool], world: World) -> Result<Evaluation> {
    let own = &is_live[world.local_nodes(is_live.len())?];
    let live = Vec::from_iter((0..own.len()).filter(|&row| own[row]));
    let nodes = is_live.iter().filter(|&&it| it).count() as f64;
    let blocks = || {
        cut(0..params.width(), (BLOCK / is_live.len()).min(WIDEST_BLOCK).next_multiple_of(STRIP))
    };
    let live_rows = LiveRows { params, live: &live };

    let mut shapes = vec![Shape::default(); live.len()];
    for block in blocks() {
        live_rows.show(block, |rows| {
            shapes
                .par_iter_mut()
                .zip(rows)
                .with_min_len(WIDEST_BLOCK / rows.first().map_or(1, |it| it.len()))
                .for_each(|(shape, row)| shape.add(row))
        })?;
    }
    let standards = Vec::from_iter(shapes.iter().map(Shape::standard));

    let mut squared_distances = 0.0;
    let mut squared_directions = 0.0;
    let (mut means, mut directions) = (Vec::new(), Vec::new());
    for block in blocks() {
        for sums in [&mut means, &mut directions] {
            sums.clear();
            sums.resize(block.len(), 0.0);
        }
        let of_strips: Vec<f64> = live_rows.show(block, |rows| {
            let strips =
                means.par_chunks_mut(STRIP).zip(directions.par_chunks_mut(STRIP)).enumerate();
            strips
                .map(|(strip, (means, directions))| {
                    sum_strip(rows, &standards, strip * STRIP, means, directions)
                })
                .collect()
        })?;
        squared_distances += of_strips.iter().sum::<f64>();
        if !world.is_alone() {
            // A rank's rows are further from the mean of all by as much as their own mean is.
            let count = live.len() as f64;
            let mut sums = Vec::from_iter(means.iter().map(|mean| mean * count));
            world.sum_doubles(&mut sums)?;
            world.sum_doubles(&mut directions)?;
            squared_distances += count
                * means.iter().zip(sums).map(|(own, sum)| (own - sum / nodes).powi(2)).sum::<f64>();
        }
        squared_directions += sums_and_squares(&directions, 0.0)[1];
    }
    world.sum_doubles(std::slice::from_mut(&mut squared_distances))?;
    // For unit vectors u, the sum of uᵢ·uⱼ over all pairs i ≠ j is |Σu|² − K.
    let correlation =
        Some((squared_directions - nodes) / (nodes * (nodes - 1.0))).filter(|it| it.is_finite());
    Ok(Evaluation {
        consensus_distance: (squared_distances / nodes).sqrt(),
        correlation: correlation.map(|it| it.clamp(-1.0, 1.0)),
        ..Evaluation::default()
    })
}

struct LiveRows<'a> {
    params: &'a Rows,
    live: &'a [usize],
}

impl LiveRows<'_> {
    fn show<T>(&self, columns: Range<usize>, visit: impl FnOnce(&[&[f32]]) -> T) -> Result<T> {
        let of_live =
            |all: &[&[f32]]| visit(&Vec::from_iter(self.live.iter().map(|&row| all[row])));
        Ok(self.params.with_rectangle(0..self.params.rows(), columns, of_live)?)
    }
}

/// Sums over a row's values less its first, so that they are exactly zero if all are equal.
#[derive(Clone, Default)]
struct Shape {
    first: Option<f64>,
    count: f64,
    sum: f64,
    squares: f64,
}

/// What makes a row a unit vector whose mean is zero: `(value - centre) * scale`.
struct Standard {
    centre: f64,
    scale: f64,
}

impl Shape {
    fn add(&mut self, values: &[f32]) {
        let [sum, squares] = sums_and_squares(values, *self.first.get_or_insert(values[0].into()));
        self.count += values.len() as f64;
        self.sum += sum;
        self.squares += squares;
    }

    fn standard(&self) -> Standard {
        let mean = self.sum / self.count;
        Standard {
            centre: self.first.unwrap_or(0.0) + mean,
            scale: (self.squares - self.sum * mean).sqrt().recip(),
        }
    }
}

/// Of `values` less `origin`. Several sums run side by side, so that they do not wait for each other.
fn sums_and_squares<T: Copy + Into<f64>>(values: &[T], origin: f64) -> [f64; 2] {
    const LANES: usize = 8;
    let [mut sums, mut squares] = [[0.0; LANES]; 2];
    let mut add = |values: &[T]| {
        for (lane, &value) in values.iter().enumerate() {
            let moved = value.into() - origin;
            sums[lane] += moved;
            squares[lane] += moved * moved;
        }
    };
    let (whole, rest) = values.as_chunks::<LANES>();
    whole.iter().for_each(|values| add(values));
    add(rest);
    [sums, squares].map(|lanes| lanes.iter().sum())
}

/// For some columns from `start` on: their means, the sums of the rows' unit vectors, and as its result the
/// squared distances from those means. These go by the first row, so they are exactly zero for equal rows.
fn sum_strip(
    rows: &[&[f32]],
    standards: &[Standard],
    start: usize,
    means: &mut [f64],
    directions: &mut [f64],
) -> f64 {
    let len = means.len();
    let Some(origins) = rows.first().map(|row| &row[start..start + len]) else { return 0.0 };
    let directions = &mut directions[..len];
    let squares = &mut [0.0; STRIP][..len];
    for (row, &Standard { centre, scale }) in rows.iter().zip(standards) {
        let row = &row[start..start + len];
        for column in 0..len {
            let value = f64::from(row[column]);
            let moved = value - f64::from(origins[column]);
            means[column] += moved;
            squares[column] += moved * moved;
            directions[column] += (value - centre) * scale;
        }
    }
    for column in 0..len {
        let mean = means[column] / rows.len() as f64;
        squares[column] -= means[column] * mean;
        means[column] = f64::from(origins[column]) + mean;
    }
    sums_and_squares(squares, 0.0)[0]
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    fn measured(rows: usize, values: &[f32]) -> Evaluation {
        let mut params = Rows::zeros(rows, values.len() / rows, &Device::flex()).unwrap();
        params.write(values).unwrap();
        measure(&params, &vec![true; rows], World::ALONE).unwrap()
    }

    #[test]
    fn distance_and_correlation_match_a_worked_example() {
        // The squared distances are 8/9, 8/9 and 32/9, and the three pairs correlate with 1, -1 and -1.
        let evaluation = measured(3, &[1.0, 2.0, 3.0, 1.0, 2.0, 3.0, 3.0, 2.0, 1.0]);
        assert!((evaluation.consensus_distance - 4.0 / 3.0).abs() < 1e-12);
        assert!((evaluation.correlation.unwrap() + 1.0 / 3.0).abs() < 1e-12);
    }

    #[test]
    fn rows_of_several_blocks_give_the_figures_of_their_definitions() {
        let width = 2 * WIDEST_BLOCK + 700;
        let value =
            |row: usize, column: usize| ((column * (row + 2)) % 11 + column % 5 + row) as f32;
        let values =
            Vec::from_iter((0..3).flat_map(|row| (0..width).map(move |it| value(row, it))));
        let params = Rows::from_values(3, &values, &Device::flex()).unwrap();
        let evaluation = measure(&params, &[true, false, true], World::ALONE).unwrap();

        let mean = |of: &dyn Fn(f64, f64) -> f64| {
            (0..width).map(|it| of(value(0, it).into(), value(2, it).into())).sum::<f64>()
                / width as f64
        };
        let distance = (mean(&|a, b| (a - b).powi(2)) * width as f64).sqrt() / 2.0;
        let [first, second] = [mean(&|a, _| a), mean(&|_, b| b)];
        let variances = mean(&|a, _| (a - first).powi(2)) * mean(&|_, b| (b - second).powi(2));
        let correlation = mean(&|a, b| (a - first) * (b - second)) / variances.sqrt();
        assert!((evaluation.consensus_distance / distance - 1.0).abs() < 1e-9);
        assert!((evaluation.correlation.unwrap() - correlation).abs() < 1e-9);
    }

    #[test]
    fn one_node_has_no_distance_and_no_correlation() {
        let evaluation = measured(1, &[0.1, 0.7, 0.2]);
        assert_eq!((evaluation.consensus_distance, evaluation.correlation), (0.0, None));
    }
}
