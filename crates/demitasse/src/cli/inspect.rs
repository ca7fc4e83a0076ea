//! `demitasse inspect`.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use clap::Args;
use demitasse_compiler::RegionOutline;
use demitasse_formats::NetFiles;
use demitasse_graph::ssa::free_inputs;
use demitasse_proto::{NetDef, OperatorDef};
use demitasse_runtime::{Result, nearest};
use serde_json::{Value, json};

use super::report::{Report, metric, port_json, printable, table};
use super::{Subject, plan};
use crate::loader::{file_error, read_weights};
use crate::source::ModelSource;

#[derive(Args)]
pub(super) struct Inspect {
    #[command(flatten)]
    subject: Subject,
    /// Also show how it will run: the regions, and the steps of each
    #[arg(long)]
    plan: bool,
}

/// What the files say by themselves, even where the model cannot be loaded.
#[derive(Default)]
struct Census {
    /// How often the predict net uses each type.
    operators: BTreeMap<String, usize>,
    /// The types in either net that Demitasse lacks.
    unsupported: BTreeMap<String, usize>,
    /// The elements of each blob that the init net fills.
    filled: BTreeMap<String, usize>,
}

impl Census {
    fn of(source: &ModelSource, predict: &NetDef) -> Result<Self> {
        let mut census = Self::default();
        predict.op.iter().for_each(|operator| census.count(operator, true));
        let files = match source {
            ModelSource::Nets(files) => files,
            ModelSource::Onnx(_, imported) => {
                census.filled.extend(imported.weights().map(|(name, tensor)| (name.into(), tensor.len())));
                return Ok(census);
            }
            ModelSource::Caffe(.., translated) => {
                census.filled.extend(translated.weights.iter().map(|(name, tensor)| (name.clone(), tensor.len())));
                return Ok(census);
            }
        };
        let init = files.init.as_ref().map(|init| init.open()).transpose().map_err(file_error)?;
        for operator in init.into_iter().flat_map(|(_, operators)| operators) {
            let operator = operator.map_err(file_error)?;
            census.count(&operator, false);
            let sizes = operator.argument("shape").map(|shape| {
                shape.ints.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(0) as usize))
            });
            census.filled.extend(operator.output.into_iter().map(|name| (name, sizes.unwrap_or(1))));
        }
        let weights = files.weights.as_ref().map(read_weights).transpose()?;
        census.filled.extend(weights.into_iter().flatten().map(|(name, tensor)| (name, tensor.len())));
        Ok(census)
    }

    fn count(&mut self, operator: &OperatorDef, in_predict_net: bool) {
        if in_predict_net {
            *self.operators.entry(operator.kind().into()).or_default() += 1;
        }
        if demitasse_ops::registry().find(operator.kind()).is_none() {
            *self.unsupported.entry(operator.kind().into()).or_default() += 1;
        }
        let nets = operator.arg.iter().flat_map(|argument| argument.n.as_deref().into_iter().chain(&argument.nets));
        nets.flat_map(|net| &net.op).for_each(|inner| self.count(inner, in_predict_net));
    }
}

/// The inputs or the outputs, as lines and as JSON.
type Listing = (Vec<String>, Vec<Value>);

struct Signature {
    input_names: HashSet<String>,
    inputs: Listing,
    outputs: Listing,
    /// With the inputs that they are for.
    flops: Result<(usize, Vec<String>), String>,
    /// The regions, if they were asked for.
    plan: Option<Vec<RegionOutline>>,
}

