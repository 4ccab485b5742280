//! Turns labels into class numbers.

use std::collections::HashMap;

use super::{Problem, header};
use crate::rules::spellings::{Naming, Spellings};

/// What spreadsheets, R and pandas write for a missing value.
pub(super) const MISSING: [&str; 7] = ["NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"];

/// The labels seen so far, numbered in the order in which they came.
pub(super) struct Labels {
    classes: HashMap<String, i32>,
    spellings: Spellings,
    /// Whether the user has said that they are classes, however much they look like measurements.
    pub(super) are_classes: bool,
}

impl Labels {
    pub(super) fn new(naming: Naming) -> Self {
        Self { classes: HashMap::new(), spellings: Spellings::new(naming), are_classes: false }
    }

    /// The provisional class of a cell. A label that is new is added only if `may_add`.
    pub(super) fn class(&mut self, cell: &str, may_add: bool) -> Result<i32, Problem> {
        let label = &*self.spellings.name(cell)?;
        match self.classes.get(label) {
            Some(&class) => Ok(class),
            None if label.is_empty() => Err("the label is empty".into()),
            None if MISSING.contains(&label) => Err(format!("`{label}` marks a missing label")),
            None if label.contains('\n') => {
                Err("the label runs over several lines; is a quote left open?".into())
            }
            None if !may_add => Err(format!("the label `{label}` is not in the training file")),
            None => {
                let class = self.classes.len() as i32;
                self.classes.insert(label.to_owned(), class);
                Ok(class)
            }
        }
    }

    /// Sorts the labels, as numbers if they all are, and renumbers `classes` to match.
    pub(super) fn finish<'a>(
        self,
        classes: impl Iterator<Item = &'a mut i32>,
    ) -> Result<Vec<String>, Problem> {
        let mut labels = Vec::from_iter(self.classes);
        labels.sort_unstable();
        let number = |label: &str| label.parse::<f64>().ok();
        if labels.iter().all(|(label, _)| number(label).is_some()) {
            labels.sort_by(|a, b| {
                number(&a.0).unwrap_or(0.0).total_cmp(&number(&b.0).unwrap_or(0.0))
            });
        }
        let mut renumbered = vec![0; labels.len()];
        let mut counts = vec![0; labels.len()];
        (0..)
            .zip(&labels)
            .for_each(|(class, (_, provisional))| renumbered[*provisional as usize] = class);
        for class in classes {
            *class = renumbered[*class as usize];
            counts[*class as usize] += 1;
        }
        let labels: Vec<_> = labels.into_iter().map(|(label, _)| label).collect();
        if !self.are_classes && look_measured(&labels, &counts) {
            return Err(format!(
                "the target has {} different values in {} rows; to predict numbers, set `data.task = \"regression\"`, \
                 or if they are classes, list the target in `data.categorical`",
                labels.len(),
                counts.iter().sum::<usize>()
            ));
        }
        check(&labels, &counts).map(|()| labels)
    }
}

/// Whether a cell marks a spreadsheet's row of sums.
pub(super) fn is_total(cell: &str) -> bool {
    ["total", "totals", "sum", "grand total"]
        .iter()
        .any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
}

/// Whether the labels are numbers on a scale, such as prices or temperatures.
fn look_measured(labels: &[String], counts: &[usize]) -> bool {
    let numbers: Option<Vec<f64>> = labels.iter().map(|label| header::number(label)).collect();
    let Some(numbers) = numbers.filter(|numbers| numbers.len() > 1) else { return false };
    let are_many = numbers.len() > 20;
    let has_fractions = numbers.iter().any(|number| number.fract() != 0.0);
    let hardly_repeat = 2 * numbers.len() > counts.iter().sum();
    // Classes are numbered without gaps, or else are codes that each have several rows.
    let has_gaps = numbers.windows(2).any(|pair| pair[1] - pair[0] > 1.0);
    let single_rows = counts.iter().filter(|&&rows| rows == 1).count();
    let thin_out = numbers.len() > 50 && has_gaps && 10 * single_rows > numbers.len();
    (hardly_repeat && (are_many || has_fractions)) || (are_many && has_fractions) || thin_out
}

fn check(labels: &[String], counts: &[usize]) -> Result<(), Problem> {
    if let [only] = labels {
        return Err(format!(
            "every row has the label `{only}`; is `data.target` the right column?"
        ));
    }
    match labels.iter().zip(counts).find(|&(label, &count)| count == 1 && is_total(label)) {
        Some((label, _)) => {
            Err(format!("one row has the label `{label}`; remove the row of totals"))
        }
        None => Ok(()),
    }
}
