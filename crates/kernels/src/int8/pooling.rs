//! Pooling of bytes with the channels last. The lines of a window are reduced first, and then its columns.

use bytemuck::Pod;

use super::{Bytes, Rounding};
use crate::{Axis, Scratch, Window, parallel_chunks_mut, vectorized};

/// The number of channels that are reduced along a line together.
const CHUNK: usize = 32;

/// Reduces each window by `merge`, from `T`'s zero. `finish` also gets the number of taps inside the image.
#[inline(always)]
fn pool<T: Pod + From<u8>>(
    window: &Window,
    channels: usize,
    x: &[u8],
    y: &mut [u8],
    merge: impl Fn(T, T) -> T + Copy + Sync,
    finish: impl Fn(T, usize) -> u8 + Copy + Sync,
) {
    let [depth, rows, columns] = *window.axes();
    assert!(depth == Axis::UNIT, "{window:?} has three axes");
    let length = columns.input * channels;
    let cost = (length * rows.kernel + columns.output * channels * columns.kernel) * size_of::<T>() / 8;
    parallel_chunks_mut(y, columns.output * channels, cost, |lines, y| {
        let mut reduced = Scratch::<T>::new(length + CHUNK);
        let reduced = &mut reduced[..];
        vectorized(
            #[inline(always)]
            move || {
                for (line, y) in lines.zip(y.chunks_exact_mut(columns.output * channels)) {
                    let sources = rows.inputs(line % rows.output);
                    let height = sources.len();
                    reduced.fill(T::zeroed());
                    for source in sources {
                        let source = &x[(line / rows.output * rows.input + source) * length..][..length];
                        reduced.iter_mut().zip(source).for_each(|(value, &x)| *value = merge(*value, x.into()));
                    }
                    let span = columns.span(0..columns.output);
                    for (column, y) in y.chunks_exact_mut(channels).enumerate() {
                        let taps = span.valid_taps(column);
                        for (chunk, y) in y.chunks_mut(CHUNK).enumerate() {
                            let mut values = [T::zeroed(); CHUNK];
                            for tap in taps.clone() {
                                let start = span.coordinate(column, tap) as usize * channels + chunk * CHUNK;
                                let others = &reduced[start..][..CHUNK];
                                values.iter_mut().zip(others).for_each(|(value, &other)| *value = merge(*value, other));
                            }
                            let mut bytes = [0; CHUNK];
                            let count = height * taps.len();
                            bytes.iter_mut().zip(values).for_each(|(byte, value)| *byte = finish(value, count));
                            match y.first_chunk_mut() {
                                Some(whole) => *whole = bytes,
                                None => y.copy_from_slice(&bytes[..y.len()]),
                            }
                        }
                    }
                }
            },
        );
    });
}

/// The largest byte of each window, or `least` if that is larger.
pub fn max_pool(window: &Window, channels: usize, x: &[u8], y: &mut [u8], least: u8) {
    pool(window, channels, x, y, u8::max, move |value, _| value.max(least));
}

/// The average of each window, which must have fewer than 2^23 taps.
pub fn average_pool(
    window: &Window,
    channels: usize,
    count_padding: bool,
    x: Bytes<'_>,
    y: &mut [u8],
    rounding: Rounding,
) {
    let taps = window.taps();
    assert!(taps < 1 << 23, "the sum of {taps} bytes could overflow");
    let factor = x.scale / rounding.scale;
    let zero_point = i32::from(x.zero_point);
    pool(window, channels, x.values, y, i32::wrapping_add, move |sum, inside| {
        let centered = sum - inside as i32 * zero_point;
        rounding.round_steps(centered as f32 * factor / if count_padding { taps } else { inside } as f32)
    });
}
