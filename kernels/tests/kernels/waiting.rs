use std::path::Path;

use burn::tensor::{Device, Tensor};
use manynode_base::Key;
use manynode_kernels::{
    Block, Codec, Error, Feedback, Guard, Mask, OuterSgd, Policy, Porter, Reduction, Result,
    Rounding, RowStep, Rows, Rule, Step, Storage, Tiling, Usage, Waiting, all_reduce, compress,
    masked_reduce, optimizer_step, outer_step, recombine, reduce, scale, trimmed_mean,
};
use manynode_testkit::{Test, peak_device_bytes, tests, values};

pub(crate) fn tests() -> Vec<Test> {
    tests![
        Both: every_operation_gives_the_bits_that_it_gives_on_the_device,
        a_group_goes_to_the_device_and_back_beside_other_work;
        Cpu: identical_rows_are_stored_once_until_one_is_written,
        a_group_has_the_norms_that_it_has_in_the_whole,
        a_row_in_the_file_never_shows_what_an_earlier_one_left,
        a_folder_that_cannot_hold_the_rows_is_named,
        a_rehearsal_counts_what_waits,
    ]
}

/// These read the memory of the whole process.
pub(crate) fn tests_of_memory() -> Vec<Test> {
    tests![Gpu: a_round_takes_no_more_of_the_device_for_more_waiting_rows]
}

const ROWS: usize = 5;
const WIDTH: usize = 1500;
const ROW_BYTES: u64 = 4 * WIDTH as u64;
/// Room for pieces of 384 columns.
const STREAM_BYTES: u64 = 40_000;

fn room(rows_on_host: u64, folder: &Path) -> Waiting {
    Waiting::new(rows_on_host * ROW_BYTES, folder.into(), STREAM_BYTES)
}

fn random(seed: u64, rows: usize, device: &Device) -> Rows {
    Rows::from_values(rows, &values(seed, rows * WIDTH), device).unwrap()
}

fn zeros_in(waiting: &Waiting, [rows, width]: [usize; 2], device: &Device) -> Rows {
    let like = waiting.admit(&Rows::zeros(1, 1, device).unwrap()).unwrap();
    like.zeros_shaped(rows, width).unwrap()
}

fn bits(rows: &Rows) -> Vec<u32> {
    rows.to_vec().unwrap().into_iter().map(f32::to_bits).collect()
}

fn adam_step(rows: [&mut Rows; 3], gradients: &Rows, guard: &Guard, idle: &[usize]) -> Result<()> {
    let [params, first, second] = rows;
    let step = RowStep { lr: 0.1, count: 3 };
    let steps = Vec::from_iter((0..ROWS).map(|row| (!idle.contains(&row)).then_some(step)));
    let rule = Rule::Adam { betas: [0.9, 0.99], eps: 1e-8, decoupled: true };
    let step = Step { rule, weight_decay: 0.1, decayed: 700, rows: &steps, guard: Some(guard) };
    optimizer_step(params, gradients, &mut [first, second], step)
}

/// Puts three buffers through all operations, and returns the bits of `own` after each.
fn all_operations(mut own: Rows, mut other: Rows, mut single: Rows) -> Result<Vec<Vec<u32>>> {
    let device = own.device().clone();
    let mut seen = Vec::new();
    let mut note = |rows: &Rows| seen.push(bits(rows));
    let pairs = Reduction::mean(&[vec![0, 3], vec![4, 1]]);
    let most = Reduction::mean(&[vec![0, 1, 2, 4]]);

    note(&reduce(&own, &pairs)?);
    note(&trimmed_mean(&own, &[0, 1, 3, 4], 1)?);
    note(&recombine(&own, &[(Key::new(1), 0.5)])?);
    note(&own.norms()?);
    note(&own.columns(100..1300)?);
    masked_reduce(&mut own, &most, &Mask::random(Key::new(2), 0.3))?;
    note(&own);
    all_reduce(&mut own, &pairs)?;
    scale(&mut own, -0.5)?;
    own.clip_norms(&Rows::from_values(1, &[9.0], &device)?)?;
    note(&own);
    own.combine_rows(&[[1.0, 0.0], [0.5, 2.0], [0.0, 1.0], [0.5, 2.0], [0.0, 0.0]], &other)?;
    note(&own);

    let codec = Codec { run: 96, density: 0.25, rounding: Rounding::Levels { bits: 3 } };
    compress(&mut own, &[0, 1, 3], codec, Some(Feedback { residual: &mut other, decay: 0.9 }))?;
    note(&own);
    note(&other);
    let sgd = OuterSgd { lr: 0.7, momentum: 0.9, nesterov: true, weight_decay: 0.0 };
    let mut velocity = single.zeros_like(1)?;
    outer_step(&mut own, &mut single, &mut velocity, &most, sgd)?;
    note(&own);
    note(&velocity);

    let mut guard = Guard::new(ROWS, Policy { skips: true, scales_loss: true }, &device);
    guard.inspect(&mut other, &Rows::zeros(ROWS, 1, &device)?, 1)?;
    guard.clip(&other, 1e-4)?;
    let [mut first, mut second] = [own.zeros_like(ROWS)?, own.zeros_like(ROWS)?];
    adam_step([&mut own, &mut first, &mut second], &other, &guard, &[2])?;
    note(&own);
    note(&second);

    own.copy_into(&[1, 4], &single)?;
    own.set_columns(200, &first.columns(0..900)?)?;
    own.map(|values| values * 3.0)?;
    Tiling::new(&[20, 30], 10).extract_largest(&mut own, &mut other, 1..3, 500, 7)?;
    note(&own);
    Block::fill_each(&mut own, &[0..2, 3..4], true, |block| {
        block.add(60, Tensor::ones([block.rows().len(), 500], &device));
        Ok::<_, Error>(())
    })?;
    note(&own);
    Ok(seen)
}

