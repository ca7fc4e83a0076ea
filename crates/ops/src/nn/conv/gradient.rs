//! The gradients of `Conv` and `ConvTranspose`, each of which is computed with the other.

use demitasse_kernels::conv_weight_gradient;
use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::onnx::Form;
use demitasse_runtime::{
    Arguments, Call, Gradient, GradientPorts, Inference, OperatorDef, Registry, Result, read_argument,
};
use demitasse_tensor::Dim;

use super::{Conv, ConvGeometry, Convolution, flops};

#[derive(Arguments)]
struct Backward<C: Convolution> {
    #[flatten]
    forward: C,
    #[default(false)]
    no_bias: bool,
}

pub(super) fn define(gradient: &mut Gradient<'_>) -> Result<()> {
    let definition = gradient.definition();
    let has_bias = gradient.input_count() == 3;
    let GradientPorts { inputs, outputs } = ports(has_bias, !gradient.arguments::<Conv>()?.no_gradient_to_input);
    let operator = gradient.add(&format!("{}Gradient", definition.kind()), &inputs, &outputs)?;
    if !has_bias || definition.argument("no_bias").is_some() {
        operator.arg.push(Argument::new("no_bias", i64::from(!has_bias)));
    }
    Ok(())
}

fn ports(has_bias: bool, reaches_input: bool) -> GradientPorts {
    let outputs = [Some(1), has_bias.then_some(2), reaches_input.then_some(0)];
    GradientPorts::new([In(0), In(1), OutGrad(0)], outputs.into_iter().flatten().map(InGrad))
}

/// The inputs and outputs of one use of the gradient operator.
pub(super) fn ports_of(gradient: &OperatorDef) -> Option<GradientPorts> {
    let has_bias = !read_argument(gradient, "no_bias", Some(false)).ok()?;
    Some(ports(has_bias, gradient.output.len() > 1 + usize::from(has_bias)))
}

impl<C: Convolution> Backward<C> {
    /// The position of the input's gradient among the outputs. The operator may end before it.
    fn input_position(&self) -> usize {
        if self.no_bias { 1 } else { 2 }
    }

    fn shape(&self, facts: &mut Inference<'_>) -> Result<()> {
        facts.set_like(0, 1)?;
        facts.set_like(self.input_position(), 0)?;
        if self.no_bias {
            return Ok(());
        }
        facts.set(1, facts.dtype(1)?, [self.forward.common().window.order.split(facts.dims(2)?)?.1])
    }

    fn on_device(&self, form: &Form<'_>) -> Result<()> {
        let conv = self.forward.common();
        let input = form.dims(0)?;
        let to_input = form.output_count() > self.input_position();
        let order = conv.window.order;
        let rank = input.len();
        let slides = conv.slides(input, form.dims(1)?)?;
        let mut pads = vec![0; 2 * slides.0.len()];
        for (axis, (slide, &size)) in slides.0.iter().zip(order.split(input)?.2).enumerate() {
            [pads[axis], pads[slides.0.len() + axis]] = slide.signed_pads(form.size(size)?)?;
        }
        let [x, weights, dy] = [0, 1, 2].map(|input| order.to_onnx(form.input(input), rank));
        let node = form.node("ConvGradient", [x, weights, dy]).with("pads", pads).with("groups", conv.group);
        let node = node
            .with("stride", slides.each(|slide| slide.stride))
            .with("dilation", slides.each(|slide| slide.dilation));
        let results = node.with("wanted", vec![to_input.into(), 1, i64::from(!self.no_bias)]).outputs(3);
        form.set(0, order.restore(results[1], rank))?;
        if !self.no_bias {
            form.set(1, results[2])?;
        }
        if to_input {
            form.set(self.input_position(), order.restore(results[0], rank))?;
        }
        Ok(())
    }

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let dy = call.input::<f32>(2)?;
        let conv = self.forward.common();
        let geometry = self.forward.resolve(x.shape, weights.shape)?;
        let order = conv.window.order;
        let &ConvGeometry { batch, filter, ref window, .. } = &geometry;
        call.expect_shape(2, &geometry.output)?;
        demitasse_runtime::ensure!(
            !self.no_bias || call.output_count() < 3,
            "no_bias is set, so 2 outputs are the most"
        );

        let (wide, narrow) = if C::TRANSPOSED { (dy.data, x.data) } else { (x.data, dy.data) };
        let wide = order.images(wide, batch, filter.inputs);
        let narrow = order.images(narrow, batch, filter.outputs);
        conv_weight_gradient(filter, window, wide, narrow, call.output(0, weights.shape)?);
        if !self.no_bias {
            let channels = order.channels(dy.shape)?;
            channels.sums(&dy, call.output(1, [channels.count()])?);
        }
        match call.optional_output(self.input_position(), x.shape)? {
            Some(dx) => conv.apply(&geometry, !C::TRANSPOSED, call.tensor(1)?, &dy, None, dx),
            None => Ok(()),
        }
    }
}

pub(super) fn declare<C: Convolution>(ops: &Registry, forward: &str) {
    const DOC: &str = "The gradients of the weights, of the bias unless `no_bias` is set, and optionally of the input.";
    let declaration = ops.declare_as::<Backward<C>>(format!("{forward}Gradient"), DOC);
    if C::TRANSPOSED { declaration } else { declaration.device(Backward::on_device) }
        .inputs("X, filter, dY")
        .outputs("dfilter, dbias?, dX?")
        .run(Backward::run)
        .shape(Backward::shape)
        .flops(|op, facts| {
            let products = Dim::from(1 + usize::from(facts.output_count() > op.input_position()));
            Ok(products * flops(op.forward.common(), facts.dims(if C::TRANSPOSED { 0 } else { 2 })?, facts.dims(1)?)?)
        });
}
