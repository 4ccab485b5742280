//! Turns the cells of input columns into numbers: measurements, booleans and categories.

use std::collections::BTreeMap;

use super::labels::MISSING;
use super::sheet::Sheet;
use super::{Decimal, Problem};
use crate::rules::spellings::{Naming, Spellings};

const MOST_CATEGORIES: usize = 1000;
/// A column with more values than this is not taken for categories if they hardly repeat.
const FEW_CATEGORIES: usize = 20;

/// A column that the model sees.
pub(super) struct Input {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// Of its categories.
    spellings: Option<Box<Spellings>>,
    /// The cells so far that held no value.
    pub(super) missing: usize,
    /// The cells so far with a category that the training file does not have.
    pub(super) unknown: usize,
}

#[derive(PartialEq)]
pub(super) enum Kind {
    Number,
    Boolean,
    /// One feature for each of these, in their sorted order, with the rows that have it.
    Categories(BTreeMap<String, usize>),
}

impl Input {
    /// Finds what each of `columns` holds. Those in `categorical` are categories, whatever they hold.
    pub(super) fn survey(
        sheet: &Sheet,
        columns: &[usize],
        categorical: &[usize],
        naming: Naming,
    ) -> Result<Vec<Self>, Problem> {
        let start =
            |column| Survey { is_listed: categorical.contains(column), ..Survey::default() };
        let mut surveys = Vec::from_iter(columns.iter().map(start));
        sheet.for_each_row(|row| {
            surveys
                .iter_mut()
                .zip(columns)
                .for_each(|(survey, &column)| survey.add(row.cell(column), naming));
            Ok(!surveys.iter().all(|survey| survey.has_number))
        })?;
        let input = |(survey, &column): (Survey, &usize)| {
            let name = sheet.header[column].clone();
            let kind =
                survey.kind().map_err(|it| format!("column {} (`{name}`) {it}", column + 1))?;
            let spellings =
                matches!(kind, Kind::Categories(_)).then(|| Box::new(Spellings::new(naming)));
            Ok(Self { name, kind, spellings, missing: 0, unknown: 0 })
        };
        surveys.into_iter().zip(columns).map(input).collect()
    }

    /// The names of the values that it gives for each row.
    pub(super) fn features(&self) -> Vec<String> {
        match &self.kind {
            Kind::Number | Kind::Boolean => vec![self.name.clone()],
            Kind::Categories(all) => all.keys().map(|it| format!("{}={it}", self.name)).collect(),
        }
    }

    /// Adds the values of a cell to `row`. A missing number or boolean is NaN.
    pub(super) fn read(
        &mut self,
        cell: &str,
        decimal: Decimal,
        row: &mut Vec<f64>,
    ) -> Result<(), Problem> {
        let value = match &self.kind {
            Kind::Number => decimal.read(cell).map_err(|problem| {
                format!("{problem}; correct it, or list the column in `data.ignore` or `data.categorical`")
            }),
            Kind::Boolean => boolean(cell).map(f64::from).ok_or_else(|| format!("`{cell:.40}` is neither true nor false")),
            Kind::Categories(all) => {
                let spellings = self.spellings.as_mut().filter(|_| !is_missing_category(cell));
                let category = spellings.map(|spellings| spellings.name(cell)).transpose()?;
                row.extend(all.keys().map(|it| f64::from(Some(it.as_str()) == category.as_deref())));
                match category {
                    None => self.missing += 1,
                    Some(category) => self.unknown += usize::from(!all.contains_key(&*category)),
                }
                return Ok(());
            }
        };
        if value.is_err() && is_missing(cell) {
            self.missing += 1;
            row.push(f64::NAN);
        } else {
            row.push(value?);
        }
        Ok(())
    }
}

/// Whether a cell stands for a number that is not known.
pub(super) fn is_missing(cell: &str) -> bool {
    let marks = MISSING.iter().chain(&["", "?", "-", ".", "None", "<NA>", "\\N"]);
    marks.into_iter().any(|mark| cell.eq_ignore_ascii_case(mark))
}

