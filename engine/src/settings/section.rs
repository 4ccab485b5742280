//! Reads one table of settings, and notes along the way which keys exist and what they resolved to.
//!
//! A bad value does not stop the reading: its default stands in and the error is kept, so that a
//! misspelt key can be reported before the missing value that it causes.

use std::cell::RefCell;

use toml::{Table, Value};

use super::values::Setting;
use crate::Error;

/// Reads the keys of one `kind`.
pub type Read<T> = fn(&mut Section) -> T;

/// What was wrong with the settings.
#[derive(Debug, Default)]
pub struct Findings {
    /// Keys that nothing read, in dotted form.
    pub unknown: Vec<(String, Error)>,
    pub invalid: Vec<Error>,
    /// Keys that exist and have no value.
    pub absent: Vec<String>,
}

pub struct Section<'a> {
    /// Empty at the top, and otherwise ending in a dot.
    prefix: String,
    given: Table,
    resolved: Table,
    known: Vec<&'static str>,
    findings: &'a RefCell<Findings>,
}

impl<'a> Section<'a> {
    /// Lets `read` take what it knows from `given`; returns its result and the resolved settings.
    pub fn read<T>(given: Table, read: impl FnOnce(&mut Section) -> T) -> (T, Table, Findings) {
        let findings = RefCell::default();
        let mut top = Section::new(String::new(), given, &findings);
        let (value, resolved) = (read(&mut top), top.finish());
        (value, resolved, findings.into_inner())
    }

    fn new(prefix: String, given: Table, findings: &'a RefCell<Findings>) -> Self {
        Self { prefix, given, resolved: Table::new(), known: Vec::new(), findings }
    }

    pub fn section<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Section) -> T) -> T {
        let given = match self.take(key) {
            Some(Value::Table(table)) => table,
            Some(other) => {
                self.refuse(
                    key,
                    format!(
                        "must be a table of settings, as in `{}{key}.KEY = VALUE`, not {other}",
                        self.prefix
                    ),
                );
                Table::new()
            }
            None => Table::new(),
        };
        let mut section = Section::new(format!("{}{key}.", self.prefix), given, self.findings);
        let (value, resolved) = (read(&mut section), section.finish());
        if !resolved.is_empty() {
            self.resolved.insert(key.into(), resolved.into());
        }
        value
    }

    /// The value that was given for a dotted key, before it is read.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        super::table::lookup(&self.given, key)
    }

    pub fn optional<T: Setting>(&mut self, key: &'static str) -> Option<T> {
        let given = self.take(key)?;
        let Some(value) = T::from_toml(&given) else {
            self.refuse(key, format!("must be {}, not {given}", T::expected()));
            return None;
        };
        self.resolved.insert(key.into(), value.to_toml());
        Some(value)
    }

    pub fn get<T: Setting>(&mut self, key: &'static str, default: T) -> T {
        let value = self.optional(key).unwrap_or(default);
        self.resolved.insert(key.into(), value.to_toml());
        value
    }

    pub fn required<T: Setting + Default>(&mut self, key: &'static str) -> T {
        if !self.given.contains_key(key) {
            self.refuse(key, format!("is needed{}: {}", self.for_kind(), T::expected()));
        }
        self.optional(key).unwrap_or_default()
    }

    /// One of several named things, with its name.
    pub fn named_choice<T: Copy>(
        &mut self,
        key: &'static str,
        default: &str,
        options: &[(&'static str, T)],
    ) -> (&'static str, T) {
        let find = |name: &str| {
            options.iter().find(|(option, _)| option.eq_ignore_ascii_case(name.trim()))
        };
        let name: String = self.get(key, default.to_owned());
        if find(&name).is_none() {
            let names: Vec<_> = options.iter().map(|(option, _)| *option).collect();
            self.refuse(
                key,
                format!(
                    "must be one of {}, not `{name}`{}",
                    names.join(", "),
                    suggestion(&name, &names, "")
                ),
            );
            // Which other keys exist depends on this one, so none can be called unknown.
            self.given.clear();
        }
        let chosen = *find(&name).or(find(default)).unwrap_or(&options[0]);
        self.resolved.insert(key.into(), chosen.0.into());
        chosen
    }

    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        default: &str,
        options: &[(&'static str, T)],
    ) -> T {
        self.named_choice(key, default, options).1
    }

    /// `problem` continues a sentence that starts with the key.
    pub fn refuse(&self, key: &str, problem: impl std::fmt::Display) {
        self.findings
            .borrow_mut()
            .invalid
            .push(Error::setting(format!("{}{key}", self.prefix), problem));
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        if !self.known.contains(&key) {
            self.known.push(key);
        }
        self.given.remove(key)
    }

    fn for_kind(&self) -> String {
        self.resolved
            .get("kind")
            .map(|kind| format!(" for `{}kind = {kind}`", self.prefix))
            .unwrap_or_default()
    }

    /// Keeps the error of a check that is made here.
    pub fn check_own(&self, result: crate::Result<()>) {
        self.findings.borrow_mut().invalid.extend(result.err());
    }

    fn finish(self) -> Table {
        let absent = self.known.iter().filter(|key| !self.resolved.contains_key(**key));
        self.findings.borrow_mut().absent.extend(absent.map(|key| format!("{}{key}", self.prefix)));
        for name in self.given.keys() {
            let (key, nearest) =
                (format!("{}{name}", self.prefix), suggestion(name, &self.known, &self.prefix));
            let problem = format!(
                "is not a setting{}{nearest} (the keys here are {})",
                self.for_kind(),
                self.known.join(", ")
            );
            self.findings.borrow_mut().unknown.push((key.clone(), Error::setting(key, problem)));
        }
        self.resolved
    }
}

/// The end of a sentence that offers the nearest of `known`, if any is near.
fn suggestion(name: &str, known: &[&str], prefix: &str) -> String {
    let name = name.to_lowercase();
    let initials: String = name.split(['_', '-']).filter_map(|word| word.chars().next()).collect();
    let likeness =
        |known: &str| if known == initials { 1.0 } else { strsim::jaro_winkler(&name, known) };
    let nearest = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let near = nearest.filter(|nearest| likeness(nearest) >= 0.6);
    near.map(|nearest| format!("; did you mean `{prefix}{nearest}`?")).unwrap_or_default()
}
