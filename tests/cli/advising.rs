//! `advise`, on real runs so small that their ladders end within seconds.

use manynode::prelude::Device;
use manynode_testkit::{Test, tests};
use serde_json::Value;

use crate::sandbox::Sandbox;

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu:
        each_row_is_the_plan_of_a_configuration_that_trains,
        a_strategy_that_equals_ddp_needs_its_tokens,
        advice_that_is_cut_short_goes_on_to_the_same_answer,
        a_ladder_that_is_too_small_says_what_budget_would_be_enough,
        nodes_that_do_not_fit_or_do_not_pay_are_left_out,
        one_dear_node_is_found_and_free_ones_do_not_displace_the_rest,
        a_model_that_is_given_by_its_size_is_written_with_a_shape,
        what_cannot_be_advised_on_is_refused_before_any_work,
    ]
}

const SMALL: &str = r#"
device = "cpu"
nodes = 2
steps = 160
model = { kind = "llama", layers = 1, heads = 4, width = 64, context = 16 }
data = { path = "text.txt", batch_size = 8 }
cluster = { step_time = "1 s", bandwidth = "100 kbit/s" }
price.accelerator_hour = 2.0
"#;
const TOKENS: f64 = 160.0 * 2.0 * 8.0 * 16.0;

/// Two nodes of each of three sorts.
const MIXED: &str = r#"
device = "cpu"
nodes = 6
tokens = 300e9
precision = "bf16"
model = { kind = "llama", layers = 32, heads = 32, kv_heads = 8, width = 4096, context = 4096 }
data = { path = "text.txt", vocab = 128256, batch_size = 64 }

[cluster]
accelerator = ["h100", "a100", "rtx-4090", "h100", "a100", "rtx-4090"]
accelerators_per_node = [8, 8, 1, 8, 8, 1]
bandwidth = "100 Gbit/s"
"#;

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("text.txt", &include_bytes!("../../examples/alice.txt")[..]);
    sandbox.write("small.toml", SMALL);
    sandbox.write("mixed.toml", MIXED);
    sandbox
}

fn figure(row: &Value, name: &str) -> f64 {
    row[name].as_f64().unwrap_or_else(|| panic!("{name} in {row}"))
}

fn each_row_is_the_plan_of_a_configuration_that_trains(_: &Device) {
    let sandbox = sandbox();
    let advice =
        sandbox.json("advise small.toml --strategies async-diloco --budget 1h --out advice");
    let rows = advice.as_array().unwrap();
    // An exchange of all weights takes twenty steps.
    assert_eq!(rows[0]["strategy"], "async-diloco");
    assert_eq!(figure(rows.last().unwrap(), "tokens"), TOKENS);
    assert!(rows.is_sorted_by_key(|row| figure(row, "days")));

    for row in rows {
        let config = row["config"].as_str().unwrap();
        let strategy = row["strategy"].as_str().unwrap();
        let plan = &sandbox.json(&format!("plan {config} --strategy {strategy}"))[0];
        for name in ["days", "cost"] {
            assert_eq!(row[name], plan[name]);
            let ends = ["low", "high"].map(|end| figure(row, &format!("{name}_{end}")));
            assert!(ends[0] <= figure(row, name) && figure(row, name) < ends[1], "{row}");
        }
        assert_eq!((&row["sizes"], &row["is_supported"]), (&3.into(), &true.into()));
    }
    let best = rows[0]["config"].as_str().unwrap();
    let run = sandbox.json(&format!("train {best} --out run"));
    assert!((figure(&run, "tokens") / figure(&rows[0], "tokens") - 1.0).abs() < 0.02, "{run}");

    let forecast = sandbox.json("forecast advice/ladder.csv");
    assert_eq!(forecast.as_array().unwrap().len(), rows.len());
    assert_eq!(sandbox.text("advice/advice.html").matches("<svg").count(), 4);
}

fn a_strategy_that_equals_ddp_needs_its_tokens(_: &Device) {
    let sandbox = sandbox();
    let advice = sandbox.json(
        "advise small.toml --strategies parameter-server strategy.compression.kind=none --budget 1h",
    );
    let [ddp, server] = &advice.as_array().unwrap()[..] else { panic!("{advice}") };
    assert_eq!([&ddp["strategy"], &server["strategy"]], ["ddp", "parameter-server"]);
    assert!((figure(server, "tokens") / TOKENS - 1.0).abs() < 0.01, "{server}");
    // Its search is its own. A stride is a factor of two, and each rounds the rate for people to type.
    let rate = |row: &Value| figure(&row["settings"], "optimizer.lr");
    assert!((rate(server) / rate(ddp) - 1.0).abs() < 0.1, "{advice}");
    assert!(figure(server, "tokens_low") < TOKENS && TOKENS < figure(server, "tokens_high"));
}

