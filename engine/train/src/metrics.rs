use std::collections::BTreeMap;

use manynode_store::History;

use crate::Spread;

type Figure = fn(&Record) -> Option<f64>;

/// The columns that every run has.
const COLUMNS: &[(&str, Figure)] = &[
    ("step", |it| Some(it.step as f64)),
    ("train_loss", |it| it.of_training(it.train_loss)),
    ("val_loss", |it| it.evaluation.as_ref()?.val_loss),
    ("val_accuracy", |it| it.evaluation.as_ref()?.val_accuracy),
    ("local_val_loss", |it| it.evaluation.as_ref()?.local_val_loss),
    ("local_val_accuracy", |it| it.evaluation.as_ref()?.local_val_accuracy),
    ("consensus_distance", |it| Some(it.evaluation.as_ref()?.consensus_distance)),
    ("correlation", |it| it.evaluation.as_ref()?.correlation),
    ("bytes_sent", |it| Some(it.bytes_sent as f64)),
    ("sim_seconds", |it| Some(it.sim_seconds)),
    ("lr", |it| it.of_training(it.lr)),
    ("grad_norm", |it| it.of_training(it.grad_norm)),
    ("skipped_steps", |it| Some(it.skipped_steps as f64)),
    ("loss_scale", |it| it.loss_scale),
    ("live_nodes", |it| Some(it.live_nodes as f64)),
    ("staleness", |it| it.staleness),
    ("distance_before_exchange", |it| it.evaluation.as_ref()?.distance_before_exchange),
    ("collection_seconds", |it| Some(it.collection_seconds)),
    ("collection_bytes", |it| Some(it.collection_bytes as f64)),
];
/// The columns that only a run with clients has.
const CLIENT_COLUMNS: [&str; 5] = [
    "client_accuracy_mean",
    "client_accuracy_std",
    "client_accuracy_p10",
    "client_accuracy_median",
    "client_accuracy_p90",
];

/// What the column of a source's validation loss starts with.
pub(crate) const SOURCE_LOSS: &str = "val_loss_";
/// The same for the load of experts.
pub(crate) const EXPERT_LOAD: &str = "expert_load_";

/// The state of a run after one logged step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Record {
    /// The steps that each node has taken.
    pub step: u64,
    /// The mean over the working nodes of this step's loss, before the update.
    pub train_loss: f64,
    /// The inner optimizer's learning rate in this step.
    pub lr: f64,
    /// The mean over nodes of this step's gradient norm.
    pub grad_norm: f64,
    /// The bytes that all nodes together have sent so far.
    pub bytes_sent: u64,
    /// The simulated time at which the last node finished this step, not counting one whose work will be
    /// given up. It never falls.
    pub sim_seconds: f64,
    /// What forming the mean model would add to `sim_seconds`: one uncompressed all-reduce among the live
    /// nodes, or nothing if they or a server hold that model.
    pub collection_seconds: f64,
    /// What it would add to `bytes_sent`.
    pub collection_bytes: u64,
    /// The steps so far that were skipped because they were not finite.
    pub skipped_steps: u64,
    /// The factor on the next step's loss, under half precision.
    pub loss_scale: Option<f64>,
    /// The nodes that are not down.
    pub live_nodes: usize,
    /// Under an asynchronous strategy, how many other contributions the server has received, on average
    /// so far, between a node's start and its own.
    pub staleness: Option<f64>,
    /// Present when the step was also evaluated.
    pub evaluation: Option<Evaluation>,
    /// What observers have [measured](crate::Observer::measure) in this step.
    pub metrics: BTreeMap<String, f64>,
}

