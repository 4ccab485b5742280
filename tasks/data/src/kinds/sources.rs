//! Where a corpus comes from: `data.path`, or the several of `data.sources`.

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use manynode_base::settings;
use manynode_base::settings::toml::{Table, Value};
use manynode_base::settings::{Field, Section, Setting, Settings};
use manynode_train::DataSource;

use crate::Problem;
use crate::files::folder::USUAL_FRACTION;
use crate::loaded::Loaded;
use crate::rules::{Remarks, Validation};
use crate::sets::windows::Windows;

settings! {
    #[open]
    /// One entry of `data.sources`.
    pub(super) struct Source {
        /// The file or folder.
        pub(super) path: PathBuf = PathBuf::new(), read settings::required;
        /// What its validation loss is logged under.
        name: String = String::new(), read |_, section, key| section.get(key, name_of(&path));
        /// One for all nodes, or one for each.
        weight: Vec<f64> = vec![1.0];
        /// In place of `data.field`.
        pub(super) field: Option<String> = None;
        /// In place of a fraction in `data.validation`.
        pub(super) validation: Option<Validation> = None;
    }
}

/// `data.sources`
#[derive(Clone)]
pub(super) struct Sources(Vec<Source>);

impl Sources {
    /// Names what is wrong with an entry, which [`Setting::from_toml`] cannot.
    pub(super) fn read(_: Option<Self>, section: &mut Section, key: &'static str) -> Option<Self> {
        if let Some(Err(problem)) = section.peek(key).map(Self::parse) {
            section.refuse(key, problem);
        }
        section.optional(key)
    }

    fn parse(value: &Value) -> Result<Self, Problem> {
        let misshapen = || format!("must be {}, not {value}", Self::expected());
        let entries =
            value.as_array().filter(|entries| !entries.is_empty()).ok_or_else(misshapen)?;
        let mut sources = Vec::<Source>::new();
        for (number, entry) in (1..).zip(entries) {
            let given = entry.as_table().ok_or_else(misshapen)?;
            let reading =
                Section::read(given.clone(), |section| Source::default().read_settings(section));
            let unknown = reading.findings.unknown.into_iter().map(|unknown| unknown.error);
            if let Some(error) = unknown.chain(reading.findings.invalid).next() {
                return Err(format!("is wrong in its entry {number}: {error}"));
            }
            let mut source = reading.value;
            if source.name.is_empty() || !source.name.chars().all(is_in_names) {
                return Err(format!(
                    "needs a `name` of letters, digits, `_` and `-` in its entry {number}"
                ));
            }
            while sources.iter().any(|earlier| earlier.name == source.name) {
                source.name.push_str(&format!("-{number}"));
            }
            sources.push(source);
        }
        Ok(Self(sources))
    }
}

impl Setting for Sources {
    fn expected() -> String {
        "a list such as [{ path = \"web\", weight = 0.8 }, { path = \"code.jsonl\", weight = 0.2 }]"
            .into()
    }

    fn from_toml(value: &Value) -> Option<Self> {
        Self::parse(value).ok()
    }

    fn to_toml(&self) -> Value {
        let entry = |Source { path, name, weight, field, validation }: &Source| {
            let weight = if let [one] = weight[..] { one.to_toml() } else { weight.to_toml() };
            let values = [
                ("path", Some(path.to_toml())),
                ("name", Some(name.to_toml())),
                ("weight", Some(weight)),
                ("field", field.as_ref().map(Setting::to_toml)),
                ("validation", validation.as_ref().map(Setting::to_toml)),
            ];
            Value::Table(Table::from_iter(
                values.into_iter().filter_map(|(key, value)| Some((key.into(), value?))),
            ))
        };
        Value::Array(self.0.iter().map(entry).collect())
    }
}

/// The name of a file or folder, without its extensions.
fn name_of(path: &Path) -> String {
    let name = path.file_prefix().unwrap_or_default().to_string_lossy();
    name.replace(|letter| !is_in_names(letter), "_")
}

