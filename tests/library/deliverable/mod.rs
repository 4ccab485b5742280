//! What every answer must be for a real cluster to deliver it, tried on cases that are drawn from a seed.

mod scenario;

use manynode::prelude::*;
use manynode_testkit::{Test, assert_close, tests};

use self::scenario::{Answer, Layout, Manner, Scenario, TOKENS};
use crate::dice::Dice;

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_slower_link_or_node_never_saves_time_or_money,
        a_run_does_its_tokens_whatever_fails,
        no_run_is_quicker_than_its_links_and_accelerators,
        renumbering_the_nodes_of_a_site_changes_no_time,
        a_loss_belongs_to_a_model_that_the_cluster_could_hold,
    ]
}

/// Each strategy comes up twenty times.
const CASES: u64 = 480;
/// Sums of times are not exact.
const ROUNDING: f64 = 1e-9;

fn each_case(purpose: &str, check: impl Fn(Scenario, &Dice)) {
    for number in 0..CASES {
        let dice = Dice::new(purpose, number);
        check(Scenario::draw(number, &dice), &dice);
    }
}

/// The same with one link or one node slower.
fn slowed(mut scenario: Scenario, dice: &Dice) -> Scenario {
    let factor = dice.pick(&[1.3, 4.0, 50.0]);
    let node = dice.below(scenario.machines.len() as u64) as usize;
    let machine = &mut scenario.machines[node];
    match (dice.below(5), &mut scenario.layout) {
        (0, Layout::Regions(rates)) => rates[machine.site][1 - machine.site] /= factor,
        (0 | 1, _) => machine.upload /= factor,
        (2, _) => machine.download /= factor,
        (3, _) => machine.latency += 0.01 * factor,
        _ => machine.speed /= factor,
    }
    scenario
}

fn a_slower_link_or_node_never_saves_time_or_money(_: &Device) {
    each_case("slower", |mut scenario, dice| {
        if dice.one_in(3) {
            scenario = scenario.with_failures(dice);
        }
        if dice.one_in(3) {
            scenario.timing.push("cluster.jitter=0.5".into());
        }
        let mut leeway = 0.0;
        if scenario.manner == Manner::Asynchronous {
            // Its nodes share out the same tokens in another way, so a run may end in another part of a round.
            scenario = scenario.with_tokens(200 * TOKENS);
            leeway = scenario.plan().estimate.sync_seconds;
        }
        let slower = slowed(scenario.clone(), dice);
        for (before, after) in scenario.answers().into_iter().zip(slower.answers()) {
            let context = format!("{before:?} {after:?} {scenario:?} {slower:?}");
            assert!(after.seconds + leeway >= before.seconds * (1.0 - ROUNDING), "{context}");
            if leeway == 0.0 {
                // A slow node that is about to fail is left out of the last mean.
                assert!(after.tokens <= before.tokens, "{context}");
                assert!(after.cost >= before.cost.map(|cost| cost * (1.0 - ROUNDING)), "{context}");
            }
        }
    });
    // A node that is slow enough to miss its rounds makes the others do its work.
    each_case("late", |scenario, _| {
        let mut scenario = scenario.with_tokens(60 * TOKENS);
        if scenario.manner != Manner::OneMean {
            return;
        }
        scenario.run.push("cluster.deadline=1s".into());
        scenario.closes_rounds = true;
        scenario.machines = vec![scenario.machines[0]; scenario.machines.len()];
        let mut slower = scenario.clone();
        slower.machines[1].speed /= 50.0;
        for (before, after) in scenario.answers().into_iter().zip(slower.answers()) {
            assert!(
                after.seconds > before.seconds && after.cost >= before.cost,
                "{before:?} {after:?} {slower:?}"
            );
        }
    });
}

fn a_run_does_its_tokens_whatever_fails(_: &Device) {
    each_case("tokens", |scenario, dice| {
        let tokens = 1 + dice.below(40 * TOKENS);
        let mut scenario = scenario.with_tokens(tokens).with_failures(dice);
        if dice.one_in(2) {
            scenario = scenario.with_closing(dice);
        }
        let answers = scenario.answers();
        for Answer { command, tokens: counted, seconds, bytes, .. } in &answers {
            let context = format!("{command}: {scenario:?}");
            assert!(*counted >= tokens as f64, "{context}");
            let planned = &answers[0];
            assert_eq!((*counted, *bytes), (planned.tokens, planned.bytes), "{context}");
            assert_close(&context, &[seconds / planned.seconds], &[1.0], ROUNDING);
        }
        if !scenario.is_trained {
            return;
        }
        // No more can have counted than the nodes that were up have computed.
        let root = tempfile::tempdir().unwrap();
        let trained = scenario.train(root.path());
        let planned_step = scenario.plan().estimate.step_seconds;
        let slowest = scenario.machines.iter().map(|it| it.speed).fold(f64::INFINITY, f64::min);
        let steps = trained
            .node_times
            .iter()
            .zip(&scenario.machines)
            .map(|(time, machine)| time.computing / (planned_step * slowest / machine.speed));
        let computed = steps.sum::<f64>() * TOKENS as f64;
        assert!(computed >= tokens as f64 * (1.0 - ROUNDING), "{computed}: {scenario:?}");

        let all = (0..scenario.machines.len()).map(|node| format!("{{node={node},step=2}}"));
        let doomed = scenario.with_tokens(1000 * TOKENS).experiment();
        let doomed =
            doomed.set(&format!("cluster.failures=[{}]", Vec::from_iter(all).join(","))).unwrap();
        for error in [
            doomed.plan(&[], None).unwrap_err(),
            doomed.run_in(root.path().join("doomed")).unwrap_err(),
        ] {
            assert!(error.to_string().contains("no node is left"), "{error}");
        }
    });
}

