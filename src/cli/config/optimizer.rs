use std::sync::Arc;

use manynode::{
    Adagrad, Adam, Decay, Error, Optimizer, Placement, Precision, RmsProp, Schedule, Sgd,
};

use super::muon::MuonForm;
use manynode_engine::settings::Section;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sgd,
    Adam,
    AdamW,
    RmsProp,
    Adagrad,
    Muon,
}

const KINDS: [(&str, Kind); 6] = [
    ("sgd", Kind::Sgd),
    ("adam", Kind::Adam),
    ("adamw", Kind::AdamW),
    ("rmsprop", Kind::RmsProp),
    ("adagrad", Kind::Adagrad),
    ("muon", Kind::Muon),
];

/// The defaults that depend on what an optimizer is for.
struct Defaults {
    kind: &'static str,
    sgd_lr: f64,
    momentum: f64,
    nesterov: bool,
    adam_lr: f64,
    adam_eps: f64,
    is_muloco: bool,
}

const PYTORCH: Defaults = Defaults {
    kind: "adamw",
    sgd_lr: 1e-3,
    momentum: 0.0,
    nesterov: false,
    adam_lr: 1e-3,
    adam_eps: 1e-8,
    is_muloco: false,
};

/// An optimizer, and what strategies need to know of it.
pub(super) struct Inner {
    pub(super) optimizer: Arc<dyn Optimizer>,
    pub(super) weight_decay: f64,
    /// The form of the Muon that MuLoCo must add, because the optimizer is another.
    pub(super) added_muon: Option<MuonForm>,
}

/// The nodes' optimizer, with PyTorch's defaults.
pub(super) fn inner(section: &mut Section, is_muloco: bool) -> Inner {
    read(section, &KINDS, Defaults { is_muloco, ..PYTORCH })
}

/// The optimizer of a model in RL: by default Adam at `lr`, with the eps that PPO usually has.
pub(super) fn for_rl(section: &mut Section, lr: f64, is_muloco: bool) -> Inner {
    let defaults =
        Defaults { kind: "adam", sgd_lr: lr, adam_lr: lr, adam_eps: 1e-5, is_muloco, ..PYTORCH };
    read(section, &KINDS, defaults)
}

/// Reads a learning rate whose key is not `lr`. The optimizer that gets it could not name that key.
pub(super) fn rate(section: &mut Section, key: &'static str, default: f64) -> f64 {
    let lr = section.get(key, default);
    if let Err(Error::Setting { problem, .. }) = Sgd::new(lr).check("") {
        section.refuse(key, problem);
    }
    lr
}

pub(super) fn placement(section: &mut Section) -> Placement {
    section.choice(
        "state",
        "device",
        &[
            ("device", Placement::Device),
            ("host", Placement::Host),
            ("sharded", Placement::Sharded),
        ],
    )
}

pub(super) fn precision(section: &mut Section, key: &'static str) -> Precision {
    let options: Vec<_> = Precision::ALL.iter().map(|&it| (it.name(), it)).collect();
    section.choice(key, "f32", &options)
}

/// An outer optimizer, whose SGD has the defaults of the DiLoCo paper but for `momentum`.
pub(super) fn outer(section: &mut Section, momentum: f64) -> Arc<dyn Optimizer> {
    let without_muon = &KINDS[..KINDS.len() - 1];
    let defaults = Defaults { kind: "sgd", sgd_lr: 0.7, momentum, nesterov: true, ..PYTORCH };
    read(section, without_muon, defaults).optimizer
}

fn read(section: &mut Section, kinds: &[(&'static str, Kind)], defaults: Defaults) -> Inner {
    let Defaults { sgd_lr, momentum, nesterov, adam_lr, adam_eps, is_muloco, .. } = defaults;
    let kind = section.choice("kind", defaults.kind, kinds);
    let default_lr = match kind {
        Kind::Sgd => sgd_lr,
        Kind::Adam | Kind::AdamW => adam_lr,
        Kind::RmsProp | Kind::Adagrad => 1e-2,
        Kind::Muon => 0.02,
    };
    let lr = section.get("lr", default_lr);
    let weight_decay = section.get("weight_decay", if kind == Kind::AdamW { 0.01 } else { 0.0 });
    let decay =
        section.choice("decay", "all", &[("all", Decay::All), ("matrices", Decay::Matrices)]);
    let optimizer: Arc<dyn Optimizer> = match kind {
        Kind::Muon => {
            let rest = Adam::decoupled(rate(section, "adamw_lr", 1e-3))
                .weight_decay(weight_decay)
                .decay(decay);
            Arc::new(
                MuonForm::read(section, "nesterov", is_muloco)
                    .at_rate(lr)
                    .momentum(section.get("momentum", 0.95))
                    .weight_decay(weight_decay)
                    .rest(rest),
            )
        }
        Kind::Sgd => {
            let sgd = Sgd::new(lr).momentum(section.get("momentum", momentum));
            Arc::new(
                sgd.nesterov(section.get("nesterov", nesterov))
                    .weight_decay(weight_decay)
                    .decay(decay),
            )
        }
        Kind::Adam | Kind::AdamW => {
            let adam = if kind == Kind::Adam { Adam::new(lr) } else { Adam::decoupled(lr) };
            let adam =
                adam.betas(section.get("betas", [0.9, 0.999])).eps(section.get("eps", adam_eps));
            Arc::new(adam.weight_decay(weight_decay).decay(decay))
        }
        Kind::RmsProp => {
            let rmsprop =
                RmsProp::new(lr).alpha(section.get("alpha", 0.99)).eps(section.get("eps", 1e-8));
            Arc::new(rmsprop.weight_decay(weight_decay).decay(decay))
        }
        Kind::Adagrad => Arc::new(
            Adagrad::new(lr).eps(section.get("eps", 1e-10)).weight_decay(weight_decay).decay(decay),
        ),
    };
    // Checked here, where its keys are known: a strategy may wrap it in another optimizer.
    if let Err(Error::Setting { key, problem, .. }) = optimizer.check("") {
        section.refuse(key.trim_start_matches('.'), problem);
    }
    let nesterov_key = if kind == Kind::Sgd { "muon_nesterov" } else { "nesterov" };
    let added_muon =
        (is_muloco && kind != Kind::Muon).then(|| MuonForm::read(section, nesterov_key, true));
    Inner { optimizer, weight_decay, added_muon }
}

pub(super) fn schedule(section: &mut Section, default: &str) -> Schedule {
    type Decaying = fn(f64) -> Schedule;
    let kinds: [(_, Option<Decaying>); 3] = [
        ("constant", None),
        ("linear", Some(Schedule::linear)),
        ("cosine", Some(Schedule::cosine)),
    ];
    let schedule = match section.choice("kind", default, &kinds) {
        Some(decaying) => decaying(section.get("min_factor", 0.0)),
        None => Schedule::constant(),
    };
    schedule.warmup_steps(section.get("warmup_steps", 0))
}
