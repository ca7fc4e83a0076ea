//! Concatenation, splitting and shuffling, which all just pick channels from some images.

use demitasse_kernels::parallel_chunks_mut;

use super::images::{Pixels, PixelsMut};

/// For each channel of the output, the number of a tensor and one of its channels.
#[derive(Clone)]
pub(super) struct ChannelCopy(pub Vec<(usize, usize)>);

/// Consecutive channels of one input, which go to evenly spaced channels of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub input: usize,
    pub from: usize,
    pub to: usize,
    pub step: usize,
    pub length: usize,
}

impl ChannelCopy {
    /// The tensors that it reads, each once.
    pub fn inputs(&self) -> Vec<usize> {
        let mut inputs: Vec<_> = self.0.iter().map(|&(id, _)| id).collect();
        inputs.sort_unstable();
        inputs.dedup();
        inputs
    }

    pub fn spans(&self) -> Vec<Span> {
        let inputs = self.inputs();
        let mut spans = Vec::<Span>::new();
        // For each input, its last span, which the next channel may extend.
        let mut open = vec![None::<usize>; inputs.len()];
        for (to, &(id, from)) in self.0.iter().enumerate() {
            let input = inputs.partition_point(|&other| other < id);
            match open[input].map(|span| &mut spans[span]).filter(|span| span.from + span.length == from) {
                Some(span) if span.length == 1 => (span.step, span.length) = (to - span.to, 2),
                Some(span) if span.to + span.length * span.step == to => span.length += 1,
                _ => {
                    open[input] = Some(spans.len());
                    spans.push(Span { input, from, to, step: 1, length: 1 });
                }
            }
        }
        spans
    }
}

/// An input of a copy.
#[derive(Clone, Copy)]
pub(super) enum CopyInput<'a> {
    Apart(Pixels<'a>),
    /// It lies in the target's own buffer, from this channel on.
    Within(usize),
}

pub(super) fn copy(spans: &[Span], inputs: &[CopyInput<'_>], target: PixelsMut<'_>) {
    /// Few enough pixels that the target stays in the first-level cache while one span after another fills it.
    const BLOCK: usize = 16;
    let PixelsMut { pixels, offset, channels, stride } = target;
    parallel_chunks_mut(pixels, stride, 4 * channels, |range, pixels| {
        for (first, block) in range.step_by(BLOCK).zip(pixels.chunks_mut(BLOCK * stride)) {
            let mut spans = spans.iter().peekable();
            while let Some(&Span { input, from, to, step, length }) = spans.next() {
                let partner =
                    spans.peek().filter(|next| (step, next.step, next.to, next.length) == (2, 2, to + 1, length));
                let rows = (first..).zip(block.chunks_exact_mut(stride));
                let to = offset + to;
                if let (CopyInput::Apart(even), Some((CopyInput::Apart(odd), odd_from))) =
                    (inputs[input], partner.map(|next| (inputs[next.input], next.from)))
                {
                    rows.for_each(|(pixel, row)| {
                        interleave(
                            &even.pixel(pixel)[from..],
                            &odd.pixel(pixel)[odd_from..],
                            &mut row[to..][..2 * length],
                        )
                    });
                    spans.next();
                    continue;
                }
                match inputs[input] {
                    CopyInput::Apart(source) if step == 1 => {
                        rows.for_each(|(pixel, row)| {
                            row[to..][..length].copy_from_slice(&source.pixel(pixel)[from..][..length])
                        });
                    }
                    CopyInput::Apart(source) => rows.for_each(|(pixel, row)| {
                        let values = &source.pixel(pixel)[from..][..length];
                        values.iter().enumerate().for_each(|(index, &value)| row[to + index * step] = value);
                    }),
                    CopyInput::Within(start) => {
                        rows.for_each(|(_, row)| {
                            (0..length).for_each(|index| row[to + index * step] = row[start + from + index])
                        });
                    }
                }
            }
        }
    });
}

/// A shuffle of two groups, in a form that the compiler vectorises.
fn interleave(even: &[f32], odd: &[f32], target: &mut [f32]) {
    for (pair, (&even, &odd)) in target.as_chunks_mut().0.iter_mut().zip(even.iter().zip(odd)) {
        *pair = [even, odd];
    }
}
