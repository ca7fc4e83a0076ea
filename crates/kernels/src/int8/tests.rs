use std::cell::Cell;

use super::*;
use crate::math::Curve;
use crate::testing::{Random, assert_close, connections};
use crate::{Axis, Filter, Window};

thread_local! {
    /// Lets a CPU that has AVX-VNNI test plain AVX2 too.
    pub(super) static ALLOWS_AVX_VNNI: Cell<bool> = const { Cell::new(true) };
}

fn check(cases: u64, property: impl Fn(&mut Random)) {
    crate::testing::check(cases, |random| {
        ALLOWS_AVX_VNNI.set(random.pick(&[false, true]));
        property(random);
    });
}

/// Bytes that end at an unreadable page, as buffers of words do. A third of the buffers hold only extremes.
struct Buffer(Vec<u32>, usize);

impl Buffer {
    fn new(random: &mut Random, count: usize) -> Self {
        let extreme = random.size(0..=2) == 0;
        let mut byte = |_| if extreme { random.pick(&[0, 127, 128, 255, 255]) } else { random.size(0..=255) as u8 };
        Self((0..count.div_ceil(4)).map(|_| u32::from_ne_bytes(std::array::from_fn(&mut byte))).collect(), count)
    }

    fn get(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[4 * self.0.len() - self.1..]
    }

    /// Scales in these tests are powers of two, so that every way of rounding gives the same.
    fn bytes(&self, random: &mut Random) -> Bytes<'_> {
        Bytes { values: self.get(), scale: random.pick(&[0.25, 0.5]), zero_point: random.pick(&[0, 255, 128, 77]) }
    }
}

fn centered(x: Bytes<'_>, index: usize) -> i32 {
    i32::from(x.values[index]) - i32::from(x.zero_point)
}

fn real(x: Bytes<'_>, index: usize) -> f32 {
    centered(x, index) as f32 * x.scale
}

fn rounding(random: &mut Random, scale: f32) -> Rounding {
    let zero_point = random.size(0..=200) as u8;
    Rounding { scale, zero_point, min: random.pick(&[0, zero_point]), max: random.pick(&[255, 230]) }
}

fn round(value: f32, rounding: Rounding) -> u8 {
    let byte = ((value / rounding.scale).round_ties_even() + f32::from(rounding.zero_point)) as u8;
    byte.clamp(rounding.min, rounding.max)
}

fn window(random: &mut Random, may_dilate: bool) -> Window {
    let [_, rows, columns] = *random.window().axes();
    let kernel = random.pick(&[None, None, Some(1), Some(3), Some(5)]);
    Window::new(&[rows, columns].map(|axis| match kernel {
        Some(1) => Axis { input: axis.input, output: axis.input, ..Axis::UNIT },
        _ => {
            Axis { dilation: if may_dilate { axis.dilation } else { 1 }, kernel: kernel.unwrap_or(axis.kernel), ..axis }
        }
    }))
}

fn filter(random: &mut Random) -> Filter {
    let (groups, inputs, outputs) = match random.size(0..=2) {
        0 => (random.size(1..=40), 1, 1),
        _ => (random.pick(&[1, 1, 3]), random.pick(&[1, 3, 4, 6, 8, 8, 24]), random.pick(&[1, 7, 16, 24, 40, 64, 85])),
    };
    Filter { inputs: groups * inputs, outputs: groups * outputs, groups, order: crate::Order::ChannelsLast }
}

/// Calls `visit` with the input, the weight and the output of each product of a convolution with the channels last.
fn for_each_product(filter: Filter, window: &Window, batch: usize, mut visit: impl FnMut(usize, usize, usize)) {
    let inputs = filter.inputs / filter.groups;
    let outputs = filter.outputs / filter.groups;
    for (pixel, reads) in connections(window).into_iter().enumerate() {
        for (image, &(tap, source)) in (0..batch).flat_map(|image| reads.iter().map(move |read| (image, read))) {
            for (output, input) in (0..filter.outputs).flat_map(|output| (0..inputs).map(move |input| (output, input)))
            {
                visit(
                    (image * window.input_pixels() + source) * filter.inputs + output / outputs * inputs + input,
                    (output * window.taps() + tap) * inputs + input,
                    (image * window.output_pixels() + pixel) * filter.outputs + output,
                );
            }
        }
    }
}

fn packed(layout: Layout, weights: Weights<'_>) -> Vec<i32> {
    let mut packed = vec![7; layout.words()];
    layout.pack(weights, &mut packed);
    packed
}

