//! Pooling.

mod onnx;
mod with_index;

use demitasse_kernels::{Pooling, Scratch, Window, pool, pool_backward};
use demitasse_runtime::Port::{In, InGrad, Out, OutGrad};
use demitasse_runtime::onnx::{Form, Wire};
use demitasse_runtime::{Arguments, Call, Declare, Example, Inference, Registry, Result, View, ensure, fail};
use demitasse_tensor::{Dim, Dims, Extents};

use crate::support::roles::{DeclareRoles, Primitive};
use crate::support::window::{LegacyPad, Slides, WindowArguments};

/// The arguments of `MaxPool` and `AveragePool`.
#[derive(Arguments)]
#[allow(missing_docs)]
pub struct Pool {
    #[flatten]
    pub window: WindowArguments,
    /// Whether the window is the whole image.
    #[default(false)]
    pub global_pooling: bool,
    /// Whether an average divides by the whole window, and not only by its part inside the image.
    #[default(false)]
    pub count_include_pad: bool,
}

/// A pooling, resolved for one shape of input.
#[allow(missing_docs)]
pub struct PoolGeometry {
    pub batch: usize,
    pub channels: usize,
    pub window: Window,
    /// The shape of the result, in the operator's order.
    pub output: demitasse_tensor::Shape,
}

impl Pool {
    /// Checks the shape against the arguments, and resolves the window.
    pub fn geometry(&self, input: &[usize]) -> Result<PoolGeometry> {
        let (batch, channels, spatial) = self.window.order.split(input)?;
        let window = match self.slides(spatial.len())? {
            Some(slides) => slides.window(spatial)?,
            None => Window::global(spatial.iter().product()),
        };
        let output = self.output_dims(input.dims())?.iter().filter_map(|size| size.known()).collect();
        Ok(PoolGeometry { batch, channels, window, output })
    }

    /// The kind of pooling that `AveragePool` does with these arguments.
    pub fn average(&self) -> Pooling {
        Pooling::Average { count_padding: self.count_include_pad }
    }

    /// The window along each axis, or `None` for a global pooling.
    fn slides(&self, rank: usize) -> Result<Option<Slides>> {
        if self.global_pooling {
            ensure!(!self.window.moves(), "global_pooling is set, so there can be no pad, stride or dilation");
            return Ok(None);
        }
        let Some(kernels) = self.window.kernels(rank)? else { fail!("a kernel or global_pooling must be given") };
        let slides = self.window.slides(&kernels)?;
        for slide in &slides.0 {
            ensure!(slide.dilation == 1, "the dilation is {}, but pooling takes only 1", slide.dilation);
            let [before, after] = slide.pads.unwrap_or_default();
            let pad = if self.window.legacy_pad == LegacyPad::Caffe { before } else { before.max(after) };
            ensure!(pad < slide.kernel, "the pad is {pad}, but must be smaller than the kernel, {}", slide.kernel);
        }
        Ok(Some(slides))
    }

    pub(crate) fn output_dims(&self, input: &[Dim]) -> Result<Dims> {
        let (batch, channels, spatial) = self.window.order.split(input)?;
        let sizes = match self.slides(spatial.len())? {
            Some(slides) => slides.output(spatial)?,
            None => Dims::from_elem(Dim::ONE, spatial.len()),
        };
        Ok(self.window.order.join(batch, channels, &sizes))
    }

    fn flops(&self, facts: &Inference<'_>) -> Result<Dim> {
        Ok(match self.slides(facts.dims(0)?.len().saturating_sub(2))? {
            Some(slides) => facts.output_dims(0)?.volume() * slides.each(|slide| slide.kernel).volume(),
            None => facts.dims(0)?.volume(),
        })
    }

    fn apply(&self, kind: Pooling, geometry: &PoolGeometry, x: &[f32], y: &mut [f32]) {
        let order = self.window.order;
        let &PoolGeometry { batch, channels, ref window, .. } = geometry;
        pool(kind, window, order.images(x, batch, channels), order.images(y, batch, channels));
    }

    fn run(&self, kind: Pooling, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let geometry = self.geometry(x.shape)?;
        self.apply(kind, &geometry, &x, call.output(0, &geometry.output)?);
        Ok(())
    }

