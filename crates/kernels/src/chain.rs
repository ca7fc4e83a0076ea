//! Runs convolutions and poolings that feed one another a few lines at a time.
//!
//! The images between them then never leave the cache: in an inverted residual block those are six times as large as
//! its input. Each such image has a buffer of some lines. It keeps those that the next strip reads again, so nothing
//! is computed twice, but for the lines where the shares of two threads meet.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use crate::conv::PackedConv;
use crate::epilogue::{Epilogue, Residual};
use crate::images::{Images, Layout};
use crate::parallel::{SharedSlice, parallel_for, share, threads, with_threads};
use crate::pooling::{Pooling, pool};
use crate::product::{MIN_BLOCK_ROWS, ROW_BLOCK};
use crate::scratch::Scratch;
use crate::window::{Axis, Window};

/// One kernel of a chain.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub window: &'a Window,
    /// The number of output channels.
    pub channels: usize,
    pub work: Work<'a>,
}

#[derive(Clone, Copy)]
pub enum Work<'a> {
    Conv(&'a PackedConv, Epilogue<'a>),
    Pool(Pooling),
}

impl Link<'_> {
    /// Whether the link can run a few lines at a time, and is no slower that way.
    fn is_divisible(&self) -> bool {
        self.window.axes[0] == Axis::UNIT
            && !matches!(self.work, Work::Conv(conv, _) if !conv.is_divisible())
            && self.window.output_pixels() > 0
    }

    fn weights(&self) -> usize {
        if let Work::Conv(conv, _) = self.work { conv.packed_length() } else { 0 }
    }

    fn line_length(&self) -> usize {
        self.window.axes[2].output * self.channels
    }

    /// The input lines that these output lines read.
    fn reads(&self, lines: Range<usize>) -> Range<usize> {
        let span = self.window.axes[1].span(lines);
        let clip = |line: isize| line.clamp(0, span.input as isize) as usize;
        clip(span.origin)..clip(span.origin + span.reach() as isize)
    }

    /// Computes `lines` of the output of one image, from an input that has only the lines `held`.
    fn run(
        &self,
        image: usize,
        lines: Range<usize>,
        (input, held): (Images<&[f32]>, Range<usize>),
        output: Images<&mut [f32]>,
    ) {
        let [_, height, width] = self.window.axes;
        let pad = height.pad + held.start as isize - (lines.start * height.stride) as isize;
        let window = Window::new(&[Axis { input: held.len(), output: lines.len(), pad, ..height }, width]);
        match self.work {
            Work::Conv(conv, mut epilogue) => {
                if let Residual::Values { data, stride } = &mut epilogue.residual {
                    *data = &data[(image * height.output + lines.start) * width.output * *stride..];
                }
                conv.run(&window, input, output, &epilogue);
            }
            Work::Pool(kind) => pool(kind, &window, input, output),
        }
    }
}

/// Whether each link reads the lines that the one before writes. A global window, for one, sees another shape.
fn fit_together(links: &[Link]) -> bool {
    let meets =
        |pair: &[Link]| pair[0].window.axes.map(|axis| axis.output) == pair[1].window.axes.map(|axis| axis.input);
    links.iter().all(Link::is_divisible) && links.windows(2).all(meets)
}

/// Whether these links, of which each reads the one before, are quicker as a chain.
///
/// A chain is quicker if each image between them would leave the cache, and all their weights can stay there.
pub fn chain_pays(links: &[Link]) -> bool {
    let is_large = |link: &Link| link.window.output_pixels() * link.channels > ROW_BLOCK;
    fit_together(links)
        && links.last().is_some_and(|last| last.window.axes[1].output >= 4 * threads())
        && links.iter().rev().skip(1).all(is_large)
        && links.iter().map(Link::weights).sum::<usize>() <= ROW_BLOCK
}