fn advice_that_is_cut_short_goes_on_to_the_same_answer(_: &Device) {
    let sandbox = sandbox();
    let advise = "advise small.toml --strategies diloco --budget";
    let mut whole = sandbox.json(&format!("{advise} 1h --out whole"));
    sandbox.output(&format!("{advise} 1ms"));
    let mut resumed = sandbox.json(&format!("{advise} 1h"));
    assert_eq!(sandbox.text("runs/advise-001/ladder.csv"), sandbox.text("whole/ladder.csv"));

    // Nothing is left to train, so the least budget gives it again.
    assert_eq!(sandbox.json(&format!("{advise} 1ms")), resumed);
    for row in [&mut whole, &mut resumed].into_iter().flat_map(|it| it.as_array_mut().unwrap()) {
        row["config"].take();
    }
    assert_eq!(resumed, whole);

    sandbox.write("whole/ddp.toml", "my own");
    sandbox.assert_fails(&format!("{advise} 1h --out whole"), 2, &["ddp.toml", "has been edited"]);
    assert_eq!(sandbox.text("whole/ddp.toml"), "my own");
}

fn a_ladder_that_is_too_small_says_what_budget_would_be_enough(_: &Device) {
    let sandbox = sandbox();
    let advice =
        sandbox.output("advise mixed.toml --strategies diloco,power-sgd --budget 1ms --out advice");
    for part in ["too small to support a forecast", "a further budget of", "with a corpus of"] {
        assert!(advice.contains(part), "{advice}");
    }
    // A rank of two is hardly a compression of a small matrix.
    assert!(sandbox.text("advice/advice.html").contains("has no stand-in"));

    // Nor may its speed on paper drop the others.
    sandbox.output("advise mixed.toml --strategies ddp,power-sgd cluster.bandwidth=1Gbit/s --budget 1ms --out b");
    let page = sandbox.text("b/advice.html");
    let (_, reason) = page.split_once(">ddp int4<").unwrap();
    assert!(!reason.split_once("</tr>").unwrap().0.contains("as long as"), "{page}");
}

fn nodes_that_do_not_fit_or_do_not_pay_are_left_out(_: &Device) {
    let sandbox = sandbox();
    let advise = |a100: f64| {
        let prices = format!("price.accelerator_hour=[2.5,{a100},0.4,2.5,{a100},0.4]");
        sandbox.output(&format!("advise mixed.toml --strategies diloco {prices} --budget 1ms"))
    };
    // An A100 computes a third of what an H100 does.
    let [cheap, dear] = [0.8, 2.5].map(advise);
    for advice in [&cheap, &dear] {
        assert!(advice.contains("Nodes 2, 5 (1 x rtx-4090"), "{advice}");
        assert!(advice.contains("not worth having: the model does not fit"), "{advice}");
        assert!(!advice.contains("h100"), "{advice}");
    }
    assert!(!cheap.contains("a100"), "{cheap}");
    assert!(dear.contains("Nodes 1, 4 (8 x a100") && dear.contains("% less time"), "{dear}");
}

fn one_dear_node_is_found_and_free_ones_do_not_displace_the_rest(_: &Device) {
    let sandbox = sandbox();
    let advise = |cards: &str, prices: &str| {
        let fleet = format!("cluster.accelerator={cards} cluster.accelerators_per_node=8");
        let fleet = format!("{fleet} price.accelerator_hour={prices}");
        sandbox.output(&format!("advise mixed.toml --strategies diloco {fleet} --budget 1ms"))
    };
    let market = advise("h100", "[2.01,2.02,2.03,2.04,900,2.05]");
    assert_eq!(market.matches("not worth having").count(), 1, "{market}");
    assert!(market.contains("Node 4 ("), "{market}");
    let owned = advise("[a100,a100,h100,h100,h100,h100]", "[0,0,2.5,2.5,2.5,2.5]");
    assert!(!owned.contains("not worth having"), "{owned}");
}

fn a_model_that_is_given_by_its_size_is_written_with_a_shape(_: &Device) {
    let sandbox = sandbox();
    let advice = sandbox.json(
        "advise small.toml --params 40k model.context=16 --strategies ddp --budget 1h --out a",
    );
    let ddp = advice.as_array().unwrap().iter().find(|row| row["label"] == "ddp").unwrap();
    let plan = &sandbox.json("plan a/ddp.toml --strategy ddp")[0];
    assert_eq!(plan["days"], ddp["days"]);
    assert!((figure(plan, "params") / 40e3 - 1.0).abs() < 0.15, "{plan}");
}

fn what_cannot_be_advised_on_is_refused_before_any_work(_: &Device) {
    let sandbox = sandbox();
    sandbox.write("table.csv", "x,y\n1,a\n2,b\n");
    for (line, expected) in [
        ("--params 1B", "`data.path` is needed"),
        ("data.path=table.csv", "must be a language model"),
        ("small.toml data.path=absent.txt", "absent.txt"),
        ("small.toml --nodes 1", "at least 2"),
        ("small.toml model.lora.rank=4", "stand-ins start from nothing"),
        ("small.toml cluster.faulty_nodes=1", "would spoil DDP"),
        ("small.toml --strategies dilco", "diloco"),
        ("small.toml strategy.sync_evry=5", "sync_every"),
        ("small.toml --budget 0s", "--budget"),
        ("mixed.toml model.layers=320", "does not fit"),
    ] {
        sandbox.assert_fails(&format!("advise {line}"), 2, &[expected]);
        assert!(!sandbox.path("runs").exists(), "{line}");
    }
}