/// These can stand in the name of a column.
fn is_in_names(letter: char) -> bool {
    letter.is_alphanumeric() || "_-".contains(letter)
}

/// Reads `data.path`, which is needed unless there are `sources`.
pub(super) fn read_path(
    sources: &Option<Sources>,
    section: &mut Section,
    key: &'static str,
) -> PathBuf {
    if sources.is_none() {
        return section.required(key);
    }
    if section.optional::<PathBuf>(key).is_some() {
        section.refuse(key, "cannot be set together with `data.sources`, which takes its place");
    }
    PathBuf::new()
}

/// Reads `data.validation`. A folder's default is known only once it has been listed: it may have a
/// validation split.
pub(super) fn read_validation(
    path: &Path,
    section: &mut Section,
    key: &'static str,
) -> Option<Validation> {
    let is_one_file = !path.as_os_str().is_empty() && !path.is_dir();
    is_one_file.then_some(Validation::Fraction(USUAL_FRACTION)).read(section, key)
}

/// The corpora that `data.path`, `data.sources` and `data.validation` describe.
pub(super) struct Corpora {
    pub(super) sources: Vec<Source>,
    is_mixture: bool,
    /// Whether `data.validation` names one set for all sources.
    pub(super) has_common_validation: bool,
}

impl Corpora {
    pub(super) fn new(
        path: &Path,
        sources: &Option<Sources>,
        validation: &Option<Validation>,
    ) -> Self {
        let has_common_validation = matches!(validation, Some(Validation::File(_)));
        let only = || vec![Source { path: path.into(), ..Source::default() }];
        let mut all = sources.clone().map_or_else(only, |sources| sources.0);
        for source in all.iter_mut().filter(|it| has_common_validation || it.validation.is_none()) {
            source.validation.clone_from(validation);
        }
        Self { sources: all, is_mixture: sources.is_some(), has_common_validation }
    }

    /// Joins what has been loaded of each source.
    pub(super) fn mix(&self, mut parts: Vec<Loaded<Windows>>, device: &Device) -> Loaded<Windows> {
        if !self.is_mixture {
            return parts.remove(0);
        }
        let sets = |set_of: fn(&Loaded<Windows>) -> Option<Windows>| {
            let named = |(source, part): (&Source, _)| {
                Some((DataSource::new(&source.name, 0..0, source.weight.clone()), set_of(part)?))
            };
            Windows::mixed(self.sources.iter().zip(&parts).filter_map(named).collect(), device)
        };
        let train = sets(|part| Some(part.train.clone())).expect("there is a source");
        let validation = if self.has_common_validation {
            parts[0].validation.clone()
        } else {
            sets(|part| part.validation.clone())
        };
        let checksums = Vec::from_iter(parts.iter().flat_map(|part| part.checksum.to_le_bytes()));
        let mut mixed = Loaded::with_checksum(
            train,
            validation,
            parts[0].schema.clone(),
            crc32fast::hash(&checksums),
        );
        mixed.warnings.extend(self.leaks(&parts));
        for Loaded { schema, files, notes, warnings, .. } in parts {
            mixed.schema.outputs = mixed.schema.outputs.max(schema.outputs);
            mixed.files.extend(files);
            mixed = mixed.with_remarks(Remarks { notes, warnings });
        }
        mixed
    }

    /// A source leaves only its own validation files out, so another may train on them.
    fn leaks(&self, parts: &[Loaded<Windows>]) -> Vec<String> {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        let mut warnings = Vec::new();
        for Source { name, validation, .. } in
            self.sources.iter().filter(|_| !self.has_common_validation)
        {
            let Some(Validation::File(held_out)) = validation else { continue };
            let held_out = real(held_out);
            for (other, part) in self.sources.iter().zip(parts).filter(|it| it.0.name != *name) {
                if let Some(file) = part.files.iter().find(|it| real(it).starts_with(&held_out)) {
                    warnings.push(format!(
                        "the source `{}` trains on {}, which is the `validation` of `{name}`",
                        other.name,
                        file.display()
                    ));
                }
            }
        }
        warnings
    }
}
