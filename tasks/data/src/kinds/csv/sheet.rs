//! Finds the delimiter and the header, and walks the rows below.

use std::collections::BTreeMap;

use csv::{Reader, ReaderBuilder, StringRecord};
use manynode_base::text::line_at;

use super::{Decimal, Problem, header};

/// In the order in which they win a tie: a comma is the likeliest to be part of a cell.
const DELIMITERS: [u8; 4] = [b'\t', b';', b'|', b','];
/// As a delimiter, it stands for any number of spaces.
const SPACE: u8 = b' ';
/// The rows from which the delimiter and the header are found.
const SAMPLE: usize = 200;
/// Of wide rows, fewer are taken: no more are started after this many bytes.
const SAMPLE_BYTES: u64 = 4 << 20;
const SMALLEST_SAMPLE: usize = 4;
/// About the bytes that are kept of each column while a table is read.
const COLUMN_BYTES: u64 = 500;

pub(super) struct Sheet<'a> {
    text: &'a str,
    pub(super) delimiter: u8,
    pub(super) header: Vec<String>,
    /// The byte at which the rows start.
    body: usize,
}

pub(super) struct Row<'a> {
    sheet: &'a Sheet<'a>,
    record: &'a StringRecord,
}

/// The form in which names are compared: letter case, spaces and underscores do not count.
pub(super) fn plain(name: &str) -> String {
    name.to_lowercase().split([' ', '\u{a0}', '\n', '_', '-']).collect()
}

/// What the columns of a table may take, before any is looked at.
pub(super) fn memory_for_columns(text: &str) -> u64 {
    let count = |line: &str, delimiters: &[u8]| {
        let unquoted = line.split('"').step_by(2).flat_map(str::bytes);
        unquoted.filter(|byte| delimiters.contains(byte)).count()
    };
    let cells = |line| match count(line, &DELIMITERS) {
        0 => count(line, &[SPACE]),
        cells => cells,
    };
    COLUMN_BYTES * text.lines().take(SAMPLE).map(cells).max().unwrap_or(0) as u64
}

fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .from_reader(text.as_bytes())
}

/// Reads the next row into `record`, and says whether there was one.
fn next_row(
    reader: &mut Reader<&[u8]>,
    delimiter: u8,
    record: &mut StringRecord,
) -> csv::Result<bool> {
    let has_row = reader.read_record(record)?;
    if delimiter == SPACE {
        let position = record.position().cloned();
        // NumPy writes a `#` before the header.
        let cells = record.iter().filter(|cell| !cell.trim().is_empty());
        *record = cells.skip_while(|&cell| cell == "#").collect();
        record.set_position(position);
    }
    Ok(has_row)
}

/// A cell without the space around it, nor the quotes that such space hid from the parser.
fn clean(cell: &str) -> &str {
    let cell =
        cell.trim_matches(|it: char| it.is_whitespace() || matches!(it, '\u{200b}' | '\u{1a}'));
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(cell, str::trim)
}

/// The number of cells, without empty ones at the end.
fn width(record: &StringRecord) -> usize {
    record.len() - record.iter().rev().take_while(|cell| clean(cell).is_empty()).count()
}

/// The first rows that have two cells or more, each with the byte at which the next one starts.
fn sample(text: &str, delimiter: u8) -> Vec<(StringRecord, usize)> {
    let mut reader = reader(text, delimiter);
    let mut record = StringRecord::new();
    let mut rows = Vec::new();
    let mut seen = 0;
    while seen < SAMPLE && next_row(&mut reader, delimiter, &mut record).unwrap_or(false) {
        seen += usize::from(width(&record) > 0);
        if record.iter().filter(|cell| !clean(cell).is_empty()).count() >= 2 {
            rows.push((record.clone(), reader.position().byte() as usize));
        }
        if rows.len() >= SMALLEST_SAMPLE && reader.position().byte() > SAMPLE_BYTES {
            break;
        }
    }
    rows
}

/// How many rows have the commonest width, and that width.
fn commonest_width(rows: &[(StringRecord, usize)]) -> (usize, usize) {
    let mut counts = BTreeMap::new();
    rows.iter().for_each(|(record, _)| *counts.entry(width(record)).or_insert(0) += 1);
    counts.into_iter().map(|(width, count)| (count, width)).max().unwrap_or_default()
}

/// The delimiter that gives the most rows of one width, with the first of those rows.
fn find_delimiter(text: &str) -> (u8, Vec<(StringRecord, usize)>) {
    let samples = DELIMITERS.iter().rev().map(|&delimiter| (delimiter, sample(text, delimiter)));
    let (delimiter, rows) =
        samples.max_by_key(|(_, rows)| commonest_width(rows).0).unwrap_or_default();
    // Spaces are often inside cells, so they count only where no other delimiter stands between cells.
    let by_spaces = sample(text, SPACE);
    let is_one_cell =
        |cell: &str| !cell.bytes().any(|it| DELIMITERS.contains(&it)) || Decimal::is_number(cell);
    let are_cells = by_spaces.iter().flat_map(|(record, _)| record).all(is_one_cell);
    if are_cells && commonest_width(&by_spaces).0 > commonest_width(&rows).0 {
        (SPACE, by_spaces)
    } else {
        (delimiter, rows)
    }
}

