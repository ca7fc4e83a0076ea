//! `demitasse inspect`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::Args;
use demitasse_compiler::RegionOutline;
use demitasse_formats::Draft;
use demitasse_runtime::{Error, ErrorKind, Fact, Result, ensure, nearest};
use serde_json::{Value, json};

use super::census::{Census, volume};
use super::report::{Report, folded, metric, port_json, printable, spinner, table};
use super::weights::LoneWeights;
use super::{Subject, drawing, plan};
use crate::loader::file_error;
use crate::{Model, Port};

/// A value of the metadata can be a whole alphabet, so the text shows only its start.
const MAX_METADATA_LETTERS: usize = 60;

#[derive(Args)]
pub(super) struct Inspect {
    #[command(flatten)]
    subject: Subject,
    /// Also show how it will run: the regions, and the steps of each
    #[arg(long)]
    plan: bool,
    /// Draw the net, with its shapes, into this SVG file
    #[arg(long, value_name = "FILE")]
    graph: Option<PathBuf>,
}

/// What loading the model adds to its [`Census`].
#[derive(Default)]
struct Analysis {
    inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// The count, and the inputs that it is for.
    flops: Option<(usize, String)>,
    /// The regions, if they were asked for.
    plan: Option<Vec<RegionOutline>>,
    /// The facts of every value, if a drawing was asked for.
    facts: Vec<(String, Fact)>,
    /// Why the model cannot be loaded, if it cannot.
    failure: Option<String>,
}

impl Inspect {
    pub fn execute(&self) -> Result<Report> {
        if let Some(path) = &self.graph {
            let is_svg = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg"));
            ensure!(is_svg, "{}: the name must end in .svg", path.display());
        }
        let (source, data) = match self.subject.find() {
            Ok(found) => found,
            Err(error) if self.plan || self.graph.is_some() => return Err(error),
            Err(error) => return Ok(LoneWeights::instead_of(error, &self.subject)?.report()),
        };
        let census = Census::of(&source)?;
        let analysis = match self.subject.load(source) {
            Ok(model) => self.analyze(&model, &data)?,
            Err(error) if self.needs_model(&error) => return Err(error),
            Err(error) => {
                let [inputs, outputs] = census.declared_ports();
                Analysis { inputs, outputs, failure: Some(error.to_string()), ..Analysis::default() }
            }
        };
        let mut report = Report { text: text(&census, &analysis), json: json(&census, &analysis) };
        if let Some(regions) = &analysis.plan {
            report.text += &format!("\nplan\n{}", plan::text(regions));
            report.json["plan"] = plan::json(regions);
        }
        if let Some(path) = &self.graph {
            draw(&census, &analysis, path)?;
            report.text += &format!("\nwrote {}\n", path.display());
            report.json["graph"] = path.display().to_string().into();
        }
        Ok(report)
    }

    /// Whether the command must fail when loading fails with this error.
    fn needs_model(&self, error: &Error) -> bool {
        self.plan || !self.subject.blobs.is_empty() || error.kind() == ErrorKind::Interrupted
    }

    fn analyze(&self, model: &Model, data: &[PathBuf]) -> Result<Analysis> {
        let mut feeds = self.subject.inputs.feeds(model, data)?;
        let all_given = feeds.open(model).is_empty();
        let found = match feeds.invent_the_rest(model).and_then(|()| model.0.analyze(&feeds.borrowed())) {
            Err(error) if all_given => return Err(error),
            found => found.ok(),
        };
        let feeds = feeds.borrowed();
        let mut analysis =
            Analysis { inputs: model.inputs().to_vec(), outputs: model.outputs().to_vec(), ..Analysis::default() };
        if let Some((outputs, flops)) = found {
            let shapes: Vec<_> = feeds.iter().map(|(name, tensor)| (*name, format!("{:?}", tensor.shape()))).collect();
            analysis.flops = Some((flops, folded(&shapes).join(", ")));
            if all_given {
                analysis.outputs = outputs;
            }
        }
        if self.plan {
            let advise =
                |error: Error| if all_given { error } else { error.help("give the inputs' shapes with --shape") };
            analysis.plan = Some(model.0.outline(&feeds).map_err(advise)?);
        }
        if self.graph.is_some() {
            analysis.facts = model.0.value_facts(&feeds)?;
        }
        Ok(analysis)
    }
}

fn draw(census: &Census, analysis: &Analysis, path: &Path) -> Result<()> {
    let _spinner = spinner("drawing");
    let svg = drawing::svg(census, &analysis.inputs, &analysis.outputs, &analysis.facts);
    Draft::with_content(path, &[svg.as_bytes()]).and_then(Draft::publish).map_err(file_error)
}

