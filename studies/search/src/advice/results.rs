//! The advice, as a value and as text.

use std::fmt::{self, Display};
use std::path::PathBuf;

use manynode_figures::format::{count, duration, printable, table};
use manynode_figures::row;
use serde::Serialize;
use toml::Table;

use super::stand_in::to_digits;

/// What an [`Advisor`](super::Advisor) has found. It prints as the command line prints it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Advice {
    /// The strategies that have climbed highest, and DDP, the quickest first. It is empty if the budget
    /// ended before any could be held against DDP.
    pub ranking: Vec<Advised>,
    /// The others.
    pub set_aside: Vec<SetAside>,
    /// Sentences on the nodes that were left out, and on a ladder that is too small.
    pub remarks: Vec<String>,
    /// Where it has put a configuration for each of `ranking`.
    pub folder: PathBuf,
    /// The page in that folder.
    pub page: PathBuf,
}

/// What the real run would take under one strategy. Each interval is meant to hold nine in ten such runs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Advised {
    /// Its `strategy.kind`.
    pub strategy: &'static str,
    /// That with its round and compression.
    pub label: String,
    /// What was chosen and tuned, by dotted key.
    pub settings: Table,
    /// The real run's configuration.
    pub config: PathBuf,
    /// The nodes that it uses, by their numbers in the settings that were given.
    pub nodes: Vec<usize>,
    /// Those after which it has the loss that DDP has after the tokens that were given.
    pub tokens: f64,
    /// The lower end of their interval.
    pub tokens_low: f64,
    /// The upper end.
    pub tokens_high: f64,
    /// What those tokens take on the cluster.
    pub days: f64,
    /// The lower end of their interval.
    pub days_low: f64,
    /// The upper end.
    pub days_high: f64,
    /// What they cost, if `[price]` has a price.
    pub cost: Option<f64>,
    /// The lower end of its interval.
    pub cost_low: Option<f64>,
    /// The upper end.
    pub cost_high: Option<f64>,
    /// The labels of the others whose interval of days overlaps this one's.
    pub too_close_to: Vec<String>,
    /// The sizes of its stand-ins that were tuned or had tuned settings.
    pub sizes: usize,
    /// The parameters of the largest.
    pub largest_params: usize,
    /// Whether the ladder is large enough for a forecast.
    pub is_supported: bool,
    /// If it is not, about how many more seconds of budget would be enough.
    pub enough_budget_seconds: Option<f64>,
}

/// A strategy that is not ranked.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SetAside {
    /// Its kind, with its round and compression if those were chosen.
    pub label: String,
    /// It continues a sentence that starts with the label.
    pub reason: String,
}

impl SetAside {
    pub(super) fn new(label: impl Into<String>, reason: String) -> Self {
        Self { label: label.into(), reason }
    }
}

impl Advice {
    /// The choice, and how it stands to the runner-up.
    pub fn verdict(&self) -> Vec<String> {
        let Some(best) = self.ranking.first() else {
            return vec!["There is no choice yet: no strategy has been held against DDP.".into()];
        };
        let opening = if best.is_supported { "Use" } else { "The best guess is" };
        let mut lines = vec![format!("{opening} {}: {}.", best.label, best.outlook())];
        if let Some(second) = self.ranking.get(1) {
            lines.push(format!("The runner-up is {}: {}.", second.label, second.outlook()));
        }
        let rivals = match best.too_close_to.len() {
            0 => return lines,
            1 => best.too_close_to[0].clone(),
            count => format!("{count} others"),
        };
        lines.push(format!("It is too close to call between the first and {rivals}."));
        lines
    }

    /// With the titles first.
    pub(super) fn table(&self) -> Vec<Vec<String>> {
        let has_cost = self.ranking.iter().any(|it| it.cost.is_some());
        let mut titles = row!["strategy", "sizes", "tokens", "days", "90 % interval"];
        titles.extend(if has_cost { row!["cost", "90 % interval"] } else { Vec::new() });
        let line = |it: &Advised| {
            let tokens = count(it.tokens as usize);
            let days = span(it.days_low, it.days_high);
            let mut cells = row![it.label, it.sizes, tokens, amount(it.days), days];
            let cost = it.costs().map(|[cost, low, high]| [amount(cost), span(low, high)]);
            cells.extend(cost.into_iter().flatten());
            cells
        };
        [titles].into_iter().chain(self.ranking.iter().map(line)).collect()
    }
}

impl Display for Advice {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let lines =
            |lines: &[String]| Vec::from_iter(lines.iter().map(|it| printable(it))).join("\n");
        let ranking = if self.ranking.is_empty() { String::new() } else { table(self.table(), 1) };
        let parts = [lines(&self.verdict()), ranking, lines(&self.remarks)];
        formatter
            .write_str(&Vec::from_iter(parts.into_iter().filter(|it| !it.is_empty())).join("\n\n"))
    }
}

impl Advised {
    /// The cost, and the ends of its interval.
    pub(super) fn costs(&self) -> Option<[f64; 3]> {
        Some([self.cost?, self.cost_low?, self.cost_high?])
    }

    fn outlook(&self) -> String {
        let cost = self.cost.map(|cost| format!(", at a cost of {}", amount(cost)));
        let tokens = count(self.tokens as usize);
        format!("{tokens} tokens in {}{}", time(self.days), cost.unwrap_or_default())
    }
}

/// To as many digits as a forecast can claim.
fn amount(value: f64) -> String {
    to_digits(value, if value < 10.0 { 2 } else { 3 }).to_string()
}

/// In days, or in a smaller unit if it is less than two.
pub(super) fn time(days: f64) -> String {
    if days < 2.0 { duration(days * 86_400.0) } else { format!("{} days", amount(days)) }
}

fn span(low: f64, high: f64) -> String {
    format!("{} to {}", amount(low), amount(high))
}
