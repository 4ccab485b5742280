use burn::tensor::Device;
use manynode_testkit::{Test, tests};

use crate::sandbox::{Sandbox, gzip, utf16};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: a_bad_setting_is_named_before_any_work,
        what_is_too_large_or_too_deep_is_refused_for_that,
        a_diverged_run_fails_and_keeps_its_last_good_checkpoint,
        settings_saved_on_windows_are_read, a_finished_runs_model_is_never_lost_by_accident,
    ]
}

fn a_bad_setting_is_named_before_any_work(_: &Device) {
    let cases: &[(&str, &[&str])] = &[
        ("--nodes 0", &["`nodes` must be from 1 to 16384, not 0"]),
        ("--nodes -1", &["`nodes` must be a whole number"]),
        ("--nodes 2000", &["`nodes` must be at most the number of training examples, 1438"]),
        ("--steps 0", &["`steps` must be 1 or more"]),
        ("steps=5 epochs=1", &["`epochs` cannot be set together with `steps`"]),
        ("--strategy dilocco", &["`strategy.kind` must be one of ddp,", "did you mean `diloco`"]),
        ("strategy.sync_every=0", &["`strategy.sync_every` must be 1 or more"]),
        ("strategy.sync_evry=5", &["`strategy.sync_evry`", "did you mean `strategy.sync_every`"]),
        (
            "--strategy ddp strategy.sync_every=5",
            &["`strategy.sync_every` is not a setting for `strategy.kind = \"ddp\"`"],
        ),
        (
            "--strategy sparta strategy.fraction=1.5",
            &["`strategy.fraction` must be above 0 and at most 1"],
        ),
        (
            "--strategy fedavg strategy.island_size=5",
            &["`strategy.island_size` must be from 1 to the number of nodes, 4"],
        ),
        (
            "strategy.outer.momentum=1",
            &["`strategy.outer.momentum` must be at least 0 and below 1"],
        ),
        ("strategy=ddp", &["`strategy` must be a table"]),
        (
            "data.micro_batches=5",
            &["`data.micro_batches` must be a divisor of `data.batch_size`, which is 32"],
        ),
        ("data.micro_batches=0", &["`data.micro_batches`"]),
        ("data.batch_size=0", &["`data.batch_size` must be from 1"]),
        ("data.validation=1", &["`data.validation` must be at least 0 and below 1"]),
        ("data.kind=csv", &["`data.path` is needed"]),
        ("data.kind=csv data.pth=a.csv", &["did you mean `data.path`"]),
        ("data.kind=csv data.path=absent.csv", &["absent.csv"]),
        ("data.partition=dirichlet data.alpha=0", &["`data.alpha`"]),
        ("optimizer.learning_rate=0.1", &["did you mean `optimizer.lr`"]),
        ("optimizer.lr=nan", &["`optimizer.lr` must be a finite number"]),
        ("optimizer.lr=fast", &["`optimizer.lr` must be a number"]),
        ("optimizer.betas=[0.9]", &["`optimizer.betas` must be two numbers"]),
        ("optimizer.clip_norm=0", &["`optimizer.clip_norm` must be above 0"]),
        ("model.hidden=[0]", &["`model.hidden` must be from 1"]),
        ("model.dropout=1", &["`model.dropout`"]),
        ("model.kind=gpt", &["`model.kind` does not fit `data.kind`"]),
        ("model.kind=gpt data.kind=synthetic model.heads=5", &["`model.heads` must be a divisor"]),
        ("model.kind=gpt data.kind=synthetic model.context=0", &["`model.context`"]),
        ("model.kind=cnn model.channels=[4,4,4,4]", &["`model.channels` must be 1 to 3 stages"]),
        ("model.hidden=[1000000,1000000]", &["`memory`", "the run needs", "TB"]),
        ("model.init=absent.safetensors", &["absent.safetensors"]),
        (
            "cluster.bandwidth=100",
            &["`cluster.bandwidth` must be a number of 0 or more with a unit"],
        ),
        ("cluster.bandwidth=0B/s", &["`cluster.bandwidth` must be above 0"]),
        ("cluster.step_time=[1s,2s]", &["one value, or one for each of 4 nodes"]),
        ("cluster.quorum=5", &["`cluster.quorum` must be from 1 to 4"]),
        ("cluster.sites=9", &["`cluster.sites` must be from 1"]),
        ("cluster.all_reduce=two-level", &["`cluster.sites` must be set"]),
        ("cluster.failures={node=4,step=1}", &["`cluster.failures` must be of nodes from 0 to 3"]),
        ("cluster.failures={node=0,at=1}", &["`cluster.failures` must be a table such as"]),
        ("--strategy gossip cluster.deadline=1s", &["`cluster.deadline`", "gossip has none"]),
        (
            "--strategy streaming-diloco strategy.fragments=0",
            &["`strategy.fragments` must be a divisor"],
        ),
        ("--strategy streaming-diloco strategy.delay=5", &["`strategy.delay` must be below"]),
        (
            "--strategy des-loc strategy.first_moment_every=0",
            &["`strategy.first_moment_every` must be 1 or more"],
        ),
        ("--strategy mt-dao strategy.betas=[0.9,0.99]", &["`strategy.weights` must be as many as"]),
        (
            "strategy.aggregation={kind='clipped-mean',max_norm=0}",
            &["`strategy.aggregation.max_norm` must be above 0"],
        ),
        (
            "cluster.faulty_nodes=1 cluster.faulty_scale=nan",
            &["`cluster.faulty_scale` must be from"],
        ),
        (
            "cluster.deadline=auto cluster.deadline_factor=1",
            &["`cluster.deadline_factor` must be a finite number above 1"],
        ),
        ("--strategy sparse-loco strategy.bits=9", &["`strategy.bits` must be from 1 to 8"]),
        (
            "strategy.compression.kind=top-k strategy.compression.chunk=0",
            &["`strategy.compression.chunk`"],
        ),
        ("--strategy muloco strategy.muon_lr=-1", &["`strategy.muon_lr` must be a finite number"]),
        ("--strategy muloco optimizer.lr=-1", &["`optimizer.lr` must be a finite number"]),
        ("--strategy muloco optimizer.betas=[1,1]", &["`optimizer.betas` must be"]),
        (
            "optimizer.kind=muon optimizer.adamw_lr=nan",
            &["`optimizer.adamw_lr` must be a finite number"],
        ),
        ("--strategy sparse-loco strategy.lr=-1", &["`strategy.lr` must be a finite number"]),
        ("--strategy sparse-loco strategy.bits=5000000000", &["or 32, not 5000000000"]),
        ("--strategy sparse-loco strategy.chunk=0", &["`strategy.chunk` must be from 1 to 131072"]),
        ("--strategy sparse-loco strategy.density=0", &["`strategy.density` must be above 0"]),
        (
            "--strategy streaming-diloco strategy.split=strided",
            &["`strategy.fragments` must be at most the model's 2 layers"],
        ),
        (
            "--strategy gossip strategy.compression={kind='int4',round_result=true}",
            &["`strategy.compression.round_result` is not a setting"],
        ),
        ("--strategy demo strategy.top_k=0", &["`strategy.top_k`"]),
        ("checkpoint.keep=0", &["`checkpoint.keep` must be 1 or more"]),
        ("modle.kind=mlp", &["did you mean `model`"]),
        ("--set nodes", &["must be KEY=VALUE"]),
        ("--device tpu", &["device `tpu` is unknown; use auto, cpu"]),
        ("--device wgpu:99", &["device `wgpu:99` is not present; this machine has cpu"]),
        ("--device cuda:99", &["device `cuda:99`"]),
        ("absent.toml", &["absent.toml"]),
    ];
    let sandbox = Sandbox::new();
    for (arguments, expected) in cases {
        sandbox.assert_fails(&format!("train {arguments}"), 2, expected);
    }
    sandbox.assert_fails(
        "compare --strategies ddp,diloco strategy.sync_every=0",
        2,
        &["`strategy.sync_every`"],
    );
    sandbox.assert_fails("resume nowhere", 2, &["is not the folder of a run"]);
    assert_eq!(std::fs::read_dir(sandbox.path(".")).unwrap().count(), 0);
}

