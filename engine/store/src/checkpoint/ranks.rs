//! Saving the rows of other MPI ranks. Rank 0 asks for one block at a time, and writes it before it asks
//! for the next, so that it can also stop at any block.

use std::hash::{DefaultHasher, Hasher};

use manynode_base::Result;
use manynode_comm::World;
use manynode_comm::world::share;
use manynode_kernels::Rows;

use super::Entry;
use super::blocks::{Block, blocks};

/// A request is the number of an entry, and the first and the end of a block's rows and of its columns.
const REQUEST_LEN: usize = 5;
/// The request after which no other comes.
const DONE: [u64; REQUEST_LEN] = [u64::MAX; REQUEST_LEN];

/// On rank 0, shows `visit` the rows that the other ranks have in entry number `entry`, in order.
pub(super) fn fetch(
    world: World,
    entry: usize,
    nodes: usize,
    width: usize,
    mut visit: impl FnMut(&[f32]) -> Result<()>,
) -> Result<()> {
    for rank in 1..world.count() {
        for block in blocks(share(nodes, world.count(), rank).len(), width) {
            let Block { rows, columns } = &block;
            let request = [entry, rows.start, rows.end, columns.start, columns.end];
            world.send(rank, &request.map(|number| number as u64))?;
            visit(&world.receive(rank, block.len())?)?;
        }
    }
    Ok(())
}

/// On rank 0, lets the others go on.
pub(super) fn dismiss(world: World) -> Result<()> {
    (1..world.count()).try_for_each(|rank| world.send(rank, &DONE))
}

/// On another rank, answers requests until it is dismissed.
pub(super) fn serve(world: World, entries: &[(String, Entry)]) -> Result<()> {
    loop {
        let request = world.receive::<u64>(0, REQUEST_LEN)?;
        let number = |at: usize| request[at] as usize;
        let Some((_, Entry::Spread { own, .. })) = entries.get(number(0)) else { return Ok(()) };
        let block = Block { rows: number(1)..number(2), columns: number(3)..number(4) };
        world.send(0, &block.read(own)?)?;
    }
}

/// Whether all ranks have the same values in this buffer.
pub(super) fn is_same_on_all(world: World, buffer: &Rows) -> Result<bool> {
    let mut hasher = DefaultHasher::new();
    for block in blocks(buffer.rows(), buffer.width()) {
        hasher.write(bytemuck::cast_slice(&block.read(buffer)?));
    }
    let hashes = world.gather(&[hasher.finish()])?.concat();
    Ok(hashes.iter().all(|&hash| hash == hashes[0]))
}
