//! `plan` for real models and networks, and `calibrate`.

mod butterfly;
mod delivered;
mod mixed;
mod pipelines;
mod spot;
mod stand_in;

use burn::tensor::Device;
use manynode_testkit::{Test, assert_close, tests};
use serde_json::Value;

use crate::sandbox::{Sandbox, TINY_GPT, utf16};

pub(crate) fn tests() -> Vec<Test> {
    let mut tests = tests![
        Cpu: intellect_1_has_its_published_step_time,
        a_config_json_is_enough_for_a_plan,
        each_kind_of_network_follows_its_formula,
        training_and_timing_again_have_the_clock_of_a_plan,
        bad_clusters_are_refused,
        each_row_of_a_sweep_is_the_plan_of_its_settings,
        a_calibrated_clock_predicts_each_row_that_it_has_not_seen,
        measurements_are_read_as_spreadsheets_save_them_or_refused,
    ];
    tests.extend(butterfly::tests());
    tests.extend(delivered::tests());
    tests.extend(mixed::tests());
    tests.extend(pipelines::tests());
    tests.extend(spot::tests());
    tests.extend(stand_in::tests());
    tests
}

const MEASURED: &str = include_str!("../reference/clusters/diloco-measured.csv");

const INTELLECT_1: &str = r#"
    nodes = 14
    tokens = 1e12
    precision = "bf16"
    model = { kind = "llama", layers = 42, heads = 32, kv_heads = 8, width = 4096, mlp_width = 14336, context = 8192, tie_embeddings = false }
    data = { vocab = 128256, batch_size = 128 }
    strategy = { kind = "diloco", sync_every = 100 }
    cluster = { accelerator = "H100", accelerators_per_node = 8, mfu = 0.433 }
    price = { accelerator_hour = 2.0, gigabyte = 0.02 }
"#;

fn figure(row: &Value, key: &str) -> f64 {
    row[key].as_f64().unwrap_or_else(|| panic!("no `{key}` in {row}"))
}

/// Training across a resume, and timing a run of the default cluster again, both take the plan's time.
fn assert_one_clock(run: &str, cluster: &str) {
    let sandbox = Sandbox::new();
    let planned = &sandbox.json(&format!("plan {run} {cluster}"))[0];
    sandbox.output(&format!("train {run} {cluster} --stop-after 3 --out run"));
    let trained = sandbox.json("resume run");
    let plain = sandbox.json(&format!("train {run} --out plain"));
    let retimed = &sandbox.json(&format!("report plain {cluster}"))[0];
    for key in ["sim_seconds", "bytes_sent", "utilisation"] {
        let ratios = [&trained, retimed].map(|it| figure(it, key) / figure(planned, key));
        assert_close(&format!("{key} with {cluster}"), &ratios, &[1.0, 1.0], 1e-9);
    }
    assert_ne!(trained["sim_seconds"], plain["sim_seconds"]);
    assert_eq!(trained["val_loss"], plain["val_loss"]);
}

fn intellect_1_has_its_published_step_time(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("run.toml", INTELLECT_1);
    let plan = &sandbox.json("plan run.toml --strategy diloco")[0];
    assert_eq!((&plan["params"], &plan["steps"]), (&10_211_381_248u64.into(), &68_120.into()));
    assert_close("step", &[figure(plan, "step_seconds") / 22.8], &[1.0], 0.01);
    let bytes = figure(plan, "cross_site_bytes") + figure(plan, "collection_cross_site_bytes");
    let cost = 2.0 * 112.0 * figure(plan, "hours") + 0.02 * bytes / 1e9;
    assert_close("cost", &[figure(plan, "cost") / cost], &[1.0], 1e-12);

    // The activations of one sequence take 49 GB, so eight do not fit beside 245 GB of state.
    assert_eq!(plan["fits"], false);
    let recomputing = &sandbox.json("plan run.toml --strategy diloco recompute=true")[0];
    assert_eq!((&recomputing["fits"], &recomputing["micro_batches"]), (&true.into(), &2.into()));
    let measured = &sandbox.json("plan run.toml --strategy diloco cluster.step_time=3s")[0];
    assert_eq!(measured["step_seconds"], 3.0);
}

