//! The run that advice is asked for, and its plans.

use manynode_base::settings::table::{flatten, lookup, merge, nest, remove};
use manynode_base::{Error, Result, require};
use manynode_experiment::job::Job;
use manynode_experiment::plan::{PlanCase, USUAL_CONTEXT, narrowed};
use manynode_experiment::{Config, GRID, Planned, Request, Source, strategy_names};
use toml::{Table, Value};

/// The strategy whose loss all others have to reach.
const BASELINE: &str = "ddp";
/// The tables whose keys depend on the strategy.
const OWN_TABLES: [&str; 2] = ["strategy", "optimizer"];
/// Unless the user says otherwise, the rate rises over one of this many parts of a run, up to so many steps.
pub(super) const WARM_UP_PARTS: u64 = 20;
const LONGEST_WARM_UP: u64 = 2000;

/// The user's model on the user's cluster, under no strategy yet.
#[derive(Clone)]
pub(super) struct RealRun {
    /// Its registry and controls, and the settings as they were given.
    pub(super) request: Request,
    /// Without [`OWN_TABLES`], and with its length in tokens.
    pub(super) settings: Table,
}

/// A kind of strategy, with what the user has said about it.
pub(super) struct Kind {
    pub(super) config: Config,
    /// The keys of [`OWN_TABLES`] that apply to it.
    pub(super) settings: Table,
}

impl RealRun {
    pub(super) fn new(request: &Request) -> Result<Self> {
        let source = &request.source;
        if !source.has_data() {
            let problem = "is needed: the stand-ins train on a sample of your text, as in `--set data.path=corpus.txt`";
            return Err(Error::setting("data.path", problem));
        }
        if source.has("model.lora") {
            let problem = "cannot be forecast, since stand-ins start from nothing; `tune` can train your model itself";
            return Err(Error::setting("model.lora", problem));
        }
        if source.has("cluster.faulty_nodes") {
            let problem = "would spoil DDP's loss, which all others are held against; `compare` shows which means withstand them";
            return Err(Error::setting("cluster.faulty_nodes", problem));
        }
        let config = kinds(request, &[])?.swap_remove(0).config;
        if config.model.context().is_none() {
            let problem = "must be a language model; `tune` compares strategies on any other";
            return Err(Error::setting("model.kind", problem));
        }
        require(config.trainer.nodes >= 2, "nodes", "at least 2", config.trainer.nodes)?;

        let mut settings = source.merged();
        let unwanted = config.displaced.iter().map(String::as_str).chain(OWN_TABLES).chain([GRID]);
        unwanted.for_each(|key| remove(&mut settings, key));
        let mut real = Self { request: request.clone(), settings };
        if !source.has("model.init") && !source.has("data.vocab") {
            // Otherwise each plan would read the corpus to count them.
            real.set("data.vocab", Job::load_on_cpu(&config)?.data.schema.outputs as i64);
        }
        if !source.has("tokens") || config.displaced.iter().any(|key| key == "tokens") {
            let tokens = real.plan(&plain_baseline())?.tokens.unwrap_or_default();
            ["steps", "epochs"].iter().for_each(|key| remove(&mut real.settings, key));
            real.set("tokens", tokens);
        }
        Ok(real)
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        set(&mut self.settings, key, value);
    }

    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        lookup(&self.settings, key)
    }

    /// Whether the command line sets this key, which is then left as it is.
    pub(super) fn is_fixed(&self, key: &str) -> bool {
        self.request.source.overridden(key).is_some()
    }

    /// All its settings, with `own` on top.
    pub(super) fn with(&self, own: &Table) -> Table {
        let mut settings = self.settings.clone();
        merge(&mut settings, own.clone());
        settings
    }

    /// What it costs with `own` on top, which names a strategy.
    pub(super) fn plan(&self, own: &Table) -> Result<Planned> {
        plan(&self.request, self.with(own))
    }

    /// The same run on these of its nodes.
    pub(super) fn on(&self, nodes: &[usize]) -> Result<Self> {
        let source = Source::of_table(self.settings.clone());
        let experiment = Request { source, ..self.request.clone() }.into_experiment();
        let settings = Request::of(narrowed(&experiment, nodes)?).source.merged();
        Ok(Self { settings, ..self.clone() })
    }

    /// Gives it a schedule if it has none. Runs that end at a high rate would be ranked by their noise.
    pub(super) fn complete_schedule(&mut self, steps: u64) {
        if self.get("schedule.kind").is_none() {
            let mut schedule = nest("schedule.kind", "cosine".into());
            let warm_up = (steps / WARM_UP_PARTS).min(LONGEST_WARM_UP);
            set(&mut schedule, "schedule.warmup_steps", warm_up as i64);
            merge(&mut schedule, std::mem::take(&mut self.settings));
            self.settings = schedule;
        }
    }

    /// Whether its rounds may close before all nodes are ready.
    pub(super) fn has_deadlines(&self) -> bool {
        self.get("cluster.deadline").or(self.get("cluster.quorum")).is_some()
    }

    /// A stand-in's settings, with this run's clock.
    pub(super) fn clock_for(&self, stand_in: Table) -> Table {
        let mut real = self.settings.clone();
        remove(&mut real, "price");
        Source::of_table(stand_in).standing_for(&Source::of_table(real)).merged()
    }

    /// The same run on the default cluster.
    pub(super) fn without_cluster(&self) -> Self {
        let mut bare = self.clone();
        ["cluster", "price", "memory"].iter().for_each(|key| remove(&mut bare.settings, key));
        bare
    }
}

