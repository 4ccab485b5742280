//! Small tables of figures, whose columns are known by name.

use std::collections::BTreeMap;
use std::path::Path;

use manynode_base::{Error, Result};

use super::sheet::Sheet;
use super::{Decimal, Problem, encoding};

/// The most bytes in such a file.
const LARGEST_FILE: u64 = 1 << 20;

/// The cells of one row that are not empty.
#[derive(Debug, Default)]
pub struct Record {
    /// Its line in the file.
    pub line: usize,
    /// By the name of their column.
    pub numbers: BTreeMap<&'static str, f64>,
    /// Likewise.
    pub words: BTreeMap<&'static str, String>,
}

/// A column that a table may have.
pub struct KnownColumn {
    /// What it is called.
    pub name: &'static str,
    /// Whether it holds words, and not numbers.
    pub has_words: bool,
    /// Words by which another title shows that it means this column, perhaps in other units.
    pub hints: &'static [&'static str],
}

/// Reads those of the `known` columns that the file has, in any of the forms that a table of data may
/// have. It stops after one record more than `most`.
pub fn read_records(path: &Path, known: &[KnownColumn], most: usize) -> Result<Vec<Record>> {
    let refuse = |problem: Problem| Error::input(path, problem);
    let size = path.metadata().map_err(|error| Error::input(path, error))?.len();
    if size > LARGEST_FILE {
        return Err(refuse("is larger than 1 MiB, the most for a table of measurements".into()));
    }
    let bytes = std::fs::read(path).map_err(|error| Error::input(path, error))?;
    let text = encoding::decode(&bytes, path, None, &mut Vec::new())?;
    let sheet = Sheet::find(&text, &[], Some(true)).map_err(refuse)?;
    records(&sheet, known, most).map_err(refuse)
}

fn records(
    sheet: &Sheet,
    known: &[KnownColumn],
    most: usize,
) -> std::result::Result<Vec<Record>, Problem> {
    let mut numbers = BTreeMap::new();
    let mut words = BTreeMap::new();
    for wanted in known {
        let found = wanted.find(sheet, known)?.map(|column| (wanted.name, column));
        if wanted.has_words { &mut words } else { &mut numbers }.extend(found);
    }
    let decimal = Decimal::detect(sheet, &Vec::from_iter(numbers.values().copied()))?;
    let mut records = Vec::new();
    sheet.for_each_row(|row| {
        let mut record = Record { line: row.line(), ..Record::default() };
        let is_filled = |(_, column): &(_, &usize)| !row.cell(**column).is_empty();
        for (&name, &column) in numbers.iter().filter(is_filled) {
            let number = decimal.read(row.cell(column)).map_err(|it| row.problem(column, it))?;
            record.numbers.insert(name, number);
        }
        for (&name, &column) in words.iter().filter(is_filled) {
            record.words.insert(name, row.cell(column).into());
        }
        records.push(record);
        Ok(records.len() <= most)
    })?;
    Ok(records)
}

impl KnownColumn {
    /// Refuses a table that lacks it and has a column like it, which would else be passed over.
    fn find(&self, sheet: &Sheet, known: &[Self]) -> std::result::Result<Option<usize>, Problem> {
        let titles = &sheet.header;
        let mut named = (0..titles.len()).filter(|&column| self.is_named(&titles[column]));
        match (named.next(), named.next()) {
            (Some(column), None) => return Ok(Some(column)),
            (Some(column), Some(_)) => {
                return Err(format!("has the column `{}` twice", titles[column]));
            }
            (None, _) => {}
        }
        let mut unread = titles.iter().filter(|title| !known.iter().any(|it| it.is_named(title)));
        match unread.find(|title| self.is_like(title)) {
            Some(title) => Err(format!(
                "has a column `{title}` and none named `{}`; give it that name and unit, or remove it",
                self.name
            )),
            None => Ok(None),
        }
    }

    fn is_named(&self, title: &str) -> bool {
        letters(title) == letters(self.name)
    }

    fn is_like(&self, title: &str) -> bool {
        let lower = title.to_lowercase();
        let mut words = lower.split(|letter: char| !letter.is_alphabetic());
        words.any(|word| self.hints.contains(&word))
            || is_misspelling(&letters(title), &letters(self.name))
    }
}

/// Many words are near a short name, as `step` and `speed` are near `seed`.
fn is_misspelling(title: &str, name: &str) -> bool {
    let edits = strsim::damerau_levenshtein(title, name);
    if name.len() > 4 {
        return edits <= 2;
    }
    edits <= 1 && (title.len() <= name.len() || title.starts_with(name))
}

/// `Latency (ms)` has the same as `latency_ms`.
fn letters(title: &str) -> String {
    title.to_lowercase().chars().filter(|letter| letter.is_alphanumeric()).collect()
}