fn parameter_count(census: &Census, analysis: &Analysis) -> usize {
    let weights = census.filled.iter().filter(|(name, _)| analysis.inputs.iter().all(|input| input.name != **name));
    weights.fold(0, |total, (_, shape)| total.saturating_add(volume(shape)))
}

fn metadata(census: &Census) -> Vec<(&str, &str)> {
    let entries = census.onnx.iter().flat_map(|description| &description.header.metadata_props);
    entries
        .map(|entry| (entry.key.as_deref().unwrap_or_default(), entry.value.as_deref().unwrap_or_default()))
        .collect()
}

fn port_lines(ports: &[Port]) -> Vec<String> {
    fn item(port: &Port) -> (&str, String) {
        let after_name = format!("{:?} ", port.name).len();
        (&port.name, port.to_string().split_off(after_name))
    }
    folded(&Vec::from_iter(ports.iter().map(item)))
}

/// The rows that name the files.
fn file_rows(census: &Census) -> Vec<[String; 2]> {
    let net_path = census.net_path.display().to_string();
    let Some(description) = &census.onnx else {
        let init_path = census.weights_path.as_ref().map_or("none".into(), |path| path.display().to_string());
        return vec![["predict net".into(), net_path], ["init net".into(), init_path]];
    };
    let mut rows = vec![["ONNX file".into(), net_path]];
    if let Some(producer) = description.header.producer_name.as_deref().filter(|name| !name.is_empty()) {
        let version = description.header.producer_version.as_deref().unwrap_or_default();
        rows.push(["producer".into(), format!("{producer} {version}")]);
    }
    for (key, value) in metadata(census) {
        let start: String = value.chars().take(MAX_METADATA_LETTERS).collect();
        let more = if start.len() < value.len() { "..." } else { "" };
        rows.push(["metadata".into(), format!("{key}: {start}{more}")]);
    }
    rows
}

fn text(census: &Census, analysis: &Analysis) -> String {
    let mut rows = file_rows(census);
    for (title, ports) in [("input", &analysis.inputs), ("output", &analysis.outputs)] {
        rows.extend(port_lines(ports).into_iter().map(|line| [title.into(), line]));
    }
    let flops = match (&analysis.flops, &analysis.failure) {
        (Some((flops, inputs)), _) => format!("{} for {inputs}", metric(*flops)),
        (None, Some(_)) => "not known: the model cannot run".into(),
        (None, None) => "not known: give the inputs' shapes with --shape".into(),
    };
    rows.extend([["parameters".into(), metric(parameter_count(census, analysis))], ["FLOPs".into(), flops]]);
    let mut text = format!(
        "{}\n{}\noperators\n{}",
        printable(census.net.name.as_deref().unwrap_or("model")),
        table("<<", &Vec::from_iter(rows.into_iter().map(Vec::from))),
        count_table(&census.operators, |_| None)
    );
    if !census.unsupported.is_empty() {
        let hint = |kind: &str| match census.onnx {
            Some(_) => None,
            None => nearest(kind, demitasse_ops::registry().names()).map(|name| format!("(the nearest is {name})")),
        };
        text += &format!("\nnot supported\n{}", count_table(&census.unsupported, hint));
    } else if let Some(failure) = &analysis.failure {
        let lines: Vec<_> = failure.lines().map(|line| vec![line.to_owned()]).collect();
        text += &format!("\nit cannot run\n{}", table("<", &lines));
    }
    text
}

/// The types of operator, the commonest first.
fn count_table(counts: &BTreeMap<String, usize>, remark: impl Fn(&str) -> Option<String>) -> String {
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
    let row =
        |(kind, count): (&String, &usize)| vec![count.to_string(), kind.clone(), remark(kind).unwrap_or_default()];
    table("><<", &Vec::from_iter(counts.into_iter().map(row)))
}

fn json(census: &Census, analysis: &Analysis) -> Value {
    json!({
        "name": census.net.name,
        "init_net": census.weights_path.as_ref().map(|path| path.display().to_string()),
        "predict_net": census.net_path.display().to_string(),
        "metadata": Value::from_iter(metadata(census)),
        "inputs": Value::from_iter(analysis.inputs.iter().map(port_json)),
        "outputs": Value::from_iter(analysis.outputs.iter().map(port_json)),
        "parameters": parameter_count(census, analysis),
        "flops": analysis.flops.as_ref().map(|(flops, _)| flops),
        "operators": census.operators,
        "unsupported": census.unsupported,
        "cannot_run": analysis.failure,
    })
}
