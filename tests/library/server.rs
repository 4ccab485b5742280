//! The parameter server, as a library and as a strategy.

use manynode::burn::nn::LinearConfig;
use manynode::prelude::*;
use manynode::server::{ParameterServer, PolicySpec, ServerError, TableKey};
use manynode::strategies::{Consistency, ServerSgd};
use manynode::{Key, Weights};
use manynode_testkit::{Test, assert_close, tests};
use rayon::prelude::*;

use crate::fixtures::{PARAMS, assert_refused, final_params, trainer};
use crate::recordings::flat_params;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: many_threads_lose_no_update_and_see_no_torn_read,
        gradients_go_through_the_optimizer_and_a_restore_goes_on_alike,
        the_synchronous_server_equals_ddp;
        Cpu: tables_are_keyed_by_pairs_and_created_once,
        what_does_not_fit_is_a_typed_error,
        a_spec_is_validated_and_drawn_from,
        the_servers_link_is_the_bottleneck,
        a_bound_holds_fast_nodes_back,
        the_present_is_the_latest_arrival,
        a_failed_node_loses_what_it_computed_ahead,
    ]
}

fn weights(tensors: &[(&str, &[usize])], value: f32) -> Weights {
    let mut weights = Weights::default();
    weights.tensors.extend(tensors.iter().map(|(name, dims)| {
        (name.to_string(), TensorData::new(vec![value; dims.iter().product()], dims.to_vec()))
    }));
    weights
}

fn server(
    optimizer: impl manynode::Optimizer + 'static,
    device: &Device,
) -> (ParameterServer, TableKey) {
    let server = ParameterServer::new(device);
    let key = server
        .create_tables(&PolicySpec::new("spec", [("main", 1.0)]).unwrap().optimizer(optimizer))
        .unwrap()
        .remove(0);
    (server, key)
}

fn tables_are_keyed_by_pairs_and_created_once(device: &Device) {
    let server = ParameterServer::new(device);
    let create = |name: &str, policies: &[(&str, f64)]| {
        server.create_tables(&PolicySpec::new(name, policies.iter().copied()).unwrap()).unwrap()
    };
    let first = create("a-b", &[("c", 1.0)]).remove(0);
    let second = create("a", &[("b-c", 1.0)]).remove(0);
    server.set(&first, &weights(&[("w", &[2])], 1.0)).unwrap();
    assert!(matches!(server.get(&second), Err(ServerError::Empty(_))));
    assert_eq!(
        create("a-b", &[("c", 0.5), ("d", 0.5)]),
        [first.clone(), TableKey::new("a-b", "d")]
    );
    let before = server.get(&first).unwrap();
    assert_eq!(
        (server.keys().len(), server.set(&first, &weights(&[("w", &[2])], 2.0)).unwrap()),
        (3, 2)
    );
    assert_eq!(before.weights().unwrap().tensors, weights(&[("w", &[2])], 1.0).tensors);
    assert_eq!(
        [1, 2].map(|version| server.get_if_newer(&first, version).unwrap().is_some()),
        [true, false]
    );
}

fn what_does_not_fit_is_a_typed_error(device: &Device) {
    let (server, key) = server(Sgd::new(1.0), device);
    let good = weights(&[("w", &[2, 3]), ("b", &[3])], 1.0);
    assert!(matches!(server.apply_gradients(&key, &good), Err(ServerError::Empty(_))));
    server.set(&key, &good).unwrap();
    let misfits = [
        (
            weights(&[("w", &[3, 2]), ("x", &[3])], 1.0),
            "`x` is extra, or empty; `w` has the shape [3, 2], not [2, 3]; `b` is missing",
        ),
        (weights(&[("w", &[2, 3]), ("b", &[3])], f32::NAN), "`w` is not finite"),
    ];
    for (misfit, expected) in misfits {
        for result in [server.set(&key, &misfit), server.apply_gradients(&key, &misfit)] {
            assert!(
                matches!(&result, Err(ServerError::Mismatch(_, why)) if why.contains(expected)),
                "{result:?}"
            );
        }
    }
    server.freeze(&key).unwrap();
    assert!(
        [server.set(&key, &good), server.apply_gradients(&key, &good)]
            .iter()
            .all(|it| matches!(it, Err(ServerError::Frozen(_))))
    );
    assert_eq!(server.get(&key).unwrap().version(), 1);
    server.remove(&key).unwrap();
    assert!(
        [server.get(&key).map(drop), server.remove(&key), server.freeze(&key)]
            .iter()
            .all(|it| matches!(it, Err(ServerError::Unknown(_))))
    );
}

