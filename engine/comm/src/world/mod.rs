//! The processes that share a run: one, or the ranks that `mpirun` started.

pub(crate) mod background;
#[cfg_attr(not(feature = "mpi"), expect(dead_code, reason = "MPI is the only link"))]
mod link;
#[cfg(feature = "mpi")]
mod mpi;
mod ranks;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::OnceLock;

use burn::tensor::Device;
use bytemuck::Pod;
use manynode_base::{Error, Result, require};
use manynode_kernels::device;

use self::link::{Link, Place};
pub use self::ranks::Ranks;

thread_local! {
    /// A job in the background has a thread of its own, and so a count of its own.
    static BYTES_SENT: Cell<u64> = const { Cell::new(0) };
}

/// The processes that share a run. All must make the same calls on it, in the same order.
#[derive(Clone, Copy, Default)]
pub struct World(Option<&'static Joined>);

struct Joined {
    link: Box<dyn Link>,
    place: Place,
    jobs: OnceLock<background::Queue>,
}

#[cfg(feature = "mpi")]
impl Joined {
    fn new(link: Box<dyn Link>) -> Self {
        Self { place: link.place(), link, jobs: OnceLock::new() }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "rank {} of {}", self.rank(), self.count())
    }
}

impl World {
    /// One process, with all nodes.
    pub const ALONE: Self = Self(None);

    /// This process's number, from 0.
    pub fn rank(self) -> usize {
        self.0.map_or(0, |joined| joined.place.rank)
    }

    /// The number of processes.
    pub fn count(self) -> usize {
        self.0.map_or(1, |joined| joined.place.count)
    }

    /// This process's number among those on the same machine.
    pub fn rank_on_machine(self) -> usize {
        self.0.map_or(0, |joined| joined.place.rank_on_machine)
    }

    /// Whether there is no other process.
    pub fn is_alone(self) -> bool {
        self.0.is_none()
    }

    /// Whether this is the process that writes files.
    pub fn is_first(self) -> bool {
        self.rank() == 0
    }

    /// The nodes that this process holds.
    pub fn local_nodes(self, nodes: usize) -> Result<Range<usize>> {
        let count = self.count();
        require(nodes >= count, "nodes", format!("at least the number of ranks, {count}"), nodes)?;
        Ok(share(nodes, count, self.rank()))
    }

