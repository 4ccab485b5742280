//! The calls into MPI. Its default error handler ends all ranks when one of them fails.

mod paced;

use std::sync::{Mutex, MutexGuard, PoisonError};

use manynode_base::{Error, Result};
use mpi::Tag;
use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Equivalence, Source};

use super::link::{Link, Place};
use super::out_of_step;

/// The tags that keep the messages of the main thread apart from those of the background.
const MAIN: Tag = 0;
const BACKGROUND: Tag = 1;

struct Mpi {
    /// Locked during each call, so that any thread may make it. MPI ends when it is dropped.
    universe: Mutex<Option<Universe>>,
    place: Place,
    /// The most values in one message, which MPI counts in 31 bits.
    longest_message: usize,
    allows_threads: bool,
}

pub(super) fn start() -> Box<dyn Link> {
    // A program that has started MPI itself also ends it.
    let universe = mpi::initialize_with_threading(mpi::Threading::Serialized).map(|it| it.0);
    let world = SimpleCommunicator::world();
    let limit = std::env::var("MANYNODE_MPI_LONGEST_MESSAGE").ok().and_then(|it| it.parse().ok());
    let mut longest_message: u64 = limit.unwrap_or(u64::MAX).clamp(1, 1 << 30);
    world.all_reduce_into(&longest_message.clone(), &mut longest_message, SystemOperation::min());
    let neighbours = world.split_shared(world.rank());
    let mut machine = 0;
    neighbours.all_reduce_into(&world.rank(), &mut machine, SystemOperation::min());
    Box::new(Mpi {
        universe: Mutex::new(universe),
        place: Place {
            rank: world.rank() as usize,
            count: world.size() as usize,
            rank_on_machine: neighbours.rank() as usize,
            machine: machine as usize,
        },
        longest_message: longest_message as usize,
        allows_threads: mpi::environment::threading_support() >= mpi::Threading::Serialized,
    })
}

impl Mpi {
    fn lock(&self) -> MutexGuard<'_, Option<Universe>> {
        self.universe.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn turn(&self) -> Result<(MutexGuard<'_, Option<Universe>>, SimpleCommunicator)> {
        let turn = self.lock();
        if mpi::environment::is_finalized() {
            return Err(Error::Contract("the ranks have finished, and cannot be reached".into()));
        }
        Ok((turn, SimpleCommunicator::world()))
    }

    fn sum<T: Equivalence + Copy>(&self, values: &mut [T]) -> Result<()> {
        let (_turn, world) = self.turn()?;
        for part in values.chunks_mut(self.longest_message) {
            let own = part.to_vec();
            world.all_reduce_into(&own[..], part, SystemOperation::sum());
        }
        Ok(())
    }
}

impl Link for Mpi {
    fn place(&self) -> Place {
        self.place
    }

    fn sum_floats(&self, values: &mut [f32]) -> Result<()> {
        self.sum(values)
    }

    fn sum_doubles(&self, values: &mut [f64]) -> Result<()> {
        self.sum(values)
    }

    fn exchange(&self, outbox: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        let (_turn, world) = self.turn()?;
        let sizes = Vec::from_iter(outbox.iter().map(|it| it.len() as u64));
        let mut coming = vec![0u64; self.place.count];
        world.all_to_all_into(&sizes[..], &mut coming[..]);
        let mut inbox: Vec<_> = coming.iter().map(|&size| vec![0u8; size as usize]).collect();
        mpi::request::scope(|scope| {
            let mut requests = Vec::new();
            for (rank, (sent, received)) in (0..).zip(outbox.iter().zip(&mut inbox)) {
                let peer = world.process_at_rank(rank);
                requests.extend(
                    received
                        .chunks_mut(self.longest_message)
                        .map(|part| peer.immediate_receive_into_with_tag(scope, part, MAIN)),
                );
                requests.extend(
                    sent.chunks(self.longest_message)
                        .map(|part| peer.immediate_send_with_tag(scope, part, MAIN)),
                );
            }
            requests.into_iter().for_each(|request| request.wait_without_status());
        });
        Ok(inbox)
    }

    fn exchange_in_background(&self, outbox: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
        paced::exchange(self, outbox)
    }

    fn send(&self, rank: usize, bytes: &[u8]) -> Result<()> {
        let (_turn, world) = self.turn()?;
        for part in bytes.chunks(self.longest_message) {
            world.process_at_rank(rank as i32).send_with_tag(part, MAIN);
        }
        Ok(())
    }

    fn receive(&self, rank: usize, bytes: &mut [u8]) -> Result<()> {
        let (_turn, world) = self.turn()?;
        for part in bytes.chunks_mut(self.longest_message) {
            let status = world.process_at_rank(rank as i32).receive_into_with_tag(part, MAIN);
            if status.count(u8::equivalent_datatype()) as usize != part.len() {
                return Err(out_of_step(rank));
            }
        }
        Ok(())
    }

    fn allows_threads(&self) -> bool {
        self.allows_threads
    }

    fn finish(&self) {
        self.lock().take();
    }

    fn abort(&self, status: u8) {
        SimpleCommunicator::world().abort(status.into());
    }
}
