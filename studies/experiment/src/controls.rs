//! How a run is stopped and watched.

use std::sync::atomic::AtomicBool;

use manynode_runs::Notice;

/// How a run is stopped and watched. None of it changes the result.
#[derive(Clone, Copy, Default)]
pub struct Controls {
    /// The step or round after which to stop.
    pub stop_after: Option<u64>,
    /// Once it is set, the run saves and stops.
    pub interrupt: Option<&'static AtomicBool>,
    /// Makes what hears how the run with this label is going.
    pub watch: Option<fn(&str) -> Listener>,
}

type Listener = Box<dyn FnMut(Notice)>;
