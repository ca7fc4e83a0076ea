//! Writes a model as an ONNX file with narrow weights, and measures what that costs.

mod balance;
mod calibration;
mod equalize;
mod float16;
mod folding;
mod int8;
mod layers;
mod net;
mod weights;

use std::path::{Path, PathBuf};
use std::str::FromStr;

use demitasse_onnx::Dialect;
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::Tensor;

use self::float16::Float16;
use self::int8::Int8;
use self::net::Net;
use crate::{Model, writing};

/// The most examples that each layer's own cost is measured on.
const MAX_RANKING_EXAMPLES: usize = 4;

/// The inputs of one run.
pub type Example<'a> = Vec<(&'a str, Tensor)>;

/// Hears the name of a phase, and how many of how many of its steps are done.
pub type Progress<'a> = &'a dyn Fn(&'static str, usize, usize);

/// What the weights become.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Signed bytes with a scale for each output channel. Activations become unsigned bytes.
    Int8,
    /// The arithmetic stays in float32.
    Float16,
}

impl FromStr for Scheme {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "int8" => Ok(Self::Int8),
            "float16" => Ok(Self::Float16),
            _ => Err(format!("a model cannot be quantised to {name:?}, only to int8 or float16")),
        }
    }
}

/// How to quantise.
pub struct Options {
    /// What the weights become.
    pub scheme: Scheme,
    /// The version of ONNX's operator set.
    pub opset: i64,
    /// The names of layers that stay in float32.
    pub keep_float: Vec<String>,
    /// How many more layers stay in float32, of those that cost most.
    pub keep_worst: usize,
    /// Whether to measure each layer's cost even if `keep_worst` does not need it.
    pub ranks_layers: bool,
}

/// What became of one layer.
pub struct LayerSummary {
    /// The name of its weights.
    pub name: String,
    /// Its type of ONNX node.
    pub kind: String,
    /// How far the outputs move if this layer alone is quantised, if that was measured.
    pub distance: Option<f64>,
    /// Whether it stayed in float32.
    pub is_float: bool,
}

/// The result of quantising. A distance is the norm of a difference over the norm of the float result.
pub struct Summary {
    /// The files that were written.
    pub written: Vec<PathBuf>,
    /// The size of the weights before and after.
    pub weight_bytes: [usize; 2],
    /// How far each output moved on the examples. There are none without examples.
    pub distances: Vec<(String, f64)>,
    /// The costliest first, or in the model's order if they were not measured.
    pub layers: Vec<LayerSummary>,
}

/// Narrows any choice of a net's layers.
trait Narrower {
    /// The positions of the layers' nodes, each with the wire of its weights.
    fn layers(&self) -> Vec<(usize, usize)>;
    /// The net in which the layers that are `chosen` are narrow.
    fn narrowed(&self, chosen: &[bool]) -> Result<Net>;
}

