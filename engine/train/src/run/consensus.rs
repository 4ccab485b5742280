//! How far the nodes have drifted apart. It is measured on the host in `f64`, at evaluations only.

use manynode_base::{Error, Result};
use manynode_comm::World;
use manynode_kernels::Rows;

use crate::Evaluation;

/// An evaluation with only the consensus distance and the correlation filled in.
pub(super) fn measure(params: &Rows, is_live: &[bool], world: World) -> Result<Evaluation> {
    let width = params.width();
    let mut is_live = is_live.iter();
    let mut means = vec![0.0; width];
    let mut directions = vec![0.0; width];
    let mut seen = 0.0;
    let mut squared_distances = 0.0;
    let mut add_row = |row: &[f32]| {
        seen += 1.0;
        let centre = row.iter().map(|&value| f64::from(value)).sum::<f64>() / width as f64;
        let length =
            row.iter().map(|&value| (f64::from(value) - centre).powi(2)).sum::<f64>().sqrt();
        for ((&value, mean), direction) in row.iter().zip(&mut means).zip(&mut directions) {
            // Welford's update, which is exactly zero for equal rows.
            let value = f64::from(value);
            let before = *mean;
            *mean += (value - before) / seen;
            squared_distances += (value - before) * (value - *mean);
            *direction += (value - centre) / length;
        }
    };
    params.read_in_blocks(|rows| {
        rows.chunks_exact(width).filter(|_| is_live.next() == Some(&true)).for_each(&mut add_row);
        Ok::<_, Error>(())
    })?;
    let mut totals = [seen, squared_distances];
    if !world.is_alone() {
        // A rank's rows are further from the mean of all by as much as their own mean is.
        let mut sums: Vec<_> = means.iter().map(|mean| mean * seen).chain([seen]).collect();
        world.sum_doubles(&mut sums)?;
        totals[1] += seen
            * means
                .iter()
                .zip(&sums)
                .map(|(own, sum)| (own - sum / sums[width]).powi(2))
                .sum::<f64>();
        world.sum_doubles(&mut totals)?;
        world.sum_doubles(&mut directions)?;
    }
    let [nodes, squared_distances] = totals;
    // For unit vectors u, the sum of uᵢ·uⱼ over all pairs i ≠ j is |Σu|² − K.
    let pairs = directions.iter().map(|it| it * it).sum::<f64>() - nodes;
    let correlation = Some(pairs / (nodes * (nodes - 1.0))).filter(|it| it.is_finite());
    Ok(Evaluation {
        consensus_distance: (squared_distances / nodes).sqrt(),
        correlation: correlation.map(|it| it.clamp(-1.0, 1.0)),
        ..Evaluation::default()
    })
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
    fn one_node_has_no_distance_and_no_correlation() {
        let evaluation = measured(1, &[0.1, 0.7, 0.2]);
        assert_eq!((evaluation.consensus_distance, evaluation.correlation), (0.0, None));
    }
}
