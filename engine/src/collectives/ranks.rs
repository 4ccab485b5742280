//! Collectives among nodes that are spread over MPI ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use manynode_kernels::{self as kernels, Codec, Group, OuterSgd, Reduction};

use super::packing::{pack, unpack};
use super::transport::Transport;
use crate::{Mask, Result, Rows, world};

/// Each rank adds up its own rows on its device, and only the sums cross. Compressed rows cannot be
/// added in that form, so each travels packed.
#[derive(Debug)]
pub(super) struct AcrossRanks {
    pub(super) nodes: usize,
    pub(super) local: Range<usize>,
}

/// A group, and the ranks that need its result.
type Task<'a> = (&'a Group, BTreeSet<usize>);

impl AcrossRanks {
    fn rank_of(&self, node: usize) -> usize {
        ((node + 1) * world::count() - 1) / self.nodes
    }

    fn row_of(&self, node: usize) -> Option<usize> {
        self.local.contains(&node).then(|| node - self.local.start)
    }

    fn target_rows(&self, group: &Group) -> Vec<usize> {
        group.targets.iter().filter_map(|&node| self.row_of(node)).collect()
    }

    fn for_targets<'a>(&self, reduction: &'a Reduction) -> Result<Vec<Task<'a>>> {
        reduction.check("all-reduce", self.nodes)?;
        let task = |group: &'a Group| {
            (group, group.targets.iter().map(|&node| self.rank_of(node)).collect())
        };
        Ok(reduction.groups().iter().map(task).collect())
    }

    /// The weighted sum of a group's local rows, at `positions` or everywhere; `None` if it has none.
    fn partial_sum(
        &self,
        rows: &Rows,
        group: &Group,
        positions: Option<&[usize]>,
    ) -> Result<Option<Vec<f32>>> {
        let own =
            group.sources.iter().filter_map(|&(node, weight)| Some((self.row_of(node)?, weight)));
        let own =
            Group { sources: own.collect(), targets: Vec::new(), divisor: 1.0, is_sparse: false };
        if own.sources.is_empty() {
            return Ok(None);
        }
        let sum = kernels::reduce(rows, &own.into())?.to_vec()?;
        Ok(Some(match positions {
            Some(positions) => positions.iter().map(|&at| sum[at]).collect(),
            None => sum,
        }))
    }

    /// The results of the tasks that this rank needs, in their order.
    fn by_sums(
        &self,
        rows: &Rows,
        tasks: &[Task],
        positions: Option<&[usize]>,
    ) -> Result<Vec<Vec<f32>>> {
        let len = positions.map_or(rows.width(), <[_]>::len);
        let senders =
            |group: &Group| BTreeSet::from_iter(group.sources.iter().map(|it| self.rank_of(it.0)));
        let divided =
            |sum: Vec<f32>, group: &Group| sum.into_iter().map(|it| it / group.divisor).collect();
        if let [(group, ranks)] = tasks
            && ranks.len() == world::count()
            && senders(group).len() > 1
        {
            let mut sum =
                self.partial_sum(rows, group, positions)?.unwrap_or_else(|| vec![0.0; len]);
            world::sum_floats(&mut sum);
            return Ok(vec![divided(sum, group)]);
        }
        let mut outbox = vec![Vec::new(); world::count()];
        for (group, ranks) in tasks {
            if let Some(sum) = self.partial_sum(rows, group, positions)? {
                ranks.iter().for_each(|&rank| outbox[rank].extend(&sum));
            }
        }
        let inbox = world::exchange(&Vec::from_iter(outbox.iter().map(Vec::as_slice)));
        let mut inbox: Vec<_> = inbox.into_iter().map(Vec::into_iter).collect();
        let add_up = |group: &Group| {
            let mut sum = vec![0.0; len];
            for rank in senders(group) {
                sum.iter_mut()
                    .zip(&mut inbox[rank])
                    .for_each(|(sum, value): (_, f32)| *sum += value);
            }
            divided(sum, group)
        };
        Ok(needed(tasks).map(add_up).collect())
    }

    /// As [`by_sums`](Self::by_sums). A rank unpacks its own rows too, so that all get the same bits.
    fn by_packing(&self, rows: &Rows, tasks: &[Task], codec: Codec) -> Result<Vec<Vec<f32>>> {
        let mut readers = BTreeMap::<usize, BTreeSet<usize>>::new();
        for (group, ranks) in tasks {
            group
                .sources
                .iter()
                .for_each(|&(node, _)| readers.entry(node).or_default().extend(ranks));
        }
        let mut outbox = vec![Vec::new(); world::count()];
        for (node, ranks) in readers.range(self.local.clone()) {
            let row = node - self.local.start;
            let packed = pack(&rows.read(row..row + 1)?, codec);
            for &rank in ranks {
                outbox[rank].extend((packed.len() as u64).to_le_bytes().iter().chain(&packed));
            }
        }
        let inbox = world::exchange(&Vec::from_iter(outbox.iter().map(Vec::as_slice))).concat();
        let mut rest = inbox.as_slice();
        let mut packed = BTreeMap::new();
        for (node, _) in readers.iter().filter(|(_, ranks)| ranks.contains(&world::rank())) {
            let (len, row) =
                rest.split_first_chunk().expect("each rank sent the rows that are read here");
            let (row, later) = row.split_at(u64::from_le_bytes(*len) as usize);
            packed.insert(node, row);
            rest = later;
        }
        let add_up = |group: &Group| {
            let mut sums = vec![(0.0, 0.0); rows.width()];
            for (node, weight) in &group.sources {
                for ((sum, senders), value) in
                    sums.iter_mut().zip(unpack(packed[node], rows.width(), codec))
                {
                    *sum += weight * value;
                    *senders += f32::from(value != 0.0);
                }
            }
            let divided = |(sum, senders): (f32, f32)| {
                sum / if group.is_sparse { senders.max(1.0) } else { group.divisor }
            };
            sums.into_iter().map(divided).collect()
        };
        Ok(needed(tasks).map(add_up).collect())
    }

    fn results(
        &self,
        rows: &Rows,
        tasks: &[Task],
        packing: Option<Codec>,
    ) -> Result<Vec<Vec<f32>>> {
        packing.map_or_else(
            || self.by_sums(rows, tasks, None),
            |codec| self.by_packing(rows, tasks, codec),
        )
    }
}

