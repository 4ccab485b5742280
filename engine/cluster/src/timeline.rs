use serde::{Deserialize, Serialize};

/// The nodes that a timeline follows, and the spans that it keeps of them all together.
const LANES: usize = 32;
const SPANS: usize = 1 << 15;

/// What a node spends simulated time on; see [`crate::NodeTime`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "they are the fields of `NodeTime`")]
pub enum Activity {
    Computing,
    Communicating,
    Waiting,
    Down,
}

impl Activity {
    /// All of them.
    pub const ALL: [Self; 4] = [Self::Computing, Self::Communicating, Self::Waiting, Self::Down];

    /// Its name in files and plots.
    pub fn name(self) -> &'static str {
        ["computing", "communicating", "waiting", "down"][self as usize]
    }
}

/// What the first nodes did and when, from the start of a run until a lane is full.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline {
    /// For each node, its activities with the second at which each ends.
    pub lanes: Vec<Vec<(Activity, f64)>>,
}

impl Timeline {
    pub(super) fn new(nodes: usize) -> Self {
        Self { lanes: vec![Vec::new(); nodes.min(LANES)] }
    }

    /// Drops the last lanes, or adds some that were down until `time`. One that is full stays as it is.
    pub(super) fn resize(&mut self, nodes: usize, time: f64) {
        if (0..self.lanes.len()).all(|node| self.open_lane(node).is_some()) {
            self.lanes.resize(nodes.min(LANES), vec![(Activity::Down, time)]);
        }
    }

    fn open_lane(&mut self, node: usize) -> Option<&mut Vec<(Activity, f64)>> {
        let lanes = self.lanes.len();
        self.lanes.get_mut(node).filter(|lane| lane.len() * lanes < SPANS)
    }

    pub(super) fn extend(&mut self, node: usize, activity: Activity, end: f64) {
        let Some(lane) = self.open_lane(node) else { return };
        match lane.last_mut() {
            Some(last) if last.0 == activity => last.1 = end,
            _ => lane.push((activity, end)),
        }
    }

    pub(super) fn cut(&mut self, node: usize, end: f64) {
        if let Some(lane) = self.open_lane(node) {
            cut(lane, end);
        }
    }

    /// With all lanes ending together: at `end`, or where the first that is full does.
    pub(super) fn closed(&self, end: f64, is_live: &[bool]) -> Self {
        let mut closed = self.clone();
        for (node, &is_live) in is_live.iter().enumerate().take(self.lanes.len()) {
            if closed.lanes[node].last().is_none_or(|last| last.1 < end) {
                closed.extend(node, if is_live { Activity::Waiting } else { Activity::Down }, end);
            }
        }
        let end =
            closed.lanes.iter().flat_map(|lane| lane.last()).fold(end, |end, last| end.min(last.1));
        closed.lanes.iter_mut().for_each(|lane| cut(lane, end));
        closed
    }
}

fn cut(lane: &mut Vec<(Activity, f64)>, end: f64) {
    lane.truncate(lane.partition_point(|span| span.1 < end) + 1);
    if let Some((_, last_end)) = lane.last_mut() {
        *last_end = last_end.min(end);
    }
}