fn a_spec_is_validated_and_drawn_from(_: &Device) {
    assert_refused(PolicySpec::new("s", [("a", 0.5), ("b", 0.4)]), "add up to 1");
    assert_refused(PolicySpec::new("s", [("a", 1.5), ("b", -0.5)]), "0 or more");
    assert_refused(PolicySpec::new("s", [("a", f64::NAN)]), "0 or more");
    assert_refused(PolicySpec::new("s", [("a", 0.5), ("a", 0.5)]), "`a` twice");
    let spec = PolicySpec::new("s", [("a", 0.2), ("never", 0.0), ("b", 0.8)]).unwrap();
    let share = |name: &str| {
        (0..10_000).filter(|&at| spec.draw(Key::new(at)).policy == name).count() as f64 / 1e4
    };
    assert_close("shares", &["a", "b"].map(share), &[0.2, 0.8], 0.015);
    assert_eq!(share("never"), 0.0);
}

/// Each update adds 1 to every value, so a snapshot must hold its version, less one, everywhere.
fn many_threads_lose_no_update_and_see_no_torn_read(device: &Device) {
    let (server, key) = server(Sgd::new(1.0), device);
    let shapes = [("w", &[200, 200][..]), ("b", &[7])];
    let step = weights(&shapes, -1.0);
    let updates = if *device == Device::flex() { 100 } else { 10 };
    server.set(&key, &weights(&shapes, 0.0)).unwrap();
    let update_and_read = |_: u64| {
        let own = server.apply_gradients(&key, &step).unwrap();
        let seen = server.get(&key).unwrap();
        assert!(
            seen.version() >= own
                && seen.weights().unwrap().tensors
                    == weights(&shapes, (seen.version() - 1) as f32).tensors
        );
    };
    std::thread::scope(|scope| {
        (0..7).for_each(|_| drop(scope.spawn(|| (0..updates).for_each(update_and_read))));
        (0..updates).into_par_iter().for_each(update_and_read);
    });
    assert_eq!(server.get(&key).unwrap().version(), 1 + 8 * updates);
}

fn gradients_go_through_the_optimizer_and_a_restore_goes_on_alike(device: &Device) {
    let layer = LinearConfig::new(2, 3).init(&device.clone().autodiff());
    let folder = tempfile::tempdir().unwrap();
    let loss =
        layer.forward(Tensor::<2>::from_data([[1.0, 2.0]], &device.clone().autodiff())).sum();
    let start = Weights::of(&layer).unwrap();
    let gradients = Weights::of_gradients(&layer, &loss.backward()).unwrap();
    let [(first, key), (second, _)] = [(); 2].map(|()| server(Sgd::new(0.1).momentum(0.5), device));
    first.set(&key, &start).and_then(|_| first.apply_gradients(&key, &gradients)).unwrap();
    assert_refused(second.restore(folder.path()), "holds no checkpoint");
    first.save(folder.path()).and_then(|()| second.restore(folder.path())).unwrap();

    let expected = start.tensors["weight"]
        .iter::<f32>()
        .zip([1.0, 2.0].into_iter().cycle())
        .map(|(value, slope)| value - 0.1 * (1.0 + 1.5) * slope);
    let expected = Vec::from_iter(expected);
    for server in [first, second] {
        assert_eq!(server.apply_gradients(&key, &gradients).unwrap(), 3);
        assert_close(
            "weight",
            server.get(&key).unwrap().weights().unwrap().tensors["weight"]
                .as_slice::<f32>()
                .unwrap(),
            &expected,
            1e-6,
        );
    }
}

