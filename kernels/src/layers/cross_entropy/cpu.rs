//! The softmax on the CPU.

use pulp::Simd;

use super::IGNORED;
use crate::cpu::copy::transpose;
use crate::cpu::host_index;
use crate::cpu::line::{LINE, Lines, for_lines, with_lines};

/// With no more classes than this, a line holds one class of sixteen rows.
const FEW_CLASSES: usize = 32;

/// One node's rows of logits, which become the slopes of their losses, times `scale`.
pub(super) struct Rows<'a> {
    pub(super) logits: &'a mut [f32],
    pub(super) classes: usize,
    pub(super) targets: &'a [f32],
    pub(super) losses: &'a mut [f32],
    pub(super) hits: &'a mut [f32],
    pub(super) scale: f32,
}

impl Rows<'_> {
    pub(super) fn softmax(&mut self) {
        let rows = self.targets.len();
        with_lines!(|lines| {
            if self.classes <= FEW_CLASSES {
                for first in (0..rows).step_by(LINE) {
                    self.across_rows(lines, first, LINE.min(rows - first));
                }
            } else {
                for row in 0..rows {
                    if !self.is_ignored(row) {
                        self.along_row(lines, row);
                    }
                }
            }
        });
        for row in 0..rows {
            if self.is_ignored(row) {
                self.logits[row * self.classes..][..self.classes].fill(0.0);
                self.losses[row] = 0.0;
                self.hits[row] = 0.0;
            }
        }
    }

    #[inline(always)]
    fn is_ignored(&self, row: usize) -> bool {
        self.targets[row].to_bits().cast_signed() == IGNORED
    }

    #[inline(always)]
    fn target(&self, row: usize) -> usize {
        host_index("cross-entropy", self.targets[row], self.classes)
    }

    #[inline(always)]
    fn along_row<S: Simd>(&mut self, lines: Lines<S>, row: usize) {
        let target = self.target(row);
        let logits = &mut self.logits[row * self.classes..][..self.classes];
        let largest = largest_of(lines, logits);
        let behind = largest - logits[target];
        let is_hit = logits[target] == largest && largest_of(lines, &logits[..target]) < largest;
        let mut sums = lines.splat(0.0);
        for_lines!(at in logits.len() => {
            let powers = (lines.read(&logits[at]) - lines.splat(largest)).exp();
            powers.write(&mut logits[at]);
            sums = sums + powers.first(at.len, lines.splat(0.0));
        });
        let sum = sums.sum();
        let share = lines.splat(self.scale / sum);
        for_lines!(at in logits.len() => {
            (lines.read(&logits[at]) * share).write(&mut logits[at]);
        });
        logits[target] -= self.scale;
        self.losses[row] = behind + sum.ln();
        self.hits[row] = f32::from(is_hit);
    }

    #[inline(always)]
    fn across_rows<S: Simd>(&mut self, lines: Lines<S>, first: usize, count: usize) {
        let classes = self.classes;
        let mut columns = [[0.0; LINE]; FEW_CLASSES];
        let columns = &mut columns[..classes];
        transpose(
            columns.as_flattened_mut(),
            LINE,
            &self.logits[first * classes..],
            classes,
            [count, classes],
        );
        let mut largest = lines.splat(f32::NEG_INFINITY);
        let mut guesses = lines.splat(f32::NAN);
        for (class, &logits) in (0u8..).zip(&*columns) {
            guesses = largest.if_below(lines.of(logits), lines.splat(f32::from(class)), guesses);
            largest = largest.max(lines.of(logits));
        }
        let mut sums = lines.splat(0.0);
        for column in columns.iter_mut() {
            let powers = (lines.of(*column) - largest).exp();
            *column = powers.values();
            sums = sums + powers;
        }
        let shares = lines.splat(self.scale) / sums;
        for column in columns.iter_mut() {
            *column = (lines.of(*column) * shares).values();
        }
        let largest = largest.values();
        let guesses = guesses.values();
        let sums = sums.values();
        for (lane, row) in (first..first + count).enumerate() {
            if self.is_ignored(row) {
                continue;
            }
            let target = self.target(row);
            let logit = self.logits[row * classes + target];
            self.losses[row] = (largest[lane] - logit) + sums[lane].ln();
            self.hits[row] = f32::from(guesses[lane] == target as f32);
            columns[target][lane] -= self.scale;
        }
        transpose(
            &mut self.logits[first * classes..],
            classes,
            columns.as_flattened(),
            LINE,
            [classes, count],
        );
    }
}

/// A NaN is passed over.
#[inline(always)]
fn largest_of<S: Simd>(lines: Lines<S>, values: &[f32]) -> f32 {
    let lowest = lines.splat(f32::NEG_INFINITY);
    let mut largest = lowest;
    for_lines!(at in values.len() => {
        largest = largest.max(lines.read(&values[at]).first(at.len, lowest));
    });
    largest.largest()
}
