//! Small multiples: many lines, shared out among plots with the same axes.

use manynode_figures::plots::{Chart, Line};

use super::swept::Choice;

/// One plot can tell this many lines apart by their colour.
pub const MOST_LINES: usize = 7;
const LINES_OF_A_PANEL: usize = 5;
/// More would make a page of tens of megabytes.
pub(super) const MOST_PANELS: usize = 48;

/// Some lines of a chart, which have what its title says in common.
pub(super) struct Panel {
    pub(super) title: String,
    pub(super) svg: String,
}

/// The panels of `chart`, whose lines are told apart by their `choices`: one for each strategy, and where
/// that is too full, one for each value of the next key.
pub(super) fn panels(chart: &Chart, choices: &[Vec<Choice>]) -> Vec<Panel> {
    let mut members: Vec<_> = chart.lines.iter().zip(choices).map(Member::new).collect();
    members.sort_by_key(|member| member.choices.clone());
    let mut parts = Vec::new();
    Part { shared: Vec::new(), members }.split(&mut parts);
    parts.truncate(MOST_PANELS);

    // A name keeps its colour from panel to panel, if there are colours enough.
    let mut lines: Vec<_> = parts.iter().map(Part::lines).collect();
    let mut names = Vec::new();
    for Line { label, .. } in lines.iter().flatten() {
        if !names.contains(label) {
            names.push(label.clone());
        }
    }
    if names.len() <= MOST_LINES {
        for line in lines.iter_mut().flatten() {
            line.style = names.iter().position(|name| *name == line.label).unwrap_or(line.style);
        }
    }
    let panel = |(part, lines): (&Part, &Vec<Line>)| Panel {
        title: Choice::words(&part.shared),
        svg: chart.panel(lines),
    };
    parts.iter().zip(&lines).map(panel).collect()
}

#[derive(Clone)]
struct Member<'a> {
    line: &'a Line,
    /// Without those that its part shares.
    choices: Vec<Choice<'a>>,
    /// Whether its label says more than its choices do, as one that a program gave.
    has_own_name: bool,
}

impl<'a> Member<'a> {
    fn new((line, choices): (&'a Line, &Vec<Choice<'a>>)) -> Self {
        let has_own_name = !line.label.starts_with(choices[0].value);
        Self { line, choices: choices.clone(), has_own_name }
    }

    fn choice(&self, key: Option<&str>) -> Option<Choice<'a>> {
        self.choices.iter().copied().find(|it| it.key == key)
    }
}

struct Part<'a> {
    shared: Vec<Choice<'a>>,
    members: Vec<Member<'a>>,
}

impl<'a> Part<'a> {
    fn split(mut self, parts: &mut Vec<Self>) {
        let Some(first) = self.members.first().cloned() else { return };
        for choice in first.choices.iter().copied() {
            if self.members.iter().all(|it| it.choices.contains(&choice)) {
                self.shared.push(choice);
                self.members.iter_mut().for_each(|it| it.choices.retain(|own| *own != choice));
            }
        }
        if self.members.len() <= LINES_OF_A_PANEL {
            return parts.push(self);
        }
        // A panel for each single line would compare nothing.
        let splits = self.members[0].choices.iter().map(|choice| self.by(choice.key));
        let mut splits = splits.filter(|sets| sets.len() < self.members.len());
        let sets = splits.next().unwrap_or_else(|| {
            let count = self.members.len().div_ceil(LINES_OF_A_PANEL);
            self.members.chunks(self.members.len().div_ceil(count)).map(<[_]>::to_vec).collect()
        });
        for members in sets {
            Self { shared: self.shared.clone(), members }.split(parts);
        }
    }

    /// Its members by their value of `key`.
    fn by(&self, key: Option<&str>) -> Vec<Vec<Member<'a>>> {
        let mut sets = Vec::<Vec<Member>>::new();
        for member in &self.members {
            match sets.iter_mut().find(|set| set[0].choice(key) == member.choice(key)) {
                Some(set) => set.push(member.clone()),
                None => sets.push(vec![member.clone()]),
            }
        }
        sets
    }

    /// Each is named by what its panel's title does not say, if that tells it from the others.
    fn lines(&self) -> Vec<Line> {
        let line = |(style, member): (usize, &Member)| {
            let alike = self.members.iter().filter(|it| it.choices == member.choices);
            let label = if member.has_own_name || member.choices.is_empty() || alike.count() > 1 {
                member.line.label.clone()
            } else {
                Choice::words(&member.choices)
            };
            Line { label, style, points: member.line.points.clone() }
        };
        self.members.iter().enumerate().map(line).collect()
    }
}
