//! The poolings that Caffe2's cannot do: dilated, with the positions of maxima, or padded in other ways.

use demitasse_runtime::{Arguments, Call, Error, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Tensor, filled_vec};

use super::{coordinates, declare};
use crate::support::ordering::is_new_maximum;

#[derive(Arguments)]
struct Pool {
    kernel_shape: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    pads: Vec<usize>,
    #[default("NOTSET")]
    auto_pad: String,
    #[default(false)]
    ceil_mode: bool,
    #[default(false)]
    count_include_pad: bool,
    #[default(false)]
    storage_order: bool,
    #[default(2)]
    p: i64,
}

impl Pool {
    /// The output's size along a spatial axis, and the padding before and after.
    fn slide(&self, axis: usize, size: usize) -> Result<[usize; 3]> {
        let (stride, reach) = (self.strides[axis], (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1);
        let same = (size.div_ceil(stride) * stride + reach).saturating_sub(stride + size);
        let (before, after) = match self.auto_pad.as_str() {
            "NOTSET" => (self.pads[axis], self.pads[self.strides.len() + axis]),
            "VALID" => (0, 0),
            "SAME_UPPER" => (same / 2, same - same / 2),
            "SAME_LOWER" => (same - same / 2, same / 2),
            other => fail!("auto_pad is {other:?}, which ONNX does not have"),
        };
        let rounding = if self.ceil_mode && self.auto_pad == "NOTSET" { stride - 1 } else { 0 };
        let Some(room) = (size + before + after + rounding).checked_sub(reach) else {
            fail!("the window spans {reach} values, but the input has only {size}")
        };
        let starts_outside = rounding > 0 && room / stride * stride >= size + before;
        Ok([room / stride + usize::from(!starts_outside), before, after])
    }

    fn dims(&self, input: &[Dim]) -> Result<Dims> {
        let (rank, lists) = (self.kernel_shape.len(), [&self.kernel_shape, &self.strides, &self.dilations]);
        let is_sound = |list: &&Vec<usize>| list.len() == rank && list.iter().all(|size| (1..1 << 30).contains(size));
        let has_pads = self.pads.len() == 2 * rank && self.pads.iter().all(|&pad| pad < 1 << 30);
        ensure!(
            input.len() == rank + 2 && lists.iter().all(is_sound) && has_pads,
            "the kernel, strides and dilations {lists:?} and the pads {:?} do not fit the input {input:?}",
            self.pads
        );
        let size = |(axis, size): (usize, &Dim)| match size.known() {
            Some(size) => Ok(self.slide(axis, size)?[0].into()),
            None => Ok(Dim::UNKNOWN),
        };
        input[..2].iter().copied().map(Ok).chain(input[2..].iter().enumerate().map(size)).collect()
    }

    /// The positions in one channel that an output reads, and how many more lie in the padding.
    fn taps(&self, input: &[usize], output: &[usize], position: usize) -> Result<(Vec<usize>, usize)> {
        let (mut taps, mut count, mut stride) = (vec![0], 1, 1);
        for (axis, place) in coordinates(output, position) {
            let [_, before, after] = self.slide(axis, input[axis])?;
            let places =
                (0..self.kernel_shape[axis]).map(|tap| place * self.strides[axis] + tap * self.dilations[axis]);
            let places = places.take_while(|&place| place < before + input[axis] + after);
            count *= places.clone().count();
            let inside = places.filter_map(|place| place.checked_sub(before)).filter(|&place| place < input[axis]);
            taps = inside.flat_map(|place| taps.iter().map(move |tap| tap + place * stride)).collect();
            stride *= input[axis];
        }
        // PyTorch does not count what a window overhangs by rounding up. It has no dilation, and ONNX counts it there.
        if self.dilations.iter().any(|&dilation| dilation > 1) {
            count = self.kernel_shape.iter().product();
        }
        let padding = count - taps.len();
        Ok((taps, padding))
    }

    fn run(&self, call: &Call<'_>, kind: &str) -> Result<()> {
        let (x, dims) = (call.tensor(0)?, self.dims(call.dims(0)?)?);
        let (values, output) = (x.to_f64s()?, call.output_tensor(0, x.dtype(), &dims)?);
        let (input, sizes) = (&x.shape()[2..], output.shape()[2..].to_vec());
        let (area, count): (usize, usize) = (input.iter().product(), sizes.iter().product());
        let (mut results, mut indices) = (filled_vec(output.len(), 0.0)?, call.optional_output::<i64>(1, &dims)?);
        for position in 0..count.min(results.len()) {
            let (taps, padding) = self.taps(input, &sizes, position)?;
            for channel in 0..results.len() / count {
                let (at, window) = (channel * count + position, taps.iter().map(|&tap| values[channel * area + tap]));
                results[at] = match kind {
                    "AveragePool" => {
                        window.sum::<f64>() / (taps.len() + padding * usize::from(self.count_include_pad)) as f64
                    }
                    "LpPool" => window.map(|x| x.abs().powf(self.p as f64)).sum::<f64>().powf((self.p as f64).recip()),
                    _ => {
                        let first_largest = window
                            .zip(&taps)
                            .reduce(|best, next| if is_new_maximum(next.0, best.0) { next } else { best });
                        let (most, &tap) = first_largest.unwrap_or((f64::NEG_INFINITY, &0));
                        if let Some(indices) = &mut indices {
                            let by_columns =
                                || coordinates(input, tap).fold(0, |flat, (axis, place)| flat * input[axis] + place);
                            indices[at] = (channel * area
                                + if self.storage_order && area > 0 { by_columns() } else { tap })
                                as i64;
                        }
                        most
                    }
                };
            }
        }
        Ok(output.convert_from(&Tensor::vector(&results))?)
    }
}

pub(super) fn register(ops: &Registry) {
    for name in ["MaxPool", "AveragePool", "LpPool"] {
        declare::<Pool>(ops, name, "X")
            .outputs(if name == "MaxPool" { "Y, indices?" } else { "Y" })
            .shape(|op, facts| {
                facts.set(1, DType::I64, op.dims(facts.dims(0)?)?)?;
                facts.set(0, facts.dtype(0)?, op.dims(facts.dims(0)?)?)
            })
            .run(move |op, call| op.run(call, name))
            .onnx(move |op, form| {
                let is_dilated = op.dilations.iter().any(|&dilation| dilation > 1);
                if (is_dilated && name != "MaxPool") || (op.ceil_mode && name == "LpPool") {
                    return Err(Error::unsupported("the ONNX that is written has no such pooling"));
                }
                let node = form.input(0).apply(name).with("kernel_shape", &op.kernel_shape[..]);
                let node = match op.auto_pad.as_str() {
                    "NOTSET" => node.with("pads", &op.pads[..]),
                    other => node.with("auto_pad", other),
                };
                let node = match (name, node.with("strides", &op.strides[..])) {
                    ("LpPool", node) => node.with("p", op.p),
                    ("MaxPool", node) => node.with("dilations", &op.dilations[..]).with("ceil_mode", op.ceil_mode),
                    (_, node) => node.with("count_include_pad", op.count_include_pad).with("ceil_mode", op.ceil_mode),
                };
                form.set(0, node)
            })
            .example(|example| {
                let example = example.floats(&[1, 2, 5, 4]).with("kernel_shape", [3, 2]).with("strides", [2, 1]);
                example.with("dilations", [1, 1]).with("pads", [1, 0, 0, 1])
            });
    }
}
