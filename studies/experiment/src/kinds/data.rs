//! Data of any kind, with its type hidden.

use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use burn::tensor::Device;
use manynode_base::settings::Section;
use manynode_base::{Error, Result};
use manynode_data::{DataKind, DataRequest, Examples, Loaded, Schema, Table, Tokenizer};
use manynode_models::{CnnConfig, MlpConfig};
use manynode_train::{Dataset, TrainerSettings, count_clients};

use super::ModelConfig;

/// The settings of `[data]` that belong to its kind.
#[derive(Clone)]
pub(crate) struct DataConfig(Arc<Load>);

type Load = dyn Fn(&DataRequest) -> Result<Data> + Send + Sync;

/// Data that has been loaded.
pub struct Data {
    /// A [`Sets`] of its type of batch.
    sets: Box<dyn Any + Send + Sync>,
    /// The training set again, for asking how it is dealt out.
    pub(crate) train: Arc<dyn Dealt>,
    /// Both sets again, if they are tables, which can be standardised anew.
    train_table: Option<Arc<Table>>,
    validation_table: Option<Arc<Table>>,
    /// What its inputs and outputs mean.
    pub schema: Schema,
    pub(crate) checksum: u32,
    pub(crate) notes: Vec<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) tokenizer: Option<Tokenizer>,
    /// Those of a corpus that are trained on.
    pub(crate) files: Vec<PathBuf>,
    /// The size of the training set.
    pub train_examples: usize,
    /// The size of the validation set.
    pub validation_examples: usize,
}

/// `data.mean` and `data.deviation`, which take the place of those of the training rows.
#[derive(Clone)]
pub(crate) struct Standardisation {
    pub(crate) mean: Vec<f64>,
    pub(crate) deviation: Vec<f64>,
}

impl Standardisation {
    pub(crate) fn read(section: &mut Section) -> Option<Self> {
        section.peek("mean").or(section.peek("deviation"))?;
        let mean: Vec<f64> = section.required("mean");
        let deviation: Vec<f64> = section.required("deviation");
        if !mean.iter().all(|it| it.is_finite()) {
            section.refuse("mean", "must be finite");
        }
        if deviation.len() != mean.len() || !deviation.iter().all(|&it| it > 0.0 && it.is_finite())
        {
            section.refuse("deviation", "must have a number above 0 for each of `data.mean`");
        }
        Some(Self { mean, deviation })
    }
}

/// A data set of any type of batch.
pub(crate) trait Dealt: Send + Sync {
    fn clients(&self) -> Option<usize>;
    fn shard_sizes(&self, settings: &TrainerSettings) -> Result<Vec<usize>>;
}

impl<D: Dataset> Dealt for D {
    fn clients(&self) -> Option<usize> {
        count_clients(self)
    }

    fn shard_sizes(&self, settings: &TrainerSettings) -> Result<Vec<usize>> {
        settings.shard_sizes(self)
    }
}

pub(super) struct Sets<Batch> {
    pub(super) train: Arc<dyn Dataset<Batch = Batch>>,
    pub(super) validation: Option<Arc<dyn Dataset<Batch = Batch>>>,
}

impl DataConfig {
    pub(crate) fn new(kind: impl DataKind) -> Self {
        Self(Arc::new(move |request: &DataRequest| kind.load_for(request).map(Data::new)))
    }

    pub(crate) fn load(&self, request: &DataRequest) -> Result<Data> {
        self.0(request)
    }
}

impl Data {
    fn new<D: Dataset + 'static>(loaded: Loaded<D>) -> Self {
        let Loaded {
            train, validation, schema, checksum, notes, warnings, tokenizer, files, ..
        } = loaded;
        let train = Arc::new(train);
        let validation = validation.map(Arc::new);
        let as_table = |set: Arc<D>| (set as Arc<dyn Any + Send + Sync>).downcast().ok();
        Self {
            train_examples: train.examples(),
            validation_examples: validation.as_ref().map_or(0, |set| set.examples()),
            train_table: as_table(train.clone()),
            validation_table: validation.clone().and_then(as_table),
            sets: Box::new(Sets::<D::Batch> {
                train: train.clone(),
                validation: validation.map(|set| set as Arc<dyn Dataset<Batch = D::Batch>>),
            }),
            train,
            schema,
            checksum,
            notes,
            warnings,
            tokenizer,
            files,
        }
    }

    /// Targets are standardised only for the models whose last layer is known, since it takes them back
    /// to their units when the model is saved.
    pub(crate) fn fit_to(&mut self, model: &ModelConfig) {
        if model.as_kind::<MlpConfig>().is_none() && model.as_kind::<CnnConfig>().is_none() {
            self.schema.target_scale = None;
        }
    }

    /// Its sets, for a model that takes this type of batch.
    pub(super) fn sets<Batch: 'static>(&self) -> Result<&Sets<Batch>> {
        self.sets.downcast_ref().ok_or_else(DataRequest::mismatch)
    }

    /// Gives the inputs the form in which a model was trained.
    pub(crate) fn standardise(&mut self, like: &Standardisation, device: &Device) -> Result<()> {
        let (given, needed) = (like.mean.len(), self.schema.mean.len());
        if given != needed {
            let problem = format!(
                "has {given} values, and the data has {needed} to standardise: the model was trained on other columns, or with another `data.normalize`"
            );
            return Err(Error::setting("data.mean", problem));
        }
        let own = self.schema.clone();
        self.schema.mean.clone_from(&like.mean);
        self.schema.deviation.clone_from(&like.deviation);
        if own == self.schema {
            return Ok(());
        }
        let (Some(train), Some(sets)) =
            (&mut self.train_table, self.sets.downcast_mut::<Sets<Examples>>())
        else {
            return Err(Error::setting(
                "data.mean",
                "is not that of the data, and only a `Table` can be standardised anew",
            ));
        };
        let convert = |table: &Table| Arc::new(table.restandardised(&own, &self.schema, device));
        *train = convert(train);
        sets.train = train.clone();
        self.train = train.clone();
        if let Some(validation) = &mut self.validation_table {
            *validation = convert(validation);
            sets.validation = Some(validation.clone());
        }
        Ok(())
    }
}
