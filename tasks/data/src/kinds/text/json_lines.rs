//! Files with one JSON object on each line.

use std::path::Path;

use manynode_base::text::TextReader;
use manynode_base::{Error, Result};
use minijinja::Value;

use super::Holds;
use super::LARGEST_RECORD;
use super::json_field::{self, Field};
use crate::Problem;

const REWRITE_ARRAY: &str =
    "holds a JSON array, not one object; `jq -c '.[]'` puts each of its objects on a line";

/// Calls `visit` on the `field` of each record, which is `None` where that is null.
pub(super) fn for_each_record(
    reader: TextReader,
    path: &Path,
    field: &str,
    visit: &mut dyn FnMut(Option<&str>) -> Result<()>,
) -> Result<()> {
    for_each_value(reader, path, |record| text_of(record, field), |text, _| visit(text.as_deref()))
}

/// Calls `visit` on the client that `field` names in each record.
pub(super) fn for_each_client(
    reader: TextReader,
    path: &Path,
    field: &str,
    visit: &mut dyn FnMut(&str) -> Result<()>,
) -> Result<()> {
    for_each_value(reader, path, |record| client_of(record, field), |client, _| visit(&client))
}

/// Calls `visit` on each whole record, and on its line.
pub(super) fn for_each_object(
    reader: TextReader,
    path: &Path,
    visit: &mut dyn FnMut(Value, usize) -> Result<()>,
) -> Result<()> {
    for_each_value(reader, path, |record| parse(record, serde_json::from_str), visit)
}

/// The first line that is not blank, or the start of one that is too long.
pub(super) fn first_record(mut reader: TextReader) -> Result<Option<String>> {
    let mut record = String::new();
    while record.len() <= LARGEST_RECORD
        && let Some(part) = reader.next_part()?
    {
        let part = if record.is_empty() { part.trim_start() } else { &part };
        record.push_str(part.lines().next().unwrap_or_default());
        if part.contains('\n') {
            break;
        }
    }
    Ok(Some(record).filter(|record| !record.is_empty()))
}

/// What the `field` of a `record` holds. One that is not JSON is refused later.
pub(super) fn holds(record: &str, field: &str) -> Holds {
    match json_field::find(record, field) {
        Ok(Field::List) => Holds::List,
        Ok(Field::Absent(_) | Field::Null) | Err(_) => Holds::Nothing,
        Ok(_) => Holds::Other,
    }
}

/// Calls `visit` on what `take` makes of each record, and on its line.
fn for_each_value<T>(
    mut reader: TextReader,
    path: &Path,
    take: impl Fn(&str) -> std::result::Result<T, Problem>,
    mut visit: impl FnMut(T, usize) -> Result<()>,
) -> Result<()> {
    let refuse =
        |number: usize, problem: Problem| Error::input(path, format!("line {number} {problem}"));
    let mut read_line = |line: &str, number: usize| {
        if line.trim().is_empty() {
            return Ok(());
        }
        visit(take(line.trim()).map_err(|problem| refuse(number, problem))?, number)
    };
    let mut line = String::new();
    let mut number = 1;
    while let Some(part) = reader.next_part()? {
        for piece in part.split_inclusive('\n') {
            line.push_str(piece.trim_end_matches('\n'));
            if line.len() > LARGEST_RECORD {
                let limit =
                    format!("is longer than {} MiB, the most for a record", LARGEST_RECORD >> 20);
                let is_array = line.trim().starts_with('[');
                return Err(refuse(number, if is_array { REWRITE_ARRAY.into() } else { limit }));
            }
            if piece.ends_with('\n') {
                read_line(&line, number)?;
                line.clear();
                number += 1;
            }
        }
    }
    read_line(&line, number)
}

/// Whether a file that starts with `start` seems to be JSON lines, and if `field` is given, to have that.
pub(super) fn starts_with_record(start: &str, field: Option<&str>) -> bool {
    let start = start.trim();
    let first_line = start.lines().next().unwrap_or_default();
    match json_field::find(first_line, field.unwrap_or_default()) {
        Ok(found) => {
            first_line.starts_with('{') && (field.is_none() || !matches!(found, Field::Absent(_)))
        }
        // A long record does not end within `start`.
        Err(error) => error.is_eof() && first_line == start && start.starts_with("{\""),
    }
}

fn text_of(record: &str, field: &str) -> std::result::Result<Option<String>, Problem> {
    match required(record, field, "data.field")? {
        Field::Text(text) => Ok(Some(text)),
        Field::Null => Ok(None),
        _ => Err(format!("has no text in `{field}`; `data.field` must name a string")),
    }
}

fn client_of(record: &str, field: &str) -> std::result::Result<String, Problem> {
    match required(record, field, "data.client")? {
        Field::Text(name) | Field::Number(name) if !name.is_empty() => Ok(name),
        _ => Err(format!(
            "has no client in `{field}`; `data.client` must name a string or a number of 64 bits"
        )),
    }
}

/// The value of the `field` that the setting `key` names.
fn required(record: &str, field: &str, key: &str) -> std::result::Result<Field, Problem> {
    match parse(record, |record| json_field::find(record, field))? {
        Field::Absent(names) => {
            Err(format!("has no field `{field}`; {}", choose_among(key, names.iter())))
        }
        found => Ok(found),
    }
}

/// What `parser` makes of a record, which must be one object.
fn parse<'a, T>(
    record: &'a str,
    parser: impl FnOnce(&'a str) -> serde_json::Result<T>,
) -> std::result::Result<T, Problem> {
    match record.chars().next().unwrap_or_default() {
        '{' => parser(record).map_err(|error| {
            let cause = error.to_string().replace("at line 1 column", "at column");
            format!("is not a whole JSON object ({cause}); each record must be on one line")
        }),
        '[' => Err(REWRITE_ARRAY.into()),
        first => Err(format!("is not a JSON object: it starts with {first:?}")),
    }
}

/// The end of a sentence that offers the first of `fields` for the setting `key`.
pub(super) fn choose_among(
    key: &str,
    fields: impl Iterator<Item = impl std::fmt::Display>,
) -> String {
    let fields = Vec::from_iter(fields.take(20).map(|field| format!("`{field:.40}`")));
    format!("set `{key}` to one that it has: {}", fields.join(", "))
}
