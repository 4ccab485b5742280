//! A random strategy on a random cluster, and what `train`, `plan` and `report` say of it.

use std::path::Path;

use manynode::experiment::{Planned, report};
use manynode::{Experiment, Registry, Summary};

use crate::dice::Dice;

/// A step of one node has this many tokens.
pub(super) const TOKENS: u64 = 8;
const MODEL: &str = "
    device = 'cpu'
    checkpoint.every = 0
    model = { kind = 'gpt', layers = 1, heads = 1, width = 8, context = 4 }
    data = { kind = 'synthetic', vocab = 16, batch_size = 2, validation = 0.002 }
    price = { accelerator_hour = 3600.0, gigabyte = 1e3 }
";

/// How a strategy's nodes depend on each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Manner {
    /// All wait for one mean, so a deadline can close the round.
    OneMean,
    /// The same without a deadline.
    InStep,
    /// Who works or who talks to whom follows from the nodes' numbers.
    Ordered,
    Asynchronous,
}

const STRATEGIES: [(&str, Manner); 24] = [
    ("ddp", Manner::OneMean),
    ("demo", Manner::OneMean),
    ("power-sgd", Manner::OneMean),
    ("parameter-server", Manner::OneMean),
    ("diloco sync_every=H", Manner::OneMean),
    ("sparse-loco sync_every=H", Manner::OneMean),
    ("fedavg sync_every=H", Manner::OneMean),
    ("fedadam sync_every=H", Manner::OneMean),
    ("sparta", Manner::InStep),
    ("sparta-diloco sync_every=H", Manner::InStep),
    ("streaming-diloco sync_every=H fragments=2", Manner::InStep),
    ("streaming-diloco sync_every=H fragments=1 delay=1", Manner::InStep),
    ("eager-diloco sync_every=H", Manner::InStep),
    ("delayed-diloco sync_every=H", Manner::InStep),
    ("des-loc sync_every=H first_moment_every=3", Manner::InStep),
    ("mt-dao sync_every=H", Manner::InStep),
    ("gossip sync_every=H", Manner::Ordered),
    ("noloco sync_every=H", Manner::Ordered),
    ("fedavg sync_every=H island_size=2", Manner::Ordered),
    ("fedavg sync_every=H participation=0.5", Manner::Ordered),
    ("async-diloco sync_every=H", Manner::Asynchronous),
    ("decoupled-diloco sync_every=H fragments=2", Manner::Asynchronous),
    ("parameter-server mode=async", Manner::Asynchronous),
    ("parameter-server mode=stale", Manner::Asynchronous),
];

#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    /// In bytes per second.
    pub(super) upload: f64,
    pub(super) download: f64,
    pub(super) latency: f64,
    /// The operations that it does in a second.
    pub(super) speed: f64,
    pub(super) site: usize,
}

#[derive(Clone, Debug)]
pub(super) enum Layout {
    Flat,
    /// Each with a fast link inside, which its nodes' own do not limit.
    DataCentres,
    /// With the bytes per second from each to each other.
    Regions([[f64; 2]; 2]),
}

#[derive(Clone, Debug)]
pub(super) struct Scenario {
    pub(super) manner: Manner,
    pub(super) machines: Vec<Machine>,
    pub(super) layout: Layout,
    /// Settings that decide the losses.
    pub(super) run: Vec<String>,
    /// Further settings of the cluster, which a report can change.
    pub(super) timing: Vec<String>,
    pub(super) closes_rounds: bool,
    /// Training takes far longer than planning, so only each strategy's first scenario is trained too.
    pub(super) is_trained: bool,
}

/// What a command says, with the collection.
#[derive(Debug)]
pub(super) struct Answer {
    pub(super) command: &'static str,
    pub(super) seconds: f64,
    pub(super) bytes: f64,
    pub(super) tokens: f64,
    pub(super) cost: Option<f64>,
}

impl Scenario {
    /// Every node always takes part in it. The strategies take turns by `number`.
    pub(super) fn draw(number: u64, dice: &Dice) -> Self {
        let (strategy, manner) = STRATEGIES[number as usize % STRATEGIES.len()];
        let strategy = strategy.replace('H', dice.pick(&["2", "4", "6", "40"]));
        let mut run = Vec::from_iter(
            format!("kind={strategy}").split(' ').map(|it| format!("strategy.{it}")),
        );
        let machine = |node: u64| Machine {
            upload: dice.pick(&[1e3, 3e4, 1e6]),
            download: dice.pick(&[2e3, 1e5, 1e7]),
            latency: dice.pick(&[0.0, 0.02, 0.3]),
            speed: dice.pick(&[5e4, 3e5, 5e5]),
            site: if node < 2 { node } else { dice.below(2) } as usize,
        };
        let machines: Vec<_> = (0..3 + dice.below(3)).map(machine).collect();
        run.extend([
            format!("nodes={}", machines.len()),
            format!("steps={}", 1 + dice.below(16)),
            format!("seed={}", dice.below(1000)),
        ]);
        let layout = match dice.below(3) {
            0 => Layout::Flat,
            1 => Layout::DataCentres,
            _ => Layout::Regions([(); 2].map(|()| [(); 2].map(|()| dice.pick(&[1e4, 1e7])))),
        };
        let options = [
            "all_reduce=tree",
            "object_store=true",
            "congestion=1kB/s",
            "backward_overlap=0.6 bucket=100B",
        ];
        let chosen = options.into_iter().filter(|_| dice.one_in(4)).flat_map(|it| it.split(' '));
        let timing = chosen.map(|it| format!("cluster.{it}")).collect();
        let is_trained = number < STRATEGIES.len() as u64;
        Self { manner, machines, layout, run, timing, closes_rounds: false, is_trained }
    }

