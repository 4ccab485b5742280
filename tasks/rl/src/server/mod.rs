//! A parameter server: versioned weights that many threads read and update.

mod storage;
mod table;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use burn::tensor::Device;

pub use self::table::Published;
use manynode_base::{Error, Key, require};
use manynode_store::weights::Weights;
use manynode_train::Optimizer;

use self::table::Table;

/// Names a table.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct TableKey {
    /// The name of its [`PolicySpec`].
    pub spec: String,
    /// The name of its policy there.
    pub policy: String,
}

/// Some policies, each with the probability that it is drawn.
#[derive(Clone)]
pub struct PolicySpec {
    name: String,
    policies: Vec<(String, f64)>,
    optimizer: Option<Arc<dyn Optimizer>>,
}

/// Why a parameter server refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// No such table has been created, or it has been removed.
    #[error("there is no table {0}")]
    Unknown(TableKey),
    /// The table has not been given weights.
    #[error("the table {0} has no weights yet")]
    Empty(TableKey),
    /// The table can no longer change.
    #[error("the table {0} is frozen")]
    Frozen(TableKey),
    /// Its spec was given no optimizer.
    #[error("the table {0} has no optimizer")]
    NoOptimizer(TableKey),
    /// The tensors have other names or shapes than the table's, or values that are not finite.
    #[error("the tensors do not fit the table {0}: {1}")]
    Mismatch(TableKey, String),
    /// A bad spec, a file or the device.
    #[error(transparent)]
    Other(#[from] Error),
}

type Result<T> = std::result::Result<T, ServerError>;
type Tables = BTreeMap<TableKey, Arc<Mutex<Table>>>;

/// Tables of weights on a device. Each has a lock of its own, and what a reader is given never changes.
pub struct ParameterServer {
    device: Device,
    tables: RwLock<Tables>,
}

impl TableKey {
    /// The table of `policy` in `spec`.
    pub fn new(spec: impl Into<String>, policy: impl Into<String>) -> Self {
        Self { spec: spec.into(), policy: policy.into() }
    }
}

impl std::fmt::Display for TableKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "({:?}, {:?})", self.spec, self.policy)
    }
}

impl From<ServerError> for Error {
    fn from(error: ServerError) -> Self {
        if let ServerError::Other(error) = error {
            error
        } else {
            Self::Contract(error.to_string())
        }
    }
}

impl PolicySpec {
    /// Refuses a policy that is named twice, and probabilities that are negative or do not add up to 1.
    pub fn new<S: Into<String>>(
        name: impl Into<String>,
        policies: impl IntoIterator<Item = (S, f64)>,
    ) -> manynode_base::Result<Self> {
        let policies: Vec<(String, f64)> =
            policies.into_iter().map(|(policy, it)| (policy.into(), it)).collect();
        let mut seen = std::collections::BTreeSet::new();
        for (policy, probability) in &policies {
            require(
                seen.insert(policy),
                "policies",
                "named once each",
                format!("`{policy}` twice"),
            )?;
            require(*probability >= 0.0, "policies", "of a probability of 0 or more", probability)?;
        }
        let total: f64 = policies.iter().map(|policy| policy.1).sum();
        require(
            (total - 1.0).abs() <= 1e-6,
            "policies",
            "of probabilities that add up to 1",
            format!("to {total}"),
        )?;
        Ok(Self { name: name.into(), policies, optimizer: None })
    }

    /// Sets the optimizer that each of its tables applies gradients with.
    #[must_use]
    pub fn optimizer(self, optimizer: impl Optimizer + 'static) -> Self {
        Self { optimizer: Some(Arc::new(optimizer)), ..self }
    }

    /// One of its policies, by their probabilities.
    pub fn draw(&self, key: Key) -> TableKey {
        TableKey::new(
            &self.name,
            &self.policies[key.pick(self.policies.iter().map(|policy| policy.1))].0,
        )
    }
}

impl ParameterServer {
    /// A server with no tables.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), tables: RwLock::default() }
    }

    /// Creates the spec's tables that do not exist yet, and returns the keys of all of them. Those that do
    /// stay as they are, but take the spec's optimizer if they have none.
    pub fn create_tables(&self, spec: &PolicySpec) -> Result<Vec<TableKey>> {
        spec.optimizer.iter().try_for_each(|optimizer| optimizer.check("optimizer"))?;
        let keys = Vec::from_iter(spec.policies.iter().map(|it| TableKey::new(&spec.name, &it.0)));
        let mut tables = self.write();
        for key in &keys {
            let mut table = lock(tables.entry(key.clone()).or_default());
            table.optimizer = table.optimizer.take().or_else(|| spec.optimizer.clone());
        }
        Ok(keys)
    }

    /// The keys of all tables, in order.
    pub fn keys(&self) -> Vec<TableKey> {
        self.read().keys().cloned().collect()
    }

    /// A table's weights as they are now.
    pub fn get(&self, key: &TableKey) -> Result<Published> {
        lock(&*self.table(key)?).published.clone().ok_or_else(|| ServerError::Empty(key.clone()))
    }

    /// The same, unless their version is `version` or older.
    pub fn get_if_newer(&self, key: &TableKey, version: u64) -> Result<Option<Published>> {
        Ok(Some(self.get(key)?).filter(|published| published.version() > version))
    }

    /// Replaces a table's weights, and returns their version. The first set the names and shapes.
    pub fn set(&self, key: &TableKey, weights: &Weights) -> Result<u64> {
        self.change(key, |table| table.set(key, weights, &self.device))
    }

    /// Takes a step of the table's optimizer on the device, and returns the new version.
    pub fn apply_gradients(&self, key: &TableKey, gradients: &Weights) -> Result<u64> {
        self.change(key, |table| table.apply(key, gradients))
    }

    /// Refuses every later change to a table's weights.
    pub fn freeze(&self, key: &TableKey) -> Result<()> {
        lock(&*self.table(key)?).is_frozen = true;
        Ok(())
    }

    /// Forgets a table.
    pub fn remove(&self, key: &TableKey) -> Result<()> {
        self.write().remove(key).map(drop).ok_or_else(|| ServerError::Unknown(key.clone()))
    }

    fn table(&self, key: &TableKey) -> Result<Arc<Mutex<Table>>> {
        self.read().get(key).cloned().ok_or_else(|| ServerError::Unknown(key.clone()))
    }

    /// Runs kernels under a table's lock.
    fn change(
        &self,
        key: &TableKey,
        work: impl FnOnce(&mut Table) -> Result<u64> + Send,
    ) -> Result<u64> {
        let table = self.table(key)?;
        manynode_train::with_lock(&table, &self.device, work)
    }

    fn read(&self) -> RwLockReadGuard<'_, Tables> {
        self.tables.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Tables> {
        self.tables.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A table changes only after the work on it has succeeded, so a panic cannot leave it torn.
fn lock(table: &Mutex<Table>) -> std::sync::MutexGuard<'_, Table> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}
