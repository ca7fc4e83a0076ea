//! Translates a whole net, layer by layer.

use std::collections::{BTreeSet, HashMap};

use demitasse_proto::caffe::NetParameter;
use demitasse_proto::{NetDef, OperatorDef, TextMessage};
use demitasse_runtime::{Error, Fact, Result, ensure, interrupt};
use demitasse_tensor::{DType, Dim, Dims, Tensor};

use crate::State;
use crate::fields::Fields;
use crate::layer::{Layer, NetBuilder};
use crate::layers::{self, shapes};

/// The type of the operator that stands for a layer of one of [`Options::custom_types`].
///
/// Its argument `index` is the layer's position in the file.
pub const CUSTOM_LAYER: &str = "CaffeLayer";

/// How to translate.
#[derive(Default)]
pub struct Options {
    /// Which layers are part of the net.
    pub state: State,
    /// Whether dropout and batch norm should go on training.
    pub keeps_training: bool,
    /// Whether poolings state their pads, and not `legacy_pad`.
    pub explicit_pads: bool,
    /// The types of layer that the caller translates.
    pub custom_types: Vec<String>,
}

/// A Caffe 1 model as a Caffe2 net.
#[allow(missing_docs)]
pub struct Translated {
    pub net: NetDef,
    pub weights: Vec<(String, Tensor)>,
    /// Each input, with its shape if the file states one.
    pub inputs: Vec<(String, Option<Vec<usize>>)>,
}

/// What is read of a layer before its rule is.
struct Header {
    index: usize,
    name: String,
    kind: String,
    bottoms: Vec<String>,
    tops: Vec<String>,
    fields: Fields,
}

fn headers(net: &Fields, state: &State) -> Result<Vec<Header>> {
    let mut layers = net.messages("layers")?;
    let is_old = !layers.is_empty();
    layers.extend(net.messages("layer")?);
    let mut headers = Vec::new();
    for (index, fields) in layers.into_iter().enumerate() {
        if !fields.messages("layer")?.is_empty() {
            return Err(Error::unsupported(
                "its layers are in the format of 2013, with a `layer` inside each `layers`",
            )
            .help("Caffe's upgrade_net_proto_text writes it anew"));
        }
        let read = || -> Result<_> {
            let kind: String = fields.required("type")?;
            let kind = if is_old { layers::current_name(&kind) } else { kind };
            let name = fields.get("name", String::new())?;
            let (bottoms, tops) = (fields.all("bottom")?, fields.all("top")?);
            Ok(state.includes(&fields)?.then_some(Header { index, name, kind, bottoms, tops, fields }))
        };
        headers.extend(read().map_err(|error| error.within(format!("layer {index}")))?);
    }
    Ok(headers)
}

/// Adds the inputs that the net states outside its layers.
fn add_declared_inputs(net: &Fields, builder: &mut NetBuilder) -> Result<()> {
    let names: Vec<String> = net.all("input")?;
    let mut given = shapes(net, "input_shape")?;
    given.extend(net.all::<usize>("input_dim")?.chunks(4).map(Vec::from));
    ensure!(
        given.is_empty() || given.len() == names.len(),
        "there are {} shapes for the inputs {names:?}",
        given.len()
    );
    for (position, name) in names.iter().enumerate() {
        builder.add_input(name, given.get(position).cloned(), true);
    }
    Ok(())
}

/// Translates the net of a `.prototxt`, with the weights of a `.caffemodel`. An error lists all unsupported layers.
pub fn translate(definition: TextMessage, trained: NetParameter, options: &Options) -> Result<Translated> {
    let net = Fields::from(definition);
    let name = net.optional("name")?;
    let headers = headers(&net, &options.state)?;
    let is_unsupported = |kind: &&String| layers::find(kind).is_none() && !options.custom_types.contains(kind);
    let unsupported: BTreeSet<_> = headers.iter().map(|header| &header.kind).filter(is_unsupported).collect();
    if !unsupported.is_empty() {
        return Err(Error::unsupported(format!("these types of Caffe layer are not supported: {unsupported:?}")));
    }

    let mut builder = NetBuilder::default();
    add_declared_inputs(&net, &mut builder)?;
    builder.taken_names.extend(headers.iter().flat_map(|header| &header.tops).chain(builder.facts.keys()).cloned());
    let mut trained: HashMap<_, _> = trained.into_weights().collect();
    // Caffe's outputs are the tops that no later layer reads. Each is kept with the position of its layer.
    let mut unread = HashMap::new();
    for Header { index, name, kind, bottoms, tops, fields } in headers {
        interrupt::current().check()?;
        let place = format!("the {kind} layer {name:?}");
        if let Some(missing) = bottoms.iter().find(|bottom| !builder.facts.contains_key(*bottom)) {
            let error = Error::new(format!("no earlier layer writes its bottom {missing:?}"));
            return Err(error.suggest(missing, builder.facts.keys()).within(place));
        }
        bottoms.iter().for_each(|bottom| _ = unread.remove(bottom));
        unread.extend(tops.iter().enumerate().map(|(position, top)| (top.clone(), (index, position))));
        let Some(rule) = layers::find(&kind).filter(|_| !options.custom_types.contains(&kind)) else {
            // Most layers keep the rank, which is all that later rules need.
            let rank = bottoms.first().and_then(|bottom| Some(builder.facts[bottom].dims.as_ref()?.len()));
            let dims = rank.map(|rank| Dims::from_elem(Dim::UNKNOWN, rank));
            let fact = Fact { dtype: Some(DType::F32), dims, ..Fact::default() };
            builder.facts.extend(tops.iter().map(|top| (top.clone(), fact.clone())));
            builder.operators.push(OperatorDef::new(CUSTOM_LAYER, bottoms, tops).with("index", index));
            continue;
        };
        let blobs = trained.remove(&name).unwrap_or_default();
        let (is_test, explicit_pads) = (!options.keeps_training, options.explicit_pads);
        let mut layer = Layer { net: &mut builder, name, bottoms, tops, fields, blobs, is_test, explicit_pads };
        rule.apply(&mut layer).map_err(|error| error.within(place))?;
    }

    let NetBuilder { operators, weights, inputs, .. } = builder;
    inputs.iter().for_each(|(name, _)| _ = unread.remove(name));
    let mut external_output: Vec<_> = unread.keys().cloned().collect();
    external_output.sort_by_key(|name| unread[name]);
    let external_input =
        inputs.iter().map(|input| &input.0).chain(weights.iter().map(|weight| &weight.0)).cloned().collect();
    let net = NetDef { name, op: operators, external_input, external_output, ..NetDef::default() };
    Ok(Translated { net, weights, inputs })
}

impl Translated {
    /// The operator that gives a lone input its declared shape, for one image. A model then tells that shape.
    pub fn placeholder(&self) -> Option<OperatorDef> {
        let [(name, Some(shape))] = self.inputs.as_slice() else { return None };
        let shape: Vec<_> = [1].into_iter().chain(shape.iter().copied().skip(1)).collect();
        Some(OperatorDef::new("ConstantFill", [""; 0], [name]).with("shape", shape))
    }
}