    /// The inputs of a gradient operator.
    fn backward_inputs<'a>(&self, call: &Call<'a>) -> Result<(PoolGeometry, [View<'a, f32>; 3])> {
        let inputs = [call.input(0)?, call.input(1)?, call.input(2)?];
        let geometry = self.geometry(inputs[0].shape)?;
        call.expect_shape(1, &geometry.output)?;
        call.expect_shape(2, &geometry.output)?;
        Ok((geometry, inputs))
    }

    fn run_backward(&self, kind: Pooling, call: &Call<'_>) -> Result<()> {
        let (PoolGeometry { channels, window, .. }, [x, y, dy]) = self.backward_inputs(call)?;
        pool_backward(kind, &window, self.window.order.into(), channels, &x, &y, &dy, call.output(0, x.shape)?);
        Ok(())
    }

    /// PyTorch's own gradient, which takes two axes whose pads are alike at both ends.
    fn backward_on_device(&self, kind: Pooling, form: &Form<'_>) -> Result<()> {
        let order = self.window.order;
        let input = form.dims(0)?;
        let spatial = order.split(input)?.2;
        ensure!(form.dims(2)? == &self.output_dims(input)?[..], "the gradient has another shape");
        let Some(slides) = self.slides(spatial.len())? else {
            ensure!(kind != Pooling::Max, "the positions of the maxima are needed");
            let share = form.input(2) / form.size(spatial.volume())? as f32;
            return form.set(0, share.combine("Expand", form.input(0).apply("Shape")));
        };
        let mut padding = Vec::new();
        for (slide, &size) in slides.0.iter().zip(spatial) {
            let [before, after] = slide.signed_pads(form.size(size)?)?;
            ensure!(before == after && (0..=slide.kernel as i64 / 2).contains(&before), "PyTorch has no such pads");
            padding.push(before);
        }
        ensure!(spatial.len() == 2 && self.window.legacy_pad != LegacyPad::Caffe, "PyTorch has no such windows");
        let images = [0, 2].map(|input| order.to_onnx(form.input(input), 4));
        let node = match kind {
            Pooling::Max => form.node("MaxPoolGradient", images),
            Pooling::Average { count_padding } => {
                form.node("AveragePoolGradient", images).with("count_padding", count_padding)
            }
        };
        let node = node.with("kernel", slides.each(|slide| slide.kernel)).with("padding", padding);
        form.set(0, order.restore(node.with("stride", slides.each(|slide| slide.stride)), 4))
    }

    /// Pools `x`, which is shaped like the first input.
    fn onnx<'f, 'a>(&self, kind: Pooling, form: &'f Form<'a>, x: Wire<'f, 'a>) -> Result<Wire<'f, 'a>> {
        let order = self.window.order;
        let input = form.dims(0)?;
        let x = order.to_onnx(x, input.len());
        let spatial = order.split(input)?.2;
        let node = match (self.slides(spatial.len())?, kind) {
            (None, _) if spatial.is_empty() => x,
            (None, Pooling::Max) => x.apply("GlobalMaxPool"),
            (None, _) => x.apply("GlobalAveragePool"),
            (Some(slides), Pooling::Max) => slides.onnx(form, "MaxPool", vec![x], spatial)?,
            (Some(slides), Pooling::Average { count_padding }) => {
                slides.onnx(form, "AveragePool", vec![x], spatial)?.with("count_include_pad", count_padding)
            }
        };
        Ok(order.restore(node, input.len()))
    }
}

#[derive(Arguments)]
struct LpPool {
    #[flatten]
    pool: Pool,
    #[default(2.0)]
    p: f32,
}

/// The pooling whose result, times the window's size, is the window's sum.
const SCALED_SUM: Pooling = Pooling::Average { count_padding: true };

/// Writes the `p`-norm of each window. `average` pools with [`SCALED_SUM`].
fn lp_pool(p: f32, window: &Window, x: &[f32], y: &mut [f32], average: impl FnOnce(&[f32], &mut [f32])) {
    let mut powers = Scratch::new(x.len());
    powers.iter_mut().zip(x).for_each(|(power, x)| *power = x.abs().powf(p));
    average(&powers, y);
    let taps = window.taps() as f32;
    y.iter_mut().for_each(|y| *y = (*y * taps).powf(p.recip()));
}

impl LpPool {
    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let geometry = self.pool.geometry(x.shape)?;
        let y = call.output::<f32>(0, &geometry.output)?;
        lp_pool(self.p, &geometry.window, &x, y, |powers, y| self.pool.apply(SCALED_SUM, &geometry, powers, y));
        Ok(())
    }

    fn run_backward(&self, call: &Call<'_>) -> Result<()> {
        let (PoolGeometry { channels, window, .. }, [x, y, dy]) = self.pool.backward_inputs(call)?;
        let mut shares = Scratch::new(y.len());
        let dx = call.output::<f32>(0, x.shape)?;
        for ((share, y), dy) in shares.iter_mut().zip(y.data).zip(dy.data) {
            *share = if *y == 0.0 { 0.0 } else { dy * window.taps() as f32 / y.powf(self.p - 1.0) };
        }
        pool_backward(SCALED_SUM, &window, self.pool.window.order.into(), channels, &x, &y, &shares, dx);
        for (dx, &x) in dx.iter_mut().zip(x.data) {
            *dx *= if x == 0.0 { 0.0 } else { x.abs().powf(self.p - 1.0).copysign(x) };
        }
        Ok(())
    }

    /// The ONNX form, which is an average of powers, since ONNX's own `LpPool` takes only a whole `p`.
    fn onnx(&self, form: &Form<'_>) -> Result<()> {
        let rank = form.dims(0)?.len();
        let powers = form.input(0).apply("Abs").combine("Pow", form.scalar(self.p)?);
        let sums = match self.pool.slides(rank.saturating_sub(2))? {
            Some(slides) => {
                let taps: f64 = slides.0.iter().map(|slide| slide.kernel as f64).product();
                self.pool.onnx(SCALED_SUM, form, powers)?.combine("Mul", form.scalar(taps)?)
            }
            None => {
                let axes = form.integers(self.pool.window.order.spatial_axes(rank).map(|axis| axis as i64));
                powers.combine("ReduceSum", axes).with("noop_with_empty_axes", 1)
            }
        };
        form.set(0, sums.combine("Pow", form.scalar(self.p.recip())?))
    }
}

