//! Which runs win, by how much, and on what network others would.

use manynode_figures::format::{bandwidth, count, duration, loss, printable};

use super::bandwidth::{Crossing, bandwidths, nearest_crossing};
use super::curves::band;
use super::{Group, Report, Saved};

/// A group with the figure that it is judged by, of which less is better.
struct Contender<'a> {
    /// Among the report's groups.
    index: usize,
    group: &'a Group,
    mean: f64,
    /// Of its seeds.
    least: f64,
    greatest: f64,
}

/// How sure a lead is.
#[derive(PartialEq)]
enum Lead {
    Tie,
    WithinSpread,
    OfOneSeed,
    Clear,
}

impl Contender<'_> {
    fn lead_over(&self, next: &Self) -> Lead {
        if next.mean - self.mean <= 1e-9 * self.mean.abs() {
            Lead::Tie
        } else if self.greatest >= next.least {
            Lead::WithinSpread
        } else if [self, next].iter().any(|it| it.group.sound().count() == 1) {
            Lead::OfOneSeed
        } else {
            Lead::Clear
        }
    }
}

impl Lead {
    fn verb(&self) -> &'static str {
        match self {
            Self::Tie => "ties for first place",
            Self::WithinSpread => "is ahead",
            Self::OfOneSeed | Self::Clear => "wins",
        }
    }

    fn doubt(&self) -> &'static str {
        match self {
            Self::WithinSpread => ", but that difference is within the spread of the seeds",
            Self::OfOneSeed => ", going by a single seed",
            Self::Tie | Self::Clear => "",
        }
    }
}

impl Report {
    /// Two sentences: which runs reach the target loss first and by how much, and at what bandwidth others
    /// would. If none reaches it, the best loss wins. If the winner ends at a worse loss than others do, the
    /// first goes on to say so.
    pub fn recommendation(&self) -> [String; 2] {
        let seconds = |run: &Saved| Some(self.measure.first_at(self.target?, run)?.seconds);
        let quickest = self.contenders(seconds);
        let sentences = if self.shares_budget {
            let advice = "On another network other settings may fit the budget better, so search again for that.";
            [self.best_loss("Within this budget"), advice.into()]
        } else if quickest.is_empty() {
            let target = self.target.map_or("a target".into(), |target| self.level(target));
            let reason = format!(
                "No run reaches {target} with every seed, so time and bandwidth decide nothing."
            );
            [self.best_loss("Of these runs"), reason]
        } else {
            [
                self.quickest(&quickest) + &self.worse_end(&quickest[0]),
                self.at_other_bandwidths(&quickest),
            ]
        };
        sentences.map(|sentence| printable(&sentence))
    }

    /// The recommendation, and who is quickest to other losses than the target.
    pub(super) fn sentences(&self) -> Vec<String> {
        self.recommendation().into_iter().chain(self.quickest_by_loss()).collect()
    }

    /// A sentence on the group that ends at the best loss, or nothing if that is the `winner`.
    fn worse_end(&self, winner: &Contender) -> String {
        let by_loss = self.by_final_loss();
        let own = by_loss.iter().find(|it| it.index == winner.index);
        let Some((own, best)) = own.zip(by_loss.first()) else { return String::new() };
        let [ours, theirs] = [own, best].map(|it| loss(Some(self.measure.oriented(it.mean))));
        if ours == theirs {
            return String::new();
        }
        format!(" But it ends worse: at {ours}, against {theirs} for {}.", best.group.label)
    }