#[test]
fn convolution_equals_a_plain_loop() {
    check(250, |random| {
        let window = window(random, true);
        let filter = filter(random);
        let layout = Layout::new(filter, &window).unwrap();
        let batch = random.size(1..=2);
        let mut x = Buffer::new(random, batch * window.input_pixels() * filter.inputs);
        // AVX2 sums small inputs in 16 bits, and treats the tiles with a few large ones apart.
        let limit = random.pick(&[64, 64, 65, 128, 129, 255, 255]);
        let spacing = random.pick(&[1, 900]);
        for (index, byte) in bytemuck::cast_slice_mut::<_, u8>(&mut x.0).iter_mut().enumerate() {
            *byte = if (800..804).contains(&(index % spacing)) { 255 } else { limit.min(*byte) };
        }
        let x = x.bytes(random);
        let mut w = Buffer::new(random, filter.outputs * layout.depth());
        let is_signed = random.pick(&[false, true]);
        // Trained weights are mostly small, and AVX2 treats the few large ones apart.
        let share_of_large = random.pick(&[1, 10, 40]);
        for weight in bytemuck::cast_slice_mut::<_, i8>(&mut w.0) {
            if random.size(1..=share_of_large) > 1 {
                *weight = (*weight / 2) ^ if is_signed { 0 } else { i8::MIN };
            }
        }
        let zeros: &[i32] = random.pick(&[&[128][..], &[0, 255, 128, 77]]);
        let zero_points: Vec<_> =
            (0..filter.outputs).map(|_| random.pick(zeros) - 128 * i32::from(is_signed)).collect();
        let offsets: Vec<_> = (0..filter.outputs).map(|_| random.size(0..=4000) as i32 - 2000).collect();
        let scales: Vec<_> = (0..filter.outputs).map(|_| random.pick(&[0.25, 0.5])).collect();
        let bias: Vec<_> = (0..filter.outputs).map(|_| random.size(0..=99) as f32).collect();

        let mut sums = offsets.repeat(batch * window.output_pixels());
        for_each_product(filter, &window, batch, |input, weight, output| {
            let weight = if is_signed { i32::from(w.get()[weight] as i8) } else { w.get()[weight].into() };
            sums[output] += centered(x, input) * (weight - zero_points[output % filter.outputs]);
        });
        let number = |(index, &sum): (usize, &i32)| {
            sum as f32 * x.scale * scales[index % filter.outputs] + bias[index % filter.outputs]
        };
        let numbers: Vec<_> = sums.iter().enumerate().map(number).collect();

        let order = Order::ChannelsLast;
        let packed = packed(layout, Weights { values: w.get(), is_signed, order, zero_points: &zero_points });
        let mut unpacked = vec![0; w.get().len()];
        layout.unpack(&packed, is_signed, order, &mut unpacked);
        assert_eq!(unpacked, w.get());

        let layer = Layer { layout, packed: &packed, scales: &scales, offsets: &offsets, bias: &bias };
        let mut found = vec![9; sums.len()];
        layer.run(&window, x, Target::Sums(&mut found));
        assert_eq!(found, sums);

        let curve = random.pick(&[None, Some(Curve::Swish)]);
        let others: Vec<_> = (0..sums.len()).map(|index| (index % 97) as f32).collect();
        let addend = random.pick(&[None, Some(&others[..])]);
        let total = |index: usize| numbers[index] + addend.map_or(0.0, |addend| addend[index]);
        let mut wanted: Vec<_> = (0..sums.len()).map(|index| total(index).clamp(-500.0, 9000.0)).collect();
        curve.inspect(|curve| curve.apply(&mut wanted));
        let mut found = vec![9.0; sums.len()];
        layer.run(&window, x, Target::Floats { values: &mut found, addend, bounds: [-500.0, 9000.0], curve });
        assert_close(&found, &wanted);

        let [first, last] = [64.0, 32.0].map(|scale| rounding(random, scale));
        let addend = Buffer::new(random, sums.len());
        let addend = Bytes { scale: 16.0, ..addend.bytes(random) };
        let residual =
            random.pick(&[None, Some(None), Some(Some(first))]).map(|rounding| Residual { addend, rounding });
        let mut found = vec![9; sums.len()];
        layer.run(&window, x, Target::Bytes { values: &mut found, rounding: last, residual });
        for (index, (&found, &number)) in found.iter().zip(&numbers).enumerate() {
            let stored = residual.and_then(|residual| residual.rounding);
            let number = stored.map_or(number, |first| real(first.bytes(&[round(number, first)]), 0));
            assert_eq!(found, round(number + residual.map_or(0.0, |_| real(addend, index)), last));
        }
    });
}

