//! Reads one table of settings, and notes along the way which keys exist and what they resolved to.
//!
//! A bad value does not stop the reading: its default stands in and the error is kept, so that a
//! misspelt key can be reported before the missing value that it causes.

use std::cell::RefCell;
use std::collections::BTreeMap;

use toml::{Table, Value};

use super::{Field, SearchRange, Setting};
use crate::Error;

/// What was wrong with the settings, and what else their readers have noted.
#[derive(Debug, Default)]
pub struct Findings {
    /// Keys that nothing read.
    pub unknown: Vec<UnknownKey>,
    /// Values that cannot be used.
    pub invalid: Vec<Error>,
    /// Keys that exist and have no value.
    pub absent: Vec<String>,
    /// What `tune` may search, by dotted key.
    pub ranges: BTreeMap<String, SearchRange>,
    /// The keys that take each other's place.
    pub displacements: Vec<Displacement>,
}

/// Two dotted keys, of which the second is dropped from a file if the command line sets the first.
#[derive(Debug)]
pub struct Displacement {
    /// The one that is set.
    pub key: String,
    /// The one that gives way.
    pub displaced: String,
}

/// A key that nothing read.
#[derive(Debug)]
pub struct UnknownKey {
    /// In dotted form.
    pub key: String,
    /// It lists the keys that exist, and suggests the nearest.
    pub error: Error,
}

/// The result of reading a whole configuration.
pub struct Reading<T> {
    /// What the settings describe.
    pub value: T,
    /// Every setting, with the defaults filled in.
    pub resolved: Table,
    /// What was wrong with them.
    pub findings: Findings,
}

/// One table of a configuration, such as `[strategy]`, from which settings are taken by key.
///
/// Each key that is asked for becomes a known one, and its value goes into the run's `config.toml`.
/// A key that nobody asks for is an error.
pub struct Section<'a> {
    /// Empty at the top, and otherwise ending in a dot.
    prefix: String,
    given: Table,
    resolved: Table,
    known: Vec<&'static str>,
    /// Those of the known keys that were given.
    taken: Vec<&'static str>,
    findings: &'a RefCell<Findings>,
    /// Whether it is read for a description, which needs the keys that `config.toml` leaves out too.
    pub(super) is_describing: bool,
}

impl<'a> Section<'a> {
    /// Lets `read` take what it knows from `given`.
    pub fn read<T>(given: Table, read: impl FnOnce(&mut Section) -> T) -> Reading<T> {
        let findings = RefCell::default();
        let mut top = Section::new(String::new(), given, &findings);
        let value = read(&mut top);
        let resolved = top.finish();
        Reading { value, resolved, findings: findings.into_inner() }
    }

    fn new(prefix: String, given: Table, findings: &'a RefCell<Findings>) -> Self {
        Self {
            prefix,
            given,
            resolved: Table::new(),
            known: Vec::new(),
            taken: Vec::new(),
            findings,
            is_describing: false,
        }
    }

