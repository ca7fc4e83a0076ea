//! What the kernels' property tests share.

use std::ops::{Index, IndexMut, RangeInclusive};

use crate::math::Curve;
use crate::matrix::extent;
use crate::{
    Activation, Axis, Epilogue, Images, InstructionSet, Layout, Order, Residual, Window, with_instruction_set,
    with_smallest_tasks, with_threads,
};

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

    /// Puts a NaN or an infinity in a few places.
    pub(crate) fn spoil(&mut self, values: &mut [f32]) {
        for _ in 0..values.len().min(3) {
            values[self.size(0..=values.len() - 1)] = self.pick(&[f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        }
    }

    /// One to three axes, with uneven padding that may even hold whole windows.
    pub(crate) fn window(&mut self) -> Window {
        let (rank, largest) = self.pick(&[(1, 300), (2, 20), (2, 20), (3, 6)]);
        let axis = |_| {
            let kernel = self.size(1..=4);
            let stride = self.pick(&[1, 1, 2, 3]);
            let dilation = self.pick(&[1, 1, 1, 2, 6]);
            let input = self.size(1..=largest);
            let pad = self.size(0..=2);
            let reach = (kernel - 1) * dilation + 1;
            let output = (input + pad + self.size(0..=2)).saturating_sub(reach) / stride + 1;
            Axis { input, output, kernel, stride, dilation, pad: pad as isize - self.pick(&[0, 0, 0, 1]) }
        };
        Window::new(&(0..rank).map(axis).collect::<Vec<_>>())
    }
}

/// Runs `cases` random cases on each instruction set that the CPU has, with one thread and with three.
///
/// Every second case is cut into the smallest tasks.
pub(crate) fn check(cases: u64, property: impl Fn(&mut Random)) {
    for set in InstructionSet::available() {
        for threads in [1, 3] {
            for seed in 0..cases {
                println!("{}, {threads} threads, seed {seed}", set.name());
                let mut random = Random(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
                let mut run = || with_instruction_set(set, || with_threads(threads, || property(&mut random)));
                if seed % 2 == 0 { run() } else { with_smallest_tasks(run) }
            }
        }
    }
}

/// Compares within 5e-5 of the largest expected value.
#[track_caller]
pub(crate) fn assert_close(found: &[f32], expected: &[f32]) {
    assert_eq!(found.len(), expected.len());
    let largest =
        expected.iter().filter(|value| value.abs() < f32::MAX).fold(1.0_f32, |most, value| most.max(value.abs()));
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let same = found == expected || (found.is_nan() && expected.is_nan());
        assert!(same || (found - expected).abs() <= 5e-5 * largest, "{found} != {expected} at {index}");
    }
}

/// For each output pixel, the taps that lie inside the image, each with the pixel that it reads.
pub(crate) fn connections(window: &Window) -> Vec<Vec<(usize, usize)>> {
    window.axes.iter().fold(vec![vec![(0, 0)]], |outer, axis| {
        let extend = |taps: &[(usize, usize)], output: usize| {
            let pairs = taps.iter().flat_map(|&outer| (0..axis.kernel).map(move |tap| (outer, tap)));
            pairs
                .filter_map(|((outer_tap, outer_pixel), tap)| {
                    let input = (output * axis.stride + tap * axis.dilation).checked_add_signed(-axis.pad)?;
                    (input < axis.input).then_some((outer_tap * axis.kernel + tap, outer_pixel * axis.input + input))
                })
                .collect()
        };
        outer.iter().flat_map(|taps| (0..axis.output).map(|output| extend(taps, output))).collect()
    })
}

/// Random images, indexed by image, pixel and channel. The gaps between pixels hold values too, so that a stray write
/// shows.
#[derive(Clone)]
pub(crate) struct Batch {
    pub data: Vec<f32>,
    pub batch: usize,
    pub channels: usize,
    pub pixels: usize,
    pub layout: Layout,
}

impl Batch {
    /// Dense if there is an `order`, and else in any layout.
    pub(crate) fn new(random: &mut Random, batch: usize, channels: usize, pixels: usize, order: Option<Order>) -> Self {
        let planar = order.map_or(random.size(0..=2) == 0, |order| order == Order::ChannelsFirst);
        let pixel_stride = channels + if planar || order.is_some() { 0 } else { random.pick(&[0, 3]) };
        let layout = if planar { Layout::Planar } else { Layout::Interleaved { pixel_stride } };
        Self { data: random.values(extent(batch * pixels, channels, pixel_stride)), batch, channels, pixels, layout }
    }

    pub(crate) fn images(&self) -> Images<&[f32]> {
        Images { data: &self.data, batch: self.batch, channels: self.channels, layout: self.layout }
    }

    pub(crate) fn images_mut(&mut self) -> Images<&mut [f32]> {
        Images { data: &mut self.data, batch: self.batch, channels: self.channels, layout: self.layout }
    }

    fn offset(&self, (image, pixel, channel): (usize, usize, usize)) -> usize {
        match self.layout {
            Layout::Planar => (image * self.channels + channel) * self.pixels + pixel,
            Layout::Interleaved { pixel_stride } => (image * self.pixels + pixel) * pixel_stride + channel,
        }
    }
}

impl Index<(usize, usize, usize)> for Batch {
    type Output = f32;

    fn index(&self, position: (usize, usize, usize)) -> &f32 {
        &self.data[self.offset(position)]
    }
}

impl IndexMut<(usize, usize, usize)> for Batch {
    fn index_mut(&mut self, position: (usize, usize, usize)) -> &mut f32 {
        let offset = self.offset(position);
        &mut self.data[offset]
    }
}

/// A random epilogue, and a plain form of it.
pub(crate) struct Finish {
    alpha: f32,
    bias: Option<Vec<f32>>,
    residual: Option<Vec<f32>>,
    stride: usize,
    beta: Option<f32>,
    activation: usize,
    slopes: Vec<f32>,
}

impl Finish {
    pub(crate) fn new(random: &mut Random, rows: usize, columns: usize, allow_residual: bool) -> Self {
        let residual = if allow_residual { random.size(0..=2) } else { 0 };
        let stride = columns + 2;
        Self {
            alpha: random.pick(&[1.0, -0.5]),
            bias: random.pick(&[false, true]).then(|| random.values(columns)),
            residual: (residual == 1).then(|| random.values(extent(rows, columns, stride))),
            stride,
            beta: (residual == 2).then_some(0.75),
            activation: random.size(0..=5),
            slopes: random.values(columns),
        }
    }

    pub(crate) fn epilogue(&self) -> Epilogue<'_> {
        let residual = match (&self.residual, self.beta) {
            (Some(data), _) => Residual::Values { data, stride: self.stride },
            (_, Some(beta)) => Residual::Output { beta },
            _ => Residual::None,
        };
        let clamp = Activation::Clamp { min: -0.5, max: 40.0 };
        let [swish, hard] = [Curve::Swish, Curve::HardSwish { slope: 0.25, offset: 0.5 }].map(Activation::Curve);
        let activations =
            [Activation::None, clamp, Activation::Leaky(0.1), Activation::Slopes(&self.slopes), swish, hard];
        Epilogue {
            alpha: self.alpha,
            scale: None,
            bias: self.bias.as_deref(),
            residual,
            activation: activations[self.activation],
        }
    }

    pub(crate) fn apply(&self, sum: f64, row: usize, column: usize, output: &mut f32) {
        let value = self.alpha * sum as f32
            + self.bias.as_ref().map_or(0.0, |bias| bias[column])
            + self.residual.as_ref().map_or(0.0, |residual| residual[row * self.stride + column])
            + self.beta.unwrap_or(0.0) * *output;
        let leak = |slope: f32| if value < 0.0 { slope * value } else { value };
        let swish = value / (1.0 + (-value).exp());
        let hard = value * (value / 4.0 + 0.5).clamp(0.0, 1.0);
        *output = [value, value.clamp(-0.5, 40.0), leak(0.1), leak(self.slopes[column]), swish, hard][self.activation];
    }
}