    fn by_final_loss(&self) -> Vec<Contender<'_>> {
        self.contenders(|run| Some(self.measure.oriented(self.measure.last(run)?)))
    }

    /// The groups of which no seed has failed and each has the figure, the best first.
    fn contenders(&self, figure: impl Fn(&Saved) -> Option<f64>) -> Vec<Contender<'_>> {
        let mut contenders = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            let figures: Option<Vec<_>> =
                group.sound().map(|run| figure(run).filter(|it| it.is_finite())).collect();
            if let Some(figures) = figures.filter(|_| !group.has_failure()) {
                let [_, mean, least, greatest] = band(figures.into_iter().map(|it| [0.0, it]));
                contenders.push(Contender { index, group, mean, least, greatest });
            }
        }
        contenders.sort_by(|a, b| a.mean.total_cmp(&b.mean));
        contenders
    }

    fn quickest(&self, contenders: &[Contender]) -> String {
        let first = &contenders[0];
        let opening = format!("{}, {}", self.setting(), self.with_settings(first.group));
        let target = self.level(self.target.unwrap_or(f64::NAN));
        let reaches = format!("reaches {target} after {}", duration(first.mean));
        let Some(next) = contenders.get(1) else {
            return if self.groups.len() == 1 {
                format!("{opening} {reaches}, and there is no other to compare it with.")
            } else {
                format!(
                    "{opening} wins: it {reaches}, and no other is known to reach that with every seed."
                )
            };
        };
        let lead = first.lead_over(next);
        let rival = &next.group.label;
        let ratio = next.mean / first.mean;
        let margin = if lead == Lead::Tie {
            format!("as does {rival}")
        } else if (1.5..f64::INFINITY).contains(&ratio) {
            format!("{ratio:.1} times as fast as {rival}")
        } else {
            let percent = 100.0 * (1.0 - 1.0 / ratio);
            let digits = usize::from(percent < 10.0);
            format!("in {percent:.digits$} % less time than {rival}")
        };
        format!("{opening} {}: it {reaches}, {margin}{}.", lead.verb(), lead.doubt())
    }

    fn best_loss(&self, setting: &str) -> String {
        let measure = &self.measure;
        let contenders = self.by_final_loss();
        let Some(first) = contenders.first() else {
            return "Nothing can be recommended, because no run has a result with every seed."
                .into();
        };
        let opening = format!("{setting}, {}", self.with_settings(first.group));
        let ends = format!("ends at {}", self.level(measure.oriented(first.mean)));
        let Some(next) = contenders.get(1) else {
            return format!("{opening} {ends}, and there is no other to compare it with.");
        };
        let lead = first.lead_over(next);
        let theirs = loss(Some(measure.oriented(next.mean)));
        let rival = &next.group.label;
        format!(
            "{opening} {}: it {ends}, against {theirs} for {rival}{}.",
            lead.verb(),
            lead.doubt()
        )
    }

    fn at_other_bandwidths(&self, contenders: &[Contender]) -> String {
        let (lines, _) = self.against_bandwidth(&self.groups);
        let line = |contender: &Contender| {
            Some(&lines[lines.binary_search_by_key(&contender.index, |line| line.style).ok()?])
        };
        let first = &contenders[0];
        let present = first.group.sound().next().and_then(Saved::bandwidth);
        let (Some(leader), Some(present)) = (line(first), present) else {
            let name = &first.group.label;
            return format!(
                "What another bandwidth would change is unknown, because {name} cannot be timed again."
            );
        };
        let rivals: Vec<_> = contenders[1..].iter().filter_map(line).collect();
        let clause = |is_rising| {
            let Crossing { rival, bandwidth: at, is_clear } =
                nearest_crossing(leader, &rivals, present, is_rising)?;
            let doubt = if is_clear { "" } else { " (within the spread of the seeds)" };
            Some(format!("{}, {} would win{doubt}", bandwidth(at), rival.label))
        };
        let sentence = match [false, true].map(clause) {
            [Some(lower), Some(higher)] => format!("Below a bandwidth of {lower}; above {higher}"),
            [Some(lower), None] => format!("Below a bandwidth of {lower}"),
            [None, Some(higher)] => format!("Above a bandwidth of {higher}"),
            [None, None] => {
                let tried = bandwidths();
                let [least, most] = [tried[0], tried[tried.len() - 1]].map(bandwidth);
                let others = if contenders.len() < self.groups.len() {
                    " that reaches this loss"
                } else {
                    ""
                };
                format!("No other{others} would win at any bandwidth from {least} to {most}")
            }
        };
        if rivals.len() + 1 < contenders.len() {
            format!("{sentence}, leaving out the runs that cannot be timed again.")
        } else {
            format!("{sentence}.")
        }
    }

    /// Where the comparison holds.
    fn setting(&self) -> String {
        let is_of_network = |key: &&str| {
            (key.starts_with("cluster.") && *key != "cluster.step_time") || *key == "nodes"
        };
        let is_shared = self.is_retimed || !self.differing_keys().iter().any(is_of_network);
        let network = if is_shared { "On this network" } else { "Each on its own network" };
        match self.params {
            Some(params) => format!("{network} and with {} parameters", count(params)),
            None => network.into(),
        }
    }

    /// As in "a validation loss of 0.1234".
    fn level(&self, value: f64) -> String {
        let name = self.measure.name();
        let article = if name.starts_with(['a', 'e', 'i', 'o', 'u']) { "an" } else { "a" };
        format!("{article} {name} of {}", loss(Some(value)))
    }

    /// Its label, and the settings of its training that its user chose and the label does not show.
    fn with_settings(&self, group: &Group) -> String {
        let run = &group.runs[0];
        let differing = self.differing_keys();
        let chosen = run.folder.inventory().and_then(|it| it.chosen_keys).unwrap_or_default();
        let mut shown = Vec::new();
        for (key, value) in run.settings.iter().filter(|(key, _)| chosen.contains(*key)) {
            let short = key.strip_prefix("strategy.").unwrap_or(key);
            let tells = short != key || key == "optimizer.lr" || differing.contains(key.as_str());
            let is_of_method = key != "strategy.kind"
                && !["cluster.", "eval.", "log."].iter().any(|table| key.starts_with(table));
            if tells && is_of_method && !group.label.contains(&format!(" {short}=")) {
                shown.push(format!("{short}={value}"));
            }
        }
        if shown.is_empty() {
            return group.label.clone();
        }
        format!("{} ({})", group.label, shown.join(", "))
    }
}