fn a_config_json_is_enough_for_a_plan(_: &Device) {
    let sandbox = Sandbox::new();
    let config = r#"{ "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
        "max_position_embeddings": 131072, "tie_word_embeddings": true }"#;
    sandbox.write("llama/config.json", config);
    for model in [
        "llama",
        "llama/config.json",
        "llama data.path=text.txt",
        "llama data.field=body",
        "model.init=llama",
        "model.init=llama/config.json",
    ] {
        let plan = &sandbox
            .json(&format!("plan {model} --strategy ddp --tokens 1e9 model.context=2048"))[0];
        assert_eq!((&plan["params"], &plan["steps"]), (&1_235_814_400.into(), &3815.into()));
    }
    assert!(!sandbox.stderr("plan llama --strategy ddp").contains("vocabulary"));
    sandbox.write("other/config.json", config.replace("llama", "gemma"));
    sandbox.assert_fails("plan model.init=other", 2, &["model_type"]);
    sandbox.assert_fails("plan model.init=absent", 2, &["absent"]);
    sandbox.assert_fails("plan llama epochs=1", 2, &["`epochs` needs `data.path`"]);
    sandbox.assert_fails("plan --params 1e9 model.lora={}", 2, &["cannot go with --params"]);
    let limited = sandbox.json("plan llama --strategy ddp cluster.accelerator=h100 memory=10GB");
    assert_eq!(limited[0]["fits"], false);

    let tuned = &sandbox.json("plan llama/config.json --strategy ddp model.lora.rank=8")[0];
    assert_eq!(tuned["params"], 16 * 8 * (4096 + 2560));
    assert!(figure(tuned, "memory_per_node_bytes") > 4.0 * 1_235_814_400.0);
    let stand_in = &sandbox.json("plan --params 1e9 --tokens 1e9 --strategy ddp")[0];
    assert_eq!(stand_in["steps"], 3815);
}

fn each_kind_of_network_follows_its_formula(_: &Device) {
    let sandbox = Sandbox::new();
    // Four nodes exchange 100 MB once. Links have 100 MB/s and no latency unless a case says otherwise.
    let check = |settings: &str, [sync, total, cross_site_megabytes]: [f64; 3]| {
        sandbox.write("run.toml", format!("steps = 1\n[cluster]\nstep_time = '1 s'\n{settings}"));
        let strategy = if settings.contains("gather") {
            "diloco strategy.sync_every=1 strategy.compression={kind='top-k',density=1,chunk=1}"
        } else {
            "ddp"
        };
        let plan = &sandbox.json(&format!("plan run.toml --params 25e6 --strategy {strategy}"))[0];
        let got = ["sync_seconds", "sim_seconds", "cross_site_bytes"].map(|key| figure(plan, key));
        assert_close(
            settings,
            &[got[0], got[1], got[2] / 1e6],
            &[sync, total, cross_site_megabytes],
            1e-9,
        );
    };
    let plain = "bandwidth = '100 MB/s'\nlatency = '0 s'\n";
    let with = |settings: &str, expected| check(&format!("{plain}{settings}"), expected);
    with("", [1.5, 2.5, 600.0]);
    with("download_bandwidth = '50 MB/s'", [3.0, 4.0, 600.0]);
    with("object_store = true\ndownload_bandwidth = '600 MB/s'", [1.5, 2.5, 1600.0]);
    with("backward_overlap = 0.6", [1.5, 1.9, 600.0]);
    with("backward_overlap = 0.6\nbucket = '80 MB'", [1.5, 2.2, 600.0]);
    with("overhead = '10 ms'\ntransfer_factor = 1.2\ncongestion = '30 MB/s'", [2.26, 3.26, 600.0]);

    let free_inside = "site_bandwidth = 'inf B/s'\nsite_latency = '0 s'\n";
    let in_sites =
        |settings: &str, expected| with(&format!("sites = 2\n{free_inside}{settings}"), expected);
    in_sites("", [1.0, 2.0, 200.0]);
    in_sites("all_reduce = 'ring'", [1.5, 2.5, 300.0]);
    in_sites("all_gather = 'ring'", [3.0, 4.0, 600.0]);
    in_sites("all_gather = 'two-level'", [2.0, 3.0, 400.0]);
    // Beside a matrix, the 100 MB/s are each node's own link, which its site's ring and broadcast cross.
    let matrix = "bandwidth_matrix = [['-', '25 MB/s'], ['1 GB/s', '-']]";
    in_sites(&format!("{matrix}\nall_reduce = 'two-level'"), [6.0, 7.0, 200.0]);
    // A butterfly's stream carries a slice of 25 MB there and back, and a node has three streams.
    in_sites(&format!("{matrix}\nall_reduce = 'butterfly'"), [2.0, 3.0, 400.0]);
    in_sites("all_reduce = 'butterfly'", [1.0, 2.0, 400.0]);
    with("all_reduce = 'butterfly'", [1.5, 2.5, 600.0]);

    // Virginia and Frankfurt are joined by 1020 Mbit/s, with a round trip of 90 ms.
    let seconds = 800.0 / 1020.0 + 2.0 * 0.045;
    for regions in ["'virginia', 'frankfurt'", "'us-east-1', 'Frankfurt', 'virginia', 'frankfurt'"]
    {
        check(&format!("{free_inside}regions = [{regions}]"), [seconds, 1.0 + seconds, 200.0]);
    }
}

