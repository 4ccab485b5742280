//! The filter `tojson`, as Python's `json.dumps`. Jinja's own escapes for HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

const DEEPEST_INDENT: usize = 64;

pub(super) fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(String::from);
    let [between_items, after_key] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(given) => given.try_into().map_err(|_| invalid("`tojson` needs two `separators`"))?,
        None => usual,
    };
    let mut writer = Writer {
        state,
        indent: indent.map(|spaces| " ".repeat(spaces.min(DEEPEST_INDENT))),
        between_items,
        after_key,
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        is_ascii: options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
        json: String::new(),
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

struct Writer<'a, 'template, 'environment> {
    state: &'a State<'template, 'environment>,
    /// Of one level, unless all is on one line.
    indent: Option<String>,
    between_items: String,
    after_key: String,
    sorts_keys: bool,
    is_ascii: bool,
    json: String,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                self.items(['[', ']'], value.try_iter()?, depth, |writer, item| {
                    writer.value(&item, depth + 1)
                })
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorts_keys {
                    keys.sort();
                }
                self.items(['{', '}'], keys.into_iter(), depth, |writer, key| {
                    writer.scalar(&key.to_string().into())?;
                    writer.json.push_str(&writer.after_key);
                    writer.value(&value.get_item(&key)?, depth + 1)
                })
            }
            _ => self.scalar(value),
        }
    }

    fn items(
        &mut self,
        [opening, closing]: [char; 2],
        items: impl Iterator<Item = Value>,
        depth: usize,
        mut write: impl FnMut(&mut Self, Value) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.json.push(opening);
        let mut is_empty = true;
        for item in items {
            self.state.consume_fuel(1)?;
            if !is_empty {
                self.json.push_str(&self.between_items);
            }
            is_empty = false;
            self.break_line(depth + 1);
            write(self, item)?;
        }
        if !is_empty {
            self.break_line(depth);
        }
        self.json.push(closing);
        Ok(())
    }

    fn break_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.push_str(&indent.repeat(depth));
        }
    }

    fn scalar(&mut self, value: &Value) -> Result<(), Error> {
        let json = serde_json::to_string(value).map_err(invalid)?;
        self.state.consume_fuel(json.len() as u64 / 64)?;
        for letter in json.chars() {
            if self.is_ascii && letter > '~' {
                let escape = |unit: &u16| format!("\\u{unit:04x}");
                self.json.extend(letter.encode_utf16(&mut [0; 2]).iter().map(escape));
            } else {
                self.json.push(letter);
            }
        }
        Ok(())
    }
}