/// Runs each link on the output of the one before. The output must be interleaved.
pub fn run_chain(links: &[Link], input: Images<&[f32]>, output: Images<&mut [f32]>) {
    assert!(fit_together(links), "the links make no chain");
    let ([first, ..], [inner @ .., last], Layout::Interleaved { pixel_stride }) = (links, links, output.layout) else {
        panic!("a chain needs a link and an interleaved output")
    };
    let [_, height, width] = last.window.axes.map(|axis| axis.output);
    let batch = output.batch;
    input.check(batch, input.channels, first.window.input_pixels());
    output.check(batch, last.channels, height * width);

    // The number of values that the buffers grow by for each line of the output.
    let per_line = inner.iter().map(|link| link.window.output_pixels() * link.channels).sum::<usize>() / height;
    let strip = (ROW_BLOCK / per_line.max(1)).max(MIN_BLOCK_ROWS.div_ceil(width));
    let tasks = threads().min(batch * height);
    let output = SharedSlice::new(output.data);
    let shares = Mutex::new((0..tasks).map(|task| share(batch * height, tasks, task)).collect::<Vec<_>>());
    let next = |task| claim(&mut shares.lock().unwrap_or_else(PoisonError::into_inner), task, strip, height);
    parallel_for(tasks, |task| {
        let mut buffers: Vec<_> = (1..links.len()).map(|next| Buffer::new(&links[next - 1..], strip)).collect();
        while let Some(own) = next(task) {
            let image = own.start / height;
            let start = own.start % height;
            let count = own.len();
            let length = (count * width - 1) * pixel_stride + last.channels;
            // SAFETY: the output was checked, and these lines belong to this task alone.
            let data = unsafe { std::slice::from_raw_parts_mut(output.at(own.start * width * pixel_stride), length) };
            let target = Images::interleaved(data, 1, last.channels, pixel_stride);
            with_threads(1, || compute(links, &mut buffers, (&input, image), start..start + count, target));
        }
        // Scratch memory goes back in the order in which the next chain will ask for it.
        while buffers.pop().is_some() {}
    });
}

/// Takes a task's next lines: at most a strip, within one image. A task with none left steals half of the largest
/// share.
fn claim(shares: &mut [Range<usize>], task: usize, strip: usize, height: usize) -> Option<Range<usize>> {
    if shares[task].is_empty() {
        let largest = shares.iter_mut().max_by_key(|share| share.len()).filter(|share| share.len() > 2)?;
        let taken = largest.end - largest.len() / 2..largest.end;
        largest.end = taken.start;
        shares[task] = taken;
    }
    let start = shares[task].start;
    let rest = shares[task].len().min(height - start % height);
    shares[task].start += rest.div_ceil(rest.div_ceil(strip));
    Some(start..shares[task].start)
}

/// A buffer for some lines of the image between two links.
struct Buffer {
    values: Scratch,
    image: usize,
    held: Range<usize>,
}

impl Buffer {
    /// Makes the buffer for the output of the first of `links`, if the last computes `strip` lines at a time.
    fn new(links: &[Link], strip: usize) -> Self {
        let reach =
            |lines: usize, link: &Link| link.window.axes[1].span(0..lines).reach().min(link.window.axes[1].input);
        let lines = links[1..].iter().rev().fold(strip, |lines, link| reach(lines.max(1), link));
        Self { values: Scratch::new(lines * links[0].line_length()), image: 0, held: 0..0 }
    }
}