fn training_and_timing_again_have_the_clock_of_a_plan(_: &Device) {
    let sandbox = Sandbox::new();
    let run = format!("{TINY_GPT} data.kind=synthetic steps=6 nodes=6 --strategy ddp");
    let cluster = "cluster.regions=[tokyo,london,ohio] cluster.accelerator=[l4,l4,h100,h100,a100,a100] \
        cluster.mfu=1e-7 cluster.backward_overlap=0.5 cluster.bucket=1kB cluster.overhead=3ms";
    let plan = &sandbox.json(&format!("plan {run} {cluster}"))[0];
    let trained = sandbox.json(&format!("train {run} {cluster} --stop-after 3 --out run"));
    assert!(figure(&trained, "cross_site_bytes") < figure(&trained, "bytes_sent"));
    let trained = sandbox.json("resume run");
    for key in ["sim_seconds", "bytes_sent", "cross_site_bytes", "utilisation"] {
        assert_close(key, &[figure(&trained, key) / figure(plan, key)], &[1.0], 1e-9);
    }
    sandbox.output(&format!("train {run} --out plain"));
    let retimed = &sandbox.json(&format!("report plain {cluster}"))[0];
    assert_close(
        "timed again",
        &[figure(retimed, "sim_seconds")],
        &[figure(plan, "sim_seconds")],
        1e-9,
    );
}

fn each_row_of_a_sweep_is_the_plan_of_its_settings(_: &Device) {
    let sandbox = Sandbox::new();
    let line = "plan model.kind=gpt data.vocab=99 --strategies ddp,diloco";
    let sweeps = "--sweep=model.width=64,128 --sweep=strategy.sync_every=10,50";
    let rows = sandbox.json(&format!("{line} {sweeps}"));
    let rows = rows.as_array().unwrap();
    // DDP has no rounds, and so only a row for each width.
    assert_eq!(rows.len(), 2 + 4);
    assert!(rows.is_sorted_by_key(|row| figure(row, "hours")));
    for row in rows {
        let mut row = row.as_object().unwrap().clone();
        let settings = ["model.width", "strategy.sync_every"]
            .map(|key| row.remove(key).map_or_else(String::new, |value| format!("{key}={value}")));
        let alone = sandbox.json(&format!("{line} {}", settings.join(" ")));
        assert!(alone.as_array().unwrap().contains(&row.into()), "{settings:?}");
    }
    let own = sandbox.output(&format!("{line} --sweep=diloco:nodes=2,8"));
    assert!(own.contains("diloco nodes=8") && !own.contains("ddp nodes"), "{own}");
    for (sweep, expected) in [
        ("nodes", "KEY=V1,V2"),
        ("nodse=2,4", "did you mean `nodes`"),
        ("ddp:strategy.sync_every=1,2", "is not a setting"),
        ("demo:nodes=1,2", "not one of ddp, diloco"),
    ] {
        sandbox.assert_fails(&format!("{line} --sweep={sweep}"), 2, &[expected]);
    }
}

fn bad_clusters_are_refused(_: &Device) {
    let sandbox = Sandbox::new();
    for (settings, expected) in [
        ("cluster.accelerator=h1000", "h100, h200"),
        ("cluster.mfu=0.4", "needs `cluster.accelerator`"),
        ("cluster.accelerator=h100 cluster.mfu=40 cluster.step_time=1s", "at most 1"),
        ("cluster.accelerator=[h100,l4]", "one for each of 4 nodes"),
        ("cluster.accelerator=h100 cluster.accelerators_per_node=0", "above 0"),
        ("cluster.regions=[tokyo,mars]", "not `mars`"),
        ("cluster.regions=[tokyo,ohio] nodes=1", "not 2 sites"),
        ("cluster.regions=[tokyo,ohio] cluster.sites=3", "has 2 sites"),
        ("cluster.regions=[tokyo,ohio] cluster.sites=[0,0,1,2]", "below the 2 that have links"),
        ("cluster.latency_matrix=[[1,2],[3]]", "a row for each site"),
        ("cluster.all_gather=two-level", "`cluster.sites` must be set"),
        ("cluster.backward_overlap=2", "from 0 to 1"),
        ("cluster.transfer_factor=0", "`cluster.transfer_factor`"),
        ("price.gigabyte=-1", "0 or more"),
    ] {
        for command in ["plan --strategy ddp", "train"] {
            sandbox.assert_fails(&format!("{command} {settings}"), 2, &[expected]);
        }
    }
    sandbox.assert_fails("evolve cluster.accelerator=h100", 2, &["set `cluster.step_time`"]);
}