/// How good the models are and how far apart. Losses need a validation set, and accuracies also a
/// model that counts its correct answers.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// The validation loss of the mean of the nodes.
    pub val_loss: Option<f64>,
    /// Its accuracy, from 0 to 1.
    pub val_accuracy: Option<f64>,
    /// Its accuracy on each [client](crate::Dataset::client) of the validation set, if that has clients.
    pub client_accuracy: Option<Spread>,
    /// The validation loss of the first live node's own model.
    pub local_val_loss: Option<f64>,
    /// Its accuracy, from 0 to 1.
    pub local_val_accuracy: Option<f64>,
    /// The root mean square of the nodes' Euclidean distances from their mean.
    pub consensus_distance: f64,
    /// That distance at the start of the latest step that ended with an exchange, if one has.
    pub distance_before_exchange: Option<f64>,
    /// The Pearson correlation between two nodes' parameters, averaged over all pairs.
    pub correlation: Option<f64>,
    /// Further figures of the mean of the nodes, by the name of their column, such as `val_loss_NAME` for
    /// each [source](crate::Dataset::sources). They are among a record's `metrics` too.
    pub figures: BTreeMap<String, f64>,
}

impl Record {
    /// The names of the columns that every run has.
    pub(crate) fn columns() -> Vec<&'static str> {
        COLUMNS.iter().map(|&(name, _)| name).collect()
    }

    /// Its figures under their names in `metrics.csv`, with `None` for those that this step lacks.
    pub fn figures(&self) -> Vec<(&str, Option<f64>)> {
        let built_in = COLUMNS.iter().map(|&(name, figure)| (name, figure(self)));
        let own = self.metrics.iter().map(|(name, &value)| (name.as_str(), Some(value)));
        built_in.chain(self.of_clients()).chain(own).collect()
    }

    /// Whether a column of this name is none that an observer has added.
    pub(crate) fn is_built_in(name: &str) -> bool {
        COLUMNS.iter().any(|&(column, _)| column == name) || CLIENT_COLUMNS.contains(&name)
    }

    /// Step 0 has been evaluated, but has trained nothing.
    fn of_training(&self, figure: f64) -> Option<f64> {
        (self.step > 0).then_some(figure)
    }

    fn of_clients(&self) -> Vec<(&str, Option<f64>)> {
        let spread = self.evaluation.as_ref().and_then(|it| it.client_accuracy);
        let Some(Spread { mean, std, p10, median, p90 }) = spread else { return Vec::new() };
        CLIENT_COLUMNS.into_iter().zip([mean, std, p10, median, p90].map(Some)).collect()
    }

    pub(crate) fn from_history(history: &History, row: usize) -> Self {
        let value = |name: &str| history.get(row, name);
        let own = history.columns().iter().filter(|name| !Self::is_built_in(name));
        let number = |name| value(name).unwrap_or_default();
        let client_accuracy = value(CLIENT_COLUMNS[0]).map(|_| {
            let [mean, std, p10, median, p90] = CLIENT_COLUMNS.map(number);
            Spread { mean, std, p10, median, p90 }
        });
        let metrics =
            BTreeMap::from_iter(own.filter_map(|name| Some((name.clone(), value(name)?))));
        let mut figures = metrics.clone();
        figures.retain(|name, _| name.starts_with(SOURCE_LOSS) || name.starts_with(EXPERT_LOAD));
        Self {
            step: number("step") as u64,
            train_loss: number("train_loss"),
            lr: number("lr"),
            grad_norm: number("grad_norm"),
            bytes_sent: number("bytes_sent") as u64,
            sim_seconds: number("sim_seconds"),
            collection_seconds: number("collection_seconds"),
            collection_bytes: number("collection_bytes") as u64,
            skipped_steps: number("skipped_steps") as u64,
            loss_scale: value("loss_scale"),
            live_nodes: number("live_nodes") as usize,
            staleness: value("staleness"),
            metrics,
            evaluation: value("consensus_distance").map(|consensus_distance| Evaluation {
                val_loss: value("val_loss"),
                val_accuracy: value("val_accuracy"),
                client_accuracy,
                local_val_loss: value("local_val_loss"),
                local_val_accuracy: value("local_val_accuracy"),
                consensus_distance,
                distance_before_exchange: value("distance_before_exchange"),
                correlation: value("correlation"),
                figures,
            }),
        }
    }
}
