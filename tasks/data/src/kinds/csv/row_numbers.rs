//! Finds the columns that only number the rows. In a sorted file, such a column gives the label away.

use std::collections::HashSet;

use super::inputs::is_missing;
use super::sheet::Sheet;
use super::{Decimal, Problem};

/// Fewer rows may count up by chance, unless the column's name says that they are numbered.
const FEWEST_ROWS: usize = 10;
const FEWEST_NAMED_ROWS: usize = 3;
/// Rows that were entered twice do not make a column a measurement.
const ROWS_FOR_A_REPEAT: usize = 20;
/// So many may come before there are rows enough for them.
const EARLY_REPEATS: usize = 5;

/// Without their signs.
const NAMES: [&str; 12] = [
    "id",
    "idx",
    "index",
    "level0",
    "no",
    "nr",
    "row",
    "rowid",
    "rownames",
    "rownumber",
    "sno",
    "srno",
];
/// How the names start that pandas gives an index.
const OF_PANDAS: [&str; 2] = ["unnamed", "indexlevel"];
/// Words that end as `userid` does.
const NO_IDS: [&str; 12] = [
    "acid", "aid", "bid", "fluid", "grid", "humid", "lipid", "liquid", "paid", "solid", "unpaid",
    "valid",
];

/// A column whose cells so far have been whole numbers that nearly all differ.
struct Candidate {
    column: usize,
    numbers: HashSet<i64>,
    repeats: usize,
    last: i64,
    is_rising: bool,
}

/// Those of `columns` that hold consecutive whole numbers in any order, rising ones with a few gaps,
/// or nearly all different ones under a name such as `id`.
pub(super) fn find(sheet: &Sheet, columns: &[usize]) -> Result<Vec<usize>, Problem> {
    let mut candidates = Vec::from_iter(columns.iter().copied().map(Candidate::new));
    let mut rows = 0;
    sheet.for_each_row(|row| {
        rows += 1;
        candidates.retain_mut(|candidate| candidate.add(row.cell(candidate.column)));
        Ok(!candidates.is_empty())
    })?;
    candidates.retain(|candidate| candidate.numbers_rows(&sheet.header[candidate.column], rows));
    Ok(candidates.into_iter().map(|candidate| candidate.column).collect())
}

impl Candidate {
    fn new(column: usize) -> Self {
        Self { column, numbers: HashSet::new(), repeats: 0, last: i64::MIN, is_rising: true }
    }

    /// Whether the column may still number the rows.
    fn add(&mut self, cell: &str) -> bool {
        let Some(number) = Decimal::whole_number(cell) else { return is_missing(cell) };
        self.is_rising &= number >= self.last;
        self.last = number;
        self.repeats += usize::from(!self.numbers.insert(number));
        self.repeats <= EARLY_REPEATS + self.numbers.len() / ROWS_FOR_A_REPEAT
    }

    fn numbers_rows(&self, name: &str, rows: usize) -> bool {
        let count = self.numbers.len();
        let least = self.numbers.iter().min().copied().unwrap_or(0);
        let most = self.numbers.iter().max().copied().unwrap_or(0);
        let span = most.abs_diff(least);
        let is_consecutive = self.repeats == 0 && span < rows as u64;
        let has_few_gaps = self.is_rising && span <= (count + count / 10) as u64;
        let lower_case = name.to_lowercase();
        let bare = lower_case.replace(|letter: char| !letter.is_alphanumeric(), "");
        let is_named_so = NAMES.contains(&bare.as_str())
            || OF_PANDAS.iter().any(|start| bare.starts_with(start))
            || name.trim() == "#"
            || ["_id", " id", "-id", "Id", "_ID", " ID"]
                .iter()
                .any(|ending| name.ends_with(ending));
        // `userid` is a number, and `lipid` a measurement.
        let last_word = lower_case.trim().rsplit(['_', '-', ' ']).next().unwrap_or_default();
        let may_be_named_so =
            last_word.ends_with("id") && !NO_IDS.contains(&last_word) && self.is_rising;
        let fewest = if is_named_so { FEWEST_NAMED_ROWS } else { FEWEST_ROWS };
        let is_varied =
            count >= fewest && 2 * count > rows && self.repeats <= count / ROWS_FOR_A_REPEAT;
        is_varied && (is_named_so || may_be_named_so || is_consecutive || has_few_gaps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers_rows(name: &str, number: fn(i64) -> i64) -> bool {
        let mut candidate = Candidate::new(0);
        (0..300).all(|row| candidate.add(&number(row).to_string()))
            && candidate.numbers_rows(name, 300)
    }

    #[test]
    fn lost_and_doubled_rows_do_not_hide_a_row_number() {
        assert!(numbers_rows("x", |row| row + row / 50));
        assert!(numbers_rows("__index_level_0__", |row| 7 * row % 1000));
        assert!(numbers_rows("Unnamed: 0.1", |row| 3 * row));
        assert!(numbers_rows("id", |row| if row == 200 { 199 } else { row }));
        assert!(numbers_rows("userid", |row| 7 * row));
    }

    #[test]
    fn a_sorted_measurement_is_no_row_number() {
        for name in ["price", "amount_paid", "lipid", "level", "NO2"] {
            assert!(!numbers_rows(name, |row| 7 * row + row % 3), "{name}");
        }
        assert!(!numbers_rows("age", |row| row / 4) && !numbers_rows("shop_id", |row| row % 200));
    }
}