/// Ends each buffer of `f32` at an unreadable page, so that a kernel which reads past the end crashes its test.
#[cfg(target_os = "linux")]
mod fence {
    use std::alloc::{GlobalAlloc, Layout, System};

    /// A multiple of every page size in use.
    const PAGE: usize = 64 * 1024;

    struct Fenced;

    #[global_allocator]
    static ALLOCATOR: Fenced = Fenced;

    // SAFETY: each fenced block has a mapping of its own, and ends on a page, which aligns a whole number of values.
    unsafe impl GlobalAlloc for Fenced {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            let usable = layout.size().next_multiple_of(PAGE);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the layout is passed on, or a new mapping is made and the block placed inside it.
            unsafe {
                if layout.align() != align_of::<f32>() {
                    return System.alloc(layout);
                }
                let start = libc::mmap(std::ptr::null_mut(), usable + PAGE, libc::PROT_NONE, flags, -1, 0);
                if start == libc::MAP_FAILED || libc::mprotect(start, usable, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                    return std::ptr::null_mut();
                }
                start.cast::<u8>().add(usable - layout.pad_to_align().size())
            }
        }

        unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
            let usable = layout.size().next_multiple_of(PAGE);
            // SAFETY: this undoes what `alloc` did for the same layout.
            unsafe {
                if layout.align() != align_of::<f32>() {
                    return System.dealloc(block, layout);
                }
                libc::munmap(block.sub(usable - layout.pad_to_align().size()).cast(), usable + PAGE);
            }
        }
    }
}
