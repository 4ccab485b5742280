//! Sorting by several objectives, all of which are minimised. Each point is a list of them.

fn dominates(first: &[f64], second: &[f64]) -> bool {
    first.iter().zip(second).all(|(a, b)| a <= b) && first != second
}

/// Each point's front, from 0 for those that no other dominates. Points with a NaN come after all others.
pub fn ranks(points: &[Vec<f64>]) -> Vec<usize> {
    let mut order: Vec<_> =
        (0..points.len()).filter(|&at| !points[at].iter().any(|it| it.is_nan())).collect();
    // In this order, whatever dominates a point comes before it.
    order.sort_by(|&a, &b| points[a].partial_cmp(&points[b]).expect("none is NaN"));
    let mut ranks = vec![None; points.len()];
    for (place, &at) in order.iter().enumerate() {
        let above = order[..place].iter().filter(|&&other| dominates(&points[other], &points[at]));
        ranks[at] =
            Some(above.filter_map(|&other| ranks[other]).max().map_or(0, |rank: usize| rank + 1));
    }
    let last = ranks.iter().flatten().max().map_or(0, |rank| rank + 1);
    ranks.into_iter().map(|rank| rank.unwrap_or(last)).collect()
}

/// How much room each point has in its front: the gap between its neighbours as a share of the front's
/// range, averaged over the objectives. An objective without a finite range above 0 adds nothing.
pub fn crowding(points: &[Vec<f64>], ranks: &[usize]) -> Vec<f64> {
    let mut room = vec![0.0; points.len()];
    let mut by_rank = Vec::from_iter(0..points.len());
    by_rank.sort_by_key(|&at| ranks[at]);
    for front in by_rank.chunk_by(|&a, &b| ranks[a] == ranks[b]) {
        if front.len() <= 2 {
            front.iter().for_each(|&at| room[at] = f64::INFINITY);
            continue;
        }
        let objectives = points[front[0]].len();
        for value in (0..objectives).map(|objective| move |at: usize| points[at][objective] + 0.0) {
            let mut order = front.to_vec();
            order.sort_by(|&a, &b| value(a).total_cmp(&value(b)));
            let first = order[0];
            let last = order[order.len() - 1];
            let range = value(last) - value(first);
            if range.is_normal() {
                room[first] = f64::INFINITY;
                room[last] = f64::INFINITY;
                order.windows(3).for_each(|it| {
                    room[it[1]] += (value(it[2]) - value(it[0])) / range / objectives as f64
                });
            }
        }
    }
    room
}

/// The volume that the points dominate, up to `reference`.
pub fn hypervolume(points: &[Vec<f64>], reference: &[f64]) -> f64 {
    let is_inside =
        |point: &&[f64]| point.iter().zip(reference).all(|(value, bound)| value < bound);
    volume(points.iter().map(Vec::as_slice).filter(is_inside).collect(), reference)
}

/// Cuts the volume into slabs along the last objective.
fn volume(mut points: Vec<&[f64]>, reference: &[f64]) -> f64 {
    let Some((&bound, others)) = reference.split_last().filter(|_| !points.is_empty()) else {
        return f64::from(!points.is_empty());
    };
    let last = others.len();
    if last == 0 {
        return bound - points.iter().map(|point| point[0]).fold(bound, f64::min);
    }
    points.sort_by(|a, b| a[last].total_cmp(&b[last]));
    let thickness =
        |at: usize| points.get(at + 1).map_or(bound, |next| next[last]) - points[at][last];
    (0..points.len())
        .filter(|&at| thickness(at) > 0.0)
        .map(|at| thickness(at) * volume(points[..=at].to_vec(), others))
        .sum()
}