    /// Lets some nodes fail, of which some return. The last node never does.
    pub(super) fn with_failures(mut self, dice: &Dice) -> Self {
        let failure = |_| {
            let node = dice.below(self.machines.len() as u64 - 1);
            let step = 1 + dice.below(10);
            format!("{{node={node},step={step},rejoin={}}}", step + dice.pick(&[1, 5, 9999]))
        };
        let failures: Vec<_> = (0..1 + dice.below(3)).map(failure).collect();
        self.run.push(format!("cluster.failures=[{}]", failures.join(",")));
        self
    }

    /// Gives it a deadline or a quorum, if its strategy takes one.
    pub(super) fn with_closing(mut self, dice: &Dice) -> Self {
        self.closes_rounds = self.manner == Manner::OneMean;
        let closing = dice.pick(&["quorum=2", "deadline=0.5s", "deadline=auto"]);
        self.run.extend(self.closes_rounds.then(|| format!("cluster.{closing}")));
        self
    }

    pub(super) fn with_tokens(mut self, tokens: u64) -> Self {
        self.run.retain(|setting| !setting.starts_with("steps="));
        self.run.push(format!("tokens={tokens}"));
        self
    }

    /// Whether the timing decides what work is done.
    pub(super) fn has_timed_work(&self) -> bool {
        self.closes_rounds || self.manner == Manner::Asynchronous
    }

    fn cluster(&self) -> Vec<String> {
        let each = |key: &str, value: fn(&Machine) -> String| {
            format!("cluster.{key}=[{}]", Vec::from_iter(self.machines.iter().map(value)).join(","))
        };
        let mut settings = vec![
            each("bandwidth", |it| format!("'{} B/s'", it.upload)),
            each("download_bandwidth", |it| format!("'{} B/s'", it.download)),
            each("latency", |it| format!("'{} s'", it.latency)),
            each("accelerator_tflops", |it| format!("{:e}", it.speed / 1e12)),
            "cluster.accelerator=h100".into(),
            "cluster.mfu=1.0".into(),
        ];
        if !matches!(self.layout, Layout::Flat) {
            settings.push(each("sites", |it| it.site.to_string()));
        }
        if let Layout::Regions([[_, out], [back, _]]) = self.layout {
            settings
                .push(format!("cluster.bandwidth_matrix=[['-','{out} B/s'],['{back} B/s','-']]"));
        }
        [settings, self.timing.clone()].concat()
    }

    pub(super) fn experiment(&self) -> Experiment {
        experiment(&[self.run.clone(), self.cluster()].concat())
    }

    /// With the all-reduce of training, where a plan might choose a quicker one.
    pub(super) fn plan(&self) -> Planned {
        let settings = self.experiment().settings().unwrap();
        let all_reduce = format!("cluster.all_reduce={}", settings["cluster"]["all_reduce"]);
        self.experiment().set(&all_reduce).unwrap().plan(&[], None).unwrap().rows.remove(0)
    }

    pub(super) fn train(&self, folder: &Path) -> Summary {
        self.experiment().run_in(folder).unwrap()
    }

    /// That of `plan`. If it is trained, also that of `train`, and of `report` on a run of the default cluster
    /// if that can be timed for this one.
    pub(super) fn answers(&self) -> Vec<Answer> {
        let planned = self.plan();
        let mut answers = vec![Answer {
            command: "plan",
            seconds: planned.hours * 3600.0,
            bytes: planned.estimate.total_bytes(),
            tokens: planned.tokens.unwrap(),
            cost: planned.cost,
        }];
        if !self.is_trained {
            return answers;
        }
        let root = tempfile::tempdir().unwrap();
        let trained = self.train(&root.path().join("own"));
        answers.push(Answer {
            command: "train",
            seconds: trained.sim_seconds + trained.collection_seconds,
            bytes: (trained.bytes_sent + trained.collection_bytes) as f64,
            tokens: trained.tokens.unwrap() as f64,
            cost: None,
        });
        if !self.has_timed_work() {
            let folder = root.path().join("default");
            let tokens = experiment(&self.run).run_in(&folder).unwrap().tokens.unwrap() as f64;
            let row = report(&[folder], &self.cluster(), &Registry::default())
                .unwrap()
                .standings()
                .remove(0);
            answers.push(Answer {
                command: "report",
                seconds: row.sim_seconds.unwrap() + row.collection_seconds.unwrap(),
                bytes: row.bytes_sent.unwrap() + row.collection_bytes.unwrap(),
                tokens,
                cost: None,
            });
        }
        answers
    }
}

fn experiment(settings: &[String]) -> Experiment {
    let model = Experiment::from_toml(MODEL).unwrap();
    settings.iter().try_fold(model, |experiment, setting| experiment.set(setting)).unwrap()
}