/// Writes `model` to `path`. `shapes` has an input of a typical shape for each name, and `examples` real data.
pub fn quantize(
    model: &Model,
    shapes: &Example<'_>,
    examples: &[Example<'_>],
    options: &Options,
    path: &Path,
    progress: Progress<'_>,
) -> Result<Summary> {
    if examples.is_empty() {
        ensure!(options.scheme != Scheme::Int8, "int8 needs examples of real inputs to calibrate on");
        ensure!(options.keep_worst == 0, "finding the layers that cost most needs examples of real inputs");
    }
    let mut net = Net::new(model.0.lower(shapes, Dialect::Onnx(options.opset))?, model.0.threads());
    let float_bytes = net.weight_bytes();
    folding::fold_constants(&mut net, shapes)?;
    if options.scheme == Scheme::Int8 {
        folding::fold_norms(&mut net)?;
        equalize::equalize(&mut net, examples, progress)?;
    }
    let narrower: Box<dyn Narrower> = match options.scheme {
        Scheme::Int8 => Box::new(Int8::new(&net, examples, progress)?),
        Scheme::Float16 => Box::new(Float16::new(&net)),
    };
    let mut layers = describe_layers(&net, &*narrower, &options.keep_float)?;

    let mut order: Vec<_> = (0..layers.len()).collect();
    if !examples.is_empty() && (options.ranks_layers || options.keep_worst > 0) {
        let examples = &examples[..examples.len().min(MAX_RANKING_EXAMPLES)];
        let costs = measure_layers(&net, &*narrower, examples, progress)?;
        order.sort_by(|&a, &b| costs[b].total_cmp(&costs[a]));
        layers.iter_mut().zip(costs).for_each(|(layer, cost)| layer.distance = Some(cost));
    }
    let worst: Vec<_> = order.iter().filter(|&&layer| !layers[layer].is_float).take(options.keep_worst).collect();
    worst.into_iter().for_each(|&layer| layers[layer].is_float = true);

    let chosen: Vec<_> = layers.iter().map(|layer| !layer.is_float).collect();
    let narrow = narrower.narrowed(&chosen)?;
    let distances = if examples.is_empty() { Vec::new() } else { compare(&net, &narrow, examples, progress)? };
    layers.sort_by(|a, b| b.distance.unwrap_or_default().total_cmp(&a.distance.unwrap_or_default()));
    Ok(Summary {
        written: writing::onnx(&narrow.lowered(), path)?,
        weight_bytes: [float_bytes, narrow.weight_bytes()],
        distances: net.outputs.iter().map(|output| output.name.clone()).zip(distances).collect(),
        layers,
    })
}

fn describe_layers(net: &Net, narrower: &dyn Narrower, keep_float: &[String]) -> Result<Vec<LayerSummary>> {
    let describe = |(position, weights): (usize, usize)| {
        let node = &net.nodes[position];
        let name = net.blobs[weights].clone().or_else(|| net.blobs[node.outputs[0]].clone());
        let name = name.unwrap_or_else(|| format!("{}_{position}", node.kind));
        LayerSummary { is_float: keep_float.contains(&name), name, kind: node.kind.clone(), distance: None }
    };
    let layers: Vec<_> = narrower.layers().into_iter().map(describe).collect();
    ensure!(!layers.is_empty(), "the model has no layer with float32 weights that can be quantised");
    if let Some(name) = keep_float.iter().find(|name| layers.iter().all(|layer| layer.name != **name)) {
        let error = Error::new(format!("the model has no layer whose weights are {name:?}"));
        return Err(error.suggest(name, layers.iter().map(|layer| &layer.name)));
    }
    Ok(layers)
}

/// For each layer, the largest distance of any output if only that layer is narrow.
fn measure_layers(
    net: &Net,
    narrower: &dyn Narrower,
    examples: &[Example<'_>],
    progress: Progress<'_>,
) -> Result<Vec<f64>> {
    let float = net.compile()?;
    let wanted = examples.iter().map(|example| float.0.run(example, None)).collect::<Result<Vec<_>>>()?;
    drop(float);
    let count = narrower.layers().len();
    let mut costs = Vec::new();
    for layer in 0..count {
        progress("ranking layers", layer, count);
        let chosen: Vec<_> = (0..count).map(|each| each == layer).collect();
        let narrow = narrower.narrowed(&chosen)?.compile()?;
        let mut distances = Distances::new(net.outputs.len());
        for (example, wanted) in examples.iter().zip(&wanted) {
            distances.add(&narrow.0.run(example, None)?, wanted);
        }
        costs.push(distances.finish().into_iter().fold(0.0, f64::max));
    }
    Ok(costs)
}

/// The distance of each output.
fn compare(float: &Net, narrow: &Net, examples: &[Example<'_>], progress: Progress<'_>) -> Result<Vec<f64>> {
    let mut distances = Distances::new(float.outputs.len());
    let float = float.compile()?;
    let narrow = narrow.compile()?;
    for (done, example) in examples.iter().enumerate() {
        progress("comparing", done, examples.len());
        distances.add(&narrow.0.run(example, None)?, &float.0.run(example, None)?);
    }
    Ok(distances.finish())
}

/// For each output, the sums of the squares of the differences and of the float results.
struct Distances(Vec<[f64; 2]>);

impl Distances {
    fn new(outputs: usize) -> Self {
        Self(vec![[0.0; 2]; outputs])
    }

    /// Results of another shape, such as a detector's with one more box, are infinitely far.
    fn add(&mut self, found: &[Tensor], wanted: &[Tensor]) {
        for ([error, norm], (found, wanted)) in self.0.iter_mut().zip(found.iter().zip(wanted)) {
            match (found.to_f64s(), wanted.to_f64s()) {
                (Ok(a), Ok(b)) if found.shape() == wanted.shape() => {
                    for (a, b) in a.into_iter().zip(b).filter(|(_, b)| b.is_finite()) {
                        *error += if a.is_nan() { f64::INFINITY } else { (a - b) * (a - b) };
                        *norm += b * b;
                    }
                }
                _ if found == wanted => {}
                _ => *error = f64::INFINITY,
            }
        }
    }

    fn finish(self) -> Vec<f64> {
        self.0.into_iter().map(|[error, norm]| (error / norm.max(f64::MIN_POSITIVE)).sqrt()).collect()
    }
}
