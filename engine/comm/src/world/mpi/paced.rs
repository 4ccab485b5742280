//! An exchange that leaves MPI, the link and the processor to the main thread most of the time.
//!
//! It never blocks inside MPI, but looks in on its requests and sleeps between looks. It also sends only a
//! little more to a rank than it has received from there. Otherwise the whole message would queue on the
//! connection, and the few numbers of a logged step would have to wait behind it.

use std::collections::VecDeque;
use std::slice::{Chunks, ChunksMut};
use std::time::Duration;

use manynode_base::Result;
use mpi::request::{LocalScope, Request, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

use super::{BACKGROUND, Mpi};

/// The bytes of a piece. Open MPI sends so few over TCP without first waiting for the receiver.
const PIECE: usize = 32 << 10;
/// The pieces that may be ahead are one of this many parts of a message, which costs as many latencies.
const WINDOWS: usize = 8;
const SMALLEST_WINDOW: usize = 4;
const PAUSE: Duration = Duration::from_micros(500);

/// As [`Link::exchange`](super::Link::exchange).
pub(super) fn exchange(mpi: &Mpi, outbox: &[&[u8]]) -> Result<Vec<Vec<u8>>> {
    let sizes = Vec::from_iter(outbox.iter().map(|it| (it.len() as u64).to_le_bytes()));
    let mut coming = vec![[0; size_of::<u64>()]; mpi.place.count];
    transfer(mpi, sizes.iter().map(|it| &it[..]), coming.iter_mut().map(|it| &mut it[..]))?;
    coming[mpi.place.rank].fill(0);

    let room = |size| vec![0; u64::from_le_bytes(size) as usize];
    let mut inbox = Vec::from_iter(coming.into_iter().map(room));
    transfer(mpi, outbox.iter().copied(), inbox.iter_mut().map(Vec::as_mut_slice))?;

    // A send can end while MPI still holds its bytes, which would then stay here until the next call.
    let mut receipts = vec![0; mpi.place.count];
    transfer(mpi, vec![1; mpi.place.count].chunks(1), receipts.chunks_mut(1))?;
    Ok(inbox)
}

/// Sends each other rank its part of `outbox`, and fills its part of `inbox`.
fn transfer<'a>(
    mpi: &Mpi,
    outbox: impl Iterator<Item = &'a [u8]>,
    inbox: impl Iterator<Item = &'a mut [u8]>,
) -> Result<()> {
    let piece = PIECE.min(mpi.longest_message);
    scope(|scope| {
        let mut peers = Vec::new();
        for (rank, (sent, received)) in outbox.zip(inbox).enumerate() {
            if rank != mpi.place.rank {
                peers.push(Peer::new(rank, sent.chunks(piece), received.chunks_mut(piece)));
            }
        }
        while !peers.iter().all(Peer::is_done) {
            let (turn, world) = mpi.turn()?;
            let moved: usize = peers.iter_mut().map(|peer| peer.advance(&world, scope)).sum();
            drop(turn);
            if moved == 0 {
                std::thread::sleep(PAUSE);
            }
        }
        Ok(())
    })
}

/// Requests that are under way, the oldest first.
type Requests<'a, 'scope> = VecDeque<Request<'a, [u8], &'scope LocalScope<'a>>>;

/// The pieces that go to one other rank, and those that come from it.
struct Peer<'a, 'scope> {
    rank: i32,
    window: usize,
    unsent: Chunks<'a, u8>,
    unasked: ChunksMut<'a, u8>,
    sending: Requests<'a, 'scope>,
    receiving: Requests<'a, 'scope>,
    /// How many more pieces may be sent before another has arrived.
    credit: usize,
}

impl<'a, 'scope> Peer<'a, 'scope> {
    fn new(rank: usize, unsent: Chunks<'a, u8>, unasked: ChunksMut<'a, u8>) -> Self {
        let window = (unsent.len().max(unasked.len()) / WINDOWS).max(SMALLEST_WINDOW);
        Self {
            rank: rank as i32,
            window,
            unsent,
            unasked,
            sending: VecDeque::new(),
            receiving: VecDeque::new(),
            credit: window,
        }
    }

    fn has_all_arrived(&self) -> bool {
        self.unasked.len() == 0 && self.receiving.is_empty()
    }

    fn is_done(&self) -> bool {
        self.has_all_arrived() && self.unsent.len() == 0 && self.sending.is_empty()
    }

    /// Starts the requests that are due, and returns how many have ended.
    fn advance(&mut self, world: &SimpleCommunicator, scope: &'scope LocalScope<'a>) -> usize {
        let peer = world.process_at_rank(self.rank);
        for piece in self.unasked.by_ref().take(2 * self.window - self.receiving.len()) {
            let request = peer.immediate_receive_into_with_tag(scope, piece, BACKGROUND);
            self.receiving.push_back(request);
        }
        let allowed = if self.has_all_arrived() { self.unsent.len() } else { self.credit };
        for piece in self.unsent.by_ref().take(allowed) {
            self.sending.push_back(peer.immediate_send_with_tag(scope, piece, BACKGROUND));
        }
        self.credit = remove_ended(&mut self.receiving);
        self.credit + remove_ended(&mut self.sending)
    }
}

/// Removes the requests at the front that have ended, and counts them.
fn remove_ended(requests: &mut Requests) -> usize {
    let before = requests.len();
    while let Some(request) = requests.pop_front() {
        if let Err(request) = request.test() {
            requests.push_front(request);
            break;
        }
    }
    before - requests.len()
}
