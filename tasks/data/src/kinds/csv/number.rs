//! Numbers with a decimal point or comma, and perhaps marks between the thousands.

use super::Problem;
use super::sheet::Sheet;

/// The mark between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decimal {
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

impl Decimal {
    /// The mark of the first number in `columns` that can be read in only one way.
    pub(super) fn detect(sheet: &Sheet, columns: &[usize]) -> Result<Self, Problem> {
        let mut found = None;
        let mut doubt = None;
        sheet.for_each_row(|row| {
            for &column in columns {
                let cell = row.cell(column);
                if !cell.contains(['.', ',']) {
                    continue;
                }
                match (Self::Point.parse(cell), Self::Comma.parse(cell)) {
                    (Some(_), None) => found = Some(Self::Point),
                    (None, Some(_)) => found = Some(Self::Comma),
                    // Only in the lands of the semicolon does a point stand between thousands.
                    (Some(point), Some(comma)) if doubt.is_none() && (cell.contains(',') || sheet.delimiter == b';') => {
                        let problem = format!("`{cell}` may be {point} or {comma}; set `data.decimal` to \".\" or \",\"");
                        doubt = Some(row.problem(column, problem));
                    }
                    _ => {}
                }
            }
            Ok(found.is_none())
        })?;
        match (found, doubt) {
            (None, Some(doubt)) => Err(doubt),
            (found, _) => Ok(found.unwrap_or(Self::Point)),
        }
    }

    /// The number in a cell, or why there is none.
    pub(super) fn read(self, cell: &str) -> Result<f64, Problem> {
        let (mark, other) =
            if self == Self::Point { ("point", Self::Comma) } else { ("comma", Self::Point) };
        let shown = || cell.chars().take(40).collect::<String>();
        match self.parse(cell) {
            Some(number) if (number as f32).is_finite() => Ok(number),
            Some(_) => Err(format!("`{}` is too large for a 32-bit float", shown())),
            None if other.parse(cell).is_some() => {
                Err(format!("`{cell}` does not have a decimal {mark}, as other numbers do"))
            }
            None => Err(format!("`{}` is not a number", shown())),
        }
    }

    /// Whether a cell is a number under either mark.
    pub(super) fn is_number(cell: &str) -> bool {
        Self::Point.parse(cell).or_else(|| Self::Comma.parse(cell)).is_some()
    }

    /// The whole number in a cell, under either mark.
    pub(super) fn whole_number(cell: &str) -> Option<i64> {
        cell.parse().ok().or_else(|| {
            let number = Self::Point.parse(cell).or_else(|| Self::Comma.parse(cell))?;
            (number.fract() == 0.0).then_some(number as i64)
        })
    }

    fn parse(self, cell: &str) -> Option<f64> {
        let finite = |text: &str| text.parse().ok().filter(|number: &f64| number.is_finite());
        let (mark, thousands) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        if let Some(number) = finite(cell).filter(|_| self == Self::Point || !cell.contains('.')) {
            return Some(number);
        }
        let (sign, digits) = match cell.strip_prefix(['-', '\u{2212}']) {
            Some(digits) => ("-", digits),
            None => ("", cell.strip_prefix('+').unwrap_or(cell)),
        };
        let (whole, fraction) = digits.split_once(mark).unwrap_or((digits, ""));
        let groups: Vec<_> =
            whole.split([thousands, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}']).collect();
        let are_digits = |group: &str, lengths: std::ops::RangeInclusive<usize>| {
            lengths.contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
        };
        let is_grouped_well = match groups[..] {
            [only] => !only.starts_with(['+', '-']),
            [first, ref rest @ ..] => {
                are_digits(first, 1..=3)
                    && !first.starts_with('0')
                    && rest.iter().all(|it| are_digits(it, 3..=3))
            }
            [] => false,
        };
        let point = if digits.contains(mark) { "." } else { "" };
        finite(&format!("{sign}{}{point}{fraction}", groups.concat())).filter(|_| is_grouped_well)
    }
}
