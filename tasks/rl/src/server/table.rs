use std::sync::Arc;

use burn::tensor::{Device, TensorData};
use manynode_comm::State;
use manynode_kernels::Rows;
use manynode_store::weights::Weights;
use manynode_train::{Layout, Optimizer, Update};

use super::{Result, ServerError, TableKey};

/// One version of a table's weights. It never changes, and a clone shares its memory.
#[derive(Clone, Debug)]
pub struct Published {
    pub(super) version: u64,
    pub(super) layout: Arc<Layout>,
    pub(super) row: Rows,
}

#[derive(Clone, Default)]
pub(super) struct Table {
    pub(super) published: Option<Published>,
    pub(super) optimizer: Option<Arc<dyn Optimizer>>,
    pub(super) state: State,
    /// The optimizer's steps.
    pub(super) steps: u64,
    pub(super) is_frozen: bool,
}

impl Published {
    /// 1 for a table's first weights, and one more for each change.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The number of values.
    pub fn params(&self) -> usize {
        self.row.width()
    }

    /// A copy on the host.
    pub fn weights(&self) -> manynode_base::Result<Weights> {
        let values = self.row.to_vec()?;
        let mut weights = Weights::default();
        let tensor = |span: &manynode_train::Span| {
            (
                span.name.clone(),
                TensorData::new(values[span.columns.clone()].to_vec(), span.dims.clone()),
            )
        };
        weights.tensors = self.layout.spans().iter().map(tensor).collect();
        Ok(weights)
    }
}

impl Table {
    pub(super) fn set(
        &mut self,
        key: &TableKey,
        weights: &Weights,
        device: &Device,
    ) -> Result<u64> {
        self.require_thawed(key)?;
        let shapes =
            || weights.tensors.iter().map(|(name, data)| (name.clone(), data.shape().to_vec()));
        let (layout, version) = self.published.as_ref().map_or_else(
            || (Arc::new(Layout::of_tensors(shapes())), 1),
            |it| (it.layout.clone(), it.version + 1),
        );
        let row = as_row(key, weights, &layout, device)?;
        self.published = Some(Published { version, layout, row });
        Ok(version)
    }

    pub(super) fn apply(&mut self, key: &TableKey, gradients: &Weights) -> Result<u64> {
        self.require_thawed(key)?;
        let mut next = self.published.clone().ok_or_else(|| ServerError::Empty(key.clone()))?;
        let optimizer =
            self.optimizer.as_ref().ok_or_else(|| ServerError::NoOptimizer(key.clone()))?;
        let gradients = as_row(key, gradients, &next.layout, next.row.device())?;
        let lr = optimizer.learning_rate();
        // The row is shared with those who have read it, so the kernel writes a copy.
        optimizer.update(
            Update::new(
                &mut next.row,
                &gradients,
                self.state.scope("optimizer"),
                lr,
                self.steps + 1,
            )
            .of_model(&next.layout),
        )?;
        self.steps += 1;
        next.version += 1;
        Ok(self.published.insert(next).version)
    }

    fn require_thawed(&self, key: &TableKey) -> Result<()> {
        if self.is_frozen { Err(ServerError::Frozen(key.clone())) } else { Ok(()) }
    }
}

fn as_row(key: &TableKey, weights: &Weights, layout: &Layout, device: &Device) -> Result<Rows> {
    let is_extra = |name: &&String| layout.spans().iter().all(|span| span.name != **name);
    let mut problems: Vec<_> = weights
        .tensors
        .keys()
        .filter(is_extra)
        .map(|name| format!("`{name}` is extra, or empty"))
        .collect();
    let mut values = Vec::with_capacity(layout.width());
    for manynode_train::Span { name, dims, columns, .. } in layout.spans() {
        match weights.tensors.get(name) {
            None => problems.push(format!("`{name}` is missing")),
            Some(data) if data.shape().as_slice() != dims => problems.push(format!(
                "`{name}` has the shape {:?}, not {dims:?}",
                data.shape().as_slice()
            )),
            Some(data) if !data.dtype().is_float() => {
                problems.push(format!("`{name}` has the type {:?}", data.dtype()))
            }
            Some(data) => {
                values.extend(data.iter::<f32>());
                let is_finite =
                    values[values.len() - columns.len()..].iter().all(|value| value.is_finite());
                problems.extend((!is_finite).then(|| format!("`{name}` is not finite")));
            }
        }
    }
    problems.extend(weights.tensors.is_empty().then(|| "there are none".into()));
    if problems.is_empty() {
        Ok(Rows::from_values(1, &values, device).map_err(manynode_base::Error::from)?)
    } else {
        Err(ServerError::Mismatch(key.clone(), problems.join("; ")))
    }
}
