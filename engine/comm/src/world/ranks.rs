//! Joining the processes that a launcher has started, and leaving them.

use std::sync::OnceLock;

use manynode_base::{Error, Result};

use super::{Joined, World};

/// Variables by which launchers tell a process how many were started.
const LAUNCHED: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

/// A process can start MPI only once.
static JOINED: OnceLock<Joined> = OnceLock::new();

impl World {
    /// The ranks that this process has [joined](Ranks::join), or else the process alone. Only where a user's
    /// call enters the library should ask this; all below is given the value.
    pub fn of_process() -> Self {
        Self(JOINED.get())
    }
}

/// This process's place among those that `mpirun` started.
#[derive(Debug)]
#[must_use = "call `finish` or `abort`"]
pub struct Ranks(World);

impl Ranks {
    /// Call it first in `main`. Under `mpirun`, every run of this process then holds only its share of
    /// the nodes, and only rank 0 writes files; otherwise nothing changes.
    ///
    /// Without the feature `mpi`, it fails if several processes were started.
    pub fn join() -> Result<Self> {
        let variable = |name: &&str| std::env::var(name).ok()?.parse::<usize>().ok();
        let Some(count) = LAUNCHED.iter().find_map(variable).filter(|&count| count > 1) else {
            return Ok(Self(World::ALONE));
        };
        #[cfg(feature = "mpi")]
        let problem = match JOINED.get_or_init(|| Joined::new(super::mpi::start())).place.count {
            joined if joined == count => return Ok(Self(World::of_process())),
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
        self.0.rank()
    }

    /// The number of processes.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    /// Its number among those on the same machine, for choosing a GPU.
    pub fn rank_on_machine(&self) -> usize {
        self.0.rank_on_machine()
    }

    /// Waits for the other ranks to finish too.
    pub fn finish(self) {
        if let World(Some(joined)) = self.0 {
            self.0.finish_jobs();
            joined.link.finish();
        }
    }

    /// Ends all ranks with this exit status. If there are no others, it returns.
    pub fn abort(self, status: u8) {
        if let World(Some(joined)) = self.0 {
            joined.link.abort(status);
        }
    }
}