fn no_run_is_quicker_than_its_links_and_accelerators(_: &Device) {
    each_case("bounds", |mut scenario, dice| {
        // Inside a data centre, bytes take another link than the node's own.
        if matches!(scenario.layout, Layout::DataCentres) {
            scenario.layout = Layout::Flat;
        }
        if dice.one_in(3) {
            scenario = scenario.with_closing(dice);
        }
        let machines = &scenario.machines;
        // Each block's matrices take six operations for each token.
        let operations_per_token = 6.0 * 12.0 * 8.0 * 8.0;
        let speed: f64 = machines.iter().map(|it| it.speed).sum();
        let capacity: f64 = machines.iter().map(|it| it.upload + it.download).sum();
        // Unless others can stand in for it, the slowest link carries the model or its gradient once.
        let planned = scenario.plan();
        let is_whole = ["ddp", "diloco", "gossip", "sparta", "delayed-diloco", "decoupled-diloco"];
        let slowest = machines.iter().map(|it| it.upload).fold(f64::INFINITY, f64::min);
        let must_send = is_whole.contains(&planned.strategy) && !scenario.has_timed_work();
        let least = if must_send { 4.0 * planned.params as f64 / slowest } else { 0.0 };
        for answer in scenario.answers() {
            let bounds =
                [answer.bytes / capacity, answer.tokens * operations_per_token / speed, least];
            assert!(
                bounds.iter().all(|&bound| answer.seconds >= bound),
                "{bounds:?} {answer:?} {scenario:?}"
            );
        }
    });
}

fn renumbering_the_nodes_of_a_site_changes_no_time(_: &Device) {
    each_case("renumbering", |mut scenario, dice| {
        // A server takes pushes that arrive together in the order of their nodes.
        if matches!(scenario.manner, Manner::Ordered | Manner::Asynchronous) {
            return;
        }
        if dice.one_in(2) {
            scenario = scenario.with_closing(dice);
        }
        let mut renumbered = scenario.clone();
        for site in 0..2 {
            let nodes = Vec::from_iter(
                (0..scenario.machines.len()).filter(|&it| scenario.machines[it].site == site),
            );
            for (&to, &from) in nodes.iter().zip(nodes.iter().rev()) {
                renumbered.machines[to] = scenario.machines[from];
            }
        }
        for (before, after) in scenario.answers().into_iter().zip(renumbered.answers()) {
            assert_close(
                &format!("{}: {scenario:?}", before.command),
                &[after.seconds / before.seconds],
                &[1.0],
                ROUNDING,
            );
        }
    });
}

fn a_loss_belongs_to_a_model_that_the_cluster_could_hold(_: &Device) {
    each_case("holding", |mut scenario, dice| {
        if !scenario.is_trained {
            return;
        }
        scenario.layout = Layout::Flat;
        scenario.run.push("eval.every=1".into());
        let root = tempfile::tempdir().unwrap();
        let params = scenario.train(root.path()).params as f64;
        let mut metrics = std::fs::read_to_string(root.path().join("metrics.csv")).unwrap();
        let rows = metrics.split_off(metrics.find('\n').unwrap() + 1);
        let slowest = scenario.machines.iter().map(|it| it.upload).fold(f64::INFINITY, f64::min);
        let mut held_at = Vec::new();
        for row in rows.lines() {
            let figure = |name: &str| -> f64 {
                let (_, cell) =
                    metrics.trim().split(',').zip(row.split(',')).find(|it| it.0 == name).unwrap();
                cell.parse().unwrap()
            };
            // Either one machine has that model, or every node must first send its own.
            let is_held = scenario.manner == Manner::Asynchronous
                || (figure("consensus_distance") == 0.0
                    && figure("local_val_loss") == figure("val_loss"));
            let least = if is_held { 0.0 } else { 4.0 * params / slowest };
            assert!(figure("collection_seconds") >= least, "{row}: {scenario:?}");
            assert_eq!(figure("collection_bytes") == 0.0, is_held, "{row}: {scenario:?}");
            held_at.push([figure("val_loss"), figure("sim_seconds") + least]);
        }
        let [target, _] = dice.pick(&held_at);
        let [_, earliest] = held_at.iter().find(|[loss, _]| *loss <= target).unwrap();
        let row =
            manynode::Report::of(&[root.path()]).unwrap().target_loss(target).standings().remove(0);
        assert!(row.seconds_to_target.unwrap() >= *earliest, "{scenario:?}");
        let last = held_at.last().unwrap()[1];
        assert!(scenario.plan().hours * 3600.0 >= last * (1.0 - ROUNDING), "{scenario:?}");
    });
}
