//! Writes a run's language model for Hugging Face's libraries.

use std::path::Path;

use manynode_engine::durable::{create_folder, write_atomically};
use manynode_engine::weights::FILE_NAMES;
use manynode_engine::{Error, Result, setters};
use manynode_report::Folder;
use manynode_tasks::hub;
use manynode_tasks::models::hugging_face::{Family, Published, tokenizer_files};
use serde::Serialize;

use crate::{LanguageModel, SavedRun};

/// How [`SavedRun::export`] writes a model. The default is the whole model, into new files.
#[derive(Clone, Copy, Debug, Default)]
pub struct Export {
    adapter: bool,
    overwrite: bool,
}

/// What [`SavedRun::export`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    pub out: String,
    /// The names of the files in it.
    pub files: Vec<&'static str>,
    /// The values in the tensors.
    pub params: usize,
}

/// The names of the two files of a model, or of an adapter.
#[derive(Clone, Copy)]
struct Form {
    config: &'static str,
    weights: &'static str,
}

const MODEL: Form = Form { config: "config.json", weights: "model.safetensors" };
const ADAPTER: Form = Form { config: "adapter_config.json", weights: "adapter_model.safetensors" };

/// Those that `transformers` would take for the model's tokenizer.
const TOKENIZER: [&str; 3] = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"];

impl Export {
    setters! {
        /// Sets whether only the adapters of LoRA are written, for PEFT.
        adapter: bool,
        /// Sets whether an earlier export in the folder is replaced.
        overwrite: bool,
    }

    fn form(self) -> Form {
        if self.adapter { ADAPTER } else { MODEL }
    }

    /// Refuses a folder in which `files` would replace something, or be loaded together with it.
    fn require_room(self, out: &Path, files: &[&str]) -> Result<()> {
        let folder = Folder::at(out);
        if out.exists() && !out.is_dir() {
            return Err(Error::input(out, "is a file; choose a folder with --out"));
        }
        if folder.holds_run() {
            return Err(Error::input(out, "holds a run; choose another --out"));
        }
        let mut others =
            [MODEL.config, ADAPTER.config].into_iter().chain(TOKENIZER).chain(FILE_NAMES);
        if let Some(name) = others.find(|name| folder.has(name) && !files.contains(name)) {
            let problem =
                format!("holds {name}, which belongs to another model; choose another --out");
            return Err(Error::input(out, problem));
        }
        match files.iter().find(|name| folder.has(name) && !self.overwrite) {
            Some(name) => {
                let problem =
                    format!("holds {name} already; choose another --out, or pass --overwrite");
                Err(Error::input(out, problem))
            }
            None => Ok(()),
        }
    }
}

impl SavedRun {
    /// Writes its GPT or Llama into a folder that `transformers` or PEFT loads, as `manynode export` does.
    pub fn export(&self, out: impl AsRef<Path>, export: Export) -> Result<Exported> {
        let out = out.as_ref();
        let LanguageModel { config, weights, schema, tokenizer } = self.language_model()?;
        if config.init.as_deref().is_some_and(|init| is_in_folder(init, out)) {
            return Err(Error::input(out, "holds the run's `model.init`; choose another --out"));
        }
        let model = &config.model;
        let Some(family) = model.as_kind().map(Family::Gpt).or(model.as_kind().map(Family::Llama))
        else {
            return Err(Error::setting("model.kind", "must be gpt or llama for an export"));
        };
        let Published { config: description, weights } = if export.adapter {
            let base = config.init.as_deref().map(name_of_base);
            family.adapter(weights, base.as_deref())?
        } else {
            family.model(weights, &schema)?
        };

        let form = export.form();
        let mut files = tokenizer.map(|it| tokenizer_files(&it, &schema)).unwrap_or_default();
        files.push((form.weights, weights.bytes_for_transformers(&out.join(form.weights))?));
        // It comes last, so that a folder whose export was cut short does not load.
        files.push((form.config, format!("{description:#}\n").into()));
        let names: Vec<_> = files.iter().map(|(name, _)| *name).collect();
        export.require_room(out, &names)?;

        create_folder(out).map_err(|error| Error::output(out, error))?;
        for (name, bytes) in &files {
            write_atomically(&out.join(name), bytes)?;
        }
        let params = weights.tensors.values().map(|tensor| tensor.num_elements()).sum();
        Ok(Exported { out: out.display().to_string(), files: names, params })
    }
}

/// Whether `model` is this folder, or a file in it.
fn is_in_folder(model: &Path, folder: &Path) -> bool {
    let own = model.parent().filter(|_| model.is_file()).unwrap_or(model);
    folder.exists() && own.canonicalize().ok() == folder.canonicalize().ok()
}

/// What `from_pretrained` takes for the model of `model.init`: its name on the hub, or its folder.
fn name_of_base(init: &Path) -> String {
    let folder = init.parent().filter(|_| init.is_file()).unwrap_or(init).to_string_lossy();
    folder.strip_prefix(hub::PREFIX).unwrap_or(&folder).into()
}