fn what_is_too_large_or_too_deep_is_refused_for_that(_: &Device) {
    let sandbox = Sandbox::new();
    // Windows takes no longer command line.
    let dots = "a.".repeat(if cfg!(windows) { 15_000 } else { 60_000 });
    let brackets = format!("{}1{}", "[".repeat(40), "]".repeat(40));
    sandbox.write("deep.toml", format!("{}a = 1", "a.".repeat(16)));
    let too_deep = [
        format!("train {dots}a=1"),
        format!("compare --sweep={dots}a=1,2"),
        format!("train a={brackets}"),
        "train deep.toml".into(),
    ];
    for line in too_deep {
        sandbox.assert_fails(&line, 2, &["nests `a` more than 16 levels deep"]);
    }
    sandbox.assert_fails(&format!("train {}a=1", "a.".repeat(15)), 2, &["is not a setting"]);

    let mebibyte = gzip(format!("#{}\n", " ".repeat((1 << 20) - 2)).as_bytes());
    sandbox.write("large.toml", [mebibyte.repeat(2), gzip(b"steps = 2")].concat());
    assert_eq!(sandbox.json("train large.toml")["steps"], 2);
    sandbox.write("larger.toml", [mebibyte.repeat(16), gzip(b"steps = 2")].concat());
    sandbox.assert_fails("train larger.toml", 2, &["larger.toml: holds more than 16 MiB"]);

    // It has no content, and so takes no room on the disk.
    let sparse = std::fs::File::create(sandbox.path("huge.csv")).unwrap();
    sparse.set_len((4 << 30) + 1).unwrap();
    sandbox.assert_fails("train data.kind=csv data.path=huge.csv", 2, &["more than 4 GiB"]);
}

