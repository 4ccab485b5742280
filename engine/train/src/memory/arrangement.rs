//! How the nodes of a run share its memory.

use std::fmt::{self, Display};
use std::path::PathBuf;

use manynode_base::format_bytes;
use serde::Serialize;

use crate::Order;

/// Which nodes work at one time, and where the others are meanwhile. The engine chooses it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Arrangement {
    /// The order in which the nodes work.
    pub order: Order,
    /// The nodes that work together.
    pub group_nodes: usize,
    /// What the run takes of the device, with its passes, and without the nodes that wait.
    pub device_bytes: u64,
    /// Set if the nodes do not all fit on the device.
    pub overflow: Option<Overflow>,
}

/// The nodes that are not on the device. The sizes are upper bounds, since equal rows are stored once.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Overflow {
    /// What they take of the host's memory.
    pub host_bytes: u64,
    /// What they take beyond that, in a file.
    pub file_bytes: u64,
    /// Where that file is.
    pub folder: PathBuf,
    /// Whether one group is copied while another works.
    pub overlaps_copies: bool,
}

impl Display for Arrangement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let group = match self.group_nodes {
            1 => "one node".into(),
            nodes => format!("{nodes} nodes"),
        };
        match self.order {
            Order::Together => write!(formatter, "all nodes at once"),
            Order::Rounds => write!(formatter, "rounds of {group} at a time"),
            Order::Steps => write!(formatter, "each step for {group} at a time"),
            Order::OneReplica => write!(formatter, "one replica for all nodes"),
        }?;
        write!(formatter, ", in {}", format_bytes(self.device_bytes))?;
        let Some(Overflow { host_bytes, file_bytes, folder, .. }) = &self.overflow else {
            return Ok(());
        };
        write!(formatter, "; up to {} wait on the host", format_bytes(*host_bytes))?;
        if *file_bytes > 0 {
            let file_bytes = format_bytes(*file_bytes);
            write!(formatter, " and {file_bytes} in a file in {}", folder.display())?;
        }
        Ok(())
    }
}
