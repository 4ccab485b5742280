use std::path::Path;

use burn::tensor::{DType, Device, Tensor, TensorData};
use manynode_base::{Error, Result};
use manynode_control::Normaliser;
use manynode_train::{Pass, Precision, cast};

use crate::Networks;
use crate::policy_file::PolicyFile;
use crate::server::{ParameterServer, TableKey};

/// Networks that only play: it has no gradients and no optimizer state. It runs on the CPU, beside its
/// environments.
pub struct Actor<N> {
    networks: N,
    precision: Precision,
    /// The table and version that it last pulled.
    pulled: Option<(TableKey, u64)>,
    /// What observations are standardised by, if it has loaded a policy that has one.
    normaliser: Option<Normaliser>,
}

impl<N: Networks> Actor<N> {
    /// It keeps the weights, and computes, at this precision.
    pub fn new(networks: N, precision: Precision) -> Self {
        Self {
            networks: cast(networks.valid().to_device(&Device::flex()), precision),
            precision,
            pulled: None,
            normaliser: None,
        }
    }

    /// Its networks.
    pub fn networks(&self) -> &N {
        &self.networks
    }

    /// The version that it last pulled, or 0.
    pub fn version(&self) -> u64 {
        self.pulled.as_ref().map_or(0, |pulled| pulled.1)
    }

    /// Takes a table's weights unless it has that version of them, and returns the bytes that this cost.
    pub fn pull(&mut self, server: &ParameterServer, table: &TableKey) -> Result<u64> {
        let published = server.get(table)?;
        let current = Some((table.clone(), published.version()));
        if self.pulled == current {
            return Ok(0);
        }
        self.networks = published.weights()?.load_into(self.networks.clone())?;
        self.pulled = current;
        Ok(published.params() as u64 * self.precision.dtype().size() as u64)
    }

    /// Takes the weights alone from a safetensors file or a run's folder, with their normaliser. The file
    /// need not have a critic.
    pub fn load_policy(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let file = PolicyFile::read(path.as_ref())?;
        self.networks = file.load_into(self.networks.clone())?;
        self.normaliser = file.observations;
        self.pulled = None;
        Ok(())
    }

    /// The policy's outputs for one observation.
    pub fn act(&self, observation: &[f32]) -> Result<Vec<f32>> {
        let mut seen = observation.to_vec();
        standardise(&mut seen, self.normaliser.as_ref());
        self.run(N::policy, seen, 1)
    }

    pub(crate) fn run(
        &self,
        network: fn(&N, Tensor<2>, &Pass) -> Tensor<2>,
        inputs: Vec<f32>,
        rows: usize,
    ) -> Result<Vec<f32>> {
        let width = inputs.len() / rows;
        let pass = Pass::inference_at(self.precision);
        let inputs = Tensor::from_data(
            TensorData::new(inputs, [rows, width]),
            (&Device::flex(), DType::F32),
        );
        network(&self.networks, pass.cast(inputs), &pass).try_into_vec_as().map_err(Error::device)
    }

    /// Empty for discrete actions.
    pub(crate) fn log_deviation(&self) -> Result<Vec<f32>> {
        self.networks
            .log_deviation()
            .map_or(Ok(Vec::new()), |it| it.val().try_into_vec_as().map_err(Error::device))
    }
}

/// Standardised observations are cut to ±10.
pub(crate) fn standardise(values: &mut [f32], normaliser: Option<&Normaliser>) {
    if let Some(normaliser) = normaliser {
        normaliser.apply(values);
        values.iter_mut().for_each(|value| *value = value.clamp(-10.0, 10.0));
    }
}
