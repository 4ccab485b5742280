//! Collectives among nodes that are spread over MPI ranks.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use manynode_base::Result;
use manynode_kernels::{self as kernels, Codec, Group, Mask, OuterSgd, Reduction, Rows};

use super::blocks::Blocks;
use super::packed_rows::{self, PackedRows};
use super::selection::Selection;
use super::transport::{Shares, Transport};
use crate::world::background::Job;
use crate::world::{World, add_up};

/// Each rank adds up its own rows on its device, and only the sums cross. Compressed rows cannot be
/// added in that form, so each travels packed.
#[derive(Debug)]
pub(super) struct AcrossRanks {
    pub(super) world: World,
    pub(super) nodes: usize,
    pub(super) local: Range<usize>,
    pub(super) blocks: Blocks,
}

/// A group, and the ranks that need its result.
type Task<'a> = (&'a Group, BTreeSet<usize>);

impl AcrossRanks {
    fn rank_of(&self, node: usize) -> usize {
        ((node + 1) * self.world.count() - 1) / self.nodes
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
        if let [(group, ranks)] = tasks
            && ranks.len() == self.world.count()
            && senders(group).len() > 1
        {
            let mut sum =
                self.partial_sum(rows, group, positions)?.unwrap_or_else(|| vec![0.0; len]);
            self.world.sum_floats(&mut sum)?;
            return Ok(vec![divided(sum, group)]);
        }
        let mut outbox = vec![Vec::new(); self.world.count()];
        for (group, ranks) in tasks {
            if let Some(sum) = self.partial_sum(rows, group, positions)? {
                ranks.iter().for_each(|&rank| outbox[rank].extend(&sum));
            }
        }
        let inbox = self.world.exchange(&slices(&outbox))?;
        let mut inbox: Vec<_> = inbox.into_iter().map(Vec::into_iter).collect();
        let total = |group: &Group| {
            let mut sum = vec![0.0; len];
            for rank in senders(group) {
                sum.iter_mut()
                    .zip(&mut inbox[rank])
                    .for_each(|(sum, value): (_, f32)| *sum += value);
            }
            divided(sum, group)
        };
        Ok(self.needed(tasks).map(total).collect())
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
        let mut outbox = vec![Vec::new(); self.world.count()];
        for (node, ranks) in readers.range(self.local.clone()) {
            let row = node - self.local.start;
            let packed = packed_rows::framed(&rows.read(row..row + 1)?, codec);
            ranks.iter().for_each(|&rank| outbox[rank].extend(&packed));
        }
        let inbox = self.world.exchange(&slices(&outbox))?.concat();
        let senders = readers.iter().filter(|(_, ranks)| ranks.contains(&self.world.rank()));
        let packed = PackedRows::new(&inbox, senders.map(|(&node, _)| node), codec);
        Ok(self.needed(tasks).map(|group| packed.reduce(group, rows.width())).collect())
    }

    /// For each rank, the columns that its nodes get, widened to whole runs of `run` columns.
    fn columns_of_ranks(&self, shares: &Shares, width: usize, run: usize) -> Vec<Selection> {
        let mut of_ranks = vec![Vec::new(); self.world.count()];
        for (node, columns) in shares {
            let widened = columns.start / run * run..columns.end.next_multiple_of(run).min(width);
            of_ranks[self.rank_of(*node)].push(widened);
        }
        of_ranks.into_iter().map(Selection::union).collect()
    }

    /// A group's result at this rank's `columns`, for which each rank sends its sum there.
    fn scatter_sums(&self, rows: &Rows, group: &Group, columns: &[Selection]) -> Result<Vec<f32>> {
        let sum = self.partial_sum(rows, group, None)?;
        let part = |columns: &Selection| sum.as_ref().map_or_else(Vec::new, |it| columns.of(it));
        let outbox = Vec::from_iter(columns.iter().map(part));
        let inbox = self.world.exchange(&slices(&outbox))?;
        Ok(divided(add_up(&inbox, columns[self.world.rank()].len()), group))
    }

    /// The same from the packed columns of each node.
    fn scatter_packed(
        &self,
        rows: &Rows,
        group: &Group,
        columns: &[Selection],
        codec: Codec,
    ) -> Result<Vec<f32>> {
        let senders = source_nodes(group);
        let mut outbox = vec![Vec::new(); self.world.count()];
        for row in senders.iter().filter_map(|&node| self.row_of(node)) {
            let values = rows.read(row..row + 1)?;
            for (message, columns) in outbox.iter_mut().zip(columns) {
                message.extend(packed_rows::framed(&columns.of(&values), codec));
            }
        }
        let inbox = self.world.exchange(&slices(&outbox))?.concat();
        Ok(PackedRows::new(&inbox, senders, codec).reduce(group, columns[self.world.rank()].len()))
    }

