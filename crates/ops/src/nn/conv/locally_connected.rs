//! Locally connected layers: convolutions with other weights at each position.

use demitasse_kernels::math::{axpy, dot};
use demitasse_kernels::parallel_chunks_mut;
use demitasse_runtime::Port::{In, InGrad, OutGrad};
use demitasse_runtime::{Call, Gradient, Registry, Result, ensure};
use demitasse_tensor::{DType, Dim, Dims, Extents};

use crate::nn::patches::Unfolding;

impl Unfolding {
    /// The shapes of a locally connected layer's result and bias. The weights are `[positions..., outputs, patch...]`.
    fn layer_dims(&self, images: &[Dim], weights: &[Dim]) -> Result<(Dims, Dims)> {
        let (_, channels, spatial) = self.window.order.split(images)?;
        let (kernels, slides) = self.slides(spatial.len())?;
        let outputs = weights.get(spatial.len()).copied().unwrap_or(Dim::UNKNOWN);
        let mut wanted = slides.output(spatial)?;
        wanted.extend(self.window.order.join(outputs, channels, kernels.dims()));
        let fits = weights.len() == wanted.len() && weights.iter().zip(&wanted).all(|(a, &b)| a.may_equal(b));
        ensure!(fits, "the weights have the shape {weights:?}, but {wanted:?} is wanted");
        Ok((self.output_dims(images, Some(outputs))?, weights[..=spatial.len()].into()))
    }

    fn layer(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let patches = self.patches(call.shape(0)?)?;
        let (dims, bias_dims) = self.layer_dims(call.dims(0)?, call.dims(1)?)?;
        let bias = call.optional_input::<f32>(2)?;
        bias.iter().try_for_each(|_| call.expect_shape(2, &bias_dims))?;
        let size = patches.size();
        let count = patches.count();
        let outputs = weights.shape[x.shape.len() - 2];
        parallel_chunks_mut(call.output::<f32>(0, dims)?, outputs * count, weights.len(), |images, y| {
            let mut values = vec![0.0; size];
            for (image, y) in images.zip(y.chunks_mut(outputs * count)) {
                for patch in 0..count {
                    patches.read(&x[image * patches.image_size()..], patch, &mut values);
                    for (output, unit) in (patch * outputs..).take(outputs).enumerate() {
                        let sum = dot(&values, &weights[unit * size..][..size]);
                        y[patches.place((output, outputs), (patch, count))] =
                            sum + bias.as_ref().map_or(0.0, |bias| bias[unit]);
                    }
                }
            }
        });
        Ok(())
    }

    fn layer_backward(&self, call: &Call<'_>) -> Result<()> {
        let x = call.input::<f32>(0)?;
        let weights = call.input::<f32>(1)?;
        let patches = self.patches(call.shape(0)?)?;
        let (dims, bias_dims) = self.layer_dims(call.dims(0)?, call.dims(1)?)?;
        let dy = call.input::<f32>(2)?;
        call.expect_shape(2, dims)?;
        let dweights = call.output::<f32>(0, weights.shape)?;
        let mut dbias = if self.no_bias { None } else { Some(call.output::<f32>(1, bias_dims)?) };
        let mut dx = call.optional_output::<f32>(2 - usize::from(self.no_bias), x.shape)?;
        dweights.fill(0.0);
        dbias.iter_mut().chain(&mut dx).for_each(|total| total.fill(0.0));
        let size = patches.size();
        let count = patches.count();
        let outputs = weights.shape[x.shape.len() - 2];
        let (mut values, mut slopes) = (vec![0.0; size], vec![0.0; size]);
        for (image, patch) in (0..x.shape[0] * count).map(|index| (index / count, index % count)) {
            let start = image * patches.image_size();
            patches.read(&x[start..], patch, &mut values);
            slopes.fill(0.0);
            for (output, unit) in (patch * outputs..).take(outputs).enumerate() {
                let dy = dy[image * outputs * count + patches.place((output, outputs), (patch, count))];
                axpy(dy, &values, &mut dweights[unit * size..][..size]);
                axpy(dy, &weights[unit * size..][..size], &mut slopes);
                dbias.iter_mut().for_each(|dbias| dbias[unit] += dy);
            }
            dx.iter_mut().for_each(|dx| patches.visit(patch, |inner, outer| dx[start + outer] += slopes[inner]));
        }
        Ok(())
    }
}

fn layer_gradient(gradient: &mut Gradient<'_>) -> Result<()> {
    let has_bias = gradient.input_count() > 2;
    let kind = format!("{}Gradient", gradient.definition().kind());
    let served = [(1, true), (2, has_bias), (0, !gradient.arguments::<Unfolding>()?.no_gradient_to_input)];
    let outputs: Vec<_> = served.iter().filter(|entry| entry.1).map(|entry| InGrad(entry.0)).collect();
    let operator = gradient.add(&kind, &[In(0), In(1), OutGrad(0)], &outputs)?;
    operator.arg.extend((!has_bias).then(|| demitasse_proto::Argument::new("no_bias", true)));
    Ok(())
}

pub(super) fn register(ops: &Registry) {
    let layer = |name: &str| {
        ops.declare_as::<Unfolding>(
            format!("{name}Gradient"),
            "The gradients of the weights, the bias and the images.",
        )
        .inputs("X, filter, dY")
        .outputs("dfilter, dbias?, dX?")
        .run(Unfolding::layer_backward)
        .shape(|op, facts| {
            facts.set_like(0, 1)?;
            facts.set_like(2 - usize::from(op.no_bias), 0)?;
            if op.no_bias { Ok(()) } else { facts.set(1, DType::F32, op.layer_dims(facts.dims(0)?, facts.dims(1)?)?.1) }
        });
        ops.declare_as::<Unfolding>(
            name,
            "A locally connected layer: a convolution with other weights at each position.",
        )
        .inputs("X, filter, bias?")
        .run(Unfolding::layer)
        .shape(|op, facts| facts.set(0, DType::F32, op.layer_dims(facts.dims(0)?, facts.dims(1)?)?.0))
        .gradient(layer_gradient)
    };
    layer("LC").example(|e| e.floats(&[2, 2, 3, 2]).floats(&[2, 1, 2, 2, 2, 2]).floats(&[2, 1, 2]).with("kernel", 2));
    layer("LC1D").example(|e| e.floats(&[2, 2, 3]).floats(&[4, 1, 2, 2]).with("kernels", [2]).with("pads", [1, 1]));
    layer("LC2D")
        .example(|e| e.floats(&[1, 2, 3, 3]).floats(&[1, 2, 2, 2, 2, 3]).with("kernel", 2).with("order", "NHWC"));
    layer("LC3D").example(|e| e.floats(&[1, 1, 2, 2, 3]).floats(&[1, 1, 2, 2, 1, 2, 2, 2]).with("kernels", [2, 2, 2]));
}
