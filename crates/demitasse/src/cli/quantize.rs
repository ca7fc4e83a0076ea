//! `demitasse convert --quantize`.

use std::path::{Path, PathBuf};

use clap::Args;
use demitasse_runtime::{Error, Result};
use demitasse_tensor::Tensor;
use serde_json::json;

use super::inputs::{Feeds, InputOptions};
use super::report::{Report, metric, printable, progress_bar, table};
use crate::Model;
use crate::quantize::{LayerSummary, Options, Scheme, Summary, quantize};

/// The number of layers that the text lists.
const MAX_LISTED: usize = 5;

#[derive(Args)]
#[command(next_help_heading = "Quantising, to an ONNX file")]
pub(super) struct Quantizing {
    /// int8, which calibrates on the images or arrays, one example in each file; or float16, which needs none
    #[arg(long = "quantize", id = "quantize", value_name = "TYPE", conflicts_with_all = ["check", "tolerance"])]
    pub scheme: Option<Scheme>,
    /// Leave the layer with these weights in float32; may be repeated
    #[arg(long, value_name = "NAME", requires = "quantize")]
    keep_float: Vec<String>,
    /// Leave this many layers in float32, of those that move the outputs most
    #[arg(long, value_name = "COUNT", default_value_t = 0, requires = "quantize")]
    keep_worst: usize,
    /// Do not measure what each layer costs, which loads the model once for each
    #[arg(long, requires = "quantize", conflicts_with = "keep_worst")]
    no_ranking: bool,
}

/// Made-up inputs of a usual shape.
pub fn invented_inputs(model: &Model) -> Result<Vec<(String, Tensor)>> {
    let mut feeds = Feeds::default();
    feeds.invent_the_rest(model)?;
    Ok(feeds.borrowed().into_iter().map(|(name, tensor)| (name.into(), tensor)).collect())
}

/// One example from each file, with the inputs that the options give. Those alone are one if they come from files.
fn read_examples(model: &Model, inputs: &InputOptions, files: &[PathBuf]) -> Result<Vec<Feeds>> {
    let mut groups: Vec<_> = files.chunks(1).collect();
    if groups.is_empty() && inputs.named_files().next().is_some() {
        groups.push(&[]);
    }
    let bar = progress_bar("reading", groups.len());
    let read = |files: &[PathBuf]| {
        bar.inc(1);
        let feeds = inputs.feeds(model, files)?;
        let Some(missing) = feeds.open(model).first().map(|port| &port.name) else { return Ok(feeds) };
        let error = Error::new(format!("the example has nothing for the input {missing:?}"))
            .help("put all the inputs of one example into an .npz file");
        Err(files.iter().fold(error, |error, file| error.within(file.display())))
    };
    groups.into_iter().map(read).collect()
}

impl Quantizing {
    pub fn execute(
        &self,
        scheme: Scheme,
        model: &Model,
        inputs: &InputOptions,
        files: &[PathBuf],
        opset: i64,
        output: &Path,
    ) -> Result<Report> {
        let feeds = read_examples(model, inputs, files)?;
        let examples: Vec<_> = feeds.iter().map(Feeds::borrowed).collect();
        let mut typical = inputs.feeds(model, &files[..files.len().min(1)])?;
        typical.invent_the_rest(model)?;
        let options = Options {
            scheme,
            opset,
            keep_float: self.keep_float.clone(),
            keep_worst: self.keep_worst,
            ranks_layers: !self.no_ranking,
        };
        let bar = progress_bar("converting", 0);
        let summary = quantize(model, &typical.borrowed(), &examples, &options, output, &|phase, done, total| {
            bar.set_message(phase);
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        })?;
        Ok(Report { text: text(&summary, examples.len()), json: json(&summary) })
    }
}

fn percentage(distance: f64) -> String {
    if distance.is_finite() { format!("{:.3}%", 100.0 * distance) } else { "another shape".into() }
}

fn text(summary: &Summary, examples: usize) -> String {
    let Summary { written, weight_bytes, distances, layers } = summary;
    let mut text: String = written.iter().map(|path| format!("wrote {}\n", path.display())).collect();
    let kept: Vec<_> = layers.iter().filter(|layer| layer.is_float).map(|layer| printable(&layer.name)).collect();
    let [before, after] = weight_bytes.map(metric);
    let count = layers.len() - kept.len();
    text += &format!("{count} of {} layers are quantised; the weights went from {before}B to {after}B\n", layers.len());
    if !kept.is_empty() {
        text += &format!("left in float32: {}\n", kept.join(", "));
    }
    if !distances.is_empty() {
        let rows: Vec<_> = distances.iter().map(|(name, gap)| vec![format!("{name:?}"), percentage(*gap)]).collect();
        let which = if examples == 1 { "the example".into() } else { format!("the {examples} examples") };
        text += &format!("on {which}, as a share of their norms, the outputs moved by\n{}", table("<>", &rows));
    }
    let row = |layer: &LayerSummary| Some(vec![layer.name.clone(), layer.kind.clone(), percentage(layer.distance?)]);
    let rows: Vec<_> = layers.iter().filter_map(row).take(MAX_LISTED).collect();
    if !rows.is_empty() {
        text += &format!("quantised alone, these layers move them most\n{}", table("<<>", &rows));
        text += "--keep-float NAME or --keep-worst COUNT leaves layers in float32\n";
    }
    text
}

fn json(summary: &Summary) -> serde_json::Value {
    let layer = |layer: &LayerSummary| {
        let LayerSummary { name, kind, distance, is_float } = layer;
        json!({ "name": name, "type": kind, "distance": distance, "is_float": is_float })
    };
    json!({
        "written": Vec::from_iter(summary.written.iter().map(|path| path.display().to_string())),
        "weight_bytes": { "before": summary.weight_bytes[0], "after": summary.weight_bytes[1] },
        "distances": summary.distances.iter().cloned().collect::<serde_json::Value>(),
        "layers": Vec::from_iter(summary.layers.iter().map(layer)),
    })
}
