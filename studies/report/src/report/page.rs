//! The HTML page, with its plots and tables also as files.

use std::path::{Path, PathBuf};

use manynode_base::Result;
use manynode_figures::format::loss;
use manynode_figures::plots::{self, Chart, Unit};

use super::by_key::Across;
use super::curves::CURVES;
use super::files::{self, BANDWIDTH, BY_KEY, FIT, MEANS, TABLE, TIMELINE, TITLE};
use super::panels::{MOST_LINES, MOST_PANELS, panels};
use super::swept::Choice;
use super::{Group, Report, Saved};
use crate::page::{Figure, Page};

/// A page, and the files beside it.
struct Draft {
    page: Page,
    folder: PathBuf,
    files: Vec<(PathBuf, Vec<u8>)>,
}

impl Draft {
    /// Keeps a plot as a file of that name.
    fn figure(&mut self, name: &str, caption: &str, svg: String) -> Figure {
        self.files.push((self.folder.join(format!("{name}.svg")), svg.clone().into()));
        Figure { caption: caption.into(), svg }
    }

    fn chart(&mut self, name: &str, chart: &Chart) -> Option<Figure> {
        chart.has_points().then(|| self.figure(name, &caption(chart), chart.svg()))
    }

    /// Adds a chart as small multiples.
    fn panels(&mut self, name: &str, chart: &Chart, choices: &[Vec<Choice>], is_open: bool) {
        if !chart.has_points() {
            return;
        }
        let mut figures = Vec::new();
        for (number, panel) in (1..).zip(panels(chart, choices)) {
            figures.push(self.figure(&format!("{name}-{number}"), &panel.title, panel.svg));
        }
        let mut title = caption(chart);
        if figures.len() == MOST_PANELS {
            title += &format!(" (the first {MOST_PANELS} plots)");
        }
        self.page.panels(&title, is_open, &figures);
    }
}

impl Report {
    /// Writes a page that needs nothing else, such as `report.html`. Beside it, `report-files/` gets each run as
    /// a line of `table.csv`, the table as `means.csv`, and each plot as SVG. It replaces an earlier report, and
    /// refuses to replace a file that has been edited since, or that no report wrote.
    pub fn write(&self, page: impl AsRef<Path>) -> Result<()> {
        let path = page.as_ref();
        let folder = files::folder_beside(path);
        let tables = vec![
            (folder.join(TABLE), self.csv_of_runs()),
            (folder.join(MEANS), self.csv_of_means()),
        ];
        let mut draft = Draft { page: Page::new(TITLE), folder, files: tables };
        let leaders: Vec<_> = self.leaders().into_iter().map(|at| &self.groups[at]).collect();

        self.add_ranking(&mut draft);
        self.add_fit(&mut draft);
        self.add_progress(&mut draft, &leaders);
        self.add_swept_keys(&mut draft);
        self.add_bandwidths(&mut draft, &leaders);
        self.add_timelines(&mut draft)?;
        self.add_settings(&mut draft.page);

        draft.files.push((path.into(), draft.page.html().into()));
        files::written_beside(path)?.replace(&draft.files, &files::plots_in(&draft.folder))
    }

    fn add_ranking(&self, Draft { page, folder, .. }: &mut Draft) {
        let mut sentences = self.sentences().into_iter();
        page.verdict(&sentences.next().unwrap_or_default());
        sentences.for_each(|sentence| page.paragraph(&sentence));
        if !self.caveats.is_empty() {
            page.note(&self.caveats.join(" "));
        }
        page.table(&self.cells(&self.groups), 1);
        self.about_runs_apart().iter().for_each(|sentence| page.note(sentence));
        page.paragraph(&format!(
            "Figures are means over seeds, with ± one standard deviation; bands span the seeds. Time is simulated. Bytes and times include forming the model that was scored. Each plot is also a file in {}.",
            folder.file_name().unwrap_or_default().display()
        ));
        if self.is_retimed && self.params.is_none() {
            page.paragraph(
                "These runs were timed again on another cluster than they were trained with.",
            );
        }
        self.notes.iter().for_each(|note| page.note(&format!("{note}.")));
        for run in self.groups.iter().flat_map(|group| &group.runs) {
            if let Some(error) = run.summary["error"].as_str() {
                page.note(&format!("{}: {error}.", run.folder.path().display()));
            }
        }
    }

    fn add_fit(&self, draft: &mut Draft) {
        if self.fit.is_empty() {
            return;
        }
        for (number, Figure { caption, svg }) in (1..).zip(&self.fit) {
            draft.figure(&format!("{FIT}-{number}"), caption, svg.clone());
        }
        draft.page.heading("Larger models");
        draft.page.paragraph(
            "Markers were measured. Lines are what “manynode forecast” fits to them, and their bands are meant to hold nine in ten runs.",
        );
        draft.page.figures(&self.fit);
    }