    fn needed<'a>(&self, tasks: &[Task<'a>]) -> impl Iterator<Item = &'a Group> {
        let rank = self.world.rank();
        tasks.iter().filter(move |(_, ranks)| ranks.contains(&rank)).map(|(group, _)| *group)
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

    fn rows_of_results(&self, rows: &Rows, tasks: &[Task], packing: Option<Codec>) -> Result<Rows> {
        let height = self.needed(tasks).count();
        self.blocks_for(tasks, packing).map(rows, height, |rows| {
            upload(&self.results(rows, tasks, packing)?.concat(), height, rows)
        })
    }

    /// A single sum takes only one row of the host's memory, and is not cut.
    fn blocks_for(&self, tasks: &[Task], packing: Option<Codec>) -> Blocks {
        if tasks.len() == 1 && packing.is_none() {
            Blocks { width: usize::MAX }
        } else {
            self.blocks
        }
    }
}

/// In rising order.
fn source_nodes(group: &Group) -> BTreeSet<usize> {
    group.sources.iter().map(|&(node, _)| node).collect()
}

fn divided(sum: Vec<f32>, group: &Group) -> Vec<f32> {
    sum.into_iter().map(|it| it / group.divisor).collect()
}

fn slices<T>(messages: &[Vec<T>]) -> Vec<&[T]> {
    messages.iter().map(Vec::as_slice).collect()
}

pub(super) fn upload(values: &[f32], height: usize, like: &Rows) -> Result<Rows> {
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
        self.blocks_for(&tasks, packing).change(rows, |rows| {
            for (group, result) in self.needed(&tasks).zip(self.results(rows, &tasks, packing)?) {
                rows.copy_into(&self.target_rows(group), &upload(&result, 1, rows)?)?;
            }
            Ok(())
        })
    }

    fn reduce_scatter(
        &self,
        rows: &mut Rows,
        reduction: &Reduction,
        shares: &Shares,
        packing: Option<Codec>,
    ) -> Result<()> {
        reduction.check("reduce-scatter", self.nodes)?;
        let group = &reduction.groups()[0];
        // A codec's scales belong to whole runs.
        let run = packing.map_or(1, |codec| codec.run);
        let columns = self.columns_of_ranks(shares, rows.width(), run);
        let result = match packing {
            Some(codec) => self.scatter_packed(rows, group, &columns, codec)?,
            None => self.scatter_sums(rows, group, &columns)?,
        };
        let row = columns[self.world.rank()].spread(&result, rows.width());
        Ok(rows.copy_into(&self.target_rows(group), &upload(&row, 1, rows)?)?)
    }

    fn masked_reduce(&self, rows: &mut Rows, reduction: &Reduction, mask: &Mask) -> Result<usize> {
        // A copy of a row onto itself checks the mask against the width.
        let count = kernels::masked_reduce(rows, &Reduction::copy(0, &[0]), mask)?;
        let tasks = self.for_targets(reduction)?;
        let positions = mask.positions(rows.width());
        for (group, result) in
            self.needed(&tasks).zip(self.by_sums(rows, &tasks, Some(&positions))?)
        {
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
        self.rows_of_results(
            rows,
            &[(&reduction.groups()[0], (0..self.world.count()).collect())],
            packing,
        )
    }

    fn start_reduce(
        &self,
        rows: &Rows,
        reduction: &Reduction,
        packing: Option<Codec>,
    ) -> Result<Option<Job>> {
        reduction.check("reduce", self.nodes)?;
        let group = reduction.groups()[0].clone();
        let width = rows.width();
        let Some(codec) = packing else {
            let sum = self.partial_sum(rows, &group, None)?.unwrap_or_else(|| vec![0.0; width]);
            return Ok(Some(
                self.world.start_job(move |ranks| Ok(divided(ranks.sum(&sum)?, &group))),
            ));
        };
        let senders = source_nodes(&group);
        let mut message = Vec::new();
        for row in senders.iter().filter_map(|&node| self.row_of(node)) {
            message.extend(packed_rows::framed(&rows.read(row..row + 1)?, codec));
        }
        Ok(Some(self.world.start_job(move |ranks| {
            let inbox = ranks.gather(&message)?.concat();
            Ok(PackedRows::new(&inbox, senders, codec).reduce(&group, width))
        })))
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
        self.rows_of_results(rows, &Vec::from_iter(tasks), packing)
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
        self.blocks.map(rows, self.nodes, |rows| {
            upload(&self.world.gather(&rows.to_vec()?)?.concat(), self.nodes, rows)
        })
    }
}
