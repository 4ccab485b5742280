use std::sync::Arc;

use manynode::strategies::{
    AsyncDiloco, Consistency, Ddp, Demo, Diloco, FedAdam, FedAvg, Gossip, Islands, Noloco,
    PowerSgd, Selection, ServerSgd, Sparta, Split, StreamingDiloco, Topology, sparse_loco,
};
use manynode::{Adam, Communication, Compression, Optimizer, Sgd, Strategy};

use super::optimizer::{self, Inner};
use manynode_engine::settings::Section;

/// Reads one kind's keys. It may draw on the inner optimizer, or replace it.
type Read = fn(&mut Section, &mut Inner) -> Arc<dyn Strategy>;

const KINDS: [(&str, Read); 15] = [
    ("ddp", |it, _| Arc::new(Ddp::new().compression(compression(it, Route::AllReduce)))),
    ("fedavg", |it, _| Arc::new(fedavg(it))),
    ("diloco", |it, _| Arc::new(diloco(it, 20, 0.9))),
    ("sparta", |it, _| Arc::new(sparta(it))),
    ("sparta-diloco", |it, _| Arc::new(sparta(it).then(diloco(it, 20, 0.9)))),
    ("demo", |it, inner| Arc::new(demo(it).weight_decay(inner.weight_decay))),
    ("streaming-diloco", |it, _| Arc::new(streaming_diloco(it))),
    ("sparse-loco", |it, _| Arc::new(sparse(it))),
    ("muloco", |it, inner| Arc::new(muloco(it, inner))),
    ("power-sgd", |it, _| Arc::new(power_sgd(it))),
    ("gossip", |it, _| Arc::new(gossip(it))),
    ("noloco", |it, _| Arc::new(noloco(it))),
    ("fedadam", |it, _| Arc::new(fedadam(it))),
    ("async-diloco", |it, _| Arc::new(async_diloco(it))),
    ("parameter-server", |it, _| Arc::new(parameter_server(it))),
];

pub(in crate::cli) fn names() -> Vec<&'static str> {
    KINDS.iter().map(|kind| kind.0).collect()
}

/// Whether the settings ask for MuLoCo, on which the keys of `[optimizer]` depend.
pub(super) fn is_muloco(top: &Section) -> bool {
    let kind = top.peek("strategy.kind").and_then(toml::Value::as_str);
    kind.is_some_and(|kind| kind.trim().eq_ignore_ascii_case("muloco"))
}

pub(super) fn read(
    section: &mut Section,
    default: &str,
    inner: &mut Inner,
) -> (&'static str, Arc<dyn Strategy>) {
    let (name, read) = section.named_choice("kind", default, &KINDS);
    (name, read(section, inner))
}

/// How a strategy's compressed values travel.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    /// They are added up on the way, and the result comes back in the same form.
    AllReduce,
    /// To neighbours, or to a server that answers with whole values.
    Direct,
}

impl Route {
    /// Sampled nodes talk to a server.
    fn for_participation(share: f64) -> Self {
        if share < 1.0 { Self::Direct } else { Self::AllReduce }
    }
}

fn compression(strategy: &mut Section, route: Route) -> Compression {
    let kinds = [
        ("none", Some(Compression::default())),
        ("f16", Some(Compression::f16())),
        ("bf16", Some(Compression::bf16())),
        ("int8", Some(Compression::bits(8))),
        ("int4", Some(Compression::bits(4))),
        ("int2", Some(Compression::bits(2))),
        ("top-k", None),
    ];
    strategy.section("compression", |section| {
        let compression = match section.choice("kind", "none", &kinds) {
            Some(none) if none.is_none() => return none,
            Some(dense) if route == Route::AllReduce => {
                dense.round_result(section.optional("round_result").unwrap_or(false))
            }
            Some(dense) => dense,
            None => top_k(section, 32),
        };
        if section.get("error_feedback", false) {
            compression.error_feedback(section.get("decay", 1.0))
        } else {
            compression
        }
    })
}

fn top_k(section: &mut Section, default_bits: u64) -> Compression {
    let top_k = Compression::top_k(section.get("density", 0.03), section.get("chunk", 4096));
    let bits = section.get("bits", default_bits);
    let Ok(bits) = bits.try_into() else {
        section.refuse("bits", format!("must be from 1 to 8, or 32, not {bits}"));
        return top_k;
    };
    top_k.value_bits(bits)
}

fn fedavg(section: &mut Section) -> FedAvg {
    let sync_every = section.get("sync_every", 20);
    let participation = section.get("participation", 1.0);
    let fedavg = FedAvg::new(sync_every)
        .participation(participation)
        .proximal(section.get("proximal", 0.0))
        .compression(compression(section, Route::for_participation(participation)));
    section.optional("island_size").into_iter().map(Islands::of).fold(fedavg, FedAvg::grouping)
}

