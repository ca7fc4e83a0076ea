//! `inspect` and `convert` for a file of weights that comes without a net.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use demitasse_compiler::Options;
use demitasse_formats::{Content, ModelFile, NetFile, read_arrays};
use demitasse_graph::ssa::free_inputs;
use demitasse_proto::NetDef;
use demitasse_runtime::{Error, Result, Value, ensure};
use demitasse_tensor::Tensor;
use serde_json::json;

use super::Subject;
use super::report::{Report, metric, printable, table};
use crate::loader::{file_error, read_weights};
use crate::writing;

pub(super) struct LoneWeights {
    pub path: PathBuf,
    /// Sorted by name.
    values: Vec<(String, Value)>,
}

impl LoneWeights {
    /// Reads the weights if the command names one file, which holds some. Otherwise it fails with `no_model`.
    pub fn instead_of(no_model: Error, subject: &Subject) -> Result<Self> {
        let ([path], None) = (&subject.paths[..], &subject.weights) else { return Err(no_model) };
        let file = ModelFile::on_disk(path);
        let plain =
            |tensors: Vec<(String, Tensor)>| tensors.into_iter().map(|(name, each)| (name, each.into())).collect();
        let mut values: Vec<_> = match file.content() {
            Ok(Content::Npz | Content::Pickle | Content::Safetensors) => plain(read_arrays(&file).map_err(file_error)?),
            Ok(Content::Database) => plain(read_weights(&file)?),
            Ok(Content::Binary | Content::Text) => run_init_net(init_net(path).ok_or(no_model)?)?,
            _ => return Err(no_model),
        };
        values.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(Self { path: path.clone(), values })
    }

    /// The tensors by name. That of a quantised value holds its integers.
    fn tensors(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.values.iter().filter_map(|(name, value)| Some((name, value.parts()?.0)))
    }

    pub fn report(&self) -> Report {
        let parameters = self.tensors().map(|(_, tensor)| tensor.len()).sum();
        let rows: Vec<_> = self.values.iter().map(|(name, value)| vec![name.clone(), value.to_string()]).collect();
        let text = format!(
            "{}\n  {} blobs and no predict net, with {} parameters\n\n{}",
            printable(&self.path.to_string_lossy()),
            self.values.len(),
            metric(parameters),
            table("<<", &rows)
        );
        let entry = |(name, tensor): (&String, &Tensor)| json!({ "name": name, "dtype": tensor.dtype().name(), "shape": tensor.shape() });
        let weights = Vec::from_iter(self.tensors().map(entry));
        Report { text, json: json!({ "parameters": parameters, "weights": weights }) }
    }

    /// Writes a safetensors file. With `checks`, it reads the file back.
    pub fn convert(&self, output: &Path, checks: bool) -> Result<Report> {
        let overwrites = output.canonicalize().ok() == self.path.canonicalize().ok();
        ensure!(!overwrites, "{}: it is an input, so it cannot be the output too", output.display());
        writing::safetensors(self.values.clone(), output)?;
        let mut text = format!("wrote {}\n", output.display());
        if checks {
            let written = read_arrays(&ModelFile::on_disk(output)).map_err(file_error)?;
            for (name, wanted) in self.tensors() {
                let wanted = wanted.contiguous()?;
                let found = written.iter().find(|(own, _)| own == name).map(|(_, tensor)| tensor);
                let agrees = |found: &Tensor| {
                    (found.dtype(), found.shape(), found.as_bytes().ok())
                        == (wanted.dtype(), wanted.shape(), wanted.as_bytes().ok())
                };
                ensure!(found.is_some_and(agrees), "{}: {name:?} differs when it is read back", output.display());
            }
            text += "read back, it agrees\n";
        }
        Ok(Report { text, json: json!({ "written": [output.display().to_string()] }) })
    }
}

/// The net in a file, if it has operators and they read nothing from outside.
fn init_net(path: &Path) -> Option<NetDef> {
    let net = NetFile { path: path.into(), bytes: std::fs::read(path).ok()? }.decode().ok()?;
    let is_init_net = !net.op.is_empty() && net.op.iter().all(|each| each.r#type.is_some());
    if is_init_net && free_inputs(&net.op).is_empty() { Some(net) } else { None }
}

/// Every blob that the net fills. It runs as a model's init net, so it is not trusted.
fn run_init_net(net: NetDef) -> Result<Vec<(String, Value)>> {
    let mut names: Vec<_> = net.op.iter().flat_map(|operator| operator.output.clone()).collect();
    names.sort();
    names.dedup();
    let options = Options { outputs: Some(names.clone()), ..Options::default() };
    let mut operators = net.op.into_iter().map(Ok);
    let model = demitasse_compiler::Model::from_nets(&mut operators, Vec::new(), NetDef::default(), &options)?;
    let mut values = BTreeMap::from_iter(names.into_iter().zip(model.run_with_containers(&[], &[], None)?));
    // The weights are as they were filled, where a run may give only the integers of a quantised blob.
    values.extend(model.weights()?);
    Ok(values.into_iter().collect())
}
