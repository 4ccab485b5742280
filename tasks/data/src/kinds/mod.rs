//! The kinds of data that a configuration can name, each with its keys.

pub(crate) mod csv;
pub(crate) mod idx;
mod sources;
pub(crate) mod synthetic;
pub(crate) mod text;
pub(crate) mod tokens;

use std::path::PathBuf;

use burn::tensor::Device;
use manynode_base::settings::Settings;
use manynode_base::{Error, Result, settings};
use manynode_train::Dataset;

use self::csv::CsvConfig;
pub use self::text::Text;
pub use self::tokens::Tokens;
use crate::loaded::Loaded;
use crate::rules::Validation;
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
        path: PathBuf = PathBuf::new(), read settings::required;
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

impl DataKind for Tokens {
    type Set = Windows;

    fn load_for(&self, run: &DataRequest) -> Result<Loaded<Windows>> {
        self.load(run.required_context()?, &run.device)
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