/// Computes `lines` of the last link's output. There is a buffer for each of the others.
fn compute(
    links: &[Link],
    buffers: &mut [Buffer],
    (input, image): (&Images<&[f32]>, usize),
    lines: Range<usize>,
    output: Images<&mut [f32]>,
) {
    let link = &links[links.len() - 1];
    let earlier = &links[..links.len() - 1];
    let wanted = link.reads(lines.clone());
    let (Some((buffer, buffers)), Some(source)) = (buffers.split_last_mut(), earlier.last()) else {
        let [_, height, width] = link.window.axes.map(|axis| axis.input);
        let (held, step) = match input.layout {
            Layout::Planar => (0..height, input.channels),
            Layout::Interleaved { pixel_stride } => (wanted, pixel_stride),
        };
        let data = input.data.get((image * height + held.start) * width * step..).unwrap_or_default();
        return link.run(image, lines, (Images { data, batch: 1, ..*input }, held), output);
    };
    let length = source.line_length();
    let channels = source.channels;
    let kept = if buffer.image == image && buffer.held.start <= wanted.start {
        buffer.held.end.min(wanted.end).saturating_sub(wanted.start)
    } else {
        0
    };
    if kept > 0 {
        let first = (wanted.start - buffer.held.start) * length;
        buffer.values.copy_within(first..first + kept * length, 0);
    }
    if kept < wanted.len() {
        let fresh = Images::interleaved(&mut buffer.values[kept * length..], 1, channels, channels);
        compute(earlier, buffers, (input, image), wanted.start + kept..wanted.end, fresh);
    }
    buffer.image = image;
    buffer.held = wanted.clone();
    link.run(image, lines, (Images::interleaved(&buffer.values, 1, channels, channels), wanted), output);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::conv::Filter;
    use crate::images::Order;
    use crate::testing::{Batch, Finish, Random, assert_close, check};

    fn axis(random: &mut Random, input: usize) -> Axis {
        let kernel = random.pick(&[1, 1, 2, 3, 5]);
        let stride = random.pick(&[1, 1, 2, 3]);
        let dilation = random.pick(&[1, 1, 2]);
        let pad = random.size(0..=kernel / 2 + 1);
        let reach = (kernel - 1) * dilation + 1;
        let output = (input + pad + random.size(0..=2)).saturating_sub(reach) / stride + 1;
        Axis { input, output, kernel, stride, dilation, pad: pad as isize }
    }

    /// The kernels are tested against plain loops, each by itself.
    #[test]
    fn a_chain_gives_what_its_links_give_one_after_another() {
        check(40, |random| {
            let batch = random.size(1..=2);
            let mut size = [random.size(1..=70), random.size(1..=90)];
            let mut channels = 3;
            let input = Batch::new(random, batch, channels, size[0] * size[1], None);
            let mut layers = Vec::new();
            for later in (0..random.size(1..=4)).rev() {
                let window = Window::new(&size.map(|input| axis(random, input)));
                let (groups, outputs) = random.pick(&[(0, channels), (channels, channels), (1, 5), (1, 40)]);
                let conv = (groups > 0).then(|| {
                    let filter = Filter { inputs: channels, outputs, groups, order: Order::ChannelsFirst };
                    PackedConv::new(
                        filter,
                        &window,
                        batch,
                        &random.values(outputs * channels / groups * window.taps()),
                        None,
                    )
                });
                let finish = Finish::new(random, batch * window.output_pixels(), outputs, later == 0);
                size = [1, 2].map(|axis| window.axes[axis].output);
                channels = outputs;
                layers.push((window, outputs, conv, finish));
            }
            let links: Vec<_> = layers
                .iter()
                .map(|(window, channels, conv, finish)| {
                    let work = conv.as_ref().map(|conv| Work::Conv(conv, finish.epilogue()));
                    Link {
                        window,
                        channels: *channels,
                        work: work.unwrap_or(Work::Pool(Pooling::Average { count_padding: true })),
                    }
                })
                .collect();
            if !fit_together(&links) {
                return;
            }
            let mut found = Batch::new(random, batch, channels, size[0] * size[1], Some(Order::ChannelsLast));
            let mut expected = input.clone();
            for (index, link) in links.iter().enumerate() {
                let between =
                    Batch::new(random, batch, link.channels, link.window.output_pixels(), Some(Order::ChannelsLast));
                let mut output = if index + 1 == links.len() { found.clone() } else { between };
                match link.work {
                    Work::Conv(conv, epilogue) => {
                        conv.run(link.window, expected.images(), output.images_mut(), &epilogue)
                    }
                    Work::Pool(kind) => pool(kind, link.window, expected.images(), output.images_mut()),
                }
                expected = output;
            }
            run_chain(&links, input.images(), found.images_mut());
            assert_close(&found.data, &expected.data);
        });
    }
}
