//! Finds the columns that only number the rows. In a sorted file, such a column gives the label away.

use std::collections::HashSet;

use super::inputs::is_missing;
use super::sheet::{Sheet, plain};
use super::{Decimal, Problem};

/// Fewer rows may count up by chance, unless the column's name says that they are numbered.
const FEWEST_ROWS: usize = 10;
const FEWEST_NAMED_ROWS: usize = 3;

const NAMES: [&str; 12] =
    ["#", "id", "idx", "index", "no", "no.", "nr", "nr.", "row", "rowid", "rownames", "rownumber"];

/// A column whose cells so far have been whole numbers that all differ.
struct Candidate {
    column: usize,
    numbers: HashSet<i64>,
    last: i64,
    is_rising: bool,
}

/// Those of `columns` that hold consecutive whole numbers in any order, or any different ones under a
/// name such as `id`.
pub(super) fn find(sheet: &Sheet, columns: &[usize]) -> Result<Vec<usize>, Problem> {
    let start =
        |&column| Candidate { column, numbers: HashSet::new(), last: i64::MIN, is_rising: true };
    let mut candidates = Vec::from_iter(columns.iter().map(start));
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
    /// Whether the column may still number the rows.
    fn add(&mut self, cell: &str) -> bool {
        let Some(number) = Decimal::whole_number(cell) else { return is_missing(cell) };
        self.is_rising &= number > self.last;
        self.last = number;
        self.numbers.insert(number)
    }

    fn numbers_rows(&self, name: &str, rows: usize) -> bool {
        let count = self.numbers.len();
        let least = self.numbers.iter().min().copied().unwrap_or(0);
        let most = self.numbers.iter().max().copied().unwrap_or(0);
        let is_consecutive = most.abs_diff(least) < rows as u64;
        let is_named_so = NAMES.contains(&plain(name).as_str())
            || ["_id", " id", "-id", "Id", "_ID", " ID"]
                .iter()
                .any(|ending| name.ends_with(ending));
        // `userid` is a number, and `lipid` a measurement.
        let may_be_named_so = plain(name).ends_with("id") && self.is_rising;
        let fewest = if is_named_so { FEWEST_NAMED_ROWS } else { FEWEST_ROWS };
        count >= fewest && 2 * count > rows && (is_named_so || may_be_named_so || is_consecutive)
    }
}
