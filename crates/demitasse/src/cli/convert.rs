//! `demitasse convert`.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use demitasse_compiler::{Layer, Options};
use demitasse_formats::{ModelFile, read_weights};
use demitasse_onnx::{Dialect, Lowered};
use demitasse_runtime::onnx::OPSET;
use demitasse_runtime::{Error, Result, ensure};
use demitasse_tensor::Tensor;
use serde_json::json;

use super::quantize::Quantizing;
use super::report::{Report, spinner, table};
use super::second_shape::{self, FreeSize};
use super::weights::LoneWeights;
use super::{Python, Subject};
use crate::loader::file_error;
use crate::{Loader, Model, writing};

type Examples<'a> = [(&'a str, Tensor)];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Onnx,
    /// The weights alone
    Safetensors,
    /// Python source, with its weights beside it
    Torch,
    /// A folder with init_net.pb and predict_net.pb
    Caffe2,
    /// The same in the text format
    Caffe2Text,
}

#[derive(Args)]
pub(super) struct Convert {
    /// What to write: a .onnx, .safetensors or .py file, or a folder for a Caffe2 pair
    #[arg(long, short, value_name = "PATH")]
    output: PathBuf,
    /// The format [default: told by the output's name]
    #[arg(long, value_name = "FORMAT")]
    to: Option<Format>,
    /// The version of ONNX's operator set, from 13 to 29; from 23 on, attention and every norm stay whole [default: 17]
    #[arg(long, value_name = "VERSION")]
    opset: Option<i64>,
    /// Run both sides on the inputs, or on made-up ones, and at a second shape, and name the first layer that differs
    #[arg(long)]
    check: bool,
    /// The difference that --check allows, as a share of the largest value
    #[arg(long, default_value_t = 1e-4, value_name = "SHARE")]
    tolerance: f64,
    #[command(flatten)]
    subject: Subject,
    #[command(flatten)]
    quantizing: Quantizing,
}

/// The largest difference, as a share of the largest value that is wanted. Other shapes are infinitely far.
fn distance(found: &Tensor, wanted: &Tensor) -> f64 {
    let (Ok(a), Ok(b), true) = (found.to_f64s(), wanted.to_f64s(), found.shape() == wanted.shape()) else {
        return if found == wanted { 0.0 } else { f64::INFINITY };
    };
    let gap = |(a, b): (&f64, &f64)| match (a - b).abs() {
        _ if a == b || (a.is_nan() && b.is_nan()) => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    };
    let largest =
        b.iter().filter(|value| value.is_finite()).fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs()));
    a.iter().zip(&b).map(gap).fold(0.0, f64::max) / largest
}

/// One conversion of a model.
#[derive(Clone, Copy)]
struct Job<'a> {
    format: Format,
    opset: i64,
    model: &'a Model,
    examples: &'a Examples<'a>,
    python: Option<&'a dyn Python>,
}

