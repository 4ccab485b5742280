use std::sync::Arc;

use manynode::{Adagrad, Adam, Decay, Optimizer, RmsProp, Schedule, Sgd};

use super::reader::Section;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Sgd,
    Adam,
    AdamW,
    RmsProp,
    Adagrad,
}

const KINDS: [(&str, Kind); 5] = [
    ("sgd", Kind::Sgd),
    ("adam", Kind::Adam),
    ("adamw", Kind::AdamW),
    ("rmsprop", Kind::RmsProp),
    ("adagrad", Kind::Adagrad),
];

/// The defaults of SGD: its learning rate and momentum, and whether that is Nesterov's.
type SgdDefaults = (f64, f64, bool);

/// The nodes' optimizer, with PyTorch's defaults.
pub(super) fn inner(section: &mut Section) -> Arc<dyn Optimizer> {
    read(section, "adamw", (1e-3, 0.0, false))
}

/// An outer optimizer, whose SGD has the defaults of the DiLoCo paper.
pub(super) fn outer(section: &mut Section) -> Arc<dyn Optimizer> {
    read(section, "sgd", (0.7, 0.9, true))
}

fn read(
    section: &mut Section,
    default: &str,
    (sgd_lr, momentum, nesterov): SgdDefaults,
) -> Arc<dyn Optimizer> {
    let kind = section.choice("kind", default, &KINDS);
    let default_lr = match kind {
        Kind::Sgd => sgd_lr,
        Kind::Adam | Kind::AdamW => 1e-3,
        Kind::RmsProp | Kind::Adagrad => 1e-2,
    };
    let lr = section.get("lr", default_lr);
    let weight_decay = section.get("weight_decay", if kind == Kind::AdamW { 0.01 } else { 0.0 });
    let decay =
        section.choice("decay", "all", &[("all", Decay::All), ("matrices", Decay::Matrices)]);
    match kind {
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
            let adam = adam.betas(section.get("betas", [0.9, 0.999])).eps(section.get("eps", 1e-8));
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
    }
}

pub(super) fn schedule(section: &mut Section) -> Schedule {
    type Decaying = fn(f64) -> Schedule;
    let kinds: [(_, Option<Decaying>); 3] = [
        ("constant", None),
        ("linear", Some(Schedule::linear)),
        ("cosine", Some(Schedule::cosine)),
    ];
    let schedule = match section.choice("kind", "constant", &kinds) {
        Some(decaying) => decaying(section.get("min_factor", 0.0)),
        None => Schedule::constant(),
    };
    schedule.warmup_steps(section.get("warmup_steps", 0))
}
