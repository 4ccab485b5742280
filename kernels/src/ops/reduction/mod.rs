//! Which rows are added up and which receive the result, and the summation that kernels share.

mod cpu;
mod runs;

use std::sync::Arc;

use cubecl::prelude::*;

pub(super) use self::cpu::TILE;
pub(super) use self::runs::Strip;
use crate::launch::{BUSY_THREADS, Gpu, LANES, Lanes, THREADS};
use crate::rows::Reach;
use crate::{Error, Result};

/// Says which rows are combined, how, and which rows receive each result.
#[derive(Clone, Debug)]
pub struct Reduction {
    pub(super) groups: Arc<[Group]>,
}

/// Every target becomes `Σ weight · source / divisor`, summed in the order given.
#[derive(Clone, Debug)]
pub struct Group {
    /// Each with its weight.
    pub sources: Vec<(usize, f32)>,
    /// The rows that receive the result.
    pub targets: Vec<usize>,
    /// What the sum is divided by.
    pub divisor: f32,
    /// Whether each column is divided by its number of sources that are not zero instead.
    pub is_sparse: bool,
}

impl From<Group> for Reduction {
    fn from(group: Group) -> Self {
        Self { groups: Arc::new([group]) }
    }
}

impl Reduction {
    /// Its groups.
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The sum within each group of rows.
    pub fn sum(groups: &[Vec<usize>]) -> Self {
        Self::within(groups, |_| 1.0, |_| 1.0)
    }

    /// The mean within each group of rows.
    pub fn mean(groups: &[Vec<usize>]) -> Self {
        Self::within(groups, |_| 1.0, |rows| rows.len() as f32)
    }

    /// The mean within each group, in which row `i` counts `weights[i]` times.
    pub fn weighted_mean(groups: &[Vec<usize>], weights: &[f64]) -> Self {
        // A missing weight becomes NaN, which `check` reports.
        let weight = |row: usize| weights.get(row).copied().unwrap_or(f64::NAN);
        let total = |rows: &[usize]| rows.iter().map(|&row| weight(row)).sum::<f64>() as f32;
        Self::within(groups, |row| weight(row) as f32, total)
    }

    /// In each column, the mean of those rows of the group that are not zero there, or zero.
    pub fn sparse_mean(groups: &[Vec<usize>]) -> Self {
        Self::sum(groups).changed(|group| group.is_sparse = true)
    }

    /// The same sources, with the result going to `targets`. Without targets, groups may overlap.
    #[must_use]
    pub fn to(self, targets: &[usize]) -> Self {
        self.changed(|group| group.targets = targets.to_vec())
    }

    fn changed(self, change: impl Fn(&mut Group)) -> Self {
        let mut groups = self.groups.to_vec();
        groups.iter_mut().for_each(change);
        Self { groups: groups.into() }
    }

    /// A copy of one row into others: a broadcast.
    pub fn copy(source: usize, targets: &[usize]) -> Self {
        Group {
            sources: vec![(source, 1.0)],
            targets: targets.to_vec(),
            divisor: 1.0,
            is_sparse: false,
        }
        .into()
    }

    fn within(
        groups: &[Vec<usize>],
        weight: impl Fn(usize) -> f32,
        divisor: impl Fn(&[usize]) -> f32,
    ) -> Self {
        let group = |rows: &Vec<usize>| Group {
            sources: rows.iter().map(|&row| (row, weight(row))).collect(),
            targets: rows.clone(),
            divisor: divisor(rows),
            is_sparse: false,
        };
        Self { groups: groups.iter().map(group).collect() }
    }

