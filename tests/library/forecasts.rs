//! Forecasts, held against published runs and made-up laws that the fit has not seen.

use manynode::Key;
use manynode::experiment::{Forecast, Observation, Scaling};
use manynode::prelude::*;
use manynode_testkit::{Test, tests};

pub(crate) fn tests() -> Vec<Test> {
    tests![Cpu:
        dilocos_small_runs_forecast_its_large_ones,
        muloco_and_diloco_on_sixteen_workers_are_too_close_to_call,
        intervals_cover_made_up_laws_twenty_times_past_the_largest_size,
        intervals_widen_with_distance_and_with_the_noise_of_seeds,
        a_wide_gap_is_called_though_the_losses_are_uncertain,
        tokens_are_fitted_where_they_vary,
        the_order_of_the_runs_changes_nothing,
    ]
}

/// From a table with a column for each strategy.
fn published(table: &str) -> Vec<Observation> {
    let mut lines = table.lines().map(|line| line.split(',').collect::<Vec<_>>());
    let titles = lines.next().unwrap();
    let has_tokens = titles[1] == "tokens";
    let mut runs = Vec::new();
    for cells in lines {
        let losses = titles.iter().zip(&cells).skip(if has_tokens { 2 } else { 1 });
        for (&title, cell) in losses.filter(|(_, cell)| !cell.is_empty()) {
            let run = Observation::new(title, cells[0].parse().unwrap(), cell.parse().unwrap());
            runs.push(if has_tokens { run.tokens(cells[1].parse().unwrap()) } else { run });
        }
    }
    runs
}

fn fitted_up_to(largest: f64, runs: &[Observation], baseline: Option<&str>) -> Scaling {
    let small: Vec<_> = runs.iter().filter(|run| run.params <= largest).cloned().collect();
    Scaling::fit(&small, baseline).unwrap()
}

fn of<'a>(strategy: &str, forecasts: &'a [Forecast]) -> &'a Forecast {
    forecasts.iter().find(|it| it.strategy == strategy).unwrap()
}

fn covers(forecast: &Forecast, loss: f64) -> bool {
    (forecast.loss_low..forecast.loss_high).contains(&loss)
}

/// Half the interval, as a share of the loss.
fn width(forecast: &Forecast) -> f64 {
    (forecast.loss_high - forecast.loss_low) / 2.0 / forecast.loss
}

fn dilocos_small_runs_forecast_its_large_ones(_: &Device) {
    let runs = published(include_str!("../reference/scaling/diloco-scaling.csv"));
    let scaling = fitted_up_to(335e6, &runs, None);
    for params in [2.4e9, 4e9, 10e9] {
        let forecasts = scaling.forecast(params, None).unwrap();
        let large: Vec<_> = runs.iter().filter(|run| run.params == params).collect();
        assert_eq!(large[0].strategy, forecasts[0].baseline);
        for run in &large {
            let forecast = of(&run.strategy, &forecasts);
            let gap = run.loss / large[0].loss - 1.0;
            assert!((forecast.loss / run.loss - 1.0).abs() < 0.015, "{run:?}: {forecast:?}");
            assert!(covers(forecast, run.loss) && width(forecast) < 0.12, "{run:?}: {forecast:?}");
            assert!((forecast.gap_low..=forecast.gap_high).contains(&gap), "{gap}: {forecast:?}");
        }
    }
}

fn muloco_and_diloco_on_sixteen_workers_are_too_close_to_call(_: &Device) {
    let runs = published(include_str!("../reference/scaling/muloco-scaling.csv"));
    for baseline in [None, Some("diloco_16")] {
        let scaling = fitted_up_to(914e6, &runs, baseline);
        let forecasts = scaling.forecast(15.23e9, Some(304.6e9)).unwrap();
        for run in runs.iter().filter(|run| run.params == 15.23e9) {
            let forecast = of(&run.strategy, &forecasts);
            assert!(covers(forecast, run.loss) && width(forecast) < 0.2, "{run:?}: {forecast:?}");
        }
        assert!(of("muloco_16", &forecasts).too_close_to.contains(&"diloco_16".into()));
    }
}

/// A loss against the size over the `largest` one. Only the first two kinds are forms that the fit knows.
fn made_up_law(kind: u64, key: Key, largest: f64) -> impl Fn(f64) -> f64 {
    let between = |name, low: f64, high: f64| low + (high - low) * key.with(name).uniform();
    let floor = between("floor", 1.0, 2.0);
    let factor = between("factor", 1.0, 3.0);
    let exponent = between("exponent", 0.15, 0.5);
    let bend = between("bend", -0.5, 0.5) * exponent;
    move |size| match kind {
        0 => floor + factor * size.powf(-exponent),
        1 => (floor + factor) * size.powf(-exponent / 4.0),
        2 => floor + factor * size.powf(-exponent) * (1.0 + size / largest).powf(bend),
        _ => floor + factor * f64::midpoint(size.powf(-exponent / 2.0), size.powf(-2.0 * exponent)),
    }
}