fn a_calibrated_clock_predicts_each_row_that_it_has_not_seen(_: &Device) {
    let sandbox = Sandbox::new();
    let (header, rows) = MEASURED.split_once('\n').unwrap();
    let rows: Vec<_> = rows.lines().filter(|row| !row.starts_with("ddp")).collect();
    let mut errors = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let others = [&[header], &rows[..index], &rows[index + 1..]].concat();
        sandbox.write("others.csv", others.join("\n"));
        sandbox.output("calibrate others.csv --out rig.toml --overwrite");
        let [strategy, nodes, params, every, mbit, latency, step, measured] =
            Vec::from_iter(row.split(',')).try_into().unwrap();
        let plan = sandbox.json(&format!(
            "plan rig.toml --strategy {strategy} --nodes {nodes} --params {params} strategy.sync_every={every} \
             cluster.bandwidth={mbit}Mbit/s cluster.latency={latency}ms cluster.step_time={step}s"
        ));
        errors.push(
            (figure(&plan[0], "sync_seconds") / measured.parse::<f64>().unwrap() - 1.0).abs(),
        );
    }
    errors.sort_by(f64::total_cmp);
    assert!(errors[6] <= 0.05 && errors[11] <= 0.12, "{errors:?}");

    sandbox.write("all.csv", [&[header], &rows[..]].concat().join("\n"));
    let reported = &sandbox.json("calibrate all.csv")["each_row_left_out"];
    let expected = [f64::midpoint(errors[5], errors[6]), errors[11]];
    assert_close(
        "errors",
        &[figure(reported, "median"), figure(reported, "worst")],
        &expected,
        1e-3,
    );
}

fn measurements_are_read_as_spreadsheets_save_them_or_refused(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.write("plain.csv", MEASURED);
    let expected = sandbox.json("calibrate plain.csv --out rig.toml")["settings"].take();
    let german = format!(
        "\u{feff}{}",
        MEASURED.replace(',', ";").replace('.', ",").replace('\n', "\r\n\r\n")
    );
    for bytes in [german.clone().into_bytes(), utf16(&german, u16::to_le_bytes)] {
        sandbox.write("saved.csv", bytes);
        assert_eq!(sandbox.json("calibrate saved.csv")["settings"], expected);
    }
    sandbox.output("train rig.toml steps=1 --out run");
    sandbox.assert_fails("calibrate plain.csv --out rig.toml", 2, &["exists already"]);
    sandbox.assert_fails(
        "calibrate plain.csv --out plain.csv --overwrite",
        2,
        &["holds the measurements"],
    );
    sandbox.assert_fails("calibrate run", 2, &["only a run under MPI"]);

    // With one bandwidth, only the factor can be told.
    let header = "nodes,params,bandwidth_mbit,sync_seconds\n";
    sandbox.write("one.csv", format!("{header}2,25e6,800,1.25"));
    let overheads = &sandbox.json("calibrate one.csv")["overheads"];
    let fitted = ["seconds", "transfer_factor", "congestion"].map(|key| figure(overheads, key));
    assert_close("overheads", &fitted, &[0.0, 1.25, 0.0], 1e-9);
    sandbox.write("bytes.csv", format!("{header}2,25e6,100,1"));
    assert!(sandbox.stderr("calibrate bytes.csv").contains("is unlikely"));
    for (text, expected) in [
        ("nodes,params,sync_seconds\n2,1e6,1".to_owned(), "`bandwidth_mbit` is needed"),
        (format!("{header}1,1e6,10,1"), "line 2: `nodes` must be 2 or more"),
        (format!("{header}2,1e6,10,1\n2,1e6,10,fast"), "line 3"),
        (format!("{header}2,1e6,10,0"), "`sync_seconds` must be above 0"),
        (header.to_owned(), "not 0"),
    ] {
        sandbox.write("bad.csv", text);
        sandbox.assert_fails("calibrate bad.csv", 2, &[expected]);
    }
}
