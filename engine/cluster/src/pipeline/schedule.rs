//! The schedule 1F1B, played event by event. On slow links, a closed formula is off by a factor of two.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Stage;

/// Of a micro-batch's time. The backward pass has two products for each of the forward pass.
const FORWARD_SHARE: f64 = 1.0 / 3.0;
/// After so many micro-batches for each stage, every further one adds about the same time.
const SETTLED: usize = 16;

pub(super) struct Schedule {
    pub(super) stages: Vec<Stage>,
    /// For which a message holds the link into a stage. Activations and gradients share that link.
    pub(super) message_seconds: f64,
}

impl Schedule {
    /// The time of a step, for which one machine would take `alone`.
    pub(super) fn step_seconds(&self, micro_batches: usize, alone: f64) -> f64 {
        let play = |count| Play::new(self, count, alone / micro_batches as f64).run();
        let settled = SETTLED * self.stages.len();
        if micro_batches <= 2 * settled {
            return play(micro_batches);
        }
        let start = play(settled);
        let each = (play(2 * settled) - start) / settled as f64;
        start + each * (micro_batches - settled) as f64
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Pass {
    Forward,
    Backward,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Happening {
    /// The stage has computed this pass.
    Computed(Pass),
    /// The input of this pass has reached the stage.
    Arrived(Pass),
}

/// They are ordered by time, and then as they were made.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Event {
    /// The bits of a time, which is not negative, so they have its order.
    time_bits: u64,
    number: u64,
    stage: usize,
    happening: Happening,
}

/// How far a stage is. Its counts are of micro-batches, for each [`Pass`].
#[derive(Clone, Default)]
struct Progress {
    arrived: [usize; 2],
    started: [usize; 2],
    is_busy: bool,
    link_free: f64,
}

/// One step under way.
struct Play<'a> {
    schedule: &'a Schedule,
    micro_batches: usize,
    /// Of both passes of a micro-batch through all layers.
    micro_batch_seconds: f64,
    stages: Vec<Progress>,
    now: f64,
    events: BinaryHeap<Reverse<Event>>,
    events_made: u64,
}

impl<'a> Play<'a> {
    fn new(schedule: &'a Schedule, micro_batches: usize, micro_batch_seconds: f64) -> Self {
        let count = schedule.stages.len();
        let mut stages = vec![Progress::default(); count];
        // The first stage has the data, and the last the loss.
        stages[0].arrived[Pass::Forward as usize] = micro_batches;
        stages[count - 1].arrived[Pass::Backward as usize] = micro_batches;
        Self {
            schedule,
            micro_batches,
            micro_batch_seconds,
            stages,
            now: 0.0,
            events: BinaryHeap::new(),
            events_made: 0,
        }
    }

    /// Returns when the last backward pass ends.
    fn run(mut self) -> f64 {
        self.start_next_pass(0);
        while let Some(Reverse(Event { time_bits, stage, happening, .. })) = self.events.pop() {
            self.now = f64::from_bits(time_bits);
            match happening {
                Happening::Computed(pass) => {
                    self.stages[stage].is_busy = false;
                    self.send(stage, pass);
                }
                Happening::Arrived(pass) => self.stages[stage].arrived[pass as usize] += 1,
            }
            self.start_next_pass(stage);
        }
        self.now
    }

    /// A stage goes forward until it holds as many micro-batches as it may, and then takes turns.
    fn start_next_pass(&mut self, stage: usize) {
        let Stage { share, most_in_flight } = self.schedule.stages[stage];
        let progress = &mut self.stages[stage];
        let [forward, backward] = progress.started;
        let goes_forward = forward < self.micro_batches && forward - backward < most_in_flight;
        let pass = if goes_forward { Pass::Forward } else { Pass::Backward };
        if progress.is_busy || progress.started[pass as usize] == progress.arrived[pass as usize] {
            return;
        }
        progress.is_busy = true;
        progress.started[pass as usize] += 1;
        let of_pass = if goes_forward { FORWARD_SHARE } else { 1.0 - FORWARD_SHARE };
        let end = self.now + share * of_pass * self.micro_batch_seconds;
        self.expect(end, stage, Happening::Computed(pass));
    }

    /// A message starts once the one before it has reached the same stage.
    fn send(&mut self, from: usize, pass: Pass) {
        let to = match pass {
            Pass::Forward => Some(from + 1).filter(|&to| to < self.stages.len()),
            Pass::Backward => from.checked_sub(1),
        };
        let Some(to) = to else { return };
        let arrival = self.stages[to].link_free.max(self.now) + self.schedule.message_seconds;
        self.stages[to].link_free = arrival;
        self.expect(arrival, to, Happening::Arrived(pass));
    }

    fn expect(&mut self, time: f64, stage: usize, happening: Happening) {
        self.events_made += 1;
        let event = Event { time_bits: time.to_bits(), number: self.events_made, stage, happening };
        self.events.push(Reverse(event));
    }
}
