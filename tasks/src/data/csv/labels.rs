//! Turns labels into class numbers.

use std::collections::HashMap;

use super::{Decimal, Problem};

/// What spreadsheets, R and pandas write for a missing value.
const MISSING: [&str; 7] = ["NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"];

/// The labels seen so far, numbered in the order in which they came.
#[derive(Default)]
pub(super) struct Labels {
    classes: HashMap<String, i32>,
}

impl Labels {
    /// The provisional class of a cell. A label that is new is added only if `may_add`.
    pub(super) fn class(
        &mut self,
        cell: &str,
        decimal: Decimal,
        may_add: bool,
    ) -> Result<i32, Problem> {
        // `1`, `1.0` and `1,0` are one label.
        let number = decimal.parse(cell).or_else(|| Decimal::Comma.parse(cell));
        let label = number.filter(|it| it.abs() < 1e15).map(|it| (it + 0.0).to_string());
        let label = label.as_deref().unwrap_or(cell);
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
        notes: &mut Vec<String>,
    ) -> Result<Vec<String>, Problem> {
        let mut labels = Vec::from_iter(self.classes);
        labels.sort_unstable();
        let number = |label: &str| label.parse::<f64>().ok();
        if labels.iter().all(|(label, _)| number(label).is_some()) {
            labels.sort_by(|a, b| {
                number(&a.0).unwrap_or(0.0).total_cmp(&number(&b.0).unwrap_or(0.0))
            });
        }
        let (mut renumbered, mut counts) = (vec![0; labels.len()], vec![0; labels.len()]);
        (0..)
            .zip(&labels)
            .for_each(|(class, (_, provisional))| renumbered[*provisional as usize] = class);
        for class in classes {
            *class = renumbered[*class as usize];
            counts[*class as usize] += 1;
        }
        let labels: Vec<_> = labels.into_iter().map(|(label, _)| label).collect();
        check(&labels, &counts, notes).map(|()| labels)
    }
}

fn check(labels: &[String], counts: &[usize], notes: &mut Vec<String>) -> Result<(), Problem> {
    let rows: usize = counts.iter().sum();
    if let [only] = labels {
        return Err(format!(
            "every row has the label `{only}`; is `data.target` the right column?"
        ));
    }
    let is_fraction = |label: &String| label.parse::<f64>().is_ok_and(|it| it.fract() != 0.0);
    if labels.iter().any(is_fraction) && 2 * labels.len() > rows {
        return Err(format!(
            "the target has {} different values in {rows} rows; to predict numbers, set `data.task = \"regression\"`",
            labels.len()
        ));
    }
    let mut by_folded_case = HashMap::new();
    for (label, &count) in labels.iter().zip(counts) {
        let folded = label.to_lowercase();
        if count == 1
            && ["total", "totals", "sum", "grand total"].contains(&folded.trim_end_matches(':'))
        {
            return Err(format!("one row has the label `{label}`; remove the row of totals"));
        }
        if let Some(other) = by_folded_case.insert(folded, label) {
            notes.push(format!(
                "the labels `{other}` and `{label}` differ only in case, and are two classes"
            ));
        }
    }
    Ok(())
}
