//! Reductions that need all contributions in one place, and so gather them first.

use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{Group, Reduction, Rows};

use super::transport::Transport;
use crate::Aggregation;

/// The result of the reduction's one group.
pub(super) fn reduce(
    transport: &dyn Transport,
    rows: &Rows,
    reduction: &Reduction,
    aggregation: Aggregation,
) -> Result<Rows> {
    aggregation.of(&transport.all_gather(rows)?, &members(&reduction.groups()[0]))
}

/// Gives each group's result to those of its targets that are among the `local` nodes.
pub(super) fn all_reduce(
    transport: &dyn Transport,
    rows: &mut Rows,
    local: Range<usize>,
    reduction: &Reduction,
    aggregation: Aggregation,
) -> Result<()> {
    let all = transport.all_gather(rows)?;
    let results = reduction.groups().iter().map(|group| aggregation.of(&all, &members(group)));
    let results = results.collect::<Result<Vec<_>>>()?;
    // On one device it shares the memory of `rows`, which a write would then have to copy.
    drop(all);
    for (group, result) in reduction.groups().iter().zip(results) {
        let targets = group.targets.iter().filter(|node| local.contains(node));
        rows.copy_into(&Vec::from_iter(targets.map(|node| node - local.start)), &result)?;
    }
    Ok(())
}

fn members(group: &Group) -> Vec<usize> {
    group.sources.iter().map(|&(node, _)| node).collect()
}