impl Inspect {
    pub fn execute(&self) -> Result<Report> {
        let (files, data) = self.subject.find()?;
        let (predict, paths) = match &files {
            ModelSource::Nets(NetFiles { init, predict, .. }) => {
                (predict.decode().map_err(file_error)?, [init.as_ref().map(|init| &init.path), Some(&predict.path)])
            }
            ModelSource::Onnx(path, imported) => (imported.to_net(), [None, Some(path)]),
            ModelSource::Caffe(path, weights, translated) => (translated.net.clone(), [weights.as_ref(), Some(path)]),
        };
        let census = Census::of(&files, &predict)?;
        let paths = paths.map(|path| Some(path?.display().to_string()));
        let signature = if census.unsupported.is_empty() || self.plan {
            self.loaded(files, &data)?
        } else {
            declared(&predict, &census)
        };
        let weights = census.filled.iter().filter(|(name, _)| !signature.input_names.contains(*name));
        let parameters = weights.fold(0, |total: usize, (_, &count)| total.saturating_add(count));

        let flops = match &signature.flops {
            Ok((flops, inputs)) => format!("{} for {}", metric(*flops), inputs.join(", ")),
            Err(reason) => format!("not known: {reason}"),
        };
        let mut rows = vec![
            vec!["predict net".into(), paths[1].clone().unwrap_or_default()],
            vec!["init net".into(), paths[0].clone().unwrap_or("none".into())],
        ];
        for (title, (lines, _)) in [("input", &signature.inputs), ("output", &signature.outputs)] {
            rows.extend(lines.iter().map(|line| vec![title.into(), line.clone()]));
        }
        rows.extend([vec!["parameters".into(), metric(parameters)], vec!["FLOPs".into(), flops]]);
        let mut counts: Vec<_> = census.operators.iter().collect();
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        let counts: Vec<_> = counts.into_iter().map(|(kind, count)| vec![count.to_string(), kind.clone()]).collect();
        let mut text = format!(
            "{}\n{}\noperators\n{}",
            printable(predict.name.as_deref().unwrap_or("model")),
            table("<<", &rows),
            table("><", &counts)
        );
        if !census.unsupported.is_empty() {
            let hint = |kind: &str| {
                nearest(kind, demitasse_ops::registry().names()).map(|name| format!("(the nearest is {name})"))
            };
            let rows = census
                .unsupported
                .iter()
                .map(|(kind, count)| vec![count.to_string(), kind.clone(), hint(kind).unwrap_or_default()]);
            text += &format!("\nnot supported\n{}", table("><<", &rows.collect::<Vec<_>>()));
        }
        let mut json = json!({
            "name": predict.name,
            "init_net": paths[0],
            "predict_net": paths[1],
            "inputs": signature.inputs.1,
            "outputs": signature.outputs.1,
            "parameters": parameters,
            "flops": signature.flops.ok().map(|(flops, _)| flops),
            "operators": census.operators,
            "unsupported": census.unsupported,
        });
        if let Some(regions) = &signature.plan {
            text += &format!("\nplan\n{}", plan::text(regions));
            json["plan"] = plan::json(regions);
        }
        Ok(Report { text, json })
    }

    fn loaded(&self, files: ModelSource, data: &[PathBuf]) -> Result<Signature> {
        let model = self.subject.load(files)?;
        let mut feeds = self.subject.inputs.feeds(&model, data)?;
        let all_given = feeds.open(&model).is_empty();
        let analysis = match feeds.invent_the_rest(&model).and_then(|()| model.0.analyze(&feeds.borrowed())) {
            Err(error) if all_given => return Err(error),
            analysis => analysis,
        };
        let outline = || {
            let outline = model.0.outline(&feeds.borrowed());
            outline.map_err(|error| if all_given { error } else { error.help("give the inputs' shapes with --shape") })
        };
        let plan = self.plan.then(outline).transpose()?;
        let outputs = analysis.as_ref().ok().filter(|_| all_given).map_or(model.outputs(), |(outputs, _)| outputs);
        let list = |ports: &[crate::Port]| ports.iter().map(|port| (port.to_string(), port_json(port))).unzip();
        let examples =
            feeds.borrowed().into_iter().map(|(name, tensor)| format!("{name:?} {:?}", tensor.shape())).collect();
        Ok(Signature {
            input_names: model.inputs().iter().map(|port| port.name.clone()).collect(),
            inputs: list(model.inputs()),
            outputs: list(outputs),
            flops: analysis
                .map(|(_, flops)| (flops, examples))
                .map_err(|_| "give the inputs' shapes with --shape".into()),
            plan,
        })
    }
}

/// The signature of a model that cannot be loaded, as far as names alone tell it.
fn declared(predict: &NetDef, census: &Census) -> Signature {
    let inputs: Vec<_> = free_inputs(&predict.op)
        .into_iter()
        .filter(|name| census.filled.get(*name).is_none_or(|&count| count <= 1))
        .collect();
    let last = predict.op.last().map(|operator| &operator.output).filter(|_| predict.external_output.is_empty());
    let outputs: Vec<_> = last.unwrap_or(&predict.external_output).iter().map(String::as_str).collect();
    let list = |names: &[&str]| {
        names.iter().map(|name| (format!("{name:?}"), json!({ "name": name, "dtype": null, "shape": null }))).unzip()
    };
    Signature {
        input_names: inputs.iter().map(|&name| name.into()).collect(),
        inputs: list(&inputs),
        outputs: list(&outputs),
        flops: Err("some operators are not supported".into()),
        plan: None,
    }
}
