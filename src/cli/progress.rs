//! Shows how far a run is, and stops it when asked.

use std::ops::ControlFlow;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use manynode::{Observer, Record, Result};

use super::output;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// The least time between two lines when standard error is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(5);

/// From now on, Ctrl-C or SIGTERM ends a run after its current step, with a checkpoint.
pub(super) fn catch_interrupts() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let handler = || {
            if INTERRUPTED.swap(true, Ordering::Relaxed) {
                std::process::exit(super::INTERRUPTED.into());
            }
            output::note("interrupted: saving a checkpoint (interrupt again to quit at once)");
        };
        if let Err(error) = ctrlc::set_handler(handler) {
            output::note(format!("note: an interrupt will not save a checkpoint: {error}"));
        }
    });
}

pub(super) fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// A bar on a terminal, and a plain line now and then elsewhere.
pub(super) struct Progress {
    bar: ProgressBar,
    last_line: Instant,
    val_loss: Option<f64>,
    stop_after: Option<u64>,
}

impl Progress {
    pub(super) fn new(label: &str, done: u64, steps: u64, stop_after: Option<u64>) -> Self {
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} ({eta} left)");
        let bar = ProgressBar::new(steps).with_prefix(label.to_owned()).with_position(done);
        bar.set_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        bar.reset_eta();
        Self {
            bar: bar.with_finish(ProgressFinish::AndClear),
            last_line: Instant::now(),
            val_loss: None,
            stop_after,
        }
    }
}

impl Observer for Progress {
    fn observe(&mut self, record: &Record) -> Result<ControlFlow<()>> {
        self.val_loss = record.evaluation.as_ref().map_or(self.val_loss, |it| it.val_loss);
        let validation =
            self.val_loss.map(|loss| format!(", validation {loss:.4}")).unwrap_or_default();
        let losses = format!("loss {:.4}{validation}", record.train_loss);
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            let (label, steps) = (self.bar.prefix(), self.bar.length().unwrap_or(0));
            output::note(format!("{label}: step {}/{steps}, {losses}", record.step));
            self.last_line = Instant::now();
        }
        self.bar.set_message(losses);
        Ok(ControlFlow::Continue(()))
    }

    fn after_step(&mut self, step: u64) -> ControlFlow<()> {
        self.bar.set_position(step);
        if is_interrupted() || self.stop_after == Some(step) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }
}
