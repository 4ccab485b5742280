//! What the files of a published model say about it, in our settings.

use std::path::{Path, PathBuf};

use manynode_base::settings::Setting;
use manynode_base::settings::table::{lookup, merge, nest, plain};
use manynode_base::settings::toml::{Table, Value};
use manynode_base::{Error, Result};
use manynode_data::read_text_within;
use manynode_train::weights;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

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
    /// Whether the file says that the weights come in `bf16`.
    pub is_bf16: bool,
}

/// A setting that the file decides.
#[derive(Debug)]
struct Stated {
    /// Ours, in dotted form.
    key: &'static str,
    value: Value,
    /// The key of the file that it follows from.
    their_key: String,
    /// Whether another value would be another model, and not only another way to train it.
    is_binding: bool,
}

impl Shape {
    /// Refuses a model that has been built with other `settings`, which are all of its `[model]`.
    pub(crate) fn require_of_built(&self, settings: &Table) -> Result<()> {
        for table in ["rope_scaling", "yarn"] {
            let key = format!("model.{table}");
            if settings.contains_key(table) != self.stated.iter().any(|it| it.key.starts_with(&key))
            {
                return Err(Error::setting(
                    key,
                    format!("must be as {} has it", self.file.display()),
                ));
            }
        }
        self.require_agreement(&nest("model", settings.clone().into()))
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
        for Stated { key, value, their_key, .. } in self.stated.iter().filter(|it| it.is_binding) {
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
}

fn is_same(given: &Value, stated: &Value) -> bool {
    match (f64::from_toml(given), f64::from_toml(stated)) {
        (Some(given), Some(stated)) => given == stated,
        _ => plain(given).trim().eq_ignore_ascii_case(&plain(stated)),
    }
}

/// A published model's `config.json`, from which a family takes its settings. A key with a dot lies in a
/// nested object.
pub struct ConfigFile {
    pub(crate) path: PathBuf,
    /// Whether these are the `model_args` of a checkpoint of nanoGPT.
    pub(crate) is_nanogpt: bool,
    values: Json,
    stated: Vec<Stated>,
    context_limit: usize,
}

impl ConfigFile {
    /// That of the model in a file or folder. It is `None` if nothing there describes a transformer.
    pub(crate) fn of(model: &Path) -> Result<Option<Self>> {
        let new = |path, is_nanogpt, values: Map<String, Json>| Self {
            path,
            is_nanogpt,
            values: values.into(),
            stated: Vec::new(),
            context_limit: usize::MAX,
        };
        let path = weights::file_in(model).unwrap_or_else(|_| model.join("model.safetensors"));
        if let Some(args) = weights::read_model_args(&path).filter(|it| it.contains_key("n_head")) {
            return Ok(Some(new(path, true, args)));
        }
        let path = path.with_file_name("config.json");
        if model.as_os_str().is_empty() || !path.is_file() {
            return Ok(None);
        }
        let values = serde_json::from_str(&read_text_within(&path, LARGEST_FILE)?)
            .map_err(|error| Error::input(&path, format!("is no JSON object ({error})")))?;
        let config = new(path, false, values);
        if ["model_type", "n_head", "num_attention_heads"].iter().all(|it| config.get(it).is_none())
        {
            return Ok(None);
        }
        config.require("quantization_config", Json::Null)?;
        // Phi-3 came with code before `transformers` had it, and that code is no longer run.
        if config.get("model_type") != Some(&json!("phi3")) {
            config.require("auto_map", Json::Null)?;
        }
        config.require("pruned_heads", json!({}))?;
        config.require("add_cross_attention", false)?;
        config.require("is_causal", true)?;
        Ok(Some(config))
    }

    /// Its `model_type`, which the first files of GPT-2 leave out.
    pub fn model_type(&self) -> Result<String> {
        self.read("model_type", self.get("n_head").map(|_| "gpt2".to_owned()))
    }

    /// Adds each key of the object `defaults` that the file leaves out. A `null` stays.
    pub fn add_defaults(&mut self, defaults: &Json) {
        for (key, value) in defaults.as_object().into_iter().flatten() {
            if self.values.get(key).is_none() {
                self.set(key, value.clone());
            }
        }
    }

    /// Replaces a key without a dot, so that what reads it next sees the usual form.
    pub fn set(&mut self, key: &str, value: Json) {
        self.values[key] = value;
    }

    /// `preferred` if it has that key, and otherwise `other`.
    pub fn either<'a>(&self, preferred: &'a str, other: &'a str) -> &'a str {
        if self.get(preferred).is_some() { preferred } else { other }
    }

    /// `None` also for `null`.
    pub fn get(&self, key: &str) -> Option<&Json> {
        let value = key.split('.').try_fold(&self.values, |outer, part| outer.get(part));
        value.filter(|value| !value.is_null())
    }

    /// The value of a key, which is needed unless it has a default.
    pub fn read<T>(&self, key: &str, default: Option<T>) -> Result<T>
    where
        T: Setting + DeserializeOwned,
    {
        let Some(value) = self.get(key) else {
            return default.ok_or_else(|| Error::input(&self.path, format!("lacks `{key}`")));
        };
        T::deserialize(value).map_err(|_| {
            Error::input(&self.path, format!("`{key}` must be {}, not {value}", T::expected()))
        })
    }

    /// Reads a key that gives one of our settings as it is.
    pub fn take<T>(&mut self, key: &'static str, their_key: &str, default: Option<T>) -> Result<T>
    where
        T: Setting + DeserializeOwned,
    {
        let value = self.read(their_key, default)?;
        self.state(key, value.to_toml(), their_key);
        Ok(value)
    }

    /// The same for a setting that may have no value.
    pub fn take_if_given<T>(&mut self, key: &'static str, their_key: &str) -> Result<Option<T>>
    where
        T: Setting + DeserializeOwned,
    {
        self.get(their_key).is_some().then(|| self.take(key, their_key, None)).transpose()
    }

    /// Gives our `key` a value, which follows from theirs.
    pub fn state(&mut self, key: &'static str, value: impl Into<Value>, their_key: &str) {
        let their_key = their_key.into();
        self.stated.push(Stated { key, value: value.into(), their_key, is_binding: true });
    }

    /// Gives our `key` a value that a user may change.
    pub fn suggest(&mut self, key: &'static str, value: impl Into<Value>) {
        self.stated.push(Stated {
            key,
            value: value.into(),
            their_key: String::new(),
            is_binding: false,
        });
    }

    /// Refuses an option that is there with another value than the one that we implement.
    pub fn require(&self, key: &str, implemented: impl Into<Json>) -> Result<()> {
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

    /// The error for an option whose value is none of those that are `implemented`.
    pub fn unsupported(&self, key: &str, implemented: impl std::fmt::Display) -> Error {
        let value = self.get(key).unwrap_or(&Json::Null);
        let problem = format!("has `{key}` = {value}, and manynode implements only {implemented}");
        Error::input(&self.path, problem)
    }

    /// Allows no longer sequence than this, whatever the model was made for.
    pub fn limit_context(&mut self, limit: usize) {
        self.context_limit = limit;
    }

    /// The shape of a model that takes sequences up to this length.
    pub fn finish(self, max_context: usize) -> Shape {
        let dtype = self.get(self.either("dtype", "torch_dtype"));
        Shape {
            is_bf16: dtype.is_some_and(|dtype| dtype == "bfloat16"),
            file: self.path,
            stated: self.stated,
            max_context: max_context.min(self.context_limit),
        }
    }
}
