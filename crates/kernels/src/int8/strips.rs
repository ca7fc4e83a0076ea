//! Runs consecutive layers a few lines at a time, so that the images between them stay in the cache.

use std::ops::Range;

use super::{Bytes, Layer, Residual, Rounding, Target};
use crate::parallel::{SharedSlice, share};
use crate::window::inside;
use crate::{Axis, Scratch, Window, parallel_for, threads};

/// The size of the widest image of a strip. Neighbouring strips both compute the lines that they share.
const MAX_STRIP_BYTES: usize = 256 << 10;

/// Images up to this size stay in the cache as they are, and each layer then shares its own work between the threads.
const MAX_WHOLE_BYTES: usize = 64 << 10;

/// A layer of a chain, which gives bytes.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub layer: Layer<'a>,
    pub window: Window,
    pub rounding: Rounding,
}

impl Link<'_> {
    fn rows(&self) -> Axis {
        self.window.axes()[1]
    }

    fn input_line(&self) -> usize {
        self.window.axes()[2].input * self.layer.layout.inputs
    }

    fn output_line(&self) -> usize {
        self.window.axes()[2].output * self.layer.layout.outputs
    }
}

/// Gives what the layers give one after the other. `residual` belongs to the last.
///
/// # Panics
/// If there is no link, or the sizes do not fit each other.
pub fn run_strips(links: &[Link<'_>], input: Bytes<'_>, residual: Option<Residual<'_>>, target: &mut [u8]) {
    let first = &links[0];
    let last = &links[links.len() - 1];
    let height = last.rows().output;
    let line = last.output_line();
    if target.is_empty() {
        return;
    }
    let image_bytes = |link: &Link<'_>| link.rows().output * link.output_line();
    let widest = links.iter().map(image_bytes).max().unwrap_or_default();
    let most = (MAX_STRIP_BYTES * height / widest.max(1)).max(4);
    let image_length = first.rows().input * first.input_line();

    let lines = target.len() / line;
    if lines == height && widest <= MAX_WHOLE_BYTES {
        return run_lines(links, input, 0..height, residual, target);
    }
    let parts = threads().min(lines);
    let shared = SharedSlice::new(target);
    parallel_for(parts, |part| {
        let own = share(lines, parts, part);
        let step = own.len().div_ceil(own.len().div_ceil(most));
        let mut start = own.start;
        while start < own.end {
            let image = start / height;
            let count = step.min(own.end - start).min(height - start % height);
            let input = Bytes { values: &input.values[image * image_length..][..image_length], ..input };
            let residual = residual.map(|residual| {
                let values = &residual.addend.values[start * line..][..count * line];
                Residual { addend: Bytes { values, ..residual.addend }, ..residual }
            });
            // SAFETY: the lines lie in the target, and each task has its own.
            let target = unsafe { std::slice::from_raw_parts_mut(shared.at(start * line), count * line) };
            run_lines(links, input, start % height..start % height + count, residual, target);
            start += count;
        }
    });
}

/// Computes some lines of the last link's result for one image.
fn run_lines(
    links: &[Link<'_>],
    image: Bytes<'_>,
    lines: Range<usize>,
    residual: Option<Residual<'_>>,
    values: &mut [u8],
) {
    let Some((link, earlier)) = links.split_last().filter(|_| !lines.is_empty()) else { return };
    let rows = link.rows();
    let span = rows.span(lines.clone());
    let valid = inside(span.origin, 1, span.reach(), rows.input);
    let first = ((span.origin + valid.start as isize).max(0) as usize).min(rows.input);
    let length = valid.len() * link.input_line();

    let mut between;
    let input = match earlier.last() {
        None => Bytes { values: &image.values[first * link.input_line()..][..length], ..image },
        Some(before) => {
            between = Scratch::new(length);
            run_lines(earlier, image, first..first + valid.len(), None, &mut between);
            before.rounding.bytes(&between)
        }
    };
    let rows = Axis { input: valid.len(), output: lines.len(), pad: first as isize - span.origin, ..rows };
    let window = Window::new(&[rows, link.window.axes()[2]]);
    link.layer.run(&window, input, Target::Bytes { values, rounding: link.rounding, residual });
}
