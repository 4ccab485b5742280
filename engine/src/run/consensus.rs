//! How far the nodes have drifted apart. It is measured on the host in `f64`, at evaluations only.

use crate::{Evaluation, Result, Rows};

/// Floats that are read from the device at a time.
const READ: usize = 1 << 22;

fn for_each_row(rows: &Rows, mut visit: impl FnMut(&[f32])) -> Result<()> {
    let height = (READ / rows.width()).max(1);
    for top in (0..rows.rows()).step_by(height) {
        rows.read(top..rows.rows().min(top + height))?
            .chunks_exact(rows.width())
            .for_each(&mut visit);
    }
    Ok(())
}

/// An evaluation with only the consensus distance and the correlation filled in.
pub(super) fn measure(params: &Rows) -> Result<Evaluation> {
    let (nodes, width) = (params.rows() as f64, params.width());
    let (mut means, mut directions) = (vec![0.0; width], vec![0.0; width]);
    let (mut seen, mut squared_distances) = (0.0, 0.0);
    for_each_row(params, |row| {
        seen += 1.0;
        let centre = row.iter().map(|&value| f64::from(value)).sum::<f64>() / width as f64;
        let length =
            row.iter().map(|&value| (f64::from(value) - centre).powi(2)).sum::<f64>().sqrt();
        for ((&value, mean), direction) in row.iter().zip(&mut means).zip(&mut directions) {
            // Welford's update, which is exactly zero for equal rows.
            let (value, before) = (f64::from(value), *mean);
            *mean += (value - before) / seen;
            squared_distances += (value - before) * (value - *mean);
            *direction += (value - centre) / length;
        }
    })?;
    // For unit vectors u, the sum of uᵢ·uⱼ over all pairs i ≠ j is |Σu|² − K.
    let pairs = directions.iter().map(|it| it * it).sum::<f64>() - nodes;
    let correlation = Some(pairs / (nodes * (nodes - 1.0))).filter(|it| it.is_finite());
    Ok(Evaluation {
        consensus_distance: (squared_distances / nodes).sqrt(),
        correlation: correlation.map(|it| it.clamp(-1.0, 1.0)),
        ..Evaluation::default()
    })
}

pub(super) fn first_non_finite_row(params: &Rows) -> Result<usize> {
    let mut are_finite = Vec::new();
    for_each_row(params, |row| are_finite.push(row.iter().all(|value| value.is_finite())))?;
    Ok(are_finite.iter().position(|is_finite| !is_finite).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;

    use super::*;

    fn measured(rows: usize, values: &[f32]) -> Evaluation {
        let mut params = Rows::zeros(rows, values.len() / rows, &Device::flex()).unwrap();
        params.write(values).unwrap();
        measure(&params).unwrap()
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
