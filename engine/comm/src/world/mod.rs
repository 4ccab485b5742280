//! The processes that share a run: one, or the ranks that `mpirun` started.
//!
//! MPI is a property of the process, so once [`Ranks::join`] has been called, every run spreads.

pub mod background;
#[cfg(feature = "mpi")]
mod mpi;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use burn::tensor::Device;
use bytemuck::Pod;
use manynode_base::{Error, Result};
use manynode_kernels::device;

/// Variables by which launchers tell a process how many were started.
const LAUNCHED: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

static LINK: OnceLock<Box<dyn Link>> = OnceLock::new();

thread_local! {
    static BYTES_SENT: Cell<u64> = const { Cell::new(0) };
}

/// What is needed of MPI. All ranks make the same calls in the same order.
trait Link: Send + Sync {
    fn rank(&self) -> usize;
    fn count(&self) -> usize;
    fn rank_on_machine(&self) -> usize;
    /// The lowest rank on this machine.
    fn machine(&self) -> usize;
    fn sum_floats(&self, values: &mut [f32]);
    fn sum_doubles(&self, values: &mut [f64]);
    /// Sends `outbox[r]` to rank `r`, and returns what each has sent here. This rank's own is empty.
    fn exchange(&self, outbox: &[&[u8]]) -> Vec<Vec<u8>>;
    /// The same beside the other calls, which it does not hold up. These have an order of their own.
    fn exchange_in_background(&self, outbox: &[&[u8]]) -> Vec<Vec<u8>>;
    /// To one rank, which must `receive` it.
    fn send(&self, rank: usize, bytes: &[u8]);
    fn receive(&self, rank: usize, bytes: &mut [u8]);
    /// Whether MPI may be called from a second thread.
    fn allows_threads(&self) -> bool;
    fn finish(&self);
    fn abort(&self, status: u8);
}

/// This process's place among those that `mpirun` started.
#[derive(Debug)]
#[must_use = "call `finish` or `abort`"]
pub struct Ranks(());

impl Ranks {
    /// Call it first in `main`. Under `mpirun`, every run of this process then holds only its share of
    /// the nodes, and only rank 0 writes files; otherwise nothing changes.
    ///
    /// Without the feature `mpi`, it fails if several processes were started.
    pub fn join() -> Result<Self> {
        let variable = |name: &&str| std::env::var(name).ok()?.parse::<usize>().ok();
        let Some(count) = LAUNCHED.iter().find_map(variable).filter(|&count| count > 1) else {
            return Ok(Self(()));
        };
        #[cfg(feature = "mpi")]
        let problem = match LINK.get_or_init(mpi::start).count() {
            joined if joined == count => return Ok(Self(())),
            joined => format!(
                "MPI joins {joined}; start them with the launcher of the MPI that it was built with"
            ),
        };
        #[cfg(not(feature = "mpi"))]
        let problem = "this build has no MPI, so each would run a copy of its own; build with `--features mpi`";
        Err(Error::setting("mpirun", format!("started {count} processes, but {problem}")))
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        rank()
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        count()
    }

    /// Its number among those on the same machine, for choosing a GPU.
    pub fn rank_on_machine(&self) -> usize {
        rank_on_machine()
    }

    /// Waits for the other ranks to finish too.
    pub fn finish(self) {
        if let Some(link) = LINK.get() {
            background::finish();
            link.finish();
        }
    }

    /// Ends all ranks with this exit status. If there are no others, it returns.
    pub fn abort(self, status: u8) {
        if let Some(link) = LINK.get() {
            link.abort(status);
        }
    }
}

/// See [`Ranks::rank`].
pub fn rank() -> usize {
    LINK.get().map_or(0, |link| link.rank())
}

/// See [`Ranks::count`].
pub fn count() -> usize {
    LINK.get().map_or(1, |link| link.count())
}

/// See [`Ranks::rank_on_machine`].
pub fn rank_on_machine() -> usize {
    LINK.get().map_or(0, |link| link.rank_on_machine())
}

/// The most ranks that share one GPU. All ranks get the same answer, so that they cut their steps alike.
pub fn most_ranks_on_a_card(device: &Device) -> usize {
    let Some(link) = LINK.get() else { return 1 };
    let card = device::card_name(device).map(|card| format!("{} {card}", link.machine()));
    most_alike(gather(card.unwrap_or_default().as_bytes()))
}

/// How often the most frequent name comes, or one. An empty one does not count.
fn most_alike(mut names: Vec<Vec<u8>>) -> usize {
    names.retain(|name| !name.is_empty());
    names.sort();
    names.chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap_or(1)
}

/// Whether this is the process that writes files.
pub fn is_first() -> bool {
    rank() == 0
}

/// Part number `part` of `0..items`, when that is cut into runs of nearly equal length.
pub fn share(items: usize, parts: usize, part: usize) -> Range<usize> {
    items * part / parts..items * (part + 1) / parts
}

/// The nodes that this process holds.
pub fn local_nodes(nodes: usize) -> Result<Range<usize>> {
    manynode_base::require(
        nodes >= count(),
        "nodes",
        format!("at least the number of ranks, {}", count()),
        nodes,
    )?;
    Ok(share(nodes, count(), rank()))
}