fn needed<'a>(tasks: &[Task<'a>]) -> impl Iterator<Item = &'a Group> {
    tasks.iter().filter(|(_, ranks)| ranks.contains(&world::rank())).map(|(group, _)| *group)
}

fn upload(values: &[f32], height: usize, like: &Rows) -> Result<Rows> {
    let mut rows = like.zeros_like(height)?;
    Ok(rows.write(values).map(|()| rows)?)
}

impl Transport for AcrossRanks {
    fn all_reduce(
        &self,
        rows: &mut Rows,
        reduction: &Reduction,
        packing: Option<Codec>,
    ) -> Result<()> {
        let tasks = self.for_targets(reduction)?;
        for (group, result) in needed(&tasks).zip(self.results(rows, &tasks, packing)?) {
            rows.copy_into(&self.target_rows(group), &upload(&result, 1, rows)?)?;
        }
        Ok(())
    }

    fn masked_reduce(&self, rows: &mut Rows, reduction: &Reduction, mask: &Mask) -> Result<usize> {
        // A copy of a row onto itself checks the mask against the width.
        let count = kernels::masked_reduce(rows, &Reduction::copy(0, &[0]), mask)?;
        let tasks = self.for_targets(reduction)?;
        let positions = mask.positions(rows.width());
        for (group, result) in needed(&tasks).zip(self.by_sums(rows, &tasks, Some(&positions))?) {
            let targets = self.target_rows(group);
            let mut first = rows.read(targets[0]..targets[0] + 1)?;
            positions.iter().zip(result).for_each(|(&at, value)| first[at] = value);
            rows.copy_into(&targets[..1], &upload(&first, 1, rows)?)?;
            kernels::masked_reduce(rows, &Reduction::copy(targets[0], &targets), mask)?;
        }
        Ok(count)
    }

    fn reduce(&self, rows: &Rows, reduction: &Reduction, packing: Option<Codec>) -> Result<Rows> {
        reduction.check("reduce", self.nodes)?;
        let task = (&reduction.groups()[0], (0..world::count()).collect());
        upload(&self.results(rows, &[task], packing)?.concat(), 1, rows)
    }

    fn reduce_for_each(
        &self,
        rows: &Rows,
        reduction: &Reduction,
        packing: Option<Codec>,
    ) -> Result<Rows> {
        reduction.check("reduce", self.nodes)?;
        let tasks =
            reduction.groups().iter().zip((0..).map(|node| BTreeSet::from([self.rank_of(node)])));
        upload(&self.results(rows, &Vec::from_iter(tasks), packing)?.concat(), rows.rows(), rows)
    }

    fn outer_step(
        &self,
        [rows, shared, velocity]: [&mut Rows; 3],
        mean: &Reduction,
        sgd: OuterSgd,
    ) -> Result<()> {
        let mut result = self.reduce(rows, mean, None)?;
        kernels::outer_step(&mut result, shared, velocity, &Reduction::mean(&[vec![0]]), sgd)?;
        Ok(rows.copy_into(&self.target_rows(&mean.groups()[0]), shared)?)
    }

    fn all_gather(&self, rows: &Rows) -> Result<Rows> {
        upload(&world::gather(&rows.to_vec()?).concat(), self.nodes, rows)
    }
}
