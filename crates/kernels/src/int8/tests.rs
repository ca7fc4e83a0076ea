use super::*;
use crate::testing::{Random, check, connections};
use crate::{Axis, Filter, Order, Window};

/// Bytes that end at an unreadable page, as buffers of words do. A third of the buffers hold only extremes.
struct Bytes(Vec<u32>, usize);

impl Bytes {
    fn new(random: &mut Random, count: usize) -> Self {
        let extreme = random.size(0..=2) == 0;
        let mut byte = |_| if extreme { random.pick(&[0, 255, 255]) } else { random.size(0..=255) as u8 };
        Self((0..count.div_ceil(4)).map(|_| u32::from_ne_bytes(std::array::from_fn(&mut byte))).collect(), count)
    }

    fn get(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[4 * self.0.len() - self.1..]
    }
}

fn rounding(random: &mut Random, multiplier: f32) -> Rounding {
    let zero_point = random.size(0..=255) as u8;
    Rounding { multiplier, zero_point, least: random.pick(&[0, zero_point]) }
}

fn round(value: f32, rounding: Rounding) -> u8 {
    (((value * rounding.multiplier).round_ties_even() + f32::from(rounding.zero_point)) as u8).max(rounding.least)
}

#[test]
fn convolution_equals_a_plain_loop() {
    check(150, |random| {
        let transposed = random.size(0..=2) == 0;
        let [_, rows, columns] = *random.window().axes();
        let square = random.size(0..=3) == 0;
        let window = Window::new(&[rows, columns].map(|axis| Axis {
            dilation: if transposed { 1 } else { axis.dilation },
            kernel: if square { 3 } else { axis.kernel },
            ..axis
        }));
        let (groups, inputs, outputs) = match random.size(0..=2) {
            0 => (random.size(1..=40), 1, 1),
            _ => (random.pick(&[1, 1, 3]), random.size(1..=9), random.pick(&[1, 7, 16, 40, 64, 85])),
        };
        let filter = Filter { inputs: groups * inputs, outputs: groups * outputs, groups, order: Order::ChannelsLast };
        let batch = random.size(1..=2);
        let taps = window.taps();
        let mut sides = [(window.input_pixels(), filter.inputs), (window.output_pixels(), filter.outputs)];
        sides.rotate_left(transposed.into());
        let [read, written] = sides.map(|(pixels, channels)| pixels * channels);
        let x = Bytes::new(random, batch * read);
        let w = Bytes::new(random, filter.outputs * taps * inputs);
        let x = x.get();
        let w = w.get();
        let [x_zero, w_zero] = [0; 2].map(|_| random.pick(&[0, 255, 128, 77]));
        let biases: Vec<_> = (0..sides[1].1).map(|_| random.size(0..=4000) as i32 - 2000).collect();
        let multiplier = random.pick(&[1e-4, 2e-3, 0.5]);
        let rounding = rounding(random, multiplier);

        let mut sums: Vec<_> = biases.iter().copied().cycle().take(batch * written).collect();
        for (pixel, reads) in connections(&window).into_iter().enumerate() {
            for (tap, source) in reads {
                for (output, input) in
                    (0..filter.outputs).flat_map(|output| (0..inputs).map(move |input| (output, input)))
                {
                    let mut ends =
                        [source * filter.inputs + output / outputs * inputs + input, pixel * filter.outputs + output];
                    ends.rotate_left(transposed.into());
                    let weight = i32::from(w[(output * taps + tap) * inputs + input]) - i32::from(w_zero);
                    for image in 0..batch {
                        sums[image * written + ends[1]] +=
                            weight * (i32::from(x[image * read + ends[0]]) - i32::from(x_zero));
                    }
                }
            }
        }
        let mut found = vec![9; sums.len()];
        let packed = PackedConv::new(filter, &window, Weights { values: w, zero_point: w_zero }, transposed);
        packed.run(&window, (x, x_zero), &biases, rounding, &mut found).unwrap();
        assert!(found.iter().zip(sums).all(|(&found, sum)| found == round(sum as f32, rounding)));
    });
}

#[test]
fn a_sum_that_could_overflow_is_refused() {
    let window = Window::new(&[]);
    let rounding = Rounding { multiplier: 1e-7, zero_point: 0, least: 0 };
    for (inputs, wanted) in [(33_025, Ok(215)), (33_026, Err(Overflow(0)))] {
        let filter = Filter { inputs, outputs: 1, groups: 1, order: Order::ChannelsLast };
        let bytes = vec![255; inputs];
        let packed = PackedConv::new(filter, &window, Weights { values: &bytes, zero_point: 0 }, false);
        let mut y = [0];
        assert_eq!(packed.run(&window, (&bytes, 0), &[0], rounding, &mut y).map(|()| y[0]), wanted);
    }
}

#[test]
fn elementwise_kernels_equal_plain_loops() {
    check(20, |random| {
        let count = random.size(0..=300);
        let rounding = rounding(random, 10.0);
        let a = Bytes::new(random, count);
        let b = Bytes::new(random, count);
        let mut numbers = vec![0.0; count];
        let mut y = vec![0; count];
        let (a, b) = (a.get(), b.get());
        dequantize(a, &mut numbers, 0.25, 100);
        assert!(numbers.iter().zip(a).all(|(&number, &a)| number == (f32::from(a) - 100.0) / 4.0));
        quantize(&numbers, &mut y, rounding);
        assert!(y.iter().zip(&numbers).all(|(&y, &number)| y == round(number, rounding)));
        add((a, 0.25, 100), (b, 0.125, 0), &mut y, rounding);
        assert!((0..count).all(|index| y[index] == round(numbers[index] + f32::from(b[index]) / 8.0, rounding)));
    });
}
