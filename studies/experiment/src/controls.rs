//! How a run is stopped and watched.

use std::sync::atomic::{AtomicBool, Ordering};

use manynode_store::{History, Resumed};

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

pub(crate) type Listener = Box<dyn FnMut(Notice)>;

/// Something that a progress bar would show.
pub enum Notice<'a> {
    /// The run is about to go on.
    Started {
        /// Where it goes on from.
        resumed: &'a Resumed,
        /// The steps that it will have taken at its end.
        steps: u64,
    },
    /// It has taken this many steps.
    Stepped(u64),
    /// It has logged a row.
    Logged(&'a History),
}

impl Controls {
    /// Whether the run has been told to stop.
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }

    /// What hears how the run with this label is going.
    pub fn listener(&self, label: &str) -> Listener {
        self.watch.map_or_else(|| Box::new(|_: Notice| ()) as _, |watch| watch(label))
    }
}