fn a_diverged_run_fails_and_keeps_its_last_good_checkpoint(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "optimizer.kind=sgd optimizer.lr=1000 optimizer.weight_decay=1 checkpoint.every=2 --steps 50";
    // The weights grow a thousandfold with each step, until the seventh gradient's norm overflows.
    let expected = ["node 0", "at step 7", "the last good checkpoint is that of step 6"];
    sandbox.assert_fails(&format!("train --out run {settings}"), 1, &expected);
    assert!(!sandbox.path("run/model.safetensors").exists());
    let skipping = format!("train {settings} on_non_finite=skip strategy.sync_every=99");
    sandbox.assert_fails(&skipping, 1, &["diverged", "at step 50"]);
}

fn settings_saved_on_windows_are_read(_: &Device) {
    let sandbox = Sandbox::new();
    let settings = "# Größe\r\nsteps = 3\r\n[model]\r\nhidden = [5]\r\n";
    let marked = format!("\u{feff}{settings}");
    for bytes in [
        marked.clone().into_bytes(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
    ] {
        sandbox.write("run.toml", bytes);
        assert_eq!(sandbox.json("train run.toml")["params"], 385);
    }
    sandbox.write("run.toml", "[data]\npath = \"C:\\data\\table.csv\"");
    sandbox.assert_fails("train run.toml", 2, &["line 2", "single quotes"]);
    sandbox.write("run.toml", "[data]\npath = \"C:\\temp\\new.csv\"\nkind = \"csv\"");
    sandbox.assert_fails("train run.toml", 2, &["data.path", "single quotes"]);
}

fn a_finished_runs_model_is_never_lost_by_accident(_: &Device) {
    let sandbox = Sandbox::new();
    sandbox.output("train --steps 3 --out run");
    let model = sandbox.read("run/model.safetensors");
    sandbox.assert_fails(
        "train --out run --overwrite model.init=run/model.safetensors",
        2,
        &["would delete it"],
    );
    sandbox.assert_fails(
        "train model.activation=tanh model.init=run/model.safetensors",
        2,
        &["other `model.activation`"],
    );
    sandbox.assert_fails("eval run data.validation=0.9", 2, &["would score training rows"]);
    std::fs::remove_dir_all(sandbox.path("run/checkpoints")).unwrap();
    sandbox.assert_fails("resume run", 2, &["has no checkpoint"]);
    assert!(sandbox.read("run/model.safetensors") == model);
}
