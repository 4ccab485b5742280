//! The losses that a forecast starts from, and the tables that hold them.

use std::path::Path;

use manynode_base::{Error, Result, listener, require};
use manynode_data::{KnownColumn, Record, read_records};

const MOST_ROWS: usize = 5000;
const COLUMNS: [KnownColumn; 5] = [
    KnownColumn {
        name: "strategy",
        has_words: true,
        hints: &["strategy", "method", "algorithm", "algo"],
    },
    KnownColumn { name: "params", has_words: false, hints: &["params", "parameters"] },
    KnownColumn { name: "loss", has_words: false, hints: &["loss"] },
    KnownColumn { name: "tokens", has_words: false, hints: &["tokens"] },
    KnownColumn { name: "seed", has_words: false, hints: &[] },
];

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
    if !records.iter().any(|record| record.numbers.contains_key("loss")) {
        let problem = "needs a row for each run, under the columns `strategy`, `params` and `loss`";
        return Err(Error::input(path, problem));
    }
    let has_names = records.iter().any(|record| record.words.contains_key("strategy"));
    let mut observations = Vec::new();
    for record in &records {
        let Some(&loss) = record.numbers.get("loss") else {
            let line = record.line;
            listener::warn(format!(
                "line {line} of {} has no loss, and is left out",
                path.display()
            ));
            continue;
        };
        let in_line = |problem| Error::input(path, format!("line {}: {problem}", record.line));
        observations.push(of_record(record, loss, has_names).map_err(in_line)?);
    }
    Ok(observations)
}

fn of_record(record: &Record, loss: f64, has_names: bool) -> Result<Observation> {
    let missing = |name| Error::setting(name, "is needed, as a column with a value in each row");
    let strategy = match record.words.get("strategy") {
        Some(name) => name.clone(),
        None if has_names => return Err(missing("strategy")),
        None => "all".into(),
    };
    let observation = Observation {
        strategy,
        params: *record.numbers.get("params").ok_or_else(|| missing("params"))?,
        tokens: record.numbers.get("tokens").copied(),
        seed: record.numbers.get("seed").map(|&seed| seed as u64),
        loss,
    };
    observation.check()?;
    Ok(observation)
}