impl Job<'_> {
    fn python(&self) -> Result<&dyn Python> {
        self.python.ok_or_else(|| {
            Error::unsupported("this command cannot write PyTorch source").help("use the one that pip installs")
        })
    }

    fn dialect(&self) -> Dialect {
        if self.format == Format::Onnx { Dialect::Onnx(self.opset) } else { Dialect::Torch }
    }

    fn write_lowered(&self, lowered: &Lowered, path: &Path) -> Result<Vec<PathBuf>> {
        if self.format == Format::Onnx {
            return writing::onnx(lowered, path);
        }
        let (source, weights) = self.python()?.torch_source(lowered)?;
        writing::torch(&source, &weights, path)
    }

    /// Returns the files that it wrote, and the sizes that are free in them.
    fn write(&self, path: &Path) -> Result<(Vec<PathBuf>, Vec<FreeSize>)> {
        let model = &self.model.0;
        match self.format {
            Format::Onnx | Format::Torch => {
                let lowered = model.lower(self.examples, self.dialect())?;
                return Ok((self.write_lowered(&lowered, path)?, second_shape::sizes_of_conversion(&lowered)));
            }
            Format::Safetensors => writing::safetensors(model.weights()?, path)?,
            Format::Caffe2 | Format::Caffe2Text => {
                model.require_caffe2()?;
                writing::nets(&model.init_net()?, &model.predict_net()?, path, self.format == Format::Caffe2Text)?;
            }
        }
        Ok((self.format.files(path), second_shape::sizes_of_model(self.model, self.examples)))
    }

    /// Says which sizes the source declares free, and the conversion had to fix.
    fn lost_sizes(&self, free: &[FreeSize]) -> Option<String> {
        let mut lost = second_shape::sizes_of_model(self.model, self.examples).concat();
        lost.retain(|axis| !free.iter().any(|size| size.contains(axis)));
        if lost.is_empty() || !self.model.0.declares_sizes() {
            return None;
        }
        let describe = |(position, axis): (usize, usize)| format!("axis {axis} of {:?}", self.examples[position].0);
        let axes = lost.into_iter().map(describe).collect::<Vec<_>>().join(", ");
        Some(format!("an operator needs these sizes as numbers, so they are no longer free: {axes}"))
    }

    /// Opens what was written.
    fn reopen(&self, path: &Path) -> Result<Model> {
        if self.format != Format::Safetensors {
            return Loader::new().load(self.format.files(path));
        }
        let weights = read_weights(&ModelFile::on_disk(path)).map_err(file_error)?;
        let net = self.model.0.predict_net()?;
        demitasse_compiler::Model::from_nets(&mut std::iter::empty(), weights, net, &Options::default()).map(Model)
    }

    /// Runs what was written, and says by what.
    fn run(&self, path: &Path) -> Result<(Vec<Tensor>, &'static str)> {
        let theirs = match (self.format, self.python) {
            (Format::Torch, _) => Some((self.python()?.run_torch(path, self.examples)?, "PyTorch")),
            (Format::Onnx, Some(python)) => python.run_onnx(path, self.examples)?.map(|found| (found, "ONNX Runtime")),
            _ => None,
        };
        theirs.map_or_else(|| Ok((self.reopen(path)?.0.run(self.examples, None)?, "Demitasse")), Ok)
    }

    /// The first layer whose result is further than `tolerance` from ours.
    fn first_difference(&self, path: &Path, tolerance: f64) -> Result<Option<String>> {
        let found = match self.format {
            Format::Onnx | Format::Torch => {
                let folder =
                    tempfile::tempdir().map_err(|error| Error::new(format!("no temporary folder: {error}")))?;
                let path = folder.path().join(path.file_name().unwrap_or_default());
                self.write_lowered(&self.model.0.lower_layers(self.examples, self.dialect())?, &path)?;
                self.run(&path)?.0
            }
            _ => self.reopen(path)?.0.layers(self.examples)?.into_iter().map(|layer| layer.value).collect(),
        };
        Ok(self.model.0.layers(self.examples)?.into_iter().zip(found).find_map(|(Layer { operator, value }, found)| {
            let gap = distance(&found, &value);
            let kind = operator.kind();
            let name = &operator.output[0];
            (gap > tolerance)
                .then(|| format!("the first layer that differs is the {kind} that writes {name:?}, by {gap:.1e}"))
        }))
    }
}

impl Format {
    /// The files that are the model, if it is written to this path.
    fn files(self, path: &Path) -> Vec<PathBuf> {
        match self {
            Self::Caffe2 | Self::Caffe2Text => writing::net_paths(path, self == Self::Caffe2Text).into(),
            Self::Torch => vec![path.into(), path.with_extension("safetensors")],
            Self::Onnx | Self::Safetensors => vec![path.into()],
        }
    }
}

impl Convert {
    fn format(&self) -> Result<Format> {
        match (self.to, self.output.extension().and_then(|end| end.to_str())) {
            (Some(format), _) => Ok(format),
            (_, Some("onnx")) => Ok(Format::Onnx),
            (_, Some("safetensors")) => Ok(Format::Safetensors),
            (_, Some("py")) => Ok(Format::Torch),
            (_, end) if end.is_none() || self.output.is_dir() => Ok(Format::Caffe2),
            _ => Err(Error::new(format!("{}: the name does not tell the format", self.output.display()))
                .help("end it in .onnx, .safetensors or .py, name a folder, or give --to")),
        }
    }