    /// Checks that the groups are disjoint, lie within `rows` rows and have usable weights.
    pub fn check(&self, operation: &'static str, rows: usize) -> Result<()> {
        let refuse = |expected: &str, got: String| Err(Error::mismatch(operation, expected, got));
        if self.groups.is_empty() || self.groups.iter().any(|group| group.sources.is_empty()) {
            return refuse("groups with at least one row", "an empty one".into());
        }
        let writes = self.groups.iter().any(|group| !group.targets.is_empty());
        // Reading one row of many must not cost as much as all of them.
        let tracked = if writes { rows } else { 0 };
        let mut owners = vec![None; tracked];
        let mut is_target = vec![false; tracked];
        for (index, group) in self.groups.iter().enumerate() {
            for &row in group.sources.iter().map(|(row, _)| row).chain(&group.targets) {
                if row >= rows {
                    return refuse(&format!("rows below {rows}"), format!("row {row}"));
                }
                if writes && owners[row].replace(index).is_some_and(|other| other != index) {
                    return refuse("disjoint groups", format!("row {row} in two"));
                }
            }
            let mut targets = group.targets.iter();
            if let Some(row) = targets.find(|&&row| std::mem::replace(&mut is_target[row], true)) {
                return refuse("each row once", format!("row {row} twice"));
            }
            let usable = |weight: f32| weight.is_finite() && weight >= 0.0;
            if !group.sources.iter().all(|it| usable(it.1)) || !group.divisor.is_normal() {
                let expected = "a finite weight of 0 or more for each row, and not all 0";
                return refuse(expected, format!("{:?}", group.sources));
            }
        }
        Ok(())
    }

    /// The rows that it reads.
    pub(super) fn sources(&self) -> impl Iterator<Item = usize> {
        self.groups.iter().flat_map(|group| &group.sources).map(|&(row, _)| row)
    }

    /// That of an operation which overwrites each group's targets with its result.
    pub(super) fn reach_in_place(&self) -> Reach {
        Reach::new(self.sources(), self.groups.iter().map(|it| it.targets.clone()).collect())
    }

    /// The table from which kernels read the groups. Each group has a header of [`HEADER`] words:
    /// its divisor, then the start and number of its (row, weight) pairs and of its targets.
    pub(super) fn table(&self, gpu: &Gpu) -> BufferArg {
        let mut table = vec![0; HEADER * self.groups.len()];
        for (index, group) in self.groups.iter().enumerate() {
            let sources = table.len();
            table.extend(group.sources.iter().flat_map(|&(row, it)| [row as u32, it.to_bits()]));
            let spans = [sources, group.sources.len(), table.len(), group.targets.len()];
            table.extend(group.targets.iter().map(|&row| row as u32));
            table[HEADER * index] = group.divisor.to_bits();
            table[HEADER * index + 1..][..4].copy_from_slice(&spans.map(|it| it as u32));
        }
        gpu.upload(&table)
    }

    /// Lays out a launch that gives a thread, or a team of them, to each vector of each group.
    pub(super) fn plan(&self, gpu: &Gpu, stride: usize) -> Plan {
        let vectors = stride / LANES;
        let largest = self.groups.iter().map(|it| it.sources.len().max(it.targets.len())).max();
        let largest = largest.unwrap_or(0);
        // With one thread for each column, many narrow rows would leave a GPU idle.
        // A larger team than it takes to fill the GPU would read shorter runs of each row.
        let filling = (BUSY_THREADS / (vectors * self.groups.len()).max(1)).clamp(1, LARGEST_TEAM);
        let is_sparse = self.groups[0].is_sparse;
        let is_shared = largest >= 4 * LARGEST_TEAM && !is_sparse;
        let team = if is_shared { 1 << filling.ilog2() } else { 1 };
        let tiles = vectors.div_ceil(THREADS / team);
        let is_plain = matches!(&*self.groups, [group]
            if group.sources.iter().copied().eq((0..group.targets.len()).map(|row| (row, 1.0)))
                && group.targets.iter().copied().eq(0..group.targets.len()));
        Plan {
            threads: gpu.threads(tiles * self.groups.len() * THREADS),
            table: self.table(gpu),
            grid: GridLaunch::new(vectors, tiles, self.groups.len()),
            form: Form { team, is_plain, is_sparse },
        }
    }
}

pub(super) const HEADER: usize = 5;
/// The most threads that share the rows of one column when there are too few columns.
const LARGEST_TEAM: usize = 16;

