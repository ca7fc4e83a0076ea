//! ONNX's poolings, which can be dilated, give the positions of maxima, and pad in more ways than Caffe2's.

use demitasse_kernels::{Axis, Pooling, Window, pool};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Call, Registry, Result, ensure, fail};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use super::{SCALED_SUM, lp_pool};
use crate::support::axes::Order;
use crate::support::imported::declare_onnx;
use crate::support::ordering::is_new_maximum;
use crate::support::selection::coordinates;
use crate::support::wide::{wide_type, widened, write_narrowed};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Max,
    Average,
    Lp,
}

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
        let stride = self.strides[axis];
        let reach = (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1;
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
        let rank = self.kernel_shape.len();
        let lists = [&self.kernel_shape, &self.strides, &self.dilations];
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
        let mut taps = vec![0];
        let mut count = 1;
        let mut stride = 1;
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
        // PyTorch does not count what a window overhangs by rounding up. With a dilation, which PyTorch lacks, ONNX
        // counts the whole window.
        if self.dilations.iter().any(|&dilation| dilation > 1) {
            count = self.kernel_shape.iter().product();
        }
        let padding = count - taps.len();
        Ok((taps, padding))
    }

    /// The window for the pooling kernel, unless this pooling is one that the kernel cannot do.
    fn window(&self, kind: Kind, input: &[usize]) -> Result<Option<Window>> {
        if !(1..=3).contains(&input.len()) {
            return Ok(None);
        }
        let mut axes = Vec::new();
        for (axis, &size) in input.iter().enumerate() {
            let [output, before, after] = self.slide(axis, size)?;
            let kernel = self.kernel_shape[axis];
            let stride = self.strides[axis];
            let dilation = self.dilations[axis];
            // The kernel divides by the whole window, which is wrong where rounding up lets one overhang the padding.
            let end = output.saturating_sub(1) * stride + (kernel - 1) * dilation + 1;
            if kind == Kind::Average && self.count_include_pad && end > before + size + after {
                return Ok(None);
            }
            axes.push(Axis { input: size, output, kernel, stride, dilation, pad: before as isize });
        }
        Ok(Some(Window::new(&axes)))
    }

    fn run(&self, call: &Call<'_>, kind: Kind) -> Result<()> {
        let dims = self.dims(call.dims(0)?)?;
        let shape = call.shape(0)?;
        let suits_kernel = wide_type(call, 0)? == DType::F32 && call.output_count() == 1 && !call.tensor(0)?.is_empty();
        let window = if suits_kernel { self.window(kind, &shape[2..])? } else { None };
        let Some(window) = window else { return self.run_plainly(call, kind, &dims) };

        let x = widened::<f32>(call, 0)?;
        let x = x.as_slice()?;
        let apply = |pooling: Pooling, x: &[f32], y: &mut [f32]| {
            pool(
                pooling,
                &window,
                Order::Nchw.images(x, shape[0], shape[1]),
                Order::Nchw.images(y, shape[0], shape[1]),
            );
        };
        write_narrowed(call, 0, call.dtype(0)?, &dims, |y| {
            match kind {
                Kind::Max => apply(Pooling::Max, x, y),
                Kind::Average => apply(Pooling::Average { count_padding: self.count_include_pad }, x, y),
                Kind::Lp => lp_pool(self.p as f32, &window, x, y, |powers, y| apply(SCALED_SUM, powers, y)),
            }
            Ok(())
        })
    }

    /// A plain loop in float64, for any type and rank and for the positions of maxima.
    fn run_plainly(&self, call: &Call<'_>, kind: Kind, dims: &[Dim]) -> Result<()> {
        let x = widened::<f64>(call, 0)?;
        let input = &x.shape()[2..];
        let input_pixels: usize = input.iter().product();
        let mut indices = call.optional_output::<i64>(1, dims)?;
        write_narrowed(call, 0, call.dtype(0)?, dims, |y: &mut [f64]| {
            let output = dims[2..].sizes().unwrap_or_default();
            let output_pixels: usize = output.iter().product();
            for pixel in 0..output_pixels.min(y.len()) {
                let (taps, padding) = self.taps(input, output, pixel)?;
                for plane in 0..y.len() / output_pixels {
                    let values = &x.as_slice::<f64>()?[plane * input_pixels..][..input_pixels];
                    let at = plane * output_pixels + pixel;
                    let (result, source) = self.reduce(kind, values, &taps, padding);
                    y[at] = result;
                    if let Some(indices) = &mut indices {
                        indices[at] = (plane * input_pixels + self.stored_position(input, source)) as i64;
                    }
                }
            }
            Ok(())
        })
    }

    /// The result for one window, and the tap of its maximum.
    fn reduce(&self, kind: Kind, values: &[f64], taps: &[usize], padding: usize) -> (f64, usize) {
        let window = taps.iter().map(|&tap| values[tap]);
        match kind {
            Kind::Average => {
                let count = taps.len() + if self.count_include_pad { padding } else { 0 };
                (window.sum::<f64>() / count as f64, 0)
            }
            Kind::Lp => {
                let p = self.p as f64;
                (window.map(|x| x.abs().powf(p)).sum::<f64>().powf(p.recip()), 0)
            }
            Kind::Max => {
                let candidates = window.zip(taps.iter().copied());
                let best = candidates.reduce(|best, next| if is_new_maximum(next.0, best.0) { next } else { best });
                best.unwrap_or((f64::NEG_INFINITY, 0))
            }
        }
    }

    fn onnx(&self, form: &Form<'_>, name: &str, kind: Kind) -> Result<()> {
        let is_dilated = self.dilations.iter().any(|&dilation| dilation > 1);
        if is_dilated && kind == Kind::Average {
            form.require_opset(19, "a dilated average")?;
        }
        if kind == Kind::Lp && (is_dilated || self.ceil_mode) {
            form.require_opset(18, "a norm that is dilated or rounds up")?;
        }
        let node = form.input(0).apply(name).with("kernel_shape", &self.kernel_shape[..]);
        let mut node = match self.auto_pad.as_str() {
            "NOTSET" => node.with("pads", &self.pads[..]),
            other => node.with("auto_pad", other),
        };
        node = match kind {
            Kind::Max => node.with("storage_order", self.storage_order),
            Kind::Average => node.with("count_include_pad", self.count_include_pad),
            Kind::Lp => node.with("p", self.p),
        };
        if is_dilated {
            node = node.with("dilations", &self.dilations[..]);
        }
        if self.ceil_mode {
            node = node.with("ceil_mode", true);
        }
        let mut outputs = node.with("strides", &self.strides[..]).outputs(form.output_count());
        // Before operator set 22, ONNX's shape inference also counts a last window that starts in the padding.
        if self.ceil_mode && form.opset() < 22 {
            let sizes = form.output_dims(0)?.iter().map(|size| size.known().map_or(i64::MAX, |size| size as i64));
            let ends = form.integers(sizes);
            let starts = form.integers(vec![0; self.strides.len() + 2]);
            outputs.iter_mut().for_each(|output| *output = form.node("Slice", [*output, starts, ends]));
        }
        outputs.into_iter().enumerate().try_for_each(|(output, wire)| form.set(output, wire))
    }

    /// A pixel's number in the order that `storage_order` asks for: by rows, or else by columns.
    fn stored_position(&self, shape: &[usize], pixel: usize) -> usize {
        if !self.storage_order || shape.contains(&0) {
            return pixel;
        }
        coordinates(shape, pixel).fold(0, |flat, (axis, coordinate)| flat * shape[axis] + coordinate)
    }
}

pub(super) fn register(ops: &Registry) {
    for (name, kind) in [("MaxPool", Kind::Max), ("AveragePool", Kind::Average), ("LpPool", Kind::Lp)] {
        declare_onnx::<Pool>(ops, name, "X")
            .outputs(if kind == Kind::Max { "Y, indices?" } else { "Y" })
            .shape(|op, facts| {
                facts.set(1, DType::I64, op.dims(facts.dims(0)?)?)?;
                facts.set(0, facts.dtype(0)?, op.dims(facts.dims(0)?)?)
            })
            .run(move |op, call| op.run(call, kind))
            .onnx(move |op, form| op.onnx(form, name, kind))
            .example(|example| {
                let example = example.floats(&[1, 2, 5, 4]).with("kernel_shape", [3, 2]).with("strides", [2, 1]);
                example.with("dilations", [1, 1]).with("pads", [1, 0, 0, 1])
            });
    }
}