/// `none` and `?` may be categories.
fn is_missing_category(cell: &str) -> bool {
    cell.is_empty() || MISSING.contains(&cell)
}

fn boolean(cell: &str) -> Option<bool> {
    let is_any = |words: [&str; 2]| words.iter().any(|word| cell.eq_ignore_ascii_case(word));
    if is_any(["true", "yes"]) { Some(true) } else { is_any(["false", "no"]).then_some(false) }
}

/// What has been seen of one column.
#[derive(Default)]
struct Survey {
    is_listed: bool,
    /// One number makes it a column of numbers, in which a mistyped one is then refused.
    has_number: bool,
    has_boolean: bool,
    has_text: bool,
    cells: usize,
    /// The rows with each value, for as long as there are few enough values.
    counts: BTreeMap<String, usize>,
}

impl Survey {
    fn add(&mut self, cell: &str, naming: Naming) {
        if self.has_number || is_missing_category(cell) {
            return;
        }
        let digits = cell.trim_matches(['%', '$', '€', '£', '¥', ' ', '\u{a0}']);
        self.has_number = !self.is_listed && Decimal::is_number(digits);
        self.has_boolean |= boolean(cell).is_some();
        self.has_text |= boolean(cell).is_none() && !is_missing(cell);
        self.cells += 1;
        if self.counts.len() <= MOST_CATEGORIES {
            *self.counts.entry(naming.name(cell).into_owned()).or_default() += 1;
        }
    }

    fn kind(self) -> Result<Kind, Problem> {
        let values = self.counts.len();
        let starts_with_digit = |value: &String| value.starts_with(|it: char| it.is_ascii_digit());
        // Such as names and dates, or measurements with their unit.
        let is_no_category = values > FEW_CATEGORIES
            && (2 * values > self.cells || self.counts.keys().all(starts_with_digit));
        if self.has_number || values == 0 {
            Ok(Kind::Number)
        } else if values > MOST_CATEGORIES {
            Err(format!(
                "is not a number, and has more than {MOST_CATEGORIES} different values, the most for categories; list it in `data.ignore`"
            ))
        } else if self.is_listed {
            Ok(Kind::Categories(self.counts))
        } else if !self.has_text {
            Ok(if self.has_boolean { Kind::Boolean } else { Kind::Number })
        } else if is_no_category {
            Err(format!(
                "is not a number, and its {values} different values in {} rows do not look like categories; list it in `data.ignore` or `data.categorical`",
                self.cells
            ))
        } else {
            Ok(Kind::Categories(self.counts))
        }
    }
}

/// Notes on what was done with the cells that were no numbers.
pub(super) fn notes(inputs: &[Input]) -> Vec<String> {
    let is_categorical = |input: &&Input| matches!(input.kind, Kind::Categories(_));
    let (categorical, numeric): (Vec<_>, Vec<_>) = inputs.iter().partition(is_categorical);
    let notes = [
        list(&categorical, |input| input.features().len(), "categories")
            .map(|columns| format!("each category is an input of 0 or 1, in {columns}")),
        list(&numeric, |input| input.missing, "missing")
            .map(|columns| format!("missing values were filled with the mean of the training rows, in {columns}")),
        list(&categorical, |input| input.missing, "missing")
            .map(|columns| format!("a missing category gives 0 for all categories, in {columns}")),
        list(&categorical, |input| input.unknown, "cells").map(|columns| {
            format!("a category that is not in the training file gives 0 for all categories, in {columns}")
        }),
    ];
    notes.into_iter().flatten().collect()
}

/// The first of the inputs whose `count` is not 0, each with that count.
fn list(inputs: &[&Input], count: fn(&Input) -> usize, unit: &str) -> Option<String> {
    const MOST_LISTED: usize = 10;
    let counted = inputs.iter().filter(|input| count(input) > 0);
    let mut entries =
        Vec::from_iter(counted.map(|input| format!("`{}` ({} {unit})", input.name, count(input))));
    if entries.len() > MOST_LISTED {
        let more = entries.split_off(MOST_LISTED).len();
        entries.push(format!("and {more} more"));
    }
    (!entries.is_empty()).then(|| entries.join(", "))
}
