//! The settings as the user gave them: a file, and overrides on top.

use std::path::Path;

use manynode_base::settings::table::{
    DEEPEST, flatten, is_deeper_than, lookup, merge, nest, remove,
};
use manynode_base::{Error, Result};
use manynode_data::{hub, read_text_within};
use manynode_store::Folder;
use manynode_store::migrations::complete_settings;
use manynode_train::{Length, World};
use toml::{Table, Value};

use crate::{Command, data_paths};

/// The keys whose text is a path, which is made absolute from where it was written.
pub const PATH_KEYS: [&str; 5] =
    ["data.path", "data.validation", "data.tokenizer", "model.init", "eval.choices"];

/// The table of a file that gives each strategy of a comparison values of its own.
pub const GRID: &str = "grid";

/// The table with the run that this one stands in for.
pub const REAL: &str = "real";
/// The key of a plan's file, from which that table is filled.
pub(crate) const REAL_PLAN: &str = "real.plan";

/// The most bytes in a file of settings.
const LARGEST_FILE: u64 = 16 << 20;

const WINDOWS_PATHS: &str = "\nWrite a Windows path in single quotes, or with forward slashes.";

/// The settings as the user gave them.
#[derive(Clone, Debug, Default)]
pub struct Source {
    /// What the file says.
    pub file: Table,
    overrides: Table,
    /// What `model.init` says of its model, which counts where neither of those says anything.
    pub(crate) implied: Table,
    /// The keys of the file that give way to others of the command line.
    pub displaced: Vec<String>,
    /// Whether the file is a run's `config.toml`, which says all that there is to say.
    pub(crate) is_of_run: bool,
}

impl Source {
    /// Paths in the text are relative to the current folder.
    pub fn of_text(text: &str) -> Result<Self> {
        let file = parse(text, Path::new("the settings"))?;
        Self { file, ..Self::default() }.with_plan_read()
    }

    /// As if a file had these settings, whose paths need no anchor.
    pub fn of_table(file: Table) -> Self {
        Self { file, ..Self::default() }
    }

    /// Settings that have been resolved before.
    pub(crate) fn of_settings(file: Table) -> Self {
        Self { file, is_of_run: true, ..Self::default() }
    }

    /// A file, or else the defaults, with each `KEY=VALUE` of `overrides` on top.
    pub fn new(file: Option<&Path>, overrides: &[String]) -> Result<Self> {
        let file = file.map(read_file).transpose()?.unwrap_or_default();
        let source = Self { file, ..Self::default() }.with_plan_read()?;
        overrides.iter().try_fold(source, |source, it| source.with(it))
    }

    /// The defaults for the published model that a `config.json` describes, with `overrides` on top.
    pub fn of_model(config: &Path, overrides: &[String]) -> Result<Self> {
        config.metadata().map_err(|error| Error::input(config, error))?;
        let config = std::path::absolute(config).map_err(|error| Error::input(config, error))?;
        let folder = config.parent().unwrap_or(&config).to_string_lossy().into_owned();
        let mut file = nest("model.init", folder.into());
        merge(&mut file, nest("data.kind", "text".into()));
        overrides.iter().try_fold(Self { file, ..Self::default() }, |source, it| source.with(it))
    }

    /// The settings of a run, which only MPI rank 0 needs to be able to read.
    pub fn of_run(folder: &Folder, overrides: &[String]) -> Result<Self> {
        let world = World::of_process();
        let own = world.is_first().then(|| read_file(&folder.config())).transpose()?;
        let bytes = world.of_first(own.unwrap_or_default().to_string().as_bytes())?;
        let mut file =
            toml::from_slice(&bytes).map_err(|error| Error::input(folder.config(), error))?;
        let source = Self::new(None, overrides)?;
        // The run's checkpoints do not know these keys, so they cannot notice a change.
        for (key, was) in complete_settings(&mut file) {
            if let Some(now) = source.overridden(key).filter(|now| **now != was) {
                let problem = format!("holds another run: `{key}` has changed from {was} to {now}");
                return Err(Error::input(folder.path(), problem));
            }
        }
        overrides.iter().try_fold(Self::of_settings(file), |source, it| source.with(it))
    }