    pub fn execute(&self, python: Option<&dyn Python>) -> Result<Report> {
        let format = self.format()?;
        ensure!(self.opset.is_none() || format == Format::Onnx, "--opset applies only to an ONNX file");
        ensure!(self.quantizing.scheme.is_none() || format == Format::Onnx, "--quantize writes only an ONNX file");
        let (source, data) = match self.subject.find() {
            Ok(found) => found,
            Err(error) => return self.weights_alone(LoneWeights::instead_of(error, &self.subject)?, format),
        };
        let read: Vec<_> = source
            .paths()
            .into_iter()
            .chain(data.iter().map(PathBuf::as_path))
            .filter_map(|path| path.canonicalize().ok())
            .collect();
        for path in format.files(&self.output) {
            let overwrites = path.canonicalize().is_ok_and(|path| read.contains(&path));
            ensure!(!overwrites, "{}: it is an input, so it cannot be the output too", path.display());
        }
        let model = self.subject.load(source)?;
        if let Some(scheme) = self.quantizing.scheme {
            let opset = self.opset.unwrap_or(OPSET);
            return self.quantizing.execute(scheme, &model, &self.subject.inputs, &data, opset, &self.output);
        }
        let mut feeds = self.subject.inputs.feeds(&model, &data)?;
        if self.check || matches!(format, Format::Onnx | Format::Torch) {
            feeds.invent_the_rest(&model)?;
        }
        let mut examples = feeds.borrowed();
        examples
            .sort_by_key(|(name, _)| model.inputs().iter().position(|input| input.name == *name).unwrap_or(usize::MAX));
        let job = Job { format, opset: self.opset.unwrap_or(OPSET), model: &model, examples: &examples, python };
        let spinner = spinner("converting");
        let (paths, free) = job.write(&self.output)?;
        let written: Vec<_> = paths.iter().map(|path| path.display().to_string()).collect();
        let text = written.iter().map(|path| format!("wrote {path}\n")).collect();
        let mut report = Report { text, json: json!({ "written": written }) };
        if let Some(loss) = job.lost_sizes(&free) {
            ensure!(!self.check, "{loss}");
            report.text += &format!("{loss}\n");
            report.json["warning"] = loss.into();
        }
        if self.check {
            spinner.set_message("checking");
            self.check(&job, &free, &mut report)?;
        }
        Ok(report)
    }

    fn weights_alone(&self, weights: LoneWeights, format: Format) -> Result<Report> {
        if format != Format::Safetensors {
            let error = Error::new(format!("{}: it holds weights, but no net", weights.path.display()));
            return Err(error.help("give the predict net too, or write a .safetensors file"));
        }
        weights.convert(&self.output, self.check)
    }

    /// How far each output of the conversion is from the one that is wanted, and what ran it. Too far is an error.
    fn compare(&self, job: &Job<'_>, wanted: &[Tensor]) -> Result<(Vec<f64>, &'static str)> {
        let (found, engine) = job.run(&self.output)?;
        ensure!(found.len() == wanted.len(), "it has {} outputs, but the model has {}", found.len(), wanted.len());
        let gaps: Vec<_> = found.iter().zip(wanted).map(|(found, wanted)| distance(found, wanted)).collect();
        if let Some((output, gap)) = job.model.outputs().iter().zip(&gaps).find(|(_, gap)| **gap > self.tolerance) {
            let name = &output.name;
            let error = Error::new(format!("run by {engine}, {name:?} differs by {gap:.1e} of its largest value"));
            let layer = job
                .first_difference(&self.output, self.tolerance)
                .unwrap_or_else(|cause| Some(format!("the layers cannot be compared: {cause}")));
            return Err(layer.into_iter().fold(error, Error::note));
        }
        Ok((gaps, engine))
    }

    fn check(&self, job: &Job<'_>, free: &[FreeSize], report: &mut Report) -> Result<()> {
        let (mut gaps, engine) = self.compare(job, &job.model.0.run(job.examples, None)?)?;
        let mut reach = "the model took no second shape".to_owned();
        if let Some((inputs, wanted)) = second_shape::find(job.model, job.examples, free)? {
            let shapes: Vec<_> = inputs.iter().map(|(name, tensor)| format!("{name:?} {:?}", tensor.shape())).collect();
            reach = format!("the second shape was {}", shapes.join(", "));
            let again = self.compare(&Job { examples: &inputs, ..*job }, &wanted);
            let (second_gaps, _) = again.map_err(|error| error.note(format!("it agrees on the first, but {reach}")))?;
            gaps.iter_mut().zip(second_gaps).for_each(|(gap, second)| *gap = gap.max(second));
            report.json["second_shape"] = inputs.iter().map(|(name, tensor)| (*name, tensor.shape())).collect();
        }
        let gaps: Vec<_> = job.model.outputs().iter().map(|output| &output.name).zip(gaps).collect();
        let rows: Vec<_> = gaps.iter().map(|(name, gap)| vec![format!("{name:?}"), format!("{gap:.1e}")]).collect();
        report.text += &format!(
            "{reach}\nrun by {engine}, it agrees; as a share of the largest value, the differences are\n{}",
            table("<>", &rows)
        );
        report.json["checked_by"] = engine.into();
        report.json["differences"] = gaps.into_iter().map(|(name, gap)| (name.clone(), gap)).collect();
        Ok(())
    }
}
