//! Values that have a table of their own in a configuration. Python makes them from the same keys.

use std::collections::BTreeMap;

use manynode::settings::toml::{Table, Value};
use manynode::settings::{Field, Section};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::errors::raise;

/// A lossy form in which values travel, with the keys of `[strategy.compression]`:
/// `Compression("int8", error_feedback=True)`. As a strategy's field, it is that table.
#[pyclass(frozen, eq, from_py_object, module = "manynode")]
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Compression(pub(super) manynode::Compression);

/// What takes the place of a mean, with the keys of `[strategy.aggregation]`:
/// `Aggregation("trimmed-mean", trim=2)`. As a strategy's field, it is that table.
#[pyclass(frozen, eq, from_py_object, module = "manynode")]
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Aggregation(pub(super) manynode::Aggregation);

/// A value that TOML has too.
#[derive(FromPyObject, IntoPyObject)]
pub(super) enum Plain {
    #[pyo3(annotation = "bool")]
    Truth(bool),
    #[pyo3(annotation = "int")]
    Whole(i64),
    #[pyo3(annotation = "float")]
    Number(f64),
    #[pyo3(annotation = "str")]
    Text(String),
}

impl From<Plain> for Value {
    fn from(plain: Plain) -> Self {
        match plain {
            Plain::Truth(it) => it.into(),
            Plain::Whole(it) => it.into(),
            Plain::Number(it) => it.into(),
            Plain::Text(it) => it.into(),
        }
    }
}

impl Plain {
    fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Boolean(it) => Some(Self::Truth(*it)),
            Value::Integer(it) => Some(Self::Whole(*it)),
            Value::Float(it) => Some(Self::Number(*it)),
            Value::String(it) => Some(Self::Text(it.clone())),
            _ => None,
        }
    }
}

macro_rules! table_methods {
    ($class:ident, $key:literal, $default:literal, { $($others:tt)* }) => {
        #[pymethods]
        impl $class {
            #[new]
            #[pyo3(signature = (kind = $default, **settings))]
            fn new(kind: &str, settings: Option<&Bound<PyDict>>) -> PyResult<Self> {
                read($key, kind, settings).map(Self)
            }

            /// Its keys, with the defaults filled in.
            #[getter]
            fn settings(&self) -> BTreeMap<String, Plain> {
                let table = table_of(self.0);
                table.iter().filter_map(|(key, it)| Some((key.clone(), Plain::of(it)?))).collect()
            }

            fn __getnewargs_ex__(&self) -> ((String,), BTreeMap<String, Plain>) {
                let mut settings = self.settings();
                let kind = match settings.remove("kind") {
                    Some(Plain::Text(kind)) => kind,
                    _ => $default.into(),
                };
                ((kind,), settings)
            }

            /// A dataclass takes only defaults that have a hash.
            fn __hash__(&self) -> u64 {
                0
            }

            fn __repr__(&self, py: Python) -> PyResult<String> {
                let ((kind,), settings) = self.__getnewargs_ex__();
                let mut text = format!("{}('{kind}'", stringify!($class));
                for (key, value) in settings {
                    text += &format!(", {key}={}", value.into_pyobject(py)?.repr()?);
                }
                Ok(text + ")")
            }

            $($others)*
        }
    };
}

table_methods!(Aggregation, "aggregation", "mean", {});
table_methods!(Compression, "compression", "none", {
    /// The bytes of one node's contribution of `width` values, with indices and scales.
    fn payload_bytes(&self, width: usize) -> usize {
        self.0.payload_bytes(width)
    }
});

fn read<F: Field + Default>(
    key: &'static str,
    kind: &str,
    settings: Option<&Bound<PyDict>>,
) -> PyResult<F> {
    let settings: BTreeMap<String, Plain> =
        settings.map(|it| it.extract()).transpose()?.unwrap_or_default();
    let mut table: Table = settings.into_iter().map(|(key, value)| (key, value.into())).collect();
    table.insert("kind".into(), kind.into());
    let given = Table::from_iter([(key.to_owned(), table.into())]);
    let reading = Section::read(given, |section| section.field(key, F::default()));
    let unknown = reading.findings.unknown.into_iter().map(|unknown| unknown.error);
    match unknown.chain(reading.findings.invalid).chain(reading.value.check(key).err()).next() {
        Some(error) => Err(raise(error)),
        None => Ok(reading.value),
    }
}

fn table_of(value: impl Field) -> Table {
    let resolved = Section::read(Table::new(), |section| section.field("table", value)).resolved;
    resolved.get("table").and_then(Value::as_table).cloned().unwrap_or_default()
}
