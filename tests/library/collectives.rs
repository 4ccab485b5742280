//! What each collective moves, and what it is charged.

use std::sync::{Arc, Mutex};

use manynode::prelude::*;
use manynode::{AllReduce, Mask, Result, Rows};
use manynode_testkit::{Test, assert_close, tests};

use crate::fixtures::{PARAMS, assert_refused, strategies, trainer};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: each_collective_moves_its_data_and_costs_what_its_formula_says;
        Cpu: a_collective_waits_for_its_slowest_member_and_runs_at_its_slowest_link,
        a_collective_in_the_background_overlaps_with_computing,
        one_node_pays_nothing,
        diloco_sends_one_hth_of_ddp_and_sparta_what_its_masks_select,
        a_misused_collective_is_an_error,
    ]
}

type Act = fn(&mut Rows, &mut dyn Collectives, u64) -> Result<()>;

/// A strategy that acts on a buffer in which all 250 values of node `k` are `k + 1`.
struct Script(Act, Arc<Mutex<Vec<f32>>>);

impl Strategy for Script {
    fn step(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        let mut rows = Rows::zeros(fleet.nodes(), 250, fleet.params.device())?;
        rows.write(&(1..=fleet.nodes()).flat_map(|value| [value as f32; 250]).collect::<Vec<_>>())?;
        self.0(&mut rows, network, fleet.step_number())?;
        *self.1.lock().unwrap() = rows.to_vec()?.into_iter().step_by(250).collect();
        Ok(())
    }
}

/// A payload of 1,000 bytes takes 2 s, a message 0.25 s, and a step no time.
fn cluster() -> Cluster {
    Cluster::default().bandwidth(500.0).latency(0.25).step_time(0.0)
}

/// The first value of each row, the bytes and the seconds after `steps` steps on five nodes.
fn act(act: Act, cluster: Cluster, steps: u64, device: &Device) -> Result<(Vec<f32>, u64, f64)> {
    let values = Arc::default();
    let last = trainer(Script(act, Arc::clone(&values)), device)
        .nodes(5)
        .steps(steps)
        .cluster(cluster)
        .train()?
        .last;
    Ok((values.lock().unwrap().clone(), last.bytes_sent, last.sim_seconds))
}

fn each_collective_moves_its_data_and_costs_what_its_formula_says(device: &Device) {
    let check =
        |name: &str, script: Act, cluster: Cluster, values: &[f32], bytes: u64, seconds: f64| {
            let result = act(script, cluster, 1, device).unwrap();
            assert_close(name, &result.0, values, 1e-6);
            assert_eq!(result.1, bytes, "{name}");
            assert_close(name, &[result.2], &[seconds], 1e-12);
        };
    let mean: Act = |rows, network, _| network.all_reduce(rows, &Exchange::everyone());
    check("ring", mean, cluster(), &[3.0; 5], 8000, 8.0 * 0.25 + 1.6 * 2.0);
    check(
        "tree",
        mean,
        cluster().all_reduce(AllReduce::Tree),
        &[3.0; 5],
        8000,
        6.0 * 0.25 + 2.0 * 2.0,
    );

    let sums: Act = |rows, network, _| {
        network.all_reduce(rows, &Exchange::within(vec![vec![0, 4], vec![1, 2, 3]]).sum())
    };
    check(
        "groups",
        sums,
        cluster(),
        &[6.0, 9.0, 9.0, 9.0, 6.0],
        2000 + 4000,
        4.0 * 0.25 + 4.0 / 3.0 * 2.0,
    );
    let weighted: Act = |rows, network, _| {
        network
            .all_reduce(rows, &Exchange::among([0, 1]).weighted(vec![3.0, 1.0]).payload_bytes(100))
    };
    check("weighted", weighted, cluster(), &[1.25, 1.25, 3.0, 4.0, 5.0], 200, 2.0 * 0.25 + 0.2);
    let masked: Act = |rows, network, _| {
        network.all_reduce(rows, &Exchange::everyone().masked(Mask::listed(0..25)))
    };
    check("masked", masked, cluster(), &[3.0; 5], 800, 8.0 * 0.25 + 1.6 * 0.2);
    let reduced: Act =
        |rows, network, _| network.reduced(rows, &Exchange::everyone()).map(|mean| *rows = mean);
    check("reduced", reduced, cluster(), &[3.0], 8000, 8.0 * 0.25 + 1.6 * 2.0);

    let gather: Act =
        |rows, network, _| network.all_gather(rows, &Exchange::among(1..5)).map(|all| *rows = all);
    check("all-gather", gather, cluster(), &[0.0, 2.0, 3.0, 4.0, 5.0], 12_000, 3.0 * (0.25 + 2.0));
    let broadcast: Act = |rows, network, _| network.broadcast(rows, 1, &Exchange::everyone());
    check("broadcast", broadcast, cluster(), &[2.0; 5], 4000, 3.0 * (0.25 + 2.0));
    let send: Act = |rows, network, _| network.send(rows, 4, 0, &Exchange::everyone());
    check("send", send, cluster(), &[5.0, 2.0, 3.0, 4.0, 5.0], 1000, 0.25 + 2.0);

    let scatter: Act = |rows, network, _| network.reduce_scatter(rows, &Exchange::everyone());
    let (values, bytes, seconds) = act(scatter, cluster(), 1, device).unwrap();
    assert_eq!((values[0], bytes), (3.0, 4000));
    assert_close("reduce-scatter", &[seconds], &[4.0 * (0.25 + 0.4)], 1e-12);
}

