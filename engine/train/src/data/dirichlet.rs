//! Shards whose mix of classes differs from node to node (Hsu et al., arXiv 1909.06335).

use std::collections::BinaryHeap;

use manynode_base::Key;
use manynode_kernels::Permutation;

/// Deals out each class's examples in shares drawn from a symmetric Dirichlet distribution. A node
/// that would be left empty takes one example from the largest.
pub(super) fn deal(by_class: Vec<Vec<u32>>, nodes: usize, alpha: f64, key: Key) -> Vec<Vec<u32>> {
    let mut shards = vec![Vec::new(); nodes];
    for (class, examples) in (0..).zip(by_class) {
        let key = key.at(class);
        let order = Permutation::new(key.with("order"), examples.len() as u32);
        let mut dealt = 0;
        let mut share_so_far = 0.0;
        for (node, share) in shares(nodes, alpha, key.with("shares")).into_iter().enumerate() {
            share_so_far += share;
            let end = ((share_so_far * examples.len() as f64).round() as usize).min(examples.len());
            shards[node].extend((dealt..end).map(|at| examples[order.get(at as u32) as usize]));
            dealt = end;
        }
    }
    fill_empty(&mut shards);
    shards.iter_mut().for_each(|shard| shard.sort_unstable());
    shards
}

fn fill_empty(shards: &mut [Vec<u32>]) {
    let mut by_size: BinaryHeap<(usize, usize)> = shards.iter().map(Vec::len).zip(0..).collect();
    for node in 0..shards.len() {
        if shards[node].is_empty()
            && let Some((size, largest)) = by_size.pop()
        {
            let spare = shards[largest].pop();
            shards[node].extend(spare);
            by_size.push((size.saturating_sub(1), largest));
        }
    }
}

fn shares(nodes: usize, alpha: f64, key: Key) -> Vec<f64> {
    let logs: Vec<_> = (0..nodes as u64).map(|node| log_gamma_draw(alpha, key.at(node))).collect();
    let largest = logs.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logs.iter().map(|log| (log - largest).exp()).sum();
    logs.iter().map(|log| (log - largest).exp() / total).collect()
}

/// The logarithm of a draw from Gamma(alpha), which for a small alpha would itself underflow. It is
/// Marsaglia and Tsang's draw from Gamma(alpha + 1), times `uniform^(1/alpha)`.
fn log_gamma_draw(alpha: f64, key: Key) -> f64 {
    let log_uniform = |key: Key| (1.0 - key.uniform()).ln();
    let d = alpha + 2.0 / 3.0;
    let mut attempt = key;
    loop {
        attempt = attempt.with("attempt");
        let normal = attempt.normal();
        let cube = (1.0 + normal / (9.0 * d).sqrt()).powi(3);
        if cube > 0.0
            && log_uniform(attempt.with("accept"))
                < normal * normal / 2.0 + d * (1.0 - cube + cube.ln())
        {
            return (d * cube).ln() + log_uniform(key) / alpha;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_have_the_variance_of_the_distribution() {
        for alpha in [0.05, 1.0, 20.0] {
            let squares =
                (0..20_000).map(|seed| (shares(4, alpha, Key::new(seed))[0] - 0.25).powi(2));
            let variance = squares.sum::<f64>() / 20_000.0;
            let expected = 0.25 * 0.75 / (4.0 * alpha + 1.0);
            assert!((variance / expected - 1.0).abs() < 0.05, "alpha {alpha}: {variance}");
        }
    }

    #[test]
    fn shards_cover_the_data_and_none_is_empty_however_skewed() {
        for alpha in [1e-6, 0.3, 1e6] {
            let shards = deal(vec![(0..70).collect(), (70..100).collect()], 9, alpha, Key::new(1));
            assert!(shards.iter().all(|shard| !shard.is_empty()));
            let mut examples = shards.concat();
            examples.sort_unstable();
            assert!(examples.into_iter().eq(0..100));
        }
    }
}
