//! The table.

use std::fmt;

use manynode_base::format_bytes;
use manynode_figures::format::{duration, inert, loss, money, percent, printable, table};
use manynode_figures::row;
use serde::Serialize;

use super::{Group, Measure, Report, Saved, sound};

/// One row of a report: the mean over seeds of runs that are otherwise the same, without those that failed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Standing {
    /// What the runs are called.
    pub label: String,
    /// `finished`, or else what became of some and of how many.
    pub status: String,
    /// The number of runs.
    pub seeds: usize,
    /// The last validation loss, or without a validation set the training loss. Evolution, RL and leagues
    /// give their own measure.
    pub loss: Option<f64>,
    /// Its sample standard deviation over the seeds.
    pub loss_deviation: Option<f64>,
    /// The last validation accuracy.
    pub accuracy: Option<f64>,
    /// By all nodes together.
    pub bytes_sent: Option<f64>,
    /// The simulated time.
    pub sim_seconds: Option<f64>,
    /// What forming the final model adds to `sim_seconds`. The table shows the sum.
    pub collection_seconds: Option<f64>,
    /// What it adds to `bytes_sent`.
    pub collection_bytes: Option<f64>,
    /// The share of the simulated time in which nodes compute.
    pub utilisation: Option<f64>,
    /// The loss that the next two count to.
    pub target_loss: Option<f64>,
    /// Until the cluster holds a model whose logged loss reaches the target, if every seed has one.
    pub seconds_to_target: Option<f64>,
    /// The same in bytes.
    pub bytes_to_target: Option<f64>,
    /// With a plan's file, the time of that plan's whole run under the row's strategy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub days: Option<f64>,
    /// Its cost, if the plan has prices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<f64>,
}

impl Standing {
    pub(super) fn of(group: &Group, measure: &Measure, target: Option<f64>) -> Self {
        Self::of_runs(&group.label, &group.runs, measure, target)
    }

    pub(super) fn of_runs(
        label: &str,
        runs: &[Saved],
        measure: &Measure,
        target: Option<f64>,
    ) -> Self {
        let count = sound(runs).count() as f64;
        let mean = |figure: &dyn Fn(&Saved) -> Option<f64>| {
            sound(runs)
                .map(figure)
                .sum::<Option<f64>>()
                .filter(|_| count > 0.0)
                .map(|sum| sum / count)
        };
        let last_loss = |run: &Saved| measure.last(run);
        let loss = mean(&last_loss);
        let variance = mean(&|run| Some((last_loss(run)? - loss?).powi(2))).filter(|_| count > 1.0);
        let unusual =
            runs.iter().filter(|run| run.status() != "finished").max_by_key(|run| run.has_failed());
        let status = match (unusual.map(Saved::status), runs.len()) {
            (None, _) => "finished".into(),
            (Some(status), 1) => status.into(),
            (Some(status), all) => format!(
                "{status} {}/{all}",
                runs.iter().filter(|run| run.status() == status).count()
            ),
        };
        Self {
            label: label.into(),
            status,
            seeds: runs.len(),
            loss,
            loss_deviation: variance.map(|it| (it * count / (count - 1.0)).sqrt()),
            accuracy: mean(&|run| run.summary["val_accuracy"].as_f64()),
            bytes_sent: mean(&|run| {
                run.summary["bytes_sent"].as_f64().or(Some(run.points.last()?.bytes))
            }),
            sim_seconds: mean(&|run| {
                run.summary["sim_seconds"].as_f64().or(Some(run.points.last()?.seconds))
            }),
            collection_seconds: mean(&|run| {
                run.summary["collection_seconds"].as_f64().or(Some(0.0))
            }),
            collection_bytes: mean(&|run| run.summary["collection_bytes"].as_f64().or(Some(0.0))),
            utilisation: mean(&|run| run.utilisation),
            target_loss: target,
            seconds_to_target: mean(&|run| Some(measure.first_at(target?, run)?.seconds)),
            bytes_to_target: mean(&|run| Some(measure.first_at(target?, run)?.bytes)),
            days: mean(&|run| Some(run.whole_run?.days)),
            cost: mean(&|run| run.whole_run?.cost),
        }
    }

    /// The names of its [`csv_cells`](Self::csv_cells).
    pub(super) const COLUMNS: &str = "label status seeds loss loss_deviation accuracy bytes_sent sim_seconds utilisation target_loss seconds_to_target bytes_to_target collection_seconds collection_bytes days cost";

    pub(super) fn csv_cells(&self) -> Vec<String> {
        let figures = [
            self.loss,
            self.loss_deviation,
            self.accuracy,
            self.bytes_sent,
            self.sim_seconds,
            self.utilisation,
            self.target_loss,
            self.seconds_to_target,
            self.bytes_to_target,
            self.collection_seconds,
            self.collection_bytes,
            self.days,
            self.cost,
        ];
        [
            row![inert(&self.label), inert(&self.status), self.seeds],
            figures.map(|it| it.map(|it| it.to_string()).unwrap_or_default()).into(),
        ]
        .concat()
    }
}

impl Report {
    /// A header and a row for each group, without the columns that nothing has a figure for.
    pub(super) fn cells(&self, groups: &[Group]) -> Vec<Vec<String>> {
        let target = loss(self.target);
        let header = row![
            "run",
            self.measure.name(),
            "accuracy",
            "bytes sent",
            "simulated time",
            "utilisation",
            format!("time to {target}"),
            format!("bytes to {target}"),
            "whole run",
            "cost"
        ];
        let or_dash = |text: Option<String>| text.unwrap_or_else(|| "-".into());
        let bytes = |count: Option<f64>| or_dash(count.map(|it| format_bytes(it.round() as u64)));
        let line = |it: Standing| {
            let mark =
                if it.status == "finished" { String::new() } else { format!(" [{}]", it.status) };
            let spread = it.loss_deviation.map(|it| format!(" ± {it:.4}")).unwrap_or_default();
            let sum = |own: Option<f64>, of_collection: Option<f64>| Some(own? + of_collection?);
            let [time, time_to_target] =
                [sum(it.sim_seconds, it.collection_seconds), it.seconds_to_target]
                    .map(|it| or_dash(it.map(duration)));
            row![
                printable(&(it.label + &mark)),
                loss(it.loss) + &spread,
                percent(it.accuracy),
                bytes(sum(it.bytes_sent, it.collection_bytes)),
                time,
                percent(it.utilisation),
                time_to_target,
                bytes(it.bytes_to_target),
                or_dash(it.days.map(|days| duration(days * 86_400.0))),
                or_dash(it.cost.map(money))
            ]
        };
        let standings = groups.iter().map(|group| Standing::of(group, &self.measure, self.target));
        let mut rows: Vec<_> = [header].into_iter().chain(standings.map(line)).collect();
        for title in ["accuracy", "whole run", "cost"] {
            let column = rows[0].iter().rposition(|it| it == title);
            if let Some(column) = column.filter(|&at| rows[1..].iter().all(|row| row[at] == "-")) {
                rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        rows
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let sentences = self.sentences().join("\n");
        write!(formatter, "{sentences}\n\n{}", table(self.cells(&self.groups), 1))?;
        if !self.apart.is_empty() {
            write!(formatter, "\n\n{}", self.about_runs_apart().join("\n"))?;
        }
        if !self.caveats.is_empty() {
            write!(formatter, "\n\n{}", self.caveats.join("\n"))?;
        }
        Ok(())
    }
}
