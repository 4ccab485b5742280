//! Random fleets on a device, with a copy in `f64` on the host.

use burn::tensor::Device;
use manynode_base::Key;
use manynode_kernels::{Permutation, Rows, device};
use manynode_testkit::{assert_close, values};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, TestRunner};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Size {
    pub(crate) rows: usize,
    pub(crate) width: usize,
    /// The floats in a segment, if fewer than the device allows.
    pub(crate) limit: Option<usize>,
    pub(crate) seed: u64,
}

pub(crate) struct Fleet {
    pub(crate) rows: Rows,
    pub(crate) expected: Vec<Vec<f64>>,
}

impl Size {
    pub(crate) fn new(rows: usize, width: usize) -> Self {
        Self { rows, width, limit: None, seed: 0 }
    }

    /// Values from -1 to 1, which differ for each `salt`.
    pub(crate) fn fleet(self, salt: u64, device: &Device) -> Fleet {
        let rows = match self.limit {
            Some(limit) => Rows::zeros_within(self.rows, self.width, limit, device),
            None => Rows::zeros(self.rows, self.width, device),
        };
        Fleet::filled(rows.unwrap(), self.seed.wrapping_add(salt))
    }

    /// Disjoint groups of any size, in any order, that may leave some rows out.
    pub(crate) fn groups(self) -> Vec<Vec<usize>> {
        let draw = |what: &str| Key::new(self.seed).with(what).bits() as usize % self.rows + 1;
        let order = Permutation::new(Key::new(self.seed), self.rows as u32);
        let members: Vec<_> =
            (0..draw("members") as u32).map(|at| order.get(at) as usize).collect();
        members.chunks(draw("size")).map(<[usize]>::to_vec).collect()
    }

    pub(crate) fn everyone(self) -> Vec<Vec<usize>> {
        vec![(0..self.rows).collect()]
    }
}

impl Fleet {
    pub(crate) fn filled(mut rows: Rows, seed: u64) -> Self {
        let values = values(seed, rows.rows() * rows.width());
        rows.write(&values).unwrap();
        let widen = |row: &[f32]| row.iter().map(|&value| value.into()).collect();
        Self { expected: values.chunks(rows.width()).map(widen).collect(), rows }
    }

    /// The expected weighted mean of one column over `group`.
    pub(crate) fn mean(
        &self,
        group: &[usize],
        column: usize,
        weight: impl Fn(usize) -> f64,
    ) -> f64 {
        let sum: f64 = group.iter().map(|&row| weight(row) * self.expected[row][column]).sum();
        sum / group.iter().map(|&row| weight(row)).sum::<f64>()
    }

    #[track_caller]
    pub(crate) fn check(&self, what: &str, tolerance: f64) {
        assert_close(what, &self.rows.to_vec().unwrap(), &self.expected.concat(), tolerance);
    }
}

/// Runs `test` on the extreme sizes, and on random ones with 1 to 1,024 rows whose widths are 1, odd
/// or prime, in one segment or many.
pub(crate) fn for_many_sizes(test: impl Fn(Size)) {
    for (rows, width) in [(1, 1), (1024, 1), (1024, 131), (3, 100_003)] {
        test(Size::new(rows, width));
    }
    let rows = prop_oneof![1..=9usize, 1..=1024usize];
    let widths = prop_oneof![
        select(&[1, 2, 61, 64, 67, 127, 257, 521][..]),
        (0..150usize).prop_map(|it| 2 * it + 1)
    ];
    let sizes = (rows, widths, proptest::option::of(1..4usize), any::<u64>());
    let config =
        Config { cases: 16, max_shrink_iters: 50, failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&sizes, |(rows, width, tiles, seed)| {
        test(Size { rows, width, limit: tiles.map(|tiles| rows * 64 * tiles), seed });
        Ok(())
    });
    outcome.unwrap();
}

/// Three rows that together need more than one binding of a small device; on a large one, and on the
/// CPU, the same 128 MiB are imposed.
pub(crate) fn larger_than_one_binding(device: &Device) -> Size {
    const SMALLEST_BINDING: usize = 128 << 20;
    let limit = (device::binding_limit(device) > SMALLEST_BINDING).then_some(SMALLEST_BINDING / 4);
    Size { limit, ..Size::new(3, 11_500_003) }
}
