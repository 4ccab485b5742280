//! Which runs are quickest to which losses. The winner of one target need not be that of another.

use manynode_figures::format::loss;

use super::{Group, Report};

/// With more, the sentence would be a list of chance crossings at losses that nobody wants.
const MOST_RANGES: usize = 5;
/// A range that spans less than this share of its loss is such a crossing.
const NARROWEST: f64 = 0.02;

/// A loss, turned so that less is better, and the mean time in which a group's seeds reach it.
#[derive(Clone, Copy)]
struct Reach<'a> {
    group: &'a Group,
    level: f64,
    seconds: f64,
}

impl Report {
    /// Says who is quickest over which range of losses, if any runs compete.
    pub(super) fn quickest_by_loss(&self) -> Option<String> {
        let competing: Vec<_> = self.groups.iter().filter(|group| !group.has_failure()).collect();
        if competing.len() < 2 || self.shares_budget {
            return None;
        }
        let mut reaches: Vec<_> = competing.into_iter().flat_map(|it| self.reaches(it)).collect();
        reaches.sort_by(|a, b| a.level.total_cmp(&b.level).then(a.seconds.total_cmp(&b.seconds)));

        // From the best loss on, a group takes over where it is quicker than all that get further.
        let mut leaders = Vec::<Reach>::new();
        let mut quickest = f64::INFINITY;
        for reach in reaches {
            if reach.seconds < quickest * (1.0 - 1e-9) {
                quickest = reach.seconds;
                if leaders.last().is_none_or(|last| last.group.label != reach.group.label) {
                    leaders.push(reach);
                }
            }
        }
        let mut leaders = self.without_narrow_ranges(&leaders);
        let level = |reach: &Reach| loss(Some(self.measure.oriented(reach.level)));
        let start = leaders.get(MOST_RANGES).map(|it| format!("from {} ", level(it)));
        leaders.truncate(MOST_RANGES);
        let first = leaders.pop()?;
        let way = if self.measure.more_is_better { "up" } else { "down" };
        let mut sentence = format!(
            "The quickest to any {} {}{way} to {} is {}",
            self.measure.name(),
            start.unwrap_or_default(),
            level(&first),
            first.group.label
        );
        for reach in leaders.iter().rev() {
            sentence += &format!("; from there to {}, {}", level(reach), reach.group.label);
        }
        Some(sentence + ".")
    }

    /// Each of `leaders` leads from its level up to the next one's. The first range and the target's stay.
    fn without_narrow_ranges<'a>(&self, leaders: &[Reach<'a>]) -> Vec<Reach<'a>> {
        let target = self.target.map_or(f64::NAN, |target| self.measure.oriented(target));
        let mut kept = Vec::new();
        for (place, leader) in leaders.iter().enumerate() {
            let end = leaders.get(place + 1).map_or(f64::INFINITY, |next| next.level);
            let is_wide = end - leader.level >= NARROWEST * leader.level.abs();
            if place == 0 || is_wide || (leader.level..end).contains(&target) {
                kept.push(*leader);
            }
        }
        kept.dedup_by(|later, earlier| later.group.label == earlier.group.label);
        kept
    }

    /// Each loss that all seeds of a group reach, and at which one of them has just set its record.
    fn reaches<'a>(&self, group: &'a Group) -> Vec<Reach<'a>> {
        let runs: Vec<_> = group.sound().collect();
        // Past a seed's record, its time moves on to that of its next record.
        let mut records = Vec::new();
        let mut total = 0.0;
        let mut furthest = f64::NEG_INFINITY;
        for run in &runs {
            let mut best: Option<[f64; 2]> = None;
            let mut points = run.points.clone();
            points.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
            for point in points {
                let level = self.measure.oriented(point.measure);
                if !level.is_finite() || best.is_some_and(|[best, _]| level >= best) {
                    continue;
                }
                match best {
                    Some([best, seconds]) => records.push([best, point.seconds - seconds]),
                    None => total += point.seconds,
                }
                best = Some([level, point.seconds]);
            }
            let Some([best, _]) = best else { return Vec::new() };
            records.push([best, 0.0]);
            furthest = furthest.max(best);
        }
        records.sort_by(|a, b| b[0].total_cmp(&a[0]));
        let mut reaches = Vec::new();
        for [level, further] in records.into_iter().take_while(|record| record[0] >= furthest) {
            reaches.push(Reach { group, level, seconds: total / runs.len() as f64 });
            total += further;
        }
        reaches
    }
}
