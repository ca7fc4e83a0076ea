//! What the kernels' property tests share.

use std::ops::RangeInclusive;

use crate::{InstructionSet, with_instruction_set, with_threads};

/// A small seeded generator, so that a failing case repeats.
pub(crate) struct Random(u64);

impl Random {
    fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as u32
    }

    pub(crate) fn size(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.next() as usize % (range.end() - range.start() + 1)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.size(0..=choices.len() - 1)]
    }

    /// Values between -1 and 1.
    pub(crate) fn values(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| self.next() as f32 / (1 << 30) as f32 - 1.0).collect()
    }
}

/// Runs `cases` random cases on each instruction set that the CPU has, with one thread and with three.
pub(crate) fn check(cases: u64, property: impl Fn(&mut Random)) {
    for set in InstructionSet::available() {
        for threads in [1, 3] {
            for seed in 0..cases {
                println!("{}, {threads} threads, seed {seed}", set.name());
                let mut random = Random(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
                with_instruction_set(set, || with_threads(threads, || property(&mut random)));
            }
        }
    }
}

/// Compares within 1e-5 of the largest expected value.
#[track_caller]
pub(crate) fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let largest = expected.iter().filter(|value| value.is_finite()).fold(1.0_f32, |most, value| most.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(found == expected || (found - expected).abs() <= 1e-5 * largest, "{found} != {expected} at {index}");
    }
}