    /// The command that the file says it is for.
    pub fn command(&self) -> Option<&str> {
        self.file.get("command").and_then(Value::as_str)
    }

    /// The kind of run that it is for. Reading it as one of `train` refuses an unknown command.
    pub(crate) fn kind_of_run(&self) -> Command {
        let is_named = |command: &Command| self.command() == Some(command.name());
        let others = [Command::Evolve, Command::Rl, Command::League];
        others.into_iter().find(is_named).unwrap_or(Command::Train)
    }

    /// Whether the file or the command line sets this key.
    pub fn has(&self, key: &str) -> bool {
        lookup(&self.file, key).or(self.overridden(key)).is_some()
    }

    /// Whether they name files to train on.
    pub fn has_data(&self) -> bool {
        self.has("data.path") || self.has(data_paths::SOURCES)
    }

    /// What the command line sets this key to.
    pub fn overridden(&self, key: &str) -> Option<&Value> {
        lookup(&self.overrides, key)
    }

    /// Whether the command line says how long a training run is.
    pub(crate) fn overrides_length(&self) -> bool {
        Length::KEYS.iter().any(|key| self.overridden(key).is_some())
    }

    /// The keys that the command line sets.
    pub fn overridden_keys(&self) -> Vec<String> {
        flatten(&self.overrides).into_iter().map(|(key, _)| key).collect()
    }

    /// Adds an override, `KEY=VALUE`. A value that is not TOML is text.
    pub fn with(mut self, assignment: &str) -> Result<Self> {
        let malformed =
            || Error::setting("--set", format!("must be KEY=VALUE, not `{assignment}`"));
        let (key, text) = assignment
            .split_once('=')
            .filter(|(key, _)| !key.trim().is_empty())
            .ok_or_else(malformed)?;
        let mut table = nest(key, read_value(text.trim()));
        if let Some(problem) = excess_nesting(&table) {
            return Err(Error::setting("--set", problem));
        }
        anchor_paths(&mut table, Path::new("."));
        merge(&mut self.overrides, table);
        self.with_plan_read()
    }

    /// Forgets what the file and the command line say of this key.
    pub fn remove(&mut self, key: &str) {
        remove(&mut self.file, key);
        remove(&mut self.overrides, key);
    }

    /// Lets `change` rewrite what the file and the command line say of this key.
    pub(crate) fn change(&mut self, key: &str, change: impl Fn(&mut Value)) {
        for table in [&mut self.file, &mut self.overrides] {
            if let Some(mut value) = lookup(table, key).cloned() {
                change(&mut value);
                merge(table, nest(key, value));
            }
        }
    }

    /// Passes over the file's key `displaced` if the command line sets `key`. Says whether that is a change.
    pub(crate) fn displace(&mut self, key: &str, displaced: &str) -> bool {
        let gives_way = self.overridden(key).is_some()
            && lookup(&self.file, displaced).is_some()
            && !self.displaced.iter().any(|other| other == displaced);
        self.displaced.extend(gives_way.then(|| displaced.into()));
        gives_way
    }

    /// Adds an override whose value is this text, whatever it looks like.
    pub fn with_text(mut self, key: &str, text: &str) -> Self {
        merge(&mut self.overrides, nest(key, text.into()));
        self
    }

    /// The strategy that the command line asks for.
    pub(crate) fn overridden_strategy(&self) -> Option<&str> {
        self.overridden("strategy.kind")?.as_str()
    }

    /// The strategies that are `listed`, or else the one that the command line asks for, or else `defaults`.
    pub fn strategies(&self, listed: &[String], defaults: &[&str]) -> Vec<String> {
        match (listed, self.overridden_strategy()) {
            ([], Some(only)) => vec![only.into()],
            ([], None) => defaults.iter().map(|&name| name.into()).collect(),
            (names, _) => names.iter().map(|name| name.trim().into()).collect(),
        }
    }

    /// The same settings under each of these kinds of strategy.
    pub fn under_each(&self, strategies: &[String]) -> Result<Vec<Self>> {
        strategies.iter().map(|name| self.clone().with(&format!("strategy.kind={name}"))).collect()
    }

