//! Damage for files.

use rand::Rng;

use crate::{Random, integer, pick};

/// One of the samples, with a few changes.
pub fn mutated(random: &mut Random, samples: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let sample = |random: &mut Random| samples[random.random_range(0..samples.len())].as_ref();
    let mut bytes = sample(random).to_vec();
    for _ in 0..random.random_range(1..4) {
        let start = position(random, &bytes);
        let span = start..bytes.len().min(start + random.random_range(0..12));
        let (span, new) = match random.random_range(0..12) {
            0 => (start..bytes.len(), Vec::new()),
            1 => (span, Vec::new()),
            2 => (start..start, bytes[span].repeat(pick(random, &[1, 2, 300]))),
            3 => (start..span.end.min(start + 1), integer(random).to_string().into()),
            4 => (start..start, pick(random, &["é", "\u{FEFF}", "\r", "\n", "\\", "\0"]).into()),
            5 | 6 => {
                let other = sample(random);
                (span, other[position(random, other)..].iter().copied().take(random.random_range(1..40)).collect())
            }
            7 | 8 => overwriting(start, &bytes, &integer(random).to_le_bytes()[..pick(random, &[1, 2, 4, 8])]),
            _ => overwriting(start, &bytes, &[random.random()]),
        };
        bytes.splice(span, new);
    }
    bytes
}

/// A place that is seldom padding.
fn position(random: &mut Random, bytes: &[u8]) -> usize {
    let mut places = std::iter::repeat_with(|| random.random_range(0..=bytes.len())).take(200);
    let found = places.find(|&place| bytes.get(place) != Some(&0)).unwrap_or(0);
    found.saturating_sub(random.random_range(0..2))
}

fn overwriting(start: usize, bytes: &[u8], new: &[u8]) -> (std::ops::Range<usize>, Vec<u8>) {
    (start..bytes.len().min(start + new.len()), new.into())
}