impl<'a> Sheet<'a> {
    /// The header is the first row that is as wide as most, or that names all of `targets`. Rows above
    /// it are titles. Unless it is known that the file `has_header`, one that looks like data is refused.
    pub(super) fn find(
        text: &'a str,
        targets: &[String],
        has_header: Option<bool>,
    ) -> Result<Self, Problem> {
        let (delimiter, rows) = find_delimiter(text);
        let usual = commonest_width(&rows).1;
        let names_targets = |record: &StringRecord| {
            let names: Vec<_> = record.iter().map(|cell| plain(clean(cell))).collect();
            !targets.is_empty() && targets.iter().all(|target| names.contains(&plain(target)))
        };
        // A header is wider than most rows if its last column is mostly empty.
        let usual_len =
            rows.iter().rfind(|(record, _)| width(record) == usual).map(|(record, _)| record.len());
        let is_full = |record: &StringRecord| {
            width(record) == usual || (width(record) > usual && Some(record.len()) == usual_len)
        };
        let by_names =
            rows.iter().find(|(record, _)| names_targets(record) && width(record) >= usual);
        let Some((record, body)) = by_names.or(rows.iter().find(|(record, _)| is_full(record)))
        else {
            return Err(if text.trim().is_empty() {
                "is empty".into()
            } else {
                "has no rows of two or more cells, separated by commas, semicolons, tabs, bars or spaces"
                    .into()
            });
        };
        if has_header == Some(false) {
            let header = (1..=width(record)).map(|column| column.to_string()).collect();
            return Ok(Self { text, delimiter, header, body: 0 });
        }
        let header: Vec<_> =
            record.iter().take(width(record)).map(|cell| clean(cell).to_owned()).collect();
        let below = rows.iter().filter(|(_, end)| end > body);
        let below = Vec::from_iter(below.map(|(record, _)| record.iter().map(clean).collect()));
        let is_number = |name: &String| header::number(name).is_some();
        let are_numbers = header[..header.len() - 1].iter().all(is_number);
        if has_header.is_none()
            && ((by_names.is_none() && are_numbers) || header::looks_like_data(&header, &below))
        {
            let line = line_at(text, body.saturating_sub(1));
            let content = if are_numbers { "numbers" } else { "data" };
            return Err(format!(
                "line {line} holds {content} where the header should be; set `data.header = false` if the \
                 file has none, or `data.header = true` if these are the names"
            ));
        }
        Ok(Self { text, delimiter, header, body: *body })
    }

    /// Calls `visit` on each row that is not empty, for as long as it returns true.
    pub(super) fn for_each_row(
        &self,
        mut visit: impl FnMut(Row) -> Result<bool, Problem>,
    ) -> Result<(), Problem> {
        let mut reader = reader(&self.text[self.body..], self.delimiter);
        let mut record = StringRecord::new();
        while next_row(&mut reader, self.delimiter, &mut record)
            .map_err(|error| error.to_string())?
        {
            let row = Row { sheet: self, record: &record };
            let cells = width(&record);
            let columns = self.header.len();
            if cells > columns || (cells > 0 && record.len() < columns) {
                return Err(format!(
                    "line {} has {cells} cells, and the header has {columns}",
                    row.line()
                ));
            }
            let holds_rows = |cell: &str| {
                cell.contains('\n')
                    && cell.bytes().filter(|&it| it == self.delimiter).count() + 1 >= columns
            };
            if let Some(column) = record.iter().position(holds_rows).filter(|&it| it < columns) {
                return Err(row.problem(
                    column,
                    "the cell runs over whole rows; is a quote left open?".into(),
                ));
            }
            if cells > 0 && !visit(row)? {
                break;
            }
        }
        Ok(())
    }
}

impl Row<'_> {
    pub(super) fn cell(&self, column: usize) -> &str {
        clean(&self.record[column])
    }

    pub(super) fn problem(&self, column: usize, problem: Problem) -> Problem {
        format!(
            "line {}, column {} (`{}`): {problem}",
            self.line(),
            column + 1,
            self.sheet.header[column]
        )
    }

    pub(super) fn line(&self) -> usize {
        let text = self.sheet.text;
        // The parser's position lies before any blank lines that it skipped.
        let start = self.sheet.body + self.record.position().map_or(0, |it| it.byte() as usize);
        line_at(text, text.len() - text[start..].trim_start_matches('\n').len())
    }
}
