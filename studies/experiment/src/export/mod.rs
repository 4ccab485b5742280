//! Writes a run's language model for Hugging Face's libraries.

mod folder;
mod shards;

use std::path::Path;

use burn::tensor::DType;
use manynode_base::{Error, Result};
use manynode_models::hugging_face::{Base, Exporter, Published, tokenizer_files, without_adapters};
use manynode_store::Folder;
use manynode_train::weights::Weights;
use manynode_train::{Precision, setters};
use serde::Serialize;

use self::folder::{ExportFolder, Files, whole};
use self::shards::weight_files;
use crate::SavedRun;
use crate::heritage::Heritage;
use crate::initial_weights::{INIT_CHECKSUM, read_weights};
use crate::model_note::ModelNote;
use crate::saved_model::SavedModel;

/// The subfolder for an adapter's base, if that has not been published.
const OWN_BASE: &str = "base";

/// How [`SavedRun::export`] writes a model. The default is the whole model in `f32`, into new files of at most 5 GB.
#[derive(Clone, Copy, Debug)]
pub struct Export {
    adapter: bool,
    overwrite: bool,
    dtype: Precision,
    shard_bytes: usize,
}

impl Default for Export {
    fn default() -> Self {
        Self { adapter: false, overwrite: false, dtype: Precision::F32, shard_bytes: 5_000_000_000 }
    }
}

/// What [`SavedRun::export`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    pub out: String,
    /// The names of the files in it.
    pub files: Vec<String>,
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
const GENERATION: &str = "generation_config.json";

impl Export {
    setters! {
        /// Sets whether only the adapters of LoRA are written, for PEFT.
        adapter: bool,
        /// Sets whether an earlier export in the folder is replaced.
        overwrite: bool,
        /// Sets the type of the tensors: `F32` or `Bf16`.
        dtype: Precision,
        /// Sets the bytes of tensors above which a model is cut into several files.
        shard_bytes: usize,
    }
}

impl SavedRun {
    /// Writes its language model into a folder that `transformers` or PEFT loads, as `manynode export` does.
    pub fn export(&self, out: impl AsRef<Path>, export: Export) -> Result<Exported> {
        let out = out.as_ref();
        let mut model = self.saved_model()?;
        let base = model.take_base(&self.folder)?;
        let init = model.config.init.as_deref();
        if init
            .into_iter()
            .chain(base.name.as_deref().map(Path::new))
            .any(|it| is_in_folder(it, out))
        {
            return Err(Error::input(out, "holds the run's `model.init`; choose another --out"));
        }
        let weights = std::mem::take(&mut model.weights);
        let writer = Writer { model: &model, base: &base, out, export };
        let (form, Contents { files, params }) = if export.adapter {
            (ADAPTER, writer.adapter(weights)?)
        } else {
            (MODEL, writer.whole_model(weights)?)
        };
        ExportFolder::open(out)?.replace(&files, form, export.overwrite)?;
        Ok(Exported { out: out.display().to_string(), files: files.into_keys().collect(), params })
    }
}

impl SavedModel {
    /// What it has from a published model. An older run kept nothing, so its `model.init` is read again.
    fn take_base(&mut self, run: &Folder) -> Result<Base> {
        let note = ModelNote::of(&self.weights);
        if let Some(note) = note.filter(|note| note.base.is_some() || self.config.init.is_none()) {
            return Ok(note.base.unwrap_or_default());
        }
        let checksum = run.identity().remove(INIT_CHECKSUM);
        let is_unchanged = |it: &Weights| checksum.is_none_or(|was| was == it.checksum());
        let initial = self.config.init.as_deref().and_then(|init| read_weights(init).ok());
        let Some(initial) = initial.filter(is_unchanged) else { return Ok(Base::default()) };
        let heritage = Heritage::of(&self.config, &initial, self.tokenizer.as_ref())?;
        let heritage = heritage.unwrap_or_default();
        heritage.complete(&mut self.weights);
        Ok(heritage.base)
    }
}

struct Writer<'a> {
    model: &'a SavedModel,
    base: &'a Base,
    out: &'a Path,
    export: Export,
}

struct Contents {
    files: Files,
    params: usize,
}

impl Writer<'_> {
    fn exporter(&self) -> Result<Exporter<'_>> {
        let Some(family) = self.model.config.model.family() else {
            return Err(Error::setting("model.kind", "must be a family of decoders for an export"));
        };
        Exporter::new(family, self.model.schema.outputs)
    }

    fn whole_model(&self, weights: Weights) -> Result<Contents> {
        let model = self.exporter()?.model(weights, self.model.tokenizer.as_ref(), self.base)?;
        self.contents(model, MODEL)
    }

    /// An adapter is right on one model only. If that is nowhere to be loaded from, it comes along.
    fn adapter(&self, weights: Weights) -> Result<Contents> {
        if let Some(name) = &self.base.name {
            return self.contents(self.exporter()?.adapter(weights, name)?, ADAPTER);
        }
        let out = std::path::absolute(self.out).map_err(|error| Error::input(self.out, error))?;
        let adapter =
            self.exporter()?.adapter(weights.clone(), &out.join(OWN_BASE).to_string_lossy())?;
        let mut contents = self.contents(adapter, ADAPTER)?;
        let base = self.whole_model(without_adapters(weights))?.files;
        contents
            .files
            .extend(base.into_iter().map(|(name, file)| (format!("{OWN_BASE}/{name}"), file)));
        Ok(contents)
    }

    fn contents(&self, published: Published, form: Form) -> Result<Contents> {
        let Published { mut config, generation, mut weights } = published;
        let (dtype, torch_dtype) = match self.export.dtype {
            Precision::F32 => (DType::F32, "float32"),
            Precision::Bf16 => (DType::BF16, "bfloat16"),
            other => {
                return Err(Error::setting(
                    "--dtype",
                    format!("must be f32 or bf16, not {}", other.name()),
                ));
            }
        };
        weights.convert(|_| Some(dtype));
        let params = weights.tensors.values().map(|tensor| tensor.num_elements()).sum();
        // PEFT reads no shards.
        let mut shard_bytes = usize::MAX;
        if form.config == MODEL.config {
            config["torch_dtype"] = torch_dtype.into();
            shard_bytes = self.export.shard_bytes;
        }

        let SavedModel { schema, tokenizer, .. } = self.model;
        let texts = tokenizer_files(tokenizer.as_ref(), schema, self.base).into_iter();
        let mut files: Files = texts.map(|(name, text)| (name, whole(text))).collect();
        files.extend(weight_files(weights, form.weights, shard_bytes, self.out)?);
        files.insert(form.config.into(), whole(format!("{config:#}\n")));
        if let Some(generation) = generation {
            files.insert(GENERATION.into(), whole(format!("{generation:#}\n")));
        }
        Ok(Contents { files, params })
    }
}

/// Whether `model` is this folder, or a file in it.
fn is_in_folder(model: &Path, folder: &Path) -> bool {
    let own = model.parent().filter(|_| model.is_file()).unwrap_or(model);
    folder.exists() && own.canonicalize().ok() == folder.canonicalize().ok()
}