fn every_operation_gives_the_bits_that_it_gives_on_the_device(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let [own, other, single] = [(1, ROWS), (2, ROWS), (3, 1)].map(|it| random(it.0, it.1, device));
    let expected = all_operations(own.clone(), other.clone(), single.clone()).unwrap();
    let waiting = room(3, folder.path());
    for waits in [[true; 3], [true, false, false], [false, true, true]] {
        let place = |rows: &Rows, at: usize| {
            if waits[at] { waiting.admit(rows).unwrap() } else { rows.clone() }
        };
        let got = all_operations(place(&own, 0), place(&other, 1), place(&single, 2)).unwrap();
        let first_difference = got.iter().zip(&expected).position(|(got, it)| got != it);
        assert_eq!(first_difference, None, "with {waits:?} waiting");
    }
    let usage = waiting.usage();
    assert!(usage.peak > 3 * ROW_BYTES && usage.on_host + usage.in_file == 0, "{usage:?}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

fn a_group_goes_to_the_device_and_back_beside_other_work(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let waiting = room(2, folder.path());
    let mut expected = random(1, ROWS, device);
    let mut whole = waiting.admit(&expected).unwrap();
    let before = whole.clone();
    let porter = Porter::new(device).unwrap();
    for rows in [0..2, 2..5] {
        let part = whole.part(rows.clone()).unwrap();
        let mut group = porter.run(move || part.fetch(0..part.rows())).wait().unwrap().unwrap();
        assert!(group.waiting().is_none());
        scale(&mut group, 2.0).unwrap();
        let waiting = waiting.clone();
        let back = porter.run(move || waiting.admit(&group)).wait().unwrap().unwrap();
        whole.store(rows.start, &back).unwrap();
    }
    assert_eq!(bits(&before), bits(&expected));
    scale(&mut expected, 2.0).unwrap();
    assert_eq!(bits(&whole), bits(&expected));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0, "the file has no name");
}

fn identical_rows_are_stored_once_until_one_is_written(device: &Device) {
    let waiting = room(100, Path::new("never used"));
    let stored_rows = || waiting.usage().on_host / ROW_BYTES;
    let mut params = random(1, 1, device).repeated(ROWS, &waiting).unwrap();
    let [mut first, mut second] = [(); 2].map(|()| params.zeros_like(ROWS).unwrap());
    assert_eq!(bits(&params), bits(&random(1, 1, device)).repeat(ROWS));
    assert_eq!(stored_rows(), 1);

    let mut gradients = waiting.admit(&random(2, ROWS, device)).unwrap();
    assert_eq!(stored_rows(), 6);
    all_reduce(&mut gradients, &Reduction::mean(&[(0..ROWS).collect()])).unwrap();
    assert_eq!(stored_rows(), 2);
    let guard = &mut Guard::new(ROWS, Policy::default(), device);
    guard.inspect(&mut gradients, &Rows::zeros(ROWS, 1, device).unwrap(), 1).unwrap();
    adam_step([&mut params, &mut first, &mut second], &gradients, guard, &[]).unwrap();
    assert_eq!(stored_rows(), 4);
    adam_step([&mut params, &mut first, &mut second], &gradients, guard, &[3]).unwrap();
    assert_eq!(stored_rows(), 7);
    params.copy_from(&random(3, 1, device)).unwrap();
    assert_eq!(stored_rows(), 6);

    params.write(&values(4, WIDTH).repeat(ROWS)).unwrap();
    params.assign(4, WIDTH - 1, Tensor::ones([1, 1], device)).unwrap();
    assert_eq!(stored_rows(), 10);
    params.share_equal(0..ROWS).unwrap();
    assert_eq!(stored_rows(), 7);
}

/// With so many rows, each is added up in fewer parts than it would be alone.
fn a_group_has_the_norms_that_it_has_in_the_whole(device: &Device) {
    const WIDE: usize = 20_000;
    let mut whole = Rows::zeros(1024, WIDE, device).unwrap();
    let some = Rows::from_values(64, &values(1, 64 * WIDE), device).unwrap();
    whole.store(0, &some).unwrap();
    let expected = &bits(&whole.norms().unwrap())[..64];
    assert_ne!(bits(&some.norms().unwrap()), expected);

    let mut gradients = whole.fetch(0..64).unwrap().zeros_like(64).unwrap();
    gradients.copy_from(&some).unwrap();
    assert_eq!(bits(&gradients.norms().unwrap()), expected);
    let mut waiting = zeros_in(&room(1 << 20, Path::new("never used")), [1024, WIDE], device);
    waiting.store(0, &some).unwrap();
    assert_eq!(&bits(&waiting.norms().unwrap())[..64], expected);
}

fn a_row_in_the_file_never_shows_what_an_earlier_one_left(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let waiting = room(0, folder.path());
    drop(waiting.admit(&random(1, 1, device)).unwrap());
    let mut row = zeros_in(&waiting, [1, WIDTH], device);
    row.assign(0, 700, Tensor::ones([1, 1], device)).unwrap();
    let expected = Vec::from_iter((0..WIDTH).map(|column| f32::from(column == 700)));
    assert_eq!(row.to_vec().unwrap(), expected);
    assert_eq!(waiting.usage(), Usage { on_host: 0, in_file: ROW_BYTES, peak: ROW_BYTES });
}

fn a_folder_that_cannot_hold_the_rows_is_named(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let waiting = room(1, folder.path());
    waiting.require_room(2 * ROW_BYTES).unwrap();
    let too_small = waiting.require_room(u64::MAX / 2).unwrap_err().to_string();
    assert!(too_small.contains("it needs 9.22 EB"), "{too_small}");

    let file = folder.path().join("a file");
    std::fs::write(&file, "").unwrap();
    let waiting = room(1, &file);
    waiting.require_room(ROW_BYTES).unwrap();
    let refusals =
        [waiting.require_room(ROW_BYTES + 1), waiting.admit(&random(1, 2, device)).map(drop)];
    for refusal in refusals {
        let message = refusal.unwrap_err().to_string();
        assert!(message.contains("cannot wait in") && message.contains("a file"), "{message}");
    }
}

fn a_rehearsal_counts_what_waits(device: &Device) {
    let exchange = |rows: &mut Rows| {
        let mut sent = rows.clone();
        scale(&mut sent, 0.5).unwrap();
        let means = reduce(&sent, &Reduction::mean(&[vec![0, 1], vec![2, 3]])).unwrap();
        rows.combine(1.0, 1.0, &means.row(0).unwrap()).unwrap();
    };
    let mut shape = Rows::without_values(ROWS, WIDTH).unwrap();
    exchange(&mut shape);
    let waiting = room(100, Path::new("never used"));
    exchange(&mut waiting.admit(&random(1, ROWS, device)).unwrap());
    assert_eq!(shape.most_columns_held(), Some(2 * WIDTH));
    assert_eq!(shape.most_other_values_held(), Some(3 * WIDTH as u64));
    assert_eq!(waiting.usage().peak, (2 * ROWS as u64 + 3) * ROW_BYTES);
}

fn a_round_takes_no_more_of_the_device_for_more_waiting_rows(device: &Device) {
    const WIDE: usize = 200_000;
    const STREAM_BYTES: u64 = 3_000_000;
    let peak_of_round = |nodes: usize, waiting: Option<&Waiting>| {
        let everyone = Vec::from_iter(0..nodes);
        let round = || -> Result<()> {
            let mut rows = match waiting {
                Some(waiting) => zeros_in(waiting, [nodes, WIDE], device),
                None => Rows::zeros(nodes, WIDE, device)?,
            };
            rows.write(&values(1, nodes * WIDE))?;
            rows.clip_norms(&Rows::from_values(1, &[1.0], device)?)?;
            let codec = Codec { run: 256, density: 1.0, rounding: Rounding::Sign };
            let feedback = Feedback { residual: &mut rows.zeros_like(nodes)?, decay: 1.0 };
            compress(&mut rows, &everyone, codec, Some(feedback))?;
            let sgd = OuterSgd { lr: 0.7, momentum: 0.9, nesterov: true, weight_decay: 0.0 };
            let [mut shared, mut velocity] = [rows.zeros_like(1)?, rows.zeros_like(1)?];
            let mean = Reduction::mean(std::slice::from_ref(&everyone));
            outer_step(&mut rows, &mut shared, &mut velocity, &mean, sgd)
        };
        peak_device_bytes(device, || round().unwrap())
    };
    let waiting = Waiting::new(u64::MAX, "never used".into(), STREAM_BYTES);
    let peaks = [3, 24].map(|nodes| peak_of_round(nodes, Some(&waiting)));
    let on_device = peak_of_round(24, None);
    eprint!("{peaks:?} against {on_device} ");
    assert!(on_device >= 2 * 24 * 4 * WIDE as u64, "{on_device}");
    assert!(peaks[1] as f64 <= 1.2 * peaks[0] as f64 && peaks[1] <= STREAM_BYTES, "{peaks:?}");
}
