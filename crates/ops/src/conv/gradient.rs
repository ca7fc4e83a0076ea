//! The gradients of `Conv` and `ConvTranspose`, each of which is computed with the other.

use demitasse_kernels::conv_weight_gradient;
use demitasse_proto::Argument;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Arguments, Call, Gradient, Inference, Registry, Result, read_argument};
use demitasse_tensor::Dim;

use super::{ConvGeometry, Convolution, flops};

#[derive(Arguments)]
struct Backward<C: Convolution> {
    #[flatten]
    forward: C,
    #[default(false)]
    no_bias: bool,
}

pub(super) fn define(gradient: &mut Gradient<'_>) -> Result<()> {
    let (definition, has_bias) = (gradient.definition(), gradient.input_count() == 3);
    let to_input = !read_argument(definition, "no_gradient_to_input", Some(false))?;
    let outputs: Vec<_> =
        [Some(1), has_bias.then_some(2), to_input.then_some(0)].into_iter().flatten().map(InGrad).collect();
    let operator = gradient.add(&format!("{}Gradient", definition.kind()), &[In(0), In(1), OutGrad(0)], &outputs)?;
    if !has_bias || definition.argument("no_bias").is_some() {
        operator.arg.push(Argument::new("no_bias", i64::from(!has_bias)));
    }
    Ok(())
}

impl<C: Convolution> Backward<C> {
    /// Where the input's gradient stands among the outputs, if they go that far.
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

    fn run(&self, call: &Call<'_>) -> Result<()> {
        let (x, weights, dy) = (call.input::<f32>(0)?, call.input::<f32>(1)?, call.input::<f32>(2)?);
        let (conv, geometry) = (self.forward.common(), self.forward.resolve(x.shape, weights.shape)?);
        let (order, &ConvGeometry { batch, filter, ref window, .. }) = (conv.window.order, &geometry);
        call.expect_shape(2, &geometry.output)?;
        demitasse_runtime::ensure!(
            !self.no_bias || call.output_count() < 3,
            "no_bias is set, so 2 outputs are the most"
        );

        let (wide, narrow) = if C::TRANSPOSED { (dy.data, x.data) } else { (x.data, dy.data) };
        let (wide, narrow) = (order.images(wide, batch, filter.inputs), order.images(narrow, batch, filter.outputs));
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
    ops.declare_as::<Backward<C>>(format!("{forward}Gradient"), DOC)
        .inputs("X, filter, dY")
        .outputs("dfilter, dbias?, dX?")
        .run(Backward::run)
        .shape(Backward::shape)
        .flops(|op, facts| {
            let products = Dim::from(1 + usize::from(facts.output_count() > op.input_position()));
            Ok(products * flops(op.forward.common(), facts.dims(if C::TRANSPOSED { 0 } else { 2 })?, facts.dims(1)?)?)
        });
}