fn the_synchronous_server_equals_ddp(device: &Device) {
    let ddp = |nodes| trainer(Ddp::new(), device).clip_norm(0.3).nodes(nodes);
    let server = |consistency, nodes| {
        trainer(ServerSgd::new(consistency), device).clip_norm(0.3).nodes(nodes)
    };
    assert_eq!(final_params(server(Consistency::Synchronous, 3)), final_params(ddp(3)));
    let [alone, plain] = [server(Consistency::Asynchronous, 1), ddp(1)]
        .map(|it| flat_params(&it.train().unwrap().model));
    assert_close("one node", &alone, &plain, 1e-6);
}

fn the_servers_link_is_the_bottleneck(device: &Device) {
    // A push and a pull take the server's link for one second, whatever the number of nodes.
    let cluster = Cluster::default().bandwidth(8.0 * PARAMS as f64).latency(0.0).step_time(0.5);
    let last = |consistency| {
        trainer(ServerSgd::new(consistency), device)
            .nodes(6)
            .steps(100)
            .cluster(cluster.clone())
            .train()
            .unwrap()
            .last
    };
    let synchronous = last(Consistency::Synchronous);
    let asynchronous = last(Consistency::Asynchronous);
    assert_close("synchronous", &[synchronous.sim_seconds], &[100.0 * 6.5], 1e-9);
    assert_close(
        "asynchronous",
        &[asynchronous.sim_seconds / 600.0, asynchronous.staleness.unwrap() / 5.0],
        &[1.0; 2],
        0.01,
    );
}

fn a_bound_holds_fast_nodes_back(device: &Device) {
    let cluster =
        Cluster::default().bandwidth(f64::INFINITY).latency(0.0).step_time(vec![1.0, 1.0, 10.0]);
    let steps = |consistency| {
        let times = trainer(ServerSgd::new(consistency), device)
            .steps(70)
            .cluster(cluster.clone())
            .train()
            .unwrap()
            .node_times;
        [times[0].computing, times[2].computing / 10.0]
    };
    assert_close("unbounded", &steps(Consistency::Asynchronous), &[100.0, 10.0], 2.0);
    for lead in [0, 6] {
        let [fast, slow] = steps(Consistency::Stale(lead));
        assert!(
            (lead as f64 - 1.0..=lead as f64 + 1.0).contains(&(fast - slow)),
            "{fast} and {slow} under {lead}"
        );
    }
}

fn the_present_is_the_latest_arrival(device: &Device) {
    let train = |nodes, steps, cluster: Cluster| {
        trainer(ServerSgd::new(Consistency::Asynchronous), device)
            .nodes(nodes)
            .steps(steps)
            .cluster(cluster.latency(0.0))
            .train()
            .unwrap()
    };
    let queued = train(12, 2, Cluster::default().bandwidth(8.0 * PARAMS as f64).step_time(0.0));
    let seconds_of_link = queued.last.bytes_sent as f64 / (8.0 * PARAMS as f64);
    assert_close("a full link", &[queued.last.sim_seconds], &[seconds_of_link - 0.5], 1e-9);
    let lagging = train(
        3,
        20,
        Cluster::default().bandwidth(vec![f64::INFINITY, f64::INFINITY, 1e-3]).step_time(1.0),
    );
    // The other two bring 60 steps by 30 s, and the run's present is that of their arrivals.
    assert_close("one slow upload", &[lagging.last.sim_seconds], &[30.5], 0.51);
    for outcome in [queued, lagging] {
        let sums: Vec<_> = outcome
            .node_times
            .iter()
            .map(|it| it.computing + it.communicating + it.waiting)
            .collect();
        assert_close("times", &sums, &vec![outcome.last.sim_seconds; sums.len()], 1e-9);
    }
}

fn a_failed_node_loses_what_it_computed_ahead(device: &Device) {
    let cluster = Cluster::default()
        .latency(0.0)
        .step_time(vec![0.01, 0.01, 100.0])
        .failure(manynode::Failure::new(2, 5).rejoin(10));
    let times = trainer(ServerSgd::new(Consistency::Asynchronous), device)
        .steps(40)
        .cluster(cluster)
        .train()
        .unwrap()
        .node_times;
    assert!(
        times[..2].iter().all(|it| it.computing > 0.5 && it.waiting < 0.05) && times[2].down > 0.05,
        "{times:?}"
    );
}
