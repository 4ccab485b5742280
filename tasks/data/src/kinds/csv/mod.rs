//! Tables of delimited text: CSV and TSV, as people and spreadsheets save them.

mod columns;
mod encoding;
mod header;
mod inputs;
mod labels;
mod number;
mod reader;
mod records;
mod row_numbers;
mod sheet;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use burn::tensor::Device;
use manynode_base::text::Encoding;
use manynode_base::{Error, Result, choices, require, settings};

use self::number::Decimal;
use self::reader::Reader;
pub use self::records::{KnownColumn, Record, read_records};
use crate::Problem;
use crate::batches::TargetScale;
use crate::files::read;
use crate::loaded::Loaded;
use crate::rules::spellings::Naming;
use crate::rules::{Edition, Validation, clients};
use crate::sets::table::{Scaling, Table, moments};

/// What the target columns hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// One column of labels, which are numbers or text.
    Classification,
    /// Numbers, to be predicted under the mean squared error.
    Regression,
}

choices!(Task { "classification" => Classification, "regression" => Regression });

/// The mark between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecimalMark {
    /// As the numbers of the file show.
    Auto,
    /// `1,234.5`
    Point,
    /// `1.234,5`
    Comma,
}

choices!(DecimalMark { "auto" => Auto, "." => Point, "," => Comma });

settings! {
    /// Describes a CSV or TSV file. All columns but the targets are inputs: numbers, booleans or categories.
    #[derive(Debug)]
    pub struct CsvConfig {
        /// The file, which may be packed by gzip or Zstandard.
        path: PathBuf = PathBuf::new(), read settings::required;
        /// How a file without a byte order mark stores its text, in place of a guess.
        encoding: Option<Encoding> = None;
        /// Sets the columns to predict; if empty, the last one.
        pub target: Vec<String> = Vec::new();
        /// Sets the columns to leave out.
        pub ignore: Vec<String> = Vec::new();
        /// Sets the column that says whose each row is. Each of its values is one client.
        pub client: Option<String> = None, takes String;
        /// Sets what the targets hold.
        pub task: Task = Task::Classification;
        /// Sets whether each input is standardised by the training rows.
        pub normalize: bool = true;
        /// Sets the decimal mark, for a file in which it cannot be told from the numbers.
        pub decimal: DecimalMark = DecimalMark::Auto;
        /// Sets where the validation rows come from.
        pub validation: Validation = Validation::Fraction(0.2);
        /// Sets whether the first row names the columns. If not, they are named `1`, `2` and so on. Unless
        /// this is set, a header is needed, and one that looks like data is refused.
        pub header: Option<bool> = None, takes bool;
        /// Sets the columns that hold categories or classes, though they look like numbers or free text.
        pub categorical: Option<Vec<String>> = None, takes Vec<String>;
        /// Sets the columns that are inputs although they number the rows.
        pub keep: Option<Vec<String>> = None, takes Vec<String>;
        /// Sets whether labels, categories or clients that differ only in letter case, spaces or accents
        /// are different ones. If not, they are refused.
        pub exact_names: Option<bool> = None, takes bool;
        /// The rules by which it is read.
        edition: Edition = Edition::default();
        /// Whether `normalize` covers the values to predict. It counts only in a run from a configuration,
        /// which converts the model as it is saved and loaded.
        normalize_targets: bool = true, when normalize && task == Task::Regression;
    }
}

impl CsvConfig {
    /// Classifies by the last column, with standardised inputs and a fifth of the rows held out.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self::default().path(path.into())
    }

    /// Reads the file.
    pub fn load(&self, device: &Device) -> Result<Loaded<Table>> {
        Self { normalize_targets: false, ..self.clone() }.load_for_run(device)
    }

    pub(super) fn load_for_run(&self, device: &Device) -> Result<Loaded<Table>> {
        let scaling = if self.normalize { Scaling::EachColumn } else { Scaling::None };
        self.load_bytes(&read::read_all(&self.path)?, scaling, device)
    }

    fn naming(&self) -> Naming {
        Naming::new(self.edition, self.exact_names)
    }

    fn load_bytes(&self, bytes: &[u8], scaling: Scaling, device: &Device) -> Result<Loaded<Table>> {
        let is_usable = self.task == Task::Regression || self.target.len() <= 1;
        require(is_usable, "data.target", "one column for classification", self.target.len())?;
        let refuse = |problem: Problem| Error::input(&self.path, problem);
        let mut reader = Reader::new(self, scaling == Scaling::EachColumn);
        let mut train = reader.read(&self.path, bytes)?;
        let mut validation = match &self.validation {
            Validation::Fraction(fraction) if self.client.is_some() => {
                let remarks = &mut reader.remarks;
                train.split_off(&clients::hold_out(&train.clients, *fraction, "rows", remarks)?)
            }
            Validation::Fraction(fraction) => train.hold_out(*fraction)?,
            Validation::File(path) => Some(reader.read(path, &read::read_all(path)?)?),
        };
        let Reader { mut schema, inputs, labels, origin, mut remarks, .. } = reader;
        remarks.notes.extend(inputs::notes(&inputs));
        remarks.warn_if_same(&self.path, self.validation.path());
        if inputs.iter().any(|input| input.missing > 0) {
            train.fill_missing(validation.as_mut()).map_err(|feature| {
                let name = &schema.features[feature];
                refuse(format!(
                    "`{name}` is missing in every training row; list it in `data.ignore`"
                ))
            })?;
        }

        schema.outputs = schema.targets.len();
        if self.task == Task::Classification {
            let classes =
                [&mut train].into_iter().chain(&mut validation).flat_map(|it| &mut it.classes);
            schema.labels = labels.finish(classes).map_err(refuse)?;
            schema.outputs = schema.labels.len();
        } else if self.normalize && self.normalize_targets {
            let (mean, deviation) = moments(&train.values, schema.outputs);
            schema.target_scale = Some(TargetScale { mean, deviation });
        }

        let origin = Vec::from_iter(origin.into_iter().map(Option::unwrap_or_default));
        let mut loaded = train.load(validation, schema, scaling, device)?.with_remarks(remarks);
        loaded.schema.mean.iter_mut().zip(&origin).for_each(|(mean, origin)| *mean += origin);
        loaded.checksum ^= crc32fast::hash(bytemuck::cast_slice(&origin));
        Ok(loaded)
    }
}

/// The 1,797 handwritten digits of 8x8 pixels that are built in (E. Alpaydin and C. Kaynak, UCI
/// Machine Learning Repository), with the given share held out for validation.
pub fn digits(validation: f64, device: &Device) -> Result<Loaded<Table>> {
    let config =
        CsvConfig { validation: Validation::Fraction(validation), ..CsvConfig::new("digits") };
    let mut digits =
        config.load_bytes(include_bytes!("../../../digits/digits.csv"), Scaling::Whole, device)?;
    digits.schema.image = Some([1, 8, 8]);
    Ok(digits)
}
