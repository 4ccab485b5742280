//! Comparisons and searches from the library, whose runs train at the same time.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use manynode::prelude::*;
use manynode::settings::{SearchRange, Section, Settings};
use manynode::{Comparison, Experiment, Registry, Result, Tuning};
use manynode_testkit::{Test, tests};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Cpu: runs_train_at_the_same_time_and_keep_their_bits,
        runs_that_do_not_fit_together_take_turns,
        a_search_takes_the_range_of_a_users_strategy_and_goes_on_after_an_interrupt,
    ]
}

/// Averages in every step, and in its first waits for a second run to get there.
#[derive(Clone)]
struct Meeting {
    room: Arc<(Mutex<Room>, Condvar)>,
    patience: Duration,
}

#[derive(Default)]
struct Room {
    waiting: usize,
    have_met: bool,
}

impl Settings for Meeting {
    fn read_settings(self, section: &mut Section) -> Self {
        section.tune("pull", SearchRange::linear(0.25, 0.5));
        section.get("pull", 0.25);
        self
    }
}

impl Communication for Meeting {
    fn is_due(&self, _: u64) -> bool {
        true
    }

    fn communicate(&self, fleet: &mut Fleet, network: &mut dyn Collectives) -> Result<()> {
        if fleet.step_number() == 1 {
            let (room, door) = &*self.room;
            let mut room = room.lock().unwrap();
            room.waiting += 1;
            room.have_met |= room.waiting > 1;
            door.notify_all();
            let (mut room, _) =
                door.wait_timeout_while(room, self.patience, |it| !it.have_met).unwrap();
            room.waiting -= 1;
        }
        network.all_reduce(&mut fleet.params, &Exchange::everyone())
    }
}

impl Meeting {
    fn new(patience: Duration) -> Self {
        Self { room: Arc::default(), patience }
    }

    fn experiment(&self) -> Experiment {
        let registry = Registry::default().strategy("meeting", self.clone());
        let settings = "device = 'cpu'\nsteps = 6\nmodel.dropout = 0.1\nstrategy.kind = 'meeting'";
        Experiment::from_toml_with(settings, &registry).unwrap()
    }

    /// The losses of two seeds, and whether their runs have met.
    fn compare(&self, threads: usize, memory: u64) -> Result<(Vec<Option<f64>>, bool)> {
        let folder = tempfile::tempdir().unwrap();
        let experiment = self.experiment().set(&format!("memory={memory}B"))?;
        let comparison = Comparison::new(experiment).strategies(["meeting"]).seeds(2);
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let runs = pool.install(|| comparison.run_in(folder.path()))?.runs;
        let losses = runs.iter().map(|run| run.summary.val_loss).collect();
        Ok((losses, self.room.0.lock().unwrap().have_met))
    }
}

fn runs_train_at_the_same_time_and_keep_their_bits(_: &Device) {
    let (in_turn, _) = Meeting::new(Duration::ZERO).compare(1, 1 << 30).unwrap();
    assert_eq!(Meeting::new(Duration::from_secs(60)).compare(2, 1 << 30).unwrap(), (in_turn, true));
}

fn runs_that_do_not_fit_together_take_turns(_: &Device) {
    let meeting = Meeting::new(Duration::from_millis(200));
    // The first of these that holds one run is less than twice what it needs.
    let mut limits = (16..30).map(|bits| 1 << bits);
    let (losses, have_met) = limits.find_map(|memory| meeting.compare(2, memory).ok()).unwrap();
    assert_eq!((losses.len(), have_met), (2, false));
}

fn a_search_takes_the_range_of_a_users_strategy_and_goes_on_after_an_interrupt(_: &Device) {
    static RAISED: AtomicBool = AtomicBool::new(true);
    let folder = tempfile::tempdir().unwrap();
    let experiment = Meeting::new(Duration::ZERO).experiment();
    let tune = |experiment| {
        let tuning = Tuning::new(experiment).strategies(["meeting"]).trials(3).seeds(1);
        tuning.run_in(folder.path()).unwrap()
    };
    let cut = tune(experiment.clone().interrupt_on(&RAISED));
    assert!(!cut.is_complete && cut.strategies.is_empty());
    let tuned = tune(experiment).strategies.remove(0);
    assert_eq!(tuned.trials, 3);
    assert!((0.25..=0.5).contains(&tuned.settings["strategy.pull"].as_float().unwrap()));
}
