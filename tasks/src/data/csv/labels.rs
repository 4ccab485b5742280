//! Turns labels into class numbers.

use std::borrow::Cow;
use std::collections::HashMap;

use unicode_normalization::UnicodeNormalization;

use super::Problem;

/// What spreadsheets, R and pandas write for a missing value.
const MISSING: [&str; 7] = ["NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null"];

/// The labels seen so far, numbered in the order in which they came.
#[derive(Default)]
pub(super) struct Labels {
    classes: HashMap<String, i32>,
}

impl Labels {
    /// The provisional class of a cell. A label that is new is added only if `may_add`.
    pub(super) fn class(&mut self, cell: &str, may_add: bool) -> Result<i32, Problem> {
        let label = &*canonical(cell);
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
        check(&labels, &counts, notes).map(|()| labels)
    }
}

/// One form for each label: `1.0` and `1,0` are `1`, and accents are composed. Codes such as `01` and
/// `1.10` stay as they are.
fn canonical(cell: &str) -> Cow<'_, str> {
    match cell.split_once(['.', ',']) {
        Some((whole, zeros))
            if whole.parse::<i64>().is_ok()
                && !zeros.is_empty()
                && zeros.bytes().all(|it| it == b'0') =>
        {
            whole.into()
        }
        _ if cell.is_ascii() => cell.into(),
        _ => cell.nfc().collect::<String>().into(),
    }
}

/// Whether a cell marks a spreadsheet's row of sums.
pub(super) fn is_total(cell: &str) -> bool {
    ["total", "totals", "sum", "grand total"]
        .iter()
        .any(|word| cell.trim_end_matches(':').eq_ignore_ascii_case(word))
}

fn check(labels: &[String], counts: &[usize], notes: &mut Vec<String>) -> Result<(), Problem> {
    let rows: usize = counts.iter().sum();
    if let [only] = labels {
        return Err(format!(
            "every row has the label `{only}`; is `data.target` the right column?"
        ));
    }
    let numbers: Option<Vec<f64>> =
        labels.iter().map(|label| label.replace(',', ".").parse().ok()).collect();
    let look_measured =
        numbers.is_some_and(|it| it.len() > 20 || it.iter().any(|number| number.fract() != 0.0));
    if look_measured && 2 * labels.len() > rows {
        return Err(format!(
            "the target has {} different values in {rows} rows; to predict numbers, set `data.task = \"regression\"`",
            labels.len()
        ));
    }
    let mut by_folded_case = HashMap::new();
    for (label, &count) in labels.iter().zip(counts) {
        let folded: String =
            label.trim_end_matches('.').nfkc().flat_map(char::to_lowercase).collect();
        if count == 1 && is_total(label) {
            return Err(format!("one row has the label `{label}`; remove the row of totals"));
        }
        if let Some(other) = by_folded_case.insert(folded, label) {
            notes.push(format!(
                "the labels `{other}` and `{label}` look alike, and are two classes"
            ));
        }
    }
    Ok(())
}
