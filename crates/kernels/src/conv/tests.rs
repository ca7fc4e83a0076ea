use super::*;
use crate::epilogue::Activation;
use crate::testing::{Batch, Finish, Random, assert_close, check, connections};
use crate::window::Axis;

struct Case {
    filter: Filter,
    window: Window,
    weights: Vec<f32>,
    input: Batch,
    output: Batch,
}

impl Case {
    fn new(random: &mut Random) -> Self {
        let square = |size, kernel| {
            Window::new(&[Axis { input: size, output: size, kernel, pad: kernel as isize / 2, ..Axis::UNIT }; 2])
        };
        let (window, groups, inputs, outputs) = match random.size(0..=27) {
            0 => (square(4, 3), 1, random.pick(&[130, 400]), random.size(60..=70)),
            1 => (square(3, 1), 1, 2100, random.size(60..=70)),
            2 => (square(37, 3), 1, 3, 35),
            3..=4 => (square(random.size(1..=23), 1), random.size(1..=2), random.size(0..=30), random.size(0..=70)),
            5..=9 => (random.window(), random.pick(&[2, 8, 19, 70]), 1, 1),
            25.. => {
                let (kernel, groups, inputs, outputs) =
                    random.pick(&[(3, 1, 64, 5), (3, 1, 66, 70), (3, 19, 1, 1), (7, 19, 1, 1)]);
                let mut axis = |most| {
                    let size = random.size(1..=most);
                    let dilation = random.pick(&[1, 2, 5]);
                    Axis {
                        input: size,
                        output: size,
                        kernel,
                        stride: 1,
                        dilation,
                        pad: (kernel / 2 * dilation) as isize,
                    }
                };
                (Window::new(&[axis(6), axis(if groups == 1 { 8 } else { 45 })]), groups, inputs, outputs)
            }
            20.. => {
                let mut axis = || {
                    let input = random.size(3..=17);
                    let pad = random.size(0..=4) as isize - 1;
                    let output = (input + random.size(0..=3)).saturating_add_signed(pad - 2);
                    Axis { input, output, kernel: 3, pad, ..Axis::UNIT }
                };
                (Window::new(&[axis(), axis()]), 1, random.pick(&[1, 8, 19]), random.pick(&[3, 16, 27, 130]))
            }
            18..=19 => {
                let (width, kernel) = random.pick(&[(1, 3), (1, 5), (2, 3), (4, 3), (8, 3)]);
                let mut axis = |most| {
                    let input = random.size(1..=most);
                    let pad = random.size(0..=2);
                    let stride = random.size(1..=2);
                    let output = (input + pad + random.size(0..=2)).saturating_sub(kernel) / stride + 1;
                    Axis { input, output, kernel, stride, dilation: 1, pad: pad as isize }
                };
                let axes = [axis(3), axis(6), axis(40)];
                (Window::new(&axes[random.pick(&[0, 1, 1, 2])..]), random.pick(&[2, 5, 19]), width, width)
            }
            10..=13 => (random.window(), random.size(2..=3), random.size(1..=5), random.pick(&[1, 2, 8, 19])),
            _ => (random.window(), 1, random.pick(&[1, 3, 8, 11]), random.pick(&[1, 5, 16, 27])),
        };
        let order = random.pick(&[Order::ChannelsFirst, Order::ChannelsLast]);
        let filter = Filter { inputs: groups * inputs, outputs: groups * outputs, groups, order };
        let batch = random.pick(&[0, 1, 1, 1, 2, 3, if inputs * outputs < 200 { 9 } else { 1 }]);
        Self {
            filter,
            window,
            weights: random.values(filter.outputs * inputs * window.taps()),
            input: Batch::new(random, batch, filter.inputs, window.input_pixels(), None),
            output: Batch::new(random, batch, filter.outputs, window.output_pixels(), None),
        }
    }

    /// The cost model would choose Winograd's method for few of these sizes.
    fn algorithm(&self, random: &mut Random, transposed: bool) -> Algorithm {
        if self.filter.groups == 1 && !self.weights.is_empty() && winograd::applies(&self.window) {
            random.pick(&[Algorithm::Direct, Algorithm::Winograd(2), Algorithm::Winograd(4)])
        } else {
            self.filter.algorithm(&self.window, self.input.batch, transposed, Precision::Float32)
        }
    }

