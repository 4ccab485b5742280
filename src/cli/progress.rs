//! Shows how far a run is, and hears of interrupts.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Once};
use std::time::{Duration, Instant};

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use manynode::{History, Listener, Message};
use manynode_experiment::{Controls, Notice};
use manynode_train::World;

use super::output::{self, escape_controls};

/// The exit status of a process that was interrupted.
pub(super) const INTERRUPTED_STATUS: u8 = 130;
static INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// Runs that train at the same time have a line each.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// The least time between two lines when standard error is no terminal.
const LINE_INTERVAL: Duration = Duration::from_secs(5);
/// The columns that are shown if a run has them, and what they are called.
const SHOWN: [(&str, &str); 5] = [
    ("train_loss", "loss"),
    ("val_loss", "validation"),
    ("mean_fitness", "fitness"),
    ("episode_return", "return"),
    ("nash_conv", "NashConv"),
];

/// From now on, Ctrl-C or SIGTERM ends a run after its current step, with a checkpoint.
fn catch_interrupts() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let handler = || {
            if INTERRUPTED.swap(true, Ordering::Relaxed) {
                std::process::exit(INTERRUPTED_STATUS.into());
            }
            // Whether it has saved is said once it has.
            output::note(if World::of_process().is_alone() {
                "interrupted: stopping after this step (interrupt again to quit at once)"
            } else {
                "interrupted: stopping at the next logged step, unless the launcher ends the ranks first"
            });
        };
        if let Err(error) = ctrlc::set_handler(handler) {
            output::note(format!("note: an interrupt will not save a checkpoint: {error}"));
        }
    });
}

pub(super) fn is_interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

/// Shows each run's progress, and stops it on an interrupt.
pub(super) fn controls() -> Controls {
    fn watch(label: &str) -> Box<dyn FnMut(Notice)> {
        let mut progress = Progress::new(label);
        Box::new(move |notice| progress.hear(notice))
    }
    Controls { stop_after: None, interrupt: Some(&INTERRUPTED), watch: Some(watch) }
}

/// Prints the library's messages, and draws its progress if standard error is a terminal.
pub(super) struct Terminal;

impl Listener for Terminal {
    fn hear(&self, message: &Message) {
        BARS.suspend(|| output::note(message));
    }

    fn follow(&self, activity: &str, bytes: u64) -> Box<dyn Fn(u64) + Send + Sync> {
        let bar = bar(activity, "{prefix} {wide_bar} {bytes} of {total_bytes}, {eta} left");
        bar.set_length(bytes);
        let bar = BARS.add(bar);
        Box::new(move |done| bar.set_position(done))
    }
}

/// A bar that is not drawn yet.
fn bar(label: &str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template);
    ProgressBar::hidden()
        .with_prefix(escape_controls(label))
        .with_finish(ProgressFinish::AndClear)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

/// A bar on a terminal, and a plain line now and then elsewhere.
struct Progress {
    bar: ProgressBar,
    last_line: Instant,
    /// The latest value of each of [`SHOWN`].
    figures: [Option<f64>; SHOWN.len()],
}

impl Progress {
    fn new(label: &str) -> Self {
        let bar = bar(label, "{prefix} {wide_bar} {pos}/{len} {msg} ({eta} left)");
        Self { bar, last_line: Instant::now(), figures: Default::default() }
    }

    fn hear(&mut self, notice: Notice) {
        match notice {
            Notice::Started { resumed, steps } => {
                catch_interrupts();
                for damage in &resumed.damaged {
                    output::note(format!("warning: {damage}"));
                }
                if (1..steps).contains(&resumed.step) {
                    let line = format!(
                        "{}: resuming after step {} of {steps}",
                        self.bar.prefix(),
                        resumed.step
                    );
                    BARS.suspend(|| output::note(line));
                }
                self.bar.set_length(steps);
                self.bar.set_position(resumed.step);
                self.bar.reset_eta();
                if World::of_process().is_alone() {
                    BARS.add(self.bar.clone());
                }
            }
            Notice::Stepped(step) => self.bar.set_position(step),
            Notice::Logged(history) => self.show(history),
        }
    }

    fn show(&mut self, history: &History) {
        for (figure, (column, _)) in self.figures.iter_mut().zip(SHOWN) {
            *figure = history.last(column).or(*figure);
        }
        let shown = self
            .figures
            .iter()
            .zip(SHOWN)
            .filter_map(|(figure, (_, name))| Some(format!("{name} {:.4}", (*figure)?)));
        let message = shown.collect::<Vec<_>>().join(", ");
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_INTERVAL {
            output::note(format!(
                "{}: {}/{}, {message}",
                self.bar.prefix(),
                self.bar.position(),
                self.bar.length().unwrap_or(0)
            ));
            self.last_line = Instant::now();
        }
        self.bar.set_message(message);
    }
}
