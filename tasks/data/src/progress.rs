//! Shows how far the reading or downloading of files has come.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// It draws on standard error, and only if that is a terminal.
pub(crate) fn progress_bar(activity: &str, bytes: u64) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {bytes} of {total_bytes}, {eta} left");
    ProgressBar::new(bytes)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(activity.to_owned())
        .with_finish(ProgressFinish::AndClear)
}
