//! `ConvTranspose`.

use demitasse_kernels::Filter;
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{Arguments, Error, Registry, Result, ensure};
use demitasse_tensor::{Dim, Dims, Extents};
use smallvec::smallvec;

use super::{Conv, ConvGeometry, Convolution, flops, gradient, known, run, shape};
use crate::support::roles::DeclareRoles;
use crate::support::window::{LegacyPad, Sizes, Slides, spelled};

/// The arguments of `ConvTranspose`.
#[derive(Arguments)]
pub struct ConvTranspose {
    /// The arguments of the convolution that this is the transpose of.
    #[flatten]
    pub conv: Conv,
    adjs: Vec<usize>,
    adj: Option<usize>,
    adj_h: Option<usize>,
    adj_w: Option<usize>,
}

impl ConvTranspose {
    /// Checks the shapes against the arguments, and resolves the window.
    pub fn geometry(&self, input: &[usize], weights: &[usize]) -> Result<ConvGeometry> {
        let order = self.conv.window.order;
        let output = known(&self.output_dims(input.dims(), weights.dims())?)?;
        self.conv.check_channels(input.dims(), weights.dims(), true)?;
        let (batch, outputs, narrow) = order.split(input)?;
        let (_, inputs, wide) = order.split(&output)?;
        let (slides, _) = self.slides(input.dims(), weights.dims())?;
        let filter = Filter { inputs, outputs, groups: self.conv.group, order: order.into() };
        Ok(ConvGeometry { batch, filter, window: slides.window_between(wide, narrow)?, output })
    }

    /// The window, and the amount that is added to each size of the output.
    fn slides(&self, input: &[Dim], weights: &[Dim]) -> Result<(Slides, Sizes)> {
        ensure!(self.conv.window.legacy_pad != LegacyPad::Caffe, "legacy_pad is 3, which has no transpose");
        let mut slides = self.conv.slides(input, weights)?;
        let rank = slides.0.len();
        let adjs =
            spelled("adjs", rank, &self.adjs, self.adj, &[self.adj_h, self.adj_w])?.unwrap_or(smallvec![0; rank]);
        for (slide, &adj) in slides.0.iter_mut().zip(&adjs) {
            if slide.dilation != 1 {
                let error = Error::unsupported(format!("the dilation is {}, but must be 1", slide.dilation));
                return Err(error.help("Caffe2 ignored this argument here; remove it to get the same result"));
            }
            ensure!(adj <= slide.stride, "the adj {adj} exceeds the stride {}", slide.stride);
            // Here SAME means no padding, like VALID.
            slide.pads.get_or_insert([0, 0]);
        }
        Ok((slides, adjs))
    }

    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let order = self.conv.window.order;
        let input = form.dims(0)?;
        let (slides, adjs) = self.slides(input, form.dims(1)?)?;
        let [mut x, weights] = [0, 1].map(|index| order.to_onnx(form.input(index), input.len()));
        let pads = |end: usize| slides.each(|slide| slide.pads.unwrap_or_default()[end]);
        // ONNX wants less output padding than the stride. One more input, of zeros, stands for a whole stride.
        let whole: Vec<_> = slides.0.iter().zip(&adjs).map(|(slide, adj)| (adj / slide.stride) as i64).collect();
        if whole.contains(&1) {
            x = x.combine("Pad", form.integers(std::iter::repeat_n(0, input.len() + 2).chain(whole)));
        }
        let rest: Vec<_> = slides.0.iter().zip(&adjs).map(|(slide, adj)| adj % slide.stride).collect();
        let node = form
            .node("ConvTranspose", [x, weights, form.input(2)])
            .with("kernel_shape", slides.each(|slide| slide.kernel))
            .with("strides", slides.each(|slide| slide.stride))
            .with("pads", [pads(0), pads(1)].concat())
            .with("output_padding", rest)
            .with("group", self.conv.group);
        form.set(0, order.restore(node, input.len()))
    }
}

impl Convolution for ConvTranspose {
    const TRANSPOSED: bool = true;

    fn common(&self) -> &Conv {
        &self.conv
    }

    fn output_dims(&self, input: &[Dim], weights: &[Dim]) -> Result<Dims> {
        let order = self.conv.window.order;
        let (slides, adjs) = self.slides(input, weights)?;
        let (batch, _, spatial) = order.split(input)?;
        let (_, per_group, _) = order.split(weights)?;
        let mut sizes = Dims::new();
        for ((slide, adj), size) in slides.0.iter().zip(adjs).zip(spatial) {
            let cropped = slide.stride + slide.pads.iter().flatten().sum::<usize>();
            let output =
                size.map(|size| size.checked_mul(slide.stride)?.checked_add(slide.kernel + adj)?.checked_sub(cropped));
            ensure!(size.known().is_none() || output.known().is_some(), "the pads leave no output for the size {size}");
            sizes.push(output);
        }
        Ok(order.join(batch, per_group * self.conv.group.into(), &sizes))
    }

    fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<ConvGeometry> {
        self.geometry(input, weights)
    }
}

pub(super) fn register(ops: &Registry) {
    gradient::declare::<ConvTranspose>(ops, "ConvTranspose");
    ops.declare::<ConvTranspose>("The transpose of `Conv`, which enlarges images. `adj` adds to the output's size.")
        .inputs("X, filter, bias?")
        .run(run)
        .shape(|op, facts| shape(op, facts, 1))
        .flops(|op, facts| flops(&op.conv, facts.dims(0)?, facts.dims(1)?))
        .gradient(gradient::define)
        .gradient_ports(gradient::ports_of)
        .onnx(ConvTranspose::onnx)
        .primitive(super::primitive)
        .convolves()
        .weights(&[1, 2])
        .example(|e| {
            let e = e.floats(&[2, 2, 3, 2]).floats(&[2, 3, 3, 3]).floats(&[3]);
            e.with("kernel", 3).with("stride", 2).with("pad", 1).with("adj", 1)
        })
        .example(|e| {
            let e = e.floats(&[1, 2, 3, 4]).floats(&[4, 2, 2, 1]).with("order", "NHWC").with("group", 2);
            e.with("kernel", 2).with("strides", [3, 1]).with("adjs", [0, 1]).with("pads", [1, 0, 0, 1])
        });
}