    /// Refuses something that cannot be spread over ranks, if there are several.
    pub fn require_alone(self, what: &str, why: &str) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        Err(Error::setting(what, format!("cannot run across MPI ranks: {why}")))
    }

    /// The most ranks that share one GPU. All ranks get the same answer, so that they cut their steps alike.
    pub fn most_ranks_on_a_card(self, device: &Device) -> Result<usize> {
        let Some(joined) = self.0 else { return Ok(1) };
        let card = device::card_name(device).map(|card| format!("{} {card}", joined.place.machine));
        self.gather(card.unwrap_or_default().as_bytes()).map(most_alike)
    }

    /// The most ranks that share one machine's memory and disk.
    pub fn most_ranks_on_a_machine(self) -> Result<usize> {
        let places = self.gather(&[self.rank_on_machine()])?.concat();
        Ok(places.into_iter().max().unwrap_or(0) + 1)
    }

    pub(crate) fn sum_floats(self, values: &mut [f32]) -> Result<()> {
        count_sent(size_of_val(values));
        self.0.map_or(Ok(()), |joined| joined.link.sum_floats(values))
    }

    /// Replaces the values by their sums over all ranks.
    pub fn sum_doubles(self, values: &mut [f64]) -> Result<()> {
        self.0.map_or(Ok(()), |joined| joined.link.sum_doubles(values))
    }

    /// Sends `outbox[r]` to rank `r`, and returns what each rank has sent here.
    pub(crate) fn exchange<T: Pod>(self, outbox: &[&[T]]) -> Result<Vec<Vec<T>>> {
        self.exchange_by(outbox, |link, bytes| link.exchange(bytes))
    }

    fn exchange_by<T: Pod>(
        self,
        outbox: &[&[T]],
        carry: impl FnOnce(&dyn Link, &[&[u8]]) -> Result<Vec<Vec<u8>>>,
    ) -> Result<Vec<Vec<T>>> {
        let own = outbox[self.rank()].to_vec();
        let Some(joined) = self.0 else { return Ok(vec![own]) };
        let mut bytes = Vec::from_iter(outbox.iter().map(|values| bytemuck::cast_slice(values)));
        bytes[self.rank()] = &[];
        count_sent(bytes.iter().map(|it| it.len()).sum());
        let inbox = carry(&*joined.link, &bytes)?;
        if let Some(rank) = inbox.iter().position(|it| !it.len().is_multiple_of(size_of::<T>())) {
            return Err(out_of_step(rank));
        }
        let mut inbox = Vec::from_iter(inbox.iter().map(|it| bytemuck::pod_collect_to_vec(it)));
        inbox[self.rank()] = own;
        Ok(inbox)
    }

    /// Every rank's values, in the order of the ranks.
    pub fn gather<T: Pod>(self, values: &[T]) -> Result<Vec<Vec<T>>> {
        self.exchange(&vec![values; self.count()])
    }

    /// Sends values to another rank, which must [`receive`](Self::receive) as many.
    pub fn send<T: Pod>(self, rank: usize, values: &[T]) -> Result<()> {
        self.0.map_or(Ok(()), |joined| joined.link.send(rank, bytemuck::cast_slice(values)))
    }

    /// The `len` values that another rank has sent.
    pub fn receive<T: Pod>(self, rank: usize, len: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); len];
        if let Some(joined) = self.0 {
            joined.link.receive(rank, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }

    /// The values of rank 0.
    pub fn of_first<T: Pod>(self, values: &[T]) -> Result<Vec<T>> {
        Ok(self.gather(if self.is_first() { values } else { &[] })?.swap_remove(0))
    }

    /// Whether it holds on any rank.
    pub fn any(self, holds: bool) -> Result<bool> {
        Ok(self.gather(&[u8::from(holds)])?.concat().contains(&1))
    }

    /// Refuses to go on unless all ranks have these settings and checksums.
    pub fn require_same(self, identity: &BTreeMap<String, String>) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        let of_ranks = self.gather(&serde_json::to_vec(identity).unwrap_or_default())?;
        let parse = |rank: usize| -> Result<BTreeMap<String, String>> {
            serde_json::from_slice(&of_ranks[rank]).map_err(|_| out_of_step(rank))
        };
        let of_first = parse(0)?;
        for rank in 1..self.count() {
            let theirs = parse(rank)?;
            let only_theirs = || {
                first_difference(&theirs, &of_first)
                    .map(|(name, other, first)| (name, first, other))
            };
            if let Some((name, first, other)) =
                first_difference(&of_first, &theirs).or_else(only_theirs)
            {
                let values = format!("is {first} on rank 0 but {other} on rank {rank}");
                return Err(Error::setting(
                    name,
                    format!("must be the same on all ranks, and {values}"),
                ));
            }
        }
        Ok(())
    }
}

fn out_of_step(rank: usize) -> Error {
    let rule = "all ranks must make the same calls in the same order";
    Error::Contract(format!("rank {rank} sent something else than was expected; {rule}"))
}

/// The bytes that this thread has handed to MPI.
pub(crate) fn bytes_sent() -> u64 {
    BYTES_SENT.get()
}

fn count_sent(bytes: usize) {
    BYTES_SENT.set(BYTES_SENT.get() + bytes as u64);
}

/// How often the most frequent name comes, or one. An empty one does not count.
fn most_alike(mut names: Vec<Vec<u8>>) -> usize {
    names.retain(|name| !name.is_empty());
    names.sort();
    names.chunk_by(PartialEq::eq).map(<[_]>::len).max().unwrap_or(1)
}

/// Part number `part` of `0..items`, when that is cut into runs of nearly equal length.
pub fn share(items: usize, parts: usize, part: usize) -> Range<usize> {
    items * part / parts..items * (part + 1) / parts
}

/// The sum of the ranks' `parts`, in their order. Each has `len` values, or none.
pub(crate) fn add_up(parts: &[Vec<f32>], len: usize) -> Vec<f32> {
    let mut sums = vec![0.0; len];
    for part in parts {
        sums.iter_mut().zip(part).for_each(|(sum, value)| *sum += value);
    }
    sums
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
