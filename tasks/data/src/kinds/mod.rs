//! The kinds of data that a configuration can name, each with its keys.

pub(crate) mod csv;
pub(crate) mod idx;
pub(crate) mod synthetic;
pub(crate) mod text;
pub(crate) mod tokens;

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::settings::{Field, Section, Settings};
use manynode_base::{Error, Result, choices, settings};
use manynode_train::Dataset;

use self::csv::{CsvConfig, Decimal, Task};
pub use self::text::Text;
use self::text::{CHARACTERS, named_tokenizer, schema_with_vocab};
use self::tokens::TokenType;
use crate::files::folder;
use crate::loaded::Loaded;
use crate::rules::{Edition, Marks, Validation};
use crate::sets::table::Table;
use crate::sets::windows::Windows;

/// The settings of one `data.kind`, from which its data is loaded.
pub trait DataKind: Settings + Send + Sync + 'static {
    /// What it loads. It goes with any model that takes its batches.
    type Set: Dataset + 'static;

    /// Reads or makes the data.
    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Self::Set>>;
}

/// What a run tells the data that it loads.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataRequest {
    /// Where the run trains.
    pub device: Device,
    /// The tokens in an example, if the model is a language model.
    pub context: Option<usize>,
    /// The examples that all nodes together take in one step.
    pub examples_per_step: usize,
}

impl DataRequest {
    /// The request of a run with these figures.
    pub fn new(device: &Device, context: Option<usize>, examples_per_step: usize) -> Self {
        Self { device: device.clone(), context, examples_per_step }
    }

    /// The error for a model that does not take the batches of the data.
    pub fn mismatch() -> Error {
        let pairs = "\"gpt\" and \"llama\" go with text, tokens or synthetic, and \"mlp\" and \"cnn\" with digits, csv, idx or synthetic";
        Error::setting("model.kind", format!("does not fit `data.kind`: {pairs}"))
    }

    fn required_context(&self) -> Result<usize> {
        self.context.ok_or_else(Self::mismatch)
    }

    fn synthetic_examples(&self) -> usize {
        self.examples_per_step.max(4096)
    }
}

choices!(Task { "classification" => Classification, "regression" => Regression });
choices!(TokenType { "u16" => U16, "u32" => U32, "i32" => I32, "i64" => I64 });

fn required_path(_: PathBuf, section: &mut Section, key: &'static str) -> PathBuf {
    section.required(key)
}

/// A folder's default is known only once it has been listed: it may have a validation split.
pub(super) fn corpus_validation(path: &Path, section: &mut Section) -> Option<Validation> {
    let default = (!path.is_dir()).then_some(Validation::Fraction(folder::USUAL_FRACTION));
    section.field("validation", default)
}

settings! {
    /// `digits`
    pub struct Digits {
        /// The share that is held out.
        validation: f64 = 0.2;
    }
}

impl DataKind for Digits {
    type Set = Table;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Table>> {
        csv::digits(self.validation, &run.device)
    }
}

impl Settings for CsvConfig {
    fn read_settings(self, section: &mut Section) -> Self {
        let marks = [("auto", None), (".", Some(Decimal::Point)), (",", Some(Decimal::Comma))];
        let mut config = Self {
            path: section.required("path"),
            target: self.target.read(section, "target"),
            ignore: self.ignore.read(section, "ignore"),
            client: self.client.read(section, "client"),
            task: self.task.read(section, "task"),
            normalize: self.normalize.read(section, "normalize"),
            decimal: section.choice_or("decimal", self.decimal, &marks),
            validation: self.validation.read(section, "validation"),
            header: self.header.read(section, "header"),
            categorical: self.categorical.read(section, "categorical"),
            keep: self.keep.read(section, "keep"),
            exact_names: self.exact_names.read(section, "exact_names"),
            edition: self.edition.read(section, "edition"),
            normalize_targets: self.normalize_targets,
        };
        if config.can_normalize_targets() {
            config.normalize_targets = config.normalize_targets.read(section, "normalize_targets");
        }
        config
    }
}

impl DataKind for CsvConfig {
    type Set = Table;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Table>> {
        self.load_for_run(&run.device)
    }
}

settings! {
    /// `idx`
    pub struct Idx {
        /// The images, or their folder.
        path: PathBuf = PathBuf::new(), read required_path;
        /// What is held out.
        validation: Option<Validation> = None;
    }
}

impl DataKind for Idx {
    type Set = Table;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Table>> {
        idx::read_idx(&self.path, self.validation.as_ref(), &run.device)
    }
}

impl DataKind for Text {
    type Set = Windows;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Windows>> {
        self.load(run.required_context()?, &run.device)
    }
}

/// `tokens`
#[derive(Clone)]
pub struct Tokens {
    /// The file or folder.
    path: PathBuf,
    /// How a file without a header stores a token.
    token_type: TokenType,
    /// What made the tokens: `bytes`, or where its `tokenizer.json` is.
    tokenizer: Option<String>,
    /// The tokens around each document.
    marks: Marks,
    /// The number of different tokens.
    vocab: Option<usize>,
    /// What is held out.
    validation: Option<Validation>,
    edition: Edition,
}

impl Default for Tokens {
    fn default() -> Self {
        Self {
            path: PathBuf::new(),
            token_type: TokenType::U16,
            tokenizer: None,
            marks: Marks::default(),
            vocab: None,
            validation: None,
            edition: Edition::default(),
        }
    }
}

impl Settings for Tokens {
    fn read_settings(self, section: &mut Section) -> Self {
        let path: PathBuf = section.required("path");
        Self {
            token_type: section.field("token_type", self.token_type),
            tokenizer: section.field("tokenizer", self.tokenizer),
            marks: Marks::read(section),
            vocab: section.field("vocab", self.vocab),
            validation: corpus_validation(&path, section),
            edition: section.field("edition", self.edition),
            path,
        }
    }
}

impl DataKind for Tokens {
    type Set = Windows;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Windows>> {
        let context = run.required_context()?;
        let read = |vocab| {
            let reader = tokens::Reader { kind: self.token_type, vocab, edition: self.edition };
            reader.load(&self.path, self.validation.as_ref(), context, &run.device)
        };
        // A file of tokens does not say which characters they stand for.
        let Some(name) = self.tokenizer.as_deref().filter(|&name| name != CHARACTERS) else {
            return read(self.vocab);
        };
        let tokenizer = named_tokenizer(name, self.marks, self.edition)?;
        let schema = schema_with_vocab(&tokenizer, self.vocab)?;
        let loaded = read(Some(schema.outputs))?;
        Ok(Loaded { schema, tokenizer: Some(tokenizer), ..loaded })
    }
}

settings! {
    /// `synthetic`, for a classifier.
    pub struct SyntheticClasses {
        /// The values in a row.
        features: usize = 64;
        /// The number of classes.
        classes: usize = 10;
        /// The share that is held out.
        validation: f64 = 0.02;
    }
}

impl DataKind for SyntheticClasses {
    type Set = Table;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Table>> {
        let Self { features, classes, validation } = *self;
        let examples = run.synthetic_examples();
        synthetic::synthetic_classes(examples, features, classes, validation, &run.device)
    }
}

settings! {
    /// `synthetic`, for a language model.
    pub struct SyntheticTokens {
        /// The number of different tokens.
        vocab: usize = 65;
        /// The share that is held out.
        validation: f64 = 0.02;
    }
}

impl DataKind for SyntheticTokens {
    type Set = Windows;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Windows>> {
        let examples = run.synthetic_examples();
        let context = run.required_context()?;
        synthetic::synthetic_tokens(examples, self.vocab, context, self.validation, &run.device)
    }
}
