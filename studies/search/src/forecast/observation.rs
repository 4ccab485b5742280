//! The losses that a forecast starts from, and the tables that hold them.

use std::collections::HashMap;
use std::path::Path;

use manynode_base::{Error, Result, listener, require};
use manynode_data::{KnownColumn, Record, read_records};

use super::cells;

const MOST_ROWS: usize = 5000;
/// If no size is as large, they are probably in millions.
const LEAST_LIKELY_SIZE: f64 = 1000.0;
const COLUMNS: [KnownColumn; 5] = [
    column("strategy", &["strategy", "method", "algorithm", "algo"]),
    column("params", &["params", "parameters"]),
    column("loss", &["loss"]),
    column("tokens", &["tokens"]),
    column("seed", &[]),
];

/// All are read as words, since what a figure is tells how to read it.
const fn column(name: &'static str, hints: &'static [&'static str]) -> KnownColumn {
    KnownColumn { name, has_words: true, hints }
}

/// The loss that one run ended with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Observation {
    /// The name that its runs of all sizes share.
    pub strategy: String,
    /// The size of its model.
    pub params: f64,
    /// Those that it was trained on. Either all observations have them, or none.
    pub tokens: Option<f64>,
    /// A run is held against the baseline's run with the same seed, if there is one.
    pub seed: Option<u64>,
    /// Above zero.
    pub loss: f64,
}

impl Observation {
    /// A run whose tokens and seed are not known.
    pub fn new(strategy: impl Into<String>, params: f64, loss: f64) -> Self {
        Self { strategy: strategy.into(), params, tokens: None, seed: None, loss }
    }

    /// Sets the tokens that it was trained on.
    #[must_use]
    pub fn tokens(self, tokens: f64) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Sets its seed.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        require_positive("params", self.params)?;
        require_positive("loss", self.loss)?;
        self.tokens.map_or(Ok(()), |tokens| require_positive("tokens", tokens))
    }
}

pub(super) fn require_positive(name: &str, value: f64) -> Result<()> {
    require(value > 0.0 && value.is_finite(), name, "a number above 0", value)
}

/// One for each row that has a loss.
pub(super) fn of_table(path: &Path) -> Result<Vec<Observation>> {
    let records = read_records(path, &COLUMNS, MOST_ROWS)?;
    if records.len() > MOST_ROWS {
        return Err(Error::input(path, format!("has more than {MOST_ROWS} rows")));
    }
    let has = |name| records.iter().any(|record| cell(record, name).is_some());
    if !has("loss") || !has("params") {
        let problem = "needs a row for each run, under the columns `strategy`, `params` and `loss`";
        return Err(Error::input(path, problem));
    }
    let needed: Vec<_> =
        ["strategy", "params", "tokens"].into_iter().filter(|it| has(it)).collect();
    let mut observations = Vec::new();
    for record in &records {
        let line = record.line;
        if cell(record, "loss").is_none() {
            listener::warn(format!(
                "line {line} of {} has no loss, and is left out",
                path.display()
            ));
            continue;
        }
        let in_line = |problem| Error::input(path, format!("line {line}: {problem}"));
        observations.push(of_record(record, &needed).map_err(in_line)?);
    }
    warn_of_doubts(path, &observations);
    Ok(observations)
}

/// `None` if it says that there is no figure. Any word may be a strategy's name.
fn cell<'a>(record: &'a Record, name: &str) -> Option<&'a str> {
    let cell = record.words.get(name)?.as_str();
    (name == "strategy" || !cells::is_blank(cell)).then_some(cell)
}

fn of_record(record: &Record, needed: &[&str]) -> Result<Observation> {
    if let Some(name) = needed.iter().find(|name| cell(record, name).is_none()) {
        return Err(Error::setting(*name, "is missing, though other rows have it"));
    }
    let figure = |name: &str, read: fn(&str) -> Option<f64>, form: &str| {
        let refuse = |cell: &str| {
            let shown: String = cell.chars().take(40).collect();
            Error::setting(name, format!("must be {form}, not `{shown}`"))
        };
        cell(record, name).map(|cell| read(cell).ok_or_else(|| refuse(cell))).transpose()
    };
    let count = |name| {
        let read = |cell: &str| cells::count(cell).filter(|count| *count >= 1.0);
        figure(name, read, "a count such as 35M, 1.3B or 35e6")
    };
    let whole = |cell: &str| cells::decimal(cell).filter(|it| *it >= 0.0 && it.fract() == 0.0);
    let observation = Observation {
        strategy: cell(record, "strategy").unwrap_or("all").into(),
        params: count("params")?.unwrap_or_default(),
        tokens: count("tokens")?,
        seed: figure("seed", whole, "a whole number of 0 or more")?.map(|seed| seed as u64),
        loss: figure("loss", cells::decimal, "a number")?.unwrap_or_default(),
    };
    observation.check()?;
    Ok(observation)
}

/// Of what can be fitted, but is probably not what the table means.
fn warn_of_doubts(path: &Path, observations: &[Observation]) {
    let path = path.display();
    if observations.iter().all(|it| it.params < LEAST_LIKELY_SIZE) {
        listener::warn(format!(
            "no model in {path} has {LEAST_LIKELY_SIZE} parameters; if its sizes are in millions, write them as in 35M"
        ));
    }
    let mut losses = HashMap::new();
    let has_rival = |it: &&Observation| {
        let run = (it.strategy.clone(), it.params.to_bits(), it.tokens.map(f64::to_bits), it.seed);
        it.seed.is_some() && *losses.entry(run).or_insert(it.loss) != it.loss
    };
    if let Some(Observation { strategy, .. }) = observations.iter().find(has_rival) {
        listener::warn(format!(
            "{path} has several losses for one size and seed of `{strategy}`, which count as repeats; if their settings differ, give each its own name"
        ));
    }
}