fn intervals_cover_made_up_laws_twenty_times_past_the_largest_size(_: &Device) {
    const LAWS: u64 = 20;
    let mut widths = Vec::new();
    for kind in 0..4 {
        let mut covered = 0;
        for index in 0..LAWS {
            let key = Key::new(kind).at(index);
            let sizes = 3 + index % 4;
            let seeds = if index < LAWS / 2 { 1 } else { 3 };
            let noise = [0.002, 0.005, 0.02][index as usize % 3];
            let largest = f64::from(1 << (sizes - 1));
            let law = made_up_law(kind, key, largest);
            let run = |at: u64| {
                let size = f64::from(1 << (at / seeds));
                let loss = law(size) * (noise * key.with("noise").at(at).normal()).exp();
                Observation::new("ddp", 1e6 * size, loss).seed(at % seeds)
            };
            let scaling = Scaling::fit(&Vec::from_iter((0..sizes * seeds).map(run)), None).unwrap();
            let forecast = &scaling.forecast(20e6 * largest, None).unwrap()[0];
            covered += u64::from(covers(forecast, law(20.0 * largest)));
            widths.push(width(forecast));
        }
        println!("laws of kind {kind}: {covered} of {LAWS} covered");
        assert!(10 * covered >= 8 * LAWS);
    }
    widths.sort_by(f64::total_cmp);
    println!("median width: {}", widths[widths.len() / 2]);
    assert!(widths[widths.len() / 2] < 0.2);
}

fn chinchilla(params: f64, tokens: f64) -> f64 {
    1.69 + 406.4 / params.powf(0.34) + 410.7 / tokens.powf(0.28)
}

/// Four sizes with two seeds each, whose losses are off by the share `noise` in either direction.
fn ladder(strategy: &str, penalty: f64, noise: f64) -> Vec<Observation> {
    let runs = |params: f64| {
        let loss = penalty * chinchilla(params, 20.0 * params);
        [
            Observation::new(strategy, params, loss * (1.0 - noise)).seed(0),
            Observation::new(strategy, params, loss * (1.0 + noise)).seed(1),
        ]
    };
    [1e7, 3e7, 1e8, 3e8].into_iter().flat_map(runs).collect()
}

fn intervals_widen_with_distance_and_with_the_noise_of_seeds(_: &Device) {
    let [quiet, noisy] = [0.0, 0.03].map(|noise| {
        let scaling = Scaling::fit(&ladder("ddp", 1.0, noise), None).unwrap();
        [3e8, 1e9, 1e10].map(|params| width(&scaling.forecast(params, None).unwrap()[0]))
    });
    assert!(quiet[0] < 0.01 && 2.0 * quiet[0] < quiet[1] && 2.0 * quiet[1] < quiet[2], "{quiet:?}");
    assert!(noisy[0] > 0.06 && noisy[2] > quiet[2], "{noisy:?}");
}

/// The seeds' noise is wider than the gap, but both strategies share it.
fn a_wide_gap_is_called_though_the_losses_are_uncertain(_: &Device) {
    let mut other_sizes = ladder("elsewhere", 1.04, 0.05);
    other_sizes.iter_mut().for_each(|run| run.params *= 1.1);
    let runs = [ladder("slow", 1.04, 0.05), ladder("ddp", 1.0, 0.05), other_sizes].concat();
    let forecasts = Scaling::fit(&runs, None).unwrap().forecast(1e9, None).unwrap();
    let [best, slow, _] = &forecasts[..] else { panic!("{forecasts:?}") };
    assert_eq!([&best.strategy, &slow.strategy, &slow.baseline], ["ddp", "slow", "ddp"]);
    assert!(covers(best, slow.loss) && (slow.gap - 0.04).abs() < 0.003, "{forecasts:?}");
    assert_eq!(best.too_close_to, ["elsewhere"]);
}

fn tokens_are_fitted_where_they_vary(_: &Device) {
    let mut runs = Vec::new();
    for params in [1e7, 3e7, 1e8] {
        for tokens in [10.0, 30.0, 90.0].map(|ratio| ratio * params) {
            runs.push(Observation::new("ddp", params, chinchilla(params, tokens)).tokens(tokens));
        }
    }
    let scaling = Scaling::fit(&runs, None).unwrap();
    for tokens in [2e9, 200e9] {
        let forecast = &scaling.forecast(1e9, Some(tokens)).unwrap()[0];
        let loss = chinchilla(1e9, tokens);
        assert!(
            covers(forecast, loss) && (forecast.loss / loss - 1.0).abs() < 0.03,
            "{forecast:?}"
        );
    }
    assert_eq!(scaling.forecast(1e9, None).unwrap()[0].tokens, Some(90e9));

    runs.retain(|run| run.tokens == Some(30.0 * run.params));
    let refusal = Scaling::fit(&runs, None).unwrap().forecast(1e9, Some(200e9)).unwrap_err();
    assert!(refusal.to_string().contains("must be about 3.00e10"), "{refusal}");
}

fn the_order_of_the_runs_changes_nothing(_: &Device) {
    let mut runs = [ladder("ddp", 1.0, 0.01), ladder("diloco", 1.01, 0.02)].concat();
    let forecast = |runs: &[_]| Scaling::fit(runs, None).unwrap().forecast(1e9, None).unwrap();
    let first = forecast(&runs);
    runs.reverse();
    assert_eq!(forecast(&runs), first);
}