/// The same with a GPT of about `params` as its model, which is about 128 times as wide as deep. It is given
/// a shape so that the configurations that are written describe it.
pub(super) fn with_model_of(request: &Request, params: usize) -> Result<Request> {
    let mut source = request.source.clone();
    let given = |key| lookup(&request.source.merged(), key).and_then(Value::as_integer);
    let context = given("model.context").unwrap_or(USUAL_CONTEXT as i64);
    let rows = (context + given("data.vocab").unwrap_or(0)) as f64;
    let params = params as f64;
    let layers = (params / (12.0 * 128.0 * 128.0)).cbrt().round().max(1.0);
    // It solves 12 x layers x width^2 + rows x width = params.
    let width = ((rows * rows + 48.0 * layers * params).sqrt() - rows) / (24.0 * layers);
    let heads = (width / 64.0).ceil();
    let width = heads * (width / heads).round().max(1.0);
    source.remove("model");
    let shape = format!("kind = 'gpt', layers = {layers}, heads = {heads}, width = {width}");
    let source = source.with(&format!("model={{ {shape}, context = {context} }}"))?;
    Ok(Request { source, ..request.clone() })
}

/// The plan of `settings`, which name a strategy.
pub(super) fn plan(request: &Request, settings: Table) -> Result<Planned> {
    let strategy = lookup(&settings, "strategy.kind").and_then(Value::as_str).unwrap_or(BASELINE);
    let case = PlanCase { strategy: strategy.into(), swept: Vec::new() };
    let request = Request { source: Source::of_table(settings), ..request.clone() };
    Ok(request.plan(&[case], true, None)?.rows.swap_remove(0))
}

/// DDP with nothing else set.
fn plain_baseline() -> Table {
    nest("strategy.kind", BASELINE.into())
}

/// The baseline, and then the strategies that are `listed`, or else all. Only among those is DDP compressed.
pub(super) fn kinds(request: &Request, listed: &[String]) -> Result<Vec<Kind>> {
    let Request { source, registry, .. } = request;
    let asked = source.strategies(listed, &strategy_names(registry));
    let names = [&[BASELINE.into()], &asked[..]].concat();
    let mut kinds = Vec::<Kind>::new();
    for config in Config::compared(&source.under_each(&names)?, registry)? {
        if kinds.iter().skip(1).any(|kind| kind.config.strategy_name == config.strategy_name) {
            continue;
        }
        let mut settings = Table::new();
        for (key, value) in flatten(&config.resolved) {
            let is_own = key.split_once('.').is_some_and(|(it, _)| OWN_TABLES.contains(&it));
            if is_own && config.chosen.contains(&key) {
                set(&mut settings, &key, value.clone());
            }
        }
        kinds.push(Kind { config, settings });
    }
    kinds[0].settings.extend(plain_baseline());
    Ok(kinds)
}

/// Sets a dotted key.
pub(super) fn set(table: &mut Table, key: &str, value: impl Into<Value>) {
    merge(table, nest(key, value.into()));
}

/// `table` with each value of `dotted` under its key.
pub(super) fn with_each(table: &Table, dotted: &Table) -> Table {
    let mut table = table.clone();
    dotted.iter().for_each(|(key, value)| set(&mut table, key, value.clone()));
    table
}
