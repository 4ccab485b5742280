//! Standard output and standard error. A closed pipe is the reader's choice, not a failure.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::OnceLock;

use manynode::{Error, Result};
pub(super) use manynode_figures::format::{duration, loss, percent, table};
pub(super) use manynode_figures::row;
use manynode_train::World;

static PROGRAM: OnceLock<String> = OnceLock::new();

/// Writes a line to standard error, unless another MPI rank speaks for all.
pub(super) fn note(line: impl Display) {
    if World::of_process().is_first() {
        alarm(line);
    }
}

/// Writes a line to standard error from any MPI rank.
pub(super) fn alarm(line: impl Display) {
    let _ = writeln!(io::stderr(), "{}", escape_controls(&line.to_string()));
}

/// Writes a command's result to standard output, unless another MPI rank speaks for all.
pub(super) fn print(text: &str) -> Result<()> {
    if !World::of_process().is_first() {
        return Ok(());
    }
    match writeln!(io::stdout(), "{}", escape_controls(text)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::output("standard output", error))
        }
        _ => Ok(()),
    }
}

/// Takes the name of this program from the path by which it was started.
pub(super) fn name_program(path: Option<&OsString>) {
    if let Some(name) = path.and_then(|path| Path::new(path).file_stem()?.to_str()) {
        PROGRAM.get_or_init(|| name.into());
    }
}

/// The name of this program, which need not be `manynode`.
pub(super) fn program() -> &'static str {
    PROGRAM.get().map_or("manynode", String::as_str)
}

/// A path as it must be typed into a shell to arrive as one argument that is no flag.
pub(super) fn argument(path: &str) -> String {
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    // In PowerShell a comma makes a list.
    let harmless = if cfg!(windows) { "-_./:\\" } else { "-_./:,=+@%" };
    if path.chars().all(|letter| letter.is_alphanumeric() || harmless.contains(letter)) {
        path
    } else if cfg!(windows) {
        format!("\"{path}\"")
    } else {
        format!("'{}'", path.replace('\'', r"'\''"))
    }
}

/// The row of a table that says how accuracy is spread over clients.
pub(super) fn client_accuracy(spread: manynode_train::Spread) -> Vec<String> {
    let [mean, std, p10, p90] =
        [spread.mean, spread.std, spread.p10, spread.p90].map(|share| percent(Some(share)));
    let text = format!("mean {mean}, deviation {std}, 10th percentile {p10}, 90th {p90}");
    vec!["over clients".into(), text]
}

/// The row of a figure, if its `column` is one of multiple choice, or that of a source's validation loss.
pub(super) fn further_figure(column: &str, value: Option<f64>) -> Option<Vec<String>> {
    Some(match column {
        "choices_accuracy" => row!["right choices", percent(value)],
        "choices_accuracy_norm" => row!["right choices, normalised", percent(value)],
        "choices_gold_loss" => row!["loss on right choices", loss(value)],
        _ => row![format!("loss on {}", column.strip_prefix("val_loss_")?), loss(value)],
    })
}

/// Text that a terminal shows and does not obey: control characters other than tabs and the ends of
/// lines become escapes, as in JSON.
pub(super) fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for (at, letter) in text.char_indices() {
        if !letter.is_control() || matches!(letter, '\n' | '\t') || text[at..].starts_with("\r\n") {
            escaped.push(letter);
        } else {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        }
    }
    escaped
}
