//! From what the stand-ins have shown to the real run's settings, days and cost.

use std::path::{Path, PathBuf};

use manynode_base::Result;
use manynode_base::settings::table::lookup;
use manynode_experiment::Planned;
use manynode_figures::format::count;
use manynode_store::OutputFolder;
use toml::{Table, Value};

use super::climb::{Ceiling, Climb};
use super::evidence::{Evidence, Tuned};
use super::fleet::Fleet;
use super::lab::Mode;
use super::real_run::{Kind, set, with_each};
use super::results::{Advice, Advised, SetAside, time};
use super::stand_in::to_digits;
use super::support::Shortfall;
use crate::forecast::Interval;
use crate::tuning::number;

pub(super) const PAGE: &str = "advice.html";
/// The best rate of a small model is known only roughly, so a larger ratio of two is taken for noise.
const LARGEST_RATIO: f64 = 4.0;
const TRANSFER_FACTOR: &str = "cluster.transfer_factor";
/// The most by which the clock was too quick on a real rig, before it was calibrated.
const SLOW_TRANSFERS: f64 = 1.28;

/// The advice, with what its files show besides.
pub(super) struct Conclusion<'a> {
    pub(super) advice: Advice,
    /// For each row of its ranking.
    pub(super) finalists: Vec<Finalist<'a>>,
}

pub(super) struct Finalist<'a> {
    pub(super) evidence: Evidence<'a>,
    /// All settings of the real run.
    pub(super) config: Table,
}

/// What a conclusion is drawn from.
pub(super) struct Findings<'a> {
    pub(super) fleet: &'a Fleet,
    pub(super) climb: &'a Climb<'a>,
    pub(super) ceiling: Ceiling,
    pub(super) folder: &'a Path,
}

impl<'a> Findings<'a> {
    /// `set_aside` has those that were never trained.
    pub(super) fn conclude(&self, set_aside: Vec<SetAside>) -> Result<Conclusion<'a>> {
        let evidence = self.climb.stand_ins.iter().map(|it| self.climb.evidence(it));
        let (finalists, fallen) = finalists(evidence.collect::<Result<_>>()?);
        let params = self.climb.stand_ins[0].candidate.plan.params;
        let sizes = finalists.iter().map(Evidence::sizes).min_by_key(Vec::len).unwrap_or_default();
        let shortfall = Shortfall::of(self.climb, self.ceiling, &sizes, params)?;
        let mut remarks = self.fleet.remarks.clone();
        if finalists.len() == 1 {
            remarks.push(format!("No other strategy could be ranked beside DDP; {PAGE} says why."));
        }
        remarks.extend(shortfall.as_ref().map(|it| it.remark.clone()));