/// Refuses something that cannot be spread over ranks, if there are several.
pub fn require_alone(what: &str, why: &str) -> Result<()> {
    match count() {
        1 => Ok(()),
        _ => Err(Error::setting(what, format!("cannot run across MPI ranks: {why}"))),
    }
}

/// The bytes that this thread has handed to MPI.
pub fn bytes_sent() -> u64 {
    BYTES_SENT.get()
}

fn count_sent(bytes: usize) {
    BYTES_SENT.set(BYTES_SENT.get() + bytes as u64);
}

pub(crate) fn sum_floats(values: &mut [f32]) {
    count_sent(size_of_val(values));
    if let Some(link) = LINK.get() {
        link.sum_floats(values);
    }
}

/// Replaces the values by their sums over all ranks.
pub fn sum_doubles(values: &mut [f64]) {
    if let Some(link) = LINK.get() {
        link.sum_doubles(values);
    }
}

/// Sends `outbox[r]` to rank `r`, and returns what each rank has sent here.
pub fn exchange<T: Pod>(outbox: &[&[T]]) -> Vec<Vec<T>> {
    exchange_by(outbox, |link, bytes| link.exchange(bytes))
}

fn exchange_by<T: Pod>(
    outbox: &[&[T]],
    carry: impl FnOnce(&dyn Link, &[&[u8]]) -> Vec<Vec<u8>>,
) -> Vec<Vec<T>> {
    let mut bytes: Vec<&[u8]> = outbox.iter().map(|values| bytemuck::cast_slice(values)).collect();
    bytes[rank()] = &[];
    count_sent(bytes.iter().map(|it| it.len()).sum());
    let inbox = LINK.get().map_or_else(|| vec![Vec::new()], |link| carry(&**link, &bytes));
    let mut inbox: Vec<_> =
        inbox.into_iter().map(|bytes| bytemuck::pod_collect_to_vec(&bytes)).collect();
    inbox[rank()] = outbox[rank()].to_vec();
    inbox
}

/// The sum of the ranks' `parts`, in their order. Each has `len` values, or none.
pub fn add_up(parts: &[Vec<f32>], len: usize) -> Vec<f32> {
    let mut sums = vec![0.0; len];
    for part in parts {
        sums.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
    }
    sums
}

/// Every rank's values, in the order of the ranks.
pub fn gather<T: Pod>(values: &[T]) -> Vec<Vec<T>> {
    exchange(&vec![values; count()])
}

/// Sends values to another rank, which must [`receive`] as many.
pub fn send<T: Pod>(rank: usize, values: &[T]) {
    if let Some(link) = LINK.get() {
        link.send(rank, bytemuck::cast_slice(values));
    }
}

/// The `len` values that another rank has sent.
pub fn receive<T: Pod>(rank: usize, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    if let Some(link) = LINK.get() {
        link.receive(rank, bytemuck::cast_slice_mut(&mut values));
    }
    values
}

/// The values of rank 0.
pub fn from_first<T: Pod>(values: &[T]) -> Vec<T> {
    gather(if is_first() { values } else { &[] }).swap_remove(0)
}

/// Whether it holds on any rank.
pub fn any(holds: bool) -> bool {
    gather(&[u8::from(holds)]).concat().contains(&1)
}

/// Refuses to go on unless all ranks have these settings and checksums.
pub fn require_same(identity: &BTreeMap<String, String>) -> Result<()> {
    if count() == 1 {
        return Ok(());
    }
    let of_ranks = gather(&serde_json::to_vec(identity).unwrap_or_default());
    let parse = |json: &Vec<u8>| serde_json::from_slice(json).unwrap_or_default();
    let of_ranks: Vec<BTreeMap<String, String>> = of_ranks.iter().map(parse).collect();
    for (rank, theirs) in of_ranks.iter().enumerate() {
        let only_theirs = || {
            first_difference(theirs, &of_ranks[0]).map(|(name, other, first)| (name, first, other))
        };
        if let Some((name, first, other)) =
            first_difference(&of_ranks[0], theirs).or_else(only_theirs)
        {
            return Err(Error::setting(
                name,
                format!(
                    "must be the same on all ranks, and is {first} on rank 0 but {other} on rank {rank}"
                ),
            ));
        }
    }
    Ok(())
}

/// A name of `first` that has another value in `second`, with both values. Settings come before
/// checksums, which say less.
pub fn first_difference<'a>(
    first: &'a BTreeMap<String, String>,
    second: &'a BTreeMap<String, String>,
) -> Option<(&'a str, &'a str, &'a str)> {
    let pairs = first.iter().map(|(name, value)| {
        (name.as_str(), value.as_str(), second.get(name).map_or("not set", String::as_str))
    });
    pairs.filter(|(_, first, second)| first != second).min_by_key(|(name, ..)| {
        (name.starts_with("checksum"), name.contains("shape") || name.contains("shard"))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_ranks_on_the_same_card_of_the_same_machine_share_it() {
        let most = |names: &[&str]| super::most_alike(names.iter().map(|&it| it.into()).collect());
        assert_eq!(most(&["0 a", "0 b", "2 a", "2 b"]), 1);
        assert_eq!(most(&["0 a", "0 b", "0 a", "3 a"]), 2);
        assert_eq!(most(&["", "", ""]), 1);
    }
}