pub(super) struct Plan {
    pub(super) threads: (CubeCount, CubeDim),
    pub(super) table: BufferArg,
    pub(super) grid: GridLaunch,
    pub(super) form: Form,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Grid {
    /// Vectors in a row.
    pub(super) vectors: usize,
    /// Workgroups that cover a row.
    tiles: usize,
    groups: usize,
}

/// What is compiled into a reducing kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Form {
    team: usize,
    /// One unweighted group of the first rows in order, so the lists need not be read.
    is_plain: bool,
    is_sparse: bool,
}

/// A thread's share of the work.
#[derive(CubeType)]
pub(super) struct Place {
    pub(super) group: usize,
    pub(super) column: usize,
    /// Its number within the team; the first gets the team's result.
    pub(super) member: usize,
    pub(super) is_inside: bool,
}

#[cube]
pub(super) fn locate(grid: &Grid, #[comptime] form: Form) -> Place {
    let columns = comptime!(THREADS / form.team);
    let mut group = 0usize;
    let mut tile = CUBE_POS;
    if comptime!(!form.is_plain) {
        group = CUBE_POS / grid.tiles;
        tile = CUBE_POS % grid.tiles;
    }
    let column = tile * columns + UNIT_POS as usize % columns;
    let mut member = 0usize;
    if comptime!(form.team > 1) {
        member = UNIT_POS as usize / columns;
    }
    Place { group, column, member, is_inside: group < grid.groups && column < grid.vectors }
}

/// The reduced value of this thread's column, for the first member of its team. Every thread of the
/// workgroup must call it.
#[cube]
pub(super) fn gather(
    data: &[Lanes],
    table: &[u32],
    grid: &Grid,
    place: &Place,
    #[comptime] form: Form,
) -> Lanes {
    let team = comptime!(form.team);
    let mut sum = Lanes::new(0.0f32);
    let mut senders = Lanes::new(0.0f32);
    let mut divisor = 1.0f32;
    if place.is_inside {
        let header = place.group * HEADER;
        divisor = f32::reinterpret(table[header]);
        let start = table[header + 1] as usize;
        for at in range_stepped(place.member, table[header + 2] as usize, team) {
            let mut row = at;
            if comptime!(!form.is_plain) {
                row = table[start + 2 * at] as usize;
            }
            let mut value = data[row * grid.vectors + place.column];
            if comptime!(!form.is_plain) {
                value *= Lanes::new(f32::reinterpret(table[start + 2 * at + 1]));
            }
            sum += value;
            if comptime!(form.is_sparse) {
                senders += Lanes::cast_from(value.not_equal(&Lanes::new(0.0f32)));
            }
        }
    }
    if comptime!(team > 1) {
        let mut partial = Shared::<[Lanes]>::new_slice(THREADS);
        partial[UNIT_POS as usize] = sum;
        sync_cube();
        if place.member == 0 {
            #[unroll]
            for other in 1..team {
                sum += partial[UNIT_POS as usize + other * comptime!(THREADS / team)];
            }
        }
    }
    if comptime!(form.is_sparse) {
        sum /= senders.max(Lanes::new(1.0f32));
    }
    sum / Lanes::new(divisor)
}

/// Writes the first member's `value` to the group's targets. Every thread of the workgroup must
/// call it.
#[cube]
pub(super) fn scatter(
    data: &mut [Lanes],
    table: &[u32],
    grid: &Grid,
    place: &Place,
    value: Lanes,
    #[comptime] form: Form,
) {
    let team = comptime!(form.team);
    let mut result = value;
    if comptime!(team > 1) {
        let columns = comptime!(THREADS / team);
        let mut results = Shared::<[Lanes]>::new_slice(columns);
        if place.member == 0 {
            results[UNIT_POS as usize] = value;
        }
        sync_cube();
        result = results[UNIT_POS as usize % columns];
    }
    if place.is_inside {
        let header = place.group * HEADER;
        let start = table[header + 3] as usize;
        for at in range_stepped(place.member, table[header + 4] as usize, team) {
            let mut row = at;
            if comptime!(!form.is_plain) {
                row = table[start + at] as usize;
            }
            data[row * grid.vectors + place.column] = result;
        }
    }
}