    /// Lets `read` take the keys of the table under `key`.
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
        section.is_describing = self.is_describing;
        let value = read(&mut section);
        let resolved = section.finish();
        if !resolved.is_empty() {
            self.resolved.insert(key.into(), resolved.into());
        }
        value
    }

    /// The value that was given for a dotted key, before it is read.
    pub fn peek(&self, key: &str) -> Option<&Value> {
        super::table::lookup(&self.given, key)
    }

    /// Whether a key of this table was given, be it read already or not.
    pub fn was_given(&self, key: &str) -> bool {
        self.peek(key).is_some() || self.taken.contains(&key)
    }

    /// A setting that has no default.
    pub fn optional<T: Setting>(&mut self, key: &'static str) -> Option<T> {
        let given = self.take(key)?;
        let Some(value) = T::from_toml(&given) else {
            self.refuse(key, format!("must be {}, not {given}", T::expected()));
            return None;
        };
        self.resolved.insert(key.into(), value.to_toml());
        Some(value)
    }

    /// A setting, or its default.
    pub fn get<T: Setting>(&mut self, key: &'static str, default: T) -> T {
        let value = self.optional(key).unwrap_or(default);
        self.resolved.insert(key.into(), value.to_toml());
        value
    }

    /// Any [`Field`], or its default.
    pub fn field<T: Field>(&mut self, key: &'static str, default: T) -> T {
        default.read(self, key)
    }

    /// Calls a reader. Going through this gives a closure in `settings!` its types.
    pub fn read_with<T>(
        &mut self,
        key: &'static str,
        default: T,
        read: impl FnOnce(T, &mut Section, &'static str) -> T,
    ) -> T {
        read(default, self, key)
    }

    /// A setting that must be given.
    pub fn required<T: Setting + Default>(&mut self, key: &'static str) -> T {
        if !self.given.contains_key(key) {
            self.refuse(key, format!("is needed{}: {}", self.for_kind(), T::expected()));
        }
        self.optional(key).unwrap_or_default()
    }

    /// One of several named things, with its name. `options` must not be empty.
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

    /// One of several named things, by default the one with this name. `options` must not be empty.
    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        default: &str,
        options: &[(&'static str, T)],
    ) -> T {
        self.named_choice(key, default, options).1
    }

    /// As [`choice`](Self::choice), with one of the things themselves as the default.
    pub fn choice_or<T: Copy + PartialEq>(
        &mut self,
        key: &'static str,
        default: T,
        options: &[(&'static str, T)],
    ) -> T {
        let named = options.iter().find(|(_, option)| *option == default).unwrap_or(&options[0]);
        self.choice(key, named.0, options)
    }

    /// Lets `manynode tune` search a key of this table, or a dotted one below it, over `range`. That
    /// replaces any range that the key had.
    pub fn tune(&self, key: &str, range: SearchRange) {
        self.findings.borrow_mut().ranges.insert(self.dotted(key), range);
    }

    /// If the command line sets `key`, drops what the file says of `others`. All are keys of this table, or
    /// dotted ones below it.
    pub fn displaces(&self, key: &str, others: &[&str]) {
        let of =
            |other: &&str| Displacement { key: self.dotted(key), displaced: self.dotted(other) };
        self.findings.borrow_mut().displacements.extend(others.iter().map(of));
    }

    /// Refuses a key. `problem` continues a sentence that starts with it.
    pub fn refuse(&self, key: &str, problem: impl std::fmt::Display) {
        self.findings.borrow_mut().invalid.push(Error::setting(self.dotted(key), problem));
    }

    /// A key of this table as errors and `--set` write it.
    pub fn dotted(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// The number that a key has been read as.
    pub fn resolved_number(&self, key: &str) -> Option<f64> {
        self.resolved.get(key)?.as_float()
    }

    fn take(&mut self, key: &'static str) -> Option<Value> {
        if !self.known.contains(&key) {
            self.known.push(key);
        }
        self.given.remove(key).inspect(|_| self.taken.push(key))
    }

    fn for_kind(&self) -> String {
        self.resolved
            .get("kind")
            .map(|kind| format!(" for `{}kind = {kind}`", self.prefix))
            .unwrap_or_default()
    }

    /// Keeps the error of a check, which is reported once all keys have been read.
    pub fn keep_error(&self, result: crate::Result<()>) {
        self.findings.borrow_mut().invalid.extend(result.err());
    }

    fn finish(self) -> Table {
        let absent = self.known.iter().filter(|key| !self.resolved.contains_key(**key));
        self.findings.borrow_mut().absent.extend(absent.map(|key| format!("{}{key}", self.prefix)));
        for name in self.given.keys() {
            let key = format!("{}{name}", self.prefix);
            let nearest = suggestion(name, &self.known, &self.prefix);
            let problem = format!(
                "is not a setting{}{nearest} (the keys here are {})",
                self.for_kind(),
                self.known.join(", ")
            );
            let error = Error::setting(&key, problem);
            self.findings.borrow_mut().unknown.push(UnknownKey { key, error });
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