    fn add_progress(&self, draft: &mut Draft, leaders: &[&Group]) {
        let measure = self.measure.name();
        let charts = CURVES.iter().map(|curve| (curve.file, curve.chart(&measure, leaders)));
        let figures: Vec<_> = charts.filter_map(|(file, it)| draft.chart(file, &it)).collect();
        let is_part = leaders.len() < self.groups.len();
        draft.page.heading("Progress");
        if is_part {
            draft.page.paragraph(&format!(
                "These plots show {} of the {} rows: the quickest to the target, the best of each strategy, and the next best.",
                leaders.len(),
                self.groups.len()
            ));
        }
        draft.page.figures(&figures);
        if !is_part {
            return;
        }
        draft.page.heading("Progress of all rows");
        draft.page.paragraph("The plots under one title have the same axes.");
        let keys = self.swept_keys();
        let all: Vec<_> = self.groups.iter().collect();
        let choices: Vec<_> = all.iter().map(|group| group.choices(&keys)).collect();
        for (place, curve) in CURVES.iter().enumerate() {
            draft.panels(curve.file, &curve.chart(&measure, &all), &choices, place == 0);
        }
    }

    fn add_swept_keys(&self, draft: &mut Draft) {
        let measure = self.measure.name();
        let keys = self.across_keys();
        let mut whole = Vec::new();
        let mut in_panels = Vec::new();
        for across in &keys {
            let [of_loss, of_time] = BY_KEY.map(|start| format!("{start}{}", across.file_name()));
            let loss = across.chart((&measure, Unit::Level), |run| self.measure.last(run));
            let time = across.chart(("simulated time", Unit::Seconds), Saved::seconds_in_all);
            // A rate leaves the time as it is, and a bandwidth the loss.
            let shows_time = !is_level(&time);
            let shows_loss = !is_level(&loss) || !shows_time;
            let charts =
                [shows_loss.then_some((of_loss, loss)), shows_time.then_some((of_time, time))];
            for (file, chart) in charts.into_iter().flatten() {
                if chart.lines.len() <= MOST_LINES {
                    whole.extend(draft.chart(&file, &chart));
                } else {
                    in_panels.push((file, chart, across.choices()));
                }
            }
        }
        if whole.is_empty() && in_panels.is_empty() {
            return;
        }
        draft.page.heading("What the swept keys change");
        keys.iter().filter_map(Across::footnote).for_each(|it| draft.page.paragraph(&it));
        draft.page.figures(&whole);
        for (file, chart, choices) in in_panels {
            draft.panels(&file, &chart, &choices, chart.axes[1].0 == measure);
        }
    }

    fn add_bandwidths(&self, draft: &mut Draft, leaders: &[&Group]) {
        let (lines, left_out) = self.against_bandwidth(leaders.iter().copied());
        let time = format!("time to {}", loss(self.target));
        let axes = [("bandwidth of each node", Unit::Bandwidth), (time.as_str(), Unit::Duration)];
        let chart = Chart { axes, lines, is_scatter: false };
        let caption = "Time to the target, had every node another bandwidth";
        let figure = chart.has_points().then(|| draft.figure(BANDWIDTH, caption, chart.svg()));
        draft.page.heading("What if the network were different?");
        draft.page.figures(&figure);
        left_out.iter().for_each(|why| draft.page.note(why));
    }

    fn add_timelines(&self, draft: &mut Draft) -> Result<()> {
        let leaders = self.leaders();
        let mut of_leaders = Vec::new();
        let mut of_others = Vec::new();
        for (place, group) in self.groups.iter().enumerate() {
            let timeline = group.sound().next().map(Saved::timeline).transpose()?.flatten();
            let Some(svg) = timeline.as_ref().and_then(plots::timeline) else { continue };
            let figures = if leaders.contains(&place) { &mut of_leaders } else { &mut of_others };
            figures.push(draft.figure(&format!("{TIMELINE}-{}", place + 1), &group.label, svg));
        }
        if !of_leaders.is_empty() || !of_others.is_empty() {
            draft.page.heading("What the nodes did");
            draft.page.small_figures(&of_leaders);
        }
        if !of_others.is_empty() {
            draft.page.panels("The other rows", false, &of_others);
        }
        Ok(())
    }

    fn add_settings(&self, page: &mut Page) {
        if !self.beaten.is_empty() {
            page.heading("The rest of the grids");
            page.table(&self.cells(&self.beaten), 1);
        }
        page.heading("Settings that differ");
        if self.differing_keys().is_empty() {
            page.paragraph("None.");
        } else {
            page.table(&self.differences(), 2);
        }
    }

    /// A row for each group, with the settings in which it differs from others.
    fn differences(&self) -> Vec<Vec<String>> {
        let keys = self.differing_keys();
        let line = |group: &Group| {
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

fn caption(chart: &Chart) -> String {
    let text = format!("{} against {}", chart.axes[1].0, chart.axes[0].0);
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// Whether no line rises or falls by more than rounding could make it.
fn is_level(chart: &Chart) -> bool {
    let mut pairs = chart.lines.iter().flat_map(|line| line.points.windows(2));
    pairs.all(|pair| (pair[0][1] - pair[1][1]).abs() <= 1e-9 * pair[0][1].abs())
}