    /// All settings, as a reader is given them.
    pub fn merged(&self) -> Table {
        let mut table = self.file.clone();
        self.displaced.iter().for_each(|key| remove(&mut table, key));
        let mut merged = self.implied.clone();
        merge(&mut merged, table);
        merge(&mut merged, self.overrides.clone());
        merged
    }
}

/// A value as it is typed on the command line.
pub fn read_value(text: &str) -> Value {
    text.parse().unwrap_or_else(|_| bare(text))
}

/// Text, or a list of words whose quotes a shell has taken away.
fn bare(text: &str) -> Value {
    match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(words) => Value::Array(words.split(',').map(|word| word.trim().into()).collect()),
        None => text.into(),
    }
}

pub(crate) fn read_file(path: &Path) -> Result<Table> {
    parse(&read_text_within(path, LARGEST_FILE)?, path)
}

/// `path` is where the text comes from.
fn parse(text: &str, path: &Path) -> Result<Table> {
    if text.trim_start().starts_with('{') {
        let problem =
            "is JSON, and settings are TOML; a published model's file must be named config.json";
        return Err(Error::input(path, problem));
    }
    let mut table: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = error
            .span()
            .and_then(|span| text.lines().nth(text.get(..span.start)?.matches('\n').count()));
        let hint = match line.unwrap_or_default() {
            line if line.contains('\\') => WINDOWS_PATHS,
            line if line.contains(['“', '”', '„', '‘', '’']) => "\nUse straight quotes.",
            _ => "",
        };
        Error::input(path, format!("{}{hint}", error.to_string().trim_end()))
    })?;
    if let Some(problem) = excess_nesting(&table) {
        return Err(Error::input(path, problem));
    }
    // In double quotes, the `\t` of `C:\temp` is a valid escape.
    let is_mangled = |key: &&&str| {
        lookup(&table, key).and_then(Value::as_str).is_some_and(|it| it.contains(char::is_control))
    };
    if let Some(key) = PATH_KEYS.iter().find(is_mangled) {
        return Err(Error::input(path, format!("`{key}` has a control character.{WINDOWS_PATHS}")));
    }
    anchor_paths(&mut table, path.parent().unwrap_or(Path::new(".")));
    Ok(table)
}

fn excess_nesting(table: &Table) -> Option<String> {
    let (key, _) = table.iter().find(|(_, value)| is_deeper_than(value, DEEPEST - 1))?;
    Some(format!("nests `{key}` more than {DEEPEST} levels deep, which no setting is"))
}

fn is_built_in_tokenizer(name: &str) -> bool {
    ["characters", "bytes"].iter().any(|built_in| name.trim().eq_ignore_ascii_case(built_in))
}

fn anchor_paths(table: &mut Table, base: &Path) {
    for (section, key) in PATH_KEYS.iter().filter_map(|key| key.split_once('.')) {
        let Some(Value::String(text)) = table.get_mut(section).and_then(|it| it.get_mut(key))
        else {
            continue;
        };
        let is_built_in = key == "tokenizer" && is_built_in_tokenizer(text);
        if is_built_in || (["init", "tokenizer"].contains(&key) && text.starts_with(hub::PREFIX)) {
            continue;
        }
        anchor(text, base);
    }
    // It is no input, as the others are.
    if let Some(Value::String(folder)) = table.get_mut("spill_folder") {
        anchor(folder, base);
    }
    if let Some(Value::Table(real)) = table.get_mut(REAL) {
        anchor_paths(real, base);
        if let Some(Value::String(plan)) = real.get_mut("plan") {
            anchor(plan, base);
        }
    }
    if let Some(sources) = table.get_mut("data").and_then(|data| data.get_mut("sources")) {
        data_paths::change_in_sources(sources, |text| anchor(text, base));
    }
}

fn anchor(text: &mut String, base: &Path) {
    let home = text.strip_prefix("~/").zip(std::env::home_dir());
    let mut path = home.map_or_else(|| base.join(&text), |(rest, home)| home.join(rest));
    // A file written on Windows may have come along with its data.
    if !path.exists() && base.join(text.replace('\\', "/")).exists() {
        path = base.join(text.replace('\\', "/"));
    }
    *text = std::path::absolute(&path).unwrap_or(path).to_string_lossy().into_owned();
}