    /// Visits each multiplication, with the positions of its input, its weight and its output.
    fn for_each_product(&self, mut visit: impl FnMut((usize, usize, usize), usize, (usize, usize, usize))) {
        let Filter { inputs, outputs, groups, order } = self.filter;
        let inputs = inputs / groups;
        let kernel = self.window.taps();
        for (pixel, taps) in connections(&self.window).iter().enumerate() {
            for [image, output, input] in positions([self.input.batch, outputs, inputs]) {
                for &(tap, source) in taps {
                    let within =
                        if order == Order::ChannelsFirst { input * kernel + tap } else { tap * inputs + input };
                    let channel = output / (outputs / groups) * inputs + input;
                    visit((image, source, channel), output * inputs * kernel + within, (image, pixel, output));
                }
            }
        }
    }
}

#[test]
fn convolution_and_its_transpose_match_plain_loops() {
    check(400, |random| {
        let mut case = Case::new(random);
        let transposed = random.pick(&[false, true]);
        // Weights of few digits are stored narrow.
        let steps = random.pick(&[64.0, 1024.0, 1e7]);
        case.weights.iter_mut().for_each(|weight| *weight = (*weight * steps).round() / steps);
        if random.size(0..=2) == 0 {
            random.spoil(if transposed { &mut case.output.data } else { &mut case.input.data });
        }
        let (source, before) = if transposed { (&case.output, &case.input) } else { (&case.input, &case.output) };
        let (pixels, channels) = (before.pixels, before.channels);
        let scale = random.pick(&[false, true]).then(|| random.values(channels));
        let finish = Finish::new(random, before.batch * pixels, channels, before.layout != Layout::Planar);

        let shift = random.values(source.channels);
        let images = random.pick(&[1, source.batch.max(1)]);
        let factors = random.values(images * source.channels);
        let prologue = Prologue { scale: &factors, shift: &shift, activation: Activation::Leaky(0.3) };
        let prologue = (random.size(0..=3) == 0).then_some(&prologue);
        let read =
            |at @ (image, _, channel): (usize, usize, usize)| match prologue.map(|prologue| prologue.of_image(image)) {
                Some(Prologue { scale, shift, activation }) => {
                    activation.apply(source[at] * scale[channel] + shift[channel], 0)
                }
                None => source[at],
            };

        let mut sums = vec![0.0; before.batch * pixels * channels];
        case.for_each_product(|input, weight, output| {
            let (from, (image, pixel, channel)) = if transposed { (output, input) } else { (input, output) };
            let weight = case.weights[weight] * scale.as_ref().map_or(1.0, |scale| scale[channel]);
            sums[(image * pixels + pixel) * channels + channel] += f64::from(read(from) * weight);
        });
        let (mut expected, mut found) = (before.clone(), before.clone());
        for (sum, [image, pixel, channel]) in sums.into_iter().zip(positions([before.batch, pixels, channels])) {
            finish.apply(sum, image * pixels + pixel, channel, &mut expected[(image, pixel, channel)]);
        }

        let algorithm = case.algorithm(random, transposed);
        let mut conv = PackedConv::build(
            case.filter,
            &case.window,
            (transposed, algorithm),
            &random.values(case.weights.len()),
            None,
        );
        conv.repack(&case.weights, scale.as_deref());
        if random.pick(&[false, true]) {
            conv.move_into(&WeightStore::default());
        }
        conv.run_after(prologue, &case.window, source.images(), found.images_mut(), &finish.epilogue());
        assert_close(&found.data, &expected.data);
    });
}

#[test]
fn weight_gradient_matches_a_plain_loop() {
    check(200, |random| {
        let mut case = Case::new(random);
        if random.size(0..=2) == 0 {
            random.spoil(&mut case.input.data);
        }
        let mut expected = vec![0.0; case.weights.len()];
        case.for_each_product(|input, weight, output| expected[weight] += case.input[input] * case.output[output]);
        let mut found = case.weights.clone();
        weight_gradient::by_algorithm(
            (case.filter, case.algorithm(random, false)),
            &case.window,
            case.input.images(),
            case.output.images(),
            &mut found,
        );
        assert_close(&found, &expected);
    });
}
