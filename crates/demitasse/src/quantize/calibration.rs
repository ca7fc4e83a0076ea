//! Watches a float net's activations on examples, and chooses their scales.

use std::collections::BTreeMap;

use demitasse_runtime::onnx::WireId;
use demitasse_runtime::{Result, ensure};
use demitasse_tensor::Tensor;

use super::net::Net;
use super::{Example, Progress};

const BINS: usize = 2048;
/// The number of bounds that are tried for each end of a range.
const TRIALS: usize = 64;

/// Which axis of a tensor holds its channels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Channels {
    /// The whole tensor counts as one.
    None,
    Second,
    Last,
}

/// What one channel has held. Its range always includes zero.
#[derive(Clone, Copy, Default)]
pub(super) struct Statistics {
    pub low: f32,
    pub high: f32,
    /// The largest magnitude in every second example. The others can then show whether that holds for new inputs.
    pub magnitude: f32,
    sum: f64,
    sum_of_squares: f64,
    count: usize,
}

impl Statistics {
    pub fn merge(&mut self, other: &Self) {
        self.low = self.low.min(other.low);
        self.high = self.high.max(other.high);
        self.magnitude = self.magnitude.max(other.magnitude);
        self.sum += other.sum;
        self.sum_of_squares += other.sum_of_squares;
        self.count += other.count;
    }

    pub fn mean(&self) -> f32 {
        (self.sum / self.count.max(1) as f64) as f32
    }

    /// The mean of the squares.
    pub fn power(&self) -> f64 {
        self.sum_of_squares / self.count.max(1) as f64
    }
}

/// The scale and the zero point of unsigned bytes.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub scale: f32,
    pub zero_point: u8,
}

/// Runs the net on each example, and gives `see` its number and each of the wires with its value.
fn watch(
    net: &Net,
    mut wires: Vec<WireId>,
    examples: &[Example<'_>],
    progress: impl Fn(usize),
    mut see: impl FnMut(usize, WireId, &Tensor) -> Result<()>,
) -> Result<()> {
    wires.dedup();
    if wires.is_empty() {
        return Ok(());
    }
    let model = net.compile_for(&wires)?;
    for (number, example) in examples.iter().enumerate() {
        progress(number);
        let mut visit = || {
            let values = model.0.run(example, None)?;
            wires.iter().zip(values).try_for_each(|(&wire, value)| see(number, wire, &value.contiguous()?))
        };
        visit().map_err(|error| error.note(format!("it is in example {} of {}", number + 1, examples.len())))?;
    }
    Ok(())
}

/// The statistics of each channel of some wires.
pub(super) fn measure(
    net: &Net,
    probes: impl Iterator<Item = (WireId, Channels)>,
    examples: &[Example<'_>],
    progress: impl Fn(usize),
) -> Result<BTreeMap<(WireId, Channels), Vec<Statistics>>> {
    let mut found: BTreeMap<_, _> = probes.map(|probe| (probe, Vec::new())).collect();
    let wires = found.keys().map(|probe| probe.0).collect();
    watch(net, wires, examples, progress, |number, wire, tensor| {
        let values = tensor.as_slice::<f32>()?;
        let name = net.blobs[wire].as_deref().unwrap_or("a layer's input");
        ensure!(values.iter().all(|value| value.is_finite()), "{name:?} is not finite, so it has no range");
        for ((_, channels), statistics) in found.range_mut((wire, Channels::None)..=(wire, Channels::Last)) {
            let (count, run) = match channels {
                Channels::None => (1, values.len()),
                Channels::Second => (tensor.shape()[1], tensor.shape()[2..].iter().product()),
                Channels::Last => (tensor.shape()[tensor.rank() - 1], 1),
            };
            statistics.resize(count, Statistics::default());
            for (index, run) in values.chunks(run.max(1)).enumerate() {
                let channel = &mut statistics[index % count];
                channel.count += run.len();
                for &value in run {
                    channel.low = channel.low.min(value);
                    channel.high = channel.high.max(value);
                    if number % 2 == 1 {
                        channel.magnitude = channel.magnitude.max(value.abs());
                    }
                    channel.sum += f64::from(value);
                    channel.sum_of_squares += f64::from(value) * f64::from(value);
                }
            }
        }
        Ok(())
    })?;
    Ok(found)
}

/// Counts a wire's values, each after it is multiplied by the factor for its place along the last axis.
pub(super) struct Histogram {
    range: [f32; 2],
    factors: Vec<f32>,
    counts: Vec<u64>,
}

impl Histogram {
    /// There is a factor for each of the channels.
    pub fn new(channels: &[Statistics], factors: Vec<f32>) -> Self {
        let scaled = || channels.iter().zip(&factors);
        let low = scaled().map(|(channel, factor)| channel.low * factor).fold(0.0, f32::min);
        let high = scaled().map(|(channel, factor)| channel.high * factor).fold(0.0, f32::max);
        Self { range: [low, high], factors, counts: vec![0; BINS] }
    }

    fn add(&mut self, values: &[f32]) {
        let [low, high] = self.range;
        let bins_per_unit = BINS as f32 / (high - low);
        // Zero is exact on any grid.
        for (value, factor) in values.iter().zip(self.factors.iter().cycle()).filter(|(value, _)| **value != 0.0) {
            self.counts[(((value * factor - low) * bins_per_unit) as usize).min(BINS - 1)] += 1;
        }
    }

    /// The sum of the squared errors if 255 steps span these bounds.
    fn error(&self, [low, high]: [f32; 2]) -> f64 {
        let width = (self.range[1] - self.range[0]) / BINS as f32;
        let rounding = f64::from((high - low) / 255.0).powi(2) / 12.0;
        let of_bin = |(bin, &count): (usize, &u64)| {
            let value = self.range[0] + (bin as f32 + 0.5) * width;
            count as f64 * (rounding + f64::from(value - value.clamp(low, high)).powi(2))
        };
        self.counts.iter().enumerate().filter(|(_, count)| **count > 0).map(of_bin).sum()
    }

    /// The grid with the least error. It cuts off rare large values if that makes the steps much finer.
    fn grid(&self) -> Grid {
        let mut best = (self.error(self.range), self.range);
        for end in [1, 0] {
            for trial in 1..TRIALS {
                let mut bounds = best.1;
                bounds[end] = self.range[end] * trial as f32 / TRIALS as f32;
                let error = self.error(bounds);
                if error < best.0 {
                    best = (error, bounds);
                }
            }
        }
        let [low, high] = best.1;
        let scale = Some(high / 255.0 - low / 255.0).filter(|scale| scale.is_normal()).unwrap_or(1.0);
        Grid { scale, zero_point: (-low / scale).round() as u8 }
    }
}

/// Fills the histograms in a second pass over the examples, and returns the best grid for each.
pub(super) fn choose_grids(
    net: &Net,
    mut histograms: BTreeMap<WireId, Histogram>,
    examples: &[Example<'_>],
    progress: Progress<'_>,
) -> Result<BTreeMap<WireId, Grid>> {
    let wires = histograms.keys().copied().collect();
    let progress = |done| progress("calibrating", examples.len() + done, 2 * examples.len());
    watch(net, wires, examples, progress, |_, wire, tensor| {
        let values = tensor.as_slice()?;
        histograms.entry(wire).and_modify(|histogram| histogram.add(values));
        Ok(())
    })?;
    Ok(histograms.into_iter().map(|(wire, histogram)| (wire, histogram.grid())).collect())
}
