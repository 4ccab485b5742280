//! A dataclass's fields as the keys of `[strategy]`.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use manynode::Error;
use manynode::settings::toml::Value;
use manynode::settings::{Description, Field, SearchRange, Section, Setting, Settings};
use manynode_base::settings::SearchValues;
use manynode_experiment::strategy_names;
use manynode_store::folder::CODE_CHECKSUM;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::hooks::{Communicating, Hooks, Stepping};
use super::tables::{Aggregation, Compression, Plain};
use crate::errors::{carry, raise};
use crate::kinds::Kinds;

/// A `Setting` of `manynode._fields`.
#[derive(FromPyObject)]
struct Declared<'py> {
    name: String,
    /// Its type, or that of its items, as Python names it.
    form: String,
    is_list: bool,
    /// The texts that it may be, unless it may be any.
    choices: Vec<String>,
    value: Bound<'py, PyAny>,
    range: Option<Range>,
}

/// A `Range` of `manynode._fields`.
#[derive(FromPyObject)]
struct Range {
    scale: String,
    values: Vec<Plain>,
    sets_traffic: bool,
}

/// Unlike the engine's own whole numbers, it may be negative.
#[derive(FromPyObject, IntoPyObject)]
struct Whole(i64);

impl Setting for Whole {
    fn expected() -> String {
        "a whole number".into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        value.as_integer().or_else(|| u64::from_toml(value)?.try_into().ok()).map(Self)
    }

    fn to_toml(&self) -> Value {
        self.0.into()
    }
}

/// Lets a configuration name the strategy that `runner` holds, whose settings are then the defaults.
#[pyfunction]
pub(super) fn add_strategy(kinds: &mut Kinds, runner: Bound<PyAny>) -> PyResult<()> {
    let kind = lasting(runner.getattr("kind")?.extract()?);
    let is_communication = runner.getattr("is_communication")?.extract()?;
    let defaults = Hooks::new(runner, Description::unknown())?;
    let reading = Section::read(Default::default(), |section| {
        section.section("strategy", |section| read(defaults.clone(), section))
    });
    if let Some(error) = reading.findings.invalid.into_iter().next() {
        return Err(raise(error));
    }
    let registry = kinds.0.clone();
    kinds.0 = if is_communication {
        registry.strategy(kind, Communicating(defaults))
    } else {
        registry.strategy(kind, Stepping(defaults))
    };
    Ok(())
}

/// Every `strategy.kind` that `kinds` has.
#[pyfunction]
pub(super) fn strategy_kinds(kinds: &Kinds) -> Vec<&'static str> {
    strategy_names(&kinds.0)
}

impl Settings for Stepping {
    fn read_settings(self, section: &mut Section) -> Self {
        Self(read(self.0, section))
    }
}

impl Settings for Communicating {
    fn read_settings(self, section: &mut Section) -> Self {
        Self(read(self.0, section))
    }
}

/// The same strategy with the settings of `section`.
fn read(defaults: Hooks, section: &mut Section) -> Hooks {
    Python::attach(|py| {
        try_read(defaults.runner.bind(py), section).unwrap_or_else(|exception| {
            // That is how `__post_init__` refuses settings, and `tune` then draws others.
            let error = if exception.is_instance_of::<PyValueError>(py) {
                Error::setting("strategy", format!("refuses its settings: {}", exception.value(py)))
            } else {
                carry(exception)
            };
            section.keep_error(Err(error));
            defaults.clone()
        })
    })
}

fn try_read(defaults: &Bound<PyAny>, section: &mut Section) -> PyResult<Hooks> {
    let py = defaults.py();
    let checksum: String = defaults.getattr("code_checksum")?.extract()?;
    let kind: String = defaults.getattr("kind")?.extract()?;
    let mut description = Description::new(&kind).with(CODE_CHECKSUM, &checksum);
    let values = PyDict::new(py);
    for declared in defaults.getattr("settings")?.extract::<Vec<Declared>>()? {
        let key = lasting(declared.name.clone());
        let (value, described) = declared.read(section, key)?;
        values.set_item(key, value)?;
        description = description.part(key, described);
        if let Some(range) = declared.range {
            section.tune(key, range.into());
        }
    }
    Hooks::new(defaults.call_method1("with_settings", (values,))?, description)
}

type Read<'py> = PyResult<(Bound<'py, PyAny>, Description)>;

impl<'py> Declared<'py> {
    fn read(&self, section: &mut Section, key: &'static str) -> Read<'py> {
        let py = self.value.py();
        match self.form.as_str() {
            "Compression" => {
                let value = read_table(section, key, self.value.extract::<Compression>()?.0);
                Ok((Compression(value).into_bound_py_any(py)?, value.describe()))
            }
            "Aggregation" => {
                let value = read_table(section, key, self.value.extract::<Aggregation>()?.0);
                Ok((Aggregation(value).into_bound_py_any(py)?, value.describe()))
            }
            _ if !self.choices.is_empty() => {
                let names = self.choices.iter().cloned().map(lasting);
                let options: Vec<_> = names.map(|name| (name, name)).collect();
                let chosen = section.choice(key, &self.value.extract::<String>()?, &options);
                Ok((chosen.into_bound_py_any(py)?, Description::value(chosen)))
            }
            "bool" => self.read_one_or_list::<bool>(section, key),
            "int" => self.read_one_or_list::<Whole>(section, key),
            "float" => self.read_one_or_list::<f64>(section, key),
            _ => self.read_one_or_list::<String>(section, key),
        }
    }

    fn read_one_or_list<T>(&self, section: &mut Section, key: &'static str) -> Read<'py>
    where
        T: Setting + FromPyObjectOwned<'py> + IntoPyObject<'py>,
    {
        if self.is_list {
            self.read_as::<Vec<T>>(section, key)
        } else {
            self.read_as::<T>(section, key)
        }
    }

    fn read_as<T>(&self, section: &mut Section, key: &'static str) -> Read<'py>
    where
        T: Setting + FromPyObjectOwned<'py> + IntoPyObject<'py>,
    {
        let default: Option<T> = self.value.extract().map_err(Into::into)?;
        let value = section.field(key, default);
        let description = value.describe();
        Ok((value.into_bound_py_any(self.value.py())?, description))
    }
}

fn read_table<F: Field>(section: &mut Section, key: &'static str, default: F) -> F {
    let value = section.field(key, default);
    section.keep_error(value.check(&section.dotted(key)));
    value
}

impl From<Range> for SearchRange {
    fn from(Range { scale, values, sets_traffic }: Range) -> Self {
        let values: Vec<Value> = values.into_iter().map(Value::from).collect();
        let bound = |at| values.get(at).and_then(f64::from_toml).unwrap_or_default();
        let range = match scale.as_str() {
            "linear" => Self::linear(bound(0), bound(1)),
            "log" => Self::log(bound(0), bound(1)),
            "near_one" => Self::near_one(bound(0), bound(1)),
            _ => SearchValues::OneOf(values).into(),
        };
        if sets_traffic { range.sets_traffic() } else { range }
    }
}

/// The engine's keys and kinds live as long as the process. Each name is kept once.
fn lasting(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    names.get(name.as_str()).copied().unwrap_or_else(|| {
        let name = &*name.leak();
        names.insert(name);
        name
    })
}