#[test]
fn weights_pack_alike_from_any_order() {
    let mut random_bytes = (0..).map(|index: usize| (index * 37 % 251) as u8);
    let [outputs, taps, inputs] = [21, 6, 5];
    let values: Vec<_> = random_bytes.by_ref().take(outputs * taps * inputs).collect();
    let filter = Filter { inputs, outputs, groups: 1, order: crate::Order::ChannelsLast };
    let layout = Layout::new(filter, &Window::new(&[2, 3].map(|kernel| Axis { kernel, ..Axis::UNIT }))).unwrap();
    let pack = |values: &[u8], order| packed(layout, Weights { values, is_signed: true, order, zero_points: &[3] });
    let mut first = vec![0; values.len()];
    let mut last = first.clone();
    transpose(&values, &mut first, taps, inputs);
    transpose(&values, &mut last, outputs, taps * inputs);
    assert_eq!(pack(&first, Order::ChannelsFirst), pack(&values, Order::ChannelsLast));
    assert_eq!(pack(&last, Order::OutputsLast), pack(&values, Order::ChannelsLast));
}

#[test]
fn transposed_convolution_equals_a_plain_loop() {
    check(60, |random| {
        let window = window(random, false);
        let filter = filter(random);
        let batch = random.size(1..=2);
        let x = Buffer::new(random, batch * window.output_pixels() * filter.outputs);
        let x = x.bytes(random);
        let w = Buffer::new(random, filter.outputs * window.taps() * filter.inputs / filter.groups);
        let w = w.bytes(random);
        let offsets: Vec<_> = (0..filter.inputs).map(|_| random.size(0..=4000) as i32 - 2000).collect();
        let mut sums = offsets.repeat(batch * window.input_pixels());
        for_each_product(filter, &window, batch, |result, weight, source| {
            sums[result] += centered(x, source) * centered(w, weight);
        });

        let transposed = Transposed::new(filter, &window).unwrap();
        let layout = transposed.layout;
        let mut packed = vec![0; layout.words()];
        transposed.pack(w.values, w.zero_point, &mut packed);
        let layer =
            Layer { layout, packed: &packed, scales: &[w.scale], offsets: &transposed.spread(&offsets), bias: &[] };
        let rounding = rounding(random, 128.0);
        let mut found = vec![9; sums.len()];
        transposed.run(&layer, &window, x, rounding, &mut found);
        assert!(found.iter().zip(sums).all(|(&found, sum)| found == round(sum as f32 * x.scale * w.scale, rounding)));
    });
}

#[test]
fn strips_equal_whole_layers() {
    check(30, |random| {
        let inner = window(random, true);
        let [_, rows, columns] = *inner.axes();
        let pointwise =
            |sizes: [usize; 2]| Window::new(&sizes.map(|size| Axis { input: size, output: size, ..Axis::UNIT }));
        let windows = [pointwise([rows.input, columns.input]), inner, pointwise([rows.output, columns.output])];
        let wide = random.pick(&[20, 2000]);
        let layouts =
            [(0, 4, wide, 1), (1, wide, wide, wide), (2, wide, 5, 1)].map(|(link, inputs, outputs, groups)| {
                Layout::new(Filter { inputs, outputs, groups, order: crate::Order::ChannelsLast }, &windows[link])
                    .unwrap()
            });
        let weights = layouts.map(|layout| {
            let values = Buffer::new(random, layout.outputs * layout.depth());
            packed(
                layout,
                Weights { values: values.get(), is_signed: true, order: Order::ChannelsLast, zero_points: &[0] },
            )
        });
        let links = [0, 1, 2].map(|link| Link {
            layer: Layer { layout: layouts[link], packed: &weights[link], scales: &[0.002], offsets: &[], bias: &[] },
            window: windows[link],
            rounding: rounding(random, 0.5),
        });
        let x = Buffer::new(random, 2 * inner.input_pixels() * 4);
        let x = x.bytes(random);
        let addend = Buffer::new(random, 2 * inner.output_pixels() * 5);
        let residual = Some(Residual { addend: addend.bytes(random), rounding: None });

        let mut wanted = x.values.to_vec();
        for (index, link) in links.iter().enumerate() {
            let input = if index == 0 { x } else { links[index - 1].rounding.bytes(&wanted) };
            let mut values = vec![0; 2 * link.window.output_pixels() * link.layer.layout.outputs];
            let residual = if index == 2 { residual } else { None };
            link.layer.run(
                &link.window,
                input,
                Target::Bytes { values: &mut values, rounding: link.rounding, residual },
            );
            wanted = values;
        }
        let mut found = vec![9; wanted.len()];
        run_strips(&links, x, residual, &mut found);
        assert_eq!(found, wanted);
    });
}