fn a_collective_waits_for_its_slowest_member_and_runs_at_its_slowest_link(device: &Device) {
    let cluster = Cluster::default()
        .step_time(vec![1.0, 3.0, 1.0, 1.0, 1.0])
        .bandwidth(vec![100.0, 500.0, 500.0, 1.0, 1.0])
        .latency(vec![0.25, 0.25, 0.5, 9.0, 9.0]);
    let mean: Act = |rows, network, _| network.all_reduce(rows, &Exchange::among(0..3));
    let seconds = act(mean, cluster, 2, device).unwrap().2;
    assert_close("seconds", &[seconds], &[2.0 * (3.0 + 4.0 * 0.5 + 4.0 / 3.0 * 10.0)], 1e-12);
}

fn a_collective_in_the_background_overlaps_with_computing(device: &Device) {
    let script: Act = |rows, network, step| match step {
        1 => network.all_reduce(rows, &Exchange::everyone().in_background("mean")),
        3 => network.wait("mean"),
        _ => Ok(()),
    };
    // The all-reduce takes 5.2 s: longer than two short steps, and shorter than two long ones.
    let seconds = [1.0, 3.0]
        .map(|step_time| act(script, cluster().step_time(step_time), 3, device).unwrap().2);
    assert_close("seconds", &seconds, &[6.2, 9.0], 1e-12);
}

fn one_node_pays_nothing(device: &Device) {
    for (name, strategy) in strategies().into_iter().filter(|(name, _)| *name != "islands") {
        let last = trainer(strategy, device)
            .nodes(1)
            .cluster(cluster().step_time(0.5))
            .train()
            .unwrap()
            .last;
        assert_eq!((last.bytes_sent, last.sim_seconds), (0, 6.0), "{name}");
    }
}

fn diloco_sends_one_hth_of_ddp_and_sparta_what_its_masks_select(device: &Device) {
    fn bytes(strategy: impl Strategy + 'static, device: &Device) -> u64 {
        trainer(strategy, device).eval_every(1).train().unwrap().last.bytes_sent
    }
    let one_all_reduce = 2 * 2 * 4 * PARAMS as u64;
    assert_eq!(bytes(Ddp::new(), device), 12 * one_all_reduce);
    assert_eq!(bytes(Diloco::new(4), device), 3 * one_all_reduce);
    assert_eq!(bytes(FedAvg::new(5), device), 2 * one_all_reduce);
    assert_eq!(bytes(Sparta::new(Selection::Partitioned(0.34)), device), 4 * one_all_reduce);
    assert_eq!(
        bytes(Sparta::new(Selection::Shuffled(0.34)).then(Diloco::new(4)), device),
        7 * one_all_reduce
    );
}

fn a_misused_collective_is_an_error(device: &Device) {
    let cases: [(Act, &str); 4] = [
        (|rows, network, _| network.all_reduce(rows, &Exchange::among([0, 5])), "rows below 5"),
        (
            |rows, network, _| network.all_reduce(&mut rows.zeros_like(2)?, &Exchange::everyone()),
            "needs 5 rows",
        ),
        (|rows, network, _| network.broadcast(rows, 0, &Exchange::among([1, 2])), "is no member"),
        (|_, network, _| network.wait("nothing"), "no collective named `nothing`"),
    ];
    for (script, expected) in cases {
        assert_refused(act(script, cluster(), 1, device), expected);
    }
}
