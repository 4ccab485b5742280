//! The HTML page, with its plots and table also as files.

use std::path::Path;

use manynode_base::Result;
use manynode_figures::format::loss;
use manynode_figures::plots::{self, Chart, Line, Unit};

use super::files::{TABLE, TITLE, folder_beside, plots_in, written_beside};
use super::{Point, Report};
use crate::page::{self, Page};

/// A plot's file name, caption and SVG.
type Figure = (String, String, String);

/// The mean `[x, y]`, followed by the least and greatest `y`.
pub(super) fn band(seeds: impl ExactSizeIterator<Item = [f64; 2]>) -> [f64; 4] {
    let count = seeds.len() as f64;
    let add = |sum: [f64; 4], [x, y]: [f64; 2]| {
        [sum[0] + x / count, sum[1] + y / count, sum[2].min(y), sum[3].max(y)]
    };
    seeds.fold([0.0, 0.0, f64::INFINITY, f64::NEG_INFINITY], add)
}

impl Report {
    /// Writes a page that needs nothing else, such as `report.html`. Beside it, `report-files/` gets the
    /// table as `table.csv`, and each plot as SVG. It replaces an earlier report, and refuses to replace
    /// a file that has been edited since, or that no report wrote.
    pub fn write(&self, page: impl AsRef<Path>) -> Result<()> {
        let page = page.as_ref();
        let files = &folder_beside(page);

        let (lines, left_out) = self.against_bandwidth();
        let time_to_target = format!("time to {}", loss(self.target));
        let chart = Chart {
            axes: [("bandwidth of each node", Unit::Bandwidth), (&time_to_target, Unit::Duration)],
            lines,
            is_scatter: false,
        };
        let caption = "Time to the target, had every node another bandwidth";
        let bandwidth = Vec::from_iter(
            chart.has_points().then(|| ("time-bandwidth".into(), caption.into(), chart.svg())),
        );
        let curves = self.curves();
        let timelines = self.timelines()?;

        let errors = self
            .groups
            .iter()
            .flat_map(|group| &group.runs)
            .filter_map(|run| Some((run.folder.path(), run.summary["error"].as_str()?)));
        let mut html = Page::new(TITLE);
        html.verdict(&self.sentences().join(" "));
        if !self.caveats.is_empty() {
            html.note(&self.caveats.join(" "));
        }
        html.table(&self.cells(&self.groups), 1);
        self.about_runs_apart().iter().for_each(|sentence| html.note(sentence));
        html.paragraph(&format!(
            "Figures are means over seeds, with ± one standard deviation; bands span the seeds. Time is simulated. Bytes and times include forming the model that was scored. Each plot is also a file in {}.",
            files.file_name().unwrap_or_default().display()
        ));
        if self.is_retimed && self.params.is_none() {
            html.paragraph(
                "These runs were timed again on another cluster than they were trained with.",
            );
        }
        self.notes.iter().for_each(|note| html.note(&format!("{note}.")));
        errors.for_each(|(folder, error)| html.note(&format!("{}: {error}.", folder.display())));
        section(&mut html, "Progress", &curves);
        section(&mut html, "What if the network were different?", &bandwidth);
        left_out.iter().for_each(|why| html.note(why));
        section(&mut html, "What the nodes did", &timelines);
        if !self.beaten.is_empty() {
            html.heading("The rest of the grids");
            html.table(&self.cells(&self.beaten), 1);
        }
        html.heading("Settings that differ");
        if self.differing_keys().is_empty() {
            html.paragraph("None.");
        } else {
            html.table(&self.differences(), 2);
        }
        let mut contents = vec![(files.join(TABLE), self.csv()), (page.into(), html.html().into())];
        for (name, _, svg) in curves.into_iter().chain(bandwidth).chain(timelines) {
            contents.push((files.join(format!("{name}.svg")), svg.into()));
        }
        written_beside(page)?.replace(&contents, &plots_in(files))
    }

    fn curves(&self) -> Vec<Figure> {
        type Pick = fn(&Point) -> [f64; 2];
        let name = self.measure.name();
        let steps = ("steps", Unit::Count);
        let measure = (name.as_str(), Unit::Level);
        let charts: [(_, _, Pick); 4] = [
            ("loss-steps", [steps, measure], |it| [it.step, it.measure]),
            ("loss-bytes", [("bytes sent by all nodes", Unit::Bytes), measure], |it| {
                [it.bytes, it.measure]
            }),
            ("loss-time", [("simulated time", Unit::Seconds), measure], |it| {
                [it.seconds, it.measure]
            }),
            ("consensus", [steps, ("distance between nodes", Unit::Level)], |it| {
                [it.step, it.distance]
            }),
        ];
        let figure = |(file, axes, pick): (&str, [(&str, Unit); 2], Pick)| {
            let line = |(style, group): (usize, &super::Group)| {
                // Where all seeds have failed, their start is still worth seeing.
                let runs: Vec<_> = if group.sound().count() > 0 {
                    group.sound().collect()
                } else {
                    group.runs.iter().collect()
                };
                let shared = runs.iter().map(|run| run.points.len()).min().unwrap_or(0);
                let starts: Option<Vec<_>> = runs.iter().map(|run| run.start).collect();
                let start = starts.map(|starts| band(starts.iter().map(pick)));
                let trained =
                    (0..shared).map(|at| band(runs.iter().map(|run| pick(&run.points[at]))));
                let points = start.into_iter().chain(trained).collect();
                Line { label: group.label.clone(), style, points }
            };
            let chart = Chart {
                axes,
                lines: self.groups.iter().enumerate().map(line).collect(),
                is_scatter: false,
            };
            chart.has_points().then(|| {
                (
                    file.into(),
                    capitalised(&format!("{} against {}", axes[1].0, axes[0].0)),
                    chart.svg(),
                )
            })
        };
        charts.into_iter().filter_map(figure).collect()
    }

    fn timelines(&self) -> Result<Vec<Figure>> {
        let mut figures = Vec::new();
        for (rank, group) in (1..).zip(&self.groups) {
            let timeline = group.sound().next().map(super::Saved::timeline).transpose()?.flatten();
            figures.extend(
                timeline
                    .as_ref()
                    .and_then(plots::timeline)
                    .map(|svg| (format!("timeline-{rank}"), group.label.clone(), svg)),
            );
        }
        Ok(figures)
    }

    /// A row for each group, with the settings in which it differs from others.
    fn differences(&self) -> Vec<Vec<String>> {
        let keys = self.differing_keys();
        let line = |group: &super::Group| {
            let own = group.runs[0].settings.iter().filter(|(key, _)| keys.contains(key.as_str()));
            vec![
                group.label.clone(),
                own.map(|(key, value)| format!("{key}\u{a0}=\u{a0}{value}"))
                    .collect::<Vec<_>>()
                    .join(", "),
            ]
        };
        [manynode_figures::row!["run", "settings"]]
            .into_iter()
            .chain(self.groups.iter().map(line))
            .collect()
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

fn section(html: &mut Page, title: &str, figures: &[Figure]) {
    let shown =
        |(_, caption, svg): &Figure| page::Figure { caption: caption.clone(), svg: svg.clone() };
    html.heading(title);
    html.figures(&Vec::from_iter(figures.iter().map(shown)));
}
