//! Works off the backlog of nodes that all hold the same model, with one replica of it.

use manynode_base::Result;
use manynode_comm::Network;
use manynode_kernels::{Group, Rows, Storage, all_reduce};

use super::gradients::Workers;
use crate::fleet::{Outing, Turn};
use crate::{Fleet, Model};

impl<M: Model> Workers<M> {
    /// Takes `turns` on the first node's weights, and gives the result to all.
    pub(super) fn step_one_replica(
        &self,
        fleet: &mut Fleet,
        network: &Network,
        turns: &[Turn],
    ) -> Result<()> {
        let waiting = fleet.params.waiting().expect("only nodes that wait share a replica").clone();
        let mut outing = Outing::of(fleet);
        let mut replica = outing.group(0..1)?.brought()?;
        replica.make_gradients()?;
        for turn in turns {
            replica.go_to(turn)?;
            self.step_with_mean(&mut replica, outing.fleet(), &turn.exact_mean(network)?)?;
        }
        outing.welcome_as_all(replica, &waiting)?;
        outing.end()
    }

    /// Adds up the gradients in the order of an all-reduce. `fleet` gets each node's loss and norm.
    fn step_with_mean(&self, replica: &mut Fleet, fleet: &mut Fleet, mean: &Group) -> Result<()> {
        let mut sum = replica.gradients.zeros_like(1)?;
        let mut norms = vec![0.0; fleet.nodes()];
        for &(node, weight) in &mean.sources {
            replica.stand_for(node);
            self.compute_gradients(replica, &[node])?;
            fleet.losses.store(node, &replica.losses)?;
            norms[node] = replica.own_norms()?[0];
            sum.combine(1.0, weight, &replica.gradients)?;
        }
        let division = Group { sources: vec![(0, 1.0)], targets: vec![0], ..*mean };
        all_reduce(&mut sum, &division.into())?;

        // A gradient is as finite and as long as its norm, so the guard can judge that in its place.
        let as_rows = |norms: &[f32]| Rows::from_values(norms.len(), norms, &self.device);
        fleet.guard.inspect(&mut as_rows(&norms)?, &fleet.losses, replica.step)?;
        replica.guard = fleet.guard.part(0..1)?;
        replica.guard.unscale(&mut sum)?;
        replica.gradients = sum;
        replica.local_step()?;
        if let Some(max_norm) = fleet.inner.clip_norm {
            norms.fill(replica.guard.norms()?[0]);
            fleet.guard.clip(&as_rows(&norms)?, max_norm)?;
        }
        Ok(())
    }
}
