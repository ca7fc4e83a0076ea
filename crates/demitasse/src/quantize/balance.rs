//! Evens out the channels of a layer's input, by factors that its weights undo.
//!
//! A few channels are often far larger than the rest, which one scale would round to nothing.

use demitasse_runtime::Result;

use super::calibration::Statistics;
use super::weights::Weights;

/// The shares of the difference between the channels that are tried, to be moved into the weights.
const STRENGTHS: [f32; 4] = [0.25, 0.5, 0.75, 1.0];
/// The factors may cost a pass over the input, so they must cut the noise to this share.
const MAX_NOISE_SHARE: f64 = 0.7;

/// A number in proportion to the squared error that rounding both operands adds to the products.
fn noise(readers: &[Weights<'_>], channels: &[Statistics], factors: &[f32]) -> Result<f64> {
    let scaled = || channels.iter().zip(factors);
    let low = scaled().map(|(channel, factor)| channel.low * factor).fold(0.0, f32::min);
    let high = scaled().map(|(channel, factor)| channel.high * factor).fold(0.0, f32::max);
    let input_step = f64::from(high - low) / 255.0;
    let input_power: f64 = scaled().map(|(channel, &factor)| channel.power() * f64::from(factor).powi(2)).sum();
    let mut noise = 0.0;
    for weights in readers {
        let mut largest = vec![0f64; weights.outputs()];
        let mut power = 0.0;
        weights.for_each(|output, channel, value| {
            let value = f64::from(value / factors[channel]);
            largest[output] = largest[output].max(value.abs());
            power += value * value;
        })?;
        let squared_steps: f64 = largest.iter().map(|largest| (largest / 127.0).powi(2)).sum();
        let reads_per_channel = (weights.tensor.len() / weights.outputs()) as f64 / channels.len() as f64;
        noise += input_step * input_step * power + squared_steps * input_power * reads_per_channel;
    }
    Ok(noise)
}

/// The best factors for an input with these channels, which these weights read, if any are worth their time.
pub(super) fn factors(readers: &[Weights<'_>], channels: &[Statistics]) -> Result<Option<Vec<f32>>> {
    let mut sorted: Vec<_> = channels.iter().map(|channel| channel.magnitude).collect();
    sorted.sort_by(f32::total_cmp);
    // A channel that happened to be small in the examples is not blown up.
    let median = sorted[sorted.len() / 2];
    if !median.is_normal() {
        return Ok(None);
    }
    let mut least = MAX_NOISE_SHARE * noise(readers, channels, &vec![1.0; channels.len()])?;
    let mut best = None;
    for strength in STRENGTHS {
        let factor = |channel: &Statistics| (median / channel.magnitude.max(median)).powf(strength);
        let factors: Vec<_> = channels.iter().map(factor).collect();
        let noise = noise(readers, channels, &factors)?;
        if noise < least {
            least = noise;
            best = Some(factors);
        }
    }
    Ok(best)
}
