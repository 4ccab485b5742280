use std::sync::Arc;

use manynode::strategies::{Ddp, Diloco, FedAvg, Islands, Selection, Sparta};
use manynode::{Communication, Strategy};

use super::optimizer;
use super::reader::{Read, Section};

const KINDS: [(&str, Read<Arc<dyn Strategy>>); 5] = [
    ("ddp", |_| Arc::new(Ddp::new())),
    ("fedavg", |section| Arc::new(fedavg(section))),
    ("diloco", |section| Arc::new(diloco(section))),
    ("sparta", |section| Arc::new(sparta(section))),
    ("sparta-diloco", |section| Arc::new(sparta(section).then(diloco(section)))),
];

pub(super) fn read(section: &mut Section) -> (&'static str, Arc<dyn Strategy>) {
    let (name, read) = section.named_choice("kind", "diloco", &KINDS);
    (name, read(section))
}

fn sync_every(section: &mut Section) -> u64 {
    section.get("sync_every", 20)
}

fn fedavg(section: &mut Section) -> FedAvg {
    let fedavg = FedAvg::new(sync_every(section));
    match section.optional("island_size") {
        Some(size) => fedavg.grouping(Islands::of(size)),
        None => fedavg,
    }
}

fn diloco(section: &mut Section) -> Diloco {
    Diloco::new(sync_every(section)).outer(section.section("outer", optimizer::outer))
}

fn sparta(section: &mut Section) -> Sparta {
    type Selector = fn(f64) -> Selection;
    let selectors: [(_, Selector); 3] = [
        ("random", Selection::Random),
        ("shuffled", Selection::Shuffled),
        ("partitioned", Selection::Partitioned),
    ];
    let fraction = section.get("fraction", 0.05);
    Sparta::new(section.choice("selector", "random", &selectors)(fraction))
}
