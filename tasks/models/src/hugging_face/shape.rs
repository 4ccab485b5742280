//! What the files of a published model say about it, in our settings.

use std::path::{Path, PathBuf};

use manynode_base::settings::table::{lookup, merge, nest, plain};
use manynode_base::settings::toml::{Table, Value};
use manynode_base::settings::{Section, Setting, Settings};
use manynode_base::{Error, Result};
use manynode_data::read_text_within;
use manynode_train::weights::{self, Weights};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::families;

/// The most bytes in a `config.json`.
const LARGEST_FILE: u64 = 16 << 20;

/// The kind and the sizes of a published model.
#[derive(Debug)]
pub struct Shape {
    /// The file that gives them.
    file: PathBuf,
    stated: Vec<Stated>,
    /// The longest sequence that the model takes.
    pub max_context: usize,
}

/// A setting that the file decides.
#[derive(Debug)]
struct Stated {
    /// Ours, in dotted form.
    key: &'static str,
    value: Value,
    /// The key of the file that it follows from.
    their_key: String,
}

impl Shape {
    /// Reads the shape of the model in a file or folder: from a checkpoint of nanoGPT, or else from the
    /// `config.json` beside the weights. It is `None` if nothing there describes a transformer.
    pub fn of(model: &Path) -> Result<Option<Self>> {
        let file = weights::file_in(model).unwrap_or_else(|_| model.join("model.safetensors"));
        if let Some(values) = weights::read_model_args(&file).filter(|it| it.contains_key("n_head"))
        {
            return families::nanogpt(Reader::new(file, values)).map(Some);
        }
        let file = file.with_file_name("config.json");
        if model.as_os_str().is_empty() || !file.is_file() {
            return Ok(None);
        }
        let values = serde_json::from_str(&read_text_within(&file, LARGEST_FILE)?)
            .map_err(|error| Error::input(&file, format!("is no JSON object ({error})")))?;
        families::any(Reader::new(file, values))
    }

    /// Refuses a model of this kind and these settings, if `weights` come with another shape.
    pub(crate) fn require_of(
        weights: &Weights,
        kind: &str,
        settings: &impl Settings,
    ) -> Result<()> {
        let shape = if weights.note.is_some() { None } else { Self::of(weights.origin())? };
        let Some(shape) = shape else { return Ok(()) };
        let read = |section: &mut Section| settings.clone().read_settings(section);
        let mut model = Section::read(Table::new(), read).resolved;
        model.insert("kind".into(), kind.into());
        if model.contains_key("rope_scaling") != shape.has("model.rope_scaling.factor") {
            let problem = format!("must be as {} has it", shape.file.display());
            return Err(Error::setting("model.rope_scaling", problem));
        }
        shape.require_agreement(&nest("model", model.into()))
    }

    /// The settings that it decides.
    pub fn settings(&self) -> Table {
        let mut table = Table::new();
        for Stated { key, value, .. } in &self.stated {
            merge(&mut table, nest(key, value.clone()));
        }
        table
    }

    /// Refuses settings that contradict it.
    pub fn require_agreement(&self, settings: &Table) -> Result<()> {
        let file = self.file.display();
        for Stated { key, value, their_key } in &self.stated {
            // A model that is said to be tied may have an output layer of its own nonetheless.
            let unties =
                |given: &Value| *key == "model.tie_embeddings" && given.as_bool() == Some(false);
            let given = lookup(settings, key).filter(|given| !unties(given));
            if let Some(given) = given.filter(|given| !is_same(given, value)) {
                let problem = format!(
                    "is {given}, but `{their_key}` in {file} makes it {value}; leave it out, and the file decides"
                );
                return Err(Error::setting(*key, problem));
            }
        }
        let context = lookup(settings, "model.context").and_then(usize::from_toml);
        if let Some(context) = context.filter(|&context| context > self.max_context) {
            let problem = format!("is {context}, but {file} allows at most {}", self.max_context);
            return Err(Error::setting("model.context", problem));
        }
        Ok(())
    }

    /// Its file, if that gives all four projections of a Llama's attention a bias.
    pub(crate) fn file_with_attention_bias(&self) -> Option<&Path> {
        let is_on =
            |it: &Stated| it.their_key == "attention_bias" && it.value.as_bool() == Some(true);
        self.stated.iter().any(is_on).then_some(&self.file)
    }

    fn has(&self, key: &str) -> bool {
        self.stated.iter().any(|stated| stated.key == key)
    }
}

/// The rows of the token embedding in a file of weights, if it has one.
pub fn embedded_tokens(file: &Path) -> Option<usize> {
    let endings = ["wte.weight", "tokens.weight", "lm_head.weight"];
    let is_table = |name: &str| endings.iter().any(|ending| name.ends_with(ending));
    weights::read_shapes(file).into_iter().find(|(name, _)| is_table(name))?.1.first().copied()
}

fn is_same(given: &Value, stated: &Value) -> bool {
    match (f64::from_toml(given), f64::from_toml(stated)) {
        (Some(given), Some(stated)) => given == stated,
        _ => plain(given).trim().eq_ignore_ascii_case(&plain(stated)),
    }
}

/// Takes settings from the keys of a file. A key with a dot lies in a nested object.
pub(super) struct Reader {
    file: PathBuf,
    values: Json,
    stated: Vec<Stated>,
}

impl Reader {
    fn new(file: PathBuf, values: Map<String, Json>) -> Self {
        Self { file, values: values.into(), stated: Vec::new() }
    }

    /// `None` also for `null`.
    pub(super) fn get(&self, key: &str) -> Option<&Json> {
        let value = key.split('.').try_fold(&self.values, |outer, part| outer.get(part));
        value.filter(|value| !value.is_null())
    }

    /// The value of a key, which is needed unless it has a default.
    pub(super) fn read<T>(&self, key: &str, default: Option<T>) -> Result<T>
    where
        T: Setting + DeserializeOwned,
    {
        let Some(value) = self.get(key) else {
            return default.ok_or_else(|| Error::input(&self.file, format!("lacks `{key}`")));
        };
        T::deserialize(value).map_err(|_| {
            Error::input(&self.file, format!("`{key}` must be {}, not {value}", T::expected()))
        })
    }

    /// Reads a key that gives one of our settings as it is.
    pub(super) fn take<T>(
        &mut self,
        key: &'static str,
        their_key: &str,
        default: Option<T>,
    ) -> Result<T>
    where
        T: Setting + DeserializeOwned,
    {
        let value = self.read(their_key, default)?;
        self.state(key, value.to_toml(), their_key);
        Ok(value)
    }

    pub(super) fn state(&mut self, key: &'static str, value: impl Into<Value>, their_key: &str) {
        self.stated.push(Stated { key, value: value.into(), their_key: their_key.into() });
    }

    /// Refuses an option that is there with another value than the one that we implement.
    pub(super) fn require(&self, key: &str, implemented: impl Into<Json>) -> Result<()> {
        let implemented: Json = implemented.into();
        let is_same_number =
            |value: &Json| value.is_number() && value.as_f64() == implemented.as_f64();
        match self.get(key) {
            Some(value) if *value != implemented && !is_same_number(value) => {
                Err(self.unsupported(key, implemented))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn unsupported(&self, key: &str, implemented: impl std::fmt::Display) -> Error {
        let value = self.get(key).unwrap_or(&Json::Null);
        let problem = format!("has `{key}` = {value}, and manynode implements only {implemented}");
        Error::input(&self.file, problem)
    }

    pub(super) fn finish(self, max_context: usize) -> Shape {
        Shape { file: self.file, stated: self.stated, max_context }
    }
}
