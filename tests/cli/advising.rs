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
    assert_eq!(server["settings"], ddp["settings"]);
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

fn what_cannot_be_advised_on_is_refused_before_any_work(_: &Device) {
    let sandbox = sandbox();
    sandbox.write("table.csv", "x,y\n1,a\n2,b\n");
    for (line, expected) in [
        ("--params 1B", "`data.path` is needed"),
        ("data.path=table.csv", "must be a language model"),
        ("small.toml data.path=absent.txt", "absent.txt"),
        ("small.toml --nodes 1", "at least 2"),
        ("small.toml model.lora.rank=4", "stand-ins start from nothing"),
        ("small.toml --strategies dilco", "diloco"),
        ("small.toml strategy.sync_evry=5", "sync_every"),
        ("small.toml --budget 0s", "--budget"),
        ("mixed.toml model.layers=320", "does not fit"),
    ] {
        sandbox.assert_fails(&format!("advise {line}"), 2, &[expected]);
        assert!(!sandbox.path("runs").exists(), "{line}");
    }
}
