//! A rule for each type of layer.

mod arithmetic;
mod movement;
mod products;

use demitasse_runtime::Result;

use crate::fields::Fields;
use crate::layer::Layer;

/// How one type of layer is translated.
pub(crate) struct Rule {
    kind: &'static str,
    /// The field of the layer that holds its settings.
    settings: &'static str,
    translate: fn(&mut Layer<'_>, &Fields) -> Result<()>,
}

const fn rule(
    kind: &'static str,
    settings: &'static str,
    translate: fn(&mut Layer<'_>, &Fields) -> Result<()>,
) -> Rule {
    Rule { kind, settings, translate }
}

const RULES: &[Rule] = &[
    rule("AbsVal", "", |layer, _| arithmetic::unary(layer, "Abs")),
    rule("Accuracy", "accuracy_param", arithmetic::accuracy),
    rule("BatchNorm", "batch_norm_param", arithmetic::batch_norm),
    rule("Bias", "bias_param", arithmetic::bias),
    rule("Concat", "concat_param", movement::concat),
    rule("Convolution", "convolution_param", |layer, settings| products::convolution(layer, settings, "Conv")),
    rule("Crop", "crop_param", movement::crop),
    rule("Data", "", data),
    rule("Deconvolution", "convolution_param", |layer, settings| {
        products::convolution(layer, settings, "ConvTranspose")
    }),
    rule("Dropout", "dropout_param", arithmetic::dropout),
    rule("ELU", "elu_param", arithmetic::elu),
    rule("Eltwise", "eltwise_param", arithmetic::eltwise),
    rule("Flatten", "flatten_param", movement::flatten),
    rule("ImageData", "", data),
    rule("InnerProduct", "inner_product_param", products::inner_product),
    rule("Input", "input_param", input),
    rule("LRN", "lrn_param", arithmetic::lrn),
    rule("MemoryData", "", data),
    rule("PReLU", "prelu_param", arithmetic::prelu),
    rule("Pooling", "pooling_param", products::pooling),
    rule("Power", "power_param", arithmetic::power),
    rule("ROIPooling", "roi_pooling_param", products::roi_pooling),
    rule("ReLU", "relu_param", arithmetic::relu),
    rule("Reshape", "reshape_param", movement::reshape),
    rule("Scale", "scale_param", arithmetic::scale),
    rule("Sigmoid", "sigmoid_param", |layer, _| arithmetic::unary(layer, "Sigmoid")),
    rule("Silence", "", |_, _| Ok(())),
    rule("Slice", "slice_param", movement::slice),
    rule("Softmax", "softmax_param", arithmetic::softmax),
    rule("SoftmaxWithLoss", "", arithmetic::softmax_with_loss),
    rule("Split", "", movement::split),
    rule("TanH", "tanh_param", |layer, _| arithmetic::unary(layer, "Tanh")),
];

/// The types of layer that can be translated.
pub fn layer_types() -> Vec<&'static str> {
    RULES.iter().map(|rule| rule.kind).collect()
}

pub(crate) fn find(kind: &str) -> Option<&'static Rule> {
    RULES.iter().find(|rule| rule.kind == kind)
}

/// Today's name for a type of the old format, which writes `INNER_PRODUCT` for `InnerProduct`.
pub(crate) fn current_name(old: &str) -> String {
    let joined = old.replace("SOFTMAX_LOSS", "SOFTMAX_WITH_LOSS").replace('_', "");
    RULES.iter().find(|rule| rule.kind.eq_ignore_ascii_case(&joined)).map_or(old, |rule| rule.kind).into()
}

impl Rule {
    pub fn apply(&self, layer: &mut Layer<'_>) -> Result<()> {
        let settings = layer.fields.message(self.settings)?;
        (self.translate)(layer, &settings)?;
        settings.finish()?;
        layer.fields.finish()
    }
}

/// The shapes in a repeated field of `BlobShape`.
pub(crate) fn shapes(fields: &Fields, name: &str) -> Result<Vec<Vec<usize>>> {
    fields.messages(name)?.iter().map(|shape| shape.all("dim")).collect()
}

fn input(layer: &mut Layer<'_>, settings: &Fields) -> Result<()> {
    let shapes = shapes(settings, "shape")?;
    for (position, top) in layer.tops.iter().enumerate() {
        layer.net.add_input(top, shapes.get(position).or(shapes.first()).cloned(), true);
    }
    Ok(())
}

/// The tops of a layer that reads a data set are inputs. The caller feeds what that layer would have given.
fn data(layer: &mut Layer<'_>, _: &Fields) -> Result<()> {
    for (position, top) in layer.tops.iter().enumerate() {
        layer.net.add_input(top, None, position == 0);
    }
    layer.fields.ignore_the_rest();
    Ok(())
}
