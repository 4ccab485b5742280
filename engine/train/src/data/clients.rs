//! Data whose examples belong to clients.

use manynode_base::{Error, Result, require};

use super::{Dataset, Shard};

/// Each client's examples, in the order of the clients' numbers. `None` unless all examples have a client.
pub(crate) fn examples_by_client<D: Dataset + ?Sized>(data: &D) -> Option<Vec<Vec<u32>>> {
    let examples = u32::try_from(data.examples()).ok().filter(|&count| count > 0)?;
    let with_client = |example: u32| Some((data.client(example as usize)?, example));
    let mut pairs: Vec<_> = (0..examples).map(with_client).collect::<Option<_>>()?;
    pairs.sort_unstable();
    let clients = pairs.chunk_by(|(client, _), (next, _)| client == next);
    Some(clients.map(|pairs| pairs.iter().map(|&(_, example)| example).collect()).collect())
}

/// The number of clients, if the data has any.
pub fn count_clients<D: Dataset + ?Sized>(data: &D) -> Option<usize> {
    examples_by_client(data).map(|clients| clients.len())
}

/// A shard for each client, of which there must be `nodes`.
pub(crate) fn shards_of_clients<D: Dataset + ?Sized>(data: &D, nodes: usize) -> Result<Vec<Shard>> {
    let problem = "can be \"clients\" only for data with clients; set `data.client`";
    let clients =
        examples_by_client(data).ok_or_else(|| Error::setting("data.partition", problem))?;
    let allowed = format!("left out, or the number of clients in the data, {}", clients.len());
    require(nodes == clients.len(), "nodes", allowed, nodes)?;
    Ok(clients.into_iter().map(Shard::Listed).collect())
}