fn declare_gradient<'r, A: Arguments>(ops: &'r Registry, forward: &str) -> Declare<'r, A> {
    ops.declare_as(format!("{forward}Gradient"), "The gradient of the pooling.")
        .inputs("X, Y, dY")
        .outputs("dX")
        .shape_like(&[0])
}

pub(super) fn register(ops: &Registry) {
    type Kind = (&'static str, &'static str, fn(&Pool) -> Pooling);
    const KINDS: [Kind; 2] = [
        ("MaxPool", "The largest value in each window of each channel.", |_| Pooling::Max),
        ("AveragePool", "The mean of each window of each channel.", Pool::average),
    ];
    type Variant = (&'static str, &'static [fn(Example) -> Example]);
    const VARIANTS: [Variant; 4] = [
        (
            "",
            &[
                |e| e.floats(&[2, 2, 5, 4]).with("kernel", 3).with("stride", 2).with("pad", 1),
                |e| {
                    e.floats(&[1, 6, 5, 2])
                        .with("kernel", 3)
                        .with("stride", 2)
                        .with("legacy_pad", 3)
                        .with("order", "NHWC")
                },
                |e| e.floats(&[1, 1, 5, 6]).with("kernel", 2).with("stride", 2).with("pad", 1).with("legacy_pad", 3),
                |e| e.floats(&[2, 3, 2, 3]).with("global_pooling", 1),
                |e| e.floats(&[2, 3, 2, 3]).with("global_pooling", 1).with("order", "NHWC"),
            ],
        ),
        ("1D", &[|e| e.floats(&[1, 2, 7]).with("kernels", [3]).with("pads", [2, 1]).with("count_include_pad", 1)]),
        ("2D", &[|e| e.floats(&[1, 2, 5, 6]).with("kernel", 3).with("stride", 2).with("legacy_pad", 2)]),
        ("3D", &[|e| e.floats(&[1, 2, 3, 3, 4]).with("kernels", [2, 1, 3]).with("strides", [1, 2, 1])]),
    ];
    for (base, doc, kind) in KINDS {
        for (suffix, examples) in VARIANTS {
            let name = format!("{base}{suffix}");
            declare_gradient::<Pool>(ops, &name)
                .run(move |op, call| op.run_backward(kind(op), call))
                .device(move |op, form| op.backward_on_device(kind(op), form));
            let declaration = ops
                .declare_as::<Pool>(name, doc)
                .run(move |op, call| op.run(kind(op), call))
                .primitive(move |op, operands| {
                    let window = op.geometry(operands.shape(0)?).ok()?.window;
                    Some(Primitive::Pool { pooling: kind(op), window, order: op.window.order })
                })
                .shape_from(Pool::output_dims)
                .flops(Pool::flops)
                .gradient_operator(&[In(0), Out(0), OutGrad(0)], &[InGrad(0)])
                .onnx(move |op, form| form.set(0, op.onnx(kind(op), form, form.input(0))?));
            examples.iter().fold(declaration, Declare::example);
        }
    }

    declare_gradient(ops, "LpPool").run(LpPool::run_backward);
    ops.declare::<LpPool>("The `p`-norm of each window of each channel.")
        .run(LpPool::run)
        .shape_from(|op, input| op.pool.output_dims(input))
        .flops(|op, facts| op.pool.flops(facts))
        .gradient_operator(&[In(0), Out(0), OutGrad(0)], &[InGrad(0)])
        .onnx(LpPool::onnx)
        .example(|e| e.floats(&[1, 2, 4, 4]).with("kernel", 2).with("pad", 1).with("stride", 2))
        .example(|e| e.floats(&[2, 2, 3, 2]).with("global_pooling", 1).with("p", 2.5f32).with("order", "NHWC"));

    onnx::register(ops);
    with_index::register(ops);
}