fn diloco(section: &mut Section, sync_every: u64, momentum: f64) -> Diloco {
    Diloco::new(section.get("sync_every", sync_every))
        .outer(section.section("outer", |outer| optimizer::outer(outer, momentum)))
        .compression(compression(section, Route::AllReduce))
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

fn demo(section: &mut Section) -> Demo {
    Demo::new()
        .decay(section.get("decay", 0.999))
        .top_k(section.get("top_k", 32))
        .chunk(section.get("chunk", 64))
}

fn streaming_diloco(section: &mut Section) -> StreamingDiloco {
    let splits =
        [("equal", Split::Equal), ("sequential", Split::Sequential), ("strided", Split::Strided)];
    StreamingDiloco::new(section.get("sync_every", 20), section.get("fragments", 4))
        .split(section.choice("split", "equal", &splits))
        .delay(section.get("delay", 0))
        .mix(section.get("mix", 0.0))
        .outer(section.section("outer", |outer| optimizer::outer(outer, 0.9)))
        .compression(compression(section, Route::AllReduce))
}

fn sparse(section: &mut Section) -> Diloco {
    let sync_every = section.get("sync_every", 20);
    let form = top_k(section, 2);
    let decay = section.get("decay", 0.95);
    let lr = section.get("lr", 1.0);
    let is_flat = section.choice("rule", "authors", &[("authors", false), ("flat", true)]);
    if !is_flat {
        return sparse_loco(sync_every, form, decay, lr);
    }
    let compression = form.error_feedback(decay);
    // DiLoCo would name these as keys of its `compression` and `outer`.
    section.check_own(compression.check("strategy"));
    section.check_own(Sgd::new(lr).check("strategy"));
    Diloco::new(sync_every).outer(Sgd::new(lr)).compression(compression)
}

fn muloco(section: &mut Section, inner: &mut Inner) -> Diloco {
    if let Some(form) = inner.added_muon {
        let muon = form.at_rate(optimizer::rate(section, "muon_lr", 0.02));
        let muon = muon.weight_decay(inner.weight_decay).rest(inner.optimizer.clone());
        inner.optimizer = Arc::new(muon);
    }
    diloco(section, 30, 0.6)
}

fn power_sgd(section: &mut Section) -> PowerSgd {
    PowerSgd::new(section.get("rank", 2)).start_after(section.get("start_after", 0))
}

fn gossip(section: &mut Section) -> Gossip {
    let topologies = [
        ("ring", Topology::Ring),
        ("exponential", Topology::Exponential),
        ("pairs", Topology::Pairs),
    ];
    Gossip::new(section.choice("topology", "ring", &topologies))
        .sync_every(section.get("sync_every", 1))
        .compression(compression(section, Route::Direct))
}

fn noloco(section: &mut Section) -> Noloco {
    Noloco::new(section.get("sync_every", 50))
        .lr(section.get("lr", 0.7))
        .pull(section.get("pull", 0.7))
        .momentum(section.get("momentum", 0.5))
        .compression(compression(section, Route::Direct))
}

fn fedadam(section: &mut Section) -> FedAdam {
    let server = Adam::new(section.get("lr", 0.01)).betas(section.get("betas", [0.9, 0.99]));
    let sync_every = section.get("sync_every", 20);
    let server = server.eps(section.get("eps", 1e-3));
    let participation = section.get("participation", 1.0);
    FedAdam::new(sync_every)
        .server(server)
        .bias_correction(section.get("bias_correction", false))
        .participation(participation)
        .compression(compression(section, Route::for_participation(participation)))
}

fn async_diloco(section: &mut Section) -> AsyncDiloco {
    let strategy = AsyncDiloco::new(section.get("sync_every", 20))
        .lr(section.get("lr", 0.7))
        .momentum(section.get("momentum", 0.9))
        .scale_steps(section.get("scale_steps", false))
        .compression(compression(section, Route::Direct));
    section.optional("buffer").into_iter().fold(strategy, AsyncDiloco::buffer)
}

fn parameter_server(section: &mut Section) -> ServerSgd {
    let modes = [
        ("sync", Some(Consistency::Synchronous)),
        ("async", Some(Consistency::Asynchronous)),
        ("stale", None),
    ];
    let consistency = section
        .choice("mode", "sync", &modes)
        .unwrap_or_else(|| Consistency::Stale(section.get("max_staleness", 2)));
    ServerSgd::new(consistency).compression(compression(section, Route::Direct))
}
