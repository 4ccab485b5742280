//! The table for programs: a line for each run, and one for each mean over seeds.

use std::collections::BTreeMap;
use std::slice;

use manynode_figures::format::{csv, inert, printable};
use manynode_figures::row;
use serde::Serialize;
use serde_json::Value;

use super::{Group, Report, Saved, Standing};

/// A row of a report, as `--json` prints it.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    mean: Standing,
    /// Its value of each swept key that it has.
    sweep: BTreeMap<String, Value>,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    seed: Option<Value>,
    #[serde(flatten)]
    standing: Standing,
}

/// The rows of its table, the best first.
pub fn rows(report: &Report) -> Vec<Row> {
    let keys = report.swept_keys();
    let typed = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    let row = |group: &Group| {
        let swept = |&key: &&str| Some((key.to_owned(), typed(group.setting(key)?)));
        let run = |run: &Saved| Run {
            seed: run.seed.as_deref().map(typed),
            standing: report.alone(group, run),
        };
        Row {
            mean: Standing::of(group, &report.measure, report.target),
            sweep: keys.iter().filter_map(swept).collect(),
            runs: group.runs.iter().map(run).collect(),
        }
    };
    report.groups.iter().map(row).collect()
}

impl Report {
    fn alone(&self, group: &Group, run: &Saved) -> Standing {
        Standing::of_runs(&group.label, slice::from_ref(run), &self.measure, self.target)
    }

    /// A line for each row of the table.
    pub(super) fn csv_of_means(&self) -> Vec<u8> {
        let line = |group| Line {
            group,
            standing: Standing::of(group, &self.measure, self.target),
            others: Vec::new(),
        };
        self.csv(&[], self.groups.iter().map(line))
    }

    /// A line for each run, also of the points of a grid that another has beaten.
    pub(super) fn csv_of_runs(&self) -> Vec<u8> {
        let mut lines = Vec::new();
        for (place, group) in self.all_groups().enumerate() {
            for run in &group.runs {
                let count = |name| run.summary[name].as_u64().map(|it| it.to_string());
                let others = row![
                    run.seed.as_deref().unwrap_or_default(),
                    count("params").unwrap_or_default(),
                    count("tokens").unwrap_or_default(),
                    place < self.groups.len(),
                    cell(&run.folder.path().to_string_lossy()),
                ];
                lines.push(Line { group, standing: self.alone(group, run), others });
            }
        }
        self.csv(&["seed", "params", "tokens", "is_shown", "folder"], lines.into_iter())
    }

    /// The columns of a standing, the strategy, the swept keys, and the `others`.
    fn csv<'a>(&self, others: &[&str], lines: impl Iterator<Item = Line<'a>>) -> Vec<u8> {
        let keys = self.swept_keys();
        let own = Standing::COLUMNS.split(' ').chain(["strategy"]);
        // A program may have given its setting the name of a column.
        let title = |&key: &&str| {
            let is_taken = own.clone().any(|it| it == key) || others.contains(&key);
            if is_taken { format!("sweep.{key}") } else { cell(key) }
        };
        let titles = own.clone().map(String::from).chain(keys.iter().map(title));
        let header = titles.chain(others.iter().map(|&it| it.into())).collect();
        let cells = |Line { group, standing, others }| {
            let swept = keys.iter().map(|key| cell(group.setting(key).unwrap_or_default()));
            [standing.csv_cells(), row![cell(group.strategy())], swept.collect(), others].concat()
        };
        csv([header].into_iter().chain(lines.map(cells)))
    }
}

/// Text that neither a terminal nor a spreadsheet will obey. A negative number stays one.
fn cell(text: &str) -> String {
    if text.parse::<f64>().is_ok() { text.into() } else { printable(&inert(text)) }
}

struct Line<'a> {
    group: &'a Group,
    standing: Standing,
    others: Vec<String>,
}