#[test]
fn pooling_equals_a_plain_loop() {
    check(40, |random| {
        let window = window(random, true);
        let channels = random.pick(&[1, 5, 32, 70]);
        let x = Buffer::new(random, 2 * window.input_pixels() * channels);
        let x = x.bytes(random);
        let rounding = rounding(random, 0.25);
        let count_padding = random.pick(&[false, true]);
        let mut largest = vec![9; 2 * window.output_pixels() * channels];
        let mut average = largest.clone();
        max_pool(&window, channels, x.values, &mut largest, 40);
        average_pool(&window, channels, count_padding, x, &mut average, rounding);
        let connections = connections(&window);
        for index in 0..largest.len() {
            let image = index / channels / window.output_pixels();
            let reads = &connections[index / channels % window.output_pixels()];
            let places =
                reads.iter().map(|read| (image * window.input_pixels() + read.1) * channels + index % channels);
            assert_eq!(largest[index], places.clone().map(|place| x.values[place]).fold(40, u8::max));
            let count = if count_padding { window.taps() } else { reads.len() };
            assert_eq!(average[index], round(places.map(|place| real(x, place)).sum::<f32>() / count as f32, rounding));
        }
    });
}

#[test]
fn elementwise_kernels_equal_plain_loops() {
    check(20, |random| {
        let count = random.size(0..=300);
        let rounding = rounding(random, 0.5);
        let buffers = [count, count, 256].map(|count| Buffer::new(random, count));
        let [a, b] = [0, 1].map(|index| buffers[index].bytes(random));
        let mut numbers = vec![0.0; count];
        let mut y = vec![0; count];
        dequantize(a, &mut numbers);
        assert!((0..count).all(|index| numbers[index] == real(a, index)));
        let ends = [f32::min, f32::max].map(|pick| numbers.iter().copied().fold(0.0, pick));
        assert_eq!(range(&numbers), ends);
        random.spoil(&mut numbers);
        assert_eq!(range(&numbers)[0].is_nan(), !numbers.iter().all(|number| number.is_finite()));
        quantize(&numbers, &mut y, rounding);
        assert!(y.iter().zip(&numbers).all(|(&y, &number)| y == round(number, rounding)));
        add(a, b, &mut y, rounding);
        assert!((0..count).all(|index| y[index] == round(real(a, index) + real(b, index), rounding)));
        let table = buffers[2].get().try_into().unwrap();
        look_up(a.values, &mut y, table);
        assert!((0..count).all(|index| y[index] == table[usize::from(a.values[index])]));

        let rows = random.pick(&[1, 3, 7]);
        let columns = count / rows / 2;
        let size = rows * columns;
        transpose(&a.values[..2 * size], &mut y[..2 * size], rows, columns);
        let source = |index: usize| index / size * size + index % rows * columns + index % size / rows;
        assert!((0..2 * size).all(|index| y[index] == a.values[source(index)]));
    });
}

#[test]
fn block_products_equal_a_plain_loop() {
    check(60, |random| {
        let layout = BlockLayout {
            depth: random.size(1..=100),
            columns: random.size(1..=50),
            block: random.pick(&[8, 32, 48]),
            bits: random.pick(&[4, 8]),
            has_zero_points: random.pick(&[false, true]),
        };
        let BlockLayout { depth, columns, block, bits, .. } = layout;
        let blocks = depth.div_ceil(block);
        let rows = random.pick(&[1, 3, 11, 70]);
        let mut draw = |count| Vec::from_iter((0..count).map(|_| random.size(0..=(1 << bits) - 1) as u8));
        let values = draw(depth * columns);
        let zeros =
            if layout.has_zero_points { draw(blocks * columns) } else { vec![1 << (bits - 1); blocks * columns] };
        let scales = random.values(blocks * columns);
        let bias = random.values(columns);
        // Whole numbers, with 127 in each block, are rounded to bytes without loss.
        let input = |index: usize| {
            if (index % depth).is_multiple_of(block) { 127.0 } else { random.size(0..=254) as f32 - 127.0 }
        };
        let x: Vec<_> = (0..rows * depth).map(input).collect();

        let mut wanted = bias.repeat(rows);
        for (index, y) in wanted.iter_mut().enumerate() {
            for input in 0..depth {
                let own = input / block * columns + index % columns;
                let code = f32::from(values[input * columns + index % columns]);
                *y += x[index / columns * depth + input] * (code - f32::from(zeros[own])) * scales[own];
            }
        }

        let codes = Codes { bits: 8, strides: [1, columns], shift: 0 };
        let zero_points = layout.has_zero_points.then_some((&zeros[..], codes));
        let mut packed = vec![7; layout.words()];
        layout.pack(
            BlockWeights { codes: (&values, codes), scales: (&scales, codes.strides), zero_points },
            depth,
            &mut packed,
        );
        for rounds_inputs in [false, true] {
            let mut found = vec![9.0; wanted.len()];
            layout.multiply(&packed, &x, &bias, rounds_inputs, &mut found);
            assert_close(&found, &wanted);
        }
        let mut unpacked = (vec![0; values.len()], vec![0.0; scales.len()]);
        layout.unpack_codes(&packed, codes, depth, &mut unpacked.0);
        layout.unpack_scales(&packed, codes.strides, &mut unpacked.1);
        assert_eq!(unpacked, (values, scales));
    });
}