        let mut rows = Vec::new();
        for evidence in finalists {
            let (row, config) = self.advised(&evidence, shortfall.as_ref())?;
            rows.push((row, Finalist { evidence, config }));
        }
        rows.sort_by(|a, b| a.0.days.total_cmp(&b.0.days));
        let (ranking, finalists): (Vec<_>, _) = rows.into_iter().unzip();
        let advice = Advice {
            ranking: ranking.iter().map(|row| with_rivals(row, &ranking)).collect(),
            set_aside: fallen.iter().map(|it| self.why_fallen(it)).chain(set_aside).collect(),
            remarks,
            folder: self.folder.into(),
            page: self.folder.join(PAGE),
        };
        Ok(Conclusion { advice, finalists })
    }

    /// With all the settings of its real run.
    fn advised(
        &self,
        evidence: &Evidence,
        shortfall: Option<&Shortfall>,
    ) -> Result<(Advised, Table)> {
        let real = &self.fleet.real;
        let candidate = evidence.stand_in.candidate;
        let factor = evidence.factor.unwrap_or(Interval::ONE);
        let given = real.get("tokens").and_then(number).or(candidate.plan.tokens).unwrap_or(1.0);
        let tokens = if factor.middle == 1.0 { given } else { to_digits(given * factor.middle, 3) };
        let mut settings = candidate.traffic.clone();
        settings.extend(self.tuned_for_real_run(evidence)?);

        let mut own = with_each(&candidate.kind.settings, &settings);
        set(&mut own, "tokens", tokens);
        let plan = real.plan(&own)?;
        let slow_plan = match real.get(TRANSFER_FACTOR) {
            Some(_) => plan.clone(),
            None => real.plan(&with_each(
                &own,
                &Table::from_iter([(TRANSFER_FACTOR.into(), SLOW_TRANSFERS.into())]),
            ))?,
        };
        let low = factor.low / factor.middle;
        let high = factor.high / factor.middle;
        let sizes = evidence.sizes();
        let label = evidence.stand_in.label.clone();
        let row = Advised {
            strategy: candidate.kind.config.strategy_name,
            config: config_path(self.folder, &label),
            label,
            settings,
            nodes: self.fleet.nodes.clone(),
            tokens,
            tokens_low: (tokens * low).round(),
            tokens_high: (tokens * high).round(),
            days: plan.days,
            days_low: plan.days * low,
            days_high: slow_plan.days.max(plan.days) * high,
            cost: plan.cost,
            cost_low: plan.cost.map(|cost| cost * low),
            cost_high: slow_plan.cost.zip(plan.cost).map(|(slow, cost)| slow.max(cost) * high),
            too_close_to: Vec::new(),
            sizes: sizes.len(),
            largest_params: self.climb.rungs[sizes.last().copied().unwrap_or(0)].params,
            is_supported: shortfall.is_none(),
            enough_budget_seconds: shortfall.and_then(|it| it.seconds).map(f64::ceil),
        };
        Ok((row, as_planned(real.with(&own), &plan)))
    }

    /// By dotted key. The baseline's rate is the one that the user has given, or else is carried up. Others
    /// keep their ratio to that.
    fn tuned_for_real_run(&self, evidence: &Evidence) -> Result<Table> {
        let last = evidence.last_tuned(self.climb.trials(Mode::Recall))?;
        let Some(Tuned { rung, own, of_baseline }) = last else { return Ok(Table::new()) };
        let baseline = &self.climb.stand_ins[0];
        let Kind { config, settings: given } = baseline.candidate.kind;
        let width = lookup(&config.resolved, "model.width").and_then(number).unwrap_or(1.0);
        let widths = [self.climb.rungs[rung].width, width as usize];
        let mut settings = evidence.stand_in.carried(&own, widths[0], widths[1]);
        for (key, carried) in &baseline.carried(&of_baseline, widths[0], widths[1]) {
            let rates = [own.get(key), of_baseline.get(key), lookup(given, key).or(Some(carried))];
            if let [Some(own), Some(of_baseline), Some(real)] = rates.map(|it| it.and_then(number))
            {
                let ratio = (own / of_baseline).clamp(LARGEST_RATIO.recip(), LARGEST_RATIO);
                settings.insert(key.clone(), to_digits(real * ratio, 3).into());
            }
        }
        Ok(settings)
    }

    fn why_fallen(&self, evidence: &Evidence) -> SetAside {
        let size = |rung: usize| count(self.climb.rungs[rung].params);
        let time = time(evidence.hours() / 24.0);
        let reason = match (evidence.diverged_at(), evidence.height) {
            (Some(rung), _) => format!("diverged at {} parameters", size(rung)),
            _ if evidence.readings.is_empty() => "has not been held against DDP".into(),
            (_, 0) => format!("was not tuned, and one run with its defaults says {time}"),
            (_, height) => {
                format!("went no further than {} parameters, which say {time}", size(height - 1))
            }
        };
        SetAside::new(&evidence.stand_in.label, reason)
    }
}

/// Parts the baseline, which is first, and those that have climbed highest from the rest. A forecast from
/// fewer sizes may look better only because it knows less. There is no ranking without a rival that was tried.
fn finalists(mut evidence: Vec<Evidence>) -> (Vec<Evidence>, Vec<Evidence>) {
    let mut rivals = evidence.split_off(1);
    rivals.sort_by(|a, b| b.height.cmp(&a.height).then(a.hours().total_cmp(&b.hours())));
    // Where the budget ended on a rung that only one has reached, the next best stays in.
    let judged = rivals.iter().filter(|it| it.factor.is_some());
    let least = judged.map(|it| it.height).take(2).min();
    let has_untried = rivals.iter().any(|it| it.readings.is_empty());
    let (mut finalists, fallen): (Vec<_>, _) =
        rivals.into_iter().partition(|it| it.factor.is_some() && Some(it.height) >= least);
    if !finalists.is_empty() || !has_untried {
        finalists.extend(evidence);
    }
    (finalists, fallen)
}

fn with_rivals(row: &Advised, all: &[Advised]) -> Advised {
    let overlaps = |it: &&Advised| it.days_low <= row.days_high && row.days_low <= it.days_high;
    let rivals = all.iter().filter(|it| it.label != row.label).filter(overlaps);
    Advised { too_close_to: rivals.map(|it| it.label.clone()).collect(), ..row.clone() }
}

/// Adds what a plan chooses by itself, and `train` does not.
fn as_planned(mut settings: Table, plan: &Planned) -> Table {
    // That is where the stand-ins trained.
    settings.remove("device");
    if let Ok(name) = Value::try_from(plan.all_reduce) {
        set(&mut settings, "cluster.all_reduce", name);
    }
    if let Some(memory) = plan.memory.filter(|it| it.micro_batches > 1) {
        set(&mut settings, "data.micro_batches", memory.micro_batches as i64);
    }
    settings
}

/// The real run's configuration under the candidate with this label.
pub(super) fn config_path(folder: &Path, label: &str) -> PathBuf {
    folder.join(format!("{}.toml", OutputFolder::name_for(&label.replace([' ', '='], "-"))))
}
